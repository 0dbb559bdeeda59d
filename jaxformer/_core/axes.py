"""What each array's axes mean. That follows from the type of the part that holds it, and from that part's slot.

Linen's variables and NNX states have lost those types, so there it follows from the keys.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.core.meta import AxisMetadata

from jaxformer._core import parts
from jaxformer._core.parts import Field, Part

Meanings = tuple[str | None, ...]

# Users' own modules have names such as "conv" and "gate" too. Those of these parts are ours only within a whole part.
KNOWN_ONLY_WHOLE = (
    "LoRA", "Quantized", "Convolution", "GatedDelta", "Mamba2", "ShortConv", "LatentAttention", "SharingAttention",
    "PerLayerEmbedding", "PerLayerBlock",
)  # fmt: skip

NNX_PREFIX = "own"  # Starts the name under which an NNX module holds each array of a user's part.


class Axes(NamedTuple):
    """What is known of a leaf."""

    leading: int  # How many axes come first, of stacked layers or an ensemble.
    meanings: Meanings | None  # Of the others. None if no part has declared them.
    role: str | None = None  # That which the innermost field above it declares.
    is_role_its_own: bool = False  # That field holds just this array, and not a part with biases besides.


def axes_of(tree: Any, *, by_name: bool = True) -> list[Axes]:
    """The axes of each leaf, in the order of `jax.tree.leaves`.

    With `by_name`, dicts that lie outside our parts are read as Flax's. Dicts inside our parts are always a user's.
    """
    return list(_outside_parts(tree, [], []) if by_name else _by_type(tree, (), 0))


def map_with_axes(fn: Callable[[Any, Any, Axes], Any], tree: Any, *, by_name: bool = True) -> Any:
    """`tree` with `fn(path, leaf, axes)` in place of each leaf."""
    leaves, treedef = jax.tree.flatten_with_path(tree)
    found = axes_of(tree, by_name=by_name)
    results = [fn(path, leaf, axes) for (path, leaf), axes in zip(leaves, found, strict=True)]
    return jax.tree.unflatten(treedef, results)


def is_looped(blocks: Any) -> bool:
    """Whether `blocks` has an entry for each layer. A named tuple that can be called is one part of a user's."""
    return isinstance(blocks, tuple | list) and not callable(blocks)


def _by_type(node: Any, slot: Meanings, layer_axes: int) -> Iterator[Axes]:
    """The axes of the leaves of `node`, whose slot has these axes, and which lies under `layer_axes` of layers."""
    if _is_leaf(node):
        yield Axes(min(layer_axes, _ndim(node)), None)
        return
    fields = parts.declared(type(node)) if isinstance(node, Part) else {}
    names, children, _ = parts.one_level(node)
    for name, child in zip(names, children, strict=True):
        axes, role = (fields[name].axes, fields[name].role) if name in fields else ((), None)
        if "layers" in axes:
            found = _by_type(child, (), layer_axes + _adds_layer_axis(axes, child))
        elif axes and _is_leaf(child) and _ndim(child) >= len(axes):
            found = iter([_declared_axes(axes, slot, _ndim(child))])
        else:  # The base of a LoRA means what the LoRA does.
            found = _by_type(child, slot if axes == ("in", "out") else axes, layer_axes)
        for each in found:
            yield each if each.role or not role else each._replace(role=role, is_role_its_own=_is_leaf(child))


def _adds_layer_axis(axes: Meanings, layers: Any) -> bool:
    """Unlike layers have the axis too, but it is counted at the field that holds their kinds."""
    return "kinds" in axes or not (is_looped(layers) or isinstance(layers, parts.BUILT_IN["UnlikeLayers"]))


def _declared_axes(axes: Meanings, slot: Meanings, ndim: int) -> Axes:
    """`axes`, with "in" and "out" replaced by what they are in `slot`, if the slot says so for all of them."""
    if len(slot) == 3:  # A part stands for the kernels of all the experts.
        axes, slot = (slot[0], *axes), slot[1:]
    meanings: dict[str | None, str | None] = dict(zip(("out", "in"), reversed(slot), strict=False))
    if all(axis in meanings for axis in axes if axis in ("in", "out")):
        axes = tuple(meanings.get(axis, axis) for axis in axes)
    return Axes(ndim - len(axes), axes)


def _outside_parts(node: Any, keys: list[str], siblings: list[set[str]]) -> Iterator[Axes]:
    """The axes of the leaves of a node that no part of ours holds.

    `keys` lead to it through Flax's containers, and `siblings` has all the keys of each of those.
    """
    if isinstance(node, Part):
        yield from _by_type(node, (), 0)
    elif _is_leaf(node):
        role = getattr(node, "role", None) if _is_nnx(node, "Variable") else None
        yield _by_name(keys, siblings, node)._replace(role=role, is_role_its_own=True)
    else:
        has_keys = isinstance(node, Mapping) or type(node) in (tuple, list) or _is_nnx(node, "Pytree")
        names, children, _ = parts.one_level(node)
        for name, child in zip(names, children, strict=True):
            if has_keys:
                yield from _outside_parts(child, [*keys, name], [*siblings, set(names)])
            else:
                yield from _outside_parts(child, [], [])


