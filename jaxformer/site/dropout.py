"""Dropout, which runs if and only if there is a key."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import layouts
from jaxformer.inputs.config import Config


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    if key is None or rate == 0:
        return x
    draws = jax.random.uniform(key, x.shape, jnp.float32, out_sharding=layouts.sharding(layouts.spec(x), x))
    return jnp.where(draws >= rate, x / (1 - rate), 0)


def embedding_dropout(x: Array, cfg: Config, key: Array | None) -> Array:
    return dropout(x, cfg.dropout if cfg.embedding_dropout is None else cfg.embedding_dropout, key)


def split_key(key: Array | None, count: int) -> list[Array | None]:
    """One independent key for each site, or None for each."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def later_keys(key: Array | None, *numbers: int) -> list[Array | None]:
    """Keys for further sites, numbered past those of `split_key`, whose own keys stay as they are."""
    return [None if key is None else jax.random.fold_in(key, number) for number in numbers]
