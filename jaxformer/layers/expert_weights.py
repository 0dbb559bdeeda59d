"""The experts' weights, and the FFN that they make."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxformer._core.dtypes import widened
from jaxformer.layers.quantized import Quantized

HiddenUnits = Callable[[Array, Any], Array]  # The activation, from the products with `up` and with `gate`.


class Weights(NamedTuple):
    """Those of all the experts, or of one. All but `up` and `down` may be None."""

    up: Array
    gate: Any
    down: Array
    up_bias: Any
    gate_bias: Any
    down_bias: Any


def feed_forward(rows: Array, weights: Weights, hidden_units: HiddenUnits, affine: Callable[..., Array]) -> Array:
    """The FFN, with each of its maps computed as `affine(rows, kernel, bias)`."""
    gate = None if weights.gate is None else affine(rows, weights.gate, weights.gate_bias)
    hidden = hidden_units(affine(rows, weights.up, weights.up_bias), gate)
    return affine(hidden, weights.down, weights.down_bias)


def in_floats(weight: Any, dtype: Any) -> Any:
    """A kernel, a `Quantized` or a bias as an array of `dtype`. None stays None."""
    if weight is None:
        return None
    return (weight.kernel if isinstance(weight, Quantized) else weight).astype(dtype)


def affine(rows: Array, kernel: Array, bias: Array | None) -> Array:
    """`rows` [n, in] through one expert's map, or [experts, n, in] through the maps of several."""
    if bias is None:
        return rows @ kernel
    wide = widened(rows @ kernel)  # The bias's gradient is a sum over tokens.
    return (wide + jnp.expand_dims(widened(bias), -2)).astype(rows.dtype)
