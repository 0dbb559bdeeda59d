"""Attention a tile at a time, with an online softmax (Rabe and Staats, 2021; Dao et al., 2022).

`forward` and `backward` are the quick pair, whose loops JAX cannot reverse. `differentiable` takes the same steps in
loops that it can.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core.dtypes import at_least_float32, is_narrow, widened
from jaxformer.kernels import tiles
from jaxformer.kernels.grid import Arrays, Grid
from jaxformer.kernels.products import heads_first, mix, products, unmix
from jaxformer.kernels.protocol import Call, Kernel, Target
from jaxformer.kernels.scoring import Scoring
from jaxformer.kernels.tiles import Tile
from jaxformer.sharding import layouts


class _Softmax(NamedTuple):
    """Each query's greatest score so far, and its sums of exp(score - peak) and exp(score - peak) · value."""

    peak: Array
    total: Array
    values: Array

    @classmethod
    def start(cls, q: Array) -> "_Softmax":
        values = jnp.zeros_like(q, at_least_float32(q.dtype))
        return cls(values[..., :1] + jnp.finfo(values.dtype).min, values[..., :1], values)

    def absorb(self, q: Array, k: Array, v: Array, scoring: Scoring) -> "_Softmax":
        scores = scoring.hide(scoring.scores(products(q, k)))
        peak = jnp.maximum(self.peak, lax.stop_gradient(scores).max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = fade * self.total + weights.sum(axis=-1, keepdims=True)
        return _Softmax(peak, total, fade * self.values + mix(scoring.drop(weights), v))

    @property
    def out(self) -> Array:
        return self.values * (1 / jnp.where(self.total == 0, 1, self.total))


class _Forward:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def begin(self, row: Tile) -> tuple[Array, _Softmax]:
        q = self.grid.query_tile(self.grid.q, row)
        return q, _Softmax.start(q)

    def visit(self, q: Array, softmax: _Softmax, at: Tile) -> tuple[_Softmax, Arrays]:
        grid = self.grid
        k, v = grid.key_tile(grid.k, at), grid.key_tile(grid.v, at)
        return softmax.absorb(q, k, v, grid.score_tile(grid.scoring, at)), ()

    def corners(self, at: Tile) -> list[tuple[Any, ...]]:
        return []

    def finish(self, softmax: _Softmax) -> Arrays:
        return softmax.out, softmax.peak, softmax.total

    def run(self, dtype: Any) -> Arrays:
        """The output in `dtype`, and each query's peak and total [batch, T, heads, 1]."""
        q = self.grid.call.q
        zeros = jnp.zeros_like(q[..., :1], at_least_float32(q.dtype))
        return self.grid.sweep(self, (jnp.zeros_like(q, dtype), zeros, zeros))[0]


def forward_on(grid: Grid) -> tuple[Array, Array]:
    out, peak, total = _Forward(grid).run(grid.q.dtype)
    return out, (peak + jnp.log(total))[..., 0]


class _Backward:
    """Makes each tile's weights again, as exp(score - peak) · share, and pulls the cotangent back through them."""

    def __init__(self, grid: Grid, out: Array, d_out: Array, peak: Array, share: Array | None) -> None:
        self.grid, self.per_query = grid, jax.tree.map(grid.pad_queries, (out, d_out, peak, share))
        self.learned = [tiles.pad_like_scores(x, grid.queries, grid.keys) for x in _learned(grid.call)]
        # Padding to whole tiles may have added a leaf, so they are found by name.
        paths = [path for path, _ in jax.tree.leaves_with_path(grid.call.scoring)]
        self.paths = [paths[index] for index in grid.call.learned]

    def begin(self, row: Tile) -> tuple[Arrays, Array]:
        tiles_of = jax.tree.map(lambda x: self.grid.query_tile(x, row), (self.grid.q, *self.per_query))
        q, out, d_out, peak, share = tiles_of
        mean = (widened(d_out) * widened(out)).sum(axis=-1, keepdims=True)
        return (q, d_out, peak, share, mean), jnp.zeros_like(q, peak.dtype)

    def visit(self, inputs: Arrays, dq: Array, at: Tile) -> tuple[Array, Arrays]:
        grid, (q, d_out, peak, share, mean) = self.grid, inputs
        k, v, scoring = grid.key_tile(grid.k, at), grid.key_tile(grid.v, at), grid.score_tile(grid.scoring, at)

        def scores_of(products: Array, *learned: Array) -> Array:
            given = dict(zip(self.paths, learned, strict=True))
            return jax.tree.map_with_path(given.get, scoring).scores(products)

        scores, pull_back = jax.vjp(scores_of, products(q, k), *map(widened, grid.score_tile(self.learned, at)))
        weights = jnp.exp(jnp.minimum(scoring.hide(scores) - peak, 0))
        weights = weights if share is None else weights * share
        d_products, *d_learned = pull_back(weights * (scoring.drop(products(d_out, v)) - mean))
        if q.dtype == jnp.float16:  # A small weight times a small cotangent would round to zero.
            q, k, d_out = widened(q), widened(k), widened(d_out)
        dk, dv = unmix(q, d_products, k.shape[1]), unmix(d_out, scoring.drop(weights), k.shape[1])
        return dq + mix(d_products, k), (dk, dv, *d_learned)

    def corners(self, at: Tile) -> list[tuple[Any, ...]]:
        of_keys = (at.batch, at.heads // self.grid.group, 0, at.keys)
        return [of_keys, of_keys, *(tiles.corner(x, at) for x in self.learned)]

    def finish(self, dq: Array) -> Arrays:
        return (dq,)

    def run(self) -> Arrays:
        call, (batch, keys, kv_heads, width) = self.grid.call, self.grid.call.k.shape
        # Keys run along the last axis here, so that no product has to transpose a whole tile of scores.
        zeros = jnp.zeros((batch, kv_heads, width, self.grid.keys), at_least_float32(call.k.dtype))
        totals = (zeros, zeros, *(jnp.zeros_like(widened(x)) for x in self.learned))
        (dq,), totals = self.grid.sweep(self, (jnp.zeros_like(call.q),), totals)
        dk, dv = (x[..., :keys].transpose(0, 3, 1, 2).astype(call.k.dtype) for x in totals[:2])
        pairs = zip(totals[2:], _learned(call), strict=True)
        return dq, dk, dv, *(total[:, :, : x.shape[2], : x.shape[3]].astype(x.dtype) for total, x in pairs)


def _learned(call: Call) -> list[Array]:
    return [jax.tree.leaves(call.scoring)[index] for index in call.learned]


def backward_on(grid: Grid, out: Array, logsumexp: Array, d_out: Array) -> Arrays:
    peak, share = jnp.where(logsumexp == -jnp.inf, 0, logsumexp)[..., None], None

    def summed_again() -> Arrays:
        out, peak, total = _Forward(grid).run(logsumexp.dtype)
        return out, peak, 1 / jnp.where(total == 0, 1, total)

    if grid.call.learned and is_narrow(out.dtype):
        # A bias's gradient is a small difference from d_out · out, so the output's rounding would double its error.
        out, peak, share = summed_again()
    elif grid.call.scoring.bias is not None:
        # Where a bias such as -1e9 covers a whole row, the logsumexp is too coarse to tell how many keys share it.
        saved = widened(out), peak, jnp.ones_like(peak)
        is_coarse = jnp.abs(peak).max() > 256
        out, peak, share = summed_again() if grid.fixed_loops else lax.cond(is_coarse, summed_again, lambda: saved)
    return _Backward(grid, out, d_out, peak, share).run()


def _grid(call: Call, target: Target) -> Grid:
    return Grid(call, tiles.tile_size(call, target), fixed_loops=target.platform != "cpu")


KERNEL = Kernel(
    "tiled",
    forward=lambda call, target: forward_on(_grid(call, target)),
    backward=lambda call, target, *saved: backward_on(_grid(call, target), *saved),
)


def differentiable(q: Array, k: Array, v: Array, scoring: Scoring) -> Array:
    """The same attention in plain JAX, which can be differentiated to any order in memory linear in the length."""
    call = Call(*jax.tree.map(widened, (q, k, v, scoring)))  # Their cotangents are summed over tiles.
    sparse = scoring.window is not None or scoring.key_segment is not None
    grid = Grid(call, size := tiles.with_side(call, 256 if sparse else 512))

    def split(x: Array, axis: int, tile: int) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:axis], x.shape[axis] // tile, tile, *x.shape[axis + 1 :]), axis, 0)

    def scan_tiles(step: Any, state: Any, arrays: Any, scoring: Scoring, axis: int) -> Any:
        # The scoring goes in as scanned inputs where it can: slicing it would make a whole cotangent for every tile.
        leaves, tree = jax.tree.flatten(scoring)
        pieces = [None if x.shape[axis] == 1 else split(x, axis, size[axis]) for x in leaves]

        @jax.checkpoint
        def body(state: Any, inputs: Any) -> Any:
            sliced = [whole if x is None else x for whole, x in zip(leaves, inputs[1], strict=True)]
            return step(state, *inputs[0], jax.tree.unflatten(tree, sliced))

        return lax.scan(body, state, (arrays, pieces))

    rows = split(heads_first(grid.q), 2, size.queries)
    keys, values = (split(heads_first(x), 2, size.keys) for x in (grid.k, grid.v))

    def row(_: None, q_tile: Array, needed: Array, scoring: Scoring) -> tuple[None, Array]:
        def step(softmax: _Softmax, k: Array, v: Array, need: Array, scoring: Scoring) -> tuple[_Softmax, None]:
            return lax.cond(need, lambda: softmax.absorb(q_tile, k, v, scoring), lambda: softmax), None

        start = layouts.varying(_Softmax.start(q_tile), keys, values, scoring)
        softmax, _ = scan_tiles(step, start, (keys, values, needed), scoring, 3)
        return None, heads_first(softmax.out).astype(q.dtype)

    needed = tiles.needed(grid.scoring, size).any(axis=0)
    out = jnp.moveaxis(scan_tiles(row, None, (rows, needed), grid.scoring, 2)[1], 0, 1)
    return out.reshape(out.shape[0], grid.queries, *out.shape[3:])[:, : q.shape[1]]
