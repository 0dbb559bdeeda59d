"""A mixture of experts, which costs what is active and drops no token."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import checks, counting, gpu_tuning, layouts, parts
from jaxformer._core.dtypes import widened
from jaxformer._core.folding import as_one_batch
from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.expert_products import SORTED, HiddenUnits, Weights, block_by_block, in_batches
from jaxformer.layers.linear import Linear, init_linear, normal
from jaxformer.layers.norms import Norm
from jaxformer.layers.quantized import Quantized
from jaxformer.layers.routing import Routing, chosen_experts, shares_of
from jaxformer.site.site import Site

KERNELS = ("up", "gate", "down")
_ACTS_ON = {
    "shared_gate": "shared", "shared_norm": "shared", "shared_post": "shared", "gate_bias": "gate", "up_offset": "gate",
}  # fmt: skip


@parts.grown(
    "routing", "shared", "shared_gate", "up_bias", "gate_bias", "down_bias", "clamp", "up_offset", "swish_beta",
    "router_norm", "routed_norm", "routed_post", "shared_norm", "shared_post",
)  # fmt: skip
class Experts(Part):
    r"""A mixture of experts (MoE), which sends each token through a few of its feed-forward networks.

    $$
    y = \sum_{e \in \text{chosen}} p_e \operatorname{FFN}_e(x)
    $$

    By default, p is the softmax of the router's logits, and each token chooses the `cfg.active_experts` experts with
    the highest p (Shazeer et al., 2017). No token is dropped. Each expert is an FFN as in `feed_forward`, with
    `cfg.activation`.

    An `Experts` goes in a block's `ffn` slot. `init_feed_forward` makes it when `cfg.num_experts` is set, with kernels
    that are normal with variance `1 / d_in`. Only `router`, `up` and `down` are required. Add the other fields with
    `.replace(...)`. `trace` captures the logits as `"router_logits"` and the choices as `"chosen_experts"`, which are
    what `training.balance_loss` takes.

    Experts have no dropout on their hidden units, so `cfg.ffn_dropout` must be 0. They cannot be exported with a
    symbolic number of tokens.

    Attributes:
        router: A `Linear` from `d_model` to one logit for each expert. It runs in at least float32.
        up: The experts' first kernels, `[experts, d_model, d_ff]`. `quantize` replaces this array, `down` and `gate`
            with a `Quantized` each.
        down: The experts' second kernels, `[experts, d_ff, d_model]`.
        gate: The kernels of the gates in gated experts, `[experts, d_model, d_ff]`, or None.
        renormalize: Whether to rescale the weights p of the chosen experts so that they sum to 1. None means True,
            unless only one expert is active. That expert's weight would always be 1, so the router would not learn.
        routing: A `Routing`, for sigmoid scores, groups of experts, scaled weights or a load-balancing bias. None gives
            the default routing.
        shared: A shared expert (Dai et al., 2024, DeepSeekMoE), or None. It is an FFN, such as a `FeedForwardParams`,
            that every token goes through. Its output is added to the sum above.
        shared_gate: A `Linear` from `d_model` to 1, or None. The sigmoid of its output multiplies the shared expert's
            output. It needs `shared`.
        up_bias: The bias after `up`, `[experts, d_ff]`, or None.
        gate_bias: The bias after `gate`, `[experts, d_ff]`, or None. It needs `gate`.
        down_bias: The bias after `down`, `[experts, d_model]`, or None.
        clamp: An upper limit on the input of the activation, or None. In gated experts, the output of `up` is also
            clipped to `[-clamp, clamp]`.
        up_offset: A number that is added to the output of `up` after that clipping, or None. It needs `gate`.
        swish_beta: A number β that changes the activation f to `f(β * x) / β`, or None. With `"silu"`, that is
            `x * sigmoid(β * x)`.
        router_norm: A `Norm` on the router's input, or None. This norm and the four below have shape `[d_model]`.
        routed_norm: A `Norm` on the input of the routed experts, or None.
        routed_post: A `Norm` on the weighted sum of the routed experts' outputs, or None.
        shared_norm: A `Norm` on the shared expert's input, or None. It needs `shared`.
        shared_post: A `Norm` on the shared expert's output, before `shared_gate`, or None. It needs `shared`.
    """

    router: Linear = field("embed", "routes")
    up: Array = field("experts", "embed", "ffn")
    down: Array = field("experts", "ffn", "embed")
    gate: Array | None = field("experts", "embed", "ffn", default=None)
    renormalize: bool | None = field(static=True, default=None)
    routing: Routing | None = field(default=None)
    shared: Annotated[Any, "FeedForwardParams"] = field("embed", default=None)
    shared_gate: Linear | None = field("embed", "unsplit", default=None)
    up_bias: Array | None = field("experts", "ffn", default=None)
    gate_bias: Array | None = field("experts", "ffn", default=None)
    down_bias: Array | None = field("experts", "embed", default=None)
    clamp: float | None = field(static=True, default=None)
    up_offset: float | None = field(static=True, default=None)
    swish_beta: float | None = field(static=True, default=None)
    router_norm: Norm | None = field("embed", default=None)
    routed_norm: Norm | None = field("embed", default=None)
    routed_post: Norm | None = field("embed", default=None)
    shared_norm: Norm | None = field("embed", default=None)
    shared_post: Norm | None = field("embed", default=None)

    @parts.low_level
    def __call__(self, h: Array, *, site: Site) -> Array:
        _check(self, site.cfg)
        logits = site.apply(self.router, site.apply(self.router_norm, widened(h)))
        if self.routing is not None:
            logits = logits * self.routing.logit_scale
        logits = site.tap("router_logits", logits)
        checks.floats("the router's logits", logits, "experts", last=self.up.shape[0])
        chosen = site.tap("chosen_experts", _chosen(self, logits, site.cfg))
        mixture = functools.partial(_mixture, self, cfg=site.cfg)
        out = site.apply(self.routed_post, as_one_batch(mixture, site.apply(self.routed_norm, h), logits, chosen))
        if self.shared is None:
            return out
        shared = site.apply(self.shared_post, site.apply(self.shared, site.apply(self.shared_norm, h)))
        if self.shared_gate is not None:
            shared = shared * jax.nn.sigmoid(site.apply(self.shared_gate, h))
        return out + shared


def _check(params: Experts, cfg: Config) -> None:
    count, active = params.up.shape[0], cfg.active_experts
    if active is None or active > count:
        raise ValueError(
            f"cfg.active_experts must be between 1 and the number of experts, which is {count}; got {active}"
        )
    if cfg.ffn_dropout:
        raise ValueError(
            f"Experts have no dropout on their hidden units, but cfg.ffn_dropout is {cfg.ffn_dropout}. "
            "Set ffn_dropout=0 for the layers that have experts"
        )
    if params.routing is not None:
        checks.instance("Experts.routing", params.routing, Routing)
    for name, needed in _ACTS_ON.items():
        if getattr(params, name) is not None and getattr(params, needed) is None:
            raise ValueError(
                f"these Experts have {name}, but no {needed} for it to act on. Set Experts.{needed}, or set "
                f"Experts.{name} to None"
            )
    for name, kernel in (("up_bias", params.up), ("gate_bias", params.up), ("down_bias", params.down)):
        bias, shape = getattr(params, name), (count, kernel.shape[-1])
        if bias is not None and bias.shape != shape:
            raise ValueError(f"Experts.{name} must have shape {shape}, with a row for each expert; got {bias.shape}")


def init_experts(key: Array, cfg: Config, count: int) -> Experts:
    router, up, down, gate = jax.random.split(key, 4)

    def kernels(key: Array, d_in: int, d_out: int) -> Array:
        return normal(key, (count, d_in, d_out), d_in**-0.5, cfg.param_dtype)

    return Experts(
        router=init_linear(router, cfg.d_model, count, use_bias=False, dtype=cfg.param_dtype),
        up=kernels(up, cfg.d_model, cfg.ffn_size),
        down=kernels(down, cfg.ffn_size, cfg.d_model),
        gate=kernels(gate, cfg.d_model, cfg.ffn_size) if cfg.gated else None,
    )


def _chosen(params: Experts, logits: Array, cfg: Config) -> Array:
    tokens, choose = layouts.spec(logits)[:-1], functools.partial(chosen_experts, active=cfg.active_experts or 1)
    return layouts.per_device(choose, (params.routing or Routing(), logits), ((), tokens), tokens)


def _mixture(params: Experts, x: Array, logits: Array, chosen: Array, cfg: Config) -> Array:
    if not isinstance(chosen.size, int):
        raise ValueError(
            "Experts cannot take a symbolic number of tokens. Export the model with a fixed batch size and length"
        )
    count, active = params.up.shape[0], chosen.shape[-1]
    renormalize = active > 1 if params.renormalize is None else params.renormalize
    hidden_units = functools.partial(_hidden_units, params, ACTIVATIONS[cfg.activation])

    # On a mesh, each device takes its own tokens through its own experts or hidden units, and the results are summed.
    tokens = layouts.spec(x)[:-1]
    by_expert, by_unit = (
        None if set(layouts.names(part)) & set(layouts.names(tokens)) else part for part in _how_split(params)
    )
    down_bias = None if params.down_bias is None else widened(params.down_bias) / layouts.ways(by_unit, x, params.up)

    def on_device(x: Array, logits: Array, chosen: Array, routing: Routing, *arrays: Any) -> Array:
        shares = shares_of(chosen, routing, logits, renormalize)
        if by_expert:
            chosen = chosen - lax.axis_index(by_expert) * arrays[0].shape[0]
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        rows, chosen, weights = layouts.varying((rows, chosen.reshape(len(rows), active), Weights(*arrays)))
        outputs = _each_by_its_experts(rows, chosen, weights, hidden_units, count)
        total = (widened(outputs) * shares.reshape(chosen.shape)[..., None]).sum(axis=1).reshape(x.shape)
        axes = layouts.names((by_expert, by_unit))
        return (lax.psum(total, axes) if axes else total).astype(x.dtype)

    into, out_of, of_units = (by_expert, None, by_unit), (by_expert, by_unit, None), (by_expert, by_unit)
    weights = Weights(params.up, params.gate, params.down, params.up_bias, params.gate_bias, down_bias)
    up, gate = (out_of if isinstance(kernel, Quantized) else into for kernel in (params.up, params.gate))
    down = into if isinstance(params.down, Quantized) else out_of  # Quantized values are stored transposed.
    splits = up, gate, down, of_units, of_units, (by_expert,)
    arrays = x, logits, chosen, params.routing or Routing(), *weights
    return layouts.per_device(on_device, arrays, (tokens, tokens, tokens, (), *splits), tokens)


def _each_by_its_experts(x: Array, chosen: Array, weights: Weights, hidden_units: HiddenUnits, among: int) -> Array:
    """[tokens, active, d_model], in the form that suits the device."""
    if counting.IS_ON.value:
        of_one = sum(math.prod(w.shape[1:]) for w in (weights.up, weights.gate, weights.down) if w is not None)
        return counting.stand_in(chosen.size * of_one, (x, weights), (*chosen.shape, x.shape[1]), x.dtype)
    batched = functools.partial(in_batches, hidden_units=hidden_units)
    looped = functools.partial(block_by_block, hidden_units=hidden_units, among=among)
    on_any_device = functools.partial(gpu_tuning.on_gpu, batched, looped)
    # The policy keeps what each form would keep by itself. Without a checkpoint, JAX 0.10 and 0.11 pass the weights
    # through the choice of platform as new arrays, and a scan over layers stores them all for the backward pass.
    policies = jax.checkpoint_policies
    policy = policies.save_from_both_policies(policies.dots_saveable, policies.save_only_these_names(SORTED))
    return jax.checkpoint(on_any_device, policy=policy, prevent_cse=False)(x, chosen, weights)


def _how_split(params: Experts) -> tuple[Any, Any]:
    """The mesh axes over which the experts are split, and those over which their hidden units are."""
    if isinstance(params.up, Quantized):
        by_expert, by_unit, _ = layouts.spec(params.up.values)
    else:
        by_expert, _, by_unit = layouts.spec(params.up)
    groups = params.down.scales.shape[-1] if isinstance(params.down, Quantized) else 1
    would_cut_a_group = groups > 1 and groups % layouts.ways(by_unit, params.up)
    return by_expert, None if would_cut_a_group else by_unit


def _hidden_units(params: Experts, activation: Callable[[Array], Array], up: Array, gate: Array | None) -> Array:
    """activation(up), or activation(gate) · up, with the settings of `params`."""
    x = up if gate is None else gate
    if params.clamp is not None:
        x, up = jnp.minimum(x, params.clamp), jnp.clip(up, -params.clamp, params.clamp)
    x = activation(x) if params.swish_beta is None else activation(params.swish_beta * x) / params.swish_beta
    if gate is None:
        return x
    return x * (up if params.up_offset is None else up + params.up_offset)
