"""The folder of a run: which names are safe, what is in it, and what may be moved or deleted.

A run claims its folder, so that two live runs never share one.
Buckets and many cluster file systems have no locks. So the claim is a file that names its holder, and that the holder
keeps rewriting. It is checked before each save, so a run that has lost it stops rather than write.

Orbax's own listing and cleaning are not safe in a bucket. The first takes a failed request for a missing checkpoint, so
a run would resume from an older one. The second deletes any folder that it does not know, such as the user's logs.
"""

import contextlib
import json
import math
import os
import re
import socket
import stat
import sys
import threading
import time
import uuid
import weakref
from typing import Any

import psutil
from etils import epath

from jaxformer.storage import paths

NAME = ".jaxformer-claim"
LAPSE = 60.0  # Seconds without renewal after which a claim from another machine is void.
_FIELDS = {"token": str, "host": str, "pid": int, "started": int, "renewed": float}

_OF_THIS_PROCESS: "weakref.WeakValueDictionary[str, Claim]" = weakref.WeakValueDictionary()


class Claim:
    def __init__(self, directory: epath.Path) -> None:
        """Take the folder, or raise if a live run has it."""
        self.path, self.token = directory / NAME, uuid.uuid4().hex
        self._lock, self._released = threading.Lock(), threading.Event()
        if (holder := self._read()) and self._is_alive(holder):
            raise ValueError(self._taken_by(holder))
        self._write()
        _OF_THIS_PROCESS[self.token] = self
        threading.Thread(target=_keep_renewing, args=(weakref.ref(self), self._released), daemon=True).start()

    def renew(self) -> None:
        """Raise if another run has taken the folder since."""
        with self._lock:
            if (holder := self._read()) and holder["token"] != self.token:
                raise ValueError(self._taken_by(holder))
            if not self._released.is_set():
                self._write()

    def close(self) -> None:
        with self._lock:
            _OF_THIS_PROCESS.pop(self.token, None)
            self._released.set()
            if (holder := self._read()) and holder["token"] == self.token:
                self.path.unlink(missing_ok=True)

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        if holder["host"] == socket.gethostname():
            if holder["pid"] == os.getpid():
                return holder["token"] in _OF_THIS_PROCESS
            return _start_of(holder["pid"]) == holder["started"]
        deadline = min(holder["renewed"], time.time()) + LAPSE
        while time.time() < deadline:
            time.sleep(LAPSE / 60)
            if (now := self._read()) != holder:
                return now is not None
        return False

    def _taken_by(self, holder: dict[str, Any]) -> str:
        return (
            f"{self.path.parent} is in use by another run (process {holder['pid']} on {holder['host']}): "
            f"stop that one, or give this one a folder of its own"
        )

    def _read(self) -> dict[str, Any] | None:
        """The holder. A damaged claim is void: if its run lives, that writes it again."""
        try:
            holder = json.loads(self.path.read_bytes())
            is_whole = all(isinstance(holder[name], kind) for name, kind in _FIELDS.items())
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        return holder if is_whole else None

    def _write(self) -> None:
        holder = {"token": self.token, "host": socket.gethostname(), "pid": os.getpid()}
        holder |= {"started": _start_of(os.getpid()), "renewed": time.time()}
        with paths.replacing(self.path) as draft:
            draft.write_text(json.dumps(holder).ljust(512))  # A bucket's reader asks for the length first.


