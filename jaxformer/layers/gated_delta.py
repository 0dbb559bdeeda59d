"""Gated DeltaNet's mixer."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config, of_one_layer
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.convolution import Convolution, init_convolution
from jaxformer.layers.linear import Linear, feature_vector, init_linear, init_projection
from jaxformer.layers.mixing import in_heads, init_decay, joined_heads, size_or
from jaxformer.layers.norms import Norm, init_norm
from jaxformer.site.site import Site


class GatedDelta(Part):
    r"""The Gated DeltaNet mixer: linear attention with a learned decay and the delta rule.

    It goes in a block's `attention` slot, and `init_gated_delta` makes it. It follows Yang et al. (2024), "Gated Delta
    Networks".

    The queries, keys and values each come from a projection of the input x, a short convolution and an activation:

    $$
    q = \operatorname{silu}(\operatorname{conv}(\operatorname{query}(x)))
    $$

    Each head's queries and keys are normalised to unit length, and the queries are then divided by `sqrt(key_dim)`.
    Each head also computes a decay α and a writing strength β for each token. Here a is `log_rate` and b is
    `step_bias`:

    $$
    \log \alpha = -e^a \operatorname{softplus}(\operatorname{step}(x) + b)
    $$

    $$
    \beta = \text{max\_beta} \cdot \operatorname{sigmoid}(\operatorname{beta}(x))
    $$

    `linear_attention` turns q, k, v, log α and β into each head's output z, which is then normalised and gated:

    $$
    y = \operatorname{out}(\operatorname{norm}(z) \odot \operatorname{silu}(\operatorname{gate}(x)))
    $$

    The mixer is always causal, whatever `cfg.causal` says. While decoding, the cache keeps a matrix
    `[key_dim, value_dim]` for each head, and the last `taps - 1` inputs of each convolution. See "Changing the block"
    in the manual for its limits.

    Attributes:
        query: A `Linear` from `d_model` to `key_heads * key_dim`.
        key: A `Linear` from `d_model` to `key_heads * key_dim`.
        value: A `Linear` from `d_model` to `heads * value_dim`.
        query_conv: A `Convolution` over the output of `query`, or None.
        key_conv: A `Convolution` over the output of `key`, or None.
        value_conv: A `Convolution` over the output of `value`, or None.
        beta: A `Linear` from `d_model` to `heads`, which gives the writing strength.
        step: A `Linear` from `d_model` to `heads`, which makes the decay depend on the token. With `channel_decay`, it
            is to `heads * key_dim`.
        log_rate: The log of each head's decay rate, `[heads]`. Its length sets the number of heads.
        step_bias: The bias that is added to the output of `step`, `[heads]` or `[heads * key_dim]`.
        norm: A `Norm` of shape `[value_dim]`, applied to each head's output, or None. Like every `Norm`, it follows
            `cfg.norm`. The paper uses RMSNorm.
        gate: A `Linear` from `d_model` to `heads * value_dim`, for the output gate.
        out: A `Linear` from `heads * value_dim` back to `d_model`.
        key_heads: The number of query and key heads, which must divide `heads`. None means the same as `heads`.
        activation: The name of the activation after the convolutions. It takes the same values as `cfg.activation`.
        max_beta: The greatest writing strength, up to 2. Above 1, the state's transitions can have negative
            eigenvalues, which lets it track parity (Grazzi et al., 2025).
        channel_decay: Whether each of a head's `key_dim` channels has its own decay, as in KDA (Kimi Team, 2025).
    """

    query: Linear = field("embed", "inner")
    key: Linear = field("embed", "inner")
    value: Linear = field("embed", "inner")
    query_conv: Convolution | None = field("inner")
    key_conv: Convolution | None = field("inner")
    value_conv: Convolution | None = field("inner")
    beta: Linear = field("embed", "unsplit")
    step: Linear = field("embed", "unsplit")
    log_rate: Array = field("unsplit")
    step_bias: Array = field("unsplit")
    norm: Norm | None = field("unsplit")
    gate: Linear = field("embed", "inner")
    out: Linear = field("inner", "embed")
    key_heads: int | None = field(static=True, default=None)
    activation: str = field(static=True, default="silu")
    max_beta: float = field(static=True, default=1.0)
    channel_decay: bool = field(static=True, default=False)

    def __call__(self, h: Array, *, site: Site) -> Array:
        checks.one_of("GatedDelta.activation", self.activation, ACTIVATIONS)
        heads = len(self.log_rate)

        def features(projection: Linear, conv: Convolution | None, heads: int) -> Array:
            return in_heads(ACTIVATIONS[self.activation](site.apply(conv, site.apply(projection, h))), heads)

        q = _unit_length(features(self.query, self.query_conv, self.key_heads or heads))
        k = _unit_length(features(self.key, self.key_conv, self.key_heads or heads))
        v = features(self.value, self.value_conv, heads)

        step = widened(site.apply(self.step, h))
        step = jax.nn.softplus(step + feature_vector("step_bias", self.step_bias, step))
        if self.channel_decay:
            step = in_heads(step, heads)
            log_decay = -jnp.exp(feature_vector("log_rate", self.log_rate, step[..., 0]))[..., None] * step
        else:
            log_decay = -jnp.exp(feature_vector("log_rate", self.log_rate, step)) * step
        beta = _checked_max_beta(self.max_beta) * jax.nn.sigmoid(widened(site.apply(self.beta, h)))
        z = site.linear_attention(q * q.shape[-1] ** -0.5, k, v, log_decay=log_decay, beta=beta)
        return site.apply(self.out, joined_heads(site.apply(self.norm, z)) * jax.nn.silu(site.apply(self.gate, h)))


def _checked_max_beta(max_beta: float) -> float:
    if not 0 < checks.number("max_beta", max_beta) <= 2:
        raise ValueError(f"max_beta must be above 0 and at most 2, past which the state blows up; got {max_beta}")
    return float(max_beta)


def _unit_length(x: Array) -> Array:
    x = widened(x)
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


@functools.partial(
    jax.jit, static_argnames=("heads", "key_heads", "key_dim", "value_dim", "taps", "max_beta", "channel_decay")
)
def init_gated_delta(
    key: Array,
    cfg: Config,
    *,
    heads: int | None = None,
    key_heads: int | None = None,
    key_dim: int | None = None,
    value_dim: int | None = None,
    taps: int = 4,
    max_beta: float = 1.0,
    channel_decay: bool = False,
) -> GatedDelta:
    """Create the parameters of a Gated DeltaNet mixer.

    `Config(mixer="gated_delta")` calls this with the default sizes. Call it yourself for other sizes. A number of
    heads or a width may be at most 2²⁰.

    The projections start as in `init_linear`, and the norm as in `init_norm`. The convolutions have no bias, and their
    filters are uniform within `±1 / sqrt(taps)`. The decays start as in Mamba-2, so that some heads have short memories
    and others long ones. The rate `exp(log_rate)` is uniform in `[1, 16]`, and the step `softplus(step_bias)` is
    log-uniform in `[0.001, 0.1]`.

    Args:
        key: A random key.
        cfg: The config.
        heads: The number of value heads. The default is `cfg.num_heads`.
        key_heads: The number of query and key heads, which must divide `heads`. The default is `heads`.
        key_dim: The width of each query and key head. The default is `cfg.head_size`.
        value_dim: The width of each value head. The default is `cfg.head_size`.
        taps: How many tokens each convolution sees, including the current token. It may be at most 64.
        max_beta: The greatest writing strength, up to 2. Pass 2.0 to allow negative eigenvalues.
        channel_decay: Whether each channel has its own decay, as in KDA. `step` then has full rank, where KDA's is a
            product of two thin matrices.

    Returns:
        A `GatedDelta`, for a block's `attention` slot.

    Raises:
        ValueError: If `key_heads` does not divide `heads`, a size is out of range, or the layers of
            `cfg.layer_pattern` differ.
    """
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 11)
    heads, value_dim = size_or("heads", heads, cfg.num_heads), size_or("value_dim", value_dim, cfg.head_size)
    key_heads, key_dim = size_or("key_heads", key_heads, heads), size_or("key_dim", key_dim, cfg.head_size)
    if heads % key_heads:
        raise ValueError(f"heads={heads} must be a multiple of key_heads={key_heads}")
    key_width, value_width = key_heads * key_dim, heads * value_dim
    decays = heads * key_dim if checks.flag("channel_decay", channel_decay) else heads
    log_rate, step_bias = init_decay(keys[0], cfg, heads, decays)
    return GatedDelta(
        query=init_projection(keys[1], cfg, cfg.d_model, key_width),
        key=init_projection(keys[2], cfg, cfg.d_model, key_width),
        value=init_projection(keys[3], cfg, cfg.d_model, value_width),
        query_conv=init_convolution(keys[4], cfg, taps, key_width, use_bias=False),
        key_conv=init_convolution(keys[5], cfg, taps, key_width, use_bias=False),
        value_conv=init_convolution(keys[6], cfg, taps, value_width, use_bias=False),
        beta=init_projection(keys[7], cfg, cfg.d_model, heads),
        step=init_linear(keys[8], cfg.d_model, decays, use_bias=False, dtype=cfg.param_dtype),
        log_rate=log_rate,
        step_bias=step_bias,
        norm=init_norm(cfg, size=value_dim),
        gate=init_projection(keys[9], cfg, cfg.d_model, value_width),
        out=init_projection(keys[10], cfg, value_width, cfg.d_model),
        key_heads=None if key_heads == heads else key_heads,
        max_beta=_checked_max_beta(max_beta),
        channel_decay=channel_decay,
    )
