"""MPNet."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.roberta import ROBERTA
from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.settings import require


def _config(s: Settings) -> Config:
    require(s, relative_attention_num_buckets=32, relative_attention_max_distance=128, is_decoder=False)
    return ROBERTA.config(s)


MPNET = ROBERTA.replace(
    name="MPNet",
    prefix="mpnet.",
    defaults=ROBERTA.defaults | {
        "vocab_size": 30527, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128,
    },
    config=_config,
    names={
        "tokens": "embeddings.word_embeddings", "positions": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm", "score": "encoder.relative_attention_bias",
        "layer": "encoder.layer.{}.",
        "query": "attention.attn.q", "key": "attention.attn.k", "value": "attention.attn.v", "out": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
        "up": "intermediate.dense", "down": "output.dense", "ffn_norm": "output.LayerNorm",
    },
    heads={ending: head for ending, head in ROBERTA.heads.items() if ending != "ForCausalLM"},
    variant=lambda s: {"unused_positions": 2},
)  # fmt: skip
