"""Files and heads of rarer kinds, each against what Transformers makes of the same folder."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, normal
from interop.hub.tiny_models import (
    BART,
    BERT,
    DELTA,
    EXPERTS,
    GEMMA,
    GEMMA4,
    GPT_OSS,
    IMAGE,
    LATENT,
    LLAMA,
    MODERN,
    PER_LAYER,
    SHARED,
    T5,
    TWO_ROPES,
    YARN,
    Inputs,
    has_task,
    tiny,
    write_config,
)
from safetensors.numpy import load_file, save_file

import jaxformer as jf

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::UserWarning:.*(jaxformer|test_unusual_files)")]
LINEAR = {"rope_type": "linear", "factor": 2.0}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2}
MIXTRAL = LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 3}


def agree(folder, model):
    """The params and Config of the folder, once their outputs are found equal to those of Transformers."""
    params, cfg = jf.from_pretrained(folder, task_head=has_task(type(model).__name__))
    Inputs(params, cfg).agree(params, cfg, type(model).from_pretrained(folder, attn_implementation="eager"))
    return params, cfg


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("T5ForConditionalGeneration", T5 | {"tie_word_embeddings": None}),
        ("T5ForConditionalGeneration", T5 | {"is_gated_act": True}),
        ("ModernBertForMaskedLM", MODERN | {"rope_scaling": LINEAR}),
        ("Gemma3ForCausalLM", GEMMA3 | {"rope_parameters": TWO_ROPES, "rope_scaling": LINEAR}),
        ("MixtralForCausalLM", MIXTRAL | {"sliding_window": 3, "layer_types": ["full_attention"] * 2}),
        ("LlamaForCausalLM", LLAMA | {"rope_parameters": YARN | {"original_max_position_embeddings": 10.0}}),
    ],
)  # fmt: skip
def test_settings_that_were_written_by_hand(tmp_path, name, settings):
    write_config(tmp_path, model := tiny(name, settings, tmp_path), settings)
    agree(tmp_path, model)


def test_a_mistral_with_layer_types_is_what_the_auto_classes_make_of_it(tmp_path):
    import transformers

    settings = LLAMA | {"head_dim": 8, "sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
    write_config(tmp_path, tiny("MistralForCausalLM", settings, tmp_path), settings)
    params, cfg = jf.from_pretrained(tmp_path)
    Inputs(params, cfg).agree(params, cfg, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_kimi_k2_is_a_deepseek_v3(tmp_path):
    yarn = {"type": "yarn", "factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    settings = LATENT | {"n_group": 1, "topk_group": 1, "rope_parameters": None, "rope_theta": 50.0}
    settings["rope_scaling"] = yarn | {"original_max_position_embeddings": 40}
    model = tiny("DeepseekV3ForCausalLM", settings, tmp_path)
    code = {"AutoModel": "modeling_deepseek.DeepseekV3Model"}
    write_config(tmp_path, model, settings | {"model_type": "kimi_k2", "auto_map": code})
    params, cfg = jf.from_pretrained(tmp_path)
    Inputs(params, cfg).agree(params, cfg, model)
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path)
    agree(tmp_path / "out", model)


@pytest.mark.parametrize(
    ("name", "settings", "layer", "count"),
    [
        ("DeepseekV3ForCausalLM", LATENT, "model.layers.4", "num_nextn_predict_layers"),
        (
            "Qwen3_5MoeForCausalLM",
            DELTA | SHARED | {"mtp_num_hidden_layers": 1},
            "mtp.layers.0",
            "mtp_num_hidden_layers",
        ),
    ],
)
def test_a_layer_for_multi_token_prediction_whose_experts_alone_are_fused(tmp_path, name, settings, layer, count):
    model, file = tiny(name, settings, tmp_path), tmp_path / "model.safetensors"
    assert not any("gate_up_proj" in tensor for tensor in load_file(file))
    save_file(load_file(file) | {f"{layer}.mlp.experts.gate_up_proj": normal(9, 40, 32)}, file)
    with pytest.warns(UserWarning, match=f"left out {layer}"):
        params, cfg = jf.from_pretrained(tmp_path)
    Inputs(params, cfg).agree(params, cfg, model)
    with pytest.raises(FileExistsError, match=f"holds {layer}"):
        jf.save_pretrained(tmp_path, params, cfg, like=tmp_path)
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path)
    assert getattr(model.config_class.from_pretrained(tmp_path / "out"), count) == 0


def test_a_router_stays_in_float32_and_the_rest_goes_back_in_bfloat16(tmp_path):
    import torch

    model = tiny("DeepseekV3ForCausalLM", LATENT, tmp_path)
    params, cfg = jf.from_pretrained(tmp_path, dtype=jnp.bfloat16)
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path)
    back, expected = type(model).from_pretrained(tmp_path / "out"), model.model.layers[3].mlp.gate.weight.detach()
    np.testing.assert_array_equal(params.stack.blocks[3].ffn.router.kernel, expected.T)
    assert back.dtype == torch.bfloat16 and back.model.layers[3].mlp.gate.weight.equal(expected)


def test_gemma_4_with_only_its_main_table_grown(tmp_path):
    tiny("Gemma4ForCausalLM", GEMMA4 | PER_LAYER, tmp_path)
    params, cfg = jf.from_pretrained(tmp_path)
    params = jf.modify(params, "embedding.inner.tokens", lambda table: np.resize(table, (60, 32)))
    with pytest.raises(ValueError, match="60 rows, but the embedding's layer_table has only 53"):
        jax.jit(jf.transformer)(params, np.array([59]), cfg.replace(vocab_size=60))


def test_a_pruned_bart_whose_config_still_has_its_old_depth(tmp_path):
    model = tiny("BartForConditionalGeneration", BART, tmp_path)
    write_config(tmp_path, model, BART | {"num_hidden_layers": 12})
    params, cfg = jf.from_pretrained(tmp_path)
    Inputs(params, cfg).agree(params, cfg, model)


def test_a_t5_encoder_goes_back_under_the_names_that_it_came_with(tmp_path):
    tiny("T5EncoderModel", T5, tmp_path)
    jf.save_pretrained(tmp_path / "out", *jf.from_pretrained(tmp_path), like=tmp_path)
    chex.assert_trees_all_equal(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "out", tmp_path)))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MixtralForCausalLM", MIXTRAL | {"num_local_experts": 40}),  # More experts than tensors.
        ("Qwen3MoeForCausalLM", LLAMA | EXPERTS),
        ("GPTNeoXForCausalLM", BERT),
        ("ViTForImageClassification", IMAGE | {"intermediate_size": 48}),
        ("Dinov2ForImageClassification", IMAGE),
        ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}),
    ],
)
def test_files_with_the_names_of_transformers_own_modules(tmp_path, name, settings):
    usual, newer = tmp_path / "usual", tmp_path / "newer"
    tiny(name, settings, usual).save_pretrained(newer, save_original_format=False)
    assert set(load_file(usual / "model.safetensors")) != set(load_file(newer / "model.safetensors"))
    params, cfg = jf.from_pretrained(newer, task_head=has_task(name))
    chex.assert_trees_all_equal(params, jf.from_pretrained(usual, task_head=has_task(name))[0], strict=True)
    jf.save_pretrained(tmp_path / "out", params, cfg, like=newer)
    chex.assert_trees_all_equal(load_file(tmp_path / "out/model.safetensors"), load_file(usual / "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "settings", "table"),
    [
        ("T5ForConditionalGeneration", T5, "encoder.embed_tokens.weight"),
        ("T5ForConditionalGeneration", T5, "decoder.embed_tokens.weight"),
        ("T5EncoderModel", T5, "encoder.embed_tokens.weight"),
        ("BartForConditionalGeneration", BART, "model.encoder.embed_tokens.weight"),
        ("MarianMTModel", BART, "model.decoder.embed_tokens.weight"),
    ],
)
def test_a_table_that_differs_from_the_shared_one(tmp_path, name, settings, table):
    model, file = tiny(name, settings, tmp_path), tmp_path / "model.safetensors"
    save_file(load_file(file) | {table: normal(50, 32)}, file, metadata={"format": "pt"})
    params, cfg = agree(tmp_path, model)
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path)
    chex.assert_trees_all_equal(agree(tmp_path / "out", model)[0], params)


def test_a_decoder_classifier_whose_texts_end_in_its_pad_token(tmp_path):
    import torch

    model = tiny("LlamaForSequenceClassification", LLAMA | {"pad_token_id": 2}, tmp_path)
    params, cfg = jf.from_pretrained(tmp_path, task_head=True)
    tokens = np.array([[5, 6, 7, 2], [5, 2, 7, 2], [5, 6, 2, 2], [2, 6, 7, 8], [2, 2, 2, 2]])
    valid = np.array([[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0], [0, 1, 1, 1], [1, 1, 0, 0]], bool)
    expected = model(torch.tensor(tokens), attention_mask=torch.tensor(valid)).logits.detach().numpy()
    jf.save(tmp_path / "ours", params, cfg)
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path)
    for copy in (params, jf.load(tmp_path / "ours")[0], jf.from_pretrained(tmp_path / "out", task_head=True)[0]):
        close(jf.transformer(copy, tokens, cfg, mask=jf.Mask(valid)), expected, 1e-4)
    close(jf.transformer(params, tokens[2], cfg), expected[2], 1e-4)

    first, cache = jf.decode(params, tokens[:1, :3], cfg, jf.init_cache(cfg, 1, 4))
    close(first, expected[:1], 1e-4)
    assert np.isnan(jf.decode(params, tokens[:1, 3:], cfg, cache)[0]).all()

    with pytest.raises(ValueError, match="unembed has no token ids"):
        jf.unembed(params, jf.encode(params, tokens, cfg), cfg)

    by_the_mask = params.replace(head=params.head.replace(pad_id=None))
    with pytest.raises(ValueError, match=r"params\.head\.replace\(pad_id=2\)"):
        jf.save_pretrained(tmp_path / "out", by_the_mask, cfg, like=tmp_path)


def test_a_new_classifiers_pad_token_goes_back(tmp_path):
    import transformers

    tiny("LlamaForCausalLM", LLAMA | {"pad_token_id": None}, tmp_path)
    params, cfg = jf.from_pretrained(tmp_path)
    params = params.replace(head=jf.TaskHead(jf.Linear(normal(32, 2)), pooling="last", pad_id=1))
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    Inputs(params, cfg).agree(params, cfg, model)


def test_a_head_that_transformers_lacks_is_refused(tmp_path):
    tiny("Olmo2ForCausalLM", LLAMA, tmp_path)
    params, cfg = jf.from_pretrained(tmp_path)
    tagger = params.replace(head=jf.TaskHead(jf.Linear(normal(32, 3), normal(3))))
    with pytest.raises(ValueError, match=r"heads of Olmo2 are ForCausalLM .*ForSequenceClassification \S+$"):
        jf.save_pretrained(tmp_path / "out", tagger, cfg, like=tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "old"),
    [
        ("BertForMaskedLM", BERT, {"num_labels": 5}),
        ("BertForMaskedLM", BERT, {"num_labels": 5, "id2label": {"0": "no", "1": "yes"}}),
        ("BartForConditionalGeneration", BART, {}),  # Its default is 3.
    ],
)
def test_two_labels_in_place_of_another_number(tmp_path, name, settings, old):
    import transformers

    write_config(tmp_path, tiny(name, settings, tmp_path), settings | old)
    params, cfg = jf.from_pretrained(tmp_path)
    linears = jf.Linear(normal(32, 2), normal(2)), jf.Linear(normal(32, 32), normal(32))
    head = jf.TaskHead(*linears, pooling="last" if cfg.causal else "first")
    jf.save_pretrained(out := tmp_path / "out", params.replace(head=head), cfg, like=tmp_path)
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and model.config.id2label == {0: "LABEL_0", 1: "LABEL_1"}


@pytest.mark.parametrize(
    ("name", "settings", "weights"),
    [
        ("T5ForConditionalGeneration", T5, "DenseReluDense.wo.weight"),
        ("Gemma3ForCausalLM", GEMMA, "post_feedforward_layernorm.weight"),
        ("GptOssForCausalLM", GPT_OSS, "experts.down_proj"),
    ],
)
def test_a_residual_stream_beyond_float16(tmp_path, name, settings, weights):
    import torch

    model = tiny(name, settings, tmp_path).requires_grad_(False)
    for tensor, weight in model.named_parameters():
        if tensor.endswith(weights):
            weight *= 60_000 / weight.abs().max()
    model.half().save_pretrained(tmp_path)
    params, cfg = jf.from_pretrained(tmp_path, dtype=jnp.float16)
    assert params.embedding.tokens.dtype == jnp.float16
    jf.save(tmp_path / "ours", params, cfg)
    assert jf.load(tmp_path / "ours")[1] == cfg
    model = type(model).from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    (inputs := Inputs(params, cfg)).agree(params, cfg, model)
    streams = model(**inputs.theirs, output_hidden_states=True)
    assert streams["decoder_hidden_states" if cfg.encoder else "hidden_states"][-2].abs().max() > 65_504
