"""Which targets a model that is not causal could read, instead of predicting them."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core.dtypes import widened
from jaxformer.config import period
from jaxformer.kernels.scoring import Scoring, of_queries
from jaxformer.sharding import layouts
from jaxformer.site.record import Record
from jaxformer.site.relations import for_self_attention

_HIDING_GAP = 1000.0  # A bias hides a key if it lies this far below the highest in its row. Users write 1e4 or more.
_QUERIES_AT_ONCE = 128


def leaked_targets(x: Array, record: Record) -> Array | None:
    """For each of the tokens `x` but the first, whether the output before it may depend on it. None for a causal model.

    Over several layers, what one token sees reaches those that see it. So a target is safe only if no earlier token
    sees the target or anything after it.
    """
    layers = [layer for layer in period(record.cfg) if not layer.causal]
    if not layers:
        return None
    if record.mask.rule is None and record.mask.pairs is None and record.bias is None:
        raise ValueError(
            "model_loss predicts each next token, but this model is not causal, so it can read the answer. "
            "Set causal=True in the config, or hide later tokens with Mask(rule=)"
        )
    relations = [for_self_attention(x, record.mask, record.bias, record.positions, layer) for layer in layers]
    furthest = functools.reduce(jnp.maximum, (_furthest_key(each.scoring) for each in relations))
    reach = lax.cummax(furthest, axis=furthest.ndim - 1)[..., :-1]
    return reach > layouts.like(lax.iota(jnp.int32, reach.shape[-1]), reach)


def _furthest_key(scoring: Scoring) -> Array:
    """The last key that each real query sees in any head, [*batch, T]. It takes memory linear in the length."""
    axis, length = scoring.query_slot.ndim - 2, scoring.query_slot.shape[-2]
    scoring = scoring.replace(rule_sparsity=None)
    if scoring.valid is not None:
        scoring = scoring.replace(query_valid=of_queries(scoring.valid[..., 0, 0, :]))
    scoring = jax.tree.map(lambda x: layouts.place(x, layouts.spec(x)[:axis]), scoring)
    size = min(_QUERIES_AT_ONCE, length)

    def of_tile(start: Array) -> Array:
        queries = jnp.minimum(start + lax.iota(jnp.int32, size), length - 1)
        tile = jax.tree.map(lambda x: x if x.shape[axis] == 1 else _take(x, queries, axis), scoring)
        is_seen, allowed = jnp.ones_like(tile.query_slot, bool), tile.allowed()
        if allowed is not None:
            is_seen &= allowed
        if tile.bias is not None:
            bias = jnp.where(is_seen, widened(tile.bias), -jnp.inf)
            peak = bias.max(axis=-1, keepdims=True, initial=jnp.finfo(bias.dtype).min)
            is_seen &= bias - peak > -_HIDING_GAP
        return jnp.where(is_seen, tile.key_slot, 0).max(axis=(-3, -1))

    tiles = jnp.moveaxis(lax.map(of_tile, size * lax.iota(jnp.int32, math.ceil(length / size))), 0, -2)
    return tiles.reshape(*tiles.shape[:-2], tiles.shape[-2] * size)[..., :length]


def _take(x: Array, indices: Array, axis: int) -> Array:
    return x.at[(slice(None),) * axis + (indices,)].get(out_sharding=layouts.sharding(layouts.spec(x), x))
