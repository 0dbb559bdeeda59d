"""Tensors that a checkpoint holds in MXFP4 or in block-scaled FP8. Each is dequantised when it is read."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.settings import require
from jaxformer.storage.tensor_files import Stored

_FP8 = ("F8_E4M3", "F8_E5M2")
_EXPONENTS = ("U8", "F8_E8M0")  # A byte e stands for 2^(e − 127).
_MX_BLOCK = 32  # Values that share a scale. Each byte holds two, the first in its low bits.


def check_method(published: Settings) -> None:
    """Raise unless a config.json's quantization is none, or one of the two."""
    config = published.get("quantization_config")
    if config is None or config.get("quant_method") == "mxfp4":
        return
    if config.get("quant_method") != "fp8":
        raise ValueError(
            f"a quantization_config with quant_method={config.get('quant_method')!r} is not implemented; only 'mxfp4' "
            f"and 'fp8' are. Load an unquantized version of the model, and call jaxformer.quantize"
        )
    require(config, activation_scheme="dynamic")
    _fp8_block(config)


def _fp8_block(config: Settings) -> tuple[int, int]:
    block = config.get("weight_block_size", (128, 128))
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(type(x) is int and x > 0 for x in block)):
        raise ValueError(f"weight_block_size={block!r} is not implemented; it must be two positive integers")
    return block[0], block[1]


def _factors(scales: Stored) -> np.ndarray:
    if scales.dtype in _EXPONENTS:
        return scales._replace(dtype="U8").whole().view(jnp.float8_e8m0fnu).astype(np.float32)
    return scales.whole().astype(np.float32)


class Dequantized(NamedTuple):
    """It is read as a `Stored` is. With no `block` it is MXFP4."""

    name: str
    shape: tuple[int, ...]
    values: Stored
    scales: Stored
    block: tuple[int, int] | None

    @property
    def dtype(self) -> str:
        return "BF16" if self.block is None else "F32"  # bfloat16 holds each MXFP4 value exactly.

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        factors = _factors(self.scales)
        for start, values in self.values.pieces():
            rows = np.arange(start, start + len(values))
            if self.block is None:
                yield start, _from_mxfp4(values, factors[rows])
            elif values.ndim == 2:
                yield start, values.astype(np.float32) * _by_column(factors[rows // self.block[0]], values, self.block)
            else:  # The first axis is for experts.
                by_row = factors[rows][:, np.arange(values.shape[1]) // self.block[0]]
                yield start, values.astype(np.float32) * _by_column(by_row, values, self.block)

    def whole(self) -> np.ndarray:
        out = np.empty(self.shape, jnp.dtype(jnp.bfloat16 if self.block is None else np.float32))
        for start, piece in self.pieces():
            out[start : start + len(piece)] = piece
        return out


def _by_column(factors: np.ndarray, values: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    return factors[..., np.arange(values.shape[-1]) // block[1]]


def _from_mxfp4(packed: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """[experts, in, out], from bytes [experts, out, in / 32, 16] and their factors [experts, out, in / 32]."""
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*factors.shape, _MX_BLOCK)
    values = nibbles.view(jnp.float4_e2m1fn).astype(np.float32) * factors[..., None]
    return values.reshape(*packed.shape[:2], -1).swapaxes(1, 2).astype(jnp.bfloat16)


def with_dequantized(tensors: dict[str, Stored], published: Settings) -> tuple[dict[str, Any], list[str]]:
    """`tensors` with one entry for each pair of values and scales, and what is wrong with any pair."""
    config = published.get("quantization_config") or {}
    found: dict[str, Stored | Dequantized] = dict(tensors)
    problems = []
    for name, values in tensors.items():
        if config.get("quant_method") == "fp8" and values.dtype in _FP8:
            plain, scales_name = name, f"{name}_scale_inv"
        elif config.get("quant_method") == "mxfp4" and name.endswith("_blocks"):
            plain = name.removesuffix("_blocks")
            scales_name = f"{plain}_scales"
        else:
            continue
        if scales_name not in tensors:
            problems.append(f"{scales_name} is missing")
            continue
        try:
            found[plain] = _paired(values, tensors[scales_name], config)
        except ValueError as error:
            problems.append(str(error))
        del found[scales_name]
        if plain != name:
            del found[name]
    return found, problems


def _paired(values: Stored, scales: Stored, config: Settings) -> Dequantized:
    if config["quant_method"] == "fp8" and len(values.shape) in (2, 3):
        block, (*experts, rows, columns) = _fp8_block(config), values.shape
        grid = (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        _check_scales(scales, grid, ("F32", "F16", "BF16", *_EXPONENTS))
        return Dequantized(values.name, values.shape, values, scales, block)
    if values.dtype == "U8" and values.shape[3:] == (_MX_BLOCK // 2,):
        count, d_out, blocks, _ = values.shape
        _check_scales(scales, (count, d_out, blocks), _EXPONENTS)
        return Dequantized(values.name, (count, blocks * _MX_BLOCK, d_out), values, scales, None)
    raise ValueError(
        f"{values.name} is {values.dtype} {values.shape}, which is not a valid {config['quant_method']} weight"
    )


def _check_scales(scales: Stored, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
    if scales.shape != shape or scales.dtype not in dtypes:
        raise ValueError(f"{scales.name} is {scales.dtype} {scales.shape}, but must be {' or '.join(dtypes)} {shape}")
