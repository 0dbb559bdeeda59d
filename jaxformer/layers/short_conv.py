"""A gated short convolution, as a mixer."""

import functools

import jax
from flax import struct
from jax import Array

from jaxformer._core import parts
from jaxformer.config import Config, of_one_layer
from jaxformer.layers.convolution import Convolution, init_convolution
from jaxformer.layers.linear import Linear, init_projection
from jaxformer.site.site import Site


@parts.plain_part
class ShortConv(struct.PyTreeNode):
    """A part for the `attention` slot: a convolution between two gates (Liquid AI, 2025, "LFM2 Technical Report").

        y = out(gate(h) · conv(input_gate(h) · value(h)))

    Each token sees only itself and the few before it. `trace` sees the convolution's input as "conv_in", and its
    output as "conv_out".

    Attributes:
        input_gate, gate, value: maps from d_model to the channels.
        conv: a `Convolution` over the channels.
        out: the map back to d_model.
    """

    input_gate: Linear = parts.slot(Linear, "embed", "inner")
    gate: Linear = parts.slot(Linear, "embed", "inner")
    value: Linear = parts.slot(Linear, "embed", "inner")
    conv: Convolution = parts.slot(Convolution, "inner")
    out: Linear = parts.slot(Linear, "inner", "embed")

    def __call__(self, h: Array, *, site: Site) -> Array:
        x = site.tap("conv_in", site.apply(self.input_gate, h) * site.apply(self.value, h))
        x = site.tap("conv_out", site.apply(self.conv, x))
        return site.apply(self.out, site.apply(self.gate, h) * x)


@functools.partial(jax.jit, static_argnames="taps")
def init_short_conv(key: Array, cfg: Config, *, taps: int = 3) -> ShortConv:
    """A `ShortConv` with d_model channels. This is what `Config(mixer="conv")` makes.

    Args:
        taps: how many tokens the convolution sees, the current one included.
    """
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 5)
    return ShortConv(
        input_gate=init_projection(keys[0], cfg, cfg.d_model, cfg.d_model),
        gate=init_projection(keys[1], cfg, cfg.d_model, cfg.d_model),
        value=init_projection(keys[2], cfg, cfg.d_model, cfg.d_model),
        conv=init_convolution(keys[3], cfg, taps, cfg.d_model, use_bias=cfg.use_bias),
        out=init_projection(keys[4], cfg, cfg.d_model, cfg.d_model),
    )
