"""The position-wise feed-forward network."""

from typing import Any

import jax
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import callables, parts
from jaxformer._core.activations import ACTIVATIONS
from jaxformer.config import Config, of_one_layer, read_input
from jaxformer.layers.experts import Experts, init_experts
from jaxformer.layers.linear import Linear, init_projection
from jaxformer.nesting import warn_if_lost
from jaxformer.site.dropout import dropout
from jaxformer.site.record import Record
from jaxformer.site.site import Site, run_alone
from jaxformer.site.slots import Slot, check_fits


@parts.part
class FeedForwardParams(struct.PyTreeNode):
    """`up` and `gate` map d_model to d_ff, and `down` maps back. `gate` is None in a plain FFN."""

    up: Linear = parts.slot(Linear, "embed", "ffn")
    down: Linear = parts.slot(Linear, "ffn", "embed")
    gate: Linear | None = parts.slot(Linear, "embed", "ffn", default=None)

    def _run(self, h: Array, *, site: Site) -> Array:
        activation, up = ACTIVATIONS[site.cfg.activation], site.apply(self.up, h)
        if self.gate is None:
            hidden = activation(site.tap("mlp_pre", up))
        else:
            hidden = activation(site.tap("mlp_pre", site.apply(self.gate, h))) * up
        hidden = dropout(site.tap("mlp_post", hidden), site.cfg.ffn_dropout, site._record.dropout_key)
        return site.apply(self.down, hidden)


@jax.jit
def init_feed_forward(key: Array, cfg: Config) -> FeedForwardParams | Any:
    """Each map as in `init_linear`. With `cfg.num_experts` it gives `Experts`."""
    cfg = of_one_layer(cfg)
    if cfg.num_experts is not None:
        return init_experts(key, cfg, cfg.num_experts)
    up, down, gate = jax.random.split(key, 3)
    return FeedForwardParams(
        up=init_projection(up, cfg, cfg.d_model, cfg.ffn_size),
        down=init_projection(down, cfg, cfg.ffn_size, cfg.d_model),
        gate=init_projection(gate, cfg, cfg.d_model, cfg.ffn_size) if cfg.gated else None,
    )


def feed_forward(
    params: FeedForwardParams | Any, x: Float[ArrayLike, "*batch d_model"], cfg: Config, *, key: Array | None = None
) -> Float[Array, "*batch d_model"]:
    """down(act(up(x))), or with a gate down(act(gate(x)) · up(x)) (Shazeer, 2020).

    `key` switches on `cfg.ffn_dropout`. A callable pytree in place of `params` is called on x instead.
    """
    taps = ("router_logits",) if isinstance(params, Experts) else ("mlp_pre", "mlp_post")
    warn_if_lost("feed_forward", x, {}, reads="nothing", taps=taps)
    return callables.jit_for(_feed_forward, params)(params, x, cfg, key)


def _feed_forward(params: Any, x: Any, cfg: Config, key: Array | None) -> Array:
    x = read_input(x, cfg)
    slot = Slot("ffn", params, FeedForwardParams)
    if params is None:
        check_fits(slot, slot.name)
    record = Record.open(of_one_layer(cfg), x.shape[:-1], {"key": key})
    return run_alone(slot, x, record)
