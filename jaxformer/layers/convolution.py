"""The short causal convolution that the recurrent mixers share."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer._core import checks, parts
from jaxformer._core.dtypes import widened
from jaxformer.config import Config
from jaxformer.layers.linear import feature_vector
from jaxformer.site.site import Site

MOST_TAPS = 64  # Each is a term of the program. Published models have 3 or 4.


@parts.plain_part
class Convolution(struct.PyTreeNode):
    """A causal convolution along the tokens, with a filter for each channel.

        y[t] = filters[-1] · x[t] + filters[-2] · x[t − 1] + … + bias

    It sees zeros before a sequence starts, and skips padding. A cache keeps the last `taps − 1` inputs.

    Attributes:
        filters: [taps, channels], with the oldest token's weights first. There may be up to 64 taps.
        bias: [channels], or None.
    """

    filters: Array = parts.array("taps", "out")
    bias: Array | None = parts.array("out", default=None)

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