def _by_name(keys: list[str], siblings: list[set[str]], leaf: Any) -> Axes:
    """The axes of a leaf of Flax's, found by its key and the keys above it."""
    ndim = _ndim(leaf)
    above, name = ["", "", *keys][-2:]
    beside_above, beside_leaf = [set(), set(), *siblings][-2:]
    for slot in _fields_beside(above, beside_above):
        field = parts.declared(slot.kind).get(name) if slot.kind else None
        if field and _is_for_array(field, ndim):
            return _declared_axes(field.axes, slot.axes, ndim)

    # Another part than the slot's usual one, such as experts. A dict that merely has such a key is left alone.
    ancestors = zip(keys[:-1], siblings[:-1], strict=True)
    if any(field.kind for key, beside in ancestors for field in _fields_beside(key, beside)):
        for field in _fields_beside(name, beside_leaf):
            if _is_for_array(field, ndim):
                return _declared_axes(field.axes, (), ndim)

    # What is left is a user's array, or a `Scale`, which Flax holds as a bare array in its slot.
    could_be_ours = _is_box(leaf) or any(field.kind for field in _fields_beside(name, beside_leaf))
    return Axes(min(1, ndim) if could_be_ours and _is_in_stacked_layers(keys) else 0, None)


def _is_for_array(field: Field, ndim: int) -> bool:
    return field.kind is None and 0 < len(field.axes) <= ndim


def _is_in_stacked_layers(keys: list[str]) -> bool:
    """Whether a key for layers is followed by one from inside a layer, or by unlike layers, and not by a number."""
    for outer, inner in pairwise(keys):
        for field in _fields_by_name().get(outer, []):
            if field.kind is None or not field.holds_layers:
                continue
            is_unlike = any("kinds" in other.axes for other in _fields_by_name().get(inner, []))
            if is_unlike or inner in parts.declared(field.kind) or inner.partition("_")[0] == NNX_PREFIX:
                return True
    return False


def _fields_beside(name: str, siblings: set[str]) -> list[Field]:
    """The fields that `name` may be. Many parts have a "gate" or a "value", so the keys beside it decide."""
    fields = _fields_by_name().get(name, [])
    of_whole_parts = [field for field in fields if set() < _required_fields(field.owner) <= siblings]
    of_whole_parts.sort(key=lambda field: -len(_required_fields(field.owner)))
    return of_whole_parts + [field for field in fields if _is_known_alone(name, field.owner)]


def _is_known_alone(name: str, owner: type) -> bool:
    is_extra = name == "sinks" or (owner.__name__ == "Experts" and name in parts.newer_fields(owner))
    return owner.__name__ not in KNOWN_ONLY_WHOLE and not is_extra


@functools.cache
def _required_fields(kind: type) -> set[str]:
    return {name for name, field in parts.declared(kind).items() if field.is_required}


@functools.cache
def _fields_by_name() -> dict[str, list[Field]]:
    found: dict[str, list[Field]] = {}
    for kind in parts.BUILT_IN.values():
        for name, field in parts.declared(kind).items():
            found.setdefault(name, []).append(field)
    return found


def _is_leaf(node: Any) -> bool:
    """Whether `node` is one leaf, bare or in a box."""
    return jax.tree_util.all_leaves([node]) or (_is_box(node) and len(jax.tree.leaves(node)) == 1)


def _ndim(leaf: Any) -> int:
    return len(np.shape(jax.tree.leaves(leaf)[0]))


def may_be_packed(leaf: Any) -> bool:
    """Whether `leaf` is 4-bit values, whose last axis is half as long as its meaning says."""
    return getattr(leaf, "dtype", None) == np.uint8


def _is_box(node: Any) -> bool:
    """Whether `node` is what Flax wraps a weight in."""
    return isinstance(node, AxisMetadata) or _is_nnx(node, "Variable")


def _is_nnx(node: Any, class_name: str) -> bool:
    nnx = sys.modules.get("flax.nnx")  # It is slow to import, and until it is imported none of its objects exist.
    return nnx is not None and isinstance(node, getattr(nnx, class_name))


def path_names(path: Sequence[Any]) -> list[str]:
    """A pytree path as words, which are the same for plain params and for Flax's trees."""
    words = [jax.tree_util.keystr((key,), simple=True) for key in path]
    return words[:-1] if path and path[-1] == jax.tree_util.GetAttrKey("value") else words  # Flax's box round a leaf.
