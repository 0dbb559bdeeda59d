"""The keywords that the public functions share, such as `mask=` and `cond=`. They enter `jit` as one dict."""

from typing import Any

import jax

from jaxformer import masks
from jaxformer._core import checks, parts
from jaxformer.config import Config, period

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
