"""A mixture of experts, which costs what is active and drops no token."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxformer._core import checks, parts
from jaxformer._core.dtypes import widened
from jaxformer.config import Config
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.linear import Linear, init_linear, normal, project
from jaxformer.layers.scope import Scope
from jaxformer.sharding import layouts


@parts.part
class Experts(struct.PyTreeNode):
    """A part for the `ffn` slot: Σ pₑ · FFNₑ(x) over each token's `cfg.active_experts` likeliest experts.

    p is the softmax of `router` (Shazeer et al., 2017). `up`, `down` and `gate` are the kernels of all the experts,
    which have no biases. `renormalize` makes the active shares sum to 1. By default it does so unless only one is
    active, whose share would then be constant, and teach the router nothing.
    """

    router: Linear = parts.slot(Linear, "embed", "routes")
    up: Array = parts.array("experts", "embed", "ffn")
    down: Array = parts.array("experts", "ffn", "embed")
    gate: Array | None = parts.array("experts", "embed", "ffn", default=None)
    renormalize: bool | None = parts.setting(None)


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


def run_experts(params: Experts, x: Array, scope: Scope) -> Array:
    cfg, count = scope.cfg, len(params.up)
    if cfg.active_experts is None or cfg.active_experts > count:
        raise ValueError(f"Experts need cfg.active_experts between 1 and their {count}, got {cfg.active_experts}")
    if cfg.ffn_dropout:
        raise ValueError(f"Experts have no dropout on their hidden units, but cfg.ffn_dropout is {cfg.ffn_dropout}")
    logits = scope.tap("router_logits", project(params.router, widened(x), scope.at("router")))
    checks.floats("the router's logits", logits, "experts", last=count)
    renormalize = cfg.active_experts > 1 if params.renormalize is None else params.renormalize

    # On a mesh, each device takes its own tokens through its own experts or hidden units, and the results are summed.
    tokens = layouts.spec(x)[:-1]
    by_expert, _, by_unit = (
        None if set(layouts.names(part)) & set(layouts.names(tokens)) else part for part in layouts.spec(params.up)
    )

    def on_device(x: Array, logits: Array, up: Array, gate: Array | None, down: Array) -> Array:
        shares, chosen = lax.top_k(jax.nn.softmax(logits), cfg.active_experts)  # type: ignore[arg-type]
        if renormalize:
            shares = shares / shares.sum(axis=-1, keepdims=True)
        if by_expert:
            chosen = chosen - lax.axis_index(by_expert) * len(up)
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        rows, chosen, *kernels = layouts.varying((rows, chosen.reshape(len(rows), cfg.active_experts), up, gate, down))
        outputs = _each_by_its_experts(rows, chosen, kernels, ACTIVATIONS[cfg.activation], count)
        total = (widened(outputs) * shares.reshape(*chosen.shape, 1)).sum(axis=1).reshape(x.shape)
        axes = layouts.names((by_expert, by_unit))
        return (lax.psum(total, axes) if axes else total).astype(x.dtype)

    into, out_of = (by_expert, None, by_unit), (by_expert, by_unit, None)
    arrays = x, logits, params.up, params.gate, params.down
    return layouts.per_device(on_device, arrays, (tokens, tokens, into, into, out_of), tokens)


def _each_by_its_experts(x: Array, chosen: Array, kernels: list[Any], activation: Any, among: int) -> Array:
    """[tokens, active, d_model], with zeros where an expert is not among these kernels.

    The pairs of token and expert are sorted by expert, and cut into blocks that each belong to one.
    """
    count, pairs = len(kernels[0]), chosen.size
    if not isinstance(pairs, int):
        raise ValueError("Experts cannot take a symbolic number of tokens")
    size = min(512, 2 ** max(0, (pairs // among).bit_length() - 2))  # About half of an expert's fair share.
    blocks = min(pairs, (pairs + count * (size - 1)) // size)  # Enough however the tokens are routed.

    is_chosen = chosen.reshape(pairs, 1) == jnp.arange(count, dtype=jnp.int32)[None]
    needed = (is_chosen.sum(axis=0, dtype=jnp.int32) + size - 1) // size
    ends = needed.cumsum(dtype=jnp.int32)
    places = (ends - needed)[None] * size + is_chosen.cumsum(axis=0, dtype=jnp.int32) - 1
    place = jnp.where(is_chosen, places, blocks * size).min(axis=1)
    token = jnp.arange(pairs, dtype=jnp.int32) // chosen.shape[1]
    token = jnp.full(blocks * size, len(x), jnp.int32).at[place].set(token, mode="drop")
    expert = (jnp.arange(blocks, dtype=jnp.int32)[:, None] >= ends[None]).sum(axis=1, dtype=jnp.int32)
    if size > 1:  # Their gradients are summed over blocks.
        kernels = jax.tree.map(widened, kernels)

    # Only the products are kept for the backward pass, and never a copy of an expert's kernels for each block.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    def one_block(inputs: tuple[Array, Array]) -> Array:
        rows, index = inputs
        up, gate, down = jax.tree.map(
            lambda kernel: lax.dynamic_index_in_dim(kernel, index, keepdims=False).astype(x.dtype), kernels
        )

        def feed_forward() -> Array:
            return (activation(rows @ up) if gate is None else activation(rows @ gate) * (rows @ up)) @ down

        return lax.cond(index < count, feed_forward, lambda: rows * 0)

    rows = x.at[token].get(mode="fill", fill_value=0).reshape(blocks, size, x.shape[1])
    outputs = lax.map(one_block, (rows, expert)).reshape(blocks * size, x.shape[1])
    return outputs.at[place].get(mode="fill", fill_value=0).reshape(*chosen.shape, x.shape[1])
