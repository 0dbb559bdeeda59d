"""Comparing a mode with each sequence alone, and finding the first part at which they differ."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer._core import parts
from jaxformer.analysis.checking import modes
from jaxformer.analysis.checking.modes import JUNK, Call, Sample
from jaxformer.analysis.checking.subject import Subject

LEAST_TOLERANCE, MOST_TOLERANCE = 2e-5, 1e-2
JITTER = 2**-22  # About two of float32's rounding steps.


class Reference:
    """What each sequence gives alone. Other modes may differ from that by `tolerance`."""

    def __init__(self, subject: Subject, sample: Sample, *, is_pooled: bool) -> None:
        self.subject, self.sample, self.is_pooled = subject, sample, is_pooled
        self.calls = modes.alone(sample.count, sample.length)
        self.outputs = np.concatenate(list(subject.run_each(sample, self.calls, is_decoded=False, is_traced=False)))
        self.tolerance = float(np.clip(10 * self._effect_of_rounding(), LEAST_TOLERANCE, MOST_TOLERANCE))

    def _effect_of_rounding(self) -> float:
        """How far the outputs move if the weights are rounded otherwise. Some models magnify that far more."""
        rng = np.random.default_rng(0)

        def jittered(x: Any) -> Any:
            if not np.ndim(x) or not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            return x * rng.uniform(1 - JITTER, 1 + JITTER, (1,) * (x.ndim - 1) + x.shape[-1:]).astype(x.dtype)

        subject = self.subject._replace(params=jax.tree.map(jittered, self.subject.params))
        outputs = subject.run_each(self.sample, self.calls, is_decoded=False, is_traced=False)
        return max(_difference(call, out, self.outputs) for call, out in zip(self.calls, outputs, strict=True))

    def difference(self, calls: list[Call], *, is_decoded: bool) -> float:
        outputs = self.subject.run_each(self.sample, calls, is_decoded=is_decoded, is_traced=False)
        return max(_difference(call, out, self.outputs) for call, out in zip(calls, outputs, strict=True))

    def first_part_that_differs(self, calls: list[Call], *, is_decoded: bool) -> str | None:
        expected, differing = self._notes_alone, set()
        traces = self._looped.run_each(self.sample, calls, is_decoded=is_decoded, is_traced=True)
        for call, notes in zip(calls, traces, strict=True):
            for name in notes.keys() & expected.keys():
                is_per_token = notes[name].shape == call.tokens.shape + expected[name].shape[2:]
                if is_per_token and _difference(call, notes[name], expected[name]) > self.tolerance:
                    differing.add(name)
        for path, moment in expected:
            if (path, moment) in differing:
                return self.subject.public_path(_names_in_params(self._looped, path))
        return "head" if self.is_pooled else None  # What a head has pooled is not traced.

    @functools.cached_property
    def _looped(self) -> Subject:
        return self.subject.looped()

    @functools.cached_property
    def _notes_alone(self) -> dict[tuple[str, str], np.ndarray]:
        """In the order in which they were computed."""
        traces = list(self._looped.run_each(self.sample, self.calls, is_decoded=False, is_traced=True))
        return {name: np.concatenate([notes[name] for notes in traces]) for name in traces[0]}


def _difference(call: Call, found: np.ndarray, alone: np.ndarray) -> float:
    """The largest error in a real token, or in a pooled row, as a share of its largest value. It is inf for a NaN.

    Each token is measured by its own size, since some published models make one token thousands of times larger than
    the others. A token below the median size is measured by that.
    """
    expected = alone[call.sequences]
    if found.shape[:2] == call.tokens.shape:
        rows, slots = np.nonzero(call.tokens != JUNK)
        found, expected = found[rows, slots], expected[rows, call.tokens[rows, slots]]
    if not found.size:
        return 0.0
    found, expected = (x.reshape(len(x), -1).astype(np.promote_types(x.dtype, np.float32)) for x in (found, expected))
    is_ruled_out = (found == -np.inf) & (expected == -np.inf)  # As a head may do to some logits.
    found[is_ruled_out] = expected[is_ruled_out] = 0
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return np.inf
    sizes = np.maximum(abs(found), abs(expected)).max(axis=1)
    sizes = np.maximum(sizes, max(np.median(sizes), 1e-30))
    return float((abs(found - expected).max(axis=1) / sizes).max())


def _names_in_params(subject: Subject, path: str) -> list[str]:
    """As much of a trace's path as leads to a part in the params. One that was made on the spot is not there."""
    names = [name.partition("#")[0] for name in path.split(".")]
    if subject.is_model and names[0] in ("blocks", "final_norm"):
        names.insert(0, "stack")
    node = subject.params
    for depth, name in enumerate(names):
        known, children, _ = parts.one_level(node)
        if name not in known:
            return names[:depth]
        node = children[known.index(name)]
    return names
