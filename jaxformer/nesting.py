"""Warns when a user's part calls a public function where it should call `site.apply`.

A public function starts a new call, so it does not see the mask, positions or cache of the call that runs the part.
"""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from jaxformer.masks import Mask

_RUNNING: ContextVar[Any] = ContextVar("the record of the user's part that is running", default=None)


@contextlib.contextmanager
def running(record: Any) -> Iterator[None]:
    token = _RUNNING.set(record)
    try:
        yield
    finally:
        _RUNNING.reset(token)


def warn_if_lost(function: str, x: Any, keywords: dict[str, Any], *, reads: str, taps: tuple[str, ...] = ()) -> None:
    """Warn if a part calls `function` on its tokens `x`, and that misses something of the call round the part.

    `reads` says what the function's result depends on, beside each token itself: "tokens", "positions" or "nothing".
    It is "keys" for bare attention, which `x` gives the keys of.
    """
    record = _RUNNING.get()
    if record is None or np.shape(x)[: len(record.shape)] != record.shape:
        return
    mask, lost = keywords.get("mask", Mask()), []
    fields = []
    if reads == "tokens":
        fields = ["valid", "segments", "pairs", "rule", "bidirectional"]
    elif reads == "keys" or (reads == "positions" and "positions" not in keywords):
        fields = ["valid", "segments"]
    if any(getattr(record.mask, name) is not None and getattr(mask, name) is None for name in fields):
        lost.append("the mask")
    if reads == "tokens" and record.bias is not None and "bias" not in keywords:
        lost.append("the bias")
    if fields and reads != "keys" and not record.positions_are_counted and "positions" not in keywords:
        lost.append("the positions")
    if fields and record.entries is not None and not record.entries.is_dry_run:
        lost.append("the cache")
    if any(map(record.taps.wants, taps)):
        lost.append("what trace asked for")
    if lost:
        instead = "site.attend(q, k, v)" if reads == "keys" else "site.apply(part, h)"
        warnings.warn(
            f"{record.who} calls {function}, which knows nothing of {' or '.join(lost)}, so the result may be wrong. "
            f"Add a `site` argument to the part's __call__, and write {instead} instead",
            stacklevel=3,
        )
