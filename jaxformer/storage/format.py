"""One safetensors file that holds a model's parameters and its Config. docs/models.md describes the format."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxformer._core import checks, paths
from jaxformer.blocks import BlockParams, StackParams
from jaxformer.config import Config, RopeScaling
from jaxformer.embedding import EmbeddingParams
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.linear import Linear
from jaxformer.layers.multi_head import AttentionParams
from jaxformer.layers.norms import Norm
from jaxformer.model import HeadParams, TransformerParams
from jaxformer.stacks import check_layers
from jaxformer.storage.tensor_files import DTYPES, read_header

FORMAT_VERSION = 2
# Fields of Config that format 1 lacks. They are written only where they differ from their defaults.
_NEWER_FIELDS = ("head_activation",)

PARTS: dict[str, type] = {
    part.__name__: part
    for part in (
        Linear, Norm, AttentionParams, FeedForwardParams, BlockParams, StackParams, EmbeddingParams, HeadParams,
        TransformerParams,
    )
}  # fmt: skip


def config_to_json(cfg: Config) -> str:
    checks.instance("cfg", cfg, Config)
    if callable(cfg.backend):
        raise ValueError("cfg.backend is a function, which cannot be saved: save cfg.replace(backend='auto')")
    fields = dataclasses.asdict(cfg)
    for name in _NEWER_FIELDS:
        if fields[name] == getattr(Config, name):
            del fields[name]
    return json.dumps(fields, default=str)


def config_from_json(text: str | bytes) -> Config:
    fields = json.loads(text)
    scaling = fields.pop("rope_scaling", None)
    return Config(**fields, rope_scaling=scaling and RopeScaling(**scaling))


def _flatten(node: Any, path: str, tensors: dict[str, np.ndarray]) -> Any:
    """The structure of `node` as JSON values, with each array replaced by its name in `tensors`."""
    if node is None:
        return None
    if type(node) in PARTS.values():
        fields = {name: _flatten(value, f"{path}{name}.", tensors) for name, value in vars(node).items()}
        return {"type": type(node).__name__, **fields}
    if type(node) in (tuple, list):
        return [_flatten(value, f"{path}{index}.", tensors) for index, value in enumerate(node)]
    name = path.rstrip(".")
    if not isinstance(node, jax.Array | np.ndarray):
        raise TypeError(
            f"params.{name} is a {type(node).__name__}, and only jaxformer's own parts can be saved: "
            f"merge a custom layer into plain weights, or checkpoint with Orbax"
        )
    if not getattr(node, "is_fully_addressable", True):
        raise ValueError(f"params.{name} is spread over several processes: gather it first with process_allgather")
    if node.dtype not in DTYPES.values():
        raise TypeError(f"params.{name} has dtype {node.dtype}, which the file format cannot hold")
    tensors[name] = np.asarray(node, order="C")
    return name


def _unflatten(node: Any, tensors: dict[str, Any]) -> Any:
    if isinstance(node, dict):
        return PARTS[node["type"]](**{key: _unflatten(value, tensors) for key, value in node.items() if key != "type"})
    if isinstance(node, list):
        return tuple(_unflatten(value, tensors) for value in node)
    return None if node is None else tensors.pop(node)


def _checksum(previous: int, x: np.ndarray) -> int:
    return zlib.crc32(
        x.reshape(-1).view(np.uint8).data, zlib.crc32(f"{x.dtype.name}{list(x.shape)}".encode(), previous)
    )


def save(path: paths.PathLike, params: Any, cfg: Config) -> None:
    """Write `params` (any of jaxformer's parameter classes) and `cfg` to one safetensors file, exactly.

    The file is replaced in one step, so a save that fails or is killed leaves the old one whole. `path` may be
    a bucket's URL.
    """
    target, config = paths.resolve(path), config_to_json(cfg)
    if type(params) not in PARTS.values():
        raise TypeError(f"params must be one of {', '.join(PARTS)}; got {type(params).__name__}")
    if isinstance(stack := getattr(params, "stack", params), StackParams):
        check_layers(stack.blocks, cfg)
    tensors: dict[str, np.ndarray] = {}
    tree = json.dumps(_flatten(params, "", tensors))
    checksum = zlib.crc32((config + tree).encode())
    for name in sorted(tensors):
        checksum = _checksum(checksum, tensors[name])
    version = 2 if set(_NEWER_FIELDS) & set(json.loads(config)) else 1
    header = {"format": "jaxformer", "format_version": str(version), "config": config, "tree": tree}
    try:
        with paths.replacing(target) as draft:
            safetensors.numpy.save_file(tensors, draft, metadata=header | {"crc32": str(checksum)})
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"could not save {path}, and what was there is unchanged: {error}") from error


def load(path: paths.PathLike) -> tuple[Any, Config]:
    """The params and the `Config` that `save` wrote. With x64 off, float64 weights stay NumPy arrays, unrounded."""
    with paths.readable(paths.resolve(path)) as file:
        return _read(file, str(path))


def _read(file: Path, path: str) -> tuple[Any, Config]:
    header, stored = read_header(file, path)
    if header.get("format") != "jaxformer":
        raise ValueError(f"{path} was not written by jaxformer.save. For a published model, use from_pretrained")
    version = header.get("format_version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {FORMAT_VERSION}: upgrade jaxformer")
    try:
        if version not in ("1", "2"):
            raise ValueError(f"its format version is {version!r}")
        tensors, checksum = {}, zlib.crc32((header["config"] + header["tree"]).encode())
        for name in sorted(stored):
            x = stored[name].whole()
            checksum = _checksum(checksum, x)
            tensors[name] = jax.device_put(x) if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x
        if str(checksum) != header["crc32"]:
            raise ValueError("its checksum does not match its contents")
        return _unflatten(json.loads(header["tree"]), tensors), config_from_json(header["config"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
