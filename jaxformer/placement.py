"""Shardings read from array types. Off a mesh with Explicit axes, these helpers change nothing."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec


def mesh_of(*arrays: Any) -> Any:
    """The abstract mesh in force, or else the one that the arrays live on. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def spec(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the Explicit mesh axes that it is split over, or None."""
    parts = tuple(jax.typeof(x).sharding.spec)
    return parts + (None,) * (x.ndim - len(parts))


def sharding(parts: Sequence[Any], *arrays: Any) -> NamedSharding | None:
    """An `out_sharding` for an operation on `arrays`."""
    mesh = mesh_of(*arrays)
    return NamedSharding(mesh, PartitionSpec(*parts)) if mesh.explicit_axes else None


def place(x: Array, parts: Sequence[Any], *neighbours: Any) -> Array:
    """`x` resharded to `parts`. Its axes of size 1 stay whole, so that it can still be broadcast."""
    parts = tuple(None if size == 1 else part for part, size in zip(parts, x.shape, strict=True))
    return x if parts == spec(x) else jax.sharding.reshard(x, sharding(parts, x, *neighbours))


def like(x: Array, other: Array) -> Array:
    """`x` with the rank and sharding of `other`, against whose last axes it broadcasts."""
    return place(x.reshape((1,) * (other.ndim - x.ndim) + x.shape), spec(other), other)


def varying(tree: Any, *others: Any) -> Any:
    """Inside `shard_map`, mark the leaves of `tree` as varying over each mesh axis that any leaf given varies over.

    Loop carries and the operands of a primitive must agree in this.
    """

    def axes(x: Any) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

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
        carry = tree.unflatten(varying(place(x, spec(to)), to) for x, to in zip(leaves, types, strict=True))
    return carry
