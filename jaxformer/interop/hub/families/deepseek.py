"""DeepSeek-V3, with latent attention, and GLM-4.5, which has its experts but ordinary attention."""

import dataclasses
import math
from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config
from jaxformer.interop.hub.families.qwen import QWEN3_MOE
from jaxformer.interop.hub.family import Layer, Settings
from jaxformer.interop.hub.places import pairs_to_halves
from jaxformer.interop.hub.settings import by_layer, partial_rope, require, rope, yarn_gain_on_scores
from jaxformer.layers.latent_attention import LatentAttention
from jaxformer.layers.linear import Linear
from jaxformer.layers.routing import Routing
from jaxformer.models.block import BlockParams
from jaxformer.models.transformer import TransformerParams

_LATENT_EPS = 1e-6  # In the two latent norms, whatever rms_norm_eps says.


def _with_experts(cfg: Config, s: Settings) -> Config:
    require(s, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)  # Fields of the publishers' own code.
    dense = {"num_experts": None, "active_experts": None, "d_ff": s["intermediate_size"]}
    sparse = {
        "num_experts": s["n_routed_experts"],
        "active_experts": s["num_experts_per_tok"],
        "d_ff": s["moe_intermediate_size"],
    }
    return by_layer(cfg, [dense if index < s["first_k_dense_replace"] else sparse for index in range(cfg.num_layers)])


def _plain_scale(s: Settings) -> float:
    return (s["qk_nope_head_dim"] + s["qk_rope_head_dim"]) ** -0.5


def _deepseek_config(s: Settings) -> Config:
    require(s, num_key_value_heads=s["num_attention_heads"], head_dim=s["qk_rope_head_dim"])
    scale = _plain_scale(s) * yarn_gain_on_scores(s)
    cfg = decoder_config(s | {"head_dim": s["qk_nope_head_dim"]}, **rope(s), mixer="latent", attention_scale=scale)
    return _with_experts(cfg, s)


def _glm_config(s: Settings) -> Config:
    s = s | {"head_dim": s["head_dim"] or s["hidden_size"] // s["num_attention_heads"]}
    return _with_experts(decoder_config(s, **partial_rope(s), qk_norm=s["use_qk_norm"]), s)


def _latent_attention(layer: Layer) -> LatentAttention:
    s, modules, d, heads = layer.settings, layer.modules.inside("self_attn"), layer.cfg.d_model, layer.cfg.num_heads
    keys, rotary, values = heads * s["qk_nope_head_dim"], s["qk_rope_head_dim"], heads * s["v_head_dim"]
    rank, query_rank, bias = s["kv_lora_rank"], s["q_lora_rank"], s["attention_bias"]
    query_name = "q_proj" if query_rank is None else "q_b_proj"
    query, rotary_query = modules.linears(query_name, query_rank or d, [keys, heads * rotary], groups=heads)
    latent, rotary_key = modules.linears("kv_a_proj_with_mqa", d, [rank, rotary], bias=bias)
    if s["rope_interleave"]:
        rotary_query, rotary_key = pairs_to_halves(rotary_query), pairs_to_halves(rotary_key)
    key_up, value_up = modules.linears("kv_b_proj", rank, [keys, values], groups=heads)
    return LatentAttention(
        query, rotary_query, latent, rotary_key, modules.norm("kv_a_layernorm", rank), key_up.kernel, value_up.kernel,
        out=modules.linear("o_proj", values, d, bias=bias),
        query_latent=None if query_rank is None else modules.linear("q_a_proj", d, query_rank, bias=bias),
        query_norm=None if query_rank is None else modules.norm("q_a_layernorm", query_rank),
        rms_eps=None if layer.cfg.norm_eps == _LATENT_EPS else _LATENT_EPS,
    )  # fmt: skip


def _layer(block: BlockParams, layer: Layer) -> BlockParams:
    s, modules, cfg = layer.settings, layer.modules.inside("mlp"), layer.cfg
    if cfg.mixer == "latent":
        block = block.replace(attention=_latent_attention(layer))
    if cfg.num_experts is None:
        return block
    has_groups = s["topk_group"] != s["n_group"]
    routing = Routing(
        bias=modules.tensor("gate.e_score_correction_bias", cfg.num_experts, is_wide=True),
        scoring="sigmoid",
        groups=s["n_group"] if has_groups else 1,
        active_groups=s["topk_group"] if has_groups else None,
        scale=s["routed_scaling_factor"],
    )
    shared = modules.gated_ffn("shared_experts", cfg.d_model, cfg.ffn_size * s["n_shared_experts"])
    router = Linear(dataclasses.replace(block.ffn.router.kernel, is_wide=True))  # type: ignore[arg-type]
    return block.replace(ffn=block.ffn.replace(router=router, routing=routing, shared=shared))


def _variant(s: Settings) -> dict[str, Any]:
    """Files hold the layers for multi-token prediction after the model's own."""
    first, count = s["num_hidden_layers"], min(s["num_nextn_predict_layers"] or 0, 64)
    return {
        "renormalize_experts": bool(s["norm_topk_prob"]),
        "extra_layers": tuple(f"layers.{index}." for index in range(first, first + count)),
    }


def _amend(s: Settings, params: TransformerParams, cfg: Config) -> Settings:
    """A scaled RoPE also sets the scale of the scores here. This finds the mscale_all_dim that gives cfg's."""
    layer, field = cfg.for_layer(0), "rope_scaling" if s.get("rope_scaling") else "rope_parameters"
    scale, scaling = layer.attention_scale, layer.rope_scaling
    if scale is None or scaling is None or scaling.factor == 1 or scale == _plain_scale(s) * yarn_gain_on_scores(s):
        return {}
    weight = 10 * (math.sqrt(scale / _plain_scale(s)) - 1) / math.log(scaling.factor)
    return {field: s[field] | {"mscale_all_dim": round(weight, 12)}}


def _glm_variant(s: Settings) -> dict[str, Any]:
    return _variant(s) | ({"names": QWEN3_MOE.names} if s["use_qk_norm"] else {})


DEEPSEEK_V3 = LLAMA.replace(
    name="DeepseekV3",
    defaults=LLAMA.defaults | {
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "max_position_embeddings": 4096, "kv_lora_rank": 512, "q_lora_rank": 1536,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "rope_interleave": True,
        "moe_intermediate_size": 2048, "n_shared_experts": 1, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3, "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    },
    aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    config=_deepseek_config,
    names={**QWEN3_MOE.names, "query_norm": None, "key_norm": None},
    renaming=QWEN3_MOE.renaming,
    layer=_layer,
    has_bias=lambda s, part: part in ("query", "key", "value") and s["attention_bias"],
    variant=_variant,
    amend=_amend,
)  # fmt: skip
GLM4_MOE = DEEPSEEK_V3.replace(
    name="Glm4Moe",
    defaults=DEEPSEEK_V3.defaults | {
        "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408, "n_routed_experts": 128, "routed_scaling_factor": 1.0, "n_group": 1,
        "topk_group": 1, "first_k_dense_replace": 1, "use_qk_norm": False, "partial_rotary_factor": 0.5,
    },
    config=_glm_config,
    heads={"ForCausalLM": LLAMA.heads["ForCausalLM"]},
    variant=_glm_variant,
    amend=LLAMA.amend,
)  # fmt: skip
