"""Qwen2, Qwen3, and Qwen3 with experts."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, has_attention_bias
from jaxformer.interop.hub.family import JOINED_EXPERTS, Renaming, Settings
from jaxformer.interop.hub.settings import FULL, SLIDING, by_layer, layer_types


def _config(s: Settings) -> Config:
    windows = {FULL: None, SLIDING: s["sliding_window"] if s["use_sliding_window"] else None}
    cfg, kinds = LLAMA.config(s), layer_types(s, lambda index: index >= s["max_window_layers"])
    return by_layer(cfg, [{"window": windows[kind]} for kind in kinds])


def ffn_of_layer(s: Settings, index: int) -> Settings:
    if index in (s["mlp_only_layers"] or ()) or (index + 1) % s["decoder_sparse_step"] or not s["num_experts"]:
        return {"num_experts": None, "active_experts": None, "d_ff": s["intermediate_size"]}
    return {
        "num_experts": s["num_experts"],
        "active_experts": s["num_experts_per_tok"],
        "d_ff": s["moe_intermediate_size"],
    }


def _config_with_experts(s: Settings) -> Config:
    cfg = LLAMA.config(s).replace(qk_norm=True, window=s["sliding_window"] if s["use_sliding_window"] else None)
    return by_layer(cfg, [ffn_of_layer(s, index) for index in range(cfg.num_layers)])


QWEN2 = LLAMA.replace(
    name="Qwen2",
    defaults=LLAMA.defaults | {
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28, "use_sliding_window": False, "layer_types": None,
    },
    config=_config,
    has_bias=lambda s, part: part in ("query", "key", "value"),
)  # fmt: skip
QWEN3 = QWEN2.replace(
    name="Qwen3",
    defaults=QWEN2.defaults | {"head_dim": 128},
    config=lambda s: _config(s).replace(qk_norm=True),
    names={**LLAMA.names, "query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"},
    has_bias=has_attention_bias,
)
QWEN3_MOE = QWEN3.replace(
    name="Qwen3Moe",
    defaults=QWEN2.defaults | {
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_experts": 128,
        "norm_topk_prob": False, "mlp_only_layers": None,
    },
    aliases={"num_local_experts": "num_experts"},
    config=_config_with_experts,
    names={
        **QWEN3.names, "router": "mlp.gate", "expert": "mlp.experts.{}.",
        "expert_gate": "gate_proj", "expert_up": "up_proj", "expert_down": "down_proj",
    },
    renaming=Renaming(".experts.gate_up_proj", JOINED_EXPERTS),
    variant=lambda s: {"renormalize_experts": bool(s["norm_topk_prob"])},
)  # fmt: skip
