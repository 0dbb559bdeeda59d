"""gpt-oss: attention with sinks, and clamped experts that have biases."""

from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config, has_attention_bias
from jaxformer.interop.hub.family import Layer, Settings
from jaxformer.interop.hub.places import split_columns
from jaxformer.interop.hub.settings import FULL, SLIDING, by_layer, layer_types, rope
from jaxformer.layers.experts import Experts
from jaxformer.models.block import BlockParams

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _config(s: Settings) -> Config:
    s = s | {"hidden_act": "silu", "rope_parameters": s.get("rope_parameters") or _YARN}
    cfg = decoder_config(s, **rope(s), num_experts=s["num_local_experts"], active_experts=s["num_experts_per_tok"])
    windows = {FULL: None, SLIDING: s["sliding_window"]}
    return by_layer(cfg, [{"window": windows[kind]} for kind in layer_types(s, lambda index: index % 2 == 0)])


def _experts(layer: Layer) -> Experts:
    modules, count = layer.modules.inside("mlp"), layer.settings["num_local_experts"]
    d, units = layer.cfg.d_model, layer.cfg.ffn_size

    def alternating(name: str, *shape: int) -> list[Any]:
        return split_columns(modules.tensor(name, *shape, 2 * units), [units, units], groups=units)

    gate, up = alternating("experts.gate_up_proj", count, d)
    gate_bias, up_bias = alternating("experts.gate_up_proj_bias", count)
    return Experts(
        router=modules.linear("router", d, count, bias=True),
        up=up,
        down=modules.tensor("experts.down_proj", count, units, d),
        gate=gate,
        renormalize=True,
        up_bias=up_bias,
        gate_bias=gate_bias,
        down_bias=modules.tensor("experts.down_proj_bias", count, d),
        clamp=layer.settings["swiglu_limit"],
        up_offset=1.0,
        swish_beta=layer.settings["swiglu_alpha"],
    )


def _layer(block: BlockParams, layer: Layer) -> BlockParams:
    sinks = layer.modules.tensor("self_attn.sinks", layer.cfg.num_heads)
    return block.replace(attention=block.attention.replace(sinks=sinks), ffn=_experts(layer))


GPT_OSS = LLAMA.replace(
    name="GptOss",
    defaults=LLAMA.defaults | {
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "attention_bias": True, "sliding_window": 128, "rope_theta": 150000.0,
        "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
        "layer_types": None,
    },
    aliases={"num_experts": "num_local_experts"},
    config=_config,
    layer=_layer,
    has_bias=has_attention_bias,
    overflows_float16=True,
)  # fmt: skip
