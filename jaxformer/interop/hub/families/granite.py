"""Granite 4, which mixes Mamba-2 with attention, and may have experts beside its FFN."""

import math

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config, has_attention_bias
from jaxformer.interop.hub.family import Layer, Renaming, Settings
from jaxformer.interop.hub.settings import LINEAR, by_layer, mixers, rope
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.mamba2 import Mamba2
from jaxformer.models.block import BlockParams


def _config(s: Settings) -> Config:
    cfg = decoder_config(
        s,
        attention_scale=s["attention_multiplier"],
        embedding_scale=s["embedding_multiplier"],
        residual_scale=s["residual_multiplier"],
        logit_scale=1 / s["logits_scaling"],
    )
    cfg = cfg.replace(**rope(s)) if s["position_embedding_type"] == "rope" else cfg.replace(positions="none")
    if s["num_local_experts"]:
        cfg = cfg.replace(num_experts=s["num_local_experts"], active_experts=s["num_experts_per_tok"])
    else:
        cfg = cfg.replace(d_ff=s["shared_intermediate_size"])
    if s["mamba_d_head"] not in ("auto", _channels(s) / s["mamba_n_heads"]) or _channels(s) % s["mamba_n_heads"]:
        raise ValueError("mamba_n_heads * mamba_d_head must equal mamba_expand * hidden_size")
    _step_limits(s)
    return by_layer(cfg, mixers(s, {LINEAR: "mamba2", "mamba": "mamba2"}, lambda index: LINEAR))


def _channels(s: Settings) -> int:
    return int(s["mamba_expand"] * s["hidden_size"])


def _step_limits(s: Settings) -> tuple[float, float] | None:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    least, most = (float(x["__float__"] if isinstance(x, dict) else x) for x in s["time_step_limit"] or (0, math.inf))
    return None if (least, most) == (0, math.inf) else (least, most)


def _mamba(layer: Layer) -> Mamba2:
    s, modules, d = layer.settings, layer.modules.inside("mamba"), layer.cfg.d_model
    channels, states, heads = _channels(s), s["mamba_n_groups"] * s["mamba_d_state"], s["mamba_n_heads"]
    widths, bias = [channels, states, states], s["mamba_proj_bias"]
    gate, value, key, query, step = modules.linears("in_proj", d, [channels, *widths, heads], bias=bias)
    convolutions = modules.convolutions("conv1d", s["mamba_d_conv"], widths, bias=s["mamba_conv_bias"])
    value_conv, key_conv, query_conv = convolutions
    return Mamba2(
        query, key, value, query_conv, key_conv, value_conv, step,
        log_rate=modules.tensor("A_log", heads, is_wide=True),
        step_bias=modules.tensor("dt_bias", heads, is_wide=True),
        skip=modules.tensor("D", heads),
        gate=gate,
        norm_scale=modules.tensor("norm.weight", channels),
        out=modules.linear("out_proj", channels, d, bias=bias),
        groups=s["mamba_n_groups"],
        step_limits=_step_limits(s),
        activation=layer.cfg.activation,
    )  # fmt: skip


def _layer(block: BlockParams, layer: Layer) -> BlockParams:
    if layer.cfg.mixer == "mamba2":
        block = block.replace(attention=_mamba(layer))
    modules, d, width = (
        layer.modules.inside("shared_mlp"),
        layer.cfg.d_model,
        layer.settings["shared_intermediate_size"],
    )
    gate, up = modules.linears("input_linear", d, [width, width])
    dense = FeedForwardParams(up, modules.linear("output_linear", width, d), gate)
    return block.replace(ffn=block.ffn.replace(shared=dense) if layer.cfg.num_experts else dense)


GRANITE_MOE_HYBRID = LLAMA.replace(
    name="GraniteMoeHybrid",
    defaults=LLAMA.defaults | {
        "embedding_multiplier": 1.0, "logits_scaling": 1.0, "residual_multiplier": 1.0, "attention_multiplier": 1.0,
        "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "position_embedding_type": None, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_head": "auto", "mamba_d_conv": 4, "mamba_expand": 2.0, "mamba_conv_bias": True,
        "mamba_proj_bias": False, "time_step_limit": None, "layer_types": None,
    },
    aliases={"layers_block_type": "layer_types"},
    config=_config,
    names={
        **LLAMA.names, "router": "block_sparse_moe.router.layer",
        "all_gates_and_ups": "block_sparse_moe.input_linear.weight",
        "all_downs": "block_sparse_moe.output_linear.weight",
    },
    renaming=Renaming(".experts.gate_up_proj", {
        "router": "block_sparse_moe.router",
        "all_gates_and_ups": "block_sparse_moe.experts.gate_up_proj", "all_downs": "block_sparse_moe.experts.down_proj",
    }),
    layer=_layer,
    heads={"ForCausalLM": LLAMA.heads["ForCausalLM"]},
    has_bias=has_attention_bias,
    renormalize_experts=True,
)  # fmt: skip
