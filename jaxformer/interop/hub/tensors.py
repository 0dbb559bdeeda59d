"""The tensors of a published checkpoint: found by name, checked all together, then read a piece at a time."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer.storage.tensor_files import Stored, read_header

_DTYPES = ("F64", "F32", "F16", "BF16")
_BUFFERS = re.compile(r"(position_ids|token_type_ids|\battn\.bias|\.masked_bias|\.inv_freq)$")
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing leave in names.
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclasses.dataclass(frozen=True)
class Wanted:
    """A leaf of the params that is still in the file: which tensor, and which part of it."""

    name: str
    transposed: bool = False
    skip_rows: int = 0
    third: int | None = None  # GPT-2 stores queries, keys and values side by side.


class Tensors:
    def __init__(self, paths: list[Path], prefix: str) -> None:
        self.tensors: dict[str, Stored] = {}
        self.used: set[str] = set()
        self.problems: list[str] = []
        for path in paths:
            for name, stored in read_header(path)[1].items():
                plain = _WRAPPERS.sub("", name).removeprefix(prefix)
                plain = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", plain))
                if not _BUFFERS.search(plain):
                    self.tensors[plain] = stored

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
            return jnp.asarray(np.split(stored.whole(), 3, axis=-1)[wanted.third].astype(dtype))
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
