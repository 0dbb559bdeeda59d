"""Compiled programs. One is used again only while the users' code in its arguments would compute the same."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxformer._core.snapshots import Snapshot, is_library

# Each program holds hundreds of memory maps, and Linux gives a process 65,530. A user may pass a new lambda each time.
MOST_WITH_USERS_CODE = 64
MOST_WITHOUT = 1024


@dataclasses.dataclass
class _Versions:
    """The programs for one function and one structure of arguments."""

    users_code: list[Any]
    programs: list[tuple[Snapshot, Snapshot, Any]]  # With what that code read before and after it was traced.


_without_users_code: dict[Hashable, Any] = {}
_with_users_code: collections.OrderedDict[Hashable, _Versions] = collections.OrderedDict()
_lock = threading.RLock()


def run(make: Callable[[], Any], key: Hashable, tree: Any, leaves: Sequence[Any]) -> Any:
    """`make()(*leaves)`, where `make` gives a jitted function that is kept for this key and this treedef.

    A dict compares the treedefs' hashes too. That matters: JAX takes two dataclasses with the same field names for
    equal structures, so that on 0.10 `jit` now and then runs the program of one for the other.
    """
    key = key, tree
    with _lock:
        program = _without_users_code.get(key)
        versions = _with_users_code.get(key) if program is None else None
    if program is not None:
        return program(*leaves)

    versions = versions or _Versions(list(_users_code_in(tree)), [])
    if not versions.users_code:
        return _keep_plain(key, make())(*leaves)
    now = Snapshot(versions.users_code)
    for before, after, program in versions.programs:
        if now in (before, after):  # Code that counts its own calls changes what it reads, and is the same code still.
            return program(*leaves)
    program = make()
    result = program(*leaves)
    if not now.holds_tracer:
        _keep(key, versions, (now, Snapshot(versions.users_code), program))
    return result


def _keep_plain(key: Hashable, program: Any) -> Any:
    with _lock:
        if len(_without_users_code) >= MOST_WITHOUT:
            del _without_users_code[next(iter(_without_users_code))]
        return _without_users_code.setdefault(key, program)


def _keep(key: Hashable, versions: _Versions, version: tuple[Snapshot, Snapshot, Any]) -> None:
    with _lock:
        versions.programs = [*versions.programs, version]
        _with_users_code[key] = versions
        _with_users_code.move_to_end(key)
        while sum(len(each.programs) for each in _with_users_code.values()) > MOST_WITH_USERS_CODE:
            oldest = next(iter(_with_users_code.values()))
            oldest.programs = oldest.programs[1:]
            if not oldest.programs:
                _with_users_code.popitem(last=False)


def _users_code_in(tree: Any) -> Iterator[Any]:
    """The classes in a treedef that are not a library's, and whatever in its static data could change."""
    if (node := tree.node_data()) is None:
        return
    kind, static = node
    if not is_library(kind.__module__):
        yield kind
    if kind not in (dict, collections.OrderedDict):
        yield from _changeable(static)
    for child in tree.children():
        yield from _users_code_in(child)


def _changeable(x: Any) -> Iterator[Any]:
    is_ours = type(x).__module__.startswith("jaxformer.")
    if isinstance(x, tuple):
        held: Any = x
    elif is_ours and isinstance(x, dict):
        held = x.values()
    elif is_ours and dataclasses.is_dataclass(x):
        held = vars(x).values()
    else:
        held = ()
        if not isinstance(x, int | float | str | np.dtype | Snapshot | None):
            yield x
    for item in held:
        yield from _changeable(item)
