"""What the cuDNN and splash kernels share: running a `custom_vjp` function's backward pass from saved results.

Such a kernel keeps its inputs, its output and one float32 logsumexp per query for the backward pass. The last two
are found among the leaves of its pullback.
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
    if (logsumexp := _find_logsumexp(pullback, shape)) is None:
        raise NotImplementedError(f"JAX {jax.__version__} keeps its logsumexp in an unknown form")
    return out, logsumexp


def pull_back(
    kernel: Callable[..., Array], qkv: Sequence[Array], out: Array, logsumexp: Array, d_out: Array
) -> tuple[Array, ...]:
    """The kernel's own backward pass, on the saved `out` and `logsumexp`.

    If JAX ever keeps them in another form, they are not found and the forward pass runs again: slower, but right.
    """
    fresh_out, pullback = jax.vjp(kernel, *qkv)
    fresh_logsumexp = _find_logsumexp(pullback, logsumexp.shape)

    def saved_in_place_of(leaf: Array) -> Array:
        if leaf is fresh_out:
            return out
        return logsumexp if leaf is fresh_logsumexp else leaf

    return jax.tree.map(saved_in_place_of, pullback)(d_out)
