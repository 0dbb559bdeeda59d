"""Mistral, and Mixtral with its experts."""

from jaxformer.inputs.config import Config
from jaxformer.inputs.rope_scaling import YarnScaling
from jaxformer.interop.hub.families.llama import LLAMA
from jaxformer.interop.hub.family import JOINED_EXPERTS, Renaming, Settings
from jaxformer.interop.hub.settings import FULL, SLIDING, by_layer, layer_types
from jaxformer.models.transformer import TransformerParams


def _config(s: Settings) -> Config:
    windows = {FULL: None, SLIDING: s["sliding_window"]}
    return by_layer(LLAMA.config(s), [{"window": windows[kind]} for kind in layer_types(s, lambda index: True)])


def _config_with_experts(s: Settings) -> Config:
    """Mixtral has one window for all layers, whatever layer_types says."""
    experts = {"num_experts": s["num_local_experts"], "active_experts": s["num_experts_per_tok"]}
    return LLAMA.config(s).replace(window=s["sliding_window"], **experts)


def _amend(s: Settings, params: TransformerParams, cfg: Config) -> Settings:
    """Transformers leaves Mixtral's head_dim as None, on which its YaRN fails."""
    is_yarn = isinstance(cfg.for_layer(0).rope_scaling, YarnScaling)
    return {"head_dim": s["head_dim"] or s["hidden_size"] // s["num_attention_heads"]} if is_yarn else {}


MISTRAL = LLAMA.replace(
    name="Mistral",
    defaults=LLAMA.defaults
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    config=_config,
    amend=_amend,
    has_bias=lambda s, part: False,
)
MIXTRAL = MISTRAL.replace(
    name="Mixtral",
    defaults=MISTRAL.defaults | {
        "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    aliases={"num_experts": "num_local_experts"},
    config=_config_with_experts,
    names={
        **LLAMA.names, "router": "block_sparse_moe.gate", "expert": "block_sparse_moe.experts.{}.",
        "expert_gate": "w1", "expert_up": "w3", "expert_down": "w2",
    },
    renaming=Renaming(".experts.gate_up_proj", {"router": "mlp.gate", **JOINED_EXPERTS}),
    variant=lambda s: {"renormalize_experts": True if s["num_experts_per_tok"] == 1 else None},
)  # fmt: skip
