"""The tensors of a published checkpoint: found by name, checked all together, then read a piece at a time."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.storage import open_tensors

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_BUFFERS = re.compile(r"(position_ids|token_type_ids|\battn\.bias|\.masked_bias|\.inv_freq)$")
_PIECE = 2**18  # Elements read at once.


class _Stored(NamedTuple):
    path: Path
    name: str
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of whole rows, with the index of each one's first row."""
        row, dtype = math.prod(self.shape[1:]), np.dtype(_DTYPES[self.dtype])
        rows = max(1, _PIECE // row)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.shape[0], rows):
                data = file.read(min(rows, self.shape[0] - start) * row * dtype.itemsize)
                yield start, np.frombuffer(data, dtype).reshape(-1, *self.shape[1:])


@dataclasses.dataclass(frozen=True)
class Wanted:
    """A leaf of the params that is still in the file: which tensor, and which part of it."""

    name: str
    transposed: bool = False
    skip_rows: int = 0
    third: int | None = None  # GPT-2 stores queries, keys and values side by side.


class Checkpoint:
    def __init__(self, paths: list[Path], prefix: str) -> None:
        self.tensors: dict[str, _Stored] = {}
        self.used: set[str] = set()
        self.problems: list[str] = []
        for path in paths:
            # safetensors checks the header, but reads only whole tensors, which could double the peak memory.
            with open_tensors(path), path.open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(size))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                plain = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name.removeprefix(prefix)))
                if not _BUFFERS.search(plain):
                    offset = 8 + size + entry["data_offsets"][0]
                    self.tensors[plain] = _Stored(path, name, offset, entry["dtype"], tuple(entry["shape"]))

    def want(self, names: str | list[str], shape: tuple[int, ...], **part: Any) -> Wanted:
        """The first of `names` that is there. What is wrong with it is noted in `problems`."""
        names = [names] if isinstance(names, str) else names
        name = next((name for name in names if name in self.tensors), names[0])
        if name not in self.used:
            if (stored := self.tensors.get(name)) is None:
                self.problems.append(f"{name} is missing")
            elif stored.shape != shape:
                self.problems.append(f"{stored.name} has shape {stored.shape}, but config.json implies {shape}")
            elif stored.dtype not in _DTYPES:
                self.problems.append(
                    f"{stored.name} has dtype {stored.dtype}, and quantized weights are not implemented"
                )
        self.used.update(names)
        return Wanted(name, **part)

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are there and hold different values."""
        a, b = self.tensors.get(first), self.tensors.get(second)
        if a is None or b is None or a.dtype not in _DTYPES or b.dtype not in _DTYPES:
            return False
        pairs = zip(a.pieces(), b.pieces(), strict=True)
        return a.shape != b.shape or any(not np.array_equal(x, y) for (_, x), (_, y) in pairs)

    def unused(self) -> dict[str, str]:
        """The tensors that nothing wanted: their plain names, and their names in the file."""
        return {name: stored.name for name, stored in self.tensors.items() if name not in self.used}

    def read(self, wanted: Wanted, dtype: np.dtype) -> jax.Array:
        stored = self.tensors[wanted.name]
        shape = [stored.shape[0] - wanted.skip_rows, *stored.shape[1:]]
        if wanted.third is not None:
            whole = np.concatenate([piece for _, piece in stored.pieces()])
            return jnp.asarray(np.split(whole, 3, axis=-1)[wanted.third].astype(dtype))
        out = _aligned(shape[::-1] if wanted.transposed else shape, dtype)
        rows = out.T if wanted.transposed else out
        for start, piece in stored.pieces():
            skip = max(0, wanted.skip_rows - start)
            first = start + skip - wanted.skip_rows
            rows[first : first + len(piece[skip:])] = piece[skip:]
        return jax.device_put(out, may_alias=True).block_until_ready()


def _aligned(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX's CPU client takes over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
