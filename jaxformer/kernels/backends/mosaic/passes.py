"""Flash attention (Dao, 2023) in three launches: the output, the queries' gradient, and the keys' and values'."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core.dtypes import is_narrow, widened
from jaxformer.kernels import tiles
from jaxformer.kernels.backends import tiled
from jaxformer.kernels.backends.mosaic import hopper, pairs
from jaxformer.kernels.backends.mosaic.hopper import BLOCK, Pieces, Ref, along_rows
from jaxformer.kernels.backends.mosaic.launch import Block, Plan, Warpgroup, launch
from jaxformer.kernels.backends.mosaic.steps import KEYS, QUERIES, LookUp, Read, Step
from jaxformer.kernels.protocol import Call, Target

WIDTH_MULTIPLE = 32  # Heads are padded to it.
_TABLE_COPIES_SIZE = 2**22  # Warpgroups add to copies of a table's gradient, which hold this many numbers in all.


def _exp(x: Array) -> Array:
    return jnp.exp2(x * math.log2(math.e))  # The hardware has this one.


def _padded(x: Array) -> Array:
    """Tokens [batch, length, heads, width] in whole blocks."""
    x = tiles.pad_axis(x, 1, tiles.round_up(x.shape[1], BLOCK))
    return tiles.pad_axis(x, 3, tiles.round_up(x.shape[3], WIDTH_MULTIPLE))


def _needed_blocks(call: Call) -> Array:
    queries, keys = call.q.shape[1], call.k.shape[1]
    size = tiles.Tile(1, 1, min(queries, BLOCK), min(keys, BLOCK))
    scoring = tiles.pad_scoring(call.scoring, tiles.round_up(queries, size.queries), tiles.round_up(keys, size.keys))
    return tiles.needed(scoring, size)


class _Attention:
    """A call, made ready for the kernel."""

    def __init__(self, call: Call) -> None:
        self.call, self.pair, self.needed = call, pairs.trace(call), _needed_blocks(call)
        self.q, self.k, self.v = (hopper.in_pieces(_padded(x)) for x in (call.q, call.k, call.v))
        self.group = call.q.shape[2] // call.k.shape[2]

    def key_head(self, query_head: Array) -> Array:
        return lax.div(query_head, jnp.int32(self.group))

    def numbers(self, axis: int) -> Array:
        """Room for a number for each query head, and each query or each key."""
        batch, queries, heads, _ = self.q[0].shape
        return lax.empty((batch, heads, queries if axis == QUERIES else self.k[0].shape[1]), jnp.float32)


def forward(call: Call, target: Target) -> tuple[Array, Array]:
    attention = _Attention(call)
    out, peak, total = _softmax(attention, attention.needed, call.q.dtype)
    return out, tiled.log_of_sum(peak, total)


def _softmax(attention: _Attention, needed: Array, dtype: Any) -> tuple[Array, Array, Array]:
    """The output in `dtype`, and each query's greatest score and its sum of exp(score - peak), [batch, T, heads]."""
    pair, width = attention.pair, attention.v[0].shape[-1]

    def body(warpgroup: Warpgroup, out_ref: Ref, peak_ref: Ref, total_ref: Ref) -> None:
        (q,) = warpgroup.held

        def visit(state: tuple[Array, ...], block: Block, k: Pieces, v: Pieces) -> tuple[Array, ...]:
            values, old_peak, total = state
            block[pair.product] = hopper.products(q, k)
            peak = jnp.maximum(old_peak, block[pair.score].max(axis=1))
            weights, fade = _exp(block[pair.score] - along_rows(peak)), _exp(old_peak - peak)
            values = values * along_rows(fade, values.shape)
            values = hopper.add_product(values, weights * block[pair.dropout_factor], v)
            return values, peak, fade * total + weights.sum(axis=1)

        least = jnp.finfo(jnp.float32).min
        start = hopper.full((BLOCK, width), 0), hopper.full((BLOCK,), least), hopper.full((BLOCK,), 0)
        values, peak, total = warpgroup.sweep(visit, start, warpgroup.head, attention.key_head(warpgroup.head))
        warpgroup.store_vectors(out_ref, values * along_rows(1 / jnp.where(total == 0, 1, total), values.shape))
        warpgroup.store_numbers(peak_ref, warpgroup.head, peak)
        warpgroup.store_numbers(total_ref, warpgroup.head, total)

    plan = Plan(QUERIES, [attention.q], [attention.k, attention.v], needed, [pair.score, pair.dropout_factor])
    out = lax.empty((*attention.q[0].shape[:3], width), dtype)
    out, peak, total = launch(body, plan, [out, attention.numbers(QUERIES), attention.numbers(QUERIES)])
    length = attention.call.q.shape[1]
    return out[:, :length, :, : attention.call.v.shape[-1]], peak.mT[:, :length], total.mT[:, :length]


