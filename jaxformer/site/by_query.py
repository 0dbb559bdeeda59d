"""The steps of `Site.map_queries`: which keys there are, which of them each query sees, and the loop over tiles.

What a query sees comes from the same `Scoring` as attention's, with other keys along its last axis.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import checks, counting, cpu_tuning, layouts
from jaxformer._core.callables import Closure
from jaxformer._core.dtypes import widened
from jaxformer._core.products import flops_by_place
from jaxformer.inputs import masks
from jaxformer.kernels.scoring import Scoring, of_keys
from jaxformer.site import attend
from jaxformer.site.cache import MAPPED_KEYS, ring_size, slot_count, slots_for
from jaxformer.site.entries import Entries, Placement
from jaxformer.site.recur import as_output, numbered_axis, over_rows
from jaxformer.site.relations import Relations
from jaxformer.site.scope import Scope

METHOD = "site.map_queries"
MOST_EVERY = 4096
_COUNTS_TRACED = 17
TILE = 64  # Queries of each row. A tile's scores then take as much memory as keys of this width.


def map_queries(scope: Scope, fn: Callable[[Any, Any, Array], Any], queries: Any, keys: Any, every: int) -> Any:
    every, relations = checks.positive_int("every", every, MOST_EVERY), attend.relations_of(scope, METHOD)
    if not callable(fn):
        raise TypeError(f"{METHOD} takes a function fn(query, keys, visible) first, got {type(fn).__name__}")
    scope.has_tokens, scoring = True, _what_hides_keys(scope, relations)
    # Padding is given ones, since a function that divides by zeros would put NaN into the gradient.
    queries = jax.tree.map(lambda x: masks.fill_padding(scope.per_token(METHOD, x), scope.call.mask.valid, 1), queries)
    keys = jax.tree.map(lambda x: masks.fill_padding(x, relations.source_valid, 1), _checked(scope, relations, keys))

    def over(keys: Any, scoring: Scoring) -> Any:
        return _over_every_device(scope, Closure.of(fn), queries, keys, scoring)

    if counting.IS_ON.value:
        return as_output(scope, _stand_in(scope, fn, queries, keys, relations.scoring, every))
    if scope.is_cross or scope.layer.entries is None:
        return as_output(scope, over(*_kept_keys(scope, relations, keys, scoring, every)))
    return as_output(scope, _with_cache(scope, scope.layer.entries, over, keys, scoring, every))


def _stand_in(scope: Scope, fn: Any, queries: Any, keys: Any, scoring: Scoring, every: int) -> Any:
    """For `cost`. Each query costs what `fn` does on its visible keys alone, interpolated between a few counts."""
    axis, tokens = len(scope.call.shape) - 1, scope.call.shape

    def traced(count: int) -> Any:
        query = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axis + 1 :], x.dtype), queries)
        held = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[axis + 1 :]), x.dtype), keys)
        with scope.closed(METHOD):
            return jax.make_jaxpr(fn, return_shape=True)(query, held, jax.ShapeDtypeStruct((count,), bool))

    visible, place = scoring.count_visible(every), ((scope.path, type(scope.part).__name__),)
    program, out = traced(all_keys := slots_for(scoring.key_slot.shape[-1], every))
    by_count = {all_keys: flops_by_place(program, place).total()}
    for count in {1, *np.linspace(0, visible.max(), _COUNTS_TRACED).astype(int).tolist()}:
        with contextlib.suppress(Exception):  # `fn` need not take every number of keys.
            by_count[count] = flops_by_place(traced(count)[0], place).total()
    counts = sorted(by_count)
    flops = math.prod(tokens[:-1]) * round(np.interp(visible, counts, [by_count[count] for count in counts]).sum())
    one = counting.stand_in(flops // 2, (queries, keys), (), jnp.float32)
    return jax.tree.map(lambda y: jnp.broadcast_to(one, (*tokens, *y.shape)).astype(y.dtype), out)


def _checked(scope: Scope, relations: Relations, keys: Any) -> Any:
    """`keys` as arrays, with each row whole on its devices."""
    keys, shape = jax.tree.map(jnp.asarray, keys), relations.source_shape
    found = [x.shape for x in jax.tree.leaves(keys)]
    if not found or any(each[: len(shape)] != shape for each in found):
        raise ValueError(f"{METHOD} takes keys whose shapes start with [*batch, length] = {shape}, got {found}")
    return _only_by_rows(scope, keys)


def _only_by_rows(scope: Scope, tree: Any) -> Any:
    """Arrays [*batch, …], split by rows like the tokens, and otherwise whole."""
    return jax.tree.map(lambda x: layouts.place(x, scope.row_layout, scope.layer.stream), tree)


def _what_hides_keys(scope: Scope, relations: Relations) -> Scoring:
    """The layer's scoring, with only what `allowed` reads. The keys that a bias hides go into its `pairs`."""
    reads, scoring = scope.call.reads, relations.scoring
    reads.note(scope.layer.cfg, "causal", *["window"] * (not scope.is_cross))
    if not scope.is_cross:
        reads.names.update(["mask.pairs", "mask.rule", "mask.bidirectional"])
    if scoring.pairs is not None and scoring.pairs.shape[-3] != 1:
        _refuse_heads(scope, "mask.pairs")

    of_alibi = dict.fromkeys(["slopes", "query_position", "key_position", "query_remainder", "key_remainder"])
    scoring, biases = scoring.replace(rule_sparsity=None, **of_alibi), [] if scoring.bias is None else [scoring.bias]
    if not scoring.cached:  # There, attention refuses the bias of a part.
        biases += [passed.value for passed in scope.biases if passed.is_for_context == scope.is_cross]
    if not biases:
        return scoring
    biases = [widened(x).reshape((1,) * (scoring.key_slot.ndim - x.ndim) + x.shape) for x in biases]
    is_seen = _only_by_rows(scope, scoring.replace(bias=sum(_only_by_rows(scope, biases)))).seen()
    return scoring.replace(pairs=is_seen.any(axis=-3, keepdims=True), bias=None)


