"""Users' functions: as arguments of `jit`, and with their arrays taken out to pass through a primitive."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from flax import serialization, struct
from jax import Array
from jax.tree_util import Partial

from jaxformer._core import parts
from jaxformer._core.dtypes import widened
from jaxformer._core.snapshots import Snapshot, is_library

_JITTED: Any = type(jax.jit(abs))


def as_pytree(fn: Any) -> Any:
    """A function as a pytree, which can be an argument of `jit`. What is no function stays as it is."""
    if type(fn) is Partial and _can_change(fn.func):
        return _Changing(fn.func, *fn.args, **fn.keywords)
    if not callable(fn) or not jax.tree_util.all_leaves([fn]):
        return fn
    return _Changing(fn) if _can_change(fn) else Partial(fn)


def set_state(node: Any, state: dict[str, Any]) -> None:
    """`__setstate__` for a class that calls `as_pytree` in its `__post_init__`, which pickle would skip."""
    vars(node).update(state)
    node.__post_init__()


def _can_change(fn: Any) -> bool:
    """Whether `fn` is a dataclass or a method whose results may change while it still compares equal to itself."""
    return (_is_dataclass(fn) or isinstance(fn, types.MethodType)) and not _is_fixed(_owner(fn))


def _owner(fn: Any) -> Any:
    return fn.__self__ if isinstance(fn, types.MethodType) else fn


def _is_fixed(x: Any) -> bool:
    if _is_dataclass(x):
        is_frozen = x.__dataclass_params__.frozen and _can_be_hashed(x)
        return is_frozen and _is_fixed(tuple(_fields(x).values()))
    if type(x) is tuple:
        return all(_is_fixed(_owner(item)) for item in x)
    return x is None or jax.tree_util.all_leaves([x])  # Other pytrees, such as NNX modules, may change.


def _fields(x: Any) -> dict[str, Any]:
    return {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}


def _is_dataclass(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not isinstance(x, type)


def _can_be_hashed(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


class _Changing(Partial):
    """A `Partial` whose function is compared by what it holds at the moment when JAX flattens it."""


@dataclasses.dataclass(frozen=True, eq=False)
class _AsItIsNow:
    fn: Any
    contents: Snapshot = dataclasses.field(repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _AsItIsNow) or self.contents != other.contents:
            return False
        if _owner(self.fn) is _owner(other.fn):
            return True
        # `jit` returns the object that it was compiled with, so one that has changed since cannot stand for another.
        return Snapshot(self.fn) == Snapshot(other.fn)

    def __hash__(self) -> int:
        return hash(type(self.fn))


def _plain(fn: _Changing) -> Partial:
    return Partial(fn.func, *fn.args, **fn.keywords)


jax.tree_util.register_pytree_node(
    _Changing,
    lambda fn: ((fn.args, fn.keywords), _AsItIsNow(fn.func, Snapshot(fn.func))),
    lambda now, children: _Changing(now.fn, *children[0], **children[1]),
)
serialization.register_serialization_state(
    _Changing,
    lambda fn: serialization.to_state_dict(_plain(fn)),
    lambda fn, state: as_pytree(serialization.from_state_dict(_plain(fn), state)),
)


def classes_in(tree: Any) -> int:
    """A number that differs between pytrees of different classes.

    JAX takes two dataclasses with the same field names for equal structures, though their hashes differ. So on 0.10
    `jit` now and then runs the program of one for the other.
    """
    return hash(jax.tree.structure(tree))


@dataclasses.dataclass(frozen=True)
class _Hole:
    index: int


def take_apart(fn: Any) -> tuple[list[Array], Callable[[Sequence[Array]], Any]]:
    """The arrays that `fn` holds or closes over, and a function that makes `fn` again round others."""
    arrays: list[Array] = []

    def remove(x: Array) -> _Hole:
        arrays.append(x)
        return _Hole(len(arrays) - 1)

    hollow = _replace(fn, Array, remove, ())
    return arrays, lambda others: _replace(hollow, _Hole, lambda hole: others[hole.index], ())


class Closure(struct.PyTreeNode):
    """A user's function with its arrays as leaves, for a loop over tokens or a `shard_map`.

    Narrow floats are held in float32, so that their gradients are summed in it. The function gets its own dtypes back.
    """

    arrays: list[Array]
    dtypes: tuple[Any, ...] = struct.field(pytree_node=False)
    make: Callable[[Sequence[Array]], Any] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, fn: Any) -> Self:
        arrays, make = take_apart(fn.__wrapped__ if isinstance(fn, _JITTED) else fn)  # `jit` would hide them.
        return cls([widened(x) for x in arrays], tuple(x.dtype for x in arrays), make)

    def __call__(self, *args: Any) -> Any:
        pairs = zip(self.arrays, self.dtypes, strict=True)
        return self.make([x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs])(*args)


def _replace(node: Any, kind: type, change: Callable[[Any], Any], above: tuple[int, ...]) -> Any:
    """`node` with `change(x)` for each `x` of this kind in it.

    A user's function is always copied, with its variables as they are now: a kernel may call it only much later.
    """
    if isinstance(node, kind):
        return change(node)
    if id(node) in above:  # A function that calls itself.
        return node
    children, rebuild = _children(node)
    changed = [_replace(child, kind, change, (*above, id(node))) for child in children]
    is_users = isinstance(node, types.FunctionType) and not is_library(node.__globals__.get("__name__"))
    is_same = all(new is old for new, old in zip(changed, children, strict=True))
    return node if is_same and not is_users else rebuild(changed)


def _children(node: Any) -> tuple[list[Any], Any]:
    if isinstance(node, functools.partial):
        return [node.func, node.args, node.keywords], lambda new: functools.partial(new[0], *new[1], **new[2])
    if isinstance(node, types.MethodType):
        return [node.__func__, node.__self__], lambda new: types.MethodType(*new)
    if isinstance(node, types.FunctionType):
        return [node.__defaults__, node.__kwdefaults__, *(node.__closure__ or ())], functools.partial(_function, node)
    if isinstance(node, types.CellType):
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            return [node.cell_contents], lambda new: types.CellType(*new)
    if isinstance(node, dict) and type(node) is dict:  # JAX would sort its keys, which may not compare.
        return list(node.values()), lambda new: dict(zip(node, new, strict=True))
    if jax.tree_util.all_leaves([node]):
        return [], None
    _, children, treedef = parts.one_level(node)
    return children, treedef.unflatten


def _function(model: types.FunctionType, children: list[Any]) -> types.FunctionType:
    defaults, keyword_defaults, *cells = children
    cells = [types.CellType(*_children(cell)[0]) for cell in cells]
    fn = types.FunctionType(model.__code__, dict(model.__globals__), model.__name__, defaults, tuple(cells))
    vars(fn).update(vars(model))
    fn.__kwdefaults__ = keyword_defaults
    return fn
