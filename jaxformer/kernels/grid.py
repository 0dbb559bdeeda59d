"""The loops that take a pass of attention over its tiles."""

import functools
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
# These can hide most tiles. One large tile outweighs the wait for its condition.
_HIDING_TILES = {"packing", "cache", "mask rules", "split sequences", "bidirectional runs", "a window over padding"}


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
        if self.fixed_loops:
            outputs, totals = self._sweep_by_schedule(work, outputs, totals)
        else:
            outputs, totals = _SweepByNeed(self, work).run(outputs, totals)
        return tuple(x[:, : self.call.q.shape[1]] for x in outputs), totals

    def start_of(self, index: Tile) -> Tile:
        return Tile(*(0 if n == 1 else i * size for i, n, size in zip(index, self.counts, self.size, strict=True)))

    def needed(self) -> Array:
        """[batch tiles or 1, query tiles, key tiles]"""
        need = tiles.needed(self.scoring, self.size)
        groups = 1 if need.shape[0] == 1 else self.counts.batch
        return need.reshape(groups, need.shape[0] // groups, *need.shape[1:]).any(axis=1)

    def scores_needed(self) -> Array:
        """How many scores a pass will make, for each head of a row."""
        return self.needed().astype(jnp.float32).mean() * (self.queries * self.keys * 1.0)

    def _sweep_by_schedule(self, work: Pass, outputs: Arrays, totals: Arrays) -> tuple[Arrays, Arrays]:
        """One loop over the tiles that causality and the window leave, listed beforehand."""
        rows, columns = np.nonzero(tiles.possibly_needed(self.call, self.size))
        schedule = jnp.asarray(np.stack([rows, columns, np.diff(rows, prepend=-1) != 0], axis=1), jnp.int32)
        may_skip = self.call.features() & _HIDING_TILES
        need = self.needed() if len(rows) > 1 and may_skip else None

        def step(number: Any, carry: tuple[Any, Arrays, Arrays]) -> tuple[Any, Arrays, Arrays]:
            state, outputs, totals = carry
            batch, heads, entry = _unravel(number, (*self.counts[:2], len(rows)))
            queries, keys, starts_row = schedule[entry]
            at = self.start_of(Tile(batch, heads, queries, keys))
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


class _SweepByNeed:
    """A loop over rows, and in it one over just those tiles that turn out to be needed.

    Rows are numbered through the batch, the heads and the queries. A group of `grid.lanes` rows goes side by side.
    """

    def __init__(self, grid: Grid, work: Pass) -> None:
        self.grid, self.work = grid, work
        need = grid.needed()
        self.key_order = jnp.argsort(~need, axis=-1, stable=True, dtype=jnp.int32)  # The needed tiles come first.
        turns = need.sum(axis=-1, dtype=jnp.int32)
        self.turns_of_row = jnp.broadcast_to(turns[:, None], grid.counts[:3]).ravel()
        # Rows that go side by side should need as many tiles. One that runs out visits tiles that its mask hides.
        self.groups = jnp.argsort(self.turns_of_row, stable=True, dtype=jnp.int32).reshape(-1, grid.lanes)

    def run(self, outputs: Arrays, totals: Arrays) -> tuple[Arrays, Arrays]:
        return _loop(len(self.groups), self._sweep_group, (outputs, totals))

    def _sweep_group(self, number: Array, results: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        """Take one group of rows from their first tile to their last, and store their outputs."""
        outputs, totals = results
        rows = self.groups[number] if self.grid.lanes > 1 else number[None]
        inputs, state = self._in_each_lane(functools.partial(self._begin, outputs), rows)
        turns = 1 if self.grid.counts.keys == 1 else self.turns_of_row[rows[-1]]
        state, totals = _loop(turns, functools.partial(self._take_turn, rows, inputs), (state, totals))
        finished = self._in_each_lane(self.work.finish, state)
        for lane in range(self.grid.lanes):
            row, row_outputs = rows[lane], tuple(x[lane] for x in finished)
            outputs = _store(outputs, self._tile(row, 0), row_outputs)
        return outputs, totals

    def _take_turn(self, rows: Array, inputs: Any, turn: Array, carry: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
        """Visit one tile of each row, and add its shares to the totals."""
        state, totals = carry
        state, shares = self._in_each_lane(functools.partial(self._visit, turn), rows, inputs, state)
        for lane in range(self.grid.lanes):
            row, row_shares = rows[lane], tuple(x[lane] for x in shares)
            totals = _add(totals, self.work.corners(self._tile(row, turn)), row_shares)
        return state, totals

    def _begin(self, outputs: Arrays, row: Array) -> tuple[Any, Any]:
        return self.work.begin(self._tile(row, 0), outputs)

    def _visit(self, turn: Array, row: Array, inputs: Any, state: Any) -> tuple[Any, Arrays]:
        return self.work.visit(inputs, state, self._tile(row, turn))

    def _tile(self, row: Array, turn: Any) -> Tile:
        """Where the tile starts that `row` visits at this turn."""
        batch, heads, queries = _unravel(row, self.grid.counts[:3])
        keys = self.key_order[batch if len(self.key_order) > 1 else 0, queries, turn]
        return self.grid.start_of(Tile(batch, heads, queries, keys))

    def _in_each_lane(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`vmap`, except that a single lane goes without it, so that its slices do not become gathers."""
        if self.grid.lanes > 1:
            return jax.vmap(fn)(*args)
        results = fn(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], results)


def on_best_grid(one_pass: Callable[[Grid], Any], call: Call, target: Target) -> Any:
    """`one_pass` over large tiles, or on a CPU over small ones where those skip enough to be quicker."""
    size, scoring = tiles.tile_size(call, target), call.scoring
    if target.platform != "cpu":

        def on_schedule(call: Call) -> Any:
            return one_pass(Grid(call, size, fixed_loops=True))

        return tiles.by_slots_if_possible(on_schedule, on_schedule, call)
    large = Grid(call, size)
    is_worth_it = scoring.is_sparse and min(size.queries, size.keys) > 2 * cpu_tuning.SMALL_TILE_SIDE
    if not is_worth_it or not isinstance(size.batch, int):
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
