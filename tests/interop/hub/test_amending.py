"""`save_pretrained` of a model with more tokens, fewer layers or another RoPE, against Transformers."""

import json

import jax
import pytest
from helpers import close
from interop.hub.changed_models import grown, pruned, rescaled
from interop.hub.tiny_models import (
    BART,
    BERT,
    DELTA,
    GEMMA,
    GEMMA4,
    IMAGE,
    LATENT,
    LLAMA,
    MODERN,
    PARTIAL,
    PER_LAYER,
    SHARED,
    T5,
    TEXT,
    TWO_ROPES,
    Inputs,
    tiny,
    write_config,
)

import jaxformer as jf

pytestmark = pytest.mark.torch
FOUR = {"num_hidden_layers": 4}
LINEAR, LLAMA3 = jf.LinearScaling(factor=2), jf.RopeScaling(factor=4, original_len=16)
YARN = jf.YarnScaling(factor=3, original_len=32, high_turns=4, amplitude=1.4, truncate=False)


def goes_back(params, cfg, model, folder):
    """Transformers and `from_pretrained` both get our outputs from the folder. Returns its config.json."""
    jf.save_pretrained(folder / "out", params, cfg, like=folder)
    back, report = type(model).from_pretrained(folder / "out", output_loading_info=True, attn_implementation="eager")
    assert not any(report.values())
    inputs = Inputs(params, cfg)
    expected = inputs.their_output(back).detach().numpy()
    for ours, its_cfg in ((params, cfg), jf.from_pretrained(folder / "out")):
        close(jax.jit(inputs.our_output)(ours, its_cfg), expected, 1e-4)
    return json.loads((folder / "out/config.json").read_text())


CHANGED = [
    ("BertForMaskedLM", BERT | {"tie_word_embeddings": False}, [1], None),
    ("GPT2LMHeadModel", TEXT, [1], None),
    ("Dinov2Model", IMAGE, [1], None),
    ("GPTNeoXForCausalLM", BERT | {"rope_parameters": PARTIAL}, [1], LLAMA3),
    ("MixtralForCausalLM", LLAMA | {"num_local_experts": 3}, [1], YARN),
    ("SmolLM3ForCausalLM", LLAMA | FOUR | {"no_rope_layer_interval": 2}, [1, 2], LINEAR),
    ("Gemma3ForCausalLM", GEMMA | FOUR | {"sliding_window_pattern": 2, "rope_parameters": TWO_ROPES}, [1, 2], LLAMA3),
    ("Qwen3NextForCausalLM", DELTA | SHARED | {"decoder_sparse_step": 2}, [1, 2], LINEAR),
    ("DeepseekV3ForCausalLM", LATENT, [1, 3], YARN),
    ("Gemma4ForCausalLM", GEMMA4 | PER_LAYER, [1, 2, 4, 5], LINEAR),
]


@pytest.mark.parametrize(("name", "settings", "keep", "scaling"), CHANGED, ids=[case[0] for case in CHANGED])
def test_more_tokens_fewer_layers_and_another_rope(tmp_path, name, settings, keep, scaling):
    model = tiny(name, settings, tmp_path)
    params, cfg = pruned(*grown(*jf.from_pretrained(tmp_path)), keep)
    goes_back(params, rescaled(cfg, scaling) if scaling else cfg, model, tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("T5ForConditionalGeneration", T5 | {"num_layers": 3}),
        ("BartForConditionalGeneration", BART | {"encoder_layers": 3, "tie_word_embeddings": False}),
        (
            "MarianMTModel",
            BART | {"encoder_layers": 3, "share_encoder_decoder_embeddings": False, "decoder_vocab_size": 55},
        ),
    ],
)
def test_both_sides_of_an_encoder_decoder(tmp_path, name, settings):
    model = tiny(name, settings, tmp_path)
    params, cfg = pruned(*grown(*jf.from_pretrained(tmp_path)), [1])
    encoder, encoder_cfg = pruned(params.encoder, cfg.encoder, [0, 2])
    goes_back(params.replace(encoder=encoder), cfg.replace(encoder=encoder_cfg), model, tmp_path)


def test_a_rule_for_the_kinds_of_layers_becomes_a_list_in_a_scanned_stack_too(tmp_path):
    settings = GEMMA | FOUR
    write_config(tmp_path, model := tiny("Gemma2ForCausalLM", settings, tmp_path), settings)
    params, cfg = pruned(*jf.from_pretrained(tmp_path), [1, 2, 3])
    goes_back(jf.modify(params, "stack.blocks", jf.stack_layers), cfg.replace(scan_layers=True), model, tmp_path)


@pytest.mark.parametrize(
    "change", [{"max_len": 160}, {"rope_scaling": None, "rope_base": 20}, {"rope_scaling": LLAMA3}], ids=str
)
def test_older_keys_for_rope_stay_older(tmp_path, change):
    """This YaRN takes its original length from max_position_embeddings."""
    settings = LLAMA | {"rope_theta": 50.0, "rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 4}}
    write_config(tmp_path, model := tiny("LlamaForCausalLM", settings, tmp_path), settings)
    params, cfg = jf.from_pretrained(tmp_path)
    config = goes_back(params, cfg := cfg.replace(**change), model, tmp_path)
    assert (config["rope_theta"], config["max_position_embeddings"]) == (cfg.rope_base, cfg.max_len)
    assert "rope_parameters" not in config


def first_rows(params, cfg):
    return jf.modify(params, "embedding.tokens", lambda table: table[:9]), cfg.replace(vocab_size=9)


@pytest.mark.parametrize(
    ("name", "settings", "change", "message"),
    [
        ("LlamaModel", LLAMA, lambda p, c: (grown(p, c)[0], c), r"use cfg\.replace\(vocab_size=56\)"),
        ("LlamaModel", LLAMA, lambda p, c: (p, grown(p, c)[1]), r"use cfg\.replace\(vocab_size=50\)"),
        ("LlamaModel", LLAMA, lambda p, c: (pruned(p, c, [0])[0], c), r"use cfg\.replace\(num_layers=1\)"),
        ("LlamaModel", LLAMA, first_rows, "may only grow"),
        (
            "LlamaModel",
            LLAMA,
            lambda p, c: (p, c.replace(layer_pattern=({}, {"rope_base": 9}))),
            "rope_base .* layer 1",
        ),
        ("Phi3Model", LLAMA, lambda p, c: (p, c.replace(rope_scaling=YARN)), r"cfg\.rope_scaling"),
        ("ModernBertModel", MODERN, lambda p, c: (p, c.replace(rope_scaling=YARN)), "truncate=False"),
        ("GPT2Model", TEXT, lambda p, c: (p, c.replace(max_len=80)), r"cfg\.max_len is 80"),
        ("GPT2Model", TEXT, lambda p, c: (p, c.replace(rope_scaling=LINEAR)), r"cfg\.rope_scaling is"),
        ("ModernBertModel", MODERN, lambda p, c: pruned(p, c, [1, 2]), r"blocks\.0\.attention_norm"),
        ("DeepseekV3Model", LATENT, lambda p, c: (p, c.replace(rope_scaling=None)), r"cfg\.attention_scale"),
    ],
)
def test_what_a_family_cannot_say_is_refused(tmp_path, name, settings, change, message):
    tiny(name, settings, tmp_path)
    with pytest.raises(ValueError, match=message):
        jf.save_pretrained(tmp_path / "out", *change(*jf.from_pretrained(tmp_path)), like=tmp_path)
    assert not (tmp_path / "out").exists()
