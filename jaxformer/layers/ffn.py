"""The position-wise feed-forward network."""

from typing import Any

import jax
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core.parts import Part, field
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config, of_one_layer, read_input
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.experts import init_experts
from jaxformer.layers.linear import Linear, init_projection
from jaxformer.site import slots
from jaxformer.site.scope import Scope
from jaxformer.site.site import Site, run_part
from jaxformer.site.slots import Slot


class FeedForwardParams(Part):
    """The parameters of a feed-forward network (FFN), with or without a gate.

    `init_feed_forward` makes them, and `feed_forward` applies them. They go in a block's `ffn` slot.

    Attributes:
        up: A `Linear` from `d_model` to the `d_ff` hidden units.
        down: A `Linear` from `d_ff` back to `d_model`.
        gate: A second `Linear` from `d_model` to `d_ff`, for a gated FFN such as SwiGLU. It is None in a plain FFN.
    """

    up: Linear = field("embed", "ffn")
    down: Linear = field("ffn", "embed")
    gate: Linear | None = field("embed", "ffn", default=None)

    def __call__(self, h: Array, *, site: Site) -> Array:
        activation, up = ACTIVATIONS[site.cfg.activation], site.apply(self.up, h)
        if self.gate is None:
            hidden = activation(site.tap("mlp_pre", up))
        else:
            hidden = activation(site.tap("mlp_pre", site.apply(self.gate, h))) * up
        hidden = site.dropout(site.tap("mlp_post", hidden), site.cfg.ffn_dropout)
        return site.apply(self.down, hidden)


@jax.jit
def init_feed_forward(key: Array, cfg: Config) -> FeedForwardParams | Any:
    """Create the parameters of a feed-forward network (FFN), or of a mixture of experts (MoE).

    Each kernel is normal with variance `1 / d_in`, as in `init_linear`, and each bias starts at zero. A mixture of
    experts starts with no biases, whatever `cfg.use_bias` says.

    Args:
        key: A random key.
        cfg: The config. `d_ff` gives the number of hidden units, and `gated` adds a gate. With `num_experts`, each
            expert is an FFN of that size.

    Returns:
        A `FeedForwardParams`, or an `Experts` if `cfg.num_experts` is set.

    Raises:
        ValueError: If the layers of `cfg.layer_pattern` differ. Pass `cfg.for_layer(index)` instead.
    """
    cfg = of_one_layer(cfg)
    if cfg.num_experts is not None:
        return init_experts(key, cfg, cfg.num_experts)
    up, down, gate = jax.random.split(key, 3)
    return FeedForwardParams(
        up=init_projection(up, cfg, cfg.d_model, cfg.ffn_size),
        down=init_projection(down, cfg, cfg.ffn_size, cfg.d_model),
        gate=init_projection(gate, cfg, cfg.d_model, cfg.ffn_size) if cfg.gated else None,
    )


@entry.compiled()
def feed_forward(
    params: FeedForwardParams | Any, x: Float[ArrayLike, "*batch d_model"], cfg: Config, *, key: Array | None = None
) -> Float[Array, "*batch d_model"]:
    r"""Apply a feed-forward network (FFN) to each token.

    $$
    y = f(x W_1 + b_1) W_2 + b_2
    $$

    Here f is `cfg.activation`, W₁ and b₁ are `params.up`, and W₂ and b₂ are `params.down`. If `params` has a gate,
    the FFN is a gated linear unit (Shazeer, 2020), which is SwiGLU when the activation is `"silu"`:

    $$
    y = \operatorname{down}(f(\operatorname{gate}(x)) \odot \operatorname{up}(x))
    $$

    Args:
        params: A `FeedForwardParams` or an `Experts`, as `init_feed_forward` makes them. It may also be a callable
            pytree, which is then called on `x`.
        x: The input, `[*batch, d_model]`.
        cfg: The config.
        key: A random key, which turns on `cfg.ffn_dropout` for the hidden units. Without a key there is no dropout.

    Returns:
        An array with the shape of `x`. Its dtype is `cfg.dtype` if that is set, and otherwise the dtype of `x`.

    Raises:
        ValueError: If the last axis of `x` is not `cfg.d_model`, or the layers of `cfg.layer_pattern` differ.
        TypeError: If `params` is not one of the kinds above, or `x` is not a floating-point array.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg).ffn
        >>> jf.feed_forward(params, jnp.ones((2, 8, 16)), cfg).shape
        (2, 8, 16)
    """
    slots.refuse_mix_up(params, FeedForwardParams, "ffn")
    x = read_input(x, cfg)
    scope = Scope.open(of_one_layer(cfg), x.shape[:-1], {"key": key})
    return run_part(Slot("ffn", params, (None, None)), x, scope)
