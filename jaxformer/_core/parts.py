"""Each part declares what its arrays' axes mean, once. Sharding, weight decay and Flax's checks follow from that.

The meanings are "embed" (d_model), "heads", "kv_heads", "head_dim", "ffn", "experts", "vocab" and a few more. The
config gives the sizes of those. "per_head" is for the config's heads at any width, and "inner" for a mixer's own
features. A part that serves in several slots has the axes "in" and "out", and each slot says what those are there.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import serialization, struct

T = TypeVar("T")

_PARTS: list[type] = []
BUILT_IN: dict[str, type] = {}
_OUR_CALLS: set[Any] = set()
_PLAIN_PARTS: list[type] = []
_NEWER_FIELDS: dict[type, tuple[str, ...]] = {}


def array(*axes: str, **options: Any) -> Any:
    """A field that holds an array with these axes."""
    return struct.field(metadata={"axes": axes}, **options)


def slot(kind: type | str, *meanings: str, **options: Any) -> Any:
    """A field that holds a part of this kind, or a user's own. `meanings` are of the part's "in" and "out" axes.

    A class that is not defined yet is given by its name.
    """
    return struct.field(metadata={"kind": kind, "meanings": meanings}, **options)


def setting(default: Any) -> Any:
    """A field that holds a plain value, which is static under `jit`."""
    return struct.field(pytree_node=False, default=default)


def settings_of(kind: type) -> dict[str, Any]:
    """The defaults of the fields that `setting` made."""
    return {
        field.name: field.default for field in dataclasses.fields(kind) if not field.metadata.get("pytree_node", True)
    }


def layers(kind: type) -> Any:
    """A field that holds a tuple of parts, or one part with a leading layer axis."""
    return struct.field(metadata={"kind": kind, "meanings": (), "layers": True})


def part(kind: type[T]) -> type[T]:
    """Registers a class whose fields are made by `array`, `slot` and `layers`. It prints as shapes."""
    kind.__repr__ = as_shapes  # type: ignore[assignment, method-assign]
    _PARTS.append(kind)
    BUILT_IN[kind.__name__] = kind
    if "__call__" in vars(kind):
        _OUR_CALLS.add(vars(kind)["__call__"])
    return kind


def plain_part(kind: type[T]) -> type[T]:
    """As `part`, for a class that is written as a user would write it: plain JAX and the public `Site`."""
    _PLAIN_PARTS.append(kind)
    return part(kind)


def is_part(node: Any) -> bool:
    return isinstance(node, tuple(_PARTS))


def is_users(node: Any) -> bool:
    """Whether calling `node` runs a user's code. That holds for a subclass of ours with a `__call__` of its own."""
    return callable(node) and type(node).__call__ not in _OUR_CALLS


def is_plain(node: Any) -> bool:
    """Whether `node` knows nothing of padding or meshes, so that the site must see to them."""
    return is_users(node) or isinstance(node, tuple(_PLAIN_PARTS))


def users_parts(params: Any) -> list[Any]:
    """The outermost ones."""
    return [node for node in jax.tree.leaves(params, is_leaf=is_users) if is_users(node)]


def instances_in(params: Any, kind: Any) -> list[Any]:
    """The outermost nodes of this class, also inside users' parts."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def asks_for_site(part: Any) -> bool:
    """Whether the signature of a user's part names `site`."""
    try:
        return "site" in inspect.signature(part).parameters
    except ValueError:  # A built-in function has none.
        return False


def any_asks_for_site(params: Any) -> bool:
    return any(map(asks_for_site, users_parts(params)))


def any_may_keep_or_send(params: Any) -> bool:
    """Whether some part may keep more than the keys and values that the config implies, or send something on."""
    return any_asks_for_site(params) or bool(instances_in(params, tuple(_PLAIN_PARTS)))


def one_level(node: Any) -> tuple[list[str], list[Any], Any]:
    """The names and the children of any pytree node, with the treedef that puts them together again."""
    seen_root = []

    def is_child(_: Any) -> bool:
        seen_root.append(True)
        return len(seen_root) > 1

    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=is_child)
    return [jax.tree_util.keystr(path, simple=True) for path, _ in pairs], [child for _, child in pairs], treedef


def grown(*fields: str) -> Callable[[type[T]], type[T]]:
    """Marks fields that the class's first release lacked, so that what was stored without them still opens.

    They are left out on writing while they are None. On reading, Flax takes those that are missing from its target.
    """

    def register(kind: type[T]) -> type[T]:
        _NEWER_FIELDS[kind] = fields
        serialization.register_serialization_state(kind, to_state, from_state, override=True)
        return kind

    return register


def to_state(node: Any) -> dict[str, Any]:
    """Settings are not part of a state: they come from the target."""
    settings = settings_of(type(node))
    return {name: serialization.to_state_dict(child) for name, child in children(node).items() if name not in settings}


def from_state(target: Any, state: dict[str, Any]) -> Any:
    known = declared(type(target)).keys() - settings_of(type(target)).keys()
    if odd := (state.keys() - known) | (known - state.keys() - set(newer_fields(type(target)))):
        raise ValueError(f"the state and {type(target).__name__} do not both have {', '.join(sorted(odd))}")
    return target.replace(
        **{name: serialization.from_state_dict(getattr(target, name), state[name], name=name) for name in state}
    )


def newer_fields(kind: type) -> tuple[str, ...]:
    return _NEWER_FIELDS.get(kind, ())


def children(node: Any) -> dict[str, Any]:
    """The fields of a part as they are stored."""
    found = {name: getattr(node, name) for name in declared(type(node))}
    return {name: child for name, child in found.items() if child is not None or name not in newer_fields(type(node))}


def declared(kind: type) -> dict[str, Any]:
    """What each field of a part declares."""
    found = {field.name: dict(field.metadata) for field in dataclasses.fields(kind)}
    for field in found.values():
        if isinstance(field.get("kind"), str):
            field["kind"] = next(other for other in _PARTS if other.__name__ == field["kind"])
    return found


def as_shapes(node: Any) -> str:
    """A repr with `float32[4, 6]` for each array, no absent parts, and layers that are alike written once."""
    if hasattr(node, "shape") and hasattr(node, "dtype"):
        return f"{node.dtype}{list(node.shape)}"
    if dataclasses.is_dataclass(node) and hasattr(node, "replace"):
        fields = ((field.name, getattr(node, field.name)) for field in dataclasses.fields(node))
        return f"{type(node).__name__}({', '.join(f'{name}={as_shapes(x)}' for name, x in fields if x is not None)})"
    if type(node) is dict:
        return "{" + ", ".join(f"{name!r}: {as_shapes(x)}" for name, x in node.items()) + "}"
    if type(node) in (tuple, list):
        runs = ((text, len(list(run))) for text, run in itertools.groupby(map(as_shapes, node)))
        return "(" + ", ".join(text if count == 1 else f"{count} × {text}" for text, count in runs) + ")"
    return repr(node)
