"""What `sweep` returns, and its table."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

Row = dict[str, Any]

_LOWER_IS_BETTER, _HIGHER_IS_BETTER = ("loss", "error", "perplexity"), ("acc", "reward")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Results:
    """The results of a `sweep`. They print as a table.

    The table has a line for each combination of values, and lists every seed. It shows the scalars that a run returned,
    and the last entry of each curve. A run has diverged if it returned a NaN, or a loss that is infinite.

    A remark says when the best mean over the seeds lies at the least or the greatest value of an axis of floats. Lower
    is better for a name that contains "loss", "error" or "perplexity", and higher for one with "acc" or "reward". If no
    name is such, the remark needs both the lowest and the highest mean to lie at an edge.

    Attributes:
        rows: A dict for each run, with its values, its `"seed"`, and what it returned as NumPy arrays. A run that
            raised has `"exception"` instead of results. The last axis varies fastest, and within it the seed.
        axes: The values of each axis, by name.
    """

    rows: list[Row]
    axes: dict[str, list[Any]]

    def __repr__(self) -> str:
        returned = {name: x for row in self.rows for name, x in self._returned(row).items()}
        shown = [name for name, x in returned.items() if is_scalar_or_curve(x)]
        lines = [[*self.axes, *(f"{name}{'[-1]' * np.ndim(returned[name])}, by seed" for name in shown)]]
        for runs in self._by_combination().values():
            values = [self._labels[name](runs[0][name]) for name in self.axes]
            lines.append([*values, *(", ".join(self._cell(row, name) for row in runs) for name in shown)])
        numbers = [name for name in shown if returned[name].dtype.kind != "U"]
        judged = [name for name in numbers if len(_ways_to_be_best(name)) == 1] or numbers
        remarks = [remark for name in judged for remark in self._edge_remarks(name)]
        if others := [name for name in returned if name not in shown]:
            remarks.append(f"The rows also hold {', '.join(others)}.")
        return "\n".join([*aligned(lines), *remarks, *self._failures()])

    @functools.cached_property
    def _labels(self) -> dict[str, Callable[[Any], str]]:
        return {name: labeller(values) for name, values in self.axes.items()} | {"seed": str}

    def _described(self, row: Row, names: Sequence[str]) -> str:
        return ", ".join(f"{name}={self._labels[name](row[name])}" for name in names)

    def _returned(self, row: Row) -> Row:
        return {name: x for name, x in row.items() if name not in (*self.axes, "seed", "exception")}

    def _by_combination(self) -> dict[tuple[int, ...], list[Row]]:
        """The runs for each index into the axes."""
        indices = list(itertools.product(*(range(len(values)) for values in self.axes.values())))
        seeds = len(self.rows) // len(indices)
        return {index: self.rows[number * seeds : (number + 1) * seeds] for number, index in enumerate(indices)}

    def _cell(self, row: Row, name: str) -> str:
        if "exception" in row:
            return "failed"
        if has_no_result(row):
            return "diverged"
        return label(np.ravel(row[name])[-1].item()) if is_scalar_or_curve(row.get(name)) else "-"

    def _mean(self, runs: list[Row], name: str) -> float:
        """NaN if any of the runs has no such result."""
        if any(not is_scalar_or_curve(row.get(name)) or has_no_result(row) for row in runs):
            return np.nan
        return float(np.mean([np.ravel(row[name])[-1].real for row in runs], dtype=np.float64))

    def _edge_remarks(self, name: str) -> Iterator[str]:
        """For each combination of the other axes, the best is sought over all the axes of floats."""
        tuned = [axis for axis, values in self.axes.items() if _is_range_of_floats(values)]
        others = [axis for axis in self.axes if axis not in tuned]
        groups: dict[tuple[int, ...], list[tuple[float, Row]]] = {}
        for index, runs in self._by_combination().items():
            if not np.isnan(mean := self._mean(runs, name)):
                group = tuple(i for axis, i in zip(self.axes, index, strict=True) if axis in others)
                groups.setdefault(group, []).append((mean, runs[0]))

        for means, axis in itertools.product(groups.values(), tuned):
            extremes = [pick(mean for mean, _ in means) for pick in _ways_to_be_best(name)]
            best = [row[axis] for mean, row in means if mean in extremes]
            is_flat = len(means) > 1 and len({mean for mean, _ in means}) == 1
            if not is_flat and set(best) <= {min(self.axes[axis]), max(self.axes[axis])}:
                where = " or ".join(map(self._labels[axis], sorted(set(best))))
                among = ", for " + self._described(means[0][1], others) if others else ""
                yield f"The best {name} lies at the edge of the grid, at {axis}={where}{among}."

    def _failures(self) -> Iterator[str]:
        failed: dict[str, list[Row]] = {}
        for row in self.rows:
            if "exception" in row:
                failed.setdefault(summary_of(row["exception"]), []).append(row)
        for summary, rows in failed.items():
            more = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
            yield f"The run with {self._described(rows[0], [*self.axes, 'seed'])}{more} failed: {summary}"


def has_no_result(row: Row) -> bool:
    """Whether the run failed or diverged. What it returned follows its seed."""

    def is_faulty(name: str, x: Any) -> bool:
        if np.asarray(x).dtype.kind == "U":
            return False
        return bool(np.isnan(x).any() or (_ways_to_be_best(name) == [min] and np.isinf(x).any()))

    returned = itertools.dropwhile(lambda name: name != "seed", row)
    return "exception" in row or any(is_faulty(name, x) for name in returned for x in jax.tree.leaves(row[name]))


def is_scalar_or_curve(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.ndim <= 1 and x.size > 0


def _is_range_of_floats(values: list[Any]) -> bool:
    """A grid such as [0, 0.1, 0.2] is one too."""
    are_numbers = all(isinstance(x, int | float) for x in values)
    return are_numbers and any(isinstance(x, float) for x in values) and len(set(values)) > 1


def _ways_to_be_best(name: str) -> list[Any]:
    if any(word in name.lower() for word in _LOWER_IS_BETTER):
        return [min]
    return [max] if any(word in name.lower() for word in _HIGHER_IS_BETTER) else [min, max]


def label(value: Any, digits: int = 4) -> str:
    """A value on one line."""
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return " ".join(str(getattr(value, "__name__", value)).split())


def labeller(values: Sequence[Any]) -> Callable[[Any], str]:
    """Gives each of these values a label of its own. Those that print alike, such as lambdas, are numbered."""

    def identity(x: Any) -> Any:
        return x if isinstance(x, int | float | str) else id(x)

    labels, counts = {}, collections.Counter[str]()
    for key, x in {identity(x): x for x in values}.items():
        is_as_typed = isinstance(x, float) and float(label(x, 8)) == x
        counts[text := label(x, 8 if is_as_typed else 4)] += 1
        labels[key] = text if counts[text] == 1 else f"{text} ({counts[text]})"
    return lambda value: labels[identity(value)]


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


def aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
