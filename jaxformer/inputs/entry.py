"""The keywords that the public functions share, such as `mask=` and `cond=`. They enter `jit` as one dict."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jaxformer._core import checks, parts
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.masks import Mask

Keywords = dict[str, Any]


def checked(**keywords: Any) -> Keywords:
    """Check the values that are concrete. That must come before `jit`, and shapes are checked inside it."""
    masks.check_concrete("mask", keywords.get("mask"))
    masks.check_concrete("context_mask", keywords.get("context_mask"))
    checks.positions(keywords.get("positions"), getattr(keywords.get("mask"), "valid", None))
    return {name: value for name, value in keywords.items() if value is not None}


def refuse_unread(keywords: Keywords, params: Any, cfg: Config, *, embedding_reads_positions: bool = False) -> None:
    """Raise if `cond=` or `positions=` was given, and nothing in the model would read it."""
    if not ("cond" in keywords or "positions" in keywords) or parts.any_asks_for_site(params):
        return
    if "cond" in keywords:
        raise ValueError("nothing here reads cond=: only a part whose __call__ takes `site` can read it, as site.cond")
    if getattr(keywords.get("mask"), "rule", None) is not None or has_score(params):
        return
    if not (embedding_reads_positions or any(layer.positions in ("rope", "alibi") for layer in period(cfg))):
        raise ValueError(
            f"nothing here reads positions= when cfg.positions is {cfg.positions!r}: only 'rope' and 'alibi' act "
            f"inside attention. Add x + sinusoidal_encoding(positions, d_model) yourself, or use embed"
        )


def has_score(params: Any) -> bool:
    def holds_score(node: Any) -> bool:
        return parts.is_part(node) and getattr(node, "score", None) is not None

    return any(map(holds_score, jax.tree.leaves(params, is_leaf=holds_score)))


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