def _start_of(pid: int) -> int | None:
    """When a live process started, in seconds since boot. Its number alone may have gone to another."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() - psutil.boot_time())
    except (psutil.Error, ValueError):
        return None


def _keep_renewing(reference: "weakref.ref[Claim]", released: threading.Event) -> None:
    while not released.wait(LAPSE / 6) and (claim := reference()):
        with contextlib.suppress(OSError, ValueError):  # The next save reports it.
            claim.renew()
        del claim


RETIRED = ".jaxformer-retired"  # One rename retires a checkpoint, so a kill cannot leave half of it in view.
COMMITTED = "commit_success.txt"  # In a bucket, this marks a checkpoint as whole.
_ORBAX_ITEMS = {"state", "run", "_CHECKPOINT_METADATA", COMMITTED}


def resolve(directory: paths.PathLike) -> epath.Path:
    """The folder, if Orbax can write checkpoints to it and read them back."""
    if paths.bucket_scheme(directory) not in (None, "gs"):
        raise ValueError(f"Orbax writes checkpoints to a local folder or to gs://, not to {directory}")
    folder = paths.resolve(directory)
    # Orbax finds its own files by a glob that starts with this path. In a bucket it also deletes by one, and parses
    # the path as a URL.
    special = r"[\[*?#\\]" if paths.is_remote(folder) else r"\[[^/]+\]|\*\*|\\"
    if found := re.search(special, os.fspath(folder).replace(os.sep, "/")):
        raise ValueError(
            f"Orbax would not find its checkpoints in {folder}, since '{found[0]}' has a special meaning in its paths: "
            f"choose a path without it, and move any checkpoints there"
        )
    return folder


def _names(folder: epath.Path) -> list[str]:
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return []
    # A bucket's folder that has a placeholder object, as Google's console makes, is listed as its own child.
    return [name for name in names if name != folder.name or (folder / name).exists()]


def _is_unfinished(path: epath.Path) -> bool:
    """In a bucket, a checkpoint has its final name from the start. A local one gets it when it is whole."""
    return paths.is_remote(path) and not (path / COMMITTED).exists()


def newest_step(folder: epath.Path, below: float = math.inf) -> int | None:
    """The newest whole checkpoint that is in the folder now."""
    steps = [int(name) for name in _names(folder) if re.fullmatch("0|[1-9][0-9]*", name)]
    for step in sorted(steps, reverse=True):
        if step < below and not _is_unfinished(folder / str(step)):
            return step
    return None


def check_is_for_checkpoints(folder: epath.Path) -> None:
    """Old checkpoints are deleted by their numbers, so nothing else in the folder may have a number for a name."""
    for path in (folder / name for name in _names(folder) if name.isdecimal()):
        is_ours = _is_folder(path / "run") or (paths.is_remote(path) and _holds_only_orbax_items(path))
        if not is_ours and path.exists():  # A live run may have just retired it.
            raise ValueError(f"{path} is not a jaxformer checkpoint: give checkpoints a folder of their own")


def _is_folder(path: epath.Path) -> bool:
    """Unlike `is_dir`, this raises if a permission or the network keeps it from knowing."""
    try:
        return path.stat().is_directory if paths.is_remote(path) else stat.S_ISDIR(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _holds_only_orbax_items(path: epath.Path) -> bool:
    return _is_folder(path) and set(_names(path)) <= _ORBAX_ITEMS


def set_aside(folder: epath.Path) -> None:
    """Rename the folder to `<name>.1`, `<name>.2`, … if it holds checkpoints."""

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{folder} holds an earlier run's checkpoints, and resume=False cannot rename it: {reason}. "
            f"Resume, or give this run a folder of its own, such as {folder / 'new'}"
        )

    if not _names(folder):
        return
    with contextlib.closing(Claim(folder)) as claim:
        names = _names(folder)
        if not any(name.isdecimal() for name in names):
            return
        if foreign := [name for name in names if not (name.startswith(".") or name.partition(".")[0].isdecimal())]:
            raise refusal(f"it holds other files too ({foreign[0]})")
        if re.fullmatch("gs://[^/]+", os.fspath(folder)):
            raise refusal("it is a whole bucket")
        number = 1
        while (aside := folder.parent / f"{folder.name}.{number}").exists():
            number += 1
        try:
            folder.rename(aside)
        except OSError as error:
            if paths.is_remote(folder):  # Its objects move one at a time, so some may have.
                error.add_note(f"The earlier run's checkpoints may now be divided between {folder} and {aside}")
                raise
            raise refusal(f"renaming it failed ({error.strerror}), as it does for a mount point") from error
        claim.renew()
        (aside / NAME).unlink()
    print(f"An earlier run's checkpoints were moved to {aside}", file=sys.stderr)


def sweep(folder: epath.Path) -> None:
    """Delete retired and unfinished checkpoints. Only the holder of the folder's claim may."""
    for path in (folder / name for name in _names(folder)):
        is_unfinished = path.name.isdecimal() and _is_unfinished(path) and _holds_only_orbax_items(path)
        if is_unfinished or ".orbax-checkpoint-tmp" in path.name or path.name == RETIRED:
            path.rmtree(missing_ok=True)
