"""Pictures of attention, of the positional encoding and of sweeps. Needs the `plot` extra.

Each function returns a Matplotlib `Figure` and leaves pyplot's state alone: call `.savefig(path)` on it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxformer._core import checks
from jaxformer.inputs.positions import sinusoidal_encoding
from jaxformer.study.results import has_no_result, is_scalar_or_curve, label, labeller

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("jaxformer.plot needs Matplotlib: install jaxformer's plot extra") from error

__all__ = ["attention", "positional_encoding", "sweep"]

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


def sweep(results: Any, *, x: str, y: str, by: str | Sequence[str] | None = None, figure: Any = None) -> Figure:
    """Draw one result of a sweep, with a point for each seed and a line through their median.

    A run that failed or diverged is a cross at the top, and leaves a gap in its line. Numbers that span a wide range
    get a log scale, unless they are accuracies.

    Args:
        results: What `study.sweep` or `study.coordinate_check` returned, or a list of some of its `rows`.
        x: The name for the horizontal axis. It is an axis of the sweep, or something that the runs returned.
        y: The name of a scalar that the runs returned. Of a curve, the last entry is drawn.
        by: The name or names whose values each get a line. The default is all the other axes that vary.
        figure: A Matplotlib figure or subfigure to draw into. By default a new figure is made.

    Returns:
        The Matplotlib figure. Call its `savefig` method to write it to a file.

    Raises:
        ValueError: If the rows lack a name, or if runs with different values would share a point of one line.
    """
    lines, by, are_numbers = _lines(list(getattr(results, "rows", results)), x, y, by)
    figure = Figure(figsize=(7, 4), layout="constrained") if figure is None else figure
    panel, ticks = figure.add_subplot(), list(dict.fromkeys(at for points in lines.values() for at in points))
    handles = []
    for number, points in enumerate(lines.values()):
        placed = sorted((at if are_numbers else ticks.index(at), values) for at, values in points.items())
        dashes = ["-", "--", ":", "-."][number // 10 % 4] if are_numbers else ""
        handles.append(_draw_line(panel, placed, f"C{number % 10}", dashes))

    values = [value for points in lines.values() for by_seed in points.values() for value in by_seed]
    if "acc" not in y.lower() and _is_wide([value for value in values if np.isfinite(value)], 30):
        panel.set_yscale("log")
    _mark_values(panel, ticks, are_numbers)
    panel.set_xlabel(x, **_AS_TEXT)
    panel.set_ylabel(y, **_AS_TEXT)
    if by:
        legend = panel.legend(handles, list(lines), title=", ".join(by), loc="center left", bbox_to_anchor=(1, 0.5))
        for text in (legend.get_title(), *legend.get_texts()):
            text.set(**_AS_TEXT)
    return figure


def _lines(rows: list[dict[str, Any]], x: str, y: str, by: Any) -> tuple[dict[str, Any], list[str], bool]:
    """Each line's seeds at each x, by its label. Also the names in those labels, and whether x is a number."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    axes = names[: names.index("seed") if "seed" in names else -1]  # A row has its values first.
    rows = [_as_drawn(row, axes, y) for row in rows]
    labels = {name: labeller([row.get(name) for row in rows]) for name in names}
    varying = [name for name in axes if name not in (x, y) and len({labels[name](row.get(name)) for row in rows}) > 1]
    by = varying if by is None else [by] if isinstance(by, str) else list(by)
    if unknown := [name for name in (x, y, *by) if name not in names]:
        raise ValueError(f"the results have no {unknown[0]!r}. They have {', '.join(names) or 'no rows'}")
    rows = [row for row in rows if x in row]
    are_numbers = all(isinstance(row[x], int | float) and not isinstance(row[x], bool) for row in rows)

    lines: dict[str, dict[Any, list[float]]] = {}
    first_at: dict[Any, Any] = {}
    for row in rows:
        line, at = ", ".join(labels[name](row.get(name)) for name in by), row[x] if are_numbers else labels[x](row[x])
        first = first_at.setdefault((line, at), row)
        if unlike := [name for name in varying if labels[name](first.get(name)) != labels[name](row.get(name))]:
            raise ValueError(
                f"runs that differ in {unlike[0]!r} would share a point. Add it to by=, or pass fewer rows"
            )
        if not isinstance(value := row.get(y, np.nan), int | float):
            raise ValueError(f"y must name a scalar or a curve, and {y!r} is neither")
        lines.setdefault(line, {}).setdefault(at, []).append(value)
    return lines, by, are_numbers


def _as_drawn(row: dict[str, Any], axes: list[str], y: str) -> dict[str, Any]:
    """With a Python number for each scalar and each curve, and NaN for `y` if the run diverged."""
    scalars = [name for name, x in row.items() if is_scalar_or_curve(x) and (name not in axes or not x.ndim)]
    numbers = {name: np.ravel(row[name])[-1].item() for name in scalars}
    return row | numbers | ({y: np.nan} if y in row and has_no_result(row) else {})


def _draw_line(panel: Any, points: list[tuple[float, list[float]]], colour: str, dashes: str) -> Any:
    medians = [np.median(values) for _, values in points]
    (line,) = panel.plot([at for at, _ in points], medians, marker="_", color=colour, linestyle=dashes)
    for at, values in points:
        panel.scatter([at] * len(values), values, s=12, color=colour, alpha=0.6)
        if np.isnan(values).any():
            panel.scatter(at, 1, marker="x", color=colour, transform=panel.get_xaxis_transform(), clip_on=False)
    return line


def _is_wide(numbers: list[float], ratio: float) -> bool:
    return bool(numbers) and min(numbers) > 0 and max(numbers) >= ratio * min(numbers)


def _mark_values(panel: Any, ticks: list[Any], are_numbers: bool) -> None:
    if are_numbers and _is_wide(ticks, 8):
        panel.set_xscale("log", base=10 if _is_wide(ticks, 100) else 2)
        panel.xaxis.set_major_formatter("{x:g}")
    if not are_numbers or len(ticks) <= 8:
        places = ticks if are_numbers else range(len(ticks))
        panel.set_xticks(places, [label(at, 3) for at in ticks], fontsize=8, **_AS_TEXT)
        panel.set_xticks([], minor=True)
