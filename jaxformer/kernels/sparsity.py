"""Where a mask's rule lets anything through, so that tiles of any size can be skipped wherever they lie."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import layouts
from jaxformer.kernels.functions import At, UserFunction


class Sparsity(NamedTuple):
    """The scores are cut into square blocks. The arrays broadcast against the scores, as those of a `Scoring` do."""

    query_block: Array
    key_block: Array
    # Two more axes: entry [i, j] counts the blocks before row i and column j in which some head sees a key.
    counts: Array

    def any_between(self, rows: tuple[Array, Array], columns: tuple[Array, Array]) -> Array:
        """[batch or 1, m, n]: whether a key is seen from the first to the last of these rows and columns of blocks."""
        (top, bottom), (left, right) = rows, columns
        batch = jnp.arange(len(self.counts), dtype=jnp.int32)[:, None, None]

        def count(row: Array, column: Array) -> Array:
            return self.counts[batch, 0, 0, 0, row, column]

        return count(bottom + 1, right + 1) - count(top, right + 1) - count(bottom + 1, left) + count(top, left) > 0


def find(rule: UserFunction, at: At, batch_layout: tuple) -> Sparsity | None:
    """Asks the rule about every pair, a row of blocks at a time. None where the scores are too few to tile."""
    queries, keys = at.query.shape[-2], at.key.shape[-1]
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries <= 8 or max(queries, keys) <= 128:
        return None
    side = max(64, 2 ** math.ceil(math.log2(max(queries, keys) / 1024)))  # At most 1,024 blocks each way.
    ones = (1,) * (at.key.ndim - 2)

    def in_blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % side)], mode="edge")
        return x.reshape(*x.shape[:-1], x.shape[-1] // side, side)

    def count(rule: UserFunction, at: At) -> Array:
        key = in_blocks(at.key)
        columns, key = key.shape[-2], key.reshape(*key.shape[:-2], key.shape[-2] * side)

        def row(query: Array) -> Array:
            seen = rule(at._replace(query=query[..., None], key=key))
            seen = seen.reshape((1,) * (key.ndim - seen.ndim) + seen.shape).any(axis=(-3, -2), keepdims=True)
            seen = jnp.broadcast_to(seen, (*seen.shape[:-1], columns * side))
            return seen.reshape(*seen.shape[:-1], columns, side).any(axis=-1)

        seen = jnp.moveaxis(lax.map(row, jnp.moveaxis(in_blocks(at.query[..., 0]), -2, 0)), 0, -2)[..., None, :, :]
        seen = jnp.pad(seen.astype(jnp.int32), [(0, 0)] * key.ndim + [(1, 0), (1, 0)])
        counts = seen.cumsum(axis=-1, dtype=jnp.int32).cumsum(axis=-2, dtype=jnp.int32)
        return counts + 0 * at.batch[..., None, None] if any(batch_layout) else counts  # A share for each device.

    return Sparsity(
        (jnp.arange(queries, dtype=jnp.int32) // side).reshape(*ones, queries, 1),
        (jnp.arange(keys, dtype=jnp.int32) // side).reshape(*ones, 1, keys),
        layouts.per_device(count, (rule, at), (batch_layout, batch_layout), batch_layout),
    )
