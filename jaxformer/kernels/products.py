"""Attention's matrix products over grouped heads. Arrays come heads first, and results are at least float32."""

import jax.numpy as jnp
from jax import Array

from jaxformer._core.dtypes import at_least_float32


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
    out = jnp.einsum(
        "...td,...sd->...ts", _grouped(q, k.shape[-3]), k, preferred_element_type=at_least_float32(q.dtype)
    )
    return _ungrouped(out, *q.shape[-3:-1])


def mix(weights: Array, v: Array) -> Array:
    """W V in at least float32: [..., heads, T, S] and [..., kv_heads, S, d] give [..., heads, T, d]."""
    grouped = _grouped(weights.astype(v.dtype), v.shape[-3])
    return _ungrouped(jnp.matmul(grouped, v, preferred_element_type=at_least_float32(v.dtype)), *weights.shape[-3:-1])


def unmix(x: Array, weights: Array, kv_heads: int) -> Array:
    """Xᵀ W, summed over heads that share a key head: [..., heads, T, d] and [..., heads, T, S] give [..., d, S]."""
    x, weights = _grouped(x, kv_heads), _grouped(weights.astype(x.dtype), kv_heads)
    return jnp.matmul(x.mT, weights, preferred_element_type=at_least_float32(x.dtype))


def heads_first(x: Array) -> Array:
    """Swap the length and head axes; its own inverse."""
    return x.swapaxes(-2, -3)
