"""A run's claim on its checkpoint folder, so that two live runs never share one.

Buckets and many cluster file systems have no locks. So the claim is a file that names its holder, and that the holder
keeps rewriting. It is checked before each save, so a run that has lost it stops rather than write.
"""

import contextlib
import json
import os
import socket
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
