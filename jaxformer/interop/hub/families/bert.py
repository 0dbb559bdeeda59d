"""BERT."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import TAGGERS, Family, Head, Settings
from jaxformer.interop.hub.settings import require, sizes


def _config(s: Settings) -> Config:
    require(s, position_embedding_type="absolute", add_cross_attention=False)
    return Config(
        **sizes(s),
        positions="learned",
        causal=bool(s["is_decoder"]),
        norm_eps=s["layer_norm_eps"],
        dropout=s["hidden_dropout_prob"],
        attention_dropout=s["attention_probs_dropout_prob"],
    )


_MASKED = Head(
    kernel="cls.predictions.decoder",
    bias=("cls.predictions.decoder.bias", "cls.predictions.bias"),
    transform="cls.predictions.transform.dense",
    norm="cls.predictions.transform.LayerNorm",
)
BERT = Family(
    name="Bert",
    prefix="bert.",
    defaults={
        "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "hidden_act": "gelu", "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1, "max_position_embeddings": 512, "type_vocab_size": 2,
        "layer_norm_eps": 1e-12, "is_decoder": False, "tie_word_embeddings": True,
    },
    config=_config,
    names={
        "tokens": "embeddings.word_embeddings", "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings", "embedding_norm": "embeddings.LayerNorm",
        "layer": "encoder.layer.{}.",
        "query": "attention.self.query", "key": "attention.self.key", "value": "attention.self.value",
        "out": "attention.output.dense", "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense", "down": "output.dense", "ffn_norm": "output.LayerNorm",
    },
    heads={
        "ForMaskedLM": _MASKED,
        "LMHeadModel": _MASKED,
        "ForSequenceClassification": Head(classifier="classifier", transform="bert.pooler.dense", pooling="first"),
        **TAGGERS,
    },
    unused=("pooler.",),
)  # fmt: skip
