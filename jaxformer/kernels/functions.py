"""Users' score and mask functions, in a form that can be applied to any tile, and the tiles that a rule hides."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxformer._core import callables, layouts
from jaxformer._core.dtypes import widened


class At(NamedTuple):
    """The indices of a tile of scores, as a score function or a rule gets them. Each broadcasts against the scores."""

    batch: Any  # The row's flat index.
    head: Any  # The query head.
    query: Any  # Positions.
    key: Any
    data: tuple[Any, Any] | None = None  # Of the queries and of the keys, in a call with `data=`.

    @property
    def query_data(self) -> Any:
        """The call's `data=` at each score's query."""
        if self.data is None:
            raise _NoDataError("query_data")
        return self.data[0]

    @property
    def key_data(self) -> Any:
        """The call's `data=` at each score's key."""
        if self.data is None:
            raise _NoDataError("key_data")
        return self.data[1]


class _NoDataError(AttributeError):
    def __init__(self, field: str) -> None:
        super().__init__(f"at.{field} is only for the score function of a call with data=, as in site.attend(…, data=)")


def _map_data(fn: Callable[[Array], Any], at: At) -> At:
    return at._replace(data=jax.tree.map(fn, at.data))


class UserFunction(struct.PyTreeNode):
    """A user's function, apart from its arrays.

    Each array has one leading axis for each axis of the scores, so it is cut and sharded like any other in a
    `Scoring`. Those axes have size 1, except for a batch axis into which `vmap` has folded its own.
    """

    arrays: tuple[Array, ...]
    make: Callable[..., Any] = struct.field(pytree_node=False)
    is_finite: bool = struct.field(pytree_node=False)  # Known to be so at hidden pairs too.

    @classmethod
    def of(cls, fn: Any, rank: int) -> Self:
        arrays, make = callables.take_apart(fn)
        # Their gradients are sums over tokens.
        shaped = tuple(widened(layouts.gathered(x)).reshape((1,) * rank + x.shape) for x in arrays)
        return cls(shaped, make, getattr(fn, "finite_everywhere", False))

    def __call__(self, *args: Any) -> Array:
        if self.differs_by_row:
            return _row_by_row(UserFunction.__call__, self, *args)
        rank = args[-1].key.ndim
        return jnp.asarray(self.make([x.reshape(x.shape[rank:]) for x in self.arrays])(*args))

    @property
    def differs_by_row(self) -> bool:
        return any(x.shape[0] != 1 for x in self.arrays)

    @property
    def may_learn(self) -> bool:
        return any(jnp.issubdtype(x.dtype, jnp.floating) for x in self.arrays)


def _row_by_row(fn: Callable[..., Array], *args: Any) -> Array:
    """`fn` on each row as a batch of one. The last argument is `at`."""
    rank = args[-1].key.ndim

    def of_one_row(*row: Any) -> Array:
        out = fn(*jax.tree.map(lambda x: x[None], row))
        return out.reshape((1,) * (rank - out.ndim) + out.shape)[0]

    axes = jax.tree.map(lambda x: None if len(x) == 1 else 0, args)
    return jax.vmap(of_one_row, axes)(*jax.tree.map(lambda x: x[0] if len(x) == 1 else x, args))


def read_score(name: str, fn: Any, at: At, dtype: Any) -> UserFunction:
    if hasattr(fn, "check_heads"):  # An index past a table's end would be clamped, silently.
        fn.check_heads(at.head.shape[-3])
    function, out, shape = _tried(name, "score(scores, at)", fn, at, dtype)
    if out.shape != shape:
        raise ValueError(f"{name} must return the shape of its input. Given shape {shape}, it returned {out.shape}")
    if not jnp.issubdtype(out.dtype, jnp.floating):
        raise TypeError(f"{name} must return floating-point scores, got dtype {out.dtype}. A mask goes in Mask(rule=)")
    return function


def read_rule(fn: Any, at: At) -> UserFunction:
    function, out, shape = _tried("mask.rule", "rule(at)", fn, at)
    if out.dtype != bool:
        raise TypeError(f"mask.rule must return booleans, with True where the key is seen; got dtype {out.dtype}")
    if out.ndim > len(shape) or any(n not in (1, m) for n, m in zip(out.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"mask.rule must return a shape that broadcasts to the scores' {shape}, got {out.shape}")
    return function


def _tried(name: str, call: str, fn: Any, at: At, *dtype: Any) -> tuple[UserFunction, Any, tuple[int, ...]]:
    """The function, the type of its result for a made-up tile, and that tile's shape."""
    if not callable(fn):
        raise TypeError(f"{name} must be a function {call}, got {type(fn).__name__}")
    rank, shape = at.key.ndim, (2, 3, 5, 7)
    function = UserFunction.of(fn, rank)
    arrays = [jax.ShapeDtypeStruct(x.shape[rank:], x.dtype) for x in function.arrays]

    def traced(shape: tuple[int, ...]) -> Any:
        tile = _made_up_at(at, shape)
        scores = [jax.ShapeDtypeStruct(shape, x) for x in dtype]
        try:
            return jax.make_jaxpr(lambda arrays, *args: function.make(arrays)(*args), return_shape=True)(
                arrays, *scores, tile
            )
        except _NoDataError as error:
            raise ValueError(f"{name} reads data that it was not given: {error}") from error
        except (TypeError, ValueError, IndexError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"{name} is called as {call} on tiles of any shape, so it must work element by element and take "
                f"every index from `at`. On scores of shape {shape} it raised: {error}"
            ) from error

    jaxpr, out = traced(shape)
    if not isinstance(out, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} must return one array, got {type(out).__name__}")
    if any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
        raise TypeError(
            f"{name} uses a traced array that jaxformer cannot find, such as one held by an object that is not a "
            f"pytree. Make the array an argument, and pass jax.tree_util.Partial(fn, array)"
        )
    if out.shape == shape or not dtype:
        traced(())  # What works along an axis fails here.
    return function, out, shape


