"""Where one call of `attend` finds its keys and values: in its arguments, in the cache, or with another call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxformer.site.entries import ROLLING, SHARES, Entries, ring_size
from jaxformer.site.record import Record


class Source(NamedTuple):
    """Keys, values and data, each [*batch, S, heads, width]."""

    read: Callable[[str, int | None], Any]  # The first `count` of "k", "v" or "data", or all of them.
    key_shape: tuple[int, ...]  # (heads, width)
    has_values: bool  # Otherwise the keys are the values too.
    new_data: Any  # That of this call's tokens.
    name: str | None  # Under which they are shared.

    def first(self, count: int | None, dtype: Any) -> tuple[Array, Array]:
        k = self.read("k", count).astype(dtype)
        return k, self.read("v", count).astype(dtype) if self.has_values else k

    def all_data(self) -> Any:
        return None if self.new_data is None else self.read("data", None)


def kept(record: Record, k: Array, v: Array | None, data: Any, share: str | None) -> Source:
    """New keys, which follow those in the cache if there is one."""
    new = {name: x for name, x in (("k", k), ("v", v), ("data", data)) if x is not None}
    entries = None if record.is_cross else record.entries
    read = _reader_of(new) if entries is None else _stored(new, entries, record)
    if share is not None:
        _keep_every_token(entries, record)
        record.sent[_name(record, share)] = {name: read(name, None) for name in new}, data
    return Source(read, k.shape[-2:], v is not None, data, share)


def shared(record: Record, share: Any) -> Source:
    """The keys that an earlier call gave under this name."""
    if _name(record, share) not in record.sent:
        raise ValueError(f"{record.who} reads the keys shared as {share!r}, but no earlier site.attend shared them")
    _keep_every_token(None if record.is_cross else record.entries, record)
    arrays, new_data = record.sent[_name(record, share)]
    return Source(_reader_of(arrays), arrays["k"].shape[-2:], "v" in arrays, new_data, share)


def _name(record: Record, share: str) -> str:
    return f"keys of the context {share}" if record.is_cross else f"keys of the tokens {share}"


def _reader_of(arrays: dict[str, Any]) -> Callable[[str, int | None], Any]:
    def read(name: str, count: int | None) -> Any:
        return arrays[name] if count is None else jax.tree.map(lambda x: x[..., :count, :, :], arrays[name])

    return read


def _stored(new: dict[str, Any], entries: Entries, record: Record) -> Callable[[str, int | None], Any]:
    size, window = ring_size(entries.stores), record.cfg.window
    if size is not None and (window is None or window > size or record.cfg.positions == "alibi"):
        entries.refuse(f"it is a rolling cache that keeps only the last {size} tokens of a layer that needs more")
    calls = record.count("attend with a cache")
    suffix = "" if calls == 1 else f"#{calls}"
    for name, x in new.items():
        entries.extend(name + suffix, x, record.who)

    def read(name: str, count: int | None) -> Any:
        return entries.read(name + suffix, entries.placement.keys if count is None else count)

    return read


def _keep_every_token(entries: Entries | None, record: Record) -> None:
    """Layers that share keys may differ in their windows, so none of them rolls."""
    if entries is not None and entries.is_dry_run:
        entries.stores[SHARES] = None
    elif entries is not None and ROLLING in entries.stores:
        entries.refuse(f"{record.who} shares keys, which a layer with a rolling cache cannot do")
