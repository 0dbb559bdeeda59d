"""A sweep's folder. Each result is a file, named by a hash of the program and the inputs that gave it."""

import hashlib
import os
import re
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization


def open_folder(folder: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(folder):
        raise ValueError(f"folder must be a local folder, got {folder}")
    path = Path(folder).expanduser().absolute()
    path.mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write to the folder {path}")
    return path


def fingerprint(traced: Any, lowered: Any, device: Any) -> str:
    """Of all that decides what a program computes. Its text has every operation and constant, but no line numbers."""
    text = lowered.as_text()
    if "callback" in text and re.search(r"\b(pure|io|buffer)_callback\b", str(traced.jaxpr)):
        raise ValueError(
            "run calls back into Python, so sweep could not tell when that code changes. Leave out folder=, or the "
            "callback"
        )
    versions = jax.__version__, device.device_kind, device.client.platform_version
    digest = hashlib.sha256(f"{versions} {lowered.out_tree} {text}".encode())
    for constant in traced.jaxpr.consts:  # JAX can be set to pass these as arguments.
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()


def file_of(folder: Path, program: str, seed: int, floats: dict[str, float]) -> Path:
    name = hashlib.sha256(f"{program} {seed} {sorted(floats.items())}".encode()).hexdigest()
    return folder / f"{name[:32]}.msgpack"


def read(file: Path) -> list[np.ndarray] | None:
    """None if the run is still to be made. So it is if a crash of the machine has cut its file short."""
    try:
        return [np.array(x) for x in serialization.msgpack_restore(file.read_bytes())["arrays"].values()]
    except (FileNotFoundError, ValueError):
        return None


def write(file: Path, run: str, arrays: list[np.ndarray]) -> None:
    """`run` says which run this is, for whoever opens the file."""
    partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    numbered = {f"{index:09}": x for index, x in enumerate(arrays)}
    partial.write_bytes(serialization.msgpack_serialize({"run": run, "arrays": numbered}))
    partial.replace(file)
