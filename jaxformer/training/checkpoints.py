"""Checkpoints of a train state, and a run that can be stopped or killed at any moment."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jaxformer._core import checks
from jaxformer.inputs.config import Config
from jaxformer.storage import paths
from jaxformer.training import contents, failures, folders, records
from jaxformer.training.progress import steps_taken
from jaxformer.training.step import TrainState

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STEPS_BETWEEN_POLLS = 10  # Processes must talk to agree that one of them was signalled.
_RETRIES = 3  # How often a reader turns to a newer checkpoint, when a live run deletes the one that it was reading.


class _Overtaken(ValueError):
    """A checkpoint could not be read, and there is now a newer one."""


class Checkpoints:
    """Save and restore the checkpoints of one training run, so that it can resume after being killed.

    Use it as a context manager round the training loop. Call `restore` before the loop, and `update` after every step.
    When the `with` block ends normally, it saves the last state that `update` got. After an exception it only waits
    for a save that is in progress.

    A checkpoint holds the arrays of a `TrainState`. It does not hold the position of a data loader, so choose each
    batch from `state.step`. A checkpoint counts only when it is completely written, and `restore` verifies its
    checksums.

    Inside the `with` block, the run holds a claim on the folder, and a second run that tries to use it is refused.
    Ctrl-C or SIGTERM makes the next `update` save and then exit, with status 130 or 143. A second signal takes effect
    at once. Signals are handled only if the block is entered on the main thread.

    On several hosts, every process must create this object and make the same calls.

    Args:
        directory: A local folder or a `gs://` URL, for this run's checkpoints alone. It is created when the run
            first claims it. On several hosts, all must share it.
        cfg: The model's config. A resumed run must have the same one, except for `remat` and the choice of a
            built-in `backend`.
        resume: If True, continue from the newest checkpoint, or start afresh if there is none. If False, always start
            afresh. A folder that holds an earlier run is then renamed at once to `<name>.1`, `<name>.2` and so on. It
            is never overwritten.
        every: The number of steps between the checkpoints that `update` saves.
        keep: The number of newest checkpoints to keep. Older ones are deleted.
        settings: A dict of any other JSON values that must not change when the run resumes, such as the data's seed,
            the batch size and the learning rate. They are only compared, and are not restored.

    Attributes:
        directory: The folder, as a path object.

    Raises:
        ValueError: If `cfg` or `settings` differ from those of the newest checkpoint, or if that checkpoint's record
            of them is damaged. Also if Orbax cannot use the path, or if `resume=False` cannot rename the folder.
            Entering the `with` block raises it if another live run holds the folder.
        TypeError: If `settings` holds a value that is not JSON.

    Examples:
        >>> import tempfile
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import jaxformer as jf
        >>> from jaxformer import training
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> optimizer = optax.sgd(0.25)
        >>> def loss_fn(params, batch, key):
        ...     return jnp.mean((params - batch) ** 2)
        >>> step = training.make_step(loss_fn, optimizer)
        >>> def train(folder, steps):
        ...     state = training.init_state(jnp.zeros(()), optimizer, jax.random.key(0))
        ...     with training.Checkpoints(folder, cfg, resume=True) as checkpoints:
        ...         state = checkpoints.restore(state)
        ...         print("starting at step", int(state.step))
        ...         for index in range(int(state.step), steps):
        ...             state, metrics = step(state, jnp.array([index, index + 1.0]))
        ...             checkpoints.update(state)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     train(folder, steps=2)
        ...     train(folder, steps=3)
        starting at step 0
        starting at step 2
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
        self._folder = folders.resolve(directory)
        self._every, self._keep = checks.positive_int("every", every), checks.positive_int("keep", keep)
        self.directory: Any = self._folder if paths.is_remote(self._folder) else Path(os.fspath(self._folder))
        self._record = records.describe(cfg, settings or {})
        self._signal, self._handlers = 0, dict[int, Any]()
        self._is_entered = False
        self._is_resuming = resume
        self._own: tuple[int, records.Record] | None = None  # The step and state that this run last restored or saved.
        self._unsaved: TrainState | None = None  # The last that `update` got in the `with` block, unless it is saved.
        self._claim: folders.Claim | None = None
        self._manager: Any = None  # Orbax's. It exists while this run has the folder.
        self._on_first_process(lambda: self._prepare(resume))
        self._read_newest(self._read_record)

    def _prepare(self, resume: bool) -> None:
        folders.check_is_for_checkpoints(self._folder)
        if not resume:
            folders.set_aside(self._folder)

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Have the folder to ourselves. Another run may have written to it since we last did."""

        def claim() -> None:
            is_local = not paths.is_remote(self._folder)
            is_read_only = is_local and self._folder.exists() and not os.access(self._folder, os.W_OK)
            if not is_read_only:
                self._claim = folders.Claim(self._folder)
            folders.check_is_for_checkpoints(self._folder)

        try:
            self._on_first_process(claim)
            if self._own is None or self._newest_step() != self._own[0]:
                self._own = None
                self._read_newest(self._read_record)
            # A manager lists the folder once, and deletes by that list. So each claim has a new one.
            options = ocp.CheckpointManagerOptions(
                max_to_keep=self._keep, todelete_subdir=folders.RETIRED, create=False, lightweight_initialize=True
            )
            with ocp.CheckpointManager(self._folder, options=options) as self._manager:
                yield
        finally:
            if self._claim is not None:
                self._claim.close()
            self._claim = self._manager = None

    def _on_first_process(self, work: Callable[[], int | None]) -> int | None:
        """The other processes wait for it, and fail with it. All get the step that it returns, if any."""
        failed, step = True, None
        try:
            if jax.process_index() == 0:
                step = work()
            failed = False
        finally:
            if jax.process_count() > 1:
                outcome = np.array([failed, -1 if step is None else step], np.int32)
                failed, number = multihost_utils.process_allgather(outcome)[0].tolist()
                step = None if number < 0 else number
        if failed:
            raise ValueError(f"process 0 could not use {self.directory}. See the error of process 0 for the reason")
        return step

    def _newest_step(self) -> int | None:
        return self._on_first_process(lambda: folders.newest_step(self._folder))

    def restore(self, state: TrainState) -> TrainState:
        """Read the newest checkpoint, if there is one.

        This also works outside the `with` block, where it does not claim the folder. So another process can use it to
        follow a live run. Each call reads the checkpoint that is newest at that moment.

        Args:
            state: A state for the same model and optimizer, usually fresh from `init_state`. The result takes its
                structure and sharding from this state, so the number of devices may differ from the first run's. The
                parts' settings and functions come from this state too, and must match those that were saved.

        Returns:
            The saved `TrainState`, or `state` itself if the run has no checkpoint yet.

        Raises:
            FileNotFoundError: If there is no checkpoint, outside the `with` block and with `resume=True`.
            ValueError: If the checkpoint is damaged, in which case the message names the step to go back to. Also if it
                was saved with another model, config, optimizer, `settings` or choice of trainable weights.
            OSError: If a permission or the network keeps the checkpoint from being read.
        """
        if self._manager is not None:
            self._manager.wait_until_finished()
            self._manager.reload()  # A damaged checkpoint that was moved away must not count among those to keep.
        _finish_before_talking(state)
        restored = self._read_newest(lambda step: self._read_state(step, state))
        if restored is None and self._is_resuming and not self._is_entered:
            raise FileNotFoundError(
                f"there is no checkpoint in {self.directory}. Check the path, or wait for the run's first save. "
                f"To start a run there, call restore inside `with Checkpoints(...)`"
            )
        self._unsaved = None
        return state if restored is None else restored

    def _read_newest(self, read: Callable[[int], T]) -> T | None:
        def attempt() -> T | None:
            step = self._newest_step()
            return None if step is None else read(step)

        if jax.process_count() == 1:  # Several would not all fail at the same point.
            for _ in range(_RETRIES):
                with contextlib.suppress(_Overtaken):
                    return attempt()
        return attempt()

    def _read_record(self, step: int) -> records.Record:
        """A checkpoint's record, if this run may go on from it."""
        with self._explaining_failure(step):
            record = records.unsealed(ocp.JsonCheckpointHandler().restore(self._folder / str(step) / "run"))
        if record["format_version"] > records.FORMAT_VERSION:
            raise ValueError(
                f"{self.directory} was written by a newer jaxformer (format {record['format_version']}). "
                f"Upgrade jaxformer to read it"
            )
        if changes := records.changes(record, self._record):
            raise ValueError(
                f"cannot resume from {self.directory} with other settings: {'; '.join(changes)}. "
                f"Use the first run's values, or start a new run in another folder"
            )
        return record

    def _read_state(self, step: int, state: TrainState) -> TrainState:
        record, folder = self._read_record(step), self._folder / str(step) / "state"
        checksums, handler = record.get("checksums"), ocp.StandardCheckpointHandler()
        with self._explaining_failure(step):
            saved = handler.metadata(folder).tree
            if checksums is not None and contents.by_name(saved).keys() != checksums.keys():
                raise ValueError("its list of arrays has changed")
        is_older = record["format_version"] < 3
        like = contents.as_in_format_2(state, saved) if is_older else state
        current, own = contents.stored_form(like), records.describe_state(state)
        reason = (
            records.other_training(record, own) or contents.misfit(saved, current) or records.other_parts(record, own)
        )
        if reason:
            raise ValueError(f"cannot resume from {self.directory}: {reason}")

        wanted = contents.by_name(jax.tree.map(ocp.utils.to_shape_dtype_struct, current))
        with self._explaining_failure(step):
            # The tree as it was saved, so that a part that has gained an empty slot since still fits.
            target = jax.tree.map_with_path(lambda path, _: wanted[contents.name_of(path)], saved)
            restored = ocp.Checkpointer(handler).restore(folder, args=ocp.args.StandardRestore(target))
            restored = jax.tree.map(contents.as_words, restored)
            if checksums is not None:
                for name, word in contents.checksums(restored).items():
                    if word != checksums[name]:
                        raise ValueError(f"{name} does not match its checksum")
        restored = contents.filled(like, contents.by_name(restored))
        if is_older:
            restored = contents.from_format_2(restored, state)
            checksums = contents.checksums(contents.stored_form(restored))
        self._own = step, own | {"checksums": checksums}
        return restored

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on whatever its storage layers raise.
            checkpoint = self._folder / str(step)
            if cause := failures.outside_cause(error, checkpoint):
                cause.add_note(f"This happened while reading {checkpoint}. It is not a sign of a corrupt checkpoint.")
                raise cause from None
            if folders.newest_step(self._folder) != step:
                raise _Overtaken(
                    f"a live run replaced {checkpoint} while it was being read: try again, or raise that run's `keep`"
                ) from error
            earlier = folders.newest_step(self._folder, below=step)
            way_on = "start afresh, since there is no earlier one" if earlier is None else f"go back to step {earlier}"
            raise ValueError(
                f"cannot resume from {checkpoint}: it is damaged ({str(failures.root_cause(error))[:400]}). "
                f"Move that folder away to {way_on}"
            ) from error

    def save(self, state: TrainState) -> None:
        """Write a checkpoint now, and wait until it is complete.

        Nothing is written if this same state already has a checkpoint.

        Args:
            state: The state to save. Its `step` names the checkpoint.

        Raises:
            ValueError: If the folder holds a later step, or a checkpoint that this run has neither saved nor restored.
                Also if it holds another state for this step, or if another live run holds the folder.
        """
        _finish_before_talking(state)
        with contextlib.nullcontext() if self._is_entered else self._claimed():
            self._start_saving(state)
            while self._manager.is_saving_in_progress():  # Orbax would take a long wait for saving too often, and warn.
                time.sleep(0.005)
            self._manager.wait_until_finished()
            self._sweep()

    def _start_saving(self, state: TrainState) -> None:
        self._manager.wait_until_finished()
        _finish_before_talking(state)
        step, newest = steps_taken(state.step), self._newest_step()
        own_step, own_description = self._own or (-1, None)
        if newest is not None and newest > min(step, own_step):
            raise ValueError(f"{self.directory} already holds step {newest}: call restore first")
        tree = contents.stored_form(state)
        description = records.describe_state(state) | {"checksums": contents.checksums(tree)}
        if step != newest:
            self._on_first_process(self._sweep)
            record = records.sealed(self._record | description)
            items = ocp.args.Composite(state=ocp.args.StandardSave(tree), run=ocp.args.JsonSave(record))
            self._manager.save(step, args=items, force=True)
        elif description != own_description:
            raise ValueError(
                f"{self.directory} already holds another state for step {step}, and a checkpoint is never overwritten. "
                f"Save this one in another folder, or write its params with jaxformer.save"
            )
        self._own, self._unsaved = (step, description), None

    def _sweep(self) -> None:
        if self._claim is not None:
            self._claim.renew()  # This raises if the folder is no longer this run's.
            folders.sweep(self._folder)

    def update(self, state: TrainState) -> None:
        """Save a checkpoint if one is due, or save and exit if the run was told to stop.

        Call this after every step. A checkpoint is due when `state.step` is a multiple of `every`. Inside the `with`
        block, it is written in the background, and the last state is saved when the block ends. Outside, the call waits
        until it is written.

        Between saves, this does not wait for the device, provided that the state comes from the step that `make_step`
        built. With several processes, it waits at every tenth step, so that they can agree on whether to stop.

        Args:
            state: The state that the step has just returned.

        Raises:
            SystemExit: After saving, if Ctrl-C (status 130) or SIGTERM (status 143) has arrived.
            ValueError: If a save is refused, for the reasons given under `save`.
        """
        step, stop = steps_taken(state.step), self._signal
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
        elif self._is_entered:
            self._unsaved = state

    def __enter__(self) -> Self:
        def note(number: int, frame: Any) -> None:
            self._signal = number
            self._release_signals()

        if self._is_entered:
            raise ValueError(f"these checkpoints of {self.directory} are already open: use one `with` at a time")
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
        has_ended_well = kind is None or (isinstance(error, SystemExit) and not error.code)
        try:
            if has_ended_well and self._unsaved is not None:
                self._save_last(self._unsaved)
        finally:
            self._release_signals()
            self._is_entered, self._unsaved = False, None
            with self._exits:
                self._manager.wait_until_finished()
                if has_ended_well:
                    self._sweep()
        if self._signal and kind is None:  # It came after the last `update`.
            raise SystemExit(128 + self._signal)

    def _save_last(self, state: TrainState) -> None:
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state)):
            raise ValueError(
                f"the run's last state is not saved in {self.directory}, because a step was taken after the last call "
                f"of update. Call update after every step, or call save before the `with` block ends"
            )
        self.save(state)


def _finish_before_talking(state: TrainState) -> None:
    """On CPUs, a collective that starts beside a running step's can deadlock with them."""
    jax.block_until_ready(state)
