"""Mamba-2's mixer, written as the linear attention that it is."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer._core import checks, parts
from jaxformer._core.activations import ACTIVATIONS
from jaxformer._core.dtypes import widened
from jaxformer.config import Config, of_one_layer
from jaxformer.layers.convolution import Convolution, init_convolution
from jaxformer.layers.linear import Linear, feature_vector, init_linear, init_projection
from jaxformer.layers.mixing import in_heads, init_decay, joined_heads, size_or
from jaxformer.layers.norms import Norm, rms_norm
from jaxformer.site.site import Site


@parts.plain_part
class Mamba2(struct.PyTreeNode):
    """A part for the `attention` slot: a selective state space (Dao and Gu, 2024, "Transformers are SSMs").

        q = silu(query_conv(query(h))), and likewise k and v      the paper's C, B and x
        Δ = softplus(step(h) + step_bias)
        z = linear_attention(q, k, Δ v, log_decay=−exp(log_rate) · Δ) + skip · v
        y = out(norm_scale · RMSNorm(z · silu(gate(h))))          the norm is over each group's channels

    It is causal, whatever `cfg.causal` says. A cache keeps a matrix [state_dim, value_dim] for each head, and the last
    few inputs of the convolutions.

    Attributes:
        query, key: maps from d_model to groups · state_dim.
        value, gate: maps from d_model to heads · value_dim.
        query_conv, key_conv, value_conv: a `Convolution` each, or None.
        step: a map from d_model to the heads.
        log_rate, step_bias, skip: [heads]. The paper has A = −exp(log_rate) and D = skip.
        norm_scale: [heads · value_dim].
        out: the map back to d_model.
        groups: the heads of q and k, which divide those of v.
        step_limits: the least and the most that Δ may be, or None.
        activation: the one after the convolutions.
    """

    query: Linear = parts.slot(Linear, "embed", "unsplit")
    key: Linear = parts.slot(Linear, "embed", "unsplit")
    value: Linear = parts.slot(Linear, "embed", "inner")
    query_conv: Convolution | None = parts.slot(Convolution, "unsplit")
    key_conv: Convolution | None = parts.slot(Convolution, "unsplit")
    value_conv: Convolution | None = parts.slot(Convolution, "inner")
    step: Linear = parts.slot(Linear, "embed", "unsplit")
    log_rate: Array = parts.array("unsplit")
    step_bias: Array = parts.array("unsplit")
    skip: Array = parts.array("unsplit")
    gate: Linear = parts.slot(Linear, "embed", "inner")
    norm_scale: Array = parts.array("inner")
    out: Linear = parts.slot(Linear, "inner", "embed")
    groups: int = parts.setting(1)
    step_limits: tuple[float, float] | None = parts.setting(None)
    activation: str = parts.setting("silu")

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
    """A `Mamba2`, with the paper's first decays and a `skip` of 1. This is what `Config(mixer="mamba2")` makes.

    Args:
        heads: by default 2 · `cfg.num_heads`, which gives the paper's 2 · d_model channels.
        groups: the heads of q and k. They must divide `heads`.
        state_dim: the width of q and k, by default twice that of attention's heads. The paper has 128 and 64.
        value_dim: the width of a head, by default that of attention's.
        taps: how many tokens each convolution sees, the current one included.
    """
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 10)
    heads, value_dim = size_or("heads", heads, 2 * cfg.num_heads), size_or("value_dim", value_dim, cfg.head_size)
    groups, state_dim = size_or("groups", groups, 1), size_or("state_dim", state_dim, 2 * cfg.head_size)
    if heads % groups:
        raise ValueError(f"heads={heads} must be a multiple of groups={groups}")
    key_width, value_width = groups * state_dim, heads * value_dim
    log_rate, step_bias = init_decay(keys[0], cfg, heads)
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
