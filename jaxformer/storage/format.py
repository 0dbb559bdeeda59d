"""One safetensors file that holds a model's parameters and its Config. docs/files.md describes the format."""

import dataclasses
import functools
import json
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jaxformer._core import checks, static_leaves
from jaxformer.inputs.config import Config
from jaxformer.inputs.rope_scaling import LinearScaling, ProportionalScaling, RopeScaling, YarnScaling
from jaxformer.models.stack import StackParams
from jaxformer.models.stacked_layers import read_layers
from jaxformer.storage import paths, trees
from jaxformer.storage.tensor_files import read_header, write_tensors

FORMAT_VERSION = 4
_SCALINGS: dict[str, type] = {"linear": LinearScaling, "yarn": YarnScaling, "proportional": ProportionalScaling}


def config_to_json(cfg: Config) -> str:
    def plain(value: Any) -> Any:
        if callable(value):
            raise ValueError(
                "cfg.backend is a function, which cannot be saved. Save cfg.replace(backend='auto'), and after load "
                "put the function back with cfg.replace(backend=function). Without that, you get plain attention"
            )
        if not dataclasses.is_dataclass(value):
            return str(value)  # A dtype.
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        for name, kind in _SCALINGS.items():
            fields |= {"kind": name} if isinstance(value, kind) else {}
        return fields

    checks.instance("cfg", cfg, Config)
    return json.dumps(cfg, default=plain)


def config_from_json(text: str | bytes) -> Config:
    def with_classes(fields: dict[str, Any]) -> dict[str, Any]:
        if scaling := fields.get("rope_scaling"):
            kind = _SCALINGS[scaling.pop("kind")] if "kind" in scaling else RopeScaling
            fields["rope_scaling"] = kind(**scaling)
        if fields.get("encoder"):
            fields["encoder"] = Config(**fields["encoder"])
        return fields

    return Config(**json.loads(text, object_hook=with_classes))


def _checksum(previous: int, x: np.ndarray) -> int:
    return zlib.crc32(
        x.reshape(-1).view(np.uint8).data, zlib.crc32(f"{x.dtype.name}{list(x.shape)}".encode(), previous)
    )


def save(path: paths.PathLike, params: Any, cfg: Config) -> None:
    """Write parameters and their config to one safetensors file.

    The values are stored exactly. The file is replaced in one step, so a save that fails or is killed leaves the old
    file intact. See "Files and limits" in the manual for the file format.

    Args:
        path: A local path, or a bucket's URL such as `gs://bucket/model.safetensors`. Missing folders are created.
        params: A pytree of arrays. It can also hold random keys, `None`, and Python `bool`, `int`, `float` and `str`
            values. The arrays can be boolean, integer, floating-point up to `float64`, or `complex64`. That includes
            narrow dtypes such as `int4` and JAX's 8-bit floats.
        cfg: The config to store with them.

    Raises:
        TypeError: If a leaf is of another type, or has a dtype that the format cannot hold, such as `complex128`. Also
            if the layout of the layers does not match `cfg.scan_layers`.
        ValueError: If `cfg.backend` is a function, the number of layers is not `cfg.num_layers`, or an array is sharded
            over several processes.
        OSError: If the file cannot be written.

    Examples:
        >>> import tempfile
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jf.save(f"{folder}/model.safetensors", params, cfg)
        ...     loaded, loaded_cfg = jf.load(f"{folder}/model.safetensors")
        >>> loaded_cfg == cfg
        True
    """
    target, config = paths.resolve(path), config_to_json(cfg)
    if isinstance(stack := getattr(params, "stack", params), StackParams):
        read_layers(stack.blocks, cfg)
    writer = trees.Writer(params)
    tensors, tree = writer.tensors, json.dumps(writer.structure)
    checksum = zlib.crc32((config + tree).encode())
    for name in sorted(tensors):
        checksum = _checksum(checksum, tensors[name])
    header = {"format": "jaxformer", "format_version": str(FORMAT_VERSION), "config": config, "tree": tree}
    if writer.dtypes:
        dtypes = json.dumps(writer.dtypes)
        header |= {"dtypes": dtypes, "dtypes_crc32": str(zlib.crc32(dtypes.encode()))}
    try:
        with paths.replacing(target) as draft:
            write_tensors(draft, tensors, header | {"crc32": str(checksum)})
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"could not save {path}, and what was there is unchanged: {error}") from error


def load(path: paths.PathLike, *, like: Any = None) -> tuple[Any, Config]:
    """Read the parameters and the config from a file that `save` wrote.

    Loading never imports a module or runs code from the file. For a published model, use `from_pretrained`.

    Args:
        path: A local path, or a bucket's URL.
        like: A tree that has your own classes in the same places as the saved tree. You need it if the file holds any
            pytree class other than jaxformer's parameter classes, tuples, lists, and dicts with string or integer keys.
            Its arrays are ignored, so they can be shapes from `jax.eval_shape`. Its static fields are used, and must
            match the saved ones. Functions are compared by name.

    Returns:
        The parameters and the `Config`. The arrays are on JAX's default device. With x64 off, 64-bit arrays stay NumPy
        arrays, so that they are not rounded. So do arrays of a dtype that this JAX cannot put on a device.

    Raises:
        FileNotFoundError: If there is no file at `path`.
        ValueError: If the file is truncated, fails its checksum, was not written by `save`, or has a newer format
            version. Also if `like` is needed and is missing or does not match.
    """
    with paths.readable(paths.resolve(path)) as file:
        return _read(file, str(path), like)


def _read(file: Path, path: str, like: Any) -> tuple[Any, Config]:
    header, stored = read_header(file, path)
    if header.get("format") != "jaxformer":
        raise ValueError(f"{path} was not written by jaxformer.save. For a published model, use from_pretrained")
    version = header.get("format_version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {FORMAT_VERSION}: upgrade jaxformer")
    try:
        if version not in ("1", "2", "3", "4"):
            raise ValueError(f"its format version is {version!r}")
        tensors, checksum = {}, zlib.crc32((header["config"] + header["tree"]).encode())
        dtypes = _true_dtypes(header)
        fits_a_device = functools.cache(_fits_a_device)  # For this file alone, since x64 can be switched.
        for name in sorted(stored):
            x = stored[name].whole()
            checksum = _checksum(checksum, x)
            x = x.astype(dtypes.get(name, x.dtype), copy=False)
            tensors[name] = jax.device_put(x) if fits_a_device(x.dtype) else x
        if str(checksum) != header["crc32"]:
            raise ValueError("its checksum does not match its contents")
        return trees.rebuild(json.loads(header["tree"]), tensors, static_leaves.show(like), []), config_from_json(
            header["config"]
        )
    except trees.Mismatch as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _fits_a_device(dtype: np.dtype) -> bool:
    """JAX rounds 64-bit arrays unless x64 is on, and each version refuses some of the narrowest floats."""
    try:
        return jax.device_put(np.zeros(0, dtype)).dtype == dtype
    except (TypeError, jax.errors.JaxRuntimeError):
        return False


def _true_dtypes(header: dict[str, str]) -> dict[str, str]:
    """Those of the tensors that were widened to be stored."""
    if "dtypes" not in header and "dtypes_crc32" not in header:
        return {}
    if str(zlib.crc32(header["dtypes"].encode())) != header["dtypes_crc32"]:
        raise ValueError("its dtypes do not match their checksum")
    return json.loads(header["dtypes"])
