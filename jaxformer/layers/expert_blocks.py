"""Running each token through its chosen experts, at the cost of those alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import cpu_tuning
from jaxformer._core.dtypes import widened
from jaxformer.layers.quantized import Quantized
from jaxformer.sharding import layouts


class Weights(NamedTuple):
    """Those of all the experts, or of one. All but `up` and `down` may be None."""

    up: Array
    gate: Any
    down: Array
    up_bias: Any
    gate_bias: Any
    down_bias: Any


def each_by_its_experts(
    x: Array, chosen: Array, weights: Weights, hidden_units: Callable[[Array, Any], Array], among: int
) -> Array:
    """[tokens, active, d_model], from x [tokens, d_model] and the `chosen` [tokens, active] of `among` experts.

    `hidden_units(up, gate)` is the activation. The result has zeros where an expert is not among `weights`. The pairs
    of token and expert are sorted by expert, and cut into blocks that each belong to one.
    """
    count, pairs = weights.up.shape[0], chosen.size
    if not isinstance(pairs, int):
        raise ValueError("Experts cannot take a symbolic number of tokens")
    size = min(512, 2 ** max(0, (pairs // among).bit_length() - 2))  # About half of an expert's fair share.
    blocks = min(pairs, (pairs + count * (size - 1)) // size)  # Enough however the tokens are routed.

    is_chosen = chosen.reshape(pairs)[:, None] == jnp.arange(count, dtype=jnp.int32)[None]
    blocks_of_expert = (is_chosen.sum(axis=0, dtype=jnp.int32) + size - 1) // size
    end_block = blocks_of_expert.cumsum(dtype=jnp.int32)
    first_row = (end_block - blocks_of_expert)[None] * size
    row_if_chosen = first_row + is_chosen.cumsum(axis=0, dtype=jnp.int32) - 1  # [pairs, experts]
    # A pair whose expert is not here gets a row past the end, and an unused row gets a token past the end.
    row_of_pair = jnp.where(is_chosen, row_if_chosen, blocks * size).min(axis=1)
    token_of_pair = jnp.arange(pairs, dtype=jnp.int32) // chosen.shape[1]
    token_of_row = jnp.full(blocks * size, len(x), jnp.int32).at[row_of_pair].set(token_of_pair, mode="drop")
    expert_of_block = (jnp.arange(blocks, dtype=jnp.int32)[:, None] >= end_block[None]).sum(axis=1, dtype=jnp.int32)
    if size > 1:  # Their gradients are summed over blocks.
        weights = jax.tree.map(widened, weights)

    # Only the products are kept for the backward pass, and never a copy of an expert's kernels for each block.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    def one_block(inputs: tuple[Array, Array]) -> Array:
        rows, index = inputs
        expert = jax.tree.map(lambda stacked: _of_expert(stacked, index), weights)
        expert = Weights(*(_in_floats(weight, x.dtype) for weight in expert))

        def feed_forward() -> Array:
            gate = None if expert.gate is None else _affine(rows, expert.gate, expert.gate_bias)
            return _affine(hidden_units(_affine(rows, expert.up, expert.up_bias), gate), expert.down, expert.down_bias)

        return lax.cond(index < count, feed_forward, lambda: rows * 0)

    rows = x.at[token_of_row].get(mode="fill", fill_value=0).reshape(blocks, size, x.shape[1])
    outputs = lax.map(one_block, (rows, expert_of_block)).reshape(blocks * size, x.shape[1])
    return outputs.at[row_of_pair].get(mode="fill", fill_value=0).reshape(*chosen.shape, x.shape[1])


def _in_floats(weight: Any, dtype: Any) -> Any:
    if weight is None:
        return None
    return (weight.kernel if isinstance(weight, Quantized) else weight).astype(dtype)


def _affine(rows: Array, kernel: Array, bias: Array | None) -> Array:
    if bias is None:
        return rows @ kernel
    return (widened(rows @ kernel) + widened(bias)[None]).astype(rows.dtype)  # Its gradient is a sum over tokens.


def _of_expert(kernel: Array, index: Array) -> Array:
    if layouts.mesh_of(kernel, index).explicit_axes:
        # Here a `vmap` runs over a split batch, and makes this a gather, whose sharding JAX must be told.
        return kernel.at[index[None]].get(mode="clip", out_sharding=layouts.sharding((None,) * kernel.ndim, kernel))[0]
    if kernel.dtype == jnp.bfloat16:
        return cpu_tuning.bfloat16_slice(kernel, index)
    return lax.dynamic_index_in_dim(kernel, index, keepdims=False)
