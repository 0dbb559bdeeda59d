"""What a checkpoint holds: its arrays by name, their checksums, and whether they fit the state in hand."""

import collections
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import layouts, parts
from jaxformer._core.dtypes import is_narrow
from jaxformer.models.stacked_layers import UnlikeLayers
from jaxformer.training.gradients import cast_like
from jaxformer.training.step import TrainState, with_precision

# The dtypes that Orbax cannot store. Such an array is widened, and kept under its dtype's name, as in "params.w.uint4".
_WIDER = {"uint2": "uint8", "uint4": "uint8", "float8_e4m3": "float32"}
# Starts an empty entry's key that spells the order of unlike layers, as in "order_0_1_0". Their arrays do not show it.
_ORDER = "order_"


def stored_form(state: TrainState) -> dict[str, Any]:
    """The tree that Orbax is given: the state's arrays, in dicts and lists."""
    names = collections.Counter(name_of(path) for path, _ in jax.tree.leaves_with_path(state))
    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"two arrays would both be saved as {twice[0]}: rename the key that has a dot in it")
    return _plain(state)


def _plain(node: Any) -> Any:
    """Orbax cannot take every pytree's keys, such as a `Partial`'s, nor a function or an array of size 0."""
    if jax.tree_util.all_leaves([node]):
        if _has_no_data(node):
            return None
        if wider := _WIDER.get(_dtype_name(node)):
            return {_dtype_name(node): node.astype(wider)}
        return as_words(node)
    if isinstance(node, UnlikeLayers):
        return {"kinds": _plain(node.kinds), _ORDER + "_".join(map(str, node.order)): None}
    names, children, _ = parts.one_level(node)
    if not children:
        return {} if isinstance(node, dict) else None
    if type(node) in (tuple, list):
        return [_plain(child) for child in children]
    return {name: _plain(child) for name, child in zip(names, children, strict=True)}


def _has_no_data(leaf: Any) -> bool:
    return callable(leaf) or getattr(leaf, "size", None) == 0


def _dtype_name(leaf: Any) -> str:
    return str(leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf))


def as_words(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _is_key(x: Any) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: Any) -> dict[str, Any]:
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree)}


def filled(state: TrainState, arrays: dict[str, Any]) -> TrainState:
    """`state` with its leaves taken from `arrays`, by name. Its functions and empty arrays stay."""

    def take(path: Any, like: Any) -> Any:
        if _has_no_data(like):
            return like
        if _dtype_name(like) in _WIDER:
            return arrays[f"{name_of(path)}.{like.dtype}"].astype(like.dtype)
        x = arrays[name_of(path)]
        if not _is_key(like):
            return x
        return jax.device_put(jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)), like.sharding)

    return jax.tree.map_with_path(take, state)


def checksums(tree: Any) -> dict[str, int]:
    """A 32-bit word for each array, made on its devices. It is the same however the array is split between them."""
    # One at a time: CPU processes may run independent programs in different orders, and deadlock in their collectives.
    return {name: int(_checksum(x).block_until_ready()) for name, x in by_name(tree).items()}


@jax.jit
def _checksum(x: Array) -> Array:
    """The sum, modulo 2³², of a hash of each 32-bit word with its index. A change to any one word changes it."""
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], axis=-1)
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}")
    words = lax.bitcast_convert_type(x, jnp.uint32) if x.dtype.itemsize == 8 else x.astype(jnp.uint32)
    layout = layouts.sharding(layouts.spec(words), words)
    for axis in range(words.ndim):
        stride = math.prod(words.shape[axis + 1 :]) * 0x9E3779B1 % 2**32
        words += lax.broadcasted_iota(jnp.uint32, words.shape, axis, out_sharding=layout) * jnp.uint32(stride)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's finaliser
        words = (words ^ (words >> shift)) * jnp.uint32(multiplier)
    return words.sum(dtype=jnp.uint32)


def as_in_format_2(state: TrainState, saved: Any) -> TrainState:
    """Formats 1 and 2 had no float32 copies or loss scale, and 16-bit weights had 16-bit moments."""
    dtypes = {name: x.dtype for name, x in by_name(saved).items() if is_narrow(x.dtype)}

    def as_saved(path: Any, x: Any) -> Any:
        dtype = dtypes.get(f"opt_state.{name_of(path)}" if path else "opt_state")
        return x if dtype is None or state.copies is None else x.astype(dtype)

    return state.replace(opt_state=jax.tree.map_with_path(as_saved, state.opt_state), copies=None, loss_scale=None)


def from_format_2(restored: TrainState, like: TrainState) -> TrainState:
    opt_state = cast_like(restored.opt_state, like.opt_state)
    return with_precision(restored).replace(opt_state=opt_state, loss_scale=jnp.copy(like.loss_scale))


def _layout(tree: Any) -> dict[str, str]:
    """Each array's dtype and shape. The links of an optimizer's chain that keep nothing are listed too."""

    def is_empty(node: Any) -> bool:
        return node is None or (isinstance(node, tuple | list) and not node)

    found = {}
    for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_empty):
        name = name_of(path)
        holder, _, key = name.rpartition(".")
        if is_empty(x) and name.startswith("opt_state.") and key.isdecimal():
            found[name] = "empty"
        elif is_empty(x) and re.fullmatch(rf"{_ORDER}[\d_]+", key):
            found[f"{holder}.order"] = f"({key.removeprefix(_ORDER).replace('_', ', ')})"
        elif not is_empty(x) and name.startswith(("params", "opt_state")):
            found[name] = f"{_dtype_name(x)}{list(getattr(x, 'shape', ()))}"
    return found


def misfit(saved: Any, wanted: dict[str, Any]) -> str | None:
    """How the tree that Orbax describes as `saved` differs from `wanted`, if it does. Orbax would cast silently."""
    old, new = _layout(saved), _layout(wanted)
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    if not changed:
        return None
    name = max(changed)  # One in the params, if there is one.
    what = "model" if name.startswith("params") else "optimizer"
    return f"it holds another {what}: {name} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
