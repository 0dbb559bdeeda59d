"""Attention over a sequence that is split between devices. These functions run inside `shard_map`.

Each device holds a run of the queries, keys and values. Its `Scoring` describes its own queries and all the keys.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.kernels import tiles
from jaxformer.kernels.backends import tiled
from jaxformer.kernels.grid import Arrays, Grid
from jaxformer.kernels.protocol import Call, Kernel, Target


def keys_are_split(call: Call) -> bool:
    return call.k.shape[1] != call.scoring.key_slot.shape[3]


def with_all_keys(call: Call) -> Call:
    if not keys_are_split(call):
        return call
    k, v = (lax.all_gather(widened(x), call.scoring.split_over, axis=1, tiled=True) for x in (call.k, call.v))
    return call._replace(k=k.astype(call.k.dtype), v=v.astype(call.v.dtype))


def _ways(call: Call) -> int:
    return call.scoring.key_slot.shape[3] // call.k.shape[1]


class _Turns:
    """The keys in turns: each gathers one piece from every device, so that no device ever holds them all."""

    def __init__(self, call: Call, target: Target) -> None:
        self.call, self.target, self.ways, length = call, target, _ways(call), call.k.shape[1]
        most = min(16 * self.ways, max(1, length // (256 if target.platform == "cpu" else 2048)))
        self.count = max(n for n in range(1, most + 1) if length % n == 0)
        self.piece = length // self.count

    def of_scoring(self, x: Array, turn: Array) -> Array:
        if x.shape[3] == 1:
            return x
        pieces = x.reshape(*x.shape[:3], self.ways, self.count, self.piece)
        return lax.dynamic_index_in_dim(pieces, turn, 4, keepdims=False).reshape(*x.shape[:3], self.ways * self.piece)

    def grid(self, turn: Array) -> Grid:
        def gather(x: Array) -> Array:
            piece = lax.dynamic_slice_in_dim(x, turn * self.piece, self.piece, axis=1)
            return lax.all_gather(piece, call.scoring.split_over, axis=1, tiled=True)

        call = self.call
        scoring = jax.tree.map(lambda x: self.of_scoring(x, turn), call.scoring)
        # A tile that held two devices' pieces would span all the keys between them, and seldom be skipped.
        size = tiles.tile_size(call._replace(k=call.k[:, : self.piece]), self.target)
        gathered = call._replace(k=gather(call.k), v=gather(call.v), scoring=scoring)
        return Grid(gathered, size, fixed_loops=self.target.platform != "cpu")

    def loop(self, step: Callable[[Array, Arrays], Arrays], start: Arrays) -> Arrays:
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.count), step, start)

    def forward(self, dtype: Any) -> Arrays:
        """The output in `dtype`, and each query's peak and total."""
        q, wide = self.call.q, at_least_float32(self.call.q.dtype)
        zeros = tiled.zeros_per_query(q, 1, wide)
        start = tiled.zeros_per_query(q, self.call.v.shape[-1], wide), zeros + jnp.finfo(wide).min, zeros
        out, peak, total = self.loop(lambda turn, sums: tiled.Forward(self.grid(turn), sums).run(wide), start)
        return out.astype(dtype), peak, total

    def backward(self, *results: Array) -> Arrays:
        call, learned = self.call, [widened(x) for x in tiled.learned_of(self.call)]
        saved = tiled.settle(call, self.forward, False, *results)  # Devices must not branch apart.

        def step(turn: Array, sums: Arrays) -> Arrays:
            dq, dk, dv, *d_learned = tiled.Backward(self.grid(turn), saved, sums[0]).run()

            def send_home(total: Array, share: Array) -> Array:
                summed = lax.psum_scatter(widened(share), call.scoring.split_over, scatter_dimension=1, tiled=True)
                return lax.dynamic_update_slice_in_dim(total, summed.astype(total.dtype), turn * self.piece, axis=1)

            def add(total: Array, share: Array) -> Array:
                return total + jax.vjp(lambda x: self.of_scoring(x, turn), total)[1](widened(share))[0]

            return dq, *map(send_home, sums[1:3], (dk, dv)), *map(add, sums[3:], d_learned)

        sums = self.loop(step, tuple(map(jnp.zeros_like, (widened(call.q), call.k, call.v, *learned))))
        return tuple(x.astype(like.dtype) for x, like in zip(sums, (*call[:3], *tiled.learned_of(call)), strict=True))


def _forward_in_turns(call: Call, target: Target) -> tuple[Array, Array]:
    out, peak, total = _Turns(call, target).forward(call.q.dtype)
    return out, tiled.log_of_sum(peak, total)[..., 0]


IN_TURNS = Kernel("tiled", _forward_in_turns, lambda call, target, *results: _Turns(call, target).backward(*results))


def shapes_by_heads(call: Call) -> Call | None:
    """The call that each device would get if it traded heads for the whole length, if that can be done."""
    ways = _ways(call)
    is_plain = not call.features() & {"pairs", "bias", "ALiBi", "attention dropout"} and call.scoring.at is None
    if not is_plain or call.k.shape[2] % ways or call.q.shape[1] == 1:
        return None

    def traded(x: Any) -> Any:
        return jax.ShapeDtypeStruct((x.shape[0], x.shape[1] * ways, x.shape[2] // ways, x.shape[3]), x.dtype)

    def whole(x: Any) -> Any:
        queries = x.shape[2] * ways if x.shape[2] > 1 else 1
        return jax.ShapeDtypeStruct((*x.shape[:2], queries, *x.shape[3:]), x.dtype)

    scoring = jax.tree.map(whole, call.scoring).replace(split_over=None)
    return call._replace(q=traded(call.q), k=traded(call.k), v=traded(call.v), scoring=scoring)


def by_heads(one_pass: Callable[..., Sequence[Array]], call: Call, *results: Array) -> Arrays:
    """`one_pass(call, *results)` on the whole length of a share of the heads (Jacobs et al., 2023)."""
    axes = call.scoring.split_over
    trade = functools.partial(lax.all_to_all, axis_name=axes, split_axis=2, concat_axis=1, tiled=True)

    def whole(x: Array) -> Array:
        return x if x.shape[2] == 1 else lax.all_gather(x, axes, axis=2, tiled=True)

    scoring = jax.tree.map(whole, call.scoring).replace(split_over=None)
    traded = call._replace(q=trade(call.q), k=trade(call.k), v=trade(call.v), scoring=scoring)
    return tuple(trade(x, split_axis=1, concat_axis=2) for x in one_pass(traded, *map(trade, results)))