def _refuse_heads(scope: Scope, name: str) -> None:
    raise ValueError(f"{scope.who} calls {METHOD}, whose `visible` is the same for all heads, but {name} is by head")


def _every_nth(scope: Scope, numbers: Array, valid: Array | None, every: int) -> tuple[Array, Array]:
    """The indices [*batch, S] of the tokens whose keys are kept, and which of those indices are in use."""
    is_kept, length = ((numbers + 1) % every == 0) & (True if valid is None else valid), numbers.shape[-1]
    is_kept = _only_by_rows(scope, jnp.broadcast_to(is_kept, (*scope.call.shape[:-1], length)))
    chosen = jnp.argsort(~is_kept, axis=-1, stable=True)[..., : slots_for(length, every)]
    return chosen, layouts.take_by_row(is_kept, chosen)


def _kept_keys(scope: Scope, relations: Relations, keys: Any, scoring: Scoring, every: int) -> tuple[Any, Scoring]:
    """With no cache: the keys that `every` keeps, and the scoring for them."""
    if every == 1:
        return keys, scoring
    batch, mask = scope.call.shape[:-1], scope.call.needed_context().mask if scope.is_cross else scope.call.mask
    chosen, is_used = _every_nth(scope, masks.count_positions(mask, relations.source_shape), mask.valid, every)

    def of_chosen(x: Array) -> Array:
        if x.shape[len(batch) + 2] == 1:
            return x
        by_key = jnp.moveaxis(jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :])), -1, len(batch))
        return jnp.moveaxis(layouts.take_by_row(by_key, chosen), len(batch), -1)

    scoring = jax.tree.map(of_chosen, scoring).replace(valid=of_keys(is_used))
    return jax.tree.map(lambda x: layouts.take_by_row(x, chosen), keys), scoring


class _Keys(NamedTuple):
    """Keys under a cache. Each array leads with [*batch, S], and `Placement` says what the names mean."""

    values: Any
    numbers: Array
    places: Array
    starts: Array
    is_used: Array


def _with_cache(scope: Scope, entries: Entries, over: Any, new: Any, scoring: Scoring, every: int) -> Any:
    """Store the new keys, and call `over(keys, scoring)` for all that the new queries may see."""
    placement, (*batch, length) = entries.placement, scope.call.shape
    flat = jax.tree.map(lambda x: x.reshape(*batch, length, math.prod(x.shape[len(batch) + 1 :])), new)
    name = scope.layer.numbered(f"{MAPPED_KEYS}{every} in {scope.path}")
    before, after = entries.add_mapped_keys(name, flat, every, scope.layer.cfg, scope.who)

    def run(keys: _Keys) -> Any:
        def as_given(x: Array, given: Array) -> Array:
            return x.reshape(*x.shape[:-1], *given.shape[len(batch) + 1 :]).astype(given.dtype)

        for_keys = scoring.replace(
            key_slot=of_keys(keys.places - placement.first),
            valid=of_keys(keys.is_used),
            key_segment=None if placement.starts is None else of_keys(keys.starts),
            at=None if scoring.at is None else scoring.at._replace(key=of_keys(keys.numbers)),
        )
        return over(jax.tree.map(as_given, keys.values, new), for_keys)

    def over_first(count: int) -> Any:
        slots = jnp.zeros_like(placement.after) + numbered_axis(count, placement.after.ndim)
        return run(_stored_keys(entries.read_mapped_keys(after, count), slots, placement.after, every))

    # In a rolling store, and after a reset, new keys overwrite some that earlier new tokens still see.
    if ring_size(entries.stores) is not None or placement.starts is not None:
        held = _oldest_first(entries.read_mapped_keys(before), slot_count(entries.stores), placement, every)
        return run(_followed_by(scope, held, flat, placement, every))
    filled = None if placement.filled is None else placement.filled // every
    return cpu_tuning.over_filled_slots(over_first, slots_for(placement.keys, every), filled)


