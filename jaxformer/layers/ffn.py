"""The position-wise feed-forward network."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, parts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.config import Config, read_input
from jaxformer.layers.dropout import dropout
from jaxformer.layers.linear import Linear, init_linear, linear


def _gelu(x: Array) -> Array:
    """x Φ(x). `jax.nn.gelu` goes through erfc, which XLA expands into several times the work of erf."""
    h = x.astype(at_least_float32(x.dtype))
    return (0.5 * h * (1 + jax.lax.erf(h * 0.5**0.5))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": _gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


@parts.part
class FeedForwardParams(struct.PyTreeNode):
    """`up` and `gate` map d_model to d_ff, and `down` maps back. `gate` is None in a plain FFN."""

    up: Linear = parts.slot(Linear, "embed", "ffn")
    down: Linear = parts.slot(Linear, "ffn", "embed")
    gate: Linear | None = parts.slot(Linear, "embed", "ffn", default=None)


@jax.jit
def init_feed_forward(key: Array, cfg: Config) -> FeedForwardParams:
    """Each map as in `init_linear`."""
    up, down, gate = jax.random.split(key, 3)
    init = functools.partial(init_linear, use_bias=cfg.use_bias, dtype=cfg.param_dtype)
    return FeedForwardParams(
        up=init(up, cfg.d_model, cfg.ffn_size),
        down=init(down, cfg.ffn_size, cfg.d_model),
        gate=init(gate, cfg.d_model, cfg.ffn_size) if cfg.gated else None,
    )


@jax.jit
def feed_forward(
    params: FeedForwardParams | Any, x: Float[ArrayLike, "*batch d_model"], cfg: Config, *, key: Array | None = None
) -> Float[Array, "*batch d_model"]:
    """down(act(up(x))), or with a gate down(act(gate(x)) · up(x)) (Shazeer, 2020).

    `key` switches on `cfg.ffn_dropout`. A callable pytree in place of `params` is called on x instead.
    """
    x = read_input(x, cfg)
    if callable(params):
        return params(x).astype(x.dtype)
    checks.instance("params", params, FeedForwardParams)
    activation, up = ACTIVATIONS[cfg.activation], linear(params.up, x)
    hidden = activation(up) if params.gate is None else activation(linear(params.gate, x)) * up
    return linear(params.down, dropout(hidden, cfg.ffn_dropout, key))
