"""Every attribute of a config that Transformers reads is honoured, is refused by name, or cannot change the result.

The attributes are found in the installed source. Each gets a value that is not its default. Those that we do not refuse
go into one config.json together, and the outputs must agree. One attribute can hide another, so each must also change
the model that we build, or else be listed here as having no effect.
"""

import collections
import dataclasses
import functools
import inspect
import re

import jax
import numpy as np
import pytest
from interop.hub.tiny_models import (
    FULL,
    LINEAR,
    SLIDING,
    TWO_ROPES,
    YARN,
    Inputs,
    has_task,
    least_settings,
    tiny,
    write_config,
)

import jaxformer as jf
from jaxformer.interop.hub.families import FAMILIES, recognise
from jaxformer.interop.hub.plan import Plan

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error:.*left out")]
FLIP = "the opposite of its default"

# fmt: off
VALUES = {
    "position_embedding_type": "rope",  # First, since without it RoPE's settings are not read.
    # Sizes
    "vocab_size": 50, "decoder_vocab_size": 55, "type_vocab_size": 3, "hidden_size": 32, "d_model": 32, "dim": 32,
    "n_embd": 32, "num_hidden_layers": 3, "n_layers": 2, "n_layer": 2, "num_layers": 1, "num_decoder_layers": 2,
    "encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 4, "n_heads": 4, "n_head": 4, "num_heads": 4,
    "encoder_attention_heads": 2, "decoder_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "d_kv": 6,
    "intermediate_size": 48, "hidden_dim": 48, "n_inner": 48, "ffn_dim": 48, "d_ff": 48, "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 40, "mlp_ratio": 2, "embedding_size": 16, "word_embed_proj_dim": 16,
    "max_position_embeddings": 40, "n_positions": 40, "max_source_positions": 6, "max_target_positions": 30,
    "num_mel_bins": 5, "image_size": 16, "patch_size": 4, "num_channels": 2,
    # Layers
    "hidden_act": "relu", "hidden_activation": "relu", "activation": "relu", "activation_function": "silu",
    "feed_forward_proj": "gated-silu", "layer_norm_eps": 0.1, "layer_norm_epsilon": 0.1, "rms_norm_eps": 0.1,
    "norm_eps": 0.1, "query_pre_attn_scalar": 3, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0,
    "sliding_window": 3, "local_attention": 4, "max_window_layers": 1, "sliding_window_pattern": 2,
    "global_attn_every_n_layers": 2, "no_rope_layer_interval": 2,
    "relative_attention_num_buckets": 8, "relative_attention_max_distance": 10,
    "rope_theta": 30.0, "rotary_emb_base": 30.0, "rope_local_base_freq": 5.0, "global_rope_theta": 30.0,
    "local_rope_theta": 5.0, "partial_rotary_factor": 0.5, "rotary_pct": 0.5, "original_max_position_embeddings": 20,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "num_local_experts": 5, "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 8,
    "decoder_sparse_step": 2, "token_classification_bias": False,
    **dict.fromkeys([
        "tie_word_embeddings", "is_decoder", "is_encoder_decoder", "add_cross_attention", "attention_bias", "mlp_bias",
        "norm_bias", "decoder_bias", "enable_bias", "qkv_bias", "scale_embedding", "use_parallel_residual",
        "scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn", "use_sliding_window",
        "layer_norm_elementwise_affine", "_remove_final_layer_norm", "use_bidirectional_attention", "norm_topk_prob",
        "share_encoder_decoder_embeddings", "sinusoidal_pos_embds", "use_mask_token", "classifier_bias",
    ], FLIP),
    # Other mixers, and richer experts
    "full_attention_interval": 2, "linear_conv_kernel_dim": 3, "linear_key_head_dim": 5, "linear_value_head_dim": 7,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "shared_expert_intermediate_size": 14, "conv_L_cache": 5,
    "full_attn_idxs": [1], "block_ffn_dim_multiplier": 1.2, "block_multiple_of": 7, "attention_multiplier": 0.4,
    "embedding_multiplier": 1.5, "logits_scaling": 0.8, "residual_multiplier": 0.6, "mamba_expand": 3,
    "mamba_n_heads": 6, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 5, "mamba_d_conv": 3,
    "mamba_chunk_size": 8, "shared_intermediate_size": 14,
    "time_step_limit": [0.9, 1.6], "first_k_dense_replace": 2, "kv_lora_rank": 11, "q_lora_rank": 13,
    "qk_nope_head_dim": 12, "qk_rope_head_dim": 6, "v_head_dim": 7, "n_routed_experts": 15, "n_group": 5,
    "topk_group": 2, "n_shared_experts": 2, "routed_scaling_factor": 1.7, "num_nextn_predict_layers": 2,
    "swiglu_alpha": 1.3, "swiglu_limit": 0.6, "global_head_dim": 12, "num_global_key_value_heads": 1,
    "top_k_experts": 3, "hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 53, "num_kv_shared_layers": 1,
    **dict.fromkeys([
        "conv_bias", "mamba_conv_bias", "mamba_proj_bias", "rope_interleave", "use_qk_norm", "attention_k_eq_v",
        "enable_moe_block", "use_double_wide_mlp",
    ], FLIP),
    "layer_types": None,  # For `VALUES_IN`.
    "is_causal": False,  # After is_decoder, which it contradicts.
    # Heads and tokens
    "classifier_activation": "silu", "classifier_pooling": "mean", "num_labels": 3, "problem_type": "regression",
    "id2label": {"0": "a", "1": "b", "2": "c"}, "label2id": {"a": 0, "b": 1, "c": 2},
    "pad_token_id": 3, "bos_token_id": 4, "eos_token_id": 4, "decoder_start_token_id": 4, "cls_token_id": 4,
    "sep_token_id": 4,
    # Training, initial weights, and ways to run
    "dropout": 0.11, "dropout_rate": 0.11, "hidden_dropout": 0.11, "hidden_dropout_prob": 0.11, "resid_pdrop": 0.11,
    "attention_dropout": 0.12, "attention_probs_dropout_prob": 0.12, "attn_pdrop": 0.12, "activation_dropout": 0.13,
    "mlp_dropout": 0.13, "embd_pdrop": 0.14, "embedding_dropout": 0.14, "classifier_dropout": 0.15, "qa_dropout": 0.15,
    "seq_classif_dropout": 0.15, "layerdrop": 0.5, "encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5,
    "drop_path_rate": 0.5, "router_jitter_noise": 0.5, "router_aux_loss_coef": 0.5, "sparse_pred_ignore_index": 5,
    "mask_time_prob": 0.5, "mask_time_length": 2, "mask_time_min_masks": 1, "mask_feature_prob": 0.5,
    "mask_feature_length": 2, "mask_feature_min_masks": 1, "initializer_range": 0.05, "initializer_factor": 0.5,
    "initializer_cutoff_factor": 1.0, "init_std": 0.05, "layerscale_value": 0.5, "chunk_size_feed_forward": 1,
    "output_attentions": True, "pretraining_tp": 2,
    **dict.fromkeys([
        "apply_spec_augment", "use_cache", "output_hidden_states", "output_router_logits", "sparse_prediction",
        "deterministic_flash_attn",
    ], FLIP),
    # For classes and uses that are not imported, such as a pooler, a backbone or Whisper's own `generate`
    "pooler_act": "relu", "pooler_output_size": 5, "encoder_stride": 2, "classifier_proj_size": 5,
    "summary_type": "mean", "summary_activation": "tanh", "summary_first_dropout": 0.5, "summary_last_dropout": 0.5,
    "median_filter_width": 3, "suppress_tokens": [5], "begin_suppress_tokens": [5], "forced_eos_token_id": 5,
    **dict.fromkeys([
        "summary_use_proj", "summary_proj_to_labels", "use_weighted_layer_sum", "apply_layernorm",
        "reshape_hidden_states",
    ], FLIP),
}
# These hide the effect of some above, so they are added for a second comparison, which takes a task's head.
OVERRIDES = {
    "layer_types": [FULL, FULL, SLIDING], "no_rope_layers": [0, 1, 1], "mlp_only_layers": [1], "rope_parameters": YARN,
    "rope_scaling": None, "dense_act_fn": "tanh", "is_gated_act": False, "scale_decoder_outputs": True,
    "use_swiglu_ffn": True, "do_layer_norm_before": False, "is_decoder": False,
    "block_ff_dim": 36, "block_auto_adjust_ff_dim": False, "tie_embedding": True,
    "per_layer_config": {"1": {"head_dim": 10}, "3": {"head_dim": 10}},
}
# Where a family needs other values than those. The second dict is for the second comparison.
_DELTA = {"num_key_value_heads": 1}, {"layer_types": [FULL, LINEAR, LINEAR]}
VALUES_IN = {
    "qwen3_5_text": _DELTA, "qwen3_5_moe_text": _DELTA, "qwen3_next": _DELTA,
    "lfm2": ({}, {"layer_types": [FULL, "conv", "conv"]}),
    "granitemoehybrid": ({"layer_types": ["mamba", "attention", "mamba"]}, _DELTA[1]),
    "olmo3": ({"num_hidden_layers": 4}, {"layer_types": [FULL, FULL, SLIDING, SLIDING]}),
    "glm4_moe": ({"partial_rotary_factor": 0.75}, {}),
    "deepseek_v3": ({"num_key_value_heads": 4}, {}),
    "gemma4_text": (
        {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "use_bidirectional_attention": "all"},
        {"layer_types": [SLIDING, FULL, SLIDING, SLIDING]},
    ),
}
# What a family may refuse, at the values above. The docstring of from_pretrained lists these.
REFUSED = {
    "is_causal", "add_cross_attention", "is_encoder_decoder", "use_bidirectional_attention", "partial_rotary_factor",
}
REFUSED_IN = {
    "mpnet": {"relative_attention_num_buckets"}, "modernbert": {"head_dim"}, "gpt_neox": {"head_dim"},
    "gpt2": {"scale_attn_weights", "scale_attn_by_inverse_layer_idx"},
    "opt": {"word_embed_proj_dim", "layer_norm_elementwise_affine"}, "phi3": {"rope_parameters", "rope_scaling"},
    "gemma3_text": {"attn_logit_softcapping"}, "deepseek_v3": {"head_dim"}, "gemma4_text": {"rope_scaling"},
}
NO_EFFECT = {
    # Names of labels and tokens, which are for `pretrained_info`, losses and generating. A head's size is its tensor's.
    "id2label", "label2id", "num_labels", "problem_type", "pad_token_id", "bos_token_id", "eos_token_id",
    "cls_token_id", "sep_token_id", "decoder_start_token_id", "forced_eos_token_id", "suppress_tokens",
    "begin_suppress_tokens",
    # Initial weights
    "initializer_range", "initializer_factor", "initializer_cutoff_factor", "init_std", "layerscale_value",
    "sinusoidal_pos_embds",
    # Only in training
    "classifier_dropout", "qa_dropout", "seq_classif_dropout", "hidden_dropout", "layerdrop", "encoder_layerdrop",
    "decoder_layerdrop", "drop_path_rate", "router_jitter_noise", "router_aux_loss_coef", "sparse_prediction",
    "sparse_pred_ignore_index", "apply_spec_augment", "mask_time_prob", "mask_time_length", "mask_time_min_masks",
    "mask_feature_prob", "mask_feature_length", "mask_feature_min_masks", "use_mask_token",
    # Other ways to compute or return the same numbers
    "use_cache", "output_attentions", "output_hidden_states", "output_router_logits", "chunk_size_feed_forward",
    "pretraining_tp", "reorder_and_upcast_attn", "deterministic_flash_attn", "is_encoder_decoder", "mamba_chunk_size",
    # For classes and uses that are not imported
    "pooler_act", "pooler_output_size", "encoder_stride", "classifier_proj_size", "use_weighted_layer_sum",
    "summary_type", "summary_activation", "summary_first_dropout", "summary_last_dropout", "summary_use_proj",
    "summary_proj_to_labels", "median_filter_width", "apply_layernorm", "reshape_hidden_states",
    "num_nextn_predict_layers",  # Multi-token prediction, whose layers are left out.
    "embedding_size",  # Only an error's condition reads it.
}
# Transformers keeps these, but computes nothing from them.
NO_EFFECT_IN = {
    "gpt_neox": {"is_decoder"}, "t5": {"is_decoder"}, "bart": {"is_decoder"}, "marian": {"is_decoder"},
    "phi3": {"embd_pdrop", "original_max_position_embeddings"},  # The second is for longrope, which is refused.
    "whisper": {"scale_embedding", "n_positions"}, "gpt_oss": {"hidden_act"},
    "granitemoehybrid": {"mamba_d_head"},  # It follows from the other sizes, and is checked against them.
}
NOT_SETTINGS = {
    "architectures", "dtype", "transformers_version",  # They describe the file.
    "_attn_implementation", "return_dict",  # How Transformers computes and returns the same numbers.
    "get_text_config", "text_config", "vision_config", "image_token_id", "mm_tokens_per_image",  # With images.
    "video_token_id", "audio_config", "audio_token_id", "standardize",
    "kv_sharing_modes",  # Gemma 4's config works it out.
    "out_features", "out_indices", "_out_features", "_out_indices",  # DINOv2 as a backbone.
}
# fmt: on