def _made_up_at(at: At, shape: tuple[int, ...]) -> At:
    """The types of `at` for a tile of this shape: [batch, heads, T, S], or a single score."""

    def along(axes: tuple[int, ...], tree: Any) -> Any:
        sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes, x.dtype), tree)

    data = None if at.data is None else (along((0, 1, 2), at.query_data), along((0, 1, 3), at.key_data))
    return At(along((0,), at.batch), along((1,), at.head), along((2,), at.query), along((3,), at.key), data)


def apply_scores(functions: tuple[UserFunction, ...], scores: Array, at: At, allowed: Array | None) -> Array:
    """Each function in turn. What one makes of a hidden pair, such as log(query - key), reaches no derivative."""
    for function in functions:
        if allowed is None or function.is_finite or scores.size == 0:  # The guard needs a pair to choose from.
            out = function(scores, at)
        elif function.differs_by_row and at.data is not None:  # One row's data may not suit another's arrays.
            out = _row_by_row(_apply_guarded, function, scores, allowed, at)
        else:
            out = _apply_guarded(function, scores, allowed, at)
        scores = out.astype(scores.dtype)
    return scores


def _apply_guarded(function: UserFunction, scores: Array, allowed: Array, at: At) -> Array:
    """The function, with no derivative passing from a hidden pair to the scores, the data or its arrays."""
    scores = jnp.where(allowed, scores, 1)
    if function.may_learn:
        function, at = _at_seen_pairs(function, at, allowed)
    else:
        at = _map_data(lambda x: jnp.where(allowed, x, lax.stop_gradient(x)), at)
    return function(scores, at)


def _at_seen_pairs(function: UserFunction, at: At, allowed: Array) -> tuple[UserFunction, At]:
    """Hidden pairs take the place of one that is seen, since 0 · NaN would spoil the gradient of an array."""
    sizes = (1,) * (at.key.ndim - allowed.ndim) + allowed.shape
    names = ["query", "key"] if sizes[-3] == 1 else ["head", "query", "key"]
    if at.data is not None or any(size != 1 for size in sizes[:-3]):
        names.insert(0, "batch")
    among = allowed  # The seen pairs that agree with all the values chosen so far.
    for name in names:
        x = getattr(at, name)
        greatest = lax.stop_gradient(jnp.where(among, x, x.min()).max())
        among, at = among & (x == greatest), at._replace(**{name: jnp.where(allowed, x, greatest)})  # type: ignore[arg-type]

    def data_at_that_pair(x: Array) -> Array:
        nonlocal among
        # Hidden pairs that keep their head take that head's data.
        axes = [axis for axis in range(-x.ndim, 0) if axis != -3 or "head" in names]
        fixed = lax.stop_gradient(x)
        greatest = jnp.where(among, fixed, jnp.nanmin(fixed)).max(axes, keepdims=True)  # Padding may hold NaN.
        among = among & (fixed == greatest)
        return jnp.where(allowed, x, greatest)

    at = _map_data(data_at_that_pair, at)
    return jax.tree.map(lambda x: jnp.where(allowed.any(), x, lax.stop_gradient(x)), function), at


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