def _stored_keys(values: Any, indices: Array, length: Array, every: int) -> _Keys:
    """The keys with these `indices` among those of their sequence, which has `length` [*batch, 1] tokens."""
    numbers = (indices + 1) * every - 1
    return _Keys(values, numbers, numbers, jnp.zeros_like(numbers), is_used=numbers < length)


def _oldest_first(stored: Any, room: int, placement: Placement, every: int) -> _Keys:
    """The keys of the last `room` tokens before this call, if their sequence goes on. Other slots may hold old NaN."""
    slots, length = jax.tree.leaves(stored)[0].shape[-2], jnp.where(placement.is_fresh[..., None], 0, placement.before)
    indices = jnp.maximum(length // every - slots, 0) + numbered_axis(slots, length.ndim)
    keys = _stored_keys(jax.tree.map(lambda x: layouts.take_by_row(x, indices % slots), stored), indices, length, every)
    is_used = keys.is_used & (keys.numbers >= length - room)
    return keys._replace(values=jax.tree.map(lambda x: masks.fill_padding(x, is_used, 1), keys.values), is_used=is_used)


def _followed_by(scope: Scope, held: _Keys, new: Any, placement: Placement, every: int) -> _Keys:
    """A copy of the `held` keys, and then the new ones that `every` keeps."""
    chosen, is_used = _every_nth(scope, placement.numbers, placement.is_kept, every)
    starts = jnp.zeros_like(placement.places) if placement.starts is None else placement.starts
    arrays = _only_by_rows(scope, (new, placement.numbers, placement.places, starts))
    values, numbers, places, starts = jax.tree.map(lambda x: layouts.take_by_row(x, chosen), arrays)

    def joined(old: Array, new: Array) -> Array:
        return jnp.concatenate([layouts.like(old, new), new.astype(old.dtype)], axis=chosen.ndim - 1)

    return jax.tree.map(joined, held, _Keys(values, numbers, places, starts, is_used))


def _over_every_device(scope: Scope, fn: Closure, queries: Any, keys: Any, scoring: Scoring) -> Any:
    """Each device takes its own queries, and all the keys of their rows."""
    tokens, rows, valid = scope.token_layout, scope.row_layout, scope.call.mask.valid
    if layouts.mesh_of(queries, keys).manual_axes:  # Inside a user's `shard_map`, ours cannot split the queries.
        tokens = (*rows, None)
    is_real = jnp.broadcast_to(True if valid is None else valid, scope.call.shape)
    arguments, splits = (fn, queries, is_real, keys, scoring), ((), tokens, tokens, rows, (*rows, None, tokens[-1]))
    return layouts.per_device(functools.partial(_in_tiles, scope), arguments, splits, tokens, is_plain_jax=True)


def _in_tiles(scope: Scope, fn: Closure, queries: Any, is_real: Array, keys: Any, scoring: Scoring) -> Any:
    """A few queries at a time. The backward pass keeps nothing of a tile, and computes it again."""
    axis, length = is_real.ndim - 1, is_real.shape[-1]
    if isinstance(length, int) and length <= TILE:
        return _one_tile(scope, fn, queries, is_real, keys, scoring)
    count = (length + TILE - 1) // TILE
    size = (length + count - 1) // count if isinstance(length, int) else TILE
    tiles = jnp.arange(count * size, dtype=jnp.int32).reshape(count, size)  # The last one repeats the last query.
    wide_keys = jax.tree.map(widened, keys)  # Their gradients are sums over the tiles.

    def run(tile: tuple[Any, Array, Array]) -> Any:
        queries, is_real, indices = tile
        of_tile = jax.tree.map(lambda x: x if x.shape[axis + 1] == 1 else layouts.take(x, indices, axis + 1), scoring)
        as_given = jax.tree.map(lambda wide, given: wide.astype(given.dtype), wide_keys, keys)
        return _one_tile(scope, fn, queries, is_real, as_given, of_tile)

    def joined(y: Array) -> Array:
        y = jnp.moveaxis(y, 0, axis)
        return lax.slice_in_dim(y.reshape(*y.shape[:axis], count * size, *y.shape[axis + 2 :]), 0, length, axis=axis)

    by_tile = jax.tree.map(lambda x: jnp.moveaxis(layouts.take(x, tiles, axis), axis, 0), (queries, is_real))
    return jax.tree.map(joined, lax.map(jax.checkpoint(run, prevent_cse=False), (*by_tile, tiles)))


def _one_tile(scope: Scope, fn: Closure, queries: Any, is_real: Array, keys: Any, scoring: Scoring) -> Any:
    allowed, shape = scoring.allowed(), (*is_real.shape, scoring.key_slot.shape[-1])
    if allowed is not None and allowed.shape[-3] != 1:
        _refuse_heads(scope, "mask.rule")
    visible = jnp.broadcast_to(True if allowed is None else allowed[..., 0, :, :], shape)
    if scope.call.mask.valid is not None:  # A padded query sees one key, since a softmax over none is NaN.
        is_first = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) == 0
        visible = jnp.where(is_real[..., None], visible, is_first)
    with scope.closed(METHOD):
        return over_rows(jax.vmap(fn, (0, None, 0)), is_real.ndim - 1)(queries, keys, visible)