# config.x, getattr(config, "x") and hasattr(config, "x"), also through self.config or get_text_config().
READS = re.compile(r'config(?:\(\))?\.([A-Za-z_]\w*)|(?:get|has)attr\(\s*[\w.]*config(?:\(\))?,\s*"(\w+)"')
TOWERS = re.compile(r"^class (Qwen3_5|Gemma4)\w*(Vision|Audio|Clippable|Multimodal).*?(?=^class )", re.M | re.S)


def attributes_of(model_class):
    """What its modelling file reads, and what its config class takes in order to work those out."""
    from transformers import modeling_layers

    config_class, source = model_class.config_class, inspect.getsource(inspect.getmodule(model_class))
    source = TOWERS.sub("", source)
    for shared_head in set(re.findall(r"\bGenericFor\w+", source)):
        source += source_of(getattr(modeling_layers, shared_head))
    found = {dotted or quoted for dotted, quoted in READS.findall(source)}
    found |= {field.name for field in dataclasses.fields(config_class)}
    config_source = inspect.getsource(inspect.getmodule(config_class))
    if "rope_parameters" in found:
        config_source += source_of(config_class.convert_rope_params_to_dict)
    found |= set(re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', config_source))
    if "create_causal_mask" in source:
        found.add("is_causal")  # That function reads it.
    return {config_class.attribute_map.get(name, name) for name in found} - NOT_SETTINGS


source_of = functools.cache(inspect.getsource)


def class_of(kind, *, for_a_task):
    """The name of a class of this family. The classifiers of encoder-decoders take special inputs, so are left out."""
    family, _, cfg = recognise(least_settings(kind))
    tasks = [ending for ending, head in family.heads.items() if head.classifier and head.is_in_transformers]
    if for_a_task and kind == "llama":
        return "LlamaForTokenClassification"  # One family stands for all that share this head.
    if family.vocabulary_head is None or (for_a_task and tasks and cfg.encoder is None):
        return family.name + tasks[0]
    return family.name + family.vocabulary_head


def changed_settings(kind, name, values):
    """The attributes that this class reads, with their `values`, and apart from them those that are refused by name."""
    import transformers

    model_class = getattr(transformers, name)
    attributes, defaults = attributes_of(model_class), model_class.config_class()
    assert not attributes - {*VALUES, *OVERRIDES}, "Transformers reads attributes that have no value in this file"
    if kind == "modernbert" and values is VALUES:
        attributes.remove("sliding_window")  # It hides local_attention.
    settings, refused = {}, set()
    own, own_overrides = VALUES_IN.get(kind, ({}, {}))
    for attribute, value in (values | own | ({} if values is VALUES else own_overrides)).items():
        if attribute not in attributes or value is None:
            continue
        if value is FLIP:
            value = not getattr(defaults, attribute, False)
        if attribute == "rope_parameters" and FULL in defaults.rope_parameters:
            value = TWO_ROPES
        try:
            recognise(least_settings(kind) | settings | {attribute: value})
        except ValueError as error:
            if "is not implemented" in str(error):
                assert attribute in str(error) or (attribute.startswith("rope_") and "rope_type" in str(error))
                refused.add(attribute)
                continue
        settings[attribute] = value  # Any other error is of sizes that do not fit yet, and would come again.
    return settings, refused


def our_model(kind, name, settings):
    """All that we make of these settings: the Config, the parts, and the shapes in which their tensors are read."""
    try:
        family, settings, cfg = recognise(least_settings(kind) | {"architectures": [name]} | settings)
    except ValueError:  # Sizes that do not fit together.
        return None
    head = family.task_of(settings) or family.heads[family.vocabulary_head]
    places, structure = jax.tree.flatten(Plan(family, settings, cfg, head).model())
    views = [place.view(np.broadcast_to(0, place.stored_shape)) for place in places if getattr(place, "view", None)]
    return cfg, structure, [x.shape for x in (*places, *views)]


def attributes_that_we_use(kind, name, settings):
    whole = our_model(kind, name, settings)
    return {
        attribute
        for attribute in settings
        if our_model(kind, name, {other: settings[other] for other in settings if other != attribute}) != whole
    }


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_attribute(tmp_path, kind):
    given, used, refused = set(), set(), set()
    for values, for_a_task in ((VALUES, False), (VALUES | OVERRIDES, True)):
        name = class_of(kind, for_a_task=for_a_task)
        settings, refusals = changed_settings(kind, name, values)
        model = tiny(name, settings, folder := tmp_path / f"{for_a_task}")
        write_config(folder, model, settings)
        params, cfg = jf.from_pretrained(folder, task_head=has_task(name))
        Inputs(params, cfg, pad=VALUES["pad_token_id"]).agree(params, cfg, model)
        given |= set(settings)
        used |= attributes_that_we_use(kind, name, settings)
        refused |= refusals
    if kind != "llama":
        given.discard("token_classification_bias")  # See `class_of`.
    assert refused <= REFUSED | REFUSED_IN.get(kind, set())
    assert given - used - refused - NO_EFFECT == NO_EFFECT_IN.get(kind, set())


# By family, the rates at which Transformers drops out more often than we do in the walk's model, or with a minus, less
# often. docs/other-libraries.md lists these places.
EXTRA_DROPOUT = {
    "distilbert": {0.11: -2},  # Not after attention, in two layers.
    "modernbert": {0.12: 3},  # After attention too, in three layers.
    "t5": {0.11: 2},  # After both final norms too.
}


def our_dropout(cfg):
    """How many times a forward pass drops out at each rate."""
    attentions = 1 if cfg.encoder is None else 2
    rates = [cfg.dropout if cfg.embedding_dropout is None else cfg.embedding_dropout]
    for index in range(cfg.num_layers):
        attends = cfg.for_layer(index).mixer in ("attention", "latent")
        rates += [cfg.dropout, cfg.attention_dropout if attends else 0] * attentions + [cfg.dropout, cfg.ffn_dropout]
    counts = collections.Counter(rate for rate in rates if rate)
    return counts if cfg.encoder is None else counts + our_dropout(cfg.encoder)


@pytest.mark.parametrize("kind", FAMILIES)
def test_dropout_is_theirs_or_documented(tmp_path, monkeypatch, kind):
    import torch

    name, extra = class_of(kind, for_a_task=False), collections.Counter()
    settings, _ = changed_settings(kind, name, VALUES)
    settings |= {attribute: 0.0 for attribute in settings if attribute.endswith("layerdrop")}
    model = tiny(name, settings | {"apply_spec_augment": False, "chunk_size_feed_forward": 0}, tmp_path)
    params, cfg = jf.from_pretrained(tmp_path, task_head=has_task(name))

    def dropout(x, p=0.5, training=True, inplace=False):
        extra[p] += training
        return x

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    Inputs(params, cfg).their_output(model.train())
    extra.subtract(our_dropout(cfg))
    assert {rate: count for rate, count in extra.items() if rate and count} == EXTRA_DROPOUT.get(kind, {})
