"""Attention a tile at a time, with an online softmax (Rabe and Staats, 2021; Dao et al., 2022).

`forward` and `backward` are the quick pair, whose loops JAX cannot reverse. `differentiable` takes the same steps in
loops that it can.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import layouts
from jaxformer._core.dtypes import at_least_float32, is_narrow, widened
from jaxformer.kernels import tiles
from jaxformer.kernels.grid import Arrays, Grid, on_best_grid
from jaxformer.kernels.products import heads_first, mix, products, unmix
from jaxformer.kernels.protocol import Call, Kernel
from jaxformer.kernels.scoring import Scoring
from jaxformer.kernels.tiles import Tile

COARSE_LOGSUMEXP = 256  # Beyond this size, its rounding shows in the weights that are made from it.


def log_of_sum(peak: Array, total: Array) -> Array:
    """log(exp(peak) · total). It is -inf for a query that sees nothing, and its derivative there is 0."""
    return jnp.where(total == 0, -jnp.inf, peak + jnp.log(jnp.where(total == 0, 1, total)))


def zeros_per_query(q: Array, width: int, dtype: Any) -> Array:
    return jnp.broadcast_to(jnp.zeros_like(q[..., :1], dtype), (*q.shape[:-1], width))


class _Softmax(NamedTuple):
    """Each query's greatest score so far, and its sums of exp(score - peak) and exp(score - peak) · value."""

    peak: Array
    total: Array
    values: Array

    @classmethod
    def start(cls, q: Array, width: int) -> "_Softmax":
        values = zeros_per_query(q, width, at_least_float32(q.dtype))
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


class Forward:
    """The online softmax over a grid's keys. It can go on from what `run` gave for `earlier` keys."""

    def __init__(self, grid: Grid, earlier: Arrays | None = None) -> None:
        self.grid, self.earlier = grid, earlier

    def begin(self, row: Tile, outputs: Arrays) -> tuple[Array, _Softmax]:
        q = self.grid.query_tile(self.grid.q, row)
        if self.earlier is None:
            return q, _Softmax.start(q, self.grid.v.shape[-1])
        out, peak, total = (self.grid.query_tile(x, row) for x in outputs)
        return q, _Softmax(peak, total, out * total)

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
        q, width = self.grid.call.q, self.grid.v.shape[-1]
        zeros = zeros_per_query(q, 1, at_least_float32(q.dtype))
        return self.grid.sweep(self, self.earlier or (zeros_per_query(q, width, dtype), zeros, zeros))[0]


def forward_on(grid: Grid) -> tuple[Array, Array]:
    out, peak, total = Forward(grid).run(grid.q.dtype)
    return out, log_of_sum(peak, total)[..., 0]


class Saved(NamedTuple):
    """What the backward pass reads for each query, as [batch, T, heads, n]."""

    out: Array
    peak: Array
    share: Array | None
    d_out: Array
    d_logsumexp: Array | None


class Backward:
    """Makes each tile's weights again, as exp(score - peak) · share, and pulls the cotangent back through them.

    The queries' gradient can be added to that from `earlier` keys.
    """

    def __init__(self, grid: Grid, saved: Saved, earlier: Array | None = None) -> None:
        self.grid, self.saved, self.earlier = grid, jax.tree.map(grid.pad_queries, saved), earlier
        self.learned = [tiles.pad_like_scores(x, grid.queries, grid.keys) for x in learned_of(grid.call)]
        # Padding to whole tiles may have added a leaf, so they are found by name.
        paths = [path for path, _ in jax.tree.leaves_with_path(grid.call.scoring)]
        self.paths = [paths[index] for index in grid.call.learned]

    def begin(self, row: Tile, outputs: Arrays) -> tuple[Arrays, Array]:
        q, saved = jax.tree.map(lambda x: self.grid.query_tile(x, row), (self.grid.q, self.saved))
        out, peak, share, d_out, d_logsumexp = saved
        mean = (widened(d_out) * widened(out)).sum(axis=-1, keepdims=True)
        mean = mean if d_logsumexp is None else mean - d_logsumexp
        dq = jnp.zeros_like(q, peak.dtype) if self.earlier is None else self.grid.query_tile(outputs[0], row)
        return (q, d_out, peak, share, mean), dq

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
        call, (batch, keys, kv_heads, _) = self.grid.call, self.grid.call.k.shape
        # Keys run along the last axis here, so that no product has to transpose a whole tile of scores.
        shapes: list[tuple[int, ...]] = [(batch, kv_heads, x.shape[-1], self.grid.keys) for x in (call.k, call.v)]
        shapes += [x.shape for x in self.learned]
        totals = tuple(jnp.zeros(shape, at_least_float32(call.k.dtype)) for shape in shapes)
        (dq,), totals = self.grid.sweep(
            self, (jnp.zeros_like(call.q) if self.earlier is None else self.earlier,), totals
        )
        dk, dv = (x[..., :keys].transpose(0, 3, 1, 2).astype(call.k.dtype) for x in totals[:2])
        pairs = zip(totals[2:], learned_of(call), strict=True)
        return dq, dk, dv, *(total[:, :, : x.shape[2], : x.shape[3]].astype(x.dtype) for total, x in pairs)


