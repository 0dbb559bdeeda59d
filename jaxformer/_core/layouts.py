"""Shardings read from array types. Off a mesh, these helpers change nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxformer._core.axes import Axes, map_with_axes
from jaxformer._core.parts import Part
from jaxformer._core.static_leaves import is_array_type


def _type(x: Any) -> Any:
    return x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def mesh_of(*arrays: Any) -> Any:
    """The abstract mesh in force, or else the one that the arrays live on. It may be empty."""
    leaves = [x for x in jax.tree.leaves(arrays) if is_array_type(type(x))]
    meshes = [jax.sharding.get_abstract_mesh(), *(_type(x).sharding.mesh for x in leaves)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def spec(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the Explicit mesh axes that it is split over, or None."""
    parts = tuple(_type(x).sharding.spec)
    return parts + (None,) * (x.ndim - len(parts))


def names(part: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a spec, or in several."""
    return tuple(jax.tree.leaves(part))


def ways(part: Any, *arrays: Any) -> int:
    """Into how many pieces one entry of a spec cuts its axis."""
    return math.prod(mesh_of(*arrays).shape[name] for name in names(part))


def sharding(parts: Sequence[Any], *arrays: Any) -> NamedSharding | None:
    """An `out_sharding` for an operation on `arrays`."""
    mesh = mesh_of(*arrays)
    return NamedSharding(mesh, PartitionSpec(*parts)) if mesh.explicit_axes else None


def _fitting(parts: Sequence[Any], x: Array) -> PartitionSpec:
    parts = (*parts, *[None] * (x.ndim - len(parts)))
    return PartitionSpec(*(None if size == 1 else part for part, size in zip(parts, x.shape, strict=True)))


def place(x: Array, parts: Sequence[Any], *neighbours: Any) -> Array:
    """`x` resharded to `parts`. Its axes of size 1 stay whole, so that it can still be broadcast."""
    parts = tuple(_fitting(parts, x))
    return x if parts == spec(x) else jax.sharding.reshard(x, sharding(parts, x, *neighbours))


def like(x: Array, other: Array) -> Array:
    """`x` with the rank and sharding of `other`, against whose last axes it broadcasts."""
    if x.ndim < other.ndim:
        x = x.reshape((1,) * (other.ndim - x.ndim) + x.shape)
    return place(x, spec(other), other)


def whole_rows(x: Array) -> Array:
    """`x` with its last axis whole, and the others split as they are."""
    return place(x, spec(x)[:-1])


def merge_leading(x: Array, count: int) -> Array:
    """`x` with its first `count` axes as one, which is split over all the mesh axes that they were."""
    parts = spec(x)
    layout = sharding((names(parts[:count]) or None, *parts[count:]), x) if any(parts[1:count]) else None
    return jax.numpy.reshape(x, (math.prod(x.shape[:count]), *x.shape[count:]), out_sharding=layout)


def split_leading(x: Array, shape: tuple[int, ...], parts: Sequence[Any]) -> Array:
    """The inverse of `merge_leading`, for axes that had this shape and were split as `parts`."""
    layout = sharding((*parts, *spec(x)[1:]), x) if any(parts[1:]) else None
    return jax.numpy.reshape(x, (*shape, *x.shape[1:]), out_sharding=layout)


def keep_whole(x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    """Under Auto axes, tell the compiler not to split these axes of `x`, counted from the end.

    Otherwise the way that FSDP stores a weight spreads to the activations, and their batch is gathered to make room.
    """
    mesh = mesh_of(x)
    return _constrained(x, axes) if mesh.auto_axes and not mesh.explicit_axes else x


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _constrained(x: Array, whole_axes: tuple[int, ...]) -> Array:
    parts = [None if axis in whole_axes else PartitionSpec.UNCONSTRAINED for axis in range(-x.ndim, 0)]
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh_of(x), PartitionSpec(*parts)))


def as_stream(h: Array, x: Array) -> Array:
    """`h` laid out like the residual stream `x`."""
    return keep_whole(like(h, x))


def gathered(x: Array, *neighbours: Any) -> Array:
    """`x` whole on every device."""
    return keep_whole(place(x, (None,) * x.ndim, *neighbours), tuple(range(-x.ndim, 0)))


def rows_of(table: Array, ids: Array) -> Array:
    """The rows of a table, laid out like `ids`, with zeros for an id outside it."""
    out_sharding = sharding((*spec(ids), None), ids, table)
    rows = gathered(table, ids).at[ids]
    return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=out_sharding)


def take(x: Array, indices: Array, axis: int) -> Array:
    """The entries at `indices` along an axis, or the last for those past its end. Only earlier axes may be split."""
    return x.at[(slice(None),) * axis + (indices,)].get(mode="clip", out_sharding=sharding(spec(x)[:axis], x))


def take_by_row(x: Array, order: Array) -> Array:
    """The entries of `x` [*batch, n, …] in each row's `order` [*batch, m]."""
    rows = spec(order)[:-1]
    x = place(x, (*rows, *spec(x)[len(rows) :]), order)

    def take(x: Array, order: Array) -> Array:
        if order.ndim > 1:
            return jax.vmap(take)(x, order)
        # Under a user's `vmap` over a split batch, JAX must be told the result's sharding.
        return x.at[order].get(out_sharding=sharding(spec(x), x))

    return per_device(take, (x, order), (spec(x), rows), spec(x))


def without_fsdp(params: Any) -> Any:
    """Under Auto axes, a block's kernels gathered along their FSDP axis. `linear` sees to Explicit axes."""

    def gather(path: Any, x: Array, axes: Axes) -> Array:
        meanings = axes.meanings or ()
        return (
            keep_whole(x, (meanings.index("embed") - len(meanings),))
            if len(meanings) > 1 and "embed" in meanings
            else x
        )

    return map_with_axes(gather, params, by_name=False) if mesh_of(params).auto_axes else params


def for_plain_jax(plain_part: Any, h: Array) -> tuple[Any, Array]:
    """A part in plain JAX and its input, laid out so that plain JAX code can multiply them under Explicit axes.

    The input's last axis is whole, and no weight is split over a mesh axis that the tokens are split over.
    """
    if not mesh_of(plain_part, h).explicit_axes:
        return plain_part, h

    def is_inner_part(node: Any) -> bool:  # Its turn comes when it is applied.
        return isinstance(node, Part) and node is not plain_part

    return beside_tokens(plain_part, h, is_inner_part), whole_rows(h)


def beside_tokens(weights: Any, h: Array, is_left_alone: Callable[[Any], bool] | None = None) -> Any:
    """`weights`, gathered along the mesh axes that the tokens `h` are split over."""
    taken = set(names(spec(h)[:-1]))

    def fit(x: Any) -> Any:
        if not isinstance(x, Array):
            return x
        return place(x, [None if taken.intersection(names(part)) else part for part in spec(x)], h)

    return jax.tree.map(fit, weights, is_leaf=is_left_alone)


def per_device(
    fn: Callable[..., Any], args: tuple[Any, ...], parts: tuple[Any, ...], out: Any,
    *, every_axis: bool = False, is_plain_jax: bool = False,
) -> Any:  # fmt: skip
    """`fn` on each device's share of `args`, split over the mesh's Explicit axes, or with `every_axis` over all.

    `parts` says how to split each argument, a whole pytree alike, and `out` how the results are split. A list as `out`
    says so for each result. With `is_plain_jax`, a loop in `fn` need not say over which axes its carry varies.
    """
    mesh = mesh_of(args)
    axes = {*mesh.explicit_axes, *(mesh.auto_axes if every_axis else ())}
    if not axes:
        return fn(*args)

    def explicit(part: Any) -> Any:
        kept = tuple(name for name in names(part) if name in mesh.explicit_axes)
        return kept[0] if len(kept) == 1 else kept or None

    specs = tuple(jax.tree.map(functools.partial(_fitting, split), arg) for arg, split in zip(args, parts, strict=True))
    args = jax.tree.map(lambda x, to: place(x, tuple(map(explicit, to)), args), args, specs)
    if mesh.manual_axes and not every_axis:  # JAX cannot lower the gradient of one shard_map inside another.
        return fn(*args)
    manual = axes if mesh.auto_axes or mesh.manual_axes else set()  # All but those that an enclosing vmap runs over.
    try:
        jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=(), axis_names=manual)()
    except ValueError:  # That vmap has taken them all.
        return fn(*args)
    out_specs = [PartitionSpec(*x) for x in out] if isinstance(out, list) else PartitionSpec(*out)
    on_each = jax.shard_map(
        fn, mesh=mesh, in_specs=specs, out_specs=out_specs, axis_names=manual, check_vma=not is_plain_jax
    )
    return on_each(*args)


def varying(tree: Any, *others: Any) -> Any:
    """Inside `shard_map`, mark the leaves of `tree` as varying over each mesh axis that any leaf given varies over.

    Loop carries and the operands of a primitive must agree in this.
    """

    def axes(x: Any) -> frozenset[str]:
        return _type(x).manual_axis_type.varying

    union = frozenset[str]().union(*map(axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(union - axes(x)), to="varying") if union else x, tree)


def carry_for(body: Any, carry: Any) -> Any:
    """`carry`, given the shardings that `body(carry)` returns: a loop's carry must keep its type."""
    mesh = mesh_of(carry)
    if not (mesh.explicit_axes or mesh.manual_axes):
        return carry
    for _ in range(2):  # A sharding can take a second pass to reach every leaf.
        types = jax.make_jaxpr(body)(carry).out_avals
        leaves, tree = jax.tree.flatten(carry)
        carry = jax.tree.unflatten(tree, [varying(place(x, spec(to)), to) for x, to in zip(leaves, types, strict=True)])
    return carry
