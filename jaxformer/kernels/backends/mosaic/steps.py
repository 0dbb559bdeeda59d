"""A computation on one pair of a query and a key, as a graph of steps that can be run on a whole block of pairs."""

import dataclasses
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

QUERIES, KEYS = 2, 3  # Axes of the scores [batch, heads, T, S].
BOTH = frozenset({QUERIES, KEYS})


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One number for each pair. A bare `Step` is one that the kernel supplies, such as the product q · k."""

    dtype: np.dtype
    operands: tuple["Step", ...] = ()
    varies_along: frozenset[int] = frozenset()  # Of QUERIES and KEYS.
    needs_gradient: bool = False


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Step):
    value: Any  # A NumPy scalar.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Read(Step):
    """The pair's entry in an array that broadcasts against the scores."""

    array: Array

    @classmethod
    def of(cls, array: Array, needs_gradient: bool = False) -> "Read":
        along = frozenset(axis for axis in BOTH if array.shape[axis] > 1)
        return cls(array=array, dtype=array.dtype, varies_along=along, needs_gradient=needs_gradient)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LookUp(Step):
    """An entry of a flat table. The one operand is its index, which is within bounds."""

    array: Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Apply(Step):
    """An elementwise function of the operands."""

    definition: Callable[..., Array]  # As JAX defines it. Its derivative is the step's.
    in_kernel: Callable[..., Array]  # The same values, by operations that Mosaic GPU can lower.


def in_order(results: Iterable[Step], known: Container[Step] = ()) -> list[Step]:
    """The steps that `results` need beyond those that are `known`, each after its operands."""
    ordered: dict[Step, None] = {}
    waiting = [step for step in results if step not in known]
    while waiting:
        missing = [x for x in waiting[-1].operands if x not in ordered and x not in known]
        if missing:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def for_all_pairs(result: Step) -> Array:
    """The value of a step that needs no look-up and no product, as an array that broadcasts against the scores."""
    values: dict[Step, Any] = {}
    for step in in_order([result]):
        if isinstance(step, Apply):
            values[step] = jnp.vectorize(step.definition)(*(values[x] for x in step.operands))
        elif isinstance(step, Constant):
            values[step] = jnp.full((1, 1, 1, 1), step.value)
        else:
            assert isinstance(step, Read)
            values[step] = step.array
    return values[result]
