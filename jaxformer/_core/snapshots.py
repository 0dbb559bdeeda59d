"""What users' functions and classes would read if they ran now, as a value to compare with an earlier one.

A function compares equal to itself after a variable that it reads has changed, so `jit` would run a stale program.
"""

import contextlib
import dataclasses
import dis
import functools
import numbers
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_PLAIN = (
    types.FunctionType, type, list, tuple, types.ModuleType, types.MethodType, functools.partial, set, frozenset, deque,
)  # fmt: skip
_LIBRARY_DEPTH = 2  # A library's object may hold settings, as a Namespace does. Further down lie its caches.
_MOST_DEPTH = 40


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether this module is installed, and so is not what the user is changing."""
    package = (module or "builtins").partition(".")[0]
    if package == "jaxformer" or package in sys.stdlib_module_names:
        return True
    return package != "__main__" and "-packages" in str(getattr(sys.modules.get(module or ""), "__file__", ""))


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    """The global variables that a function may read."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    inner = [name for item in code.co_consts if isinstance(item, types.CodeType) for name in _globals_in(item)]
    return tuple(dict.fromkeys(own + inner))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The attributes and the keys that a function may read."""
    strings = [item for item in code.co_consts if isinstance(item, str)]
    inner = [name for item in code.co_consts if isinstance(item, types.CodeType) for name in _names_in(item)]
    return tuple(dict.fromkeys([*code.co_names, *strings, *inner]))


class Snapshot:
    """It follows closures, defaults, global variables, containers and attributes. Later changes do not reach it."""

    def __init__(self, roots: Any) -> None:
        self._seen: dict[Any, tuple[int, Any]] = {}  # It keeps each object, so that no id is used again.
        self._value = self._of(roots, 0, 0, ())
        self._seen.clear()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._value == other._value

    def _of(self, x: Any, depth: int, in_library: int, names: tuple[str, ...]) -> Any:
        """`in_library` counts the libraries' objects that led here, and `names` are those of the latest function."""
        if type(x) in _SCALARS:
            return type(x), x
        is_plain = isinstance(x, _PLAIN)  # Most are, and the tests for other kinds are slow.
        if not is_plain and isinstance(x, numbers.Number | np.generic | np.dtype):
            return type(x), x
        if depth > _MOST_DEPTH or (not is_plain and isinstance(x, jax.Array | jax.core.Tracer)):
            return _by_identity(x)
        is_function = isinstance(x, types.FunctionType)
        if is_function and not is_library(x.__globals__.get("__name__")):
            in_library, names = 0, _names_in(x.__code__)
        elif is_function or (not is_plain and _is_librarys_object(x)):
            in_library += 1
        if in_library > _LIBRARY_DEPTH:
            return _by_identity(x)

        # What is followed in a module, or in a library's object, depends on who reads it.
        place = (id(x), names) if in_library or isinstance(x, types.ModuleType) else id(x)
        if place in self._seen:
            return self._seen[place][0]
        self._seen[place] = len(self._seen), x

        label, children = _take_apart(x, names)
        kinds = tuple(map(type, children))
        if _SCALARS.issuperset(kinds):  # Such as a table with an entry for each token, which must be quick.
            return label, kinds, children
        if in_library and isinstance(x, dict):  # What the function names is a setting, however deep it lies.
            return label, [
                self._of(child, depth + 1, 0 if key in names else in_library, names)
                for key, child in zip(label, children, strict=True)
            ]
        return label, [self._of(child, depth + 1, in_library, names) for child in children]


def _by_identity(x: Any) -> tuple[int, Any]:
    return id(x), x  # Equal ids spare `==`, and the object keeps its id from being used again.


def _is_librarys_object(x: Any) -> bool:
    is_data = dataclasses.is_dataclass(x) or not jax.tree_util.all_leaves([x])
    return not is_data and is_library(type(x).__module__)


def _take_apart(x: Any, names: tuple[str, ...]) -> tuple[Any, tuple[Any, ...]]:
    """What tells `x` from others of its kind, and what it holds."""
    if isinstance(x, types.FunctionType):
        held = x.__defaults__, x.__kwdefaults__, vars(x) or None, *_values(x.__closure__ or ())
        read = () if is_library(x.__globals__.get("__name__")) else map(x.__globals__.get, _globals_in(x.__code__))
        return x.__code__, (*held, *read)
    if isinstance(x, type):
        members = [item for kind in x.__mro__ if not is_library(kind.__module__) for item in vars(kind).items()]
        return x, tuple(value for name, value in members if name[:2] != "__" or name == "__call__")
    if isinstance(x, list | tuple | deque):
        return None, (*x,) if type(x) in (list, tuple) else (type(x), *x)
    if isinstance(x, dict):
        return tuple(x), tuple(x.values())
    if isinstance(x, set | frozenset):
        return frozenset(x), ()
    if isinstance(x, np.ndarray):
        return (x.dtype, x.shape, x.tobytes()), ()
    if isinstance(x, types.ModuleType):
        return x, () if is_library(x.__name__) else tuple(map(vars(x).get, names))
    if isinstance(x, types.MethodType):
        return None, (x.__func__, x.__self__)
    if isinstance(x, types.BuiltinMethodType):  # Such as the `get` of a dict.
        return x, (x.__self__,)
    if isinstance(x, staticmethod | classmethod | property):
        return None, (x.fget if isinstance(x, property) else x.__func__,)
    if isinstance(x, functools.partial):
        return None, (x.func, x.args, x.keywords)
    return None if dataclasses.is_dataclass(x) else _by_identity(x), (type(x), object.__getstate__(x))


def _values(cells: Iterable[types.CellType]) -> list[Any]:
    values = []
    for cell in cells:
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            values.append(cell.cell_contents)
    return values
