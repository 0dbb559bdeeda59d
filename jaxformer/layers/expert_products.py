"""Each token through its experts' FFNs: block by block on a CPU or TPU, and in batches on a GPU."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxformer._core import cpu_tuning, gpu_tuning, layouts
from jaxformer._core.dtypes import is_narrow, widened
from jaxformer.layers.quantized import Quantized

HiddenUnits = Callable[[Array, Any], Array]  # The activation, from the products with `up` and with `gate`.


class Weights(NamedTuple):
    """Those of all the experts, or of one. All but `up` and `down` may be None."""

    up: Array
    gate: Any
    down: Array
    up_bias: Any
    gate_bias: Any
    down_bias: Any


def feed_forward(rows: Array, weights: Weights, hidden_units: HiddenUnits, affine: Callable[..., Array]) -> Array:
    """The FFN, with each of its maps computed as `affine(rows, kernel, bias)`."""
    gate = None if weights.gate is None else affine(rows, weights.gate, weights.gate_bias)
    hidden = hidden_units(affine(rows, weights.up, weights.up_bias), gate)
    return affine(hidden, weights.down, weights.down_bias)


def in_floats(weight: Any, dtype: Any) -> Any:
    """A kernel, a `Quantized` or a bias as an array of `dtype`. None stays None."""
    if weight is None:
        return None
    return (weight.kernel if isinstance(weight, Quantized) else weight).astype(dtype)


def affine(rows: Array, kernel: Array, bias: Array | None) -> Array:
    """`rows` [n, in] through one expert's map, or [experts, n, in] through the maps of several."""
    if bias is None:
        return rows @ kernel
    wide = widened(rows @ kernel)  # The bias's gradient is a sum over tokens.
    return (wide + jnp.expand_dims(widened(bias), -2)).astype(rows.dtype)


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


def in_batches(x: Array, chosen: Array, weights: Weights, hidden_units: HiddenUnits) -> Array:
    """[tokens, active, d_model], from x [tokens, d_model] and the `chosen` experts [tokens, active].

    The result has zeros where an expert is not among `weights`.
    """
    # Only the products are kept for the backward pass, and never a copy of the kernels.
    run = functools.partial(_in_batches, hidden_units=hidden_units)
    return jax.checkpoint(run, policy=jax.checkpoint_policies.dots_saveable)(x, chosen, weights)


def _in_batches(x: Array, chosen: Array, weights: Weights, hidden_units: HiddenUnits) -> Array:
    count, pairs = weights.up.shape[0], chosen.size
    expert_of_pair = chosen.reshape(pairs)
    is_here = (expert_of_pair >= 0) & (expert_of_pair < count)
    token_of_pair = jnp.arange(pairs, dtype=jnp.int32) // chosen.shape[1]

    def through_blocks(experts: Array | None, size: int, row_of_pair: Array, is_in_them: Array) -> Array:
        """[pairs, d_model], with zeros for the pairs that are not in these blocks. `experts` is as for `_affine`."""
        blocks = count if experts is None else len(experts)
        # Those pairs get a row past the end, and an unused row gets a token past the end.
        row_of_pair = jnp.where(is_in_them, row_of_pair, blocks * size)
        token_of_row = jnp.full(blocks * size, len(x), jnp.int32).at[row_of_pair].set(token_of_pair, mode="drop")
        rows = widened(x).at[token_of_row].get(mode="fill", fill_value=0).astype(x.dtype)
        in_blocks = rows.reshape(blocks, size, x.shape[1])
        outputs = feed_forward(in_blocks, weights, hidden_units, functools.partial(_affine, experts))
        return outputs.reshape(rows.shape).at[row_of_pair].get(mode="fill", fill_value=0)

    if pairs <= count:
        outputs = through_blocks(expert_of_pair, 1, jnp.arange(pairs, dtype=jnp.int32), is_here)
        return outputs.reshape(*chosen.shape, x.shape[1])

    size = gpu_tuning.aligned(math.ceil(pairs / count))
    is_chosen = expert_of_pair[:, None] == jnp.arange(count, dtype=jnp.int32)[None]

    def at_own_expert(by_expert: Array) -> Array:
        return jnp.where(is_chosen, by_expert, 0).sum(axis=1, dtype=jnp.int32)

    earlier_pairs = at_own_expert(is_chosen.cumsum(axis=0, dtype=jnp.int32) - 1)
    is_at_home = earlier_pairs < size
    outputs = through_blocks(None, size, expert_of_pair * size + earlier_pairs, is_here & is_at_home)

    if spares := (pairs - 1) // size:  # Enough even if all the pairs have one expert.
        spares_of_expert = jnp.maximum(is_chosen.sum(axis=0, dtype=jnp.int32) - 1, 0) // size
        end_spare = spares_of_expert.cumsum(dtype=jnp.int32)
        expert_of_spare = (jnp.arange(spares, dtype=jnp.int32)[:, None] >= end_spare[None]).sum(axis=1, dtype=jnp.int32)
        spare_row = at_own_expert((end_spare - spares_of_expert)[None]) * size + earlier_pairs - size
        outputs += through_blocks(expert_of_spare, size, spare_row, ~is_at_home)
    return outputs.reshape(*chosen.shape, x.shape[1])


@jax.checkpoint
def _affine(experts: Array | None, blocks: Array, kernels: Any, biases: Array | None) -> Array:
    """`blocks` [n, size, in] through the maps of their `experts` [n]. None stands for every expert, in order.

    A copy of the kernels is made when its product is due, and again in the backward pass. Without the barriers, XLA
    would copy `up`, `gate` and `down` at once, and keep a `Quantized` in floats throughout a decoding loop.
    """
    if isinstance(kernels, Quantized):
        blocks, values = lax.optimization_barrier((blocks, kernels.values))
        kernels = kernels.replace(values=values)
    if experts is not None:
        blocks, experts = lax.optimization_barrier((blocks, experts))
        kernels, biases = jax.tree.map(lambda stack: _of_experts(stack, experts), (kernels, biases))
    return affine(blocks, in_floats(kernels, blocks.dtype), in_floats(biases, blocks.dtype))


def _of_experts(stack: Array, experts: Array) -> Array:
    return _take_narrow(stack, experts) if is_narrow(stack.dtype) else _take(stack, experts)


def _take(stack: Array, experts: Array) -> Array:
    # Under a `vmap` over a split batch, JAX must be told the result's sharding.
    return stack.at[experts].get(mode="clip", out_sharding=layouts.sharding((None,) * stack.ndim, stack, experts))


@jax.custom_jvp
def _take_narrow(stack: Array, experts: Array) -> Array:
    """`_take`, whose gradient is a product with a one-hot matrix.

    That sums an expert's blocks in float32. A scatter would sum in 16 bits, or need the whole stack in float32.
    """
    return _take(stack, experts)


@_take_narrow.defjvp
def _take_narrow_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    stack, experts = primals
    is_taken = jax.nn.one_hot(experts.clip(0, len(stack) - 1), len(stack), dtype=stack.dtype)
    return _take_narrow(stack, experts), jnp.tensordot(is_taken, tangents[0], axes=1)
