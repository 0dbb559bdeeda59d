"""The two layouts of a stack's blocks: a tuple, or one block with a leading layer axis."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxformer._core import parts
from jaxformer.config import Config

Layer = TypeVar("Layer")


def stack_layers(blocks: Sequence[Layer]) -> Layer:
    """A tuple of `BlockParams` as one with a leading layer axis: the layout for `scan_layers=True`."""
    if not isinstance(blocks, tuple | list) or not blocks:
        raise TypeError(f"blocks must be a non-empty tuple of BlockParams, got {type(blocks).__name__}")
    shapes = [(jax.tree.structure(block), [jnp.shape(x) for x in jax.tree.leaves(block)]) for block in blocks]
    for index, layout in enumerate(shapes):
        if layout != shapes[0]:
            raise ValueError(
                f"blocks must be alike to be stacked, but block {index} has other parts or shapes than block 0"
            )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)


def unstack_layers(blocks: Layer) -> tuple[Layer, ...]:
    """The inverse of `stack_layers`."""
    return tuple(jax.tree.map(lambda x, i=i: x[i], blocks) for i in range(_stacked_depth(blocks)))


def _stacked_depth(blocks: Any) -> int:
    if isinstance(blocks, tuple | list):
        raise TypeError("expected blocks with a leading layer axis (scan_layers=True), got a tuple: use stack_layers")
    leaves = jax.tree.leaves_with_path(blocks)
    shapes, axes = [jnp.shape(x) for _, x in leaves], [parts.axes_of(path, jnp.ndim(x)) for path, x in leaves]
    leading = [leading for leading, meanings in axes if meanings]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes or (leading and not any(leading)):
        raise ValueError(f"stacked blocks must all lead with one layer axis, got shapes {sorted(set(shapes))}")
    return shapes[0][0]


def check_layers(blocks: Any, cfg: Config) -> None:
    if not cfg.scan_layers and not isinstance(blocks, tuple | list):
        raise TypeError(
            f"blocks must be a tuple when scan_layers=False, got {type(blocks).__name__}: "
            f"use unstack_layers, or set scan_layers=True"
        )
    depth = _stacked_depth(blocks) if cfg.scan_layers else len(blocks)
    if depth != cfg.num_layers:
        raise ValueError(f"params hold {depth} layers, but cfg.num_layers is {cfg.num_layers}")
