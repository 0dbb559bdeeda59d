"""Sinusoidal encodings, rotary embeddings and ALiBi's slopes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Real

from jaxformer._core import checks, layouts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.inputs import masks
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.rope_scaling import Scaling

MOST_AXES = 64
Rotation = tuple[tuple[Array, Array], ...]  # RoPE's sines and cosines, for each run of channels.


def _real(positions: Any) -> Array:
    positions = jnp.asarray(positions)
    if not (jnp.issubdtype(positions.dtype, jnp.integer) or jnp.issubdtype(positions.dtype, jnp.floating)):
        raise TypeError(f"positions must be integers or floats, got dtype {positions.dtype}")
    return positions


def _read_base(base: Any) -> Any:
    if isinstance(base, jax.core.Tracer):
        raise TypeError(
            "base cannot be traced, as under vmap or jit, because the frequencies are worked out from it in float64 "
            "before compiling. Pass a Python number, and loop over the bases in Python"
        )
    return base.item() if getattr(base, "shape", None) == () else base


def read_positions(positions: Any, mask: Mask, shape: tuple[int, ...]) -> Array:
    """The positions of tokens of `shape` = (*batch, length): those given, or else counted. Padding gets 0."""
    if positions is None:
        positions = masks.count_positions(mask, shape)
    positions = checks.per_token("positions", _real(positions), shape)
    if positions.dtype.itemsize < 4 or jnp.issubdtype(positions.dtype, jnp.unsignedinteger):  # Distances have a sign.
        positions = positions.astype(jnp.float32 if jnp.issubdtype(positions.dtype, jnp.floating) else jnp.int32)
    return positions if mask.valid is None else jnp.where(mask.valid, positions, 0)


def by_axis(positions: Any, shape: tuple[int, ...], count: int) -> list[Array]:
    """`positions` [*batch, length, count] as one array for each axis. Rows may share them."""
    positions = _real(positions)
    if positions.shape[-2:] != (shape[-1], count) or positions.ndim not in (2, len(shape) + 1):
        raise ValueError(
            f"with RoPE over {count} axes, positions must have shape [*batch, length, axes] = {(*shape, count)} "
            f"or [length, axes], got {positions.shape}"
        )
    return [checks.per_token("positions", x, shape) for x in jnp.unstack(layouts.whole_rows(positions), axis=-1)]


def checked_axes(name: str, axes: Any) -> tuple[int, ...]:
    if not isinstance(axes, Sequence) or not axes:
        raise TypeError(f"{name} must be a tuple of channels for each axis, such as (16, 24); got {axes!r}")
    checks.positive_int(f"the length of {name}", len(axes), MOST_AXES)
    widths = tuple(checks.positive_int(f"each of {name}", width) for width in axes)
    if any(width % 2 for width in widths):
        raise ValueError(f"RoPE rotates pairs of channels, so each of {name} must be even; got {widths}")
    return widths


_FAR = 2**17  # From here on, float32's rounding of p · rate would pass a hundredth of a radian.


def _outer(x: Array, row: np.ndarray) -> Array:
    return x[..., None] * jnp.asarray(row, x.dtype).reshape((1,) * x.ndim + (-1,))


def _far_angles(positions: Array, rates: np.ndarray) -> Array:
    """p · rate modulo 2π in float32. Angles are counted in 2⁻³² of a turn, so whole turns overflow and drop out."""
    if positions.dtype.itemsize == 8:
        return (_outer(positions.astype(jnp.float64), rates) % (2 * np.pi)).astype(jnp.float32)
    whole = positions.astype(jnp.int32)
    fraction = (positions - whole.astype(positions.dtype)).astype(jnp.float32)
    rest, steps = np.modf(rates / (2 * np.pi) * 2**32)
    counted = _outer(whole.astype(jnp.uint32), steps).astype(jnp.float32) + _outer(whole.astype(jnp.float32), rest)
    return counted * (2 * np.pi / 2**32) + _outer(fraction, rates)


def waves(positions: Array, dim: int, base: float, dtype: Any, scaling: Scaling | None = None) -> tuple[Array, Array]:
    """The sine and cosine of p / base^(2i/dim), each [*positions.shape, ⌈dim / 2⌉], in at least float32."""
    rates = checks.number("base", base, least=1.0) ** -(np.arange(0, dim, 2) / dim)
    rates, amplitude = (rates, 1.0) if scaling is None else scaling.stretch(rates, base)
    dtype = at_least_float32(dtype)
    angles = _outer(positions.astype(dtype), rates)
    if dtype == jnp.float32 and positions.dtype.itemsize >= 4:
        angles = jnp.where(abs(positions.astype(dtype))[..., None] < _FAR, angles, _far_angles(positions, rates))
    return amplitude * jnp.sin(angles), amplitude * jnp.cos(angles)


def waves_by_axis(
    coordinates: Array, widths: Sequence[int], base: float, dtype: Any, scaling: Scaling | None = None
) -> Rotation:
    """`waves` for each axis of `coordinates` [*batch, length, axes], over that axis's number of channels."""
    return tuple(waves(coordinates[..., axis], width, base, dtype, scaling) for axis, width in enumerate(widths))


