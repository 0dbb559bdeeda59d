"""Compiled programs. One is used again only while the users' code in its arguments would compute the same."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxformer._core.snapshots import Snapshot, is_library

# Each program holds hundreds of memory maps, and Linux gives a process 65,530. A user may pass a new lambda each time.
MOST_WITH_USERS_CODE = 64
MOST_WITHOUT = 1024


class _Version:
    """A jitted function, and what the users' code read before and after it was last traced."""

    def __init__(self, fn: Callable[..., Any], donated: Sequence[int], before: Snapshot) -> None:
        self.before, self.after = before, before
        self.traces: list[bool] = []
        traces = self.traces  # Without a circle through `self`, dropping a version frees its programs at once.

        @functools.wraps(fn)
        def noting_traces(*leaves: Any) -> Any:
            traces.append(True)
            return fn(*leaves)

        self.jitted = jax.jit(noting_traces, donate_argnums=donated)


class _Versions(NamedTuple):
    """Those for one function and one structure of arguments."""

    users_code: list[Any]
    versions: list[_Version]


_without_users_code: dict[Hashable, Any] = {}
_with_users_code: collections.OrderedDict[Hashable, _Versions] = collections.OrderedDict()
_lock = threading.RLock()


def run(fn: Callable[..., Any], key: Hashable, tree: Any, leaves: Sequence[Any], donated: Sequence[int]) -> Any:
    """`fn(*leaves)` under a `jit` that is kept for this key and this treedef.

    A dict compares the treedefs' hashes too. That matters: JAX takes two dataclasses with the same field names for
    equal structures, so that on 0.10 `jit` now and then runs the program of one for the other.
    """
    key = key, tree
    if (jitted := _without_users_code.get(key)) is not None:
        return jitted(*leaves)

    with _lock:
        known = _with_users_code.get(key)
    known = known or _Versions(list(_users_code_in(tree)), [])
    if not known.users_code:
        return _keep_plain(key, jax.jit(fn, donate_argnums=donated))(*leaves)
    now = Snapshot(known.users_code)
    version = next((each for each in known.versions if now in (each.before, each.after)), None)
    if version is None:
        version = _Version(fn, donated, now)
        _keep(key, known, version)
    result = version.jitted(*leaves)
    if version.traces:  # Code that counts its own calls has changed what it reads, and is the same code still.
        version.traces.clear()
        _follow_change(now, Snapshot(known.users_code))
    return result


def _keep_plain(key: Hashable, program: Any) -> Any:
    with _lock:
        if len(_without_users_code) >= MOST_WITHOUT:
            del _without_users_code[next(iter(_without_users_code))]
        return _without_users_code.setdefault(key, program)


def _keep(key: Hashable, known: _Versions, version: _Version) -> None:
    if jax.config.jax_check_tracer_leaks:  # type: ignore[attr-defined]
        return  # A function may close over a tracer.
    with _lock:
        known.versions.append(version)
        _with_users_code[key] = known
        _with_users_code.move_to_end(key)
        while sum(len(each.versions) for each in _with_users_code.values()) > MOST_WITH_USERS_CODE:
            oldest = next(iter(_with_users_code.values())).versions
            del oldest[0]
            if not oldest:
                _with_users_code.popitem(last=False)


def _follow_change(old: Snapshot, new: Snapshot) -> None:
    with _lock:
        for known in _with_users_code.values():
            for version in known.versions:
                if version.after == old:
                    version.after = new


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
