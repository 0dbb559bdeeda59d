"""Running each token through its chosen experts on a CPU or TPU: a block at a time, in a loop that skips empty ones."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxformer._core import cpu_tuning
from jaxformer._core.dtypes import widened
from jaxformer.layers.expert_weights import HiddenUnits, Weights, affine, feed_forward, in_floats
from jaxformer.sharding import layouts

SORTED = "jaxformer's tokens, sorted by expert"  # The `checkpoint_name` of the blocks and their indices.


def block_by_block(x: Array, chosen: Array, weights: Weights, hidden_units: HiddenUnits, among: int) -> Array:
    """[tokens, active, d_model], from x [tokens, d_model] and the `chosen` [tokens, active] of `among` experts.

    The result has zeros where an expert is not among `weights`. The pairs of token and expert are sorted by expert,
    and cut into blocks that each belong to one.
    """
    count, pairs = weights.up.shape[0], chosen.size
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
    row_of_pair, token_of_row, expert_of_block = (
        checkpoint_name(indices, SORTED) for indices in (row_of_pair, token_of_row, expert_of_block)
    )
    if size > 1:  # Their gradients are summed over blocks.
        weights = jax.tree.map(widened, weights)

    # Only the products are kept for the backward pass, and never a copy of an expert's kernels for each block.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    def one_block(inputs: tuple[Array, Array]) -> Array:
        rows, index = inputs
        expert = jax.tree.map(lambda stacked: _of_expert(stacked, index), weights)
        expert = Weights(*(in_floats(weight, x.dtype) for weight in expert))
        return lax.cond(index < count, lambda: feed_forward(rows, expert, hidden_units, affine), lambda: rows * 0)

    rows = x.at[token_of_row].get(mode="fill", fill_value=0).reshape(blocks, size, x.shape[1])
    outputs = lax.map(one_block, (checkpoint_name(rows, SORTED), expert_of_block)).reshape(blocks * size, x.shape[1])
    return outputs.at[row_of_pair].get(mode="fill", fill_value=0).reshape(*chosen.shape, x.shape[1])


def _of_expert(kernel: Array, index: Array) -> Array:
    if layouts.mesh_of(kernel, index).explicit_axes:
        # Here a `vmap` runs over a split batch, and makes this a gather, whose sharding JAX must be told.
        return kernel.at[index[None]].get(mode="clip", out_sharding=layouts.sharding((None,) * kernel.ndim, kernel))[0]
    if kernel.dtype == jnp.bfloat16:
        return cpu_tuning.bfloat16_slice(kernel, index)
    return lax.dynamic_index_in_dim(kernel, index, keepdims=False)
