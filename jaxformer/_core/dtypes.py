"""The dtype rule: whatever is summed over tokens is summed in at least float32, in the backward pass too.

A broadcast in the forward pass is a sum in the backward pass, so it must come after the widening, not before.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def at_least_float32(dtype: Any) -> np.dtype:
    """The dtype for sums, softmax, norm statistics and angles: float32, or float64 for float64 input."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def is_narrow(dtype: Any) -> bool:
    """Whether this is a floating-point dtype of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def widened(x: Array) -> Array:
    """`x` in float32 if it is a narrower float, and otherwise as it is."""
    return x.astype(jnp.float32) if is_narrow(x.dtype) else x


def spread(x: Array, shape: tuple[int, ...]) -> Array:
    """`jnp.broadcast_to`, with a gradient that is summed in at least float32."""
    return x if x.shape == shape else jnp.broadcast_to(widened(x), shape).astype(x.dtype)


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def floats_of(tree: Any) -> list[Any]:
    """The leaves that can have a gradient."""
    return list(filter(is_float, jax.tree.leaves(tree)))


def with_floats(tree: Any, floats: list[Any]) -> Any:
    """`tree` with others in place of those."""
    others = iter(floats)
    return jax.tree.map(lambda leaf: next(others) if is_float(leaf) else leaf, tree)
