"""What `check` returns."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxformer._core import parts
from jaxformer.analysis.checking.subject import Subject


class Result(NamedTuple):
    """One row of the table."""

    verdict: str  # "ok", "FAILED" or "skipped"
    difference: float | None = None
    part: str | None = None
    reason: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True if no mode failed. It prints as a table."""

    results: dict[str, Result]
    without_gradient: list[str]
    remarks: list[str]

    def __bool__(self) -> bool:
        return all(result.verdict != "FAILED" for result in self.results.values())

    def __repr__(self) -> str:
        cells = [("mode", "result", "difference", "")]
        for mode, result in self.results.items():
            difference = "" if result.difference is None else f"{result.difference:.0e}".replace("0e+00", "0")
            details = [None if result.part is None else f"first at {result.part}", result.reason]
            cells.append((mode, result.verdict, difference, ", ".join(filter(None, details))))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        lines += self.remarks
        if self.without_gradient:
            lines.append("These weights get no gradient, so a fault in their parts may be hidden:")
            lines += [f"  {path}" for path in self.without_gradient]
        return "\n".join(lines)


def without_gradient(subject: Subject, is_reached: Any) -> list[str]:
    """The paths of the largest parts, or else arrays, that no gradient reaches. `is_reached` is like looped params."""
    by_pattern = collections.defaultdict(list)
    for names in _unreached(is_reached, []):
        # Softmax ignores a shift of all keys, so this gradient is only rounding, and now and then exactly zero.
        if names[-2:] not in (["key", "bias"], ["key_norm", "bias"]):
            by_pattern[tuple(_for_any_layer(names))].append(names)
    paths = []
    for pattern, found in by_pattern.items():
        is_in_every_layer = len(found) == subject.cfg.num_layers > 1
        paths += [list(pattern)] if is_in_every_layer else found
    return [subject.public_path(names) for names in paths]


def _unreached(node: Any, names: list[str]) -> Iterator[list[str]]:
    leaves = jax.tree.leaves(node)
    if all(leaves):
        return
    is_above_the_layers = names in ([], ["stack"], ["stack", "blocks"], ["blocks"])
    if not any(leaves) and not is_above_the_layers:
        yield names
        return
    for name, child in zip(*parts.one_level(node)[:2], strict=True):
        yield from _unreached(child, [*names, name])


def _for_any_layer(names: list[str]) -> list[str]:
    if "blocks" not in names[:2]:
        return names
    layer = names.index("blocks") + 1
    return [*names[:layer], "*", *names[layer + 1 :]]
