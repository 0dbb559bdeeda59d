"""Params as nested dicts of arrays, which is how Flax modules hold them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxformer._core import parts
from jaxformer._core.axes import axes_of, may_be_packed, path_names
from jaxformer.inputs.config import Config, axis_sizes, every_kind_of_layer
from jaxformer.layers.attention import AttentionParams
from jaxformer.layers.experts import Experts
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.gated_delta import GatedDelta
from jaxformer.layers.latent_attention import LatentAttention
from jaxformer.layers.lora import LoRA
from jaxformer.layers.mamba2 import Mamba2
from jaxformer.layers.norms import Norm, Scale
from jaxformer.layers.quantized import Quantized
from jaxformer.layers.short_conv import ShortConv
from jaxformer.models.block import BlockParams
from jaxformer.models.embedding import EmbeddingParams
from jaxformer.models.gemma4 import PerLayerBlock, PerLayerEmbedding, SharingAttention
from jaxformer.models.heads import HeadParams, TaskHead
from jaxformer.models.images_and_audio import Frames, Patches
from jaxformer.models.stacked_layers import UnlikeLayers

# The other parts that a slot may hold, each with a field that tells it from those before it.
_IN_PLACE_OF: dict[type, dict[str, type]] = {
    BlockParams: {"kinds": UnlikeLayers, "layer_scale": PerLayerBlock},
    AttentionParams: {
        "beta": GatedDelta, "skip": Mamba2, "input_gate": ShortConv, "latent": LatentAttention,
        "share": SharingAttention, "value_norm": SharingAttention,
    },
    FeedForwardParams: {"router": Experts},
    EmbeddingParams: {"second_filters": Frames, "filters": Patches, "layer_table": PerLayerEmbedding},
    HeadParams: {"classifier": TaskHead},
}  # fmt: skip


def kind_of(kind: type, names: Any) -> type:
    """The class of the part with these fields, in a slot for `kind`."""
    return next((other for name, other in _IN_PLACE_OF.get(kind, {}).items() if name in names), kind)


def to_dict(node: Any) -> Any:
    """Fields and layer numbers become keys. An absent part has no key; a norm with no weights is an empty dict.

    A `Scale` is its bare array, since as a dict it could not be told from a `Norm` with no bias.
    """
    if isinstance(node, Scale):
        return node.scale
    if isinstance(node, UnlikeLayers):
        raise TypeError(
            "a Linen module cannot hold scanned layers that differ, because it stores weights only and would lose "
            "their order. Either use the NNX module, or use scan_layers=False and convert existing params with "
            "unstack_layers"
        )
    if isinstance(node, SharingAttention) and node.value is None and node.value_norm is None:
        raise TypeError("a Linen module cannot tell this SharingAttention from an AttentionParams: use the NNX module")
    if isinstance(node, LoRA | Quantized):
        raise TypeError(
            "a Linen module cannot hold a LoRA or quantized weights: call merge_lora and dequantize first, or use "
            "the NNX module"
        )
    if parts.is_users(node):
        raise TypeError(
            f"a Linen module holds plain weights only, not a custom {type(node).__name__}: use the NNX module"
        )
    if isinstance(node, tuple | list):
        return {str(index): to_dict(child) for index, child in enumerate(node)}
    if parts.is_built_in(node):
        settings = parts.settings_of(type(node))
        for name, default in settings.items():
            if getattr(node, name) != default:
                raise TypeError(
                    f"a Linen module holds weights only, so it would lose the setting {type(node).__name__}.{name}: "
                    f"use the NNX module"
                )
        children = parts.children(node).items()
        return {name: to_dict(child) for name, child in children if child is not None and name not in settings}
    return node


def from_dict(kind: type, tree: Any) -> Any:
    """The inverse of `to_dict`, for params of class `kind`. What is not a dict is a user's own part, and is kept."""
    if not isinstance(tree, Mapping):
        return Scale(tree) if kind is Norm and hasattr(tree, "shape") else tree
    kind = kind_of(kind, tree)
    declared, fields = parts.declared(kind), dict[str, Any]()
    if unknown := sorted(set(tree) - set(declared)):
        raise ValueError(f"{kind.__name__} has no part named {', '.join(unknown)}; it has {', '.join(declared)}")
    for name, field in declared.items():
        child = tree.get(name)
        if field.kind and field.holds_layers and isinstance(child, Mapping) and "0" in child:
            fields[name] = tuple(from_dict(field.kind, child[str(index)]) for index in range(len(child)))
        elif field.kind:
            fields[name] = from_dict(field.kind, child)
        elif (callable(child) and not isinstance(child, Quantized)) or isinstance(child, Mapping):
            raise TypeError(f"{kind.__name__}.{name} must be an array, and cannot be replaced by a module")
        elif name in tree or name not in parts.settings_of(kind):
            fields[name] = child
    return kind(**fields)


def check_sizes(params: Any, cfg: Config) -> None:
    """Raise if a weight has other sizes than `cfg` gives it."""
    sizes = axis_sizes(cfg)
    for meaning, field in (("vocab", "vocab_size"), ("positions", "max_len")):
        if rows := {getattr(side, field, None) for side in (cfg, cfg.encoder)} - {None}:
            sizes[meaning] = rows  # type: ignore[assignment]
    for (path, x), axes in zip(jax.tree.leaves_with_path(params), axes_of(params), strict=True):
        shape, meanings = jnp.shape(x)[axes.leading :], axes.meanings
        if "shared" in path_names(path) or may_be_packed(x):  # A shared expert has a width of its own.
            continue
        allowed = [sizes.get(meaning, {size}) for meaning, size in zip(meanings or (), shape, strict=False)]
        expected = tuple(size if size in fits else min(fits) for size, fits in zip(shape, allowed, strict=False))
        if meanings and shape != expected:
            raise ValueError(
                f"{'.'.join(path_names(path))} has shape {shape}, but the module's config gives {expected}"
            )


def has_dropout(cfg: Config) -> bool:
    return any(
        any((c.dropout, c.attention_dropout, c.ffn_dropout, c.embedding_dropout))
        for c in (cfg, *every_kind_of_layer(cfg))
    )
