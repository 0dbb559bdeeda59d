"""`sweep`: the calling thread traces each program, while other threads compile and run them."""

import concurrent.futures
import itertools
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from jaxformer.study import storing
from jaxformer.study.arguments import whole_number
from jaxformer.study.results import Results, Row, label, summary_of

MOST_RUNS = 100_000
_RESERVED = ("seed", "exception")


def sweep(
    run: Callable[..., Mapping[str, Any]],
    *,
    seeds: int = 3,
    folder: str | os.PathLike[str] | None = None,
    **axes: Iterable[Any],
) -> Results:
    """Run an experiment for each seed and each combination of values, on every core and every local device.

    `run` is compiled whole, as by `jax.jit`. So it must be pure, and cannot call `float` on a result. Floats among the
    values are traced, so runs that differ only in them and in the seed share one program. Each other value, such as a
    name or a size, gets a program of its own. So do the floats if `run` needs to know them, as a `Config` does. That
    is slower, so the sweep then says why.

    Each run is a call of its own, so its result does not depend on the others. On a CPU there is one run at a time for
    each core, and otherwise one for each device. Under `jax.set_mesh`, the runs take turns on that mesh. A progress bar
    goes to standard error. A run that raises is reported there and in the table, and the others go on.

    Args:
        run: A function `run(key, **values)` that returns a dict of arrays. Its key is `jax.random.key(seed)`.
        seeds: The number of seeds, which count from 0.
        folder: A local folder, in which each result is stored as it finishes. A later sweep reads those that it needs,
            and makes only the missing runs. A result is stored under a hash of its traced program, its floats, its
            seed, the kind of device and JAX's version. So it is not used after a change to any code or data that it
            depends on. Nothing in the folder is deleted.
        **axes: For each keyword of `run`, a list of its values. There may be 100,000 runs in all.

    Returns:
        The `Results`, which print as a table. `plot.sweep` draws them.

    Raises:
        TypeError: If an axis is not a list of values.
        ValueError: If an axis is empty, or is named `seed` or `exception`.
        Exception: What the first run raised, if every run failed.

    Examples:
        >>> from jaxformer import study
        >>> def run(key, rate, power):
        ...     return {"loss": (rate - 0.25) ** power}
        >>> study.sweep(run, seeds=2, power=[2], rate=[0.25, 0.5, 1.0])
        power  rate  loss, by seed
        2      0.25  0, 0
        2      0.5   0.0625, 0.0625
        2      1     0.5625, 0.5625
        The best loss lies at the edge of the grid, at rate=0.25, for power=2.
    """
    seeds, grid = whole_number("seeds", seeds), {name: _values_of(name, axis) for name, axis in axes.items()}
    whole_number("the number of runs", seeds * math.prod(map(len, grid.values())), most=MOST_RUNS)
    path = None if folder is None else storing.open_folder(folder)
    rows: list[Row] = []
    by_program: dict[tuple[int | None, ...], list[Row]] = {}
    for combination in itertools.product(*map(enumerate, grid.values())):
        values = dict(zip(grid, (value for _, value in combination), strict=True))
        runs = [values | {"seed": seed} for seed in range(seeds)]
        by_program.setdefault(tuple(None if isinstance(x, float) else i for i, x in combination), []).extend(runs)
        rows += runs

    with tqdm(total=len(rows), desc="sweep", unit="run") as progress:
        runner = _Runner(run, list(grid), path, progress)
        try:
            for runs in by_program.values():
                runner.start(runs)
            runner.wait()
        finally:
            runner.stop()
    if all("exception" in row for row in rows):
        raise rows[0]["exception"]
    return Results(rows, grid)


def _values_of(name: str, axis: Any) -> list[Any]:
    if name in _RESERVED:
        raise ValueError(f"an axis cannot be named {name!r}, which the rows use. For the number of seeds, give seeds=")
    if isinstance(axis, str | bytes | Mapping) or not np.iterable(axis):
        raise TypeError(f"{name} must be a list of values, got {axis!r}. For one value, write {name}=[value]")
    values = list(itertools.islice(axis, MOST_RUNS + 1))
    if not values:
        raise ValueError(f"{name} must have at least one value")
    return [x.item() if isinstance(x, np.generic | Array) and not x.ndim else x for x in values]


