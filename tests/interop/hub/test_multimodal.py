"""The text model of a checkpoint that also has towers for images or audio."""

import numpy as np
import pytest
from helpers import close
from interop.hub.small_gpt2 import contents
from interop.hub.tiny_models import DELTA, GEMMA, GEMMA4, PER_LAYER, SHARED, tiny

import jaxformer as jf

pytestmark = pytest.mark.torch
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
MODELS = [
    ("Gemma3", GEMMA, TOWER | {"image_size": 8}, {"mm_tokens_per_image": 4}),
    ("Gemma4", GEMMA4 | PER_LAYER, TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}, {}),
    ("Qwen3_5", DELTA, QWEN_TOWER, {"tie_word_embeddings": True}),
    ("Qwen3_5Moe", DELTA | SHARED, QWEN_TOWER, {}),
]


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(("name", "text", "vision", "more"), MODELS, ids=[model[0] for model in MODELS])
def test_the_text_model_comes_in_and_goes_back(tmp_path, name, text, vision, more, as_published):
    import torch
    import transformers

    settings = {"text_config": text, "vision_config": vision, "eos_token_id": [2, 9]} | more
    model = tiny(f"{name}ForConditionalGeneration", settings, tmp_path / "in", save_original_format=as_published)
    tokens = np.random.default_rng(0).integers(5, 50, (2, 9))
    expected = model(input_ids=torch.tensor(tokens)).logits.detach().numpy()
    with pytest.warns(UserWarning, match=r"left out .*(vision_tower|visual) \(\d+ tensors\)"):
        params, cfg = jf.from_pretrained(tmp_path / "in")
    close(jf.transformer(params, tokens, cfg), expected, 1e-4)
    assert jf.pretrained_info(tmp_path / "in").eos_ids == (2, 9)

    before = contents(tmp_path / "in")
    with pytest.raises(FileExistsError, match="saving there would destroy them"):
        jf.save_pretrained(tmp_path / "in", params, cfg, like=tmp_path / "in")
    assert contents(tmp_path / "in") == before
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path / "in")
    back, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and type(back).__name__ == f"{name}ForCausalLM"
    close(back(torch.tensor(tokens)).logits.detach().numpy(), expected, 1e-5)