def sinusoidal_encoding(
    positions: Real[ArrayLike, "*shape"], dim: int, *, base: float = 10_000.0, dtype: DTypeLike | None = None
) -> Float[Array, "*shape dim"]:
    r"""Compute the sinusoidal position encodings of Vaswani et al. (2017).

    $$
    \operatorname{PE}(p, 2i) = \sin(p / \text{base}^{2i / \text{dim}})
    $$

    $$
    \operatorname{PE}(p, 2i + 1) = \cos(p / \text{base}^{2i / \text{dim}})
    $$

    Add the result to the input of `block` or `stack`. `embed` and `transformer` add it for you when `cfg.positions` is
    `"sinusoidal"`. The angles are computed in at least float32.

    Args:
        positions: The positions p, as integers or floats of any shape.
        dim: The number of channels, usually `d_model`. It may be odd.
        base: The base of the wavelengths. It must be at least 1.
        dtype: The dtype of the result. The default is JAX's default float: float32, or float64 under x64.

    Returns:
        An array `[*positions.shape, dim]`, with sines in the even channels and cosines in the odd channels.

    Raises:
        ValueError: If x64 is off and a position does not fit in 32 bits. That is any position of size 2³¹ or more, or a
            float64 that float32 would round by more than 0.001.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> jf.sinusoidal_encoding(jnp.arange(8), 16).shape
        (8, 16)
        >>> [round(value, 2) for value in jf.sinusoidal_encoding(1, 3).tolist()]
        [0.84, 0.54, 0.0]
    """
    checks.positions(positions)
    return _sinusoids(positions, dim, _read_base(base), dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _sinusoids(positions: Any, dim: int, base: float, dtype: Any) -> Array:
    dtype = jnp.result_type(float) if dtype is None else checks.float_dtype("dtype", dtype)
    sin, cos = waves(_real(positions), checks.positive_int("dim", dim, checks.MOST_WIDTH), base, dtype)
    return jnp.stack([sin, cos], axis=-1).reshape(*sin.shape[:-1], 2 * sin.shape[-1])[..., :dim].astype(dtype)


def rope(
    x: Float[ArrayLike, "*batch length heads head_dim"],
    positions: ArrayLike,
    *,
    base: float = 10_000.0,
    interleaved: bool = False,
    axes: Sequence[int] | None = None,
) -> Float[Array, "*batch length heads head_dim"]:
    r"""Apply rotary position embeddings (RoPE) to queries or keys.

    RoPE (Su et al., 2021) splits each head's $d$ channels into pairs. At position $p$, it rotates pair $i$ by this
    angle:

    $$
    \theta = p / \text{base}^{2i / d}
    $$

    With `Config(positions="rope")`, attention does this for you. Call this function to use RoPE with the bare
    `attention`. It rotates every channel and does not scale the frequencies. For those options, see `rope_fraction` and
    `rope_scaling` in `Config`.

    Args:
        x: The queries or the keys, `[*batch, length, heads, head_dim]`.
        positions: Each token's position, `[*batch, length]` or `[length]`, as integers or floats. With `axes`, it has
            one more axis at the end, with a coordinate for each.
        base: The base of the frequencies. It must be at least 1.
        interleaved: How the channels are paired. By default, pair `i` is channels `i` and `i + head_dim / 2`. If this
            is `True`, it is channels `2i` and `2i + 1`.
        axes: For images, video and point clouds, the number of channels that each coordinate rotates. They are even,
            and add up to `head_dim`. Each run of consecutive channels is rotated as if it were a whole head.

    Returns:
        The rotated array, with the shape and dtype of `x`.

    Raises:
        ValueError: If `head_dim` is odd or is not the sum of `axes`, or `positions` does not have one entry for each
            token.
        ValueError: If a position does not fit in 32 bits, as described in `sinusoidal_encoding`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> q = jnp.array([[[1.0, 0.0, 0.0, 0.0]]])  # One token, with one head
        >>> rotated = jf.rope(q, jnp.array([1]))
        >>> [round(value, 2) for value in rotated.ravel().tolist()]
        [0.54, 0.0, 0.84, 0.0]
    """
    checks.positions(positions)
    return _rope(x, positions, _read_base(base), interleaved, None if axes is None else checked_axes("axes", axes))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _rope(x: Any, positions: Any, base: float, interleaved: bool, axes: tuple[int, ...] | None) -> Array:
    x = checks.floats("x", x, "length", "heads", "head_dim")
    if x.shape[-1] % 2:
        raise ValueError(f"RoPE rotates pairs of channels, so head_dim must be even; got {x.shape[-1]}")
    if axes is None:
        coordinates = checks.per_token("positions", _real(positions), x.shape[:-2])[..., None]
    elif sum(axes) == x.shape[-1]:
        coordinates = jnp.stack(by_axis(positions, x.shape[:-2], len(axes)), axis=-1)
    else:
        raise ValueError(f"axes must add up to head_dim = {x.shape[-1]}, got {axes}")
    return rotate(x, waves_by_axis(coordinates, axes or x.shape[-1:], base, x.dtype), interleaved=interleaved)


def rotate(x: Array, rotation: Rotation, *, interleaved: bool = False) -> Array:
    """Rotate the first runs of channels of `x`. The rest stay as they are."""
    runs, start = [], 0
    for sin, cos in rotation:
        end = start + 2 * sin.shape[-1]
        runs.append(_rotate_run(x[..., start:end], sin, cos, interleaved))
        start = end
    return jnp.concatenate(runs if start == x.shape[-1] else [*runs, x[..., start:]], axis=-1)


def _rotate_run(x: Array, sin: Array, cos: Array, interleaved: bool) -> Array:
    h = x.astype(sin.dtype)
    a, b = (h[..., 0::2], h[..., 1::2]) if interleaved else jnp.split(h, 2, axis=-1)
    sin, cos = (layouts.like(wave[..., None, :], a) for wave in (sin, cos))
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    return turned.reshape(x.shape).astype(x.dtype)


def alibi_slopes(heads: int) -> np.ndarray:
    """2^(-8h/n) for n heads, a power of two; further heads take every other slope of 2n (Press et al., 2022)."""
    n = 2 ** int(np.log2(heads))
    return 2.0 ** (-8 / n * np.concatenate([np.arange(1, n + 1), np.arange(heads - n) + 0.5]))
