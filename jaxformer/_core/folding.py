"""A `vmap` of ours whose lanes can be folded into one batch, where each would otherwise copy the weights it picks."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxformer._core import layouts

_LANES = "jaxformer's lanes"


def vmap(fn: Callable[..., Any], axes: Any) -> Callable[..., Any]:
    """`jax.vmap`, for lanes that share their weights, as the beams of a search do."""
    return jax.vmap(fn, axes, axes, axis_name=_LANES)


def as_one_batch(fn: Callable[..., Array], *arrays: Array) -> Array:
    """`fn(*arrays)`, which must take any batch axes. Under that `vmap`, it runs once for all the lanes."""
    if layouts.mesh_of(arrays).manual_axes:  # Inside `shard_map`, JAX cannot gather over a `vmap`.
        return fn(*arrays)
    try:
        lane = lax.axis_index(_LANES)
    except NameError:
        return fn(*arrays)
    outputs = fn(*map(_of_all_lanes, arrays))
    return outputs.at[lane[None]].get(out_sharding=layouts.sharding(layouts.spec(outputs), outputs))[0]


def _of_all_lanes(x: Array) -> Array:
    """[lanes, *x.shape]. On JAX 0.10, `all_gather` takes only an array that is whole."""
    return layouts.place(lax.all_gather(layouts.place(x, ()), _LANES), (None, *layouts.spec(x)), x)
