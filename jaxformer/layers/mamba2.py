"""Mamba-2's mixer, written as linear attention."""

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
from jaxformer.layers.norms import Norm, rms_norm
from jaxformer.site.site import Site


class Mamba2(Part):
    r"""The Mamba-2 mixer: a selective state space model (SSM), computed as linear attention.

    It goes in a block's `attention` slot, and `init_mamba2` makes it. It follows Dao and Gu (2024), "Transformers are
    SSMs". The queries, keys and values here are the paper's C, B and x.

    Each of the three comes from a projection of the input h, a short convolution and an activation:

    $$
    q = \operatorname{silu}(\operatorname{conv}(\operatorname{query}(h)))
    $$

    Each head computes a step size Δ for each token, where b is `step_bias`:

    $$
    \Delta = \operatorname{softplus}(\operatorname{step}(h) + b)
    $$

    `linear_attention` then updates the head's state S and reads from it. As in the paper, A is `-exp(log_rate)` and D
    is `skip`:

    $$
    S_t = e^{A \Delta_t} S_{t-1} + \Delta_t k_t v_t^\top
    $$

    $$
    z_t = S_t^\top q_t + D v_t
    $$

    The result is gated, and then normalised over each group's channels. Here γ is `norm_scale`:

    $$
    u = z \odot \operatorname{silu}(\operatorname{gate}(h))
    $$

    $$
    y = \operatorname{out}(\gamma \odot \operatorname{RMSNorm}(u))
    $$

    The mixer is always causal, whatever `cfg.causal` says. While decoding, the cache keeps a matrix
    `[state_dim, value_dim]` for each head, and the last `taps - 1` inputs of each convolution. See "Changing the block"
    in the manual for its limits.

    Attributes:
        query: A `Linear` from `d_model` to `groups * state_dim`.
        key: A `Linear` from `d_model` to `groups * state_dim`.
        value: A `Linear` from `d_model` to `heads * value_dim`.
        query_conv: A `Convolution` over the output of `query`, or None.
        key_conv: A `Convolution` over the output of `key`, or None.
        value_conv: A `Convolution` over the output of `value`, or None.
        step: A `Linear` from `d_model` to `heads`, which makes the step size depend on the token.
        log_rate: The log of each head's decay rate, `[heads]`. Its length sets the number of heads.
        step_bias: The bias that is added to the output of `step`, `[heads]`.
        skip: The weight of each head's skip connection from its values to its output, `[heads]`.
        gate: A `Linear` from `d_model` to `heads * value_dim`, for the output gate.
        norm_scale: The scale of the norm, `[heads * value_dim]`. This norm is always an RMSNorm, with `cfg.norm_eps`.
        out: A `Linear` from `heads * value_dim` back to `d_model`.
        groups: The number of query and key heads, which must divide `heads`.
        step_limits: A pair `(least, most)` to which Δ is clipped, or None.
        activation: The name of the activation after the convolutions. It takes the same values as `cfg.activation`.
    """

    query: Linear = field("embed", "unsplit")
    key: Linear = field("embed", "unsplit")
    value: Linear = field("embed", "inner")
    query_conv: Convolution | None = field("unsplit")
    key_conv: Convolution | None = field("unsplit")
    value_conv: Convolution | None = field("inner")
    step: Linear = field("embed", "unsplit")
    log_rate: Array = field("unsplit")
    step_bias: Array = field("unsplit")
    skip: Array = field("unsplit")
    gate: Linear = field("embed", "inner")
    norm_scale: Array = field("inner")
    out: Linear = field("inner", "embed")
    groups: int = field(static=True, default=1)
    step_limits: tuple[float, float] | None = field(static=True, default=None)
    activation: str = field(static=True, default="silu")

    def __call__(self, h: Array, *, site: Site) -> Array:
        checks.one_of("Mamba2.activation", self.activation, ACTIVATIONS)

        def features(projection: Linear, conv: Convolution | None, heads: int) -> Array:
            return in_heads(ACTIVATIONS[self.activation](site.apply(conv, site.apply(projection, h))), heads)

        q = features(self.query, self.query_conv, self.groups)
        k = features(self.key, self.key_conv, self.groups)
        v = widened(features(self.value, self.value_conv, len(self.log_rate)))

        step = widened(site.apply(self.step, h))
        step = jax.nn.softplus(step + feature_vector("step_bias", self.step_bias, step))
        if self.step_limits is not None:
            step = jnp.clip(step, *self.step_limits)
        log_decay = -jnp.exp(feature_vector("log_rate", self.log_rate, step)) * step
        z = site.linear_attention(q, k, step[..., None] * v, log_decay=log_decay)
        z += feature_vector("skip", self.skip, step)[..., None] * v

        y = joined_heads(z) * jax.nn.silu(widened(site.apply(self.gate, h)))
        y = joined_heads(rms_norm(Norm(None), in_heads(y, self.groups), eps=site.cfg.norm_eps))
        return site.apply(self.out, (y * feature_vector("norm_scale", self.norm_scale, y)).astype(h.dtype))


