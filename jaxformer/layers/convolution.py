"""The short causal convolution that the recurrent mixers share."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config
from jaxformer.layers.linear import feature_vector
from jaxformer.site.site import Site

MOST_TAPS = 64  # Each is a term of the program. Published models have 3 or 4.


class Convolution(Part):
    r"""A short causal convolution along the sequence, with a separate filter for each channel.

    $$
    y_t = b + \sum_{j=0}^{n-1} w_{n-1-j} \odot x_{t-j}
    $$

    Here w is `filters`, b is `bias`, and n is the number of taps, or kernel size. The convolution is depthwise: it does
    not mix channels. It sees zeros before each sequence starts, and it skips padding. While decoding, the cache keeps
    the last `taps - 1` inputs.

    `GatedDelta`, `Mamba2` and `ShortConv` hold convolutions. Their initialisers draw the filters uniformly within
    `±1 / sqrt(taps)`, and start any bias at zero. In a part of your own, apply a convolution to
    `[*batch, length, channels]` with `site.apply`.

    Attributes:
        filters: The weights, `[taps, channels]`. The first row is for the oldest token, and the last row is for the
            current token. There may be up to 64 taps.
        bias: The bias, `[channels]`, or None.
    """

    filters: Array = field("taps", "out")
    bias: Array | None = field("out", default=None)

    def __call__(self, x: Array, *, site: Site) -> Array:
        taps = checks.positive_int("the number of taps", len(self.filters), MOST_TAPS)
        y = widened(x)
        y = y * feature_vector("each row of filters", self.filters[-1], y)
        if taps > 1:
            earlier = widened(site.previous(x, taps - 1))
            for back in range(1, taps):
                y += earlier[..., back - 1, :] * feature_vector("each row of filters", self.filters[-1 - back], y)
        if self.bias is not None:
            y += feature_vector("bias", self.bias, y)
        return y.astype(x.dtype)


def init_convolution(key: Array, cfg: Config, taps: int, channels: int, *, use_bias: bool) -> Convolution:
    """Filters that are uniform within ±1 / √taps, as in the papers' code, and a zero bias."""
    bound = checks.positive_int("taps", taps, MOST_TAPS) ** -0.5
    filters = jax.random.uniform(key, (taps, channels), jnp.float32, -bound, bound).astype(cfg.param_dtype)
    return Convolution(filters, jnp.zeros(channels, cfg.param_dtype) if use_bias else None)
