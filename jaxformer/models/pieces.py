"""A batch in pieces that stay in a CPU's cache, which spares it the page faults of large scratch arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxformer._core import cpu_tuning


def rows_per_piece(shape: tuple[int, ...]) -> int | None:
    """For activations [*batch, length, width]. None where pieces would gain nothing."""
    if len(shape) != 3 or not all(isinstance(size, int) for size in shape):
        return None
    batch, length, _ = shape
    least = math.ceil(cpu_tuning.PIECE_TOKENS / max(length, 1))
    if math.prod(shape) < cpu_tuning.LEAST_TO_CUT:
        return None
    return next((rows for rows in range(least, min(4 * least, batch // 2) + 1) if batch % rows == 0), None)


def in_pieces(fn: Callable[[Any, Any], Array], shared: Any, per_row: Any, rows: int) -> Array:
    """`fn(shared, per_row)`, which must treat each row alone. Leaves of `per_row` lead with the batch, or with 1.

    Derivatives take the whole batch, since the pieces' saved activations would only be copied together again.
    """

    def piece_by_piece(shared: Any, per_row: Any) -> Array:
        leaves, tree = jax.tree.flatten(per_row)
        cut = [None if len(x) == 1 else x.reshape(-1, rows, *x.shape[1:]) for x in leaves]

        def one(piece: list[Any]) -> Array:
            arrays = [for_all if part is None else part for for_all, part in zip(leaves, piece, strict=True)]
            return fn(shared, jax.tree.unflatten(tree, arrays))

        out = lax.map(one, cut)
        return out.reshape(-1, *out.shape[2:])

    leaves, tree = jax.tree.flatten((shared, per_row))

    @jax.custom_jvp
    def run(*leaves: Array) -> Array:
        return cpu_tuning.on_cpu(piece_by_piece, fn, *jax.tree.unflatten(tree, leaves))

    def derivative(leaves: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        moving = [index for index, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def whole(*values: Array) -> Array:
            given = dict(zip(moving, values, strict=True))
            return fn(*jax.tree.unflatten(tree, [given.get(index, x) for index, x in enumerate(leaves)]))

        return jax.jvp(whole, [leaves[index] for index in moving], [tangents[index] for index in moving])

    run.defjvp(derivative, symbolic_zeros=True)
    return run(*leaves)
