"""Which arrays are trained, and taking the params apart accordingly."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import layouts, parts
from jaxformer._core.axes import is_looped
from jaxformer.layers.lora import LoRA
from jaxformer.layers.quantized import Quantized
from jaxformer.models.modify import modify
from jaxformer.models.stack import StackParams
from jaxformer.models.stacked_layers import UnlikeLayers

# For each leaf of the params: whether it is trained, or which of its rows are, if it holds scanned layers.
Trainable = tuple[bool | tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class _Tag:
    """Stands for a leaf of the params, or for one layer's row of it."""

    leaf: int
    row: int | None = None


def choose(params: Any, trainable: Any) -> Trainable | None:
    """What the `trainable=` of `init_state` means for these params. None if that is all of them."""
    leaves, tree = jax.tree.flatten(params)
    tags = jax.tree.unflatten(tree, map(_Tag, range(len(leaves))))
    fixed = {tag.leaf for tag in _quantized_weights(tags)}
    fixed |= {index for index, x in enumerate(leaves) if not jnp.issubdtype(x.dtype, jnp.inexact)}
    if trainable is None:
        return tuple(index not in fixed for index in range(len(leaves))) if fixed else None

    chosen: set[_Tag] = set()
    for entry in _entries(trainable):
        if entry is LoRA:
            found = [(lora.down, lora.up) for lora in parts.instances_in(tags, LoRA)]
        else:
            jax.eval_shape(functools.partial(modify, path=entry, fn=lambda x: x), params)  # It raises for a bad path.
            found = _at_path(tags, entry, leaves)
        if not (can_be_trained := {tag for tag in jax.tree.leaves(found) if tag.leaf not in fixed}):
            if entry is LoRA:
                raise ValueError("trainable= names LoRA, but the params have none: call add_lora first")
            raise ValueError(f"nothing at {entry!r} can be trained. To tune quantized weights, call add_lora")
        chosen |= can_be_trained

    rows_of_leaf: list[set[Any]] = [set() for _ in leaves]
    for tag in chosen:
        rows_of_leaf[tag.leaf].add(tag.row)

    def of_leaf(x: Array, rows: set[Any]) -> bool | tuple[int, ...]:
        if not rows:
            return False
        return True if None in rows or len(rows) == len(x) else tuple(sorted(rows))

    return tuple(map(of_leaf, leaves, rows_of_leaf))


def _quantized_weights(tree: Any) -> list[Any]:
    """The values and scales of each `Quantized`. In an NNX state, each is in a variable that says so."""

    def is_marked(node: Any) -> bool:
        return getattr(type(node), "is_quantized", False) is True

    found = [(part.values, part.scales) for part in parts.instances_in(tree, Quantized)]
    return jax.tree.leaves([found, *filter(is_marked, jax.tree.leaves(tree, is_leaf=is_marked))])


def _entries(trainable: Any) -> Sequence[Any]:
    entries = trainable if isinstance(trainable, list | tuple) else [trainable]
    if not entries or not all(entry is LoRA or isinstance(entry, str) for entry in entries):
        raise TypeError(
            f"trainable must be a path such as 'stack.blocks.*.ffn', jaxformer.LoRA, or a list of those; "
            f"got {trainable!r:.60}"
        )
    return entries


def _at_path(tags: Any, path: str, leaves: list[Array]) -> list[Any]:
    """What `modify` finds at `path`. Tags cannot be unstacked as arrays are, so that is done for it."""
    found: list[Any] = []

    def collect(node: Any) -> Any:
        found.append(node)
        return node

    def looped(stack: Any) -> Any:
        if not isinstance(stack, StackParams) or is_looped(stack.blocks):
            return stack
        depth = next((len(leaves[tag.leaf]) for tag in jax.tree.leaves(stack.blocks)), 0)
        kinds, order = (stack.blocks,), (0,) * depth
        if isinstance(stack.blocks, UnlikeLayers):
            kinds, order = stack.blocks.kinds, stack.blocks.order
        return stack.replace(blocks=tuple(_row(kinds[kind], order[:at].count(kind)) for at, kind in enumerate(order)))

    try:
        modify(jax.tree.map(looped, tags, is_leaf=lambda node: isinstance(node, StackParams)), path, collect)
    except ValueError:  # The path names no layer, but a scanned stack's arrays as they are.
        modify(tags, path, collect)
    return found


def _row(tags: Any, row: int) -> Any:
    return jax.tree.map(lambda tag: _Tag(tag.leaf, row), tags)


def _leaves(params: Any, trainable: Trainable) -> tuple[list[Any], Any]:
    leaves, tree = jax.tree.flatten(params)
    if len(leaves) != len(trainable):
        raise ValueError(
            "the structure of state.params has changed since init_state. Call init_state on the new params"
        )
    return leaves, tree


def split(params: Any, trainable: Trainable | None) -> tuple[Any, Any]:
    """The arrays that are trained, wholly or in part, and the others. Each tree has None where the other has one."""
    if trainable is None:
        return params, None
    leaves, tree = _leaves(params, trainable)
    pairs = list(zip(leaves, trainable, strict=True))
    trained = tree.unflatten(x if is_trained else None for x, is_trained in pairs)
    return trained, tree.unflatten(None if is_trained else x for x, is_trained in pairs)


def filled(params: Any, frozen: Any) -> Any:
    """The inverse of `split`."""
    if frozen is None:
        return params
    return jax.tree.map(lambda x, other: other if x is None else x, params, frozen, is_leaf=lambda x: x is None)


def trained_part(params: Any, trainable: Trainable | None) -> Any:
    """What the optimizer sees: None for a frozen array, and only the trained layers of a scanned one."""
    if trainable is None:
        return params

    def of_leaf(x: Array, rows: bool | tuple[int, ...]) -> Array | None:
        if isinstance(rows, tuple):
            return jnp.stack([x[row] for row in rows])
        return x if rows else None

    leaves, tree = _leaves(params, trainable)
    return tree.unflatten(map(of_leaf, leaves, trainable))


def with_trained_part(params: Any, trained: Any, trainable: Trainable | None) -> Any:
    """`params` with new values for what `trained_part` gave."""
    if trainable is None:
        return trained

    def of_leaf(x: Array, new: Any, rows: bool | tuple[int, ...]) -> Array:
        if not isinstance(rows, tuple):
            return new if rows else x
        for index, row in enumerate(rows):
            x = jax.lax.dynamic_update_index_in_dim(x, layouts.like(new[index : index + 1], x), row, 0)
        return x

    leaves, tree = _leaves(params, trainable)
    return tree.unflatten(map(of_leaf, leaves, tree.flatten_up_to(trained), trainable))
