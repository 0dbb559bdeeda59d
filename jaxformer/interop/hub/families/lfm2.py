"""LFM2, which mixes gated short convolutions with attention."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config
from jaxformer.interop.hub.family import Layer, Settings
from jaxformer.interop.hub.settings import FULL, by_layer, mixers, rope
from jaxformer.layers.short_conv import ShortConv
from jaxformer.models.block import BlockParams


def _ffn_size(s: Settings) -> int:
    size, multiple = s["intermediate_size"], s["block_multiple_of"]
    if not s["block_auto_adjust_ff_dim"]:
        return size
    size = int(2 * size / 3)
    if s["block_ffn_dim_multiplier"] is None:
        return size
    return -(-int(s["block_ffn_dim_multiplier"] * size) // multiple) * multiple


def _config(s: Settings) -> Config:
    def kind(index: int) -> str:
        return FULL if s["full_attn_idxs"] is None or index in s["full_attn_idxs"] else "conv"

    as_llama = {"hidden_act": "silu", "rms_norm_eps": s["norm_eps"], "intermediate_size": _ffn_size(s)}
    cfg = decoder_config(s | as_llama | {"attention_dropout": 0.0}, **rope(s), qk_norm=True)
    return by_layer(cfg, mixers(s, {"conv": "conv"}, kind))


def _layer(block: BlockParams, layer: Layer) -> BlockParams:
    if layer.cfg.mixer == "attention":
        return block
    modules, d, bias = layer.modules.inside("conv"), layer.cfg.d_model, layer.settings["conv_bias"]
    input_gate, gate, value = modules.linears("in_proj", d, [d, d, d], bias=bias)
    (conv,) = modules.convolutions("conv", layer.settings["conv_L_cache"], [d], bias=bias)
    out = modules.linear("out_proj", d, d, bias=bias)
    return block.replace(attention=ShortConv(input_gate, gate, value, conv, out))


LFM2 = LLAMA.replace(
    name="Lfm2",
    defaults=LLAMA.defaults | {
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "tie_word_embeddings": True, "pad_token_id": 0,
        "rope_theta": 1e6, "conv_bias": False, "conv_L_cache": 3, "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True, "full_attn_idxs": None,
    },
    aliases={"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"},
    config=_config,
    names={
        **LLAMA.names, "final_norm": "embedding_norm", "attention_norm": "operator_norm", "ffn_norm": "ffn_norm",
        "out": "self_attn.out_proj", "query_norm": "self_attn.q_layernorm", "key_norm": "self_attn.k_layernorm",
        "gate": "feed_forward.w1", "up": "feed_forward.w3", "down": "feed_forward.w2",
    },
    layer=_layer,
    heads={"ForCausalLM": LLAMA.heads["ForCausalLM"]},
    has_bias=lambda s, part: False,
)  # fmt: skip
