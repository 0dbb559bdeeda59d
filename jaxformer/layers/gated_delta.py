"""Gated DeltaNet's mixer."""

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
from jaxformer.layers.norms import Norm, init_norm
from jaxformer.site.site import Site


@parts.plain_part
class GatedDelta(struct.PyTreeNode):
    """A part for the `attention` slot: the gated delta rule (Yang et al., 2024, "Gated Delta Networks").

        q = silu(query_conv(query(h))), and likewise k and v
        log_decay = −exp(log_rate) · softplus(step(h) + step_bias)
        z = linear_attention(q / (|q| √key_dim), k / |k|, v, log_decay=log_decay, beta=sigmoid(beta(h)))
        y = out(norm(z) · silu(gate(h)))

    It is causal, whatever `cfg.causal` says. A cache keeps a matrix [key_dim, value_dim] for each head, and the last
    few inputs of the convolutions.

    Attributes:
        query, key: maps from d_model to key_heads · key_dim.
        value, gate: maps from d_model to heads · value_dim.
        query_conv, key_conv, value_conv: a `Convolution` each, or None.
        beta, step: maps from d_model to the heads.
        log_rate, step_bias: [heads].
        norm: of [value_dim], for each head. Like every `Norm`, it follows `cfg.norm`. The paper's is RMSNorm.
        out: the map back to d_model.
        key_heads: the heads of q and k, which divide those of v. By default there are as many.
        activation: the one after the convolutions.
    """

    query: Linear = parts.slot(Linear, "embed", "inner")
    key: Linear = parts.slot(Linear, "embed", "inner")
    value: Linear = parts.slot(Linear, "embed", "inner")
    query_conv: Convolution | None = parts.slot(Convolution, "inner")
    key_conv: Convolution | None = parts.slot(Convolution, "inner")
    value_conv: Convolution | None = parts.slot(Convolution, "inner")
    beta: Linear = parts.slot(Linear, "embed", "unsplit")
    step: Linear = parts.slot(Linear, "embed", "unsplit")
    log_rate: Array = parts.array("unsplit")
    step_bias: Array = parts.array("unsplit")
    norm: Norm | None = parts.slot(Norm, "unsplit")
    gate: Linear = parts.slot(Linear, "embed", "inner")
    out: Linear = parts.slot(Linear, "inner", "embed")
    key_heads: int | None = parts.setting(None)
    activation: str = parts.setting("silu")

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
        log_decay = -jnp.exp(feature_vector("log_rate", self.log_rate, step)) * step
        beta = jax.nn.sigmoid(widened(site.apply(self.beta, h)))
        z = site.linear_attention(q * q.shape[-1] ** -0.5, k, v, log_decay=log_decay, beta=beta)
        return site.apply(self.out, joined_heads(site.apply(self.norm, z)) * jax.nn.silu(site.apply(self.gate, h)))


def _unit_length(x: Array) -> Array:
    x = widened(x)
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


@functools.partial(jax.jit, static_argnames=("heads", "key_heads", "key_dim", "value_dim", "taps"))
def init_gated_delta(
    key: Array,
    cfg: Config,
    *,
    heads: int | None = None,
    key_heads: int | None = None,
    key_dim: int | None = None,
    value_dim: int | None = None,
    taps: int = 4,
) -> GatedDelta:
    """A `GatedDelta`, with decays that start as in Mamba-2. This is what `Config(mixer="gated_delta")` makes.

    Args:
        heads: of the values, by default `cfg.num_heads`.
        key_heads: of the queries and keys, by default `heads`, which they must divide.
        key_dim, value_dim: the width of a head, by default that of attention's.
        taps: how many tokens each convolution sees, the current one included.
    """
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 11)
    heads, value_dim = size_or("heads", heads, cfg.num_heads), size_or("value_dim", value_dim, cfg.head_size)
    key_heads, key_dim = size_or("key_heads", key_heads, heads), size_or("key_dim", key_dim, cfg.head_size)
    if heads % key_heads:
        raise ValueError(f"heads={heads} must be a multiple of key_heads={key_heads}")
    key_width, value_width = key_heads * key_dim, heads * value_dim
    log_rate, step_bias = init_decay(keys[0], cfg, heads)
    return GatedDelta(
        query=init_projection(keys[1], cfg, cfg.d_model, key_width),
        key=init_projection(keys[2], cfg, cfg.d_model, key_width),
        value=init_projection(keys[3], cfg, cfg.d_model, value_width),
        query_conv=init_convolution(keys[4], cfg, taps, key_width, use_bias=False),
        key_conv=init_convolution(keys[5], cfg, taps, key_width, use_bias=False),
        value_conv=init_convolution(keys[6], cfg, taps, value_width, use_bias=False),
        beta=init_projection(keys[7], cfg, cfg.d_model, heads),
        step=init_linear(keys[8], cfg.d_model, heads, use_bias=False, dtype=cfg.param_dtype),
        log_rate=log_rate,
        step_bias=step_bias,
        norm=init_norm(cfg, size=value_dim),
        gate=init_projection(keys[9], cfg, cfg.d_model, value_width),
        out=init_projection(keys[10], cfg, value_width, cfg.d_model),
        key_heads=None if key_heads == heads else key_heads,
    )
