"""The affine map."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, cpu_tuning, layouts, parts, unstable
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config
from jaxformer.site import foreign
from jaxformer.site.site import Site


class Linear(Part):
    """The parameters of a linear layer: a kernel and an optional bias.

    `init_linear` makes a `Linear`. Call it on an array, or inside a part run it with `site.apply`.
    A slot that takes a `Linear` also takes a `LoRA`, a `Quantized` or a part of your own.

    Attributes:
        kernel: The weight matrix, `[d_in, d_out]`. In a projection to attention heads, the heads lie side by side in
            the columns.
        bias: The bias, `[d_out]`, or None.
    """

    kernel: Array = field("in", "out")
    bias: Array | None = field("out", default=None)

    @parts.low_level
    def __call__(self, x: Array, *, site: Site | None = None) -> Array:
        return affine(self, x, is_decoding=site is not None and site.has_cache)


def is_linear(node: Any) -> bool:
    """Whether `node` is a `Linear`, or a part of ours that stands in for one. Each has a `kernel` and a `bias`.

    A subclass with a `__call__` of its own is not, since those two do not say what it computes.
    """
    has_kernel = isinstance(node, Linear) or getattr(type(node), "_stands_in_for", None) == "Linear"
    return has_kernel and parts.is_built_in(node)


@functools.partial(jax.jit, static_argnames=("d_in", "d_out", "use_bias", "dtype"))
def init_linear(key: Array, d_in: int, d_out: int, *, use_bias: bool = True, dtype: DTypeLike = jnp.float32) -> Linear:
    """Create the parameters of a linear layer.

    The kernel is normal with variance `1 / d_in`, so the layer keeps the variance of its input. The bias starts at
    zero. The kernel is drawn in float32, so one key gives the same weights, up to rounding, in every dtype.

    Args:
        key: A random key.
        d_in: The number of input features, at most 2²⁶.
        d_out: The number of output features, at most 2²⁶.
        use_bias: Whether to create a bias.
        dtype: The floating-point dtype of the parameters.

    Returns:
        A `Linear` with a kernel of shape `[d_in, d_out]`.

    Raises:
        ValueError: If a size is below 1 or above its limit.
        TypeError: If a size is not an integer, or `dtype` is not a floating-point dtype.
    """
    shape = checks.positive_int("d_in", d_in, checks.MOST_UNITS), checks.positive_int("d_out", d_out, checks.MOST_UNITS)
    return Linear(normal(key, shape, d_in**-0.5, dtype), jnp.zeros(d_out, dtype) if use_bias else None)


def init_projection(key: Array, cfg: Config, d_in: int, d_out: int) -> Linear:
    """`init_linear`, with the bias and dtype that `cfg` asks for."""
    return init_linear(key, d_in, d_out, use_bias=cfg.use_bias, dtype=cfg.param_dtype)


def normal(key: Array, shape: tuple[int, ...], deviation: float, dtype: DTypeLike) -> Array:
    """Drawn in float32, so that one key gives the same weights, to rounding, in every dtype."""
    return (jax.random.normal(key, shape, jnp.float32) * deviation).astype(checks.float_dtype("dtype", dtype))


def linear(params: Linear | Any, x: Float[ArrayLike, "*batch d_in"]) -> Float[Array, "*batch d_out"]:
    """Apply a linear layer to the last axis of an array.

    $$
    y = x W + b
    $$

    The kernel is cast to the dtype of `x`. The bias is added in at least float32.

    Args:
        params: A `Linear`, which holds the kernel W and the bias b. It may also be a callable pytree, such as a `LoRA`
            or a `Quantized`, which is then called on `x`.
        x: The input, `[*batch, d_in]`.

    Returns:
        An array `[*batch, d_out]` in the dtype of `x`.

    Raises:
        ValueError: If the shapes of `x`, the kernel and the bias do not agree.
        TypeError: If `x` is not a floating-point array.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> params = jf.Linear(kernel=jnp.array([[1.0], [2.0]]), bias=jnp.array([0.5]))
        >>> jf.linear(params, jnp.array([3.0, 4.0])).tolist()
        [11.5]
    """
    if not callable(params) or type(params) is Linear:
        return affine(params, x)
    x = checks.floats("x", x, "d_in")
    return foreign.as_part(params, "params")(x).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("is_decoding", "is_tied"))
def affine(params: Linear, x: Any, *, is_decoding: bool = False, is_tied: bool = False) -> Array:
    """The keywords only choose a CPU's quickest form. `is_tied` says that the kernel is a stored table, transposed."""
    checks.instance("params", params, Linear)
    kernel = jnp.asarray(params.kernel)
    if kernel.ndim != 2:
        raise ValueError(f"kernel must have shape [in, out], got {kernel.shape}")
    x = checks.floats("x", x, "d_in", last=kernel.shape[0])
    return with_bias(matmul(x, kernel.astype(x.dtype), is_decoding, is_tied), params.bias)


def with_bias(y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    wide = widened(y)  # The bias's gradient is a sum over tokens.
    return (wide + feature_vector("bias", bias, wide)).astype(y.dtype)


def matmul(x: Array, kernel: Array, is_decoding: bool, is_tied: bool) -> Array:
    """x · kernel. On a mesh the kernel is gathered to suit x, never x to suit the kernel."""
    *rows, inner = layouts.spec(x)
    columns = layouts.spec(kernel)[1]
    if set(layouts.names(columns)) & {*layouts.names((rows, inner)), *unstable.vmapped_mesh_axes()}:
        columns = None
    kernel = layouts.place(kernel, (inner, columns), x)
    if any(rows):
        return jnp.dot(x, kernel, out_sharding=layouts.sharding((*rows, columns), x, kernel))
    # As one matrix, x is not copied into its transpose for the kernel's gradient.
    flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if is_decoding and cpu_tuning.is_matvec(flat, kernel) and layouts.mesh_of(x, kernel).empty:
        y = cpu_tuning.matvec_by_table(flat, kernel.T) if is_tied else cpu_tuning.matvec(flat, kernel)
    elif cpu_tuning.is_few_narrow_rows(flat) and layouts.mesh_of(x, kernel).empty:
        y = cpu_tuning.narrow_product(flat, kernel)
    else:
        y = jnp.dot(flat, kernel, out_sharding=layouts.sharding((None, columns), x, kernel))
    return y.reshape(*x.shape[:-1], kernel.shape[1])


def feature_vector(name: str, vector: Any, x: Array) -> Array:
    """A bias or a scale, ready to broadcast against `x`."""
    vector = jnp.asarray(vector)
    if vector.shape != x.shape[-1:]:
        raise ValueError(f"{name} must have shape {x.shape[-1:]}, one entry per feature, got {vector.shape}")
    return layouts.like(layouts.keep_whole(vector.astype(x.dtype)), x)
