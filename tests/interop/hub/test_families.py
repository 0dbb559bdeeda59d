"""A tiny random model of each family against Transformers, with settings off their defaults."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, normal
from interop.hub.tiny_models import (
    AUDIO,
    BART,
    BERT,
    EXPERTS,
    GEMMA,
    GEMMA4,
    IMAGE,
    LATENT,
    LLAMA,
    LLAMA3,
    MODERN,
    PARTIAL,
    PER_LAYER,
    SIDES,
    T5,
    TEXT,
    TODAYS,
    TWO_ROPES,
    YARN,
    Inputs,
    has_task,
    least_settings,
    tiny,
)

import jaxformer as jf
from jaxformer.interop.hub.families import FAMILIES, recognise

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error:.*left out")]
TINY = [
    ("BertForMaskedLM", BERT | {"tie_word_embeddings": False, "hidden_act": "relu"}),
    ("BertForSequenceClassification", BERT | {"num_labels": 3}),
    ("RobertaForMaskedLM", BERT | {"hidden_act": "relu"}),
    ("XLMRobertaModel", BERT),
    ("CamembertForTokenClassification", BERT | {"num_labels": 5}),
    ("DistilBertForMaskedLM", TEXT | {"hidden_dim": 48, "activation": "relu"}),
    ("MPNetForSequenceClassification", BERT),
    ("ModernBertForMaskedLM", MODERN | {"norm_bias": True, "classifier_activation": "silu"}),
    ("ModernBertForSequenceClassification", MODERN | {"classifier_pooling": "mean", "mlp_bias": True}),
    ("GPT2LMHeadModel", TEXT | {"n_inner": 40, "tie_word_embeddings": False}),
    ("GPTNeoXForCausalLM", BERT | {"rope_parameters": PARTIAL}),
    ("GPTNeoXForQuestionAnswering", BERT | {"use_parallel_residual": False, "attention_bias": False}),
    ("OPTForCausalLM", TEXT | {"ffn_dim": 48}),
    ("OPTForSequenceClassification", TEXT | {"ffn_dim": 48, "do_layer_norm_before": False, "enable_bias": False}),
    ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    ("LlamaForCausalLM", LLAMA | dict.fromkeys(["attention_bias", "mlp_bias", "tie_word_embeddings"], True)),
    ("LlamaModel", LLAMA),
    ("Phi3ForCausalLM", LLAMA | {"sliding_window": 5, "rope_parameters": PARTIAL}),
    ("MistralForCausalLM", LLAMA | {"sliding_window": 4}),
    ("MixtralForCausalLM", LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    ("Olmo2ForCausalLM", LLAMA),
    ("SmolLM3ForCausalLM", LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4}),
    ("Qwen2ForCausalLM", LLAMA | {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    ("Qwen3ForCausalLM", LLAMA | {"head_dim": 16, "rope_parameters": YARN}),
    ("Qwen3MoeForCausalLM", LLAMA | EXPERTS),
    ("GemmaForCausalLM", LLAMA | {"head_dim": 6}),
    ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 1.5}),
    ("Gemma3ForCausalLM", GEMMA | {"sliding_window_pattern": 2, "rope_parameters": TWO_ROPES}),
    ("T5ForConditionalGeneration", T5),
    ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("T5EncoderModel", T5),
    ("BartForConditionalGeneration", BART),
    ("MarianMTModel", BART | {"activation_function": "swish"}),
    ("MarianMTModel", BART | {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 55}),
    ("WhisperForConditionalGeneration", SIDES | AUDIO),
    ("ViTForImageClassification", IMAGE | {"intermediate_size": 48, "qkv_bias": False, "num_labels": 3}),
    ("Dinov2ForImageClassification", IMAGE | {"mlp_ratio": 2}),
    ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}),
    *TODAYS,
]  # fmt: skip


@pytest.mark.parametrize(("name", "settings"), TINY, ids=[name for name, _ in TINY])
def test_outputs_gradients_decoding_and_the_way_back(tmp_path, name, settings):
    import torch

    model = tiny(name, settings, tmp_path / "in", max_shard_size="30KB")
    params, cfg = jf.from_pretrained(tmp_path / "in", task_head=has_task(name))
    inputs = Inputs(params, cfg)
    expected = inputs.their_output(model)
    cotangent = normal(*expected.shape)

    @jax.jit
    def output_and_step(params):
        out, pull_back = jax.vjp(lambda params: inputs.our_output(params, cfg), params)
        return out, jax.tree.map(jnp.add, params, pull_back(cotangent)[0])

    out, stepped = output_and_step(params)
    close(out, expected.detach().numpy(), 1e-4)

    def there_and_back(params, folder):
        jf.save_pretrained(tmp_path / folder, params, cfg, like=tmp_path / "in")
        back, report = type(model).from_pretrained(
            tmp_path / folder, output_loading_info=True, attn_implementation="eager"
        )
        assert not any(report.values()) and back.config.architectures == [name]
        return back

    jf.save_pretrained(tmp_path / "in", params, cfg, like=tmp_path / "in")  # In place, which loses nothing here.
    close(inputs.their_output(there_and_back(params, "same")).detach().numpy(), expected.detach().numpy(), 1e-6)
    expected.backward(torch.tensor(cotangent))
    moved = there_and_back(stepped, "stepped").state_dict()
    gradients = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    floor = 1e-2 * max(weight.grad.abs().max() for weight in gradients.values())  # A key bias's is only rounding.
    for tensor, weight in gradients.items():
        assert (moved[tensor] - weight - weight.grad).abs().max() <= 1e-4 * max(weight.grad.abs().max(), floor), tensor

    if cfg.causal and isinstance(params.head, jf.HeadParams):
        new = jf.generate(params, inputs.x, cfg, max_new_tokens=6, **inputs.ours, **inputs.context(params, cfg))
        theirs = inputs.theirs
        for token in np.asarray(new).T:
            assert model(**theirs).logits[:, -1].argmax(-1).tolist() == token.tolist()
            more = {"decoder_input_ids" if cfg.encoder else "input_ids": torch.tensor(token)}
            if not cfg.encoder:
                more |= {"attention_mask": torch.ones(2).long(), "position_ids": theirs["position_ids"][:, -1] + 1}
            theirs = theirs | {name: torch.cat([theirs[name], x[:, None]], 1) for name, x in more.items()}


@pytest.mark.parametrize(("name", "settings"), TODAYS, ids=[name for name, _ in TODAYS])
def test_whole_packed_and_decoded_both_looped_and_scanned(tmp_path, name, settings):
    """The files have the names of Transformers' own modules here. The long sequence crosses a step of the chunks."""
    import torch

    settings = settings | {"max_position_embeddings": 160}
    model = tiny(name, settings, tmp_path, save_original_format=False)
    looped, cfg = jf.from_pretrained(tmp_path)
    tokens, segments = np.random.default_rng(0).integers(5, 50, (1, 75)), np.repeat([0, 1, 2], [31, 2, 42])

    def theirs(tokens):
        return model(torch.tensor(tokens), use_cache=False).logits.detach().numpy()

    whole, packed = theirs(tokens), np.concatenate([theirs(tokens[:, segments == index]) for index in range(3)], 1)
    scanned = jf.modify(looped, "stack.blocks", jf.stack_layers)
    for params, layout in ((looped, cfg), (scanned, cfg.replace(scan_layers=True))):
        close(jf.transformer(params, tokens, layout), whole, 1e-4)
        close(jf.transformer(params, tokens, layout, mask=jf.Mask(segments=segments)), packed, 1e-4)
        cache, logits = jf.init_cache(layout, 1, 75, params=params, rolling=True), []
        for chunk in np.split(tokens, [36, 37, 38, 74], axis=1):
            out, cache = jf.decode(params, chunk, layout, cache)
            logits.append(out)
        close(np.concatenate(logits, axis=1), whole, 1e-4)
    jf.save(tmp_path / "ours.safetensors", scanned, cfg.replace(scan_layers=True))
    loaded, loaded_cfg = jf.load(tmp_path / "ours.safetensors")
    chex.assert_trees_all_equal(loaded, scanned)
    assert loaded_cfg == cfg.replace(scan_layers=True)


