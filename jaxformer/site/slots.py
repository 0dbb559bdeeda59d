"""Where one part holds another. That gives each call its path, and says what the slot asks of its part."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxformer._core import callables, parts
from jaxformer._core.axes import Meanings
from jaxformer._core.parts import Part

_BLOCK_SLOTS = {"attention", "attention_norm", "ffn", "ffn_norm"}


class Slot(NamedTuple):
    """A place that holds a part."""

    name: str
    part: Any
    axes: Meanings = ()  # As `field` declared them.
    has_tokens: bool = False  # Its input is known to be the call's tokens. Elsewhere it may be `cond`, for example.
    is_cross: bool = False

    @property
    def stays_split(self) -> bool:
        """Whether it gives heads or hidden units, which a tensor axis may split."""
        return bool(self.axes) and self.axes[-1] in ("heads", "kv_heads", "per_head", "head_dim", "ffn")


def is_block(part: Any) -> bool:
    return isinstance(part, Part) and parts.declared(type(part)).keys() >= _BLOCK_SLOTS


def slot_of(holder: Any, part: Any) -> Slot:
    """Where `holder` has `part`. One that it has made on the spot goes by the name of its class."""
    return next((slot for slot in slots_of(holder) if slot.part is part), Slot(type(part).__name__, part))


def slots_of(node: Any, prefix: str = "") -> Iterator[Slot]:
    """All that lies below any pytree node, its own children first, named by paths as for `modify`."""
    if isinstance(node, Part):
        children = [
            Slot(prefix + name, getattr(node, name), field.axes, is_cross=name == "cross_attention")
            for name, field in parts.declared(type(node)).items()
            if not field.is_static
        ]
    elif node is None or jax.tree_util.all_leaves([node]):
        return
    else:
        children = [Slot(prefix + name, child) for name, child in zip(*parts.one_level(node)[:2], strict=True)]
    yield from children
    for child in children:
        yield from slots_of(child.part, f"{child.name}.")


def with_checked_slots(part: Any, path: str) -> Any:
    """`part` with a copy of whatever is in two of its slots, since a slot is found by what it holds.

    It raises if a projection is missing, which `site.apply` would take for the identity.
    """
    seen: list[Any] = []
    for name, field in parts.declared(type(part)).items() if isinstance(part, Part) else ():
        child = getattr(part, name)
        if child is None and field.kind and field.is_required and len(field.axes) == 2:
            raise TypeError(f"{path}.{name} must be a {field.kind.__name__}, got NoneType")
        if any(child is other for other in seen):
            part = part.replace(**{name: copy.copy(callables.as_pytree(child))})
        elif callable(child) and not field.is_static:
            seen.append(child)
    return part


@contextlib.contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """An error that passes out of the part in this slot collects the part's path, by which `check` names it."""
    try:
        yield
    except Exception as error:
        vars(error)["path_of_part"] = f"{name}.{path_of(error)}".strip(".")
        raise


def path_of(error: Exception) -> str:
    return vars(error).get("path_of_part", "")


def is_mix_up(params: Any, kind: type) -> bool:
    """Whether the function for `kind` got no part, or got the `…Params` of another function."""
    is_for_a_function = parts.is_built_in(params) and type(params).__name__.endswith("Params")
    return not callable(params) or (is_for_a_function and not isinstance(params, kind))


def refuse_mix_up(params: Any, kind: type, name: str = "params") -> None:
    if is_mix_up(params, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(params).__name__}")
