"""Params as nested dicts of arrays, which is how Flax modules hold them."""

import dataclasses
import typing
from typing import Any

from jaxformer.blocks import BlockParams, StackParams
from jaxformer.config import Config


def to_dict(node: Any) -> Any:
    """Fields and layer numbers become keys. An absent part has no key; a norm with no weights is an empty dict."""
    if callable(node):
        raise TypeError(f"a Flax module holds plain weights only, not a custom {type(node).__name__}")
    if isinstance(node, tuple | list):
        return {str(index): to_dict(child) for index, child in enumerate(node)}
    if dataclasses.is_dataclass(node):
        return {name: to_dict(child) for name, child in vars(node).items() if child is not None}
    return node


def from_dict(kind: Any, tree: Any) -> Any:
    """The inverse of `to_dict`, for params of class `kind`."""
    if tree is None or not dataclasses.is_dataclass(kind):
        return tree
    fields, hints = {}, typing.get_type_hints(kind)
    if unknown := sorted(set(tree) - set(hints)):
        raise ValueError(
            f"{typing.cast(Any, kind).__name__} has no part named {', '.join(unknown)}; it has {', '.join(hints)}"
        )
    for name, hint in hints.items():
        child = tree.get(name)
        if kind is StackParams and name == "blocks":
            looped = "0" in child
            layers = [from_dict(BlockParams, child[str(i)]) for i in range(len(child))] if looped else None
            fields[name] = tuple(layers) if layers else from_dict(BlockParams, child)
        else:
            fields[name] = from_dict((typing.get_args(hint) or (hint,))[0], child)  # `Norm | None` is a Norm.
    return typing.cast(Any, kind)(**fields)


def has_dropout(cfg: Config) -> bool:
    return any((cfg.dropout, cfg.attention_dropout, cfg.ffn_dropout, cfg.embedding_dropout))