def test_every_family_is_among_them():
    import transformers

    assert {getattr(transformers, name).config_class.model_type for name, _ in TINY} == set(FAMILIES)
    assert len(FAMILIES) == 38


@pytest.mark.parametrize("kind", FAMILIES)
def test_transformers_has_a_class_for_each_head_that_is_written(kind):
    import transformers

    family = recognise(least_settings(kind))[0]
    assert hasattr(transformers, family.name + family.base_class)
    for ending, head in family.heads.items():
        assert hasattr(transformers, family.name + ending) == head.is_in_transformers, ending


@pytest.mark.parametrize("kind", FAMILIES)
def test_defaults_are_those_of_transformers(kind):
    import transformers

    published = json.loads(transformers.AutoConfig.for_model(**least_settings(kind)).to_json_string(use_diff=False))
    ours, theirs = (recognise(settings)[2] for settings in (least_settings(kind), published))
    assert len({cfg.replace(head_dim=cfg.head_size, num_kv_heads=cfg.kv_heads) for cfg in (ours, theirs)}) == 1
    family = FAMILIES[kind]
    if any(head.classifier is not None for head in family.heads.values()):
        assert family.default_labels == len(published["id2label"])
    if ours.causal and ours.encoder is None:
        assert family.defaults.get("pad_token_id") == published["pad_token_id"]


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("modernbert", {"global_rope_theta": 500.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 4}),
        ("gemma3_text", {"rope_theta": 500.0, "rope_local_base_freq": 50.0}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_theta": 500.0}),
        ("gemma", {"hidden_act": "gelu"}),
        ("t5", {"tie_word_embeddings": False}),
    ],
)  # fmt: skip
def test_older_fields_mean_what_they_mean_to_transformers(kind, older):
    import transformers

    ours = recognise({"model_type": kind} | older)[2]
    theirs = recognise(json.loads(transformers.AutoConfig.for_model(kind, **older).to_json_string(use_diff=False)))[2]
    assert ours.replace(num_kv_heads=ours.kv_heads) == theirs.replace(num_kv_heads=theirs.kv_heads)


