"""Running each token through its chosen experts on a GPU: in batched products, with no loop and no branch.

The pairs of token and expert are laid out in blocks of equal size, and each block belongs to one expert.

- Each expert has a *home block* for its first pairs. These blocks are multiplied by the kernels as they are stored.
- Its further pairs go to *spare blocks*, each of which gets a copy of its expert's kernels.

A block holds an even share of the pairs, rounded up to suit tensor cores. So there are fewer spare blocks than experts,
and about two rows for each pair, however the tokens are routed.

With no more pairs than experts, as in a step of decoding, each pair is a block of one row, and reads only its expert.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import gpu_tuning
from jaxformer._core.dtypes import is_narrow, widened
from jaxformer.layers.expert_weights import HiddenUnits, Weights, affine, feed_forward, in_floats
from jaxformer.layers.quantized import Quantized
from jaxformer.sharding import layouts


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
