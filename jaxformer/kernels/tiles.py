"""How scores [batch, heads, T, S] are cut into tiles, and which tiles can be skipped."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import cpu_tuning
from jaxformer.kernels.protocol import SCORE_BUDGET, Call, Target
from jaxformer.kernels.scoring import Scoring


class Tile(NamedTuple):
    """A size, or a starting index, along each axis of the scores."""

    batch: Any
    heads: Any
    queries: Any
    keys: Any


def whole(call: Call) -> Tile:
    """The one tile that holds every score."""
    batch, queries, heads, _ = call.q.shape
    return Tile(batch, heads, queries, call.k.shape[1])


def with_side(call: Call, side: int) -> Tile:
    """Tiles of the whole batch and all heads, up to `side` each way, that leave the least padding."""

    def even_share(length: int) -> int:
        count, multiple = math.ceil(length / side), 16 if side <= 512 else 128
        return length if count == 1 else round_up(math.ceil(length / count), multiple)

    scores = whole(call)
    return scores._replace(queries=even_share(scores.queries), keys=even_share(scores.keys))


def tile_size(call: Call, target: Target, *, small: bool = False) -> Tile:
    if target.platform != "cpu":
        budget, side = SCORE_BUDGET, 1024 if call.scoring.is_sparse else 2048
    elif small:
        budget, side = cpu_tuning.SMALL_TILES_SCORES, cpu_tuning.SMALL_TILE_SIDE
    else:
        budget, side = cpu_tuning.TILE_SCORES, cpu_tuning.TILE_SIDE
    batch, _, heads, _ = call.q.shape
    if not isinstance(batch, int):
        return with_side(call, min(side, 512))
    while side > 512 and math.prod(with_side(call, side)) > budget * target.ways:
        side //= 2
    size = with_side(call, side)
    if target.devices > 1:  # The batch and the heads may be sharded, and slicing those would gather them.
        return size
    if target.platform == "cpu" and not small and math.prod(whole(call)) <= 2 * budget:  # Quicker than two turns.
        return size
    kv_heads = call.k.shape[2]
    group = heads // kv_heads
    room = budget // (group * size.queries * size.keys)
    tile_kv_heads = divisor(kv_heads, room)
    # Small tiles are of one row each, so that each row skips its own.
    return size._replace(batch=1 if small else divisor(batch, room // tile_kv_heads), heads=tile_kv_heads * group)


def divisor(n: int, most: int) -> int:
    return max((d for d in range(1, min(n, most) + 1) if n % d == 0), default=1)


def pad_axis(x: Array, axis: int, length: int, mode: str = "constant") -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis])
    return x if length == x.shape[axis] else jnp.pad(x, widths, mode=mode)


def round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def pad_like_scores(x: Array, queries: int, keys: int) -> Array:
    for axis, length in ((2, queries), (3, keys)):
        x = x if x.shape[axis] == 1 else pad_axis(x, axis, length, "edge")
    return x


def pad_scoring(scoring: Scoring, queries: int, keys: int) -> Scoring:
    """The scoring for longer axes: added keys are not valid, and added queries copy the last one."""
    padded = jax.tree.map(lambda x: pad_like_scores(x, queries, keys), scoring)
    if keys == scoring.key_slot.shape[-1]:
        return padded
    valid = jnp.ones_like(scoring.key_slot, bool) if scoring.valid is None else scoring.valid
    return padded.replace(valid=pad_axis(valid, 3, keys))


def corner(x: Array, start: Tile) -> tuple[Any, ...]:
    """Where a tile starts in an array that broadcasts against the scores."""
    return tuple(0 if length == 1 else at for length, at in zip(x.shape[:4], start, strict=True))


def slice_like_scores(x: Array, start: Tile, size: Tile) -> Array:
    return read(x, corner(x, start), tuple(1 if n == 1 else width for n, width in zip(x.shape[:4], size, strict=True)))


def _starts(x: Array, start: tuple[Any, ...]) -> list[Array]:
    return [jnp.int32(at) for at in start + (0,) * (x.ndim - len(start))]


def read(x: Array, start: tuple[Any, ...], size: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(x, _starts(x, start), size + x.shape[len(size) :], allow_negative_indices=False)


def write(x: Array, start: tuple[Any, ...], tile: Array) -> Array:
    return lax.dynamic_update_slice(x, tile.astype(x.dtype), _starts(x, start), allow_negative_indices=False)


def _query_span(x: Any, size: Tile) -> tuple[Any, Any]:
    x = x.reshape(x.shape[0], x.shape[2] // size.queries, 1, size.queries)
    return x.min(axis=-1), x.max(axis=-1)


def _key_span(x: Any, size: Tile) -> tuple[Any, Any]:
    x = x.reshape(x.shape[0], 1, x.shape[3] // size.keys, size.keys)
    return x.min(axis=-1), x.max(axis=-1)


def _within_window(query_place: Any, key_place: Any, window: int | None, size: Tile) -> Any:
    """The tiles that a window leaves, from arrays of NumPy's or JAX's."""
    (q_low, q_high), (k_low, k_high) = _query_span(query_place, size), _key_span(key_place, size)
    reach = min(window or math.inf, 2**31 - 1)
    return (q_low - k_high < reach) & (k_low - q_high < reach)


def _not_later(causal_limit: Any, key_slot: Any, size: Tile) -> Any:
    """The tiles that causality leaves."""
    return _key_span(key_slot, size)[0] <= _query_span(causal_limit, size)[1]


def needed(scoring: Scoring, size: Tile) -> Array:
    """[batch or 1, query tiles, key tiles]: False where no query of the tile can see any of its keys.

    Decided at run time from each tile's least and greatest slot and segment, its padding and the rule.
    """
    need = _within_window(*scoring.places, scoring.window, size)
    if scoring.causal:
        need &= _not_later(scoring.causal_limit, scoring.key_slot, size)
    if scoring.query_segment is not None and scoring.key_segment is not None:
        q_low, q_high = _query_span(scoring.query_segment, size)
        k_low, k_high = _key_span(scoring.key_segment, size)
        need &= (k_low <= q_high) & (q_low <= k_high)
    if scoring.valid is not None:
        need &= _key_span(scoring.valid, size)[1]
    if (found := scoring.rule_sparsity) is not None:
        need &= found.any_between(_query_span(found.query_block, size), _key_span(found.key_block, size))
    return need


def possibly_needed(call: Call, size: Tile) -> np.ndarray:
    """[query tiles, key tiles]: as much of `needed` as is known before the program runs."""
    _, _, queries, keys = whole(call)
    query_slot = np.arange(round_up(queries, size.queries)).clip(max=queries - 1).reshape(1, 1, -1, 1) + keys - queries
    key_slot = np.arange(round_up(keys, size.keys)).reshape(1, 1, 1, -1)
    scoring = call.scoring
    need = _within_window(query_slot, key_slot, scoring.window if scoring.key_place is None else None, size)
    if scoring.causal and scoring.last_seen is None:
        need &= _not_later(query_slot, key_slot, size)
    return need[0] | scoring.cached | (scoring.split_over is not None)


def by_slots_if_possible(by_slots: Callable[[Call], Any], by_places: Callable[[Call], Any], call: Call) -> Any:
    """For a pass that must know its window's tiles beforehand. They are known if no row has padding in its middle."""
    scoring = call.scoring
    if scoring.key_place is None:
        return by_slots(call)
    plain = call._replace(scoring=scoring.replace(query_place=None, key_place=None))
    paths, plain_paths = ([path for path, _ in jax.tree.leaves_with_path(x)] for x in (scoring, plain.scoring))
    plain = plain._replace(learned=tuple(plain_paths.index(paths[index]) for index in call.learned))
    return lax.cond((scoring.key_place == scoring.key_slot).all(), lambda: by_slots(plain), lambda: by_places(call))
