"""Attention as it is defined: softmax(Q Kᵀ / √d) V, with every score held at once."""

import jax.numpy as jnp
from jax import Array, lax

from jaxformer.checks import wide
from jaxformer.kernels.facts import Facts


def _grouped(x: Array, groups: int) -> Array:
    """[..., heads, T, n] with the heads that share a key head stacked as rows: [..., groups, heads/groups · T, n]."""
    *batch, heads, length, width = x.shape
    x = x.reshape(*batch, groups, heads // groups, length, width)  # A sharded array cannot split and merge at once.
    return x.reshape(*batch, groups, heads // groups * length, width)


def _ungrouped(x: Array, heads: int, length: int) -> Array:
    *batch, groups, _, width = x.shape
    return x.reshape(*batch, groups, heads // groups, length, width).reshape(*batch, heads, length, width)


def products(q: Array, k: Array) -> Array:
    """Q Kᵀ in at least float32: [..., heads, T, d] and [..., kv_heads, S, d] give [..., heads, T, S]."""
    out = jnp.einsum("...td,...sd->...ts", _grouped(q, k.shape[-3]), k, preferred_element_type=wide(q.dtype))
    return _ungrouped(out, *q.shape[-3:-1])


def mix(weights: Array, v: Array) -> Array:
    """W V in at least float32: [..., heads, T, S] and [..., kv_heads, S, d] give [..., heads, T, d]."""
    grouped = _grouped(weights.astype(v.dtype), v.shape[-3])
    return _ungrouped(jnp.matmul(grouped, v, preferred_element_type=wide(v.dtype)), *weights.shape[-3:-1])


def unmix(x: Array, weights: Array, kv_heads: int) -> Array:
    """Xᵀ W, summed over heads that share a key head: [..., heads, T, d] and [..., heads, T, S] give [..., d, S]."""
    x, weights = _grouped(x, kv_heads), _grouped(weights.astype(x.dtype), kv_heads)
    return jnp.matmul(x.mT, weights, preferred_element_type=wide(x.dtype))


def heads_first(x: Array) -> Array:
    """Swap the length and head axes; its own inverse."""
    return x.swapaxes(-2, -3)


def pattern(q: Array, k: Array, facts: Facts) -> Array:
    """The attention weights [*batch, heads, T, S]. A query that may see nothing gets zeros."""
    scores = facts.scores(products(heads_first(q), heads_first(k)))
    peak = lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def apply_pattern(weights: Array, v: Array, facts: Facts) -> Array:
    return heads_first(mix(facts.drop(weights), heads_first(v))).astype(v.dtype)


def attention(q: Array, k: Array, v: Array, facts: Facts) -> Array:
    return apply_pattern(pattern(q, k, facts), v, facts)
