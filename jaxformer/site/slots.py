"""Where one part holds another. That gives each call its path, and says what the slot asks of its part."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxformer._core import parts


class Slot(NamedTuple):
    """A place that holds a part. All after `part` is known only of our slots."""

    name: str
    part: Any
    kind: type | None = None  # Of our own part for it.
    keeps_width: bool = False
    is_on_stream: bool = False  # Its input and output are laid out like the residual stream.
    is_cross: bool = False
    stays_split: bool = False  # It gives heads or hidden units, which a tensor axis may split.


def slots_of(node: Any, prefix: str = "") -> Iterator[Slot]:
    """All that lies below any pytree node, its own children first, named by paths as for `modify`."""
    if parts.is_part(node):
        fields = _array_and_slot_fields(node.__class__)
        children = [_our_slot(prefix, name, getattr(node, name), field) for name, field in fields.items()]
    elif node is None or jax.tree_util.all_leaves([node]):
        return
    else:
        children = [Slot(prefix + name, child) for name, child in zip(*parts.one_level(node)[:2], strict=True)]
    yield from children
    for child in children:
        yield from slots_of(child.part, f"{child.name}.")


@functools.cache
def _array_and_slot_fields(kind: type) -> dict[str, Any]:
    return {name: field for name, field in parts.declared(kind).items() if field.get("pytree_node", True)}


def _our_slot(prefix: str, name: str, part: Any, field: dict[str, Any]) -> Slot:
    if "kind" not in field:
        return Slot(prefix + name, part)
    meanings = field["meanings"]
    return Slot(
        prefix + name,
        part,
        field["kind"],
        keeps_width=len(meanings) < 2,
        is_on_stream=meanings in ((), ("embed",)),
        is_cross=name == "cross_attention",
        stays_split=bool(meanings) and meanings[-1] in ("heads", "kv_heads", "per_head", "head_dim", "ffn"),
    )


def with_distinct_parts(part: Any) -> Any:
    """`part` with a copy of any user's part that is in two of its slots, since a slot is found by what it holds.

    `jit` makes such copies by itself, except of a part that is static.
    """
    seen: list[Any] = []
    for name in _array_and_slot_fields(part.__class__) if parts.is_part(part) else ():
        child = getattr(part, name)
        if any(child is other for other in seen):
            part = part.replace(**{name: copy.copy(child)})
        elif parts.is_users(child):
            seen.append(child)
    return part


def check_reads_context(slot: Slot) -> None:
    """Raise for one of our mixers as cross-attention. It would take its own tokens for the context's."""
    if slot.is_cross and parts.is_plain(slot.part):
        raise TypeError(
            f"a {type(slot.part).__name__} mixes a layer's own tokens, so it cannot be the cross_attention. "
            f"Use an AttentionParams there"
        )


def check_complete(part: Any, path: str) -> None:
    """Raise if one of our parts lacks a `Linear` that it needs. `site.apply` would take the None for the identity."""
    for name, field in _array_and_slot_fields(part.__class__).items() if parts.is_part(part) else ():
        is_linear = len(field.get("meanings", ())) == 2
        is_optional = part.__dataclass_fields__[name].default is None
        if is_linear and not is_optional and getattr(part, name) is None:
            raise TypeError(f"{path}.{name} must be a Linear, got NoneType")


def check_fits(slot: Slot, path: str) -> None:
    """Raise unless the slot holds a part of ours that can run there."""
    found = type(slot.part).__name__
    if slot.kind is None:
        if not (callable(slot.part) or hasattr(slot.part, "_run")):
            raise TypeError(
                f"site.apply takes a part, such as a Linear, a BlockParams or a callable pytree; got {found}"
            )
    elif not (isinstance(slot.part, slot.kind) or getattr(slot.part, "_stands_in_for", None) == slot.kind.__name__):
        raise TypeError(f"{path or 'params'} must be a {slot.kind.__name__}, got {found}")
