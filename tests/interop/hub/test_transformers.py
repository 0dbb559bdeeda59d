"""Imported models against Transformers: tiny random ones for each variant, and five published ones."""

import jax
import numpy as np
import pytest
from helpers import close, python

import jaxformer as jf

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:.*left out")]
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 40,
}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TINY = [
    ("BertForMaskedLM", SIZES | {"intermediate_size": 48}),
    ("BertForMaskedLM", SIZES | {"intermediate_size": 48, "tie_word_embeddings": False, "hidden_act": "relu"}),
    ("BertForSequenceClassification", SIZES | {"intermediate_size": 48}),
    ("RobertaForMaskedLM", SIZES | {"intermediate_size": 48}),
    ("RobertaForMaskedLM", SIZES | {"intermediate_size": 48, "hidden_act": "relu"}),
    ("XLMRobertaModel", SIZES | {"intermediate_size": 48}),
    ("GPT2LMHeadModel", SIZES | {"n_inner": 40, "tie_word_embeddings": False}),
    ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    (
        "LlamaForCausalLM",
        LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "tie_word_embeddings": True},
    ),
    ("LlamaModel", LLAMA),
    ("MistralForCausalLM", LLAMA | {"sliding_window": 4}),
    ("Qwen2ForCausalLM", LLAMA | {"sliding_window": 4}),
    ("Qwen2ForCausalLM", LLAMA | {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0}),
    ("Qwen3ForCausalLM", LLAMA | {"head_dim": 16}),
]


def agree(model, source, new_tokens):
    import torch

    params, cfg = jf.from_pretrained(source)
    tokens = np.random.default_rng(0).integers(5, min(cfg.vocab_size, 9000), (2, 12))
    valid = np.arange(12) >= np.array([[0], [5]]) if cfg.causal else np.arange(12) < np.array([[12], [7]])
    tokens[~valid] = getattr(model.config, "pad_token_id", None) or 0
    ours, theirs = {"mask": jf.Mask(valid)}, {"attention_mask": torch.tensor(valid).long()}
    if cfg.causal:
        theirs["position_ids"] = torch.tensor(np.maximum(valid.cumsum(1) - 1, 0))
    elif model.config.type_vocab_size > 1:
        ours["token_types"], theirs["token_type_ids"] = tokens % 2, torch.tensor(tokens % 2)
    with torch.no_grad():
        hidden = model.base_model(torch.tensor(tokens), **theirs).last_hidden_state
        close(jf.encode(params, tokens, cfg, **ours)[valid], hidden.numpy()[valid], 1e-4)
        if "LM" not in type(model).__name__.removeprefix("XLM"):
            assert params.head is None
            return
        close(
            jf.transformer(params, tokens, cfg, **ours)[valid],
            model(torch.tensor(tokens), **theirs).logits.numpy()[valid],
            1e-4,
        )
    if cfg.causal:
        model.generation_config.eos_token_id = None
        expected = model.generate(
            torch.tensor(tokens), attention_mask=theirs["attention_mask"], max_new_tokens=new_tokens, do_sample=False
        )
        np.testing.assert_array_equal(
            jf.generate(params, tokens, cfg, max_new_tokens=new_tokens, **ours), expected[:, 12:]
        )


@pytest.mark.parametrize(("name", "settings"), TINY, ids=[name for name, _ in TINY])
def test_tiny_random_models(tmp_path, name, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    agree(model, tmp_path, 16)


def test_defaults_are_those_of_transformers():
    import transformers

    from jaxformer.interop.hub.families import FAMILIES, recognise

    for kind in FAMILIES:
        theirs = recognise(transformers.AutoConfig.for_model(kind).to_dict())[2]
        ours = recognise({"model_type": kind})[2]
        assert ours.replace(head_dim=ours.head_size, num_kv_heads=ours.kv_heads) == theirs.replace(
            head_dim=theirs.head_size, num_kv_heads=theirs.kv_heads
        )


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("FacebookAI/roberta-base", "AutoModelForMaskedLM"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    ],
)
def test_published_models(name, auto):
    import torch
    import transformers

    agree(getattr(transformers, auto).from_pretrained(name, dtype=torch.float32).eval(), name, 64)


@pytest.mark.download
def test_traced_activations_equal_those_of_transformers():
    import torch
    import transformers

    name, tokens = "distilbert/distilgpt2", np.array([[464, 3290, 318, 257, 3290, 13]])
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    with torch.no_grad():
        theirs = model(torch.tensor(tokens), output_attentions=True, output_hidden_states=True)
    params, cfg = jf.from_pretrained(name)
    last, seen = jf.trace(jf.encode, params, tokens, cfg, capture=["pattern", "resid_pre"])
    for ours, expected in zip(
        [*seen["pattern"], *seen["resid_pre"], last], theirs.attentions + theirs.hidden_states, strict=True
    ):
        close(ours, expected.numpy(), 1e-4)


@pytest.mark.download
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="measures host memory")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_loading_takes_little_more_memory_than_the_weights(name, dtype):
    code = f"""
import re, sys, jax, huggingface_hub, jaxformer as jf
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
huggingface_hub.hf_hub_download({name!r}, "config.json"), jax.numpy.ones(1)
before = peak()
params, _ = jf.from_pretrained({name!r}, dtype={dtype!r})
assert "torch" not in sys.modules
print((peak() - before) / sum(x.nbytes for x in jax.tree.leaves(params)))
"""
    assert 0.9 < float(python("-c", code).stdout) < 1.5
