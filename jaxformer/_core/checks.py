"""Argument checks. Shapes and settings are checked while tracing; values only where they are concrete."""

import contextlib
import math
import numbers
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Limits, far above real use. Past them XLA aborts or Python hangs, with no word of the cause.
MOST_LAYERS = 10_000
MOST_WIDTH = 2**20  # d_model, heads, head_dim, and heads · head_dim
MOST_UNITS = 2**26  # d_ff, the rows of a table, and the sides of a linear map
MOST_TOKENS = 2**26  # A cache's slots, and new tokens
MOST_ROUNDING = 0.001  # Of a position. RoPE's quickest pair of channels is then off by as many radians.


def positive_int(name: str, value: Any, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, which is jaxformer's limit; got {value}")
    return int(value)


def number(name: str, value: Any, *, least: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    if not least <= float(value) < below:
        raise ValueError(f"{name} must lie in [{least:g}, {below:g}), got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if value is None or dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating-point dtype, got {value!r}")
    return dtype


def floats(name: str, value: Any, *axes: str, last: int | None = None) -> Array:
    """`value` as a floating-point array that ends in the named `axes`, the last of them of size `last`."""
    x = jnp.asarray(value)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating-point array, got dtype {x.dtype}")
    if x.ndim < len(axes) or (last is not None and x.shape[-1] != last):
        size = "" if last is None else f" with {axes[-1]} = {last}"
        raise ValueError(f"{name} must have shape [..., {', '.join(axes)}]{size}, got {x.shape}")
    return x


def integers(name: str, value: Any) -> Array:
    x = jnp.asarray(value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer array, got dtype {x.dtype}")
    return x


def per_token(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    """`x` with one axis for each of `shape` = (*batch, length). Rows may share it: [length], or batch axes of 1."""
    if x.shape == shape[-1:]:
        return x.reshape((1,) * (len(shape) - 1) + x.shape)
    if x.ndim != len(shape) or x.shape[-1] != shape[-1] or not broadcasts(x.shape, shape):
        raise ValueError(f"{name} must have one entry per token, shape {shape}, got {x.shape}")
    return x


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) == len(to) and all(n == 1 or n == m for n, m in zip(shape, to, strict=True))


def concrete(value: Any) -> np.ndarray | None:
    """`value` on the host, or None if it is absent, traced, abstract or spread over several processes."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) or not getattr(leaf, "is_fully_addressable", True):
            return None
    return None if value is None else np.asarray(value)


@contextlib.contextmanager
def traced(name: str, arguments: str, example: str) -> Iterator[None]:
    """Round a call of a user's function, to explain the errors of one that takes its arguments for Python values."""
    advice = (
        f"{name} is traced, as under jax.jit, so its {arguments} are arrays whose values are not known yet. "
        f"They cannot go into `if`, `int`, NumPy or the bounds of a slice: write, for example, {example}"
    )
    try:
        yield
    except jax.errors.JAXTypeError as error:
        raise TypeError(advice) from error
    except IndexError as error:
        if "static" in str(error):  # JAX's word for what the bounds of a slice must be.
            error.add_note(advice)
        raise


def indices(name: str, value: Any, size: int, valid: Any, table: str) -> None:
    """Raise if a real token's index lies outside a table of `size` rows."""
    ids, real = concrete(value), concrete(True if valid is None else valid)
    if ids is None or real is None or ids.dtype.kind not in "iu":
        return
    try:
        bad = ((ids < 0) | (ids >= size)) & (real != 0)
    except ValueError:  # The shape checks give the better message.
        return
    if bad.any():
        first = np.broadcast_to(ids, bad.shape)[bad][0]
        raise ValueError(f"{name} must lie in [0, {size}), the rows of the {table} table; got {first}")


def positions(value: Any, valid: Any = None) -> None:
    """Raise if a real token's position would not survive the 32 bits that JAX is about to give it."""
    given = None if value is None else concrete(value)
    if given is None or given.dtype.kind not in "iuf":
        return
    if (real := concrete(True if valid is None else valid)) is None:
        return
    if jax.dtypes.canonicalize_dtype(given.dtype).itemsize == 8:
        return
    with np.errstate(all="ignore"):
        size = np.abs(given.astype(np.float64))
        lost = size >= 2**31
        if given.dtype == np.float64:
            lost |= np.abs(given.astype(np.float32) - given) > MOST_ROUNDING
    at_real_tokens = np.zeros_like(lost)
    may_have_axes = real.shape[-1:] == given.shape[-2:-1]  # As for RoPE over several. A square may be either kind.
    for reading in (real, real[..., None]) if may_have_axes else (real,):
        with contextlib.suppress(ValueError):  # If neither fits, the shape checks give the better message.
            at_real_tokens = at_real_tokens | (lost & (reading != 0)).reshape(-1, *lost.shape).any(axis=0)
    lost = at_real_tokens
    if lost.any():
        raise ValueError(
            f"positions must be integers under 2³¹, or floats that float32 holds to within {MOST_ROUNDING}; got "
            f"{np.broadcast_to(given, lost.shape)[lost][0]}. Count from a recent origin, or enable x64"
        )
