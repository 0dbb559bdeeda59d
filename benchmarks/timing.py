"""Interleaved timing, shared by the benchmarks."""

import contextlib
import itertools
import os
import platform
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import numpy as np

Timer = Callable[[int], float]  # Makes that many calls and returns the seconds per call.


def timer(fn: Callable[[], object]) -> Timer:
    """`fn` must wait for its result."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            fn()
        return (time.perf_counter() - start) / calls

    return run


def race(timers: dict[str, Timer], rounds: int, turn: float = 0.15, least: float = 0.0) -> dict[str, list[float]]:
    """Seconds per call in each round. Contenders take turns of about `turn` seconds, in rotating order.

    Rounds go on until there are `rounds` of them and `least` seconds have passed.
    """
    first = {name: run(1) for name, run in timers.items()}
    calls = {name: 1 if first[name] > 4 * turn else max(1, round(turn / run(1))) for name, run in timers.items()}
    names, times = list(timers), {name: [] for name in timers}
    end = time.perf_counter() + least
    for index in itertools.takewhile(lambda i: i < rounds or time.perf_counter() < end, itertools.count()):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            time.sleep(0.02)  # Lets the last contender's threads stop spinning.
            times[name].append(timers[name](calls[name]))
    return times


def ratio(times: dict[str, list[float]], peers: list[str], ours: str = "jaxformer") -> float:
    """The fastest peer's time ÷ ours, as the median over rounds, so that the machine's drift cancels."""
    return min(statistics.median(t / u for t, u in zip(times[peer], times[ours], strict=True)) for peer in peers)


def check(name: str, theirs, ours, limit: float) -> None:
    """Stop unless a peer's output and gradients are ours. Norms are compared, since rounding can flip a few ReLUs."""
    for index, (a, b) in enumerate(zip(theirs, ours, strict=True)):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        if not (error := np.linalg.norm(a - b) / np.linalg.norm(b)) < limit:
            sys.exit(f"{name}'s {'gradient' if index else 'output'} differs from ours by {error:.1e}")


class Failures:
    """Lets a benchmark go on after a mismatch or an error, and fail once it has run the rest."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    @contextlib.contextmanager
    def noted(self, case: str) -> Iterator[None]:
        try:
            yield
        except SystemExit as stop:  # As from `check`.
            self._note(f"FAILED: {case}: {stop}")
        except Exception as error:
            traceback.print_exc()
            self._note(f"FAILED: {case}: {type(error).__name__}")

    def _note(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)
        self.lines.append(line)

    def exit_if_any(self) -> None:
        if self.lines:
            sys.exit("\n".join(["", *self.lines]))


def print_header(*columns: str) -> None:
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")


def describe(*packages: str) -> str:
    import jax

    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
        name = f"{models[0].split(': ')[1] if models else platform.processor()}, {os.cpu_count()} cores"
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("jax", *packages))
    return f"{name}; Python {platform.python_version()}, {versions}"
