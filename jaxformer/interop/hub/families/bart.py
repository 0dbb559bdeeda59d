"""BART, whose layout Marian and Whisper share."""

from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import (
    DECODER_TABLE,
    ENCODER_TABLE,
    SHARED_TABLE,
    TAGGERS,
    Family,
    Head,
    Names,
    Settings,
)
from jaxformer.interop.hub.settings import activation, require


def side_config(s: Settings, side: str, **more: Any) -> Config:
    """Of the "encoder" or the "decoder"."""
    return Config(
        d_model=s["d_model"],
        num_heads=s[f"{side}_attention_heads"],
        num_layers=s[f"{side}_layers"],
        d_ff=s[f"{side}_ffn_dim"],
        activation=activation(s, "activation_function"),
        positions="learned",
        causal=side == "decoder",
        dropout=s["dropout"],
        attention_dropout=s["attention_dropout"],
        ffn_dropout=s["activation_dropout"],
        **more,
    )


def side_names(side: str) -> dict[str, Any]:
    modules = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
    names = {
        "tokens": (SHARED_TABLE, DECODER_TABLE, ENCODER_TABLE), "positions": f"{side}.embed_positions",
        "layer": side + ".layers.{}.",
        **{part: f"self_attn.{module}" for part, module in modules.items()},
        "attention_norm": "self_attn_layer_norm", "up": "fc1", "down": "fc2", "ffn_norm": "final_layer_norm",
    }  # fmt: skip
    if side == "decoder":
        names |= {f"cross_{part}": f"encoder_attn.{module}" for part, module in modules.items()}
        names |= {"cross_attention_norm": "encoder_attn_layer_norm"}
    return names


def text_config(s: Settings, unused_positions: int) -> Config:
    require(s, is_encoder_decoder=True, normalize_before=False, add_final_layer_norm=False)
    scale = s["d_model"] ** 0.5 if s["scale_embedding"] else None
    both = {"max_len": s["max_position_embeddings"] + unused_positions, "embedding_scale": scale}
    encoder = side_config(s, "encoder", **both, vocab_size=s["vocab_size"])
    return side_config(
        s, "decoder", **both, vocab_size=s["vocab_size"], tie_embeddings=s["tie_word_embeddings"], encoder=encoder
    )


def own_tables(names: Names, encoder_names: Names) -> dict[str, Any]:
    """For a model whose two sides do not share their token table."""
    return {
        "names": {**names, "tokens": DECODER_TABLE},
        "encoder_names": {**encoder_names, "tokens": ENCODER_TABLE},
        "unused": ("shared.",),
    }


_DECODER, _ENCODER = (
    side_names(side) | {"embedding_norm": f"{side}.layernorm_embedding"} for side in ("decoder", "encoder")
)
BART = Family(
    name="Bart",
    prefix="model.",
    defaults={
        "vocab_size": 50265, "max_position_embeddings": 1024, "d_model": 1024, "activation_function": "gelu",
        "encoder_layers": 12, "encoder_ffn_dim": 4096, "encoder_attention_heads": 16,
        "decoder_layers": 12, "decoder_ffn_dim": 4096, "decoder_attention_heads": 16,
        "dropout": 0.1, "attention_dropout": 0.0, "activation_dropout": 0.0, "scale_embedding": False,
        "tie_word_embeddings": True,
    },
    # Not num_hidden_layers: older configs hold it beside encoder_layers, and pruning leaves it out of date.
    aliases={"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"},
    config=lambda s: text_config(s, unused_positions=2),
    names=_DECODER,
    encoder_names=_ENCODER,
    heads={
        "ForConditionalGeneration": Head(kernel="lm_head", bias=("final_logits_bias",)),
        "ForSequenceClassification": Head(
            classifier="classification_head.out_proj", transform="classification_head.dense", pooling="last"
        ),
        "ForQuestionAnswering": TAGGERS["ForQuestionAnswering"],
    },
    variant=lambda s: {} if s["tie_word_embeddings"] else own_tables(_DECODER, _ENCODER),
    unused_positions=2,
    default_labels=3,
)  # fmt: skip