@functools.partial(jax.jit, static_argnames=("heads", "groups", "state_dim", "value_dim", "taps"))
def init_mamba2(
    key: Array,
    cfg: Config,
    *,
    heads: int | None = None,
    groups: int = 1,
    state_dim: int | None = None,
    value_dim: int | None = None,
    taps: int = 4,
) -> Mamba2:
    """Create the parameters of a Mamba-2 mixer.

    `Config(mixer="mamba2")` calls this with the default sizes. Call it yourself for other sizes. A number of heads or
    a width may be at most 2²⁰.

    The projections start as in `init_linear`. The convolutions' filters are uniform within `±1 / sqrt(taps)`, and their
    biases start at zero. `skip` and `norm_scale` start at one. The decays start as in the paper, so that some heads
    have short memories and others long ones. The rate `exp(log_rate)` is uniform in `[1, 16]`, and the step
    `softplus(step_bias)` is log-uniform in `[0.001, 0.1]`.

    Args:
        key: A random key.
        cfg: The config.
        heads: The number of value heads. The default is `2 * cfg.num_heads`. With the default head width, that gives
            the paper's `2 * d_model` channels.
        groups: The number of query and key heads, which must divide `heads`.
        state_dim: The width of each query and key head, which is the SSM's state size. The default is
            `2 * cfg.head_size`. The paper has a state size of 128 with heads of width 64.
        value_dim: The width of each value head. The default is `cfg.head_size`.
        taps: How many tokens each convolution sees, including the current token. It may be at most 64.

    Returns:
        A `Mamba2`, for a block's `attention` slot.

    Raises:
        ValueError: If `groups` does not divide `heads`, a size is out of range, or the layers of `cfg.layer_pattern`
            differ.
    """
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 10)
    heads, value_dim = size_or("heads", heads, 2 * cfg.num_heads), size_or("value_dim", value_dim, cfg.head_size)
    groups, state_dim = size_or("groups", groups, 1), size_or("state_dim", state_dim, 2 * cfg.head_size)
    if heads % groups:
        raise ValueError(f"heads={heads} must be a multiple of groups={groups}")
    key_width, value_width = groups * state_dim, heads * value_dim
    log_rate, step_bias = init_decay(keys[0], cfg, heads, heads)
    return Mamba2(
        query=init_projection(keys[1], cfg, cfg.d_model, key_width),
        key=init_projection(keys[2], cfg, cfg.d_model, key_width),
        value=init_projection(keys[3], cfg, cfg.d_model, value_width),
        query_conv=init_convolution(keys[4], cfg, taps, key_width, use_bias=True),
        key_conv=init_convolution(keys[5], cfg, taps, key_width, use_bias=True),
        value_conv=init_convolution(keys[6], cfg, taps, value_width, use_bias=True),
        step=init_linear(keys[7], cfg.d_model, heads, use_bias=False, dtype=cfg.param_dtype),
        log_rate=log_rate,
        step_bias=step_bias,
        skip=jnp.ones(heads, cfg.param_dtype),
        gate=init_projection(keys[8], cfg, cfg.d_model, value_width),
        norm_scale=jnp.ones(value_width, cfg.param_dtype),
        out=init_projection(keys[9], cfg, value_width, cfg.d_model),
        groups=groups,
    )
