"""ModernBERT."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import Family, Head, Settings
from jaxformer.interop.hub.settings import (
    FULL,
    SLIDING,
    activation,
    by_layer,
    layer_types,
    require,
    rope_of_kind,
    sizes,
)


def _config(s: Settings) -> Config:
    cfg = Config(
        **sizes(s, "hidden_activation"),
        positions="rope",
        causal=False,
        norm_placement="pre",
        norm_eps=s["norm_eps"],
        gated=True,
        use_bias=bool(s["attention_bias"] and s["mlp_bias"] and s["norm_bias"]),
        head_activation=activation(s, "classifier_activation"),
        embedding_dropout=s["embedding_dropout"],
        attention_dropout=s["attention_dropout"],
        ffn_dropout=s["mlp_dropout"],
    )
    require(s, head_dim=cfg.head_size)
    reach = s.get("sliding_window", s["local_attention"] // 2)  # To each side.
    local_base = s["local_rope_theta"] or s["global_rope_theta"]
    of_kind = {
        FULL: {"window": None} | rope_of_kind(s, FULL, s["global_rope_theta"], is_scaled=True),
        SLIDING: {"window": reach + 1} | rope_of_kind(s, SLIDING, local_base, is_scaled=True),
    }
    return by_layer(cfg, [of_kind[kind] for kind in layer_types(s, lambda i: i % s["global_attn_every_n_layers"])])


def _heads(s: Settings) -> dict[str, Head]:
    body = Head(transform="head.dense", norm="head.norm")
    tagger = body._replace(classifier="classifier", activation=activation(s, "classifier_activation"))
    return {
        "ForMaskedLM": body._replace(kernel="decoder", bias=("decoder.bias",) if s["decoder_bias"] else ()),
        "ForSequenceClassification": tagger._replace(pooling="mean" if s["classifier_pooling"] == "mean" else "first"),
        "ForTokenClassification": tagger,
        "ForQuestionAnswering": tagger,
    }


def _has_bias(s: Settings, part: str) -> bool:
    fields = {"transform": "classifier_bias", **dict.fromkeys(("gate", "up", "down"), "mlp_bias")}
    return part == "classifier" or s["norm_bias" if part.endswith("norm") else fields.get(part, "attention_bias")]


MODERNBERT = Family(
    name="ModernBert",
    prefix="model.",
    defaults={
        "vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
        "num_attention_heads": 12, "hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5,
        "norm_bias": False, "attention_bias": False, "mlp_bias": False, "decoder_bias": True, "classifier_bias": False,
        "attention_dropout": 0.0, "embedding_dropout": 0.0, "mlp_dropout": 0.0, "local_attention": 128,
        "global_attn_every_n_layers": 3, "global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0,
        "classifier_pooling": "cls", "classifier_activation": "gelu", "tie_word_embeddings": True, "layer_types": None,
    },
    config=_config,
    names={
        "tokens": "embeddings.tok_embeddings", "embedding_norm": "embeddings.norm", "final_norm": "final_norm",
        "layer": "layers.{}.",
        "query": "attn.Wqkv", "key": "attn.Wqkv", "value": "attn.Wqkv", "out": "attn.Wo", "attention_norm": "attn_norm",
        "gate": "mlp.Wi", "up": "mlp.Wi", "down": "mlp.Wo", "ffn_norm": "mlp_norm",
    },
    heads={},
    variant=lambda s: {"heads": _heads(s)},
    has_bias=_has_bias,
    has_rope_by_kind=True,
    absent=("layers.0.attn_norm",),
)  # fmt: skip