def learned_of(call: Call) -> list[Array]:
    return [jax.tree.leaves(call.scoring)[index] for index in call.learned]


def settle(
    call: Call, forward: Callable[[Any], Arrays], may_branch: bool,
    out: Array, logsumexp: Array, d_out: Array, d_logsumexp: Array | None = None,
) -> Saved:  # fmt: skip
    """The forward pass's results, made again by `forward(dtype)` where their rounding would spoil a gradient."""
    peak, share = jnp.where(logsumexp == -jnp.inf, 0, logsumexp)[..., None], None

    def summed_again() -> Arrays:
        out, peak, total = forward(logsumexp.dtype)
        return out, peak, 1 / jnp.where(total == 0, 1, total)

    if call.learned and is_narrow(out.dtype):
        # A bias's gradient is a small difference from d_out · out, so the output's rounding would double its error.
        out, peak, share = summed_again()
    elif call.features() & {"bias", "score functions"}:
        # Where a bias such as -1e9 covers a whole row, the logsumexp is too coarse to tell how many keys share it.
        saved = widened(out), peak, jnp.ones_like(peak)
        is_coarse = jnp.abs(peak).max() > COARSE_LOGSUMEXP
        out, peak, share = lax.cond(is_coarse, summed_again, lambda: saved) if may_branch else summed_again()
    if d_logsumexp is not None:
        d_logsumexp = jnp.where(logsumexp == -jnp.inf, 0, d_logsumexp)[..., None]
    return Saved(out, peak, share, d_out, d_logsumexp)


def backward_on(grid: Grid, *results: Array) -> Arrays:
    return Backward(grid, settle(grid.call, Forward(grid).run, not grid.fixed_loops, *results)).run()


KERNEL = Kernel(
    "tiled",
    forward=lambda call, target: on_best_grid(forward_on, call, target),
    backward=lambda call, target, *saved: on_best_grid(lambda grid: backward_on(grid, *saved), call, target),
)


def differentiable(q: Array, k: Array, v: Array, scoring: Scoring) -> tuple[Array, Array]:
    """The same attention in plain JAX, which can be differentiated to any order in memory linear in the length."""
    call = Call(*jax.tree.map(widened, (q, k, v, scoring)))  # Their cotangents are summed over tiles.
    grid = Grid(call, size := tiles.with_side(call, 256 if scoring.is_sparse else 512))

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

    def row(_: None, q_tile: Array, needed: Array, scoring: Scoring) -> tuple[None, Arrays]:
        def step(softmax: _Softmax, k: Array, v: Array, need: Array, scoring: Scoring) -> tuple[_Softmax, None]:
            return lax.cond(need, lambda: softmax.absorb(q_tile, k, v, scoring), lambda: softmax), None

        start = layouts.varying(_Softmax.start(q_tile, v.shape[-1]), keys, values, scoring)
        softmax, _ = scan_tiles(step, start, (keys, values, needed), scoring, 3)
        return None, (softmax.out.astype(q.dtype), log_of_sum(softmax.peak, softmax.total))

    def join(x: Array) -> Array:
        x = jnp.moveaxis(heads_first(x), 0, 1)
        return x.reshape(x.shape[0], grid.queries, *x.shape[3:])[:, : q.shape[1]]

    needed = tiles.needed(grid.scoring, size).any(axis=0)
    out, logsumexp = map(join, scan_tiles(row, None, (rows, needed), grid.scoring, 2)[1])
    return out, logsumexp[..., 0]
