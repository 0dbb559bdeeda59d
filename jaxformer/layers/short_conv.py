"""A gated short convolution, as a mixer."""

import functools

import jax
from jax import Array

from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config, of_one_layer
from jaxformer.layers.convolution import Convolution, init_convolution
from jaxformer.layers.linear import Linear, init_projection
from jaxformer.site.site import Site


class ShortConv(Part):
    r"""The gated convolution mixer of LFM2: a short causal convolution between two gates.

    $$
    u = \operatorname{gate}_\text{in}(x) \odot \operatorname{value}(x)
    $$

    $$
    y = \operatorname{out}(\operatorname{gate}(x) \odot \operatorname{conv}(u))
    $$

    It goes in a block's `attention` slot, and `init_short_conv` makes it. It follows Liquid AI (2025), "LFM2 Technical
    Report". Each token sees only itself and the `taps - 1` tokens before it, whatever `cfg.causal` says. `trace`
    captures the convolution's input as `"conv_in"`, and its output as `"conv_out"`.

    Attributes:
        input_gate: A `Linear` from `d_model` to the channels, for the gate before the convolution.
        gate: A `Linear` from `d_model` to the channels, for the gate after the convolution.
        value: A `Linear` from `d_model` to the channels.
        conv: A `Convolution` over the channels.
        out: A `Linear` from the channels back to `d_model`.
    """

    input_gate: Linear = field("embed", "inner")
    gate: Linear = field("embed", "inner")
    value: Linear = field("embed", "inner")
    conv: Convolution = field("inner")
    out: Linear = field("inner", "embed")

    def __call__(self, h: Array, *, site: Site) -> Array:
        x = site.tap("conv_in", site.apply(self.input_gate, h) * site.apply(self.value, h))
        x = site.tap("conv_out", site.apply(self.conv, x))
        return site.apply(self.out, site.apply(self.gate, h) * x)


@functools.partial(jax.jit, static_argnames="taps")
def init_short_conv(key: Array, cfg: Config, *, taps: int = 3) -> ShortConv:
    """Create the parameters of a gated convolution mixer with `d_model` channels.

    `Config(mixer="conv")` calls this with the default size. The projections start as in `init_linear`. The
    convolution's filters are uniform within `±1 / sqrt(taps)`. If `cfg.use_bias` is True, the projections and the
    convolution have biases, which start at zero.

    Args:
        key: A random key.
        cfg: The config.
        taps: How many tokens the convolution sees, including the current token. It may be at most 64.

    Returns:
        A `ShortConv`, for a block's `attention` slot.

    Raises:
        ValueError: If `taps` is out of range, or the layers of `cfg.layer_pattern` differ.
    """
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 5)
    return ShortConv(
        input_gate=init_projection(keys[0], cfg, cfg.d_model, cfg.d_model),
        gate=init_projection(keys[1], cfg, cfg.d_model, cfg.d_model),
        value=init_projection(keys[2], cfg, cfg.d_model, cfg.d_model),
        conv=init_convolution(keys[3], cfg, taps, cfg.d_model, use_bias=cfg.use_bias),
        out=init_projection(keys[4], cfg, cfg.d_model, cfg.d_model),
    )
