"""Checkpoints of a train state, and a run that can be stopped or killed at any moment."""

import json
import os
import shutil
import signal
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jaxformer import checks
from jaxformer.config import Config
from jaxformer.storage import config_from_json, config_to_json
from jaxformer.training.step import TrainState

FORMAT_VERSION = 1
_FREE_TO_CHANGE = ("backend", "remat")  # They choose how the same function is computed.
_RETIRED = ".jaxformer-retired"  # One rename retires a checkpoint, so a kill cannot leave half of it in view.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STEPS_BETWEEN_POLLS = 10  # Processes must talk to agree that one of them was signalled.


class Checkpoints:
    """A folder of one run's checkpoints, to be used as a context manager round the training loop.

        with Checkpoints("runs/a/checkpoints", cfg, resume=True) as checkpoints:
            state = checkpoints.restore(state)
            while state.step < steps:
                state, metrics = step(state, batch_for(state.step))
                checkpoints.update(state)
            checkpoints.save(state)

    A checkpoint is written under a temporary name and renamed when whole. Inside the `with`, Ctrl-C or SIGTERM makes
    the next `update` save and exit with status 130 or 143; a second one acts at once.

    Args:
        resume: go on from the newest checkpoint, if there is one. Otherwise start afresh: an earlier run's folder is
            first renamed to `<name>.1`, `<name>.2`, …, and never overwritten.
        every: the steps between checkpoints.
        keep: how many of the newest to keep.
        settings: anything else that a resumed run must share with the first, such as the seed, as JSON values.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        cfg: Config,
        *,
        resume: bool,
        every: int = 500,
        keep: int = 2,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.directory, self._every = Path(directory).resolve(), checks.positive_int("every", every)
        self._run = json.loads(
            json.dumps(
                {"format_version": FORMAT_VERSION, "config": config_to_json(cfg), "settings": dict(settings or {})}
            )
        )
        self._signal, self._handlers = 0, dict[int, Any]()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=checks.positive_int("keep", keep),
            enable_async_checkpointing=False,
            todelete_subdir=_RETIRED,
        )
        for path in self.directory.glob("[0-9]*"):
            if path.name.isdecimal() and not (path / "run").is_dir() and path.exists():
                raise ValueError(f"{path} is not a jaxformer checkpoint: give checkpoints a folder of their own")
        if not resume and jax.process_index() == 0:
            self._set_aside()
        multihost_utils.sync_global_devices("jaxformer.Checkpoints")
        self._manager = ocp.CheckpointManager(self.directory, options=options)
        self._awaits_restore = (latest := self._manager.latest_step()) is not None
        if latest is not None:
            self._check_same_run(self._read(latest, run=ocp.args.JsonRestore())["run"])

    def _set_aside(self) -> None:
        if not self.directory.is_dir():
            return
        names = [path.name for path in self.directory.iterdir()]
        if not any(name.isdecimal() for name in names):
            return
        if foreign := [name for name in names if not (name.startswith(".") or name.partition(".")[0].isdecimal())]:
            raise ValueError(
                f"{self.directory} holds an earlier run's checkpoints beside other files ({foreign[0]}), so it cannot "
                f"be set aside: resume, or give checkpoints a folder of their own"
            )
        number = 1
        while (aside := self.directory.with_name(f"{self.directory.name}.{number}")).exists():
            number += 1
        self.directory.rename(aside)
        print(f"An earlier run's checkpoints were moved to {aside}", file=sys.stderr)

    def restore(self, state: TrainState) -> TrainState:
        """The newest checkpoint, laid out like `state` on that one's devices; `state` itself if there is none."""
        if (step := self._manager.latest_step()) is None:
            return state
        saved = self._read(step, run=ocp.args.JsonRestore())["run"]["dtypes"]
        if saved != _dtypes(state):  # Orbax would cast without a word.
            raise ValueError(
                f"cannot resume from {self.directory}: its state has arrays {saved}, and this one {_dtypes(state)}"
            )
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, _stored_form(state))
        restored = self._read(step, state=ocp.args.StandardRestore(target))["state"]
        self._awaits_restore = False
        key = jax.random.wrap_key_data(restored.pop("key"), impl=jax.random.key_impl(state.key))
        return TrainState(**restored, key=jax.device_put(key, state.key.sharding))

    def _read(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax passes on whatever its storage layers raise.
            raise ValueError(
                f"cannot resume from {self.directory / str(step)}: it is damaged, or holds another model or optimizer. "
                f"Move that folder away to go back to the checkpoint before it. Orbax said: {str(error)[:400]}"
            ) from error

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
        """Write a checkpoint now, unless this step already has one."""
        step, latest = int(state.step), self._manager.latest_step()
        if self._awaits_restore or step < (latest or 0):
            raise ValueError(f"{self.directory} already holds step {latest}: call restore first")
        if step != latest:
            items = ocp.args.Composite(
                state=ocp.args.StandardSave(_stored_form(state)),
                run=ocp.args.JsonSave(self._run | {"dtypes": _dtypes(state)}),
            )
            self._manager.save(step, args=items, force=True)
            if jax.process_index() == 0:
                for path in (self.directory / _RETIRED, *self.directory.glob("*.orbax-checkpoint-tmp*")):
                    shutil.rmtree(path, ignore_errors=True)

    def update(self, state: TrainState) -> None:
        """Call after every step. Saves when a checkpoint is due; after Ctrl-C or SIGTERM, saves and exits."""
        step, stop = int(state.step), self._signal
        if jax.process_count() > 1:
            polled = step % _STEPS_BETWEEN_POLLS == 0
            stop = int(multihost_utils.process_allgather(np.int32(stop)).max()) if polled else 0
        if stop or step % self._every == 0:
            self.save(state)
        if stop:
            print(
                f"\nStopped by {signal.Signals(stop).name}; step {step} is saved in {self.directory}", file=sys.stderr
            )
            raise SystemExit(128 + stop)

    def __enter__(self) -> Self:
        def note(number: int, frame: Any) -> None:
            self._signal = number
            self._release_signals()

        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, note) for number in _SIGNALS}
        return self

    def _release_signals(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._release_signals()
        self._manager.close()
        if self._signal and kind is None:  # It came after the last `update`.
            raise SystemExit(128 + self._signal)


def _dtypes(state: TrainState) -> dict[str, int]:
    return dict(Counter(str(x.dtype) for x in jax.tree.leaves((state.params, state.opt_state))))


def _stored_form(state: TrainState) -> dict[str, Any]:
    return vars(state) | {"key": jax.random.key_data(state.key)}
