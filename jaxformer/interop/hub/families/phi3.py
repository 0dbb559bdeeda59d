"""Phi-3."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config
from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.settings import partial_rope, require, rope_parameters


def _config(s: Settings) -> Config:
    require(rope_parameters(s), rope_type="default", type="default")  # Here every other name means longrope.
    dropouts = {"dropout": s["resid_pdrop"], "embedding_dropout": 0.0}
    return decoder_config(s, **partial_rope(s), **dropouts, window=s["sliding_window"])


PHI3 = LLAMA.replace(
    name="Phi3",
    defaults=LLAMA.defaults | {
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "resid_pdrop": 0.0, "sliding_window": None, "pad_token_id": 32000,
    },
    config=_config,
    names={
        **LLAMA.names,
        **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
        **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    },
    has_bias=lambda s, part: False,
)  # fmt: skip
