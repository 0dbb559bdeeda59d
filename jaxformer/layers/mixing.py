"""Small helpers that the mixers share."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks
from jaxformer.inputs.config import Config


def in_heads(x: Array, heads: int) -> Array:
    """[..., heads · width] as [..., heads, width]."""
    if x.shape[-1] % checks.positive_int("the number of heads", heads):
        raise ValueError(f"a projection gives {x.shape[-1]} features, which do not divide into {heads} heads")
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def joined_heads(x: Array) -> Array:
    """[..., heads, width] as [..., heads · width]."""
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def size_or(name: str, size: int | None, default: int) -> int:
    """A size that an `init_…` function was given, checked, or else its default."""
    return checks.positive_int(name, default if size is None else size, checks.MOST_WIDTH)


def init_decay(key: Array, cfg: Config, heads: int, steps: int) -> tuple[Array, Array]:
    """`log_rate` [heads] and `step_bias` [steps], as in Mamba-2, so that heads start with short and long memories.

    The rate is uniform in [1, 16]. The step, softplus(step_bias), is log-uniform in [0.001, 0.1].
    """
    rate_key, step_key = jax.random.split(key)
    rate = jax.random.uniform(rate_key, (heads,), jnp.float32, 1, 16)
    step = jnp.exp(jax.random.uniform(step_key, (steps,), jnp.float32, math.log(0.001), math.log(0.1)))
    return jnp.log(rate).astype(cfg.param_dtype), jnp.log(jnp.expm1(step)).astype(cfg.param_dtype)
