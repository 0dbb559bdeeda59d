"""What a pytree holds besides its arrays, as JSON. It is stored only to be compared, and is never run."""

import dataclasses
import enum
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata
from jax.tree_util import Partial

from jaxformer._core import parts
from jaxformer.inputs.config import Config

PLAIN = bool | int | float | str
_NNX_MODES = ("deterministic", "use_running_average", "decode")  # They are switched by `train()` and `eval()`.


def of_node(node: Any) -> dict[str, Any]:
    """The static settings of one node of a pytree, such as a LoRA's scale or the function of a `Partial`."""
    if is_container(node):
        return {}
    if isinstance(node, Partial):
        return {"func": described(node.func)}
    if isinstance(node, Config):
        return described(node)
    children, _, treedef = parts.one_level(node)
    if isinstance(node, nnx.Module):
        names = [name for name in vars(node) if name not in (*children, *_NNX_MODES) and not name.startswith("_")]
        return {name: described(getattr(node, name)) for name in names}
    if dataclasses.is_dataclass(node):
        return _fields(node, but=children)
    return {"static data": described(treedef.node_data()[1])}


def is_container(node: Any) -> bool:
    """Whether `node` only holds its children. What Flax's boxes add, such as a sharding, may change."""
    return isinstance(node, Mapping | tuple | list | AxisMetadata | nnx.Variable | None)


def described(value: Any) -> Any:
    """`value` in a form that is the same in another process. A function is known by its name."""
    if isinstance(value, PLAIN | None):
        return value
    if isinstance(value, enum.Enum | np.dtype):
        return value.name
    if isinstance(value, np.number | np.bool_):
        return described(value.item())
    if isinstance(value, Config):
        return _fields(essence(value)) | {"backend": described(value.backend) if callable(value.backend) else "auto"}
    if isinstance(value, tuple | list):
        return [described(item) for item in value]
    if isinstance(value, Mapping | set | frozenset):
        return sorted(map(described, value.items() if isinstance(value, Mapping) else value), key=str)
    if callable(value) and hasattr(value, "func") and hasattr(value, "keywords"):  # Any kind of partial
        return described((value.func, value.args, value.keywords))  # type: ignore[attr-defined]
    if isinstance(value, type) or (callable(value) and hasattr(value, "__name__")):
        return value.__name__
    if dataclasses.is_dataclass(value):
        return {"class": type(value).__name__} | _fields(value)
    return type(value).__name__ if callable(value) else "an object"


def _fields(node: Any, but: Collection[str] = ()) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(node) if field.name not in but]
    return {name: described(getattr(node, name, None)) for name in names}


def first_change(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    """A setting that differs, with both its values. A field that a class has gained or lost since is no change."""
    for name in filter(after.__contains__, before):
        was, now = before[name], after[name]
        if isinstance(was, dict) and isinstance(now, dict):
            if change := first_change(was, now):
                return f"{name}.{change[0]}", *change[1:]
        elif differs(was, now):
            return name, was, now
    return None


def differs(was: Any, now: Any) -> bool:
    return was != now and repr(was) != repr(now)  # To `!=`, NaN differs from itself.


def essence(cfg: Config) -> Config:
    """`cfg` without `backend` and `remat`, wherever they are set. They choose how the same function is computed."""
    pattern = [{name: x for name, x in layer.items() if name != "backend"} for layer in cfg.layer_pattern or ()]
    for length in range(1, len(pattern)):  # It may have been longer only to give some layers another backend.
        if pattern == pattern[:length] * (len(pattern) // length):
            pattern = pattern[:length]
            break
    return cfg.replace(
        backend="auto",
        remat=False,
        causal=bool(cfg.causal),
        layer_pattern=pattern if any(pattern) else None,
        encoder=None if cfg.encoder is None else essence(cfg.encoder),
    )
