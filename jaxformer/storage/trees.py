"""Any pytree as JSON and named tensors, and back. A class is never looked up by a name that a file gives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformer._core import parts, static_leaves
from jaxformer.storage import settings
from jaxformer.storage.tensor_files import DTYPES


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
        if jax.tree_util.all_leaves([node]) and callable(node):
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
