"""Comparing a mode with each sequence alone, and finding the first part at which they differ."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxformer._core import static_leaves
from jaxformer._core.axes import path_names
from jaxformer._core.dtypes import floats_of, is_float
from jaxformer.analysis.checking import calls, measuring, report
from jaxformer.analysis.checking.calls import JUNK, Call
from jaxformer.analysis.checking.measuring import Expected
from jaxformer.analysis.checking.report import Result
from jaxformer.analysis.checking.running import Gradients, Runner, Sharding
from jaxformer.analysis.checking.sample import Sample
from jaxformer.analysis.checking.subject import Subject
from jaxformer.site import slots
from jaxformer.site.attend import UndecodableError

TOLERANCES, GRADIENT_TOLERANCES = (2e-5, 1e-2), (2e-4, 5e-2)  # The least and the most.
JITTER = 2**-22  # About two of float32's rounding steps.
SEQUENCES_WITH_GRADIENTS = 2
NAN = "NaN or infinity"


class Reference:
    """What each sequence gives alone, with one copy of the weights."""

    def __init__(self, subject: Subject, runner: Runner, *, is_pooled: bool) -> None:
        self.subject, self.runner, self.is_pooled = subject, runner, is_pooled
        self.calls = calls.alone(runner.sample.count, runner.sample.length)
        self._gradients: dict[int | None, list[Gradients]] = {}

    @functools.cached_property
    def outputs(self) -> Expected:
        found = self.runner.outputs(self.subject.params, self.calls)
        return Expected(np.concatenate(list(found)), is_pooled=self.is_pooled)

    def difference(self, mode: list[Call], sharding: Sharding | None = None, params: Any = None) -> float:
        found = self.runner.outputs(params or self.subject.params, mode, sharding)
        return max(map(self.outputs.difference, mode, found))

    @functools.cached_property
    def tolerance(self) -> float:
        """From how far the outputs move if the weights are rounded otherwise. Some models magnify that far more."""
        effect = self.difference(self.calls, params=self.subject.jittered(JITTER).params)
        return float(np.clip(10 * effect, *TOLERANCES))

    def cotangent(self, call: Call, kept: int | None = None) -> np.ndarray:
        """A random number for each output of each real token, or of the first `kept`. A norm's plain sum is fixed."""
        if self.is_pooled:
            return self._random[call.sequences, 0]
        found = self._random[call.sequences[:, None], call.tokens]
        found[(call.tokens == JUNK) | (call.tokens >= (kept or np.inf))] = 0
        return found

    @functools.cached_property
    def _random(self) -> np.ndarray:
        shape = (SEQUENCES_WITH_GRADIENTS, self.outputs.values.shape[1], *self.outputs.shape)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def gradients(self, kept: int | None = None) -> list[Gradients]:
        if kept not in self._gradients:
            self._gradients[kept] = [
                self.runner.gradients(self.subject.params, call, self.cotangent(call, kept))
                for call in self.calls[:SEQUENCES_WITH_GRADIENTS]
            ]
        return self._gradients[kept]

    def gradient_differences(
        self, mode: list[Call], kept: int | None, sharding: Sharding | None, params: Any = None
    ) -> Iterator[list[float]]:
        """For each call, that of each weight and then that of the input."""
        alone = self.gradients(kept)
        for call in mode:
            found = self.runner.gradients(params or self.subject.params, call, self.cotangent(call), sharding)
            by_row = zip(*(alone[sequence].of_weights for sequence in call.sequences), strict=True)
            differences = measuring.of_weights(found.of_weights, [functools.reduce(np.add, each) for each in by_row])
            if found.of_input is None:
                yield [*differences, 0.0]
            else:
                expected = np.concatenate([each.of_input for each in alone])
                yield [*differences, measuring.of_tokens(call, found.of_input, expected)]

    @functools.cached_property
    def gradient_tolerance(self) -> float:
        mode, params = self.calls[:SEQUENCES_WITH_GRADIENTS], self.subject.jittered(JITTER).params
        effect = max(map(max, self.gradient_differences(mode, None, None, params)))
        return float(np.clip(10 * effect, *GRADIENT_TOLERANCES))


