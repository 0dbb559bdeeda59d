"""The elementwise operations that the kernel can apply to a block, by the names of JAX's primitives.

Inside the kernel every value is a boolean or has 32 bits. A narrower one is held in 32, and rounded after each step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_PI_IN_PIECES = (201 / 2**6, 253 / 2**18, math.pi - 201 / 2**6 - 253 / 2**18)  # Two have 8 bits, so products are exact.


class UnsupportedError(Exception):
    """Why the kernel cannot run a function. The text follows "the score or the rule"."""


def held_as(dtype: Any) -> np.dtype:
    """The dtype in which the kernel holds a value of this one."""
    if dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        return np.dtype(np.float32)
    if dtype in (jnp.int32, jnp.int16, jnp.int8):
        return np.dtype(np.int32)
    if dtype in (jnp.uint32, jnp.uint16, jnp.uint8):
        return np.dtype(np.uint32)
    if dtype == jnp.bool:
        return np.dtype(bool)
    raise UnsupportedError(f"computes in {dtype}")


def check_widths(name: str, operand_dtype: np.dtype, dtype: np.dtype) -> None:
    """Refuses the few operations on narrow values that give another result in 32 bits."""
    makes_narrow_integer = dtype.kind in "iu" and dtype.itemsize < 4
    if makes_narrow_integer and (name.startswith("shift") or jnp.issubdtype(operand_dtype, jnp.floating)):
        raise UnsupportedError(f"uses {name} to make {dtype}")
    if name == "bitcast_convert_type" and not operand_dtype.itemsize == dtype.itemsize == 4:
        raise UnsupportedError(f"uses {name} to make {dtype} of {operand_dtype}")


def rounded(dtype: Any, x: Array) -> Array:
    """`x` as the narrower `dtype` would hold it."""
    if jnp.issubdtype(dtype, jnp.floating):
        return x.astype(dtype).astype(x.dtype)
    spare_bits = x.dtype.type(32 - jnp.iinfo(dtype).bits)
    return (x << spare_bits) >> spare_bits


# Mosaic GPU lowers these itself, for these kinds of operand: f(loat), i(nteger), u(nsigned) and b(oolean).
NATIVE = {
    **dict.fromkeys(["add", "sub", "mul", "div", "max", "min", "square"], "fiu"),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge", "bitcast_convert_type"], "fiu"),
    **dict.fromkeys(["neg", "abs", "sign"], "fi"),
    **dict.fromkeys(["and", "or", "xor"], "iub"),
    **dict.fromkeys(["rem", "shift_left", "shift_right_logical", "shift_right_arithmetic"], "iu"),
    **dict.fromkeys(["exp", "exp2", "log", "log2", "tanh", "logistic", "sqrt", "rsqrt"], "f"),
    **dict.fromkeys(["round", "one_minus_square"], "f"),
}


def _convert(x: Array, new_dtype: Any, **_: Any) -> Array:
    if new_dtype == jnp.bool:  # Mosaic GPU would keep only the lowest bit.
        return x if x.dtype == jnp.bool else x != 0
    if x.dtype == jnp.bool:
        return jnp.where(x, new_dtype.type(1), new_dtype.type(0))
    return x.astype(new_dtype)


def _select(which: Array, *cases: Array) -> Array:
    if which.dtype == jnp.bool:
        return lax.select_n(which, *cases)
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = lax.select(which >= number, case, chosen)
    return chosen


def _not(x: Array) -> Array:
    return x ^ ~x.dtype.type(0)


def _nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _is_whole(x: Array) -> Array:
    return _nearest(x) == x


def _floor(x: Array) -> Array:
    nearest = _nearest(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _log1p(x: Array, **_: Any) -> Array:
    """Near 0 by the series of 2 atanh(x / (2 + x)), since 1 + x has lost the last digits of x."""
    z = x / (2 + x)
    series = 2 * z * (1 + z * z * (1 / 3 + z * z * (1 / 5 + z * z / 7)))
    return jnp.where(abs(x) < 0.25, series, jnp.log(1 + x))


def _expm1(x: Array, **_: Any) -> Array:
    half = jnp.tanh(x / 2)
    return jnp.where(abs(x) < 0.5, 2 * half / (1 - half), jnp.exp(x) - 1)


def _wave(first_power: int, x: Array, **_: Any) -> Array:
    """The sine (1) or the cosine (0), by its series. CUDA's own are so long that 32 of them take minutes to compile."""
    half_turns = _nearest(x / math.pi)
    for piece in _PI_IN_PIECES:
        x -= half_turns * piece
    x = lax.clamp(np.float32(-2), x, np.float32(2))  # It is beyond π / 2 only if x was too large to have a phase.
    series = jnp.ones_like(x)
    for power in range(12 + first_power, 1, -2):
        series = 1 - series * x * x * (1 / (power * (power - 1)))
    series = series * x if first_power else series
    return jnp.where(_is_whole(half_turns / 2), series, -series)


def _integer_power(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_power(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    return lax.integer_pow(x, y)


def _power(x: Array, y: Array) -> Array:
    """exp(y log x), with exact results where a function is likely to compare or truncate them."""
    y = y.astype(x.dtype)
    size = jnp.where((y == 0) | (x == 1), 1, jnp.exp(y * jnp.log(abs(x))))
    size = jnp.where(_is_whole(x) & _is_whole(y) & (y > 0), _nearest(size), size)
    size = jnp.where(y == 2, x * x, jnp.where(y == 0.5, jnp.sqrt(abs(x)), size))
    is_odd = _is_whole(y) & _not(_is_whole(y / 2))
    is_negative = (x < 0) | (1 / x < 0)  # -0.0 too.
    return jnp.where((x < 0) & _not(_is_whole(y)), np.float32(np.nan), jnp.where(is_negative & is_odd, -size, size))


# These it lacks, or lowers only in part. Each takes its primitive's operands and parameters.
REWRITTEN: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "stop_gradient": lambda x: x,
    "convert_element_type": _convert,
    "select_n": _select,
    "not": _not,
    "clamp": lambda least, x, most: lax.min(lax.max(x, least), most),
    "is_finite": lambda x: abs(x) < np.inf,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "log1p": _log1p,
    "expm1": _expm1,
    "sin": functools.partial(_wave, 1),
    "cos": functools.partial(_wave, 0),
    "integer_pow": _integer_power,
    "pow": _power,
}


def in_kernel(primitive: Any, params: dict[str, Any], operand_dtype: np.dtype) -> Callable[..., Array]:
    """The primitive as a function of blocks that Mosaic GPU can lower."""
    if primitive.name in REWRITTEN:
        return functools.partial(REWRITTEN[primitive.name], **params)
    if primitive.name in ("eq", "ne") and operand_dtype == jnp.bool:
        return lax.bitwise_xor if primitive.name == "ne" else lambda x, y: _not(x ^ y)
    if operand_dtype.kind not in NATIVE[primitive.name]:
        raise UnsupportedError(f"uses {primitive.name} on {operand_dtype}")
    if "accuracy" in params:  # It takes no such request, and its functions are CUDA's most accurate anyway.
        params = {**params, "accuracy": None}
    if params.get("out_dtype") is not None:
        raise UnsupportedError(f"uses {primitive.name} with out_dtype=")
    return functools.partial(primitive.bind, **params)
