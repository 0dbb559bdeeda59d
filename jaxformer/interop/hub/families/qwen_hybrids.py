"""Qwen3-Next and Qwen3.5, which mix the gated delta rule with gated attention."""

from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config
from jaxformer.interop.hub.families.qwen import QWEN3, QWEN3_MOE, ffn_of_layer
from jaxformer.interop.hub.family import Layer, Settings
from jaxformer.interop.hub.settings import FULL, LINEAR, by_layer, mixers, partial_rope
from jaxformer.layers.gated_delta import GatedDelta
from jaxformer.models.block import BlockParams


def _mixers(s: Settings) -> list[Settings]:
    if s["linear_num_value_heads"] % s["linear_num_key_heads"]:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    return mixers(
        s, {LINEAR: "gated_delta"}, lambda index: LINEAR if (index + 1) % s["full_attention_interval"] else FULL
    )


def _config(s: Settings) -> Config:
    return by_layer(decoder_config(s, **partial_rope(s), qk_norm=True), _mixers(s))


def _config_with_experts(s: Settings) -> Config:
    cfg = _config(s | {"intermediate_size": s["moe_intermediate_size"]})
    return cfg.replace(num_experts=s["num_experts"], active_experts=s["num_experts_per_tok"])


def _config_of_next(s: Settings) -> Config:
    layers = [mixer | ffn_of_layer(s, index) for index, mixer in enumerate(_mixers(s))]
    return by_layer(decoder_config(s, **partial_rope(s), qk_norm=True), layers)


def _gated_delta(layer: Layer) -> GatedDelta:
    s, modules, d = layer.settings, layer.modules.inside("linear_attn"), layer.cfg.d_model
    key_heads, heads = s["linear_num_key_heads"], s["linear_num_value_heads"]
    keys, values = key_heads * s["linear_key_head_dim"], heads * s["linear_value_head_dim"]
    if s["model_type"] == "qwen3_next":
        query, key, value, gate = modules.linears("in_proj_qkvz", d, [keys, keys, values, values], groups=key_heads)
        beta, step = modules.linears("in_proj_ba", d, [heads, heads], groups=key_heads)
    else:
        query, key, value = modules.linears("in_proj_qkv", d, [keys, keys, values])
        gate = modules.linear("in_proj_z", d, values)
        beta, step = modules.linear("in_proj_b", d, heads), modules.linear("in_proj_a", d, heads)
    query_conv, key_conv, value_conv = modules.convolutions("conv1d", s["linear_conv_kernel_dim"], [keys, keys, values])
    return GatedDelta(
        query, key, value, query_conv, key_conv, value_conv, beta, step,
        log_rate=modules.tensor("A_log", heads, is_wide=True),
        step_bias=modules.tensor("dt_bias", heads, is_wide=True),
        norm=modules.norm("norm", s["linear_value_head_dim"]),
        gate=gate,
        out=modules.linear("out_proj", values, d),
        key_heads=None if key_heads == heads else key_heads,
        activation=layer.cfg.activation,
    )  # fmt: skip


def _gated_attention(attention: Any, layer: Layer) -> Any:
    cfg, bias = layer.cfg, layer.settings["attention_bias"]
    widths = [cfg.num_heads * cfg.head_size] * 2
    query, gate = layer.modules.linears("self_attn.q_proj", cfg.d_model, widths, groups=cfg.num_heads, bias=bias)
    return attention.replace(query=query, gate=gate)


def _layer(block: BlockParams, layer: Layer) -> BlockParams:
    modules, d = layer.modules.inside("mlp"), layer.cfg.d_model
    if layer.cfg.num_experts:
        shared = modules.gated_ffn("shared_expert", d, layer.settings["shared_expert_intermediate_size"])
        block = block.replace(
            ffn=block.ffn.replace(shared=shared, shared_gate=modules.linear("shared_expert_gate", d, 1))
        )
    if layer.cfg.mixer == "attention":
        return block.replace(attention=_gated_attention(block.attention, layer))
    return block.replace(attention=_gated_delta(layer))


QWEN3_5 = QWEN3.replace(
    name="Qwen3_5",
    base_class="TextModel",
    defaults=LLAMA.defaults | {
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "layer_types": None,
    },
    config=_config,
    layer=_layer,
    heads={
        "ForCausalLM": LLAMA.heads["ForCausalLM"],
        "TextForSequenceClassification": LLAMA.heads["ForSequenceClassification"],
    },
    norm_offset=1.0,
    extra_layers=("mtp.",),
)  # fmt: skip
QWEN3_5_MOE = QWEN3_5.replace(
    name="Qwen3_5Moe",
    defaults=QWEN3_5.defaults | {
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts_per_tok": 8, "num_experts": 256,
    },
    config=_config_with_experts,
    names=QWEN3_MOE.names,
    renaming=QWEN3_MOE.renaming,
    heads={"ForCausalLM": LLAMA.heads["ForCausalLM"]},
    renormalize_experts=True,
)  # fmt: skip
QWEN3_NEXT = QWEN3_5_MOE.replace(
    name="Qwen3Next",
    base_class="Model",
    defaults=QWEN3_5_MOE.defaults | {
        "vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48, "num_experts_per_tok": 10,
        "num_experts": 512, "decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": True,
    },
    config=_config_of_next,
    heads=LLAMA.heads,
    variant=QWEN3_MOE.variant,
)  # fmt: skip
