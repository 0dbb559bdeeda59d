"""DINOv2."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.vit import NEWER_ATTENTION, VIT, image_config
from jaxformer.interop.hub.family import Head, Renaming, Settings
from jaxformer.interop.hub.settings import activation


def _config(s: Settings) -> Config:
    units = int(s["hidden_size"] * s["mlp_ratio"])
    if s["use_swiglu_ffn"]:
        cfg = image_config(s, d_ff=(int(units * 2 / 3) + 7) // 8 * 8, gated=True, activation="silu")
    else:
        cfg = image_config(s, d_ff=units, activation=activation(s, "hidden_act"))
    if cfg.dropout:  # It acts on the embedding alone.
        cfg = cfg.replace(dropout=0.0, embedding_dropout=cfg.dropout)
    return cfg


_NAMES = {
    **VIT.names, "attention_norm": "norm1", "attention_scale": "layer_scale1.lambda1",
    "ffn_norm": "norm2", "ffn_scale": "layer_scale2.lambda1", "up": "mlp.fc1", "down": "mlp.fc2",
}  # fmt: skip
_GATED = {"gate": "mlp.weights_in"} | _NAMES | {"up": "mlp.weights_in", "down": "mlp.weights_out"}
_NEWER_GATED = Renaming(".q_proj.", NEWER_ATTENTION | {part: f"mlp.{part}_proj" for part in ("gate", "up", "down")})
DINOV2 = VIT.replace(
    name="Dinov2",
    prefix="dinov2.",
    defaults=VIT.defaults | {"mlp_ratio": 4.0, "layer_norm_eps": 1e-6, "patch_size": (14, 14), "use_swiglu_ffn": False},
    config=_config,
    names=_NAMES,
    heads={"ForImageClassification": Head(classifier="classifier", pooling="first_and_mean")},
    renaming=Renaming(".q_proj.", NEWER_ATTENTION),
    # These name layers for its use as a backbone. With none, Transformers takes the last.
    amend=lambda s, params, cfg: dict.fromkeys(("stage_names", "out_features", "out_indices")),
    variant=lambda s: {"names": _GATED, "renaming": _NEWER_GATED} if s["use_swiglu_ffn"] else {},
)
