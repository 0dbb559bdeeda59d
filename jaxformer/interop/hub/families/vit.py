"""The Vision Transformer."""

from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import Family, Head, Renaming, Settings
from jaxformer.interop.hub.settings import activation


def image_config(s: Settings, **more: Any) -> Config:
    return Config(
        d_model=s["hidden_size"],
        num_heads=s["num_attention_heads"],
        num_layers=s["num_hidden_layers"],
        head_dim=s.get("head_dim"),
        causal=False,
        positions="none",  # They are in the patches' grid.
        norm_placement="pre",
        norm_eps=s["layer_norm_eps"],
        dropout=s["hidden_dropout_prob"],
        attention_dropout=s["attention_probs_dropout_prob"],
        **more,
    )


NEWER_ATTENTION = {part: f"attention.{part[0]}_proj" for part in ("query", "key", "value", "out")}
VIT = Family(
    name="ViT",
    prefix="vit.",
    defaults={
        "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
        "hidden_act": "gelu", "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "layer_norm_eps": 1e-12,
        "image_size": (224, 224), "patch_size": (16, 16), "num_channels": 3, "qkv_bias": True,
    },
    config=lambda s: image_config(s, d_ff=s["intermediate_size"], activation=activation(s, "hidden_act")),
    names={
        "patches": "embeddings.patch_embeddings.projection", "class_token": "embeddings.cls_token",
        "grid": "embeddings.position_embeddings", "final_norm": "layernorm",
        "layer": "encoder.layer.{}.",
        "query": "attention.attention.query", "key": "attention.attention.key", "value": "attention.attention.value",
        "out": "attention.output.dense", "attention_norm": "layernorm_before",
        "up": "intermediate.dense", "down": "output.dense", "ffn_norm": "layernorm_after",
    },
    heads={"ForImageClassification": Head(classifier="classifier", pooling="first")},
    has_bias=lambda s, part: s["qkv_bias"] or part not in ("query", "key", "value"),
    unused=("pooler.", "embeddings.mask_token"),
    renaming=Renaming(".q_proj.", NEWER_ATTENTION | {"layer": "layers.{}.", "up": "mlp.fc1", "down": "mlp.fc2"}),
)  # fmt: skip
