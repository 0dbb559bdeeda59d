"""Layers under `lax.scan`. Each run of a repeating pattern is one scan, so compile time follows the pattern."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxformer._core import callables, layouts
from jaxformer.inputs.taps import Captures, joined, with_layer_axis

LONGEST_PATTERN = 64

# step(carry, block, layer, index, row) -> (carry, captures). `index` is the layer's, as an array, and `layer` is that
# of some layer like it, as an integer. `row` is its place among the layers of its kind.
Step = Callable[[Any, Any, int, Array, Array], tuple[Any, Captures]]


class Run(NamedTuple):
    """A pattern of `period` layers that repeats `turns` times, starting at layer `start`."""

    start: int
    period: int
    turns: int


def find_runs(layers: Sequence[Hashable]) -> list[Run]:
    """From each layer on, the repeating pattern that covers most layers. Equal items stand for layers that are alike.

    >>> find_runs("aaabbb"), find_runs("aabaabc")
    ([Run(start=0, period=1, turns=3), Run(start=3, period=1, turns=3)], \
[Run(start=0, period=3, turns=2), Run(start=6, period=1, turns=1)])
    """
    runs, start = [], 0
    while start < len(layers):
        best = Run(start, 1, 1)
        for period in range(1, min(LONGEST_PATTERN, (len(layers) - start) // 2) + 1):
            end = start + period
            while end < len(layers) and layers[end] == layers[end - period]:
                end += 1
            turns = (end - start) // period
            if turns > 1 and period * turns > best.period * best.turns:
                best = Run(start, period, turns)
        runs.append(best)
        start += best.period * best.turns
    return runs


def scan_layers(
    step: Step, kinds: Sequence[Any], order: Sequence[int], runs: list[Run], carry: Any
) -> tuple[Any, Captures]:
    """`step` on each layer in turn. `kinds` are stacked blocks, and `order` gives each layer's index into them.

    A scan's carry cannot change its form. So a turn that sends something new runs by itself, before the scan.
    """
    captures, depths, waiting = [], [], runs[::-1]
    while waiting:
        run = waiting.pop()
        one_turn, inputs = functools.partial(_one_turn, step, order, run), _inputs(kinds, order, run)
        if run.turns == 1:
            carry, captured = one_turn(carry, _item(inputs, 0))
        elif _changes_form(one_turn, carry, inputs):
            waiting += [Run(run.start + run.period, run.period, run.turns - 1), run._replace(turns=1)]
            continue
        else:
            carry, captured = _scan(one_turn, carry, inputs)
        captures.append(captured)
        depths.append(run.period * run.turns)
    return carry, joined(captures, depths)


def _inputs(kinds: Sequence[Any], order: Sequence[int], run: Run) -> tuple[list[Any], dict[int, Any]]:
    """For each turn, the index and the row of each of its layers, and its weights by kind.

    A kind that comes several times in a turn has an axis for that.
    """
    pattern, turns = order[run.start : run.start + run.period], np.arange(run.turns, dtype=np.int32)
    numbers, weights = [], {}
    for layer, kind in enumerate(pattern, run.start):
        first_row, count = order[:layer].count(kind), pattern.count(kind)
        numbers.append((layer + turns * run.period, first_row + turns * count))
        if kind not in weights:
            weights[kind] = jax.tree.map(functools.partial(_by_turns, first_row, run.turns, count), kinds[kind])
    return numbers, weights


def _by_turns(first: int, turns: int, count: int, x: Array) -> Array:
    if turns * count < len(x):
        x = x[first : first + turns * count]
    return x if count == 1 else x.reshape(turns, count, *x.shape[1:])


def _one_turn(step: Step, order: Sequence[int], run: Run, carry: Any, inputs: Any) -> tuple[Any, Captures]:
    (numbers, weights), pattern, captures = inputs, order[run.start : run.start + run.period], []
    for place, kind in enumerate(pattern):
        block = weights[kind] if pattern.count(kind) == 1 else _item(weights[kind], pattern[:place].count(kind))
        carry, captured = step(carry, block, run.start + place, *numbers[place])
        captures.append(with_layer_axis(captured))
    return carry, joined(captures, [1] * run.period)


def _scan(one_turn: Any, carry: Any, inputs: Any) -> tuple[Any, Captures]:
    carry = layouts.carry_for(lambda carry: one_turn(carry, _item(inputs, 0))[0], carry)
    carry, captured = lax.scan(one_turn, carry, inputs)
    return carry, jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), captured)


def _changes_form(one_turn: Any, carry: Any, inputs: Any) -> bool:
    def form(tree: Any) -> Any:
        types = [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]
        return callables.classes_in(tree), jax.tree.structure(tree), types

    return form(jax.eval_shape(lambda: one_turn(carry, _item(inputs, 0))[0])) != form(carry)


def _item(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)
