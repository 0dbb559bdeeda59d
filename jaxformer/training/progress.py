"""What the host knows of a run without waiting for the device: its step number, and whether it is stuck."""

import dataclasses
import weakref
from typing import Any

import jax
from jax import Array

MOST_SKIPS = 50  # In a row.
_STEPS_BETWEEN_READS = 10


@dataclasses.dataclass
class _Progress:
    steps: int | None = None
    were_finite: tuple[Array, ...] = ()  # For each of the latest steps, oldest first. They may still be running.


# By the id of each living `state.step`, which a copy of the state with other params shares.
_KNOWN: dict[int, _Progress] = {}


def _progress(step: Any) -> _Progress:
    if isinstance(step, jax.core.Tracer) or not isinstance(step, Array):
        return _Progress()
    if id(step) not in _KNOWN:
        _KNOWN[id(step)] = _Progress()
        weakref.finalize(step, _KNOWN.pop, id(step), None)
    return _KNOWN[id(step)]


def steps_taken(step: Array) -> int:
    """`int(step)`, with no wait for the device if `make_step` made this step from one that was asked about."""
    known = _progress(step)
    if known.steps is None:
        known.steps = int(step)
    return known.steps


def advance(old_step: Array, new_step: Array, is_finite: Array) -> None:
    old, new = _progress(old_step), _progress(new_step)
    new.steps = None if old.steps is None else old.steps + 1
    new.were_finite = (*old.were_finite, is_finite)


def refuse_if_stuck(step: Array) -> None:
    """In a sound run this reads one flag in ten, from a step that is long finished."""
    known = _progress(step)
    flags = known.were_finite
    if len(flags) < MOST_SKIPS:
        return
    if flags[_STEPS_BETWEEN_READS - 1]:  # A run of skips can only start after it.
        known.were_finite = flags[_STEPS_BETWEEN_READS:]
    elif any(flags):
        known.were_finite = flags[1:]
    else:
        known.were_finite = ()  # The caller may mend the cause, and go on from this state.
        raise ValueError(
            f"the last {MOST_SKIPS} steps were all skipped, because the loss, the gradient or the update had a NaN or "
            f"an infinity. Common causes are a token outside the vocabulary, such as the label -100 (give it 0 in "
            f"weights= instead), a NaN in the data, and too high a learning rate. To find the cause, call the loss "
            f"function on a batch outside the step. The state that you passed is unchanged"
        )
