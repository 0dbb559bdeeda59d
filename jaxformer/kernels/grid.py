"""The loops that take a pass of attention over its tiles."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import cpu_tuning
from jaxformer.kernels import tiles
from jaxformer.kernels.products import heads_first
from jaxformer.kernels.protocol import Call, Target
from jaxformer.kernels.tiles import Tile, pad_axis, round_up

Arrays = tuple[Array, ...]


class Pass(Protocol):
    """What is done with the tiles. A row is the tiles that share their queries."""

    def begin(self, row: Tile, outputs: Arrays) -> tuple[Any, Any]:
        """What a row reads once for all its tiles, and the state that it starts in."""

    def visit(self, inputs: Any, state: Any, at: Tile) -> tuple[Any, Arrays]:
        """The row's state after this tile, and the tile's share of each total."""

    def corners(self, at: Tile) -> list[tuple[Any, ...]]:
        """Where in each total that share is added."""

    def finish(self, state: Any) -> Arrays:
        """The row's share of each output, heads first."""


class Grid:
    """The tiles of one call, with its arrays padded to fit them.

    With `fixed_loops`, every trip count is known when compiling. A GPU waits for the host at each turn of any other.
    Without them, up to `lanes` rows of small tiles go side by side, as one batch of products.
    """

    def __init__(self, call: Call, size: Tile, *, fixed_loops: bool = False, lanes: int = 1) -> None:
        self.call, self.size, self.fixed_loops = call, size, fixed_loops
        batch, heads, queries, keys = tiles.whole(call)
        self.queries, self.keys = round_up(queries, size.queries), round_up(keys, size.keys)
        self.counts = Tile(
            batch // size.batch, heads // size.heads, self.queries // size.queries, self.keys // size.keys
        )
        self.lanes = tiles.divisor(math.prod(self.counts[:3]), lanes)
        self.group = heads // call.k.shape[2]
        self.q, self.k, self.v = self.pad_queries(call.q), *(pad_axis(x, 1, self.keys) for x in (call.k, call.v))
        self.scoring = tiles.pad_scoring(call.scoring, self.queries, self.keys)

    def pad_queries(self, x: Array) -> Array:
        return pad_axis(x, 1, self.queries)

    def query_tile(self, x: Array, at: Tile) -> Array:
        size = (self.size.batch, self.size.queries, self.size.heads)
        return heads_first(tiles.read(x, (at.batch, at.queries, at.heads), size))

    def key_tile(self, x: Array, at: Tile) -> Array:
        size = (self.size.batch, self.size.keys, self.size.heads // self.group)
        return heads_first(tiles.read(x, (at.batch, at.keys, at.heads // self.group), size))

    def score_tile(self, tree: Any, at: Tile) -> Any:
        return jax.tree.map(lambda x: tiles.slice_like_scores(x, at, self.size), tree)

    def sweep(self, work: Pass, outputs: Arrays, totals: Arrays = ()) -> tuple[Arrays, Arrays]:
        """Fill in `outputs` [batch, T, heads, n] row by row, and add to `totals` tile by tile.

        The outputs must start as those of a row that sees nothing.
        """
        outputs = tuple(map(self.pad_queries, outputs))
        outputs, totals = (self._by_schedule if self.fixed_loops else self._by_need)(work, outputs, totals)
        return tuple(x[:, : self.call.q.shape[1]] for x in outputs), totals

    def _start_of(self, index: Tile) -> Tile:
        return Tile(*(0 if n == 1 else i * size for i, n, size in zip(index, self.counts, self.size, strict=True)))

    def _needed(self) -> Array:
        """[batch tiles or 1, query tiles, key tiles]"""
        need = tiles.needed(self.scoring, self.size)
        groups = 1 if need.shape[0] == 1 else self.counts.batch
        return need.reshape(groups, need.shape[0] // groups, *need.shape[1:]).any(axis=1)

    def scores_needed(self) -> Array:
        """How many scores a pass will make, for each head of a row."""
        return self._needed().astype(jnp.float32).mean() * (self.queries * self.keys * 1.0)

    def _by_need(self, work: Pass, outputs: Arrays, totals: Arrays) -> tuple[Arrays, Arrays]:
        """A loop over rows, and in it one over just those tiles that turn out to be needed."""
        need = self._needed()
        order, lengths = jnp.argsort(~need, axis=-1, stable=True, dtype=jnp.int32), need.sum(axis=-1, dtype=jnp.int32)

        def tile(row: Array, turn: Any) -> Tile:
            batch, heads, queries = _unravel(row, self.counts[:3])
            return self._start_of(Tile(batch, heads, queries, order[batch if len(need) > 1 else 0, queries, turn]))

        lengths = jnp.broadcast_to(lengths[:, None], self.counts[:3]).ravel()
        # Rows that go side by side should need as many tiles. One that runs out visits tiles that its mask hides.
        by_length = jnp.argsort(lengths, stable=True, dtype=jnp.int32).reshape(-1, self.lanes)

        def side_by_side(fn: Any) -> Any:
            if self.lanes > 1:
                return jax.vmap(fn)
            return lambda *args: jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], args)))

        def one_by_one(write: Any, arrays: Arrays, rows: Array, values: Arrays) -> Arrays:
            for lane in range(self.lanes):
                arrays = write(arrays, rows[lane], tuple(x[lane] for x in values))
            return arrays

        def sweep_rows(number: Any, results: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            rows = by_length[number] if self.lanes > 1 else number[None]
            inputs, state = side_by_side(lambda row: work.begin(tile(row, 0), results[0]))(rows)

            def step(turn: Any, carry: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
                def add(totals: Arrays, row: Array, shares: Arrays) -> Arrays:
                    return _add(totals, work.corners(tile(row, turn)), shares)

                visit = side_by_side(lambda row, inputs, state: work.visit(inputs, state, tile(row, turn)))
                state, shares = visit(rows, inputs, carry[0])
                return state, one_by_one(add, carry[1], rows, shares)

            def store(outputs: Arrays, row: Array, values: Arrays) -> Arrays:
                return _store(outputs, tile(row, 0), values)

            state, totals = _loop(1 if self.counts.keys == 1 else lengths[rows[-1]], step, (state, results[1]))
            return one_by_one(store, results[0], rows, side_by_side(work.finish)(state)), totals

        return _loop(len(by_length), sweep_rows, (outputs, totals))

    def _by_schedule(self, work: Pass, outputs: Arrays, totals: Arrays) -> tuple[Arrays, Arrays]:
        """One loop over the tiles that causality and the window leave, listed beforehand."""
        rows, columns = np.nonzero(tiles.possibly_needed(self.call, self.size))
        schedule = jnp.asarray(np.stack([rows, columns, np.diff(rows, prepend=-1) != 0], axis=1), jnp.int32)
        # These can hide most tiles. One large tile outweighs the wait for its condition.
        may_skip = self.call.features() & {"packing", "cache", "mask rule", "split length"}
        need = self._needed() if len(rows) > 1 and may_skip else None

        def step(number: Any, carry: tuple[Any, Arrays, Arrays]) -> tuple[Any, Arrays, Arrays]:
            state, outputs, totals = carry
            batch, heads, entry = _unravel(number, (*self.counts[:2], len(rows)))
            queries, keys, starts_row = schedule[entry]
            at = self._start_of(Tile(batch, heads, queries, keys))
            inputs, fresh = work.begin(at, outputs)
            state = jax.tree.map(lambda new, old: jnp.where(starts_row == 1, new, old), fresh, state)

            def visit() -> tuple[Any, Arrays]:
                return work.visit(inputs, state, at)

            def skip() -> tuple[Any, Arrays]:
                return state, jax.tree.map(jnp.zeros_like, jax.eval_shape(visit)[1])

            if need is None:
                after, shares = visit()
            else:
                after, shares = lax.cond(need[batch if len(need) > 1 else 0, queries, keys], visit, skip)
            return after, _store(outputs, at, work.finish(after)), _add(totals, work.corners(at), shares)

        first = work.begin(Tile(0, 0, 0, 0), outputs)[1]
        return _loop(math.prod(self.counts[:2]) * len(rows), step, (first, outputs, totals))[1:]


def on_best_grid(one_pass: Callable[[Grid], Any], call: Call, target: Target) -> Any:
    """`one_pass` over large tiles, or on a CPU over small ones where those skip enough to be quicker."""
    size, scoring = tiles.tile_size(call, target), call.scoring
    large = Grid(call, size, fixed_loops=target.platform != "cpu")
    is_worth_it = scoring.is_sparse and min(size.queries, size.keys) > 2 * cpu_tuning.SMALL_TILE_SIDE
    if target.platform != "cpu" or not is_worth_it or not isinstance(size.batch, int):
        return one_pass(large)
    size = tiles.tile_size(call, target, small=True)
    small = Grid(call, size, lanes=1 if target.devices > 1 else cpu_tuning.SMALL_TILES_SCORES // math.prod(size))
    if scoring.window is not None and scoring.window <= cpu_tuning.TILE_SIDE:
        return one_pass(small)
    if scoring.key_segment is None and scoring.rule is None:
        return one_pass(large)
    is_quicker = cpu_tuning.SMALL_TILE_COST * small.scores_needed() < large.scores_needed()
    return lax.cond(is_quicker, lambda: one_pass(small), lambda: one_pass(large))


def _loop(count: Any, step: Any, carry: Any) -> Any:
    if isinstance(count, int) and count == 1:
        return step(jnp.int32(0), carry)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, carry)


def _unravel(number: Array, counts: tuple[int, ...]) -> list[Any]:
    """The index that `number` stands for in a grid of this shape. Axes of one entry get a constant."""
    index = []
    for count in reversed(counts):
        index.append(0 if count == 1 else lax.rem(number, jnp.int32(count)))
        number = lax.div(number, jnp.int32(count))
    return index[::-1]


def _store(outputs: Arrays, at: Tile, rows: Arrays) -> Arrays:
    start = (at.batch, at.queries, at.heads)
    return tuple(tiles.write(x, start, heads_first(row)) for x, row in zip(outputs, rows, strict=True))


def _add(totals: Arrays, corners: list[tuple[Any, ...]], shares: Arrays) -> Arrays:
    return tuple(
        tiles.write(total, corner, tiles.read(total, corner, share.shape) + share)
        for total, corner, share in zip(totals, corners, shares, strict=True)
    )