class _Saved(NamedTuple):
    """What the backward pass reads for each query. A weight is exp(score - peak) · share."""

    peak: Read
    share: Read | None
    mean: Read  # Of the weights' cotangents, under the weights.


def _settle(attention: _Attention, out: Array, logsumexp: Array, d_out: Array, d_logsumexp: Array | None) -> _Saved:
    """The forward pass's results, made again where `tiled.settle` makes them again, but with no branch."""
    call, sees_nothing = attention.call, logsumexp == -jnp.inf
    peak, total = jnp.where(sees_nothing, 0, logsumexp), None
    if call.learned and is_narrow(out.dtype):
        out, peak, total = _softmax(attention, attention.needed, jnp.float32)
    elif call.features() & {"bias", "score functions"}:
        is_coarse = jnp.abs(peak).max() > tiled.COARSE_LOGSUMEXP  # If it is not, this launch skips every block.
        _, exact_peak, total = _softmax(attention, attention.needed & is_coarse, out.dtype)
        peak = jnp.where(is_coarse, exact_peak, peak)
    mean = (widened(d_out) * widened(out)).sum(axis=-1)
    if d_logsumexp is not None:
        mean -= jnp.where(sees_nothing, 0, d_logsumexp)

    def read(x: Array) -> Read:
        return Read.of(tiles.pad_axis(x, 1, attention.q[0].shape[1]).mT[..., None])

    return _Saved(read(peak), None if total is None else read(1 / jnp.where(total == 0, 1, total)), read(mean))