def test_a_new_classifier_on_a_base_model_goes_back(tmp_path):
    import transformers

    tiny("BertForMaskedLM", BERT, tmp_path / "in")
    params, cfg = jf.from_pretrained(tmp_path / "in")
    linears = (jf.init_linear(jax.random.key(width), 32, width) for width in (7, 32))
    params = params.replace(head=jf.TaskHead(*linears, pooling="first"))
    scanned = params.replace(stack=params.stack.replace(blocks=jf.stack_layers(params.stack.blocks)))
    jf.save_pretrained(tmp_path / "out", scanned, cfg.replace(scan_layers=True, dropout=0.3), like=tmp_path / "in")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    Inputs(params, cfg).agree(params, cfg, model)


def add_tensors(folder, names):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: np.ones(3, np.float32) for name in names}, folder / "model.safetensors")


def test_a_layer_for_multi_token_prediction_is_left_out_and_any_other_is_refused(tmp_path):
    model = tiny("DeepseekV3ForCausalLM", LATENT, tmp_path)
    add_tensors(tmp_path, ["model.layers.4.enorm.weight"])
    with pytest.warns(UserWarning, match=r"left out model.layers.4.enorm"):
        params, cfg = jf.from_pretrained(tmp_path, dtype=jnp.bfloat16)
    bias = model.model.layers[3].mlp.gate.e_score_correction_bias  # Rounding it would change the choice of experts.
    np.testing.assert_array_equal(params.stack.blocks[3].ffn.routing.bias, bias.numpy())
    cache = jf.init_cache(cfg, 1, 9, params=params)
    assert [x.shape for x in jax.tree.leaves(cache.layers)] == [(1, 1, 9, 11 + 6)] * 4
    add_tensors(tmp_path, ["model.layers.5.enorm.weight"])
    with pytest.raises(ValueError, match=r"layers.5.enorm.weight has no place"):
        jf.from_pretrained(tmp_path)


def test_gemma_4_files_may_hold_projections_for_layers_that_read_shared_keys(tmp_path):
    model = tiny("Gemma4ForCausalLM", GEMMA4 | PER_LAYER, tmp_path)
    add_tensors(tmp_path, [f"model.layers.3.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")])
    params, cfg = jf.from_pretrained(tmp_path)
    Inputs(params, cfg).agree(params, cfg, model)
    assert ["k" in layer for layer in jf.init_cache(cfg, 1, 9, params=params).layers] == [True] * 3 + [False] * 3
