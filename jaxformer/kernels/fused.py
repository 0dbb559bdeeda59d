"""What the two fused kernels share: running a `custom_vjp` function's backward pass from saved results.

Such a kernel keeps its inputs, its output and one float32 logsumexp per query for the backward pass. The last two
are found among the leaves of its pullback. If JAX ever keeps them in another form, they are not found and the
forward pass runs again: slower, but still right.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def _find_logsumexp(pullback: Any, shape: tuple[int, ...]) -> Array | None:
    found = [x for x in jax.tree.leaves(pullback) if jnp.shape(x) == shape and x.dtype == jnp.float32]
    return found[0] if len(found) == 1 else None


def run(kernel: Callable[..., Array], qkv: Sequence[Array], shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The kernel's output, and its logsumexp of the given shape."""
    out, pullback = jax.vjp(kernel, *qkv)
    logsumexp = _find_logsumexp(pullback, shape)
    return out, jnp.zeros(shape, jnp.float32) if logsumexp is None else logsumexp


def pull_back(
    kernel: Callable[..., Array], qkv: Sequence[Array], out: Array, logsumexp: Array, d_out: Array
) -> tuple[Array, ...]:
    """The kernel's own backward pass, on the saved `out` and `logsumexp`."""
    fresh_out, pullback = jax.vjp(kernel, *qkv)
    saved = {id(fresh_out): out, id(_find_logsumexp(pullback, logsumexp.shape)): logsumexp}
    return jax.tree.map(lambda x: saved.get(id(x), x), pullback)(d_out)


def as_stats(logsumexp: Array, sees_keys: Array) -> Array:
    """The [batch, heads, T, 2] that a forward pass hands to its backward pass."""
    return jnp.stack([logsumexp, jnp.broadcast_to(sees_keys, logsumexp.shape).astype(logsumexp.dtype)], axis=-1)
