"""`summary`: params as a table."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxformer._core import parts
from jaxformer._core.parts import as_shapes


class _Row(NamedTuple):
    path: tuple[str, ...]
    part: str
    shape: str
    weights: int
    bytes: int


def _rows(node: Any, owner: str = "") -> Iterator[_Row]:
    if jax.tree_util.all_leaves([node]):
        if not (hasattr(node, "dtype") or isinstance(node, int | float | complex)):  # Such as an activation.
            return
        x = node if hasattr(node, "dtype") else jnp.asarray(node)
        yield _Row((), owner, as_shapes(x), math.prod(x.shape), math.prod(x.shape) * x.dtype.itemsize)
        return
    names, children, _ = parts.one_level(node)
    tables = [list(_rows(child, type(node).__name__)) for child in children]
    copies = 1
    if type(node) in (tuple, list) and len(tables) > 1 and all(table == tables[0] for table in tables):
        names, tables, copies = ["*"], tables[:1], len(tables)
    for name, table in zip(names, tables, strict=True):
        for row in table:
            shape = row.shape if copies == 1 else f"{copies} × {row.shape}"
            yield _Row((name, *row.path), row.part, shape, row.weights * copies, row.bytes * copies)


def summary(params: Any) -> str:
    """List a model's parameters as a table, with their paths, shapes and sizes.

    Each row is one array. It gives the array's path, the class of the part that holds it, its dtype and shape, its
    number of elements and its bytes. The last row has the totals. You can pass the paths to `modify`.

    When all the layers of a looped stack are alike, they share rows, with `*` in place of the layer's number. The count
    is of stored numbers, so two 4-bit weights count as one.

    Args:
        params: Any pytree of arrays, or of their shapes from `jax.eval_shape`.

    Returns:
        The table as a string, ready to print.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> print(jf.summary(jf.init_linear(jax.random.key(0), 100, 20)))
        path    part    shape             count  bytes
        kernel  Linear  float32[100, 20]  2,000  8,000
        bias    Linear  float32[20]          20     80
        total                             2,020  8,080
    """
    rows = list(_rows(params))
    rows.append(_Row(("total",), "", "", sum(row.weights for row in rows), sum(row.bytes for row in rows)))
    cells = [("path", "part", "shape", "count", "bytes")]
    cells += [(".".join(row.path), row.part, row.shape, f"{row.weights:,}", f"{row.bytes:,}") for row in rows]
    return as_table(cells, "<<<>>")


def as_table(cells: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True))
        for line in cells
    )
