"""What the cuDNN and splash kernels share: running a `custom_vjp` function's backward pass from saved results.

Such a kernel keeps its inputs, its output and one float32 logsumexp per query for the backward pass. The last two
are found among the leaves of its pullback.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def find(pullback: Any, shape: tuple[int, ...], dtype: Any) -> Array | None:
    """The array of this shape and dtype that `pullback` keeps, if there is exactly one."""
    found = [x for x in jax.tree.leaves(pullback) if jnp.shape(x) == shape and x.dtype == dtype]
    return found[0] if len(found) == 1 else None


def run(kernel: Callable[..., Array], qkv: Sequence[Array], shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The kernel's output, and its logsumexp of the given shape."""
    out, pullback = jax.vjp(kernel, *qkv)
    if (logsumexp := find(pullback, shape, jnp.float32)) is None:
        raise NotImplementedError(f"JAX {jax.__version__} keeps its logsumexp in an unknown form")
    return out, logsumexp


def pull_back(
    kernel: Callable[..., Array],
    qkv: Sequence[Array],
    out: Array,
    logsumexp: Array,
    d_out: Array,
    bias: Array | None = None,
) -> tuple[Array, ...]:
    """The kernel's own backward pass, on the saved `out` and `logsumexp`, and with `bias` in place of its own.

    If JAX ever keeps the first two in another form, they are not found and the forward pass runs again: slower, but
    right. That does not hold with a bias, so a caller who gives one must check first that they can be found.
    """
    fresh_out, pullback = jax.vjp(kernel, *qkv)
    fresh_logsumexp = find(pullback, logsumexp.shape, jnp.float32)
    own_bias = None if bias is None else find(pullback, bias.shape, bias.dtype)

    def saved_in_place_of(leaf: Array) -> Array:
        if leaf is fresh_out:
            return out
        if bias is not None and leaf is own_bias:
            return bias
        return logsumexp if leaf is fresh_logsumexp else leaf

    return jax.tree.map(saved_in_place_of, pullback)(d_out)
