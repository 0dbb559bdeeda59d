"""T5, with T5 v1.1 and Flan-T5."""

from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import DECODER_TABLE, ENCODER_TABLE, SHARED_TABLE, Family, Head, Names, Settings
from jaxformer.interop.hub.settings import activation, require


def _is_encoder_alone(s: Settings) -> bool:
    return any(name in str(s.get("architectures")) for name in ("EncoderModel", "ForTokenClassification"))


def _is_gated(s: Settings) -> bool:
    return bool(s.get("is_gated_act", s["feed_forward_proj"].startswith("gated-")))


def _activation(s: Settings) -> str:
    if "dense_act_fn" in s:
        return activation(s, "dense_act_fn")
    name = "gelu_new" if s["feed_forward_proj"] == "gated-gelu" else s["feed_forward_proj"].removeprefix("gated-")
    return activation({"feed_forward_proj": name}, "feed_forward_proj")


def _config(s: Settings) -> Config:
    encoder = Config(
        d_model=s["d_model"],
        num_heads=s["num_heads"],
        head_dim=s["d_kv"],
        num_layers=s["num_layers"],
        d_ff=s["d_ff"],
        vocab_size=s["vocab_size"],
        activation=_activation(s),
        gated=_is_gated(s),
        use_bias=False,
        causal=False,
        positions="none",
        norm_placement="pre",
        norm="rms",
        norm_eps=s["layer_norm_epsilon"],
        attention_scale=1.0,
        **dict.fromkeys(("dropout", "attention_dropout", "ffn_dropout"), s["dropout_rate"]),
    )
    if _is_encoder_alone(s):
        require(s, is_decoder=False)
        return encoder
    is_scaled = s.get("scale_decoder_outputs", s["tie_word_embeddings"] is not False)
    return encoder.replace(
        encoder=encoder.replace(vocab_size=None),
        num_layers=s["num_decoder_layers"] or s["num_layers"],
        causal=True,
        tie_embeddings=True,  # Transformers ties them unless the file holds a head of its own.
        logit_scale=s["d_model"] ** -0.5 if is_scaled else None,
    )


def _names(side: str, s: Settings) -> Names:
    ffn = "layer.1." if side == "encoder" else "layer.2."
    names = {
        "tokens": (SHARED_TABLE, ENCODER_TABLE, DECODER_TABLE),
        "score": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        "final_norm": f"{side}.final_layer_norm",
        "layer": side + ".block.{}.",
        **{part: f"layer.0.SelfAttention.{part[0]}" for part in ("query", "key", "value", "out")},
        "attention_norm": "layer.0.layer_norm",
        "up": ffn + "DenseReluDense.wi", "down": ffn + "DenseReluDense.wo", "ffn_norm": ffn + "layer_norm",
    }  # fmt: skip
    if _is_gated(s):
        names |= {"gate": ffn + "DenseReluDense.wi_0", "up": ffn + "DenseReluDense.wi_1"}
    if side == "decoder":
        names |= {f"cross_{part}": f"layer.1.EncDecAttention.{part[0]}" for part in ("query", "key", "value", "out")}
        names |= {"cross_attention_norm": "layer.1.layer_norm"}
    return names


def _variant(s: Settings) -> dict[str, Any]:
    if not _is_encoder_alone(s):
        return {"names": _names("decoder", s), "encoder_names": _names("encoder", s)}
    heads = {"ForTokenClassification": Head(classifier="classifier")}
    return {"names": _names("encoder", s), "heads": heads, "base_class": "EncoderModel"}


T5 = Family(
    name="T5",
    prefix="transformer.",
    defaults={
        "vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_decoder_layers": None,
        "num_heads": 8, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128,
        "dropout_rate": 0.1, "layer_norm_epsilon": 1e-6, "feed_forward_proj": "relu", "tie_word_embeddings": True,
    },
    aliases={
        "hidden_size": "d_model", "num_attention_heads": "num_heads", "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    config=_config,
    names={},
    heads={
        "ForConditionalGeneration": Head(kernel="lm_head", prefix=""),
        "ForSequenceClassification": Head(
            classifier="classification_head.out_proj", transform="classification_head.dense", pooling="last"
        ),
        "ForQuestionAnswering": Head(classifier="qa_outputs", prefix=""),
    },
    variant=_variant,
    overflows_float16=True,
    has_bias=lambda s, part: part == "transform",
    unused=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.",),
)  # fmt: skip
