"""Running one layer after another: by a Python loop over a tuple, or by `lax.scan` over stacked weights."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer.config import Config
from jaxformer.layers.taps import MakeTap, Tap
from jaxformer.sharding import layouts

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
    shapes = [jnp.shape(x) for x in jax.tree.leaves(blocks)]
    if len({shape[:1] for shape in shapes}) != 1 or max(map(len, shapes)) < 3:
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


def run_layers(
    layer: Callable[[Any, Array, Array | None, Tap], Array],
    blocks: Any,
    x: Array,
    cfg: Config,
    key: Array | None,
    make_tap: MakeTap,
    memory: Any,
) -> tuple[Array, Any, dict[str, Array]]:
    """x through `layer(params, x, key, tap)` for each block. Returns it with the taps' memory and captures."""
    check_layers(blocks, cfg)

    def step(carry: tuple[Array, Any], inputs: tuple[Any, Array]) -> tuple[tuple[Array, Any], dict[str, Array]]:
        (x, memory), (params, index) = carry, inputs
        tap = make_tap(index, memory)
        x = layer(params, x, None if key is None else jax.random.fold_in(key, index), tap)
        return (x, tap.memory), tap.captured

    if cfg.remat:
        step = jax.checkpoint(step, prevent_cse=not cfg.scan_layers)

    if cfg.scan_layers:  # Memory rides in the carry: as a scanned input and output it would be copied.
        inputs = (blocks, jnp.arange(cfg.num_layers, dtype=jnp.int32))
        carry = layouts.carry_for(lambda carry: step(carry, jax.tree.map(lambda x: x[0], inputs))[0], (x, memory))
        (x, memory), captured = lax.scan(step, carry, inputs)
        return x, memory, captured

    step = jax.jit(step)  # Layers that are alike are traced once.
    memories, captures = [], []
    for index, params in enumerate(blocks):
        (x, own), captured = step((x, memory and memory[index]), (params, jnp.int32(index)))
        memories.append(own)
        captures.append(captured)
    return x, memory and tuple(memories), jax.tree.map(lambda *values: jnp.stack(values), *captures)
