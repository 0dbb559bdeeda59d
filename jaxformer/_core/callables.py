"""Users' functions: as arguments of `jit`, and with their arrays taken out to pass through a primitive."""

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax import Array
from jax.tree_util import Partial

from jaxformer._core import parts

MOST_FUNCTIONS = 32  # Programs are kept for this many of users' functions.
_SCALARS = frozenset({bool, int, float, str})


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
    contents: Any = dataclasses.field(repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _AsItIsNow) or self.contents != other.contents:
            return False
        if _owner(self.fn) is _owner(other.fn):
            return True
        # `jit` returns the object that it was compiled with, so one that has changed since cannot stand for another.
        return _contents(self.fn) == _contents(other.fn)

    def __hash__(self) -> int:
        return hash(type(self.fn))


def _plain(fn: _Changing) -> Partial:
    return Partial(fn.func, *fn.args, **fn.keywords)


jax.tree_util.register_pytree_node(
    _Changing,
    lambda fn: ((fn.args, fn.keywords), _AsItIsNow(fn.func, _contents(fn.func))),
    lambda now, children: _Changing(now.fn, *children[0], **children[1]),
)
serialization.register_serialization_state(
    _Changing,
    lambda fn: serialization.to_state_dict(_plain(fn)),
    lambda fn, state: as_pytree(serialization.from_state_dict(_plain(fn), state)),
)


def _contents(x: Any, above: tuple[int, ...] = ()) -> tuple[Any, ...]:
    """What `x` holds now, as a value that `==` can compare and that later changes to `x` do not reach."""
    if id(x) in above:  # An object that holds itself.
        return ()

    def of(*children: Any) -> tuple[Any, ...]:
        kinds = tuple(map(type, children))
        if _SCALARS.issuperset(kinds):  # Such as a table with an entry for each token, which must be quick.
            return kinds, children
        return tuple(_contents(child, (*above, id(x))) for child in children)

    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    if isinstance(x, types.MethodType):
        return x.__func__, of(x.__self__)
    if _is_dataclass(x):
        return type(x), of(_fields(x) | getattr(x, "__dict__", {}))
    if type(x) in (list, tuple):
        return type(x), of(*x)
    if isinstance(x, dict):  # JAX would sort its keys, which may not compare.
        return tuple(x), of(*x.values())
    if isinstance(x, set):
        return (frozenset(x),)
    if not jax.tree_util.all_leaves([x]):
        children, structure = jax.tree.flatten(x, is_leaf=lambda node: node is not x)
        return structure, of(*children)
    # A JAX array goes by its id, which stays unique while it is held here.
    return (type(x), x) if isinstance(x, Hashable) else (id(x), x)


_seen: set[tuple[Any, ...]] = set()  # For each program, the structures of the functions that it was compiled with.
_holders: weakref.WeakSet[Any] = weakref.WeakSet()  # The jitted functions that keep those programs.


def classes_in(tree: Any) -> int:
    """A number that differs between pytrees of different classes.

    JAX takes two dataclasses with the same field names for equal structures, though their hashes differ. So on 0.10
    `jit` now and then runs the program of one for the other.
    """
    return hash(jax.tree.structure(tree))


def jit_for(fn: Callable[..., Any], params: Any, *, donate: int | None = None, **static: Any) -> Any:
    """`fn(…, **static)` under a `bounded_jit` that only params of these classes use."""
    return _jit_for(fn, classes_in(params), donate, **static)


@functools.lru_cache(maxsize=1024)
def _jit_for(fn: Callable[..., Any], classes: int, donate: int | None, **static: Any) -> Any:
    bound: Any = functools.partial(fn, **static)
    bound.__name__ = fn.__name__.strip("_")
    return bounded_jit(bound, donate_argnums=donate)


def bounded_jit(fn: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a function that may get a new lambda at every call.

    Each program holds hundreds of memory maps, and Linux gives a process 65,530. So once programs have been compiled
    for `MOST_FUNCTIONS` functions, they are dropped. This happens while tracing, and costs other calls nothing.
    """

    @functools.wraps(fn)
    def traced(*args: Any, **kwargs: Any) -> Any:
        if functions := tuple(map(jax.tree.structure, parts.users_parts(args))):
            if functions not in _seen and len(_seen) >= MOST_FUNCTIONS:
                _forget_programs()
            _seen.add(functions)
            _holders.add(jitted)
        return fn(*args, **kwargs)

    jitted = jax.jit(traced, **options)
    return jitted


def _forget_programs() -> None:
    for jitted in list(_holders):
        jitted.clear_cache()
    _holders.clear()
    _seen.clear()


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


def _replace(node: Any, kind: type, change: Callable[[Any], Any], above: tuple[int, ...]) -> Any:
    """`node` with `change(x)` for each `x` of this kind in it. What holds none is not copied."""
    if isinstance(node, kind):
        return change(node)
    if id(node) in above:  # A function that calls itself.
        return node
    children, rebuild = _children(node)
    changed = [_replace(child, kind, change, (*above, id(node))) for child in children]
    return node if all(new is old for new, old in zip(changed, children, strict=True)) else rebuild(changed)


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
    fn = types.FunctionType(model.__code__, model.__globals__, model.__name__, defaults, tuple(cells))
    fn.__kwdefaults__ = keyword_defaults
    return fn
