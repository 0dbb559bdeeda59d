"""DistilBERT."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import TAGGERS, Family, Head, Settings
from jaxformer.interop.hub.settings import sizes


def _config(s: Settings) -> Config:
    return Config(
        **sizes(
            s
            | {
                "hidden_size": s["dim"],
                "num_attention_heads": s["n_heads"],
                "num_hidden_layers": s["n_layers"],
                "intermediate_size": s["hidden_dim"],
            },
            "activation",
        ),
        positions="learned",
        causal=False,
        norm_eps=1e-12,
        dropout=s["dropout"],
        attention_dropout=s["attention_dropout"],
    )


DISTILBERT = Family(
    name="DistilBert",
    prefix="distilbert.",
    defaults={
        "vocab_size": 30522, "max_position_embeddings": 512, "n_layers": 6, "n_heads": 12, "dim": 768,
        "hidden_dim": 3072, "dropout": 0.1, "attention_dropout": 0.1, "activation": "gelu", "tie_word_embeddings": True,
    },
    aliases={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    config=_config,
    names={
        "tokens": "embeddings.word_embeddings", "positions": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "layer": "transformer.layer.{}.",
        "query": "attention.q_lin", "key": "attention.k_lin", "value": "attention.v_lin", "out": "attention.out_lin",
        "attention_norm": "sa_layer_norm", "up": "ffn.lin1", "down": "ffn.lin2", "ffn_norm": "output_layer_norm",
    },
    heads={
        "ForMaskedLM": Head(
            kernel="vocab_projector", bias=("vocab_projector.bias",), transform="vocab_transform",
            norm="vocab_layer_norm",
        ),
        "ForSequenceClassification": Head(
            classifier="classifier", transform="pre_classifier", pooling="first", activation="relu"
        ),
        **TAGGERS,
    },
)  # fmt: skip
