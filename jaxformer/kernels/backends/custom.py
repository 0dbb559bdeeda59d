"""A user's function as the back end: the call is turned back into `attention`'s arguments."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import layouts
from jaxformer._core.dtypes import at_least_float32, spread
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.scoring import Scoring, of_keys

_AS_PAIRS = {"cache", "mask rules", "bidirectional runs", "a window over padding"}
_SUPPORTS = _AS_PAIRS | {"causality", "window", "padding", "packing", "pairs", "bias", "ALiBi"}


def call_users(
    backend: Callable[..., Array], q: Array, k: Array, v: Array, scoring: Scoring, key: Array | None
) -> Array:
    if unsupported := scoring.features() - _SUPPORTS:
        raise ValueError(
            f"a function given as backend does not support {' or '.join(sorted(unsupported))}. Use backend='auto'"
        )
    is_plain = scoring.features() <= {"causality", "window", "padding", "a window over padding", "packing"}
    if scoring.key_place is not None and scoring.ignores_padded_queries and is_plain:
        return _without_gaps(backend, q, k, v, scoring, key)
    *batch, queries, _, _ = q.shape
    valid, pairs, bias = scoring.valid, scoring.pairs, scoring.offsets(at_least_float32(q.dtype))
    segments, causal, window = scoring.key_segment, scoring.causal, scoring.window
    if scoring.features() & _AS_PAIRS or scoring.cross_segments:
        pairs, segments, causal, window = scoring.allowed(), None, False, None
    if scoring.cached:
        slots, valid = _as_one_sequence(scoring)
        k, v = (_take(x, slots[..., 0, 0, :, None, None], -3) for x in (k, v))
        pairs, bias = jax.tree.map(lambda x: _take(x, slots, -1), (pairs, bias))
        pairs = pairs & valid  # type: ignore[operator]
    keys = k.shape[-3]

    def per_key(x: Array | None) -> Array | None:
        return None if x is None else jnp.broadcast_to(x[..., 0, 0, :], (*batch, keys))

    def per_pair(x: Array | None) -> Array | None:
        if x is None or all(size == 1 for size in x.shape[:-2]):
            return None if x is None else jnp.broadcast_to(x.reshape(x.shape[-2:]), (queries, keys))
        return spread(x, (*batch, x.shape[-3], queries, keys))

    mask = Mask(per_key(valid), per_key(segments), per_pair(pairs))
    out = backend(
        q, k, v, causal=causal, window=window, mask=mask if jax.tree.leaves(mask) else None,
        bias=per_pair(bias), scale=scoring.scale, dropout=scoring.dropout, key=key,
    )  # fmt: skip
    if jnp.shape(out) != (shape := (*q.shape[:-1], v.shape[-1])):
        raise ValueError(
            f"the function given as backend must return [*batch, T, heads, value_dim] = {shape}, got {jnp.shape(out)}"
        )
    return out.astype(q.dtype)


def _without_gaps(
    backend: Callable[..., Array], q: Array, k: Array, v: Array, scoring: Scoring, key: Array | None
) -> Array:
    """With each row's padding moved from its middle to its end, the function's window may count slots."""

    def for_each_token(x: Array) -> Array:
        return layouts.place(jnp.broadcast_to(x[..., 0, 0, :], q.shape[:-2]), layouts.spec(q)[:-3], q)

    def moved(x: Array, order: Array) -> Array:
        return layouts.like(
            layouts.take_by_row(layouts.place(x, (*layouts.spec(order), *layouts.spec(x)[-2:])), order), x
        )

    gaps = for_each_token(scoring.key_slot - scoring.places[1])
    order = jnp.argsort(gaps != jnp.concatenate([gaps[..., :1], gaps[..., :-1]], axis=-1), axis=-1, stable=True)
    valid, segments = jax.tree.map(
        lambda x: of_keys(layouts.take_by_row(for_each_token(x), order)), (scoring.valid, scoring.key_segment)
    )
    scoring = scoring.replace(valid=valid, key_segment=segments, query_place=None, key_place=None)
    out = call_users(backend, moved(q, order), moved(k, order), moved(v, order), scoring, key)
    return moved(out, jnp.argsort(order, axis=-1))


def _as_one_sequence(scoring: Scoring) -> tuple[Array, Array]:
    """A cache's slots as a sequence that is padded on the left and ends with the queries, and which of them are real.

    The function takes the queries for the last T keys, so in this order it finds their true distances.
    """
    assert scoring.filled is not None
    new, room = of_keys(scoring.query_slot[..., 0, :, 0]), scoring.key_slot.shape[-1]
    old = layouts.like(scoring.key_slot, new) + scoring.filled - room
    # Padding shares its slot with the next token. At the very end, its slot is one that no real query sees.
    is_real = jnp.concatenate([old >= 0, new[..., :-1] != new[..., 1:], new[..., -1:] < room], axis=-1)
    return jnp.concatenate([old, new], axis=-1).clip(0, room - 1), is_real


def _take(x: Array, slots: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, slots, axis, mode="promise_in_bounds")
