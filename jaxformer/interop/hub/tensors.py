"""The tensors of a published checkpoint: found by name, checked all together, then read a piece at a time."""

import math
import re
from pathlib import Path

import jax
import numpy as np

from jaxformer._core.dtypes import at_least_float32
from jaxformer.interop.hub.family import Family, Settings
from jaxformer.interop.hub.places import Place, Stacked
from jaxformer.interop.hub.quantized import Dequantized, with_dequantized
from jaxformer.storage.tensor_files import Stored, read_header

_DTYPES = ("F64", "F32", "F16", "BF16")
_BUFFERS = re.compile(
    r"(position_ids|token_type_ids|\battn\.bias|\.masked_bias|\.inv_freq|\battention\.bias|coder\.version)$"
)
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing leave in names.
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Where a multimodal checkpoint keeps its text model.
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")

Tensor = Stored | Dequantized


class Tensors:
    def __init__(self, paths: list[Path], prefix: str, settings: Settings) -> None:
        self.prefix, in_files = prefix, dict[str, Stored]()
        self.used: set[str] = set()
        self.metadata: dict[str, str] = {}
        for path in paths:
            metadata, in_file = read_header(path)
            self.metadata |= metadata
            for name, stored in in_file.items():
                plain = _TEXT_MODEL.sub("", _WRAPPERS.sub("", name)).removeprefix(prefix)
                plain = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", plain))
                if not _BUFFERS.search(plain):
                    in_files[plain] = stored
        self.tensors, self.problems = with_dequantized(in_files, settings)

    def naming_of(self, family: Family) -> Family:
        """`family` with the names that these files use. Layers that are left out may use others."""
        names = [name for name in self.tensors if not name.startswith(family.extra_layers)]
        if family.renaming is not None and any(family.renaming.sign in name for name in names):
            return family.renamed(family.renaming)
        return family

    def find(self, *names: str) -> Tensor | None:
        """The first of these that is there, with or without the prefix."""
        return next(filter(None, (self.tensors.get(name.removeprefix(self.prefix)) for name in names)), None)

    def check(self, place: Place | Stacked) -> None:
        """Note in `problems` what is wrong with the tensor at this place."""
        if isinstance(place, Stacked):
            for one in place.places:
                self.check(one)
            return
        names = [name.removeprefix(self.prefix) for name in place.names]
        self.used.update(names)
        if (stored := self.find(*place.names)) is None:
            self.problems += [] if place.default else [f"{names[0]} is missing"]
        elif stored.shape != place.stored_shape:
            self.problems.append(
                f"{stored.name} has shape {stored.shape}, but config.json implies {place.stored_shape}"
            )
        elif stored.dtype not in _DTYPES:
            self.problems.append(
                f"{stored.name} has dtype {stored.dtype}. Quantized weights can be loaded only if they are MXFP4 or "
                f"block-scaled FP8, with a quantization_config in config.json"
            )

    def differ(self, a: Tensor | None, b: Tensor | None) -> bool:
        """Whether both tensors are there and hold different values."""
        if a is None or b is None or a.dtype not in _DTYPES or b.dtype not in _DTYPES:
            return False
        pairs = zip(a.pieces(), b.pieces(), strict=True)
        return a.shape != b.shape or any(not np.array_equal(x, y) for (_, x), (_, y) in pairs)

    def unused(self) -> dict[str, str]:
        """The tensors that nothing wanted: their plain names, and their names in the file."""
        return {name: stored.name for name, stored in self.tensors.items() if name not in self.used}

    def read(self, place: Place | Stacked, dtype: np.dtype) -> jax.Array:
        if isinstance(place, Stacked):
            out = _aligned(place.shape, dtype)
            for one, entry in zip(place.places, out, strict=True):
                self._fill(entry, one)
        else:
            out = _aligned(place.shape, at_least_float32(dtype) if place.stays_wide else dtype)
            self._fill(out, place)
        return jax.device_put(out, may_alias=True).block_until_ready()

    def _fill(self, out: np.ndarray, place: Place) -> None:
        stored = self.find(*place.names)
        if stored is not None and place.view in (None, np.transpose):
            rows = out if place.view is None else out.T
            for start, piece in stored.pieces():
                rows[start : start + len(piece)] = piece
        else:
            whole = stored.whole() if stored else place.default()  # type: ignore[misc]
            out[...] = (place.view(whole) if place.view else whole).reshape(out.shape)
        if place.offset:
            out += place.offset


def listed(items: list[str], separator: str, most: int = 12) -> str:
    return separator.join(items[:most]) + (f"{separator}and {len(items) - most} more" if len(items) > most else "")


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX's CPU client takes over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
