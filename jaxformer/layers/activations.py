"""The activation functions that a Config can name."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core.dtypes import at_least_float32


def _gelu(x: Array) -> Array:
    """x Φ(x). `jax.nn.gelu` goes through erfc, which XLA expands into several times the work of erf."""
    h = x.astype(at_least_float32(x.dtype))
    return (0.5 * h * (1 + jax.lax.erf(h * 0.5**0.5))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),  # So et al., 2021.
    "gelu": _gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}