class Comparison:
    """Runs each mode with the weights as they were given, and then with a perturbed copy."""

    def __init__(self, subject: Subject, sample: Sample, sharding: Sharding | None, *, is_pooled: bool) -> None:
        self.subject, self.sample, self.sharding, self.is_pooled = subject, sample, sharding, is_pooled
        self.runner = Runner(subject, sample)
        self.given = self._reference(subject)
        self.references = [self.given]

    def _reference(self, subject: Subject) -> Reference:
        return Reference(subject, self.runner, is_pooled=self.is_pooled)

    def alone(self) -> Result:
        """It also admits the perturbed copy, unless that lies outside what some part is defined for."""
        result = self.outputs(self.given.calls)
        if result.verdict == "ok" and floats_of(self.subject.params):
            perturbed = self._reference(self.subject.perturbed())
            if perturbed.difference(perturbed.calls) < np.inf:
                self.references.append(perturbed)
        return result

    def outputs(self, mode: list[Call], sharding: Sharding | None = None) -> Result:
        def compare(reference: Reference) -> Result:
            difference = reference.difference(mode, sharding)
            if difference <= reference.tolerance:
                return Result("ok", difference)
            return _failure(difference, lambda: self._first_that_differs(reference, mode, sharding))

        def trace_looped() -> None:
            list(self._tracer.outputs(self._tracer.subject.params, mode, sharding))

        return self._with_each_reference(compare, trace_looped)

    def gradients(self, mode: list[Call], kept: int | None = None, sharding: Sharding | None = None) -> Result:
        """`mode` has the first two sequences. With `kept`, only that many tokens of each get a cotangent."""

        def compare(reference: Reference) -> Result:
            # Rounding can put a ReLU on the other side of its kink. Unlike a fault, that goes away with nearby weights.
            for seed in range(3):
                nearby = self._reference(reference.subject.jittered(1e-3, seed)) if seed else reference
                differences = np.max(list(nearby.gradient_differences(mode, kept, sharding)), axis=0)
                if (difference := float(differences.max())) <= reference.gradient_tolerance:
                    return Result("ok", difference)
                if difference == np.inf:
                    break

            def blame() -> str | None:
                return self._last_that_differs(nearby, mode, kept, sharding) or self._holder_of_weight(differences[:-1])

            return _failure(difference, blame)

        def trace_looped() -> None:
            self._tracer.gradients(self._tracer.subject.params, mode[0], self.given.cotangent(mode[0]), sharding)

        return self._with_each_reference(compare, trace_looped)

    @functools.cached_property
    def why_no_gradient(self) -> str | None:
        try:
            self.given.gradients()
        except Exception as error:
            return f"taking a gradient {described(error)}"
        return None

    def _with_each_reference(self, compare: Callable[[Reference], Result], trace_looped: Callable[[], None]) -> Result:
        results = []
        for reference in self.references:
            try:
                result = compare(reference)
            except UndecodableError:
                return Result("skipped", reason="a part attends with a bias=, which cannot be decoded")
            except Exception as error:
                return Result("FAILED", part=self._part_that_raised(error, trace_looped), reason=described(error))
            if result.verdict == "FAILED":
                reasons = [result.reason, None if reference is self.given else "with perturbed weights"]
                return result._replace(reason=", ".join(filter(None, reasons)) or None)
            results.append(result)
        return max(results)

    @functools.cached_property
    def _tracer(self) -> Runner:
        return Runner(self.subject.looped(), self.sample, is_traced=True)

    def _part_that_raised(self, error: Exception, trace_looped: Callable[[], None]) -> str | None:
        if self.subject.cfg.scan_layers:  # Only a loop tells which layer it was.
            try:
                trace_looped()
                return None
            except Exception as again:
                error = again
        return self._tracer.subject.part_at(path) if (path := slots.path_of(error)) else None

    def _first_that_differs(self, reference: Reference, mode: list[Call], sharding: Sharding | None) -> str | None:
        params = reference.subject.looped().params
        alone = list(self._tracer.outputs(params, reference.calls))
        found = list(self._tracer.outputs(params, mode, sharding))
        for name in alone[0]:  # In the order in which they were computed.
            expected = Expected(np.concatenate([notes[name] for notes in alone]))
            for call, notes in zip(mode, found, strict=True):
                is_comparable = name in notes and expected.fits(call, notes[name])
                if is_comparable and expected.difference(call, notes[name]) > reference.tolerance:
                    return self._tracer.subject.part_at(name[0])
        return "head" if self.is_pooled else None  # What a head has pooled is not traced.

    def _last_that_differs(
        self, reference: Reference, mode: list[Call], kept: int | None, sharding: Sharding | None
    ) -> str | None:
        """The part that the backward pass reaches with a right gradient, and leaves with a wrong one."""
        params, layers = reference.subject.looped().params, self.subject.cfg.num_layers
        alone = [
            self._tracer.gradients(params, call, reference.cotangent(call, kept)).of_parts
            for call in reference.calls[:SEQUENCES_WITH_GRADIENTS]
        ]
        found = [self._tracer.gradients(params, call, reference.cotangent(call), sharding).of_parts for call in mode]
        for layer in reversed(range(layers + 1)):
            for name in reversed(alone[0]):
                expected = np.concatenate([each[name][layer] for each in alone])
                differences = [
                    measuring.of_tokens(call, each[name][layer], expected)
                    for call, each in zip(mode, found, strict=True)
                    if name in each and each[name].shape[3:] == expected.shape[2:]
                ]
                if max(differences, default=0) > reference.gradient_tolerance:
                    path, side, _ = name
                    if layer < layers and not path.startswith("embedding"):
                        path = f"blocks.{layer}.{path}"
                    # The gradient of an output was made by the part that used it.
                    return self._tracer.subject.part_at(path if side == "input" else path.rpartition(".")[0] or path)
        return None

    def _holder_of_weight(self, differences: np.ndarray) -> str | None:
        paths = [path for path, leaf in jax.tree.leaves_with_path(self.subject.params) if is_float(leaf)]
        if not paths or not differences.max():
            return None
        return self.subject.part_at(".".join(path_names(paths[differences.argmax()])[:-1]))

    def without_gradient(self) -> list[str]:
        first, second = (each.of_weights for each in self.references[-1].gradients())
        sums = (abs(a) + abs(b) for a, b in zip(first, second, strict=True))
        hidden = static_leaves.hide(self.subject.params)
        gradients = jax.tree.map(lambda x: next(sums) if is_float(x) else np.zeros(x.shape, bool), hidden)
        looped = static_leaves.hide(self.subject._replace(params=gradients).looped().params)
        is_reached = jax.tree.map(lambda x: bool(np.asarray(x).any()) if is_float(x) else None, looped)
        return report.without_gradient(self.subject, is_reached)

    def summary(self) -> str:
        tolerance = max(reference.tolerance for reference in self.references)
        if floats_of(self.subject.params) and len(self.references) == 1:
            return f"Tolerance: {tolerance:.0e}. Perturbed weights gave NaN, so they were not used."
        return f"Tolerance: {tolerance:.0e}."


def _failure(difference: float, blame: Callable[[], str | None]) -> Result:
    part = None
    with contextlib.suppress(Exception):  # The failure stands, even if these layers cannot be looped and traced.
        part = blame()
    return Result("FAILED", part=part, reason=NAN) if difference == np.inf else Result("FAILED", difference, part)


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"raised {type(error).__name__}: {first_line:.200}"