class _Backward:
    """Both launches make each block's weights again, and pull the cotangent back through them."""

    def __init__(self, attention: _Attention, saved: _Saved, d_out: Array) -> None:
        assert attention.pair.d_product is not None
        self.attention, self.saved, self.d_out = attention, saved, hopper.in_pieces(_padded(d_out))
        self.pair, self.d_product = attention.pair, attention.pair.d_product

    def pull_back(self, block: Block, products: Array, d_weights: Array) -> tuple[Array, Array]:
        """The weights after dropout, and the products' cotangent."""
        pair, saved = self.pair, self.saved
        block[pair.product] = products
        weights = _exp(jnp.minimum(block[pair.score] - block[saved.peak], 0))
        if saved.share is not None:
            weights *= block[saved.share]
        block[pair.d_score] = weights * (d_weights * block[pair.dropout_factor] - block[saved.mean])
        return weights * block[pair.dropout_factor], block[self.d_product]

    def steps(self, learned: Sequence[Read | LookUp]) -> list[Step]:
        gradients = [self.pair.gradients[step] for step in learned]
        return [self.pair.score, self.pair.dropout_factor, self.d_product, *filter(None, self.saved), *gradients]

    def add_row_sums(self, sums: Sequence[Array], reads: Sequence[Read], block: Block) -> list[Array]:
        return [x + block[self.pair.gradients[read]].sum(axis=1) for x, read in zip(sums, reads, strict=True)]

    def of_queries(self) -> tuple[Array, dict[Step, Array]]:
        """The gradients of q, of the tables, and of each `Read` that all keys share."""
        attention, gradients = self.attention, self.pair.gradients
        reads = [step for step in gradients if isinstance(step, Read) and KEYS not in step.varies_along]
        tables = [step for step in gradients if isinstance(step, LookUp)]
        plan = Plan(
            QUERIES, [attention.q, self.d_out], [attention.k, attention.v], attention.needed, self.steps(reads + tables)
        )
        # Fewer additions meet at one address of a copy, so they wait less and round less.
        room = _TABLE_COPIES_SIZE // max(1, sum(step.array.size for step in tables))
        copies = max(1, min(room, math.prod(plan.grid)))

        def body(warpgroup: Warpgroup, dq_ref: Ref, sum_refs: Sequence[Ref], d_tables: Sequence[Ref]) -> None:
            (q, d_out), copy = warpgroup.held, lax.rem(warpgroup.number, jnp.int32(copies))

            def visit(state: Any, block: Block, k: Pieces, v: Pieces) -> Any:
                dq, sums = state
                _, d_products = self.pull_back(block, hopper.products(q, k), hopper.products(d_out, v))
                for step, d_table in zip(tables, d_tables, strict=True):
                    index = copy * step.array.size + block[step.operands[0]]
                    hopper.add_to_table(d_table, index, block[gradients[step]])
                return hopper.add_scaled_product(dq, d_products, k), self.add_row_sums(sums, reads, block)

            start = hopper.full(q[0].shape, 0), [hopper.full((BLOCK,), 0) for _ in reads]
            dq, sums = warpgroup.sweep(visit, start, warpgroup.head, attention.key_head(warpgroup.head))
            warpgroup.store_vectors(dq_ref, dq)
            for ref, x in zip(sum_refs, sums, strict=True):
                warpgroup.store_numbers(ref, warpgroup.head, x)

        dq, sums = lax.empty(attention.q[0].shape, attention.call.q.dtype), [attention.numbers(QUERIES) for _ in reads]
        zeros = [jnp.zeros(copies * step.array.size, jnp.float32) for step in tables]
        dq, sums, d_tables = launch(body, plan, [dq, sums, zeros])
        found: dict[Step, Array] = {read: _summed_to(read, x[..., None]) for read, x in zip(reads, sums, strict=True)}
        return dq, found | {step: x.reshape(copies, -1).sum(axis=0) for step, x in zip(tables, d_tables, strict=True)}

    def of_keys(self) -> tuple[Array, Array, dict[Step, Array]]:
        """The gradients of k, of v, and of each `Read` that differs between keys."""
        attention = self.attention
        reads = [step for step in self.pair.gradients if isinstance(step, Read) and KEYS in step.varies_along]
        plan = Plan(KEYS, [attention.k, attention.v], [attention.q, self.d_out], attention.needed, self.steps(reads))

        def body(warpgroup: Warpgroup, dk_ref: Ref, dv_ref: Ref, sum_refs: Sequence[Ref]) -> None:
            k, v = warpgroup.held

            def visit(state: Any, block: Block, q: Pieces, d_out: Pieces) -> Any:
                dk, dv, sums = state
                weights, d_products = self.pull_back(block, hopper.products(k, q), hopper.products(v, d_out))
                dk, dv = hopper.add_scaled_product(dk, d_products, q), hopper.add_product(dv, weights, d_out)
                return dk, dv, self.add_row_sums(sums, reads, block)

            def add_query_head(member: Array, dk_and_dv: tuple[Array, Array]) -> tuple[Array, Array]:
                query_head = warpgroup.head * attention.group + member
                start = *dk_and_dv, [hopper.full((BLOCK,), 0) for _ in reads]
                dk, dv, sums = warpgroup.sweep(visit, start, query_head, warpgroup.head)
                for ref, x in zip(sum_refs, sums, strict=True):
                    warpgroup.store_numbers(ref, query_head, x)
                return dk, dv

            zeros = hopper.full(k[0].shape, 0), hopper.full(v[0].shape, 0)
            dk, dv = lax.fori_loop(jnp.int32(0), jnp.int32(attention.group), add_query_head, zeros)
            warpgroup.store_vectors(dk_ref, dk)
            warpgroup.store_vectors(dv_ref, dv)

        dk, dv = (lax.empty(x[0].shape, attention.call.k.dtype) for x in plan.held)
        dk, dv, sums = launch(body, plan, [dk, dv, [attention.numbers(KEYS) for _ in reads]])
        return dk, dv, {read: _summed_to(read, x[:, :, None]) for read, x in zip(reads, sums, strict=True)}


def _summed_to(read: Read, gradient: Array) -> Array:
    return gradient.sum([axis for axis in range(4) if read.array.shape[axis] == 1], keepdims=True)


def backward(
    call: Call, target: Target, out: Array, logsumexp: Array, d_out: Array, d_logsumexp: Array | None = None
) -> tuple[Array, ...]:
    attention = _Attention(call)
    launches = _Backward(attention, _settle(attention, out, logsumexp, d_out, d_logsumexp), d_out)
    dq, by_queries = launches.of_queries()
    dk, dv, by_keys = launches.of_keys()
    d_tokens = [d[:, : x.shape[1], :, : x.shape[3]] for d, x in zip((dq, dk, dv), call[:3], strict=True)]
    d_arrays = [(by_queries | by_keys)[step] for step in attention.pair.gradients]
    return *d_tokens, *_to_learned(call, d_arrays)


def _to_learned(call: Call, d_arrays: list[Array]) -> tuple[Array, ...]:
    """The arrays that a pair reads were made by XLA from the scoring's leaves, so JAX takes their gradients back."""
    if not call.learned:
        return ()
    leaves, tree = jax.tree.flatten(call.scoring)

    def arrays(*learned: Array) -> list[Array]:
        given = dict(zip(call.learned, learned, strict=True))
        scoring = jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return [step.array for step in pairs.trace(call._replace(scoring=scoring)).gradients]

    return jax.vjp(arrays, *tiled.learned_of(call))[1](d_arrays)
