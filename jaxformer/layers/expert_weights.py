"""The experts' weights, and the FFN that they make."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxformer._core.dtypes import widened
from jaxformer.layers.quantized import Quantized

HiddenUnits = Callable[[Array, Any], Array]  # The activation, from the products with `up` and with `gate`.


class Weights(NamedTuple):
    """Those of one expert, or of several along a leading axis. All but `up` and `down` may be None."""

    up: Array
    gate: Any
    down: Array
    up_bias: Any
    gate_bias: Any
    down_bias: Any


def in_floats(weights: Weights, dtype: Any) -> Weights:
    def convert(weight: Any) -> Any:
        if weight is None:
            return None
        return (weight.kernel if isinstance(weight, Quantized) else weight).astype(dtype)

    return Weights(*map(convert, weights))


def feed_forward(rows: Array, weights: Weights, hidden_units: HiddenUnits) -> Array:
    """`rows` [n, d_model] through one expert, or [experts, n, d_model] through several."""
    gate = None if weights.gate is None else _affine(rows, weights.gate, weights.gate_bias)
    hidden = hidden_units(_affine(rows, weights.up, weights.up_bias), gate)
    return _affine(hidden, weights.down, weights.down_bias)


def _affine(rows: Array, kernel: Array, bias: Array | None) -> Array:
    if bias is None:
        return rows @ kernel
    wide = widened(rows @ kernel)  # The bias's gradient is a sum over tokens.
    return (wide + jnp.expand_dims(widened(bias), -2)).astype(rows.dtype)
