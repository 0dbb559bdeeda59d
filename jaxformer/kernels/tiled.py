"""Attention a tile at a time, with an online softmax (Rabe and Staats, 2021; Dao et al., 2022).

`forward` and `backward` are the quick pair: their loops visit only the tiles that are needed, so their lengths are
known only at run time and JAX cannot reverse them. `differentiable` takes the same steps in loops that it can.
Arrays here have exactly one batch axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer import placement
from jaxformer.checks import wide
from jaxformer.kernels.dense import heads_first, mix, products, unmix
from jaxformer.kernels.facts import Facts
from jaxformer.kernels.tiles import Tile, needed, pad_axis, pad_facts, round_up, slice_facts, tile_size


class _Softmax(NamedTuple):
    """Each query's greatest score so far, and its sums of exp(score - peak) and exp(score - peak) · value."""

    peak: Array
    total: Array
    values: Array

    @classmethod
    def start(cls, q: Array) -> "_Softmax":
        values = jnp.zeros_like(q, wide(q.dtype))
        return cls(values[..., :1] + jnp.finfo(values.dtype).min, values[..., :1], values)

    def absorb(self, q: Array, k: Array, v: Array, facts: Facts) -> "_Softmax":
        scores = facts.scores(products(q, k))
        peak = jnp.maximum(self.peak, lax.stop_gradient(scores).max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = fade * self.total + weights.sum(axis=-1, keepdims=True)
        return _Softmax(peak, total, fade * self.values + mix(facts.drop(weights), v))

    @property
    def share(self) -> Array:
        return 1 / jnp.where(self.total == 0, 1, self.total)


class _Grid:
    """The tiles of one call, with its facts padded to fit them."""

    def __init__(self, q: Array, k: Array, facts: Facts, fit_cache: bool) -> None:
        self.size = size = tile_size(q, k, facts, fit_cache=fit_cache)
        self.queries, self.keys = round_up(q.shape[1], size.queries), round_up(k.shape[1], size.keys)
        self.counts = (q.shape[0] // size.batch, q.shape[2] // size.heads, self.queries // size.queries)
        self.group = q.shape[2] // k.shape[2]
        self.facts = pad_facts(facts, self.queries, self.keys)
        self.needed = needed(self.facts, size)

    def over_rows(self, step: Callable[[Tile, Any], Any], state: Any) -> Any:
        """Fold `step` over the rows of tiles."""

        def body(index: Array, state: Any) -> Any:
            at = []
            for count, size in zip(self.counts[::-1], self.size[2::-1], strict=True):
                at.append(0 if count == 1 else lax.rem(index, jnp.int32(count)) * size)
                index = lax.div(index, jnp.int32(count))
            return step(Tile(at[2], at[1], at[0], 0), state)

        rows = self.counts[0] * self.counts[1] * self.counts[2]
        return step(Tile(0, 0, 0, 0), state) if rows == 1 else lax.fori_loop(jnp.int32(0), jnp.int32(rows), body, state)

    def along_row(self, row: Tile, step: Callable[[Tile, Facts, Any], Any], state: Any) -> Any:
        """Fold `step` over one row's tiles, from the first that is needed to the last."""

        def body(index: Any, state: Any) -> Any:
            at = row._replace(keys=index * self.size.keys)
            return step(at, slice_facts(self.facts, at, self.size), state)

        count = self.keys // self.size.keys
        if count == 1:
            return body(0, state)
        need = self.needed[:, row.queries // self.size.queries]
        if self.counts[0] > 1 and need.shape[0] > 1:
            need = lax.dynamic_slice_in_dim(need, row.batch, self.size.batch)
        index = jnp.arange(count, dtype=jnp.int32)[None]
        return lax.fori_loop(jnp.where(need, index, count).min(), jnp.where(need, index + 1, 0).max(), body, state)

    def query_tile(self, x: Array, at: Tile) -> Array:
        return heads_first(_read(x, (at.batch, at.queries, at.heads), (self.size[0], self.size[2], self.size[1])))

    def key_tile(self, x: Array, at: Tile) -> Array:
        size = (self.size.batch, self.size.keys, self.size.heads // self.group)
        return heads_first(_read(x, (at.batch, at.keys, at.heads // self.group), size))


def _starts(x: Array, start: tuple[Any, ...]) -> list[Array]:
    return [jnp.int32(at) for at in start + (0,) * (x.ndim - len(start))]


def _read(x: Array, start: tuple[Any, ...], size: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(x, _starts(x, start), size + x.shape[len(size) :], allow_negative_indices=False)


def _write(x: Array, start: tuple[Any, ...], tile: Array) -> Array:
    return lax.dynamic_update_slice(x, tile.astype(x.dtype), _starts(x, start), allow_negative_indices=False)


def forward(q: Array, k: Array, v: Array, facts: Facts, *, fit_cache: bool) -> tuple[Array, Array]:
    """The output, and [batch, heads, T, 2]: each query's greatest score and the reciprocal of its softmax's sum."""
    grid, (batch, length, heads, _) = _Grid(q, k, facts, fit_cache), q.shape
    q, k, v = pad_axis(q, 1, grid.queries), pad_axis(k, 1, grid.keys), pad_axis(v, 1, grid.keys)

    def row(at: Tile, results: tuple[Array, Array]) -> tuple[Array, Array]:
        q_tile = grid.query_tile(q, at)

        def step(at: Tile, facts: Facts, softmax: _Softmax) -> _Softmax:
            return softmax.absorb(q_tile, grid.key_tile(k, at), grid.key_tile(v, at), facts)

        softmax = grid.along_row(at, step, _Softmax.start(q_tile))
        out = _write(results[0], (at.batch, at.queries, at.heads), heads_first(softmax.values * softmax.share))
        return out, _write(results[1], at[:3], jnp.concatenate([softmax.peak, softmax.share], axis=-1))

    out, stats = grid.over_rows(row, (jnp.zeros_like(q), jnp.zeros((batch, heads, grid.queries, 2), wide(q.dtype))))
    return out[:, :length], stats[:, :, :length]


def backward(
    q: Array, k: Array, v: Array, facts: Facts, out: Array, stats: Array, d_out: Array, *, fit_cache: bool
) -> tuple[Array, Array, Array]:
    """The cotangents of q, k and v. Each tile's weights are made again from `stats`."""
    grid, length, (batch, keys, kv_heads, width) = _Grid(q, k, facts, fit_cache), q.shape[1], k.shape
    q, out, d_out = (pad_axis(x, 1, grid.queries) for x in (q, out, d_out))
    k, v, stats = pad_axis(k, 1, grid.keys), pad_axis(v, 1, grid.keys), pad_axis(stats, 2, grid.queries, "edge")

    def add(total: Array, at: Tile, tile: Array) -> Array:
        start = (at.batch, at.heads // grid.group, 0, at.keys)
        return _write(total, start, _read(total, start, tile.shape) + tile)

    def row(at: Tile, grads: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        q_tile, d_tile = grid.query_tile(q, at), grid.query_tile(d_out, at)
        peak, share = jnp.split(_read(stats, at[:3], grid.size[:3]), 2, axis=-1)
        mean = (d_tile.astype(stats.dtype) * grid.query_tile(out, at).astype(stats.dtype)).sum(axis=-1, keepdims=True)

        def step(at: Tile, facts: Facts, grads: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (dq, dk, dv), k_tile = grads, grid.key_tile(k, at)
            weights = jnp.exp(jnp.minimum(facts.scores(products(q_tile, k_tile)) - peak, 0)) * share
            d_products = weights * (facts.drop(products(d_tile, grid.key_tile(v, at))) - mean) * facts.scale
            dk = add(dk, at, unmix(q_tile, d_products, k_tile.shape[1]))
            dv = add(dv, at, unmix(d_tile, facts.drop(weights), k_tile.shape[1]))
            return dq + mix(d_products, k_tile), dk, dv

        dq, dk, dv = grid.along_row(at, step, (jnp.zeros_like(q_tile, stats.dtype), *grads[1:]))
        return _write(grads[0], (at.batch, at.queries, at.heads), heads_first(dq)), dk, dv

    # Keys run along the last axis here, so that no product has to transpose a whole tile of scores.
    zeros = jnp.zeros((batch, kv_heads, width, grid.keys), stats.dtype)
    dq, *key_grads = grid.over_rows(row, (jnp.zeros_like(q), zeros, zeros))
    dk, dv = (x[..., :keys].transpose(0, 3, 1, 2).astype(k.dtype) for x in key_grads)
    return dq[:, :length], dk, dv


def differentiable(q: Array, k: Array, v: Array, facts: Facts) -> Array:
    """The same attention in plain JAX, which can be differentiated to any order in memory linear in the length."""
    grid, length = _Grid(q, k, facts, fit_cache=False), q.shape[1]
    size, needed = grid.size, grid.needed.any(axis=0)

    def split(x: Array, axis: int, tile: int) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:axis], x.shape[axis] // tile, tile, *x.shape[axis + 1 :]), axis, 0)

    def scan_tiles(step: Any, state: Any, arrays: Any, facts: Facts, axis: int) -> Any:
        # Facts go in as scanned inputs where they can: slicing them would make a whole cotangent for every tile.
        leaves, tree = jax.tree.flatten(facts)
        tiles = [None if x.shape[axis] == 1 else split(x, axis, size[axis]) for x in leaves]

        @jax.checkpoint
        def body(state: Any, inputs: Any) -> Any:
            sliced = [whole if x is None else x for whole, x in zip(leaves, inputs[1], strict=True)]
            return step(state, *inputs[0], jax.tree.unflatten(tree, sliced))

        return lax.scan(body, state, (arrays, tiles))

    q = split(heads_first(pad_axis(q, 1, grid.queries)), 2, size.queries)
    k, v = (split(heads_first(pad_axis(x, 1, grid.keys)), 2, size.keys) for x in (k, v))

    def row(_: None, q_tile: Array, needed: Array, facts: Facts) -> tuple[None, Array]:
        def step(softmax: _Softmax, k_tile: Array, v_tile: Array, need: Array, facts: Facts) -> tuple[_Softmax, None]:
            return lax.cond(need, lambda: softmax.absorb(q_tile, k_tile, v_tile, facts), lambda: softmax), None

        softmax, _ = scan_tiles(step, placement.varying(_Softmax.start(q_tile), k, v, facts), (k, v, needed), facts, 3)
        return None, heads_first(softmax.values * softmax.share).astype(q.dtype)

    out = jnp.moveaxis(scan_tiles(row, None, (q, needed), grid.facts, 2)[1], 0, 1)
    return out.reshape(out.shape[0], grid.queries, *out.shape[3:])[:, :length]
