"""How scores [batch, heads, T, S] are cut into tiles, and which tiles can be skipped."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer.kernels.facts import Facts

# Scores per tile on a CPU: enough work for XLA to share between threads, few enough to stay in cache.
CPU_TILE_SCORES = 2**19


class Tile(NamedTuple):
    """A size, or a starting index, along each axis of the scores."""

    batch: Any
    heads: Any
    queries: Any
    keys: Any


def _even_share(length: int, most: int) -> int:
    """The tile size up to `most` that leaves the least padding."""
    count = math.ceil(length / most)
    return length if count == 1 else 16 * math.ceil(length / count / 16)


def _divisor(n: int, most: int) -> int:
    return max((d for d in range(1, min(n, most) + 1) if n % d == 0), default=1)


def tile_size(q: Array, k: Array, facts: Facts, *, fit_cache: bool) -> Tile:
    """Tiles span the whole batch and all heads unless `fit_cache`, since those axes may be sharded."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    sparse = facts.window is not None or facts.key_segment is not None
    side = 256 if sparse else 512
    size = Tile(batch, heads, _even_share(queries, side), _even_share(keys, side))
    if not fit_cache or not isinstance(batch, int):
        return size
    group = heads // kv_heads
    room = CPU_TILE_SCORES // (group * size.queries * size.keys)
    tile_kv_heads = _divisor(kv_heads, room)
    return size._replace(batch=_divisor(batch, room // tile_kv_heads), heads=tile_kv_heads * group)


def pad_axis(x: Array, axis: int, length: int, mode: str = "constant") -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis])
    return x if length == x.shape[axis] else jnp.pad(x, widths, mode=mode)


def round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def pad_facts(facts: Facts, queries: int, keys: int) -> Facts:
    """Facts for longer axes: added keys are not valid, and added queries copy the last one."""

    def pad(x: Array) -> Array:
        for axis, length in ((2, queries), (3, keys)):
            x = x if x.shape[axis] == 1 else pad_axis(x, axis, length, "edge")
        return x

    padded = jax.tree.map(pad, facts)
    if keys == facts.key_slot.shape[-1]:
        return padded
    valid = jnp.ones_like(facts.key_slot, bool) if facts.valid is None else facts.valid
    return padded.replace(valid=pad_axis(valid, 3, keys))


def slice_facts(facts: Facts, start: Tile, size: Tile) -> Facts:
    def cut(x: Array) -> Array:
        starts = [jnp.int32(0 if n == 1 else at) for n, at in zip(x.shape, start, strict=True)]
        sizes = [1 if n == 1 else width for n, width in zip(x.shape, size, strict=True)]
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    return jax.tree.map(cut, facts)


def needed(facts: Facts, size: Tile) -> Array:
    """[batch or 1, query tiles, key tiles]: False where no query of the tile can see any of its keys.

    Decided at run time from each tile's least and greatest slot and segment, and from its padding.
    """

    def query_span(x: Array) -> tuple[Array, Array]:
        x = x.reshape(x.shape[0], x.shape[2] // size.queries, 1, size.queries)
        return x.min(axis=-1), x.max(axis=-1)

    def key_span(x: Array) -> tuple[Array, Array]:
        x = x.reshape(x.shape[0], 1, x.shape[3] // size.keys, size.keys)
        return x.min(axis=-1), x.max(axis=-1)

    (q_low, q_high), (k_low, k_high) = query_span(facts.query_slot), key_span(facts.key_slot)
    need = jnp.ones_like(q_low - k_low, bool)
    if facts.causal:
        need &= k_low <= q_high
    if facts.window is not None:
        need &= jnp.maximum(q_low - k_high, k_low - q_high) < min(facts.window, 2**31 - 1)
    if facts.query_segment is not None and facts.key_segment is not None:
        (q_low, q_high), (k_low, k_high) = query_span(facts.query_segment), key_span(facts.key_segment)
        need &= (k_low <= q_high) & (q_low <= k_high)
    if facts.valid is not None:
        need &= key_span(facts.valid)[1]
    return need
