"""One safetensors file that holds a model's parameters and its Config. docs/files.md describes the format."""

import dataclasses
import functools
import json
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from jaxformer._core import checks, parts, static_leaves
from jaxformer.inputs.config import Config
from jaxformer.inputs.rope_scaling import LinearScaling, ProportionalScaling, RopeScaling, YarnScaling
from jaxformer.models.stack import StackParams
from jaxformer.models.stacked_layers import read_layers
from jaxformer.storage import paths, settings
from jaxformer.storage.tensor_files import DTYPES, read_header, write_tensors


def _stored_dtype(dtype: Any) -> Any:
    """safetensors lacks most dtypes of 8 bits or fewer. Those are stored in a wider one that holds all their values."""
    if dtype in DTYPES.values():
        return dtype
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.int8)
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return None


class Writer:
    """Takes a tree apart. `tensors` then holds its arrays.

    `dtypes` gives the true dtype of each tensor that had to be widened.
    """

    def __init__(self, tree: Any) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.dtypes: dict[str, str] = {}
        self.structure = self._describe(static_leaves.show(tree), [])

    def _describe(self, node: Any, path: list[str], is_layers: bool = False) -> Any:
        kind = type(node)
        if node is None:
            return None
        if kind is tuple or (kind is list and is_layers):
            return [self._describe(child, [*path, str(index)]) for index, child in enumerate(node)]
        if kind in parts.BUILT_IN.values():
            fields = parts.children(node)
            described = {name: self._describe(x, [*path, name], name == "blocks") for name, x in fields.items()}
            return {"type": kind.__name__, **described}
        is_array = isinstance(node, jax.Array | np.ndarray | np.generic)
        if is_array and not jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
            return self._tensor(node, path)

        if is_array:
            words = self._tensor(jax.random.key_data(node), path)
            return {"type": "key", "impl": str(jax.random.key_impl(node)), "words": words}
        if isinstance(node, settings.PLAIN):
            return {"type": "value", "value": node}
        if kind is list:
            return {"type": "list", "items": self._describe(tuple(node), path)}
        if kind is dict and all(type(key) in (str, int) for key in node):
            return {"type": "dict", "items": [[key, self._describe(x, [*path, str(key)])] for key, x in node.items()]}
        if jax.tree_util.all_leaves([node]) and callable(node) and hasattr(node, "__name__"):
            return {"type": "function", "name": settings.described(node)}
        if jax.tree_util.all_leaves([node]):
            raise TypeError(f"{_spelt(path)} is a {kind.__name__}, which is neither an array nor a pytree")
        names, children, _ = parts.one_level(node)
        items = [[name, self._describe(x, [*path, name])] for name, x in zip(names, children, strict=True)]
        static = settings.of_node(node)
        plain = {name: x for name, x in static.items() if isinstance(getattr(node, name, None), settings.PLAIN)}
        described = {name: x for name, x in static.items() if name not in plain}
        return {"type": "custom", "class": kind.__name__, "static": plain, "described": described, "items": items}

    def _tensor(self, x: Any, path: list[str]) -> str:
        if not getattr(x, "is_fully_addressable", True):
            raise ValueError(f"{_spelt(path)} is spread over several processes: gather it first with process_allgather")
        if (dtype := _stored_dtype(x.dtype)) is None:
            raise TypeError(f"{_spelt(path)} has dtype {x.dtype}, which the file format cannot hold")
        name = ".".join(path) or "array"
        while name in self.tensors or name == "__metadata__":  # A dict's keys may hold dots.
            name += "'"
        self.tensors[name] = np.asarray(x).astype(dtype, order="C", copy=False)
        if dtype != x.dtype:
            self.dtypes[name] = x.dtype.name
        return name


def _spelt(path: list[str]) -> str:
    return ".".join(["params", *path])


class Mismatch(Exception):
    """The file is sound, and `like` does not fit it."""


def rebuild(node: Any, tensors: dict[str, Any], like: Any, path: list[str]) -> Any:
    """The tree that `Writer` described as `node`. Users' classes come from the same place in `like`."""
    if node is None or isinstance(node, str):
        return None if node is None else tensors.pop(node)
    kind = "tuple" if isinstance(node, list) else node["type"]
    if kind == "value":
        return node["value"]
    if kind == "function":
        if not callable(like) or settings.described(like) != node["name"]:
            raise Mismatch(f"{_spelt(path)} is the function {node['name']}: pass like=, a tree that has it there")
        return like
    if kind == "key":
        return jax.random.wrap_key_data(tensors.pop(node["words"]), impl=node["impl"])
    items: list[Any]
    if kind in ("tuple", "list"):
        items = list(enumerate(node if kind == "tuple" else node["items"]))
    else:
        items = node["items"] if kind in ("dict", "custom") else [item for item in node.items() if item[0] != "type"]

    names, models, treedef = parts.one_level(like)
    if kind == "custom":
        saved = dict(items)  # A class of ours, such as Mask, may have gained fields since.
        items = [*items, *([name, None] for name in parts.newer_fields(type(like)) if name not in saved)]
        _check_like(node | {"items": items}, like, names, path)
    like_of = dict(zip(names, models, strict=True))
    children = {key: rebuild(child, tensors, like_of.get(str(key)), [*path, str(key)]) for key, child in items}
    if kind == "custom":
        return treedef.unflatten([children[name] for name in names])
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(children.values())
    return children if kind == "dict" else parts.BUILT_IN[kind](**children)


def _check_like(node: dict[str, Any], like: Any, names: list[str], path: list[str]) -> None:
    saved = [name for name, _ in node["items"]]
    if like is None:
        raise Mismatch(
            f"{_spelt(path)} is a {node['class']}, which load cannot build by itself: "
            f"pass like=, a tree that has that class in the same place. Its layers must be scanned if the file's are"
        )
    if sorted(names) != sorted(saved) or type(like).__name__ != node["class"]:
        raise Mismatch(
            f"{_spelt(path)} is a {node['class']} with the fields {', '.join(saved)}, "
            f"but like= has a {type(like).__name__} with the fields {', '.join(names)}"
        )
    if change := settings.first_change(node["static"] | node.get("described", {}), settings.of_node(like)):
        name, was, now = change
        raise Mismatch(f"{_spelt([*path, name])} was {was!r}, but in like= it is {now!r}")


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
            narrow dtypes such as `int4` and JAX's 8-bit floats. Of a function, such as an Equinox layer's activation,
            only the name is stored.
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
    writer = Writer(params)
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
        like: A tree that has your own classes in the same places as the saved tree. You need it if the file holds a
            function, or any pytree class other than jaxformer's parts, tuples, lists, and dicts with string or integer
            keys. Its arrays are ignored, so they can be shapes from `jax.eval_shape`. Its static fields are used, and
            must match the saved ones. Functions are compared by name.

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
        params = rebuild(json.loads(header["tree"]), tensors, static_leaves.show(like), [])
        return params, config_from_json(header["config"])
    except Mismatch as error:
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
