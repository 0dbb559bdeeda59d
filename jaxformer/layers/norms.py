"""LayerNorm, RMSNorm and a plain scale."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, cpu_tuning, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config
from jaxformer.layers.linear import feature_vector
from jaxformer.site.site import Site


class Norm(Part):
    """The parameters of a LayerNorm or an RMSNorm.

    The same class serves both. In a model, `cfg.norm` says which of the two is applied, and `cfg.norm_eps` gives its
    epsilon. `init_norm` makes a `Norm`. To apply it outside a model, call `layer_norm` or `rms_norm`.

    Attributes:
        scale: The scale γ, `[features]`, or None for no scale.
        bias: The bias β, `[features]`, or None for no bias.
    """

    scale: Array | None = field("out")
    bias: Array | None = field("out", default=None)

    @parts.low_level
    def __call__(self, h: Array, *, site: Site) -> Array:
        normalize = layer_norm if site.cfg.norm == "layer" else rms_norm
        return normalize(self, h, eps=site.cfg.norm_eps)


class Scale(Part):
    r"""A part that multiplies its input by a learned scale, without normalising it.

    $$
    y = x \odot \gamma
    $$

    It goes in any slot that takes a `Norm`. In a block's `attention_post` or `ffn_post` slot, it is LayerScale
    (Touvron et al., 2021). The product is taken in at least float32. There is no initialiser, so pass the starting
    value yourself, as in `Scale(jnp.full(d_model, 0.1))`.

    Attributes:
        scale: The factor γ, `[features]` or a scalar.
    """

    scale: Array = field("out")

    @parts.low_level
    def __call__(self, h: Array, *, site: Site | None = None) -> Array:
        wide, scale = widened(h), jnp.asarray(self.scale)
        scale = feature_vector("scale", scale, wide) if scale.ndim else scale.astype(wide.dtype)
        return (wide * scale).astype(h.dtype)


def init_norm(cfg: Config, *, size: int | None = None) -> Norm:
    """Create the parameters of a LayerNorm or an RMSNorm.

    The scale starts at one. If `cfg.norm` is `"layer"` and `cfg.use_bias` is True, there is also a bias, which starts
    at zero. An RMSNorm gets no bias.

    Args:
        cfg: The config.
        size: The number of features, at most 2²⁶. The default is `cfg.d_model`.

    Returns:
        A `Norm` whose arrays have shape `[size]` and the dtype `cfg.param_dtype`.
    """
    size = cfg.d_model if size is None else checks.positive_int("size", size, checks.MOST_UNITS)
    has_bias = cfg.use_bias and cfg.norm == "layer"
    return Norm(jnp.ones(size, cfg.param_dtype), jnp.zeros(size, cfg.param_dtype) if has_bias else None)


@functools.partial(jax.jit, static_argnames="eps")
def layer_norm(params: Norm, x: Float[ArrayLike, "*batch d"], *, eps: float = 1e-5) -> Float[Array, "*batch d"]:
    r"""Normalise each token to zero mean and unit variance, then scale and shift it.

    $$
    \operatorname{LN}(x) = \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} \odot \gamma + \beta
    $$

    This is LayerNorm (Ba et al., 2016). The mean and the variance are taken over the last axis, in at least float32.

    Args:
        params: A `Norm` with the scale γ and the bias β, each `[width]` or None. `init_norm` makes it.
        x: The input, `[*batch, width]`.
        eps: The ε that is added to the variance. It is a Python number, and may be 0.

    Returns:
        An array with the shape and dtype of `x`.

    Raises:
        ValueError: If the last axis of `x` is not the width of `params`, or `eps` is negative.
        TypeError: If `params` is not a `Norm`, or `x` is not a floating-point array.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> params = jf.init_norm(jf.Config(d_model=4, num_heads=2))
        >>> y = jf.layer_norm(params, jnp.array([2.0, 4.0, 6.0, 8.0]))
        >>> [round(value, 2) for value in y.tolist()]
        [-1.34, -0.45, 0.45, 1.34]
    """
    x = checks.floats("x", x, "d")
    h = x.astype(at_least_float32(x.dtype))
    return _rescale(params, h - h.mean(axis=-1, keepdims=True), eps).astype(x.dtype)


@functools.partial(jax.jit, static_argnames="eps")
def rms_norm(params: Norm, x: Float[ArrayLike, "*batch d"], *, eps: float = 1e-5) -> Float[Array, "*batch d"]:
    r"""Divide each token by its root mean square, then scale it.

    $$
    y = \frac{x}{\sqrt{\operatorname{mean}(x^2) + \epsilon}} \odot \gamma + \beta
    $$

    This is RMSNorm (Zhang and Sennrich, 2019). The mean is taken over the last axis, in at least float32. An RMSNorm
    usually has no bias, but β is added if `params` has one.

    Args:
        params: A `Norm` with the scale γ and the bias β, each `[width]` or None. `init_norm` makes it.
        x: The input, `[*batch, width]`.
        eps: The ε that is added to the mean square. It is a Python number, and may be 0.

    Returns:
        An array with the shape and dtype of `x`.

    Raises:
        ValueError: If the last axis of `x` is not the width of `params`, or `eps` is negative.
        TypeError: If `params` is not a `Norm`, or `x` is not a floating-point array.
    """
    x = checks.floats("x", x, "d")
    return _rescale(params, x.astype(at_least_float32(x.dtype)), eps).astype(x.dtype)


def _rescale(params: Norm, h: Array, eps: float) -> Array:
    checks.instance("params", params, Norm)
    square = (h * h).mean(axis=-1, keepdims=True)
    square = square + eps if checks.number("eps", eps) else jnp.where(square == 0, 1, square)  # Padded rows are zero.
    gain = lax.rsqrt(square)
    if params.scale is not None:
        gain = cpu_tuning.outer_product(gain, feature_vector("scale", params.scale, h).reshape(1, -1))
    h = h * gain
    return h if params.bias is None else h + feature_vector("bias", params.bias, h)
