"""Checkpoints of a train state, and a run that can be stopped or killed at any moment."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jaxformer._core import checks, paths
from jaxformer.config import Config
from jaxformer.storage.format import config_from_json, config_to_json
from jaxformer.training import claims, contents
from jaxformer.training.step import TrainState, steps_taken

FORMAT_VERSION = 2
_COMMITTED = "commit_success.txt"  # In a bucket, this marks a checkpoint as whole.
_ORBAX_ITEMS = {"state", "run", "_CHECKPOINT_METADATA", _COMMITTED}
_FREE_TO_CHANGE = ("backend", "remat")  # They choose how the same function is computed.
_RETIRED = ".jaxformer-retired"  # One rename retires a checkpoint, so a kill cannot leave half of it in view.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STEPS_BETWEEN_POLLS = 10  # Processes must talk to agree that one of them was signalled.


class Checkpoints:
    """A folder of one run's checkpoints, to be used as a context manager round the training loop.

        with Checkpoints("runs/a/checkpoints", cfg, resume=True) as checkpoints:
            state = checkpoints.restore(state)
            for index in range(int(state.step), steps):
                state, metrics = step(state, batch_for(index))
                checkpoints.update(state)
            checkpoints.save(state)

    A checkpoint counts only once it is whole, and its checksums are verified when it is restored. The folder is local
    or on gs://, and a second live run on it is refused. Inside the `with`, Ctrl-C or SIGTERM makes the next `update`
    save and exit with status 130 or 143; a second one acts at once.

    Args:
        resume: go on from the newest checkpoint, if there is one. Otherwise start afresh: an earlier run's folder is
            first renamed to `<name>.1`, `<name>.2`, …, and never overwritten.
        every: the steps between checkpoints.
        keep: how many of the newest to keep.
        settings: anything else that a resumed run must share with the first, such as the seed, as JSON values.
    """

    def __init__(
        self,
        directory: paths.PathLike,
        cfg: Config,
        *,
        resume: bool,
        every: int = 500,
        keep: int = 2,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder, self._every = paths.resolve(directory), checks.positive_int("every", every)
        self._remote, keep = paths.is_remote(self._folder), checks.positive_int("keep", keep)
        if self._remote and not str(self._folder).startswith("gs://"):
            raise ValueError(f"Orbax writes checkpoints to a local folder or to gs://, not to {directory}")
        self.directory: Any = self._folder if self._remote else Path(os.fspath(self._folder))
        self._run = json.loads(json.dumps({"config": config_to_json(cfg), "settings": dict(settings or {})}))
        self._signal, self._handlers = 0, dict[int, Any]()
        self._claim: claims.Claim | None = None
        self._is_entered = self._awaits_restore = False
        self._on_first_process(lambda: self._prepare(resume))
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, todelete_subdir=_RETIRED)
        self._manager = ocp.CheckpointManager(self._folder, options=options)
        self._notice_newest(known=None)

    def _notice_newest(self, known: int | None) -> None:
        if (latest := self._manager.latest_step()) not in (None, known):
            self._awaits_restore = True
            self._check_same_run(self._read_run(latest))

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Have the folder to ourselves. Another run may have written to it since we last did."""

        def claim() -> None:
            if self._remote or os.access(self._folder, os.W_OK):  # A folder that can only be read needs none.
                self._claim = claims.Claim(self._folder)

        known = self._manager.latest_step()
        try:
            self._on_first_process(claim)
            self._manager.reload()
            self._notice_newest(known)
            yield
        finally:
            if self._claim is not None:
                self._claim.close()
            self._claim = None

    def _on_first_process(self, work: Callable[[], None]) -> None:
        """The other processes wait for it, and fail with it."""
        failed = True
        try:
            if jax.process_index() == 0:
                work()
            failed = False
        finally:
            if jax.process_count() > 1:
                failed = multihost_utils.process_allgather(np.bool_(failed)).any()
        if failed:
            raise ValueError(f"process 0 could not use {self.directory}: its error says why")

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()] if self._folder.is_dir() else []

    def _prepare(self, resume: bool) -> None:
        for path in (self._folder / name for name in self._names() if name.isdecimal()):
            # In a bucket, an unfinished checkpoint already has its final name.
            unfinished = self._remote and path.is_dir() and {child.name for child in path.iterdir()} <= _ORBAX_ITEMS
            if not (unfinished or (path / "run").is_dir()):
                raise ValueError(f"{path} is not a jaxformer checkpoint: give checkpoints a folder of their own")
        if not resume:
            with contextlib.closing(claims.Claim(self._folder)) as claim:
                self._set_aside(claim)

    def _set_aside(self, claim: claims.Claim) -> None:
        names = self._names()
        if not any(name.isdecimal() for name in names):
            return
        if foreign := [name for name in names if not (name.startswith(".") or name.partition(".")[0].isdecimal())]:
            raise ValueError(
                f"{self.directory} holds an earlier run's checkpoints beside other files ({foreign[0]}), so it cannot "
                f"be set aside: resume, or give checkpoints a folder of their own"
            )
        number = 1
        while (aside := self._folder.parent / f"{self._folder.name}.{number}").exists():
            number += 1
        self._folder.rename(aside)
        claim.renew()
        (aside / claims.NAME).unlink()
        print(f"An earlier run's checkpoints were moved to {aside}", file=sys.stderr)

    def restore(self, state: TrainState) -> TrainState:
        """The newest checkpoint, laid out like `state` on that one's devices; `state` itself if there is none."""
        self._manager.wait_until_finished()
        if (step := self._manager.latest_step()) is None:
            return state
        run, own, folder = self._read_run(step), contents.stored_form(state), self._folder / str(step) / "state"
        was, now = run.get("optimizer"), contents.optimizer_kind(state.opt_state)
        with self._blaming(step):
            reader = ocp.Checkpointer(handler := ocp.StandardCheckpointHandler())
            saved = handler.metadata(folder).tree
            if "checksums" in run and contents.by_name(saved).keys() != run["checksums"].keys():
                raise ValueError("its list of arrays has changed")
        if was is not None and was != now:
            raise ValueError(
                f"cannot resume from {self.directory}: it holds another optimizer, whose state was "
                f"{', '.join(was)} and is now {', '.join(now)}"
            )
        if reason := contents.misfit(saved, own):
            raise ValueError(f"cannot resume from {self.directory}: {reason}")

        with self._blaming(step):
            # The tree as it was saved, so that a part that has gained an empty slot since still fits.
            wanted = contents.by_name(jax.tree.map(ocp.utils.to_shape_dtype_struct, own))
            target = jax.tree.map_with_path(lambda path, _: wanted[contents.name_of(path)], saved)
            restored = jax.tree.map(contents.as_words, reader.restore(folder, args=ocp.args.StandardRestore(target)))
            for name, word in contents.checksums(restored).items() if "checksums" in run else ():
                if word != run["checksums"][name]:
                    raise ValueError(f"{name} does not match its checksum")
        self._awaits_restore = False
        return contents.filled(state, contents.by_name(restored))

    @contextlib.contextmanager
    def _blaming(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on whatever its storage layers raise.
            earlier = [other for other in self._manager.all_steps() if other < step]
            way_on = f"go back to step {max(earlier)}" if earlier else "start afresh, since there is no earlier one"
            raise ValueError(
                f"cannot resume from {self._folder / str(step)}: it is damaged ({str(error)[:400]}). "
                f"Move that folder away to {way_on}"
            ) from error

    def _read_run(self, step: int) -> dict[str, Any]:
        with self._blaming(step):
            run = dict(self._manager.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))["run"])
            if (run["format_version"] != 1 or "crc32" in run) and run.pop("crc32") != _crc(run):
                raise ValueError("its record of the run does not match its checksum")
        return run

    def _check_same_run(self, saved: dict[str, Any]) -> None:
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{self.directory} was written by a newer jaxformer (format {saved['format_version']})")
        old, new = (vars(config_from_json(run["config"])) for run in (saved, self._run))
        changes = [
            f"{name} was {before.get(name)!r} and is now {after.get(name)!r}"
            for before, after, free in ((old, new, _FREE_TO_CHANGE), (saved["settings"], self._run["settings"], ()))
            for name in before | after
            if name not in free and before.get(name) != after.get(name)
        ]
        if changes:
            raise ValueError(f"cannot resume from {self.directory} with other settings: {'; '.join(changes)}")

    def save(self, state: TrainState) -> None:
        """Write a checkpoint now, unless this step already has one, and wait until it is whole."""
        _finish_before_talking(state)
        with contextlib.nullcontext() if self._is_entered else self._claimed():
            self._start_saving(state)
            while self._manager.is_saving_in_progress():  # Orbax would take a long wait for saving too often, and warn.
                time.sleep(0.005)
            self._manager.wait_until_finished()
            self._sweep()

    def _start_saving(self, state: TrainState) -> None:
        self._manager.wait_until_finished()
        step, latest = steps_taken(state), self._manager.latest_step()
        if self._awaits_restore or step < (latest or 0):
            raise ValueError(f"{self.directory} already holds step {latest}: call restore first")
        if step == latest:
            return
        _finish_before_talking(state)
        self._on_first_process(self._sweep)
        tree = contents.stored_form(state)
        run = self._run | {
            "format_version": FORMAT_VERSION,
            "optimizer": contents.optimizer_kind(state.opt_state),
            "checksums": contents.checksums(tree),
        }
        items = ocp.args.Composite(state=ocp.args.StandardSave(tree), run=ocp.args.JsonSave(run | {"crc32": _crc(run)}))
        self._manager.save(step, args=items, force=True)

    def _sweep(self) -> None:
        """Delete retired and unfinished checkpoints, once it is sure that the folder is still this run's."""
        if self._claim is None:
            return
        self._claim.renew()
        for path in (self._folder / name for name in self._names()):
            is_uncommitted = self._remote and path.name.isdecimal() and not (path / _COMMITTED).exists()
            if is_uncommitted or ".orbax-checkpoint-tmp" in path.name or path.name == _RETIRED:
                path.rmtree(missing_ok=True)

    def update(self, state: TrainState) -> None:
        """Call after every step. Saves when that is due; after Ctrl-C or SIGTERM, saves and exits.

        Inside the `with`, it saves in the background. Between saves it does not wait for the device, as long as the
        states come from `make_step`. Several processes wait at every tenth step, to agree on whether to stop.
        """
        step, stop = steps_taken(state), self._signal
        if jax.process_count() > 1:
            polled = step % _STEPS_BETWEEN_POLLS == 0
            if polled:
                _finish_before_talking(state)
            stop = int(multihost_utils.process_allgather(np.int32(stop)).max()) if polled else 0
        if stop:
            self.save(state)
            print(
                f"\nStopped by {signal.Signals(stop).name}; step {step} is saved in {self.directory}", file=sys.stderr
            )
            raise SystemExit(128 + stop)
        if step % self._every == 0 and self._is_entered:
            self._start_saving(state)
        elif step % self._every == 0:  # Nothing would wait for it when the program ends.
            self.save(state)

    def __enter__(self) -> Self:
        def note(number: int, frame: Any) -> None:
            self._signal = number
            self._release_signals()

        self._exits = contextlib.ExitStack()
        self._exits.enter_context(self._claimed())
        self._is_entered = True
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, note) for number in _SIGNALS}
        return self

    def _release_signals(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._release_signals()
        self._is_entered = False
        with self._exits:
            self._manager.wait_until_finished()
            if kind is None:
                self._sweep()
        if self._signal and kind is None:  # It came after the last `update`.
            raise SystemExit(128 + self._signal)


def _finish_before_talking(state: TrainState) -> None:
    """On CPUs, a collective that starts beside a running step's can deadlock with them."""
    jax.block_until_ready(state)


def _crc(run: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(run, sort_keys=True).encode())
