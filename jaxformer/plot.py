"""Pictures of attention and of the positional encoding. Needs the `plot` extra.

Each function returns a Matplotlib `Figure` and leaves pyplot's state alone: call `.savefig(path)` on it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxformer._core import checks
from jaxformer.inputs.positions import sinusoidal_encoding

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("jaxformer.plot needs Matplotlib: install jaxformer's plot extra") from error

__all__ = ["attention", "positional_encoding"]

_MAX_HEADS, _MAX_LABELS, _MAX_LABEL_LENGTH = 256, 64, 20
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def attention(
    pattern: ArrayLike,
    tokens: Sequence[Any] | None = None,
    *,
    key_tokens: Sequence[Any] | None = None,
    title: str | None = None,
    figure: Any = None,
) -> Figure:
    """Draw one layer's attention weights as heat maps, with one panel for each head.

    Labels and the title are shown as plain text, so a `$` does not start a formula. Labels are cut to 20 characters.
    With more than 64 tokens, only some are labelled.

    Args:
        pattern: The weights of one layer for one example, `[heads, queries, keys]`, with at most 256 heads. If `trace`
            ran on a batch, this is `captured["pattern"][layer, example]`.
        tokens: One label for each query. They label the keys too, unless `key_tokens` is given.
        key_tokens: One label for each key, for cross-attention.
        title: A title for the figure.
        figure: A Matplotlib figure or subfigure to draw into. By default a new figure is made.

    Returns:
        The Matplotlib figure. Call its `savefig` method to write it to a file.

    Raises:
        ValueError: If `pattern` does not have three axes or has too many heads, or if the number of labels is wrong.
    """
    weights = np.asarray(pattern, np.float32)
    if weights.ndim != 3 or not weights.size or len(weights) > _MAX_HEADS:
        raise ValueError(
            f"pattern must have shape [heads, queries, keys] with 1 to {_MAX_HEADS} heads, got {weights.shape}. "
            f"Pick one layer and one example: captured['pattern'][layer, example]"
        )
    heads, queries, keys = weights.shape
    key_tokens = tokens if key_tokens is None else key_tokens
    for name, labels, size in (("tokens", tokens, queries), ("key_tokens", key_tokens, keys)):
        if labels is not None and len(labels) != size:
            raise ValueError(f"{name} must have {size} labels, one per position, got {len(labels)}")

    columns = min(heads, max(4, math.isqrt(heads)))
    rows, side = math.ceil(heads / columns), max(3.0, 0.8 + 0.1 * min(max(queries, keys), _MAX_LABELS))
    side = min(side, 40 / columns)
    if figure is None:
        figure = Figure(figsize=(side * columns + 1, side * rows + 0.3), layout="constrained")
    panels = [figure.add_subplot(rows, columns, head + 1) for head in range(heads)]
    for head, panel in enumerate(panels):
        image = panel.imshow(weights[head], vmin=0, vmax=1, cmap="Blues", aspect="auto")
        panel.set_title(f"head {head}", fontsize=10)
        _mark(panel.yaxis, "query", tokens, outer=head % columns == 0)
        _mark(panel.xaxis, "key", key_tokens, outer=head + columns >= heads)
    figure.colorbar(image, ax=panels, label="weight", shrink=0.8)
    if title is not None:
        figure.suptitle(title, **_AS_TEXT)
    return figure


def _mark(axis: Any, name: str, tokens: Sequence[Any] | None, *, outer: bool) -> None:
    """Only the outer panels carry labels."""
    if not outer:
        axis.set_ticks([])
        return
    axis.set_label_text(name)
    if tokens is not None:
        shown = range(0, len(tokens), math.ceil(len(tokens) / _MAX_LABELS))
        labels = [_label(tokens[i]) for i in shown]
        rotation = 90 if name == "key" and max(map(len, labels)) > 1 else 0
        axis.set_ticks(shown, labels, fontsize=7, rotation=rotation, **_AS_TEXT)


def _label(token: Any) -> str:
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(token))
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def positional_encoding(length: int, dim: int, *, base: float = 10_000.0) -> Figure:
    """Draw the sinusoidal positional encoding, and the inner products between positions.

    The left panel shows `sinusoidal_encoding` by position and channel. The right panel shows the inner product of the
    encodings of every pair of positions.

    Args:
        length: The number of positions, counted from 0. It is at most 8,192.
        dim: The number of channels in the encoding.
        base: The base of the wavelengths, as in `sinusoidal_encoding`.

    Returns:
        The Matplotlib figure. Call its `savefig` method to write it to a file.

    Raises:
        ValueError: If `length` is not between 1 and 8,192.
    """
    if checks.positive_int("length", length) > 8192:
        raise ValueError(f"length must be at most 8192 to be drawn, got {length}")
    encoding = np.asarray(sinusoidal_encoding(np.arange(length), dim, base=base))
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    figure.colorbar(left.imshow(encoding, vmin=-1, vmax=1, cmap="RdBu_r", aspect="auto"))
    left.set(title="PE(position, channel)", xlabel="channel", ylabel="position")
    figure.colorbar(right.imshow(encoding @ encoding.T, aspect="auto"))
    right.set(title="PE(p) · PE(q)", xlabel="q", ylabel="p")
    return figure