def _check_results(results: Any, taken: set[str]) -> None:
    if not isinstance(results, Mapping) or not all(isinstance(name, str) for name in results):
        raise TypeError(f"run must return a dict of arrays, by name; got {type(results).__name__}")
    if clashes := taken.intersection(results):
        raise ValueError(f"run returns {clashes.pop()!r}, which the rows use already. Give it another name")
    for x in jax.tree.leaves(results):
        if isinstance(x, Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise TypeError("run cannot return a random key. Return its jax.random.key_data")


class _Program:
    """`run`, traced for some values. The others are floats, which it takes as arguments."""

    def __init__(self, run: Callable[..., Any], fixed: dict[str, Any], floats: dict[str, float]) -> None:
        self.floats, self.returned, self.constants = list(floats), list[str](), dict[str, Any]()

        def one_run(key: Array, floats: dict[str, Array]) -> dict[str, Any]:
            results = run(key, **fixed, **floats)
            _check_results(results, taken={*fixed, *floats, *_RESERVED})
            self.returned = list(results)  # JAX sorts a dict.
            # Such as a count of bytes, which 32 bits might not hold.
            self.constants = {name: x for name, x in results.items() if isinstance(x, int | float | str | np.generic)}
            return {name: x for name, x in results.items() if name not in self.constants}

        one_run.__name__ = "run"  # For JAX's errors.
        # With unused arguments left out, the program's text would not tell which of the floats it reads.
        self._jitted, self._lock = jax.jit(one_run, keep_unused=True), threading.Lock()
        self.traced = self._jitted.trace(jax.random.key(0), floats)
        self.lowered, self._compiled = dict[Any, Any](), dict[Any, Any]()

    def arguments(self, row: Row, device: Any) -> Any:
        """Call this and `lower` on the user's thread, since JAX keeps its settings for each thread."""
        floats = {name: jnp.asarray(row[name]) for name in self.floats}
        return jax.device_put((jax.random.key(row["seed"]), floats), device)

    def lower(self, row: Row, device: Any) -> Any:
        if device not in self.lowered:
            self.lowered[device] = self._jitted.lower(*self.arguments(row, device))
        return self.lowered[device]

    def compiled(self, device: Any) -> Any:
        with self._lock:
            if device not in self._compiled:
                self._compiled[device] = self.lowered[device].compile()
        return self._compiled[device]


class _Runner:
    """Fills in the rows of a sweep, from its folder or by running them."""

    def __init__(self, run: Callable[..., Any], axes: list[str], folder: Path | None, progress: Any) -> None:
        self.run, self.axes, self.folder, self.progress = run, axes, folder, progress
        self.pools = {device: concurrent.futures.ThreadPoolExecutor(count) for device, count in _threads().items()}
        self.turns, self.futures, self.lock = itertools.cycle(self.pools), list[Any](), threading.Lock()

    def start(self, rows: list[Row], *, trace_floats: bool = True) -> None:
        """For rows that differ only in their seeds, and in their floats if those are traced."""
        values = {name: rows[0][name] for name in self.axes}
        floats = {name: x for name, x in values.items() if trace_floats and isinstance(x, float)}
        try:
            program = _Program(self.run, {name: x for name, x in values.items() if name not in floats}, floats)
            lowered = program.lower(rows[0], device := next(iter(self.pools)))
            fingerprint = self.folder and storing.fingerprint(program.traced, lowered, device or jax.devices()[0])
        except Exception as error:
            self._start_otherwise(rows, list(floats), error)
            return
        for row in rows:
            self._start_one(program, row, fingerprint)

    def _start_otherwise(self, rows: list[Row], floats: list[str], error: Exception) -> None:
        """Errors of many types can mean that `run` needs the floats' values. Any other error will come again."""
        if not floats:
            for row in rows:
                self._fail(row, error)
            return
        for _, same in itertools.groupby(rows, lambda row: [row[name] for name in floats]):
            self.start(list(same), trace_floats=False)
        if "exception" not in rows[0]:
            self._say(f"Each value of {', '.join(floats)} is compiled apart, since tracing gave {summary_of(error)}")

    def _start_one(self, program: _Program, row: Row, fingerprint: Any) -> None:
        floats = {name: row[name] for name in program.floats}
        file = self.folder and storing.file_of(self.folder, fingerprint, row["seed"], floats)
        if file and (arrays := storing.read(file)) is not None:
            self._finish(program, row, arrays)
            return
        program.lower(row, device := next(self.turns))
        arguments = program.arguments(row, device)
        self.futures.append(self.pools[device].submit(self._run_one, program, row, device, arguments, file))

    def _run_one(self, program: _Program, row: Row, device: Any, arguments: Any, file: Path | None) -> None:
        try:
            arrays = [np.array(x) for x in jax.tree.leaves(program.compiled(device)(*arguments))]
        except Exception as error:
            self._fail(row, error)
            return
        try:
            if file:
                storing.write(file, self._name(row), arrays)
        except OSError as error:  # The result is still returned.
            warnings.warn(f"the result for {self._name(row)} could not be stored: {error}", stacklevel=1)
        self._finish(program, row, arrays)

    def _finish(self, program: _Program, row: Row, arrays: list[np.ndarray]) -> None:
        results = program.traced.out_tree.unflatten([x[()] for x in arrays])
        results |= {name: np.array(x)[()] for name, x in program.constants.items()}
        row.update({name: results[name] for name in program.returned})
        with self.lock:
            self.progress.update()

    def _fail(self, row: Row, error: Exception) -> None:
        row["exception"] = error
        self._say(f"The run with {self._name(row)} failed: {summary_of(error)}")
        with self.lock:
            self.progress.update()

    def _say(self, message: str) -> None:
        self.progress.write(message, sys.stderr)

    def _name(self, row: Row) -> str:
        return ", ".join(f"{name}={label(row[name], 8)}" for name in [*self.axes, "seed"])

    def wait(self) -> None:
        for future in self.futures:
            future.result()

    def stop(self) -> None:
        """After an interruption, the runs that have started still finish, and are stored."""
        for pool in self.pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


def _threads() -> dict[Any, int]:
    """How many runs each device takes at once. The device None is wherever the user has told JAX to compute."""
    if not jax.sharding.get_abstract_mesh().empty or jax.config.jax_default_device is not None:  # type: ignore[attr-defined]
        return {None: 1}
    devices = jax.local_devices()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {device: math.ceil(cores / len(devices)) if device.platform == "cpu" else 1 for device in devices}
