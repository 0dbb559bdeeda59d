"""What a part is, and what it can declare. Sharding, weight decay and Flax's checks follow from its fields' axes.

The config gives the sizes of "embed", "heads", "kv_heads", "head_dim" and "ffn". "per_head" is for the config's heads
at any width, and "inner" for a mixer's own features. A part that serves in several slots has the axes "in" and "out",
and each slot says what those are there.
"""

import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
from flax import serialization, struct

T = TypeVar("T")

_ROLES = ("embedding", "matrix", "head", "vector")
BUILT_IN: dict[str, type] = {}
_NEWER_FIELDS: dict[type, tuple[str, ...]] = {}


def field(*axes: str | None, role: str | None = None, static: bool = False, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a `Part`: what its axes mean, its role, or that it is a setting.

    `partition_specs` reads the axes. Tensor parallelism splits `"heads"`, `"kv_heads"`, `"ffn"` and `"experts"`. FSDP
    splits `"embed"`, which is `d_model`. An axis that is `None` is never split. A mistyped axis name raises
    `ValueError` when the class is defined.

    Args:
        *axes: For an array, the meaning of each axis. For a `Linear`, those of its input and its output. For a part
            that keeps the width, such as a `Norm`, that of its one axis. With axes, `site.apply` holds the part in
            this field to the dtype and the leading axes of its input. A bare array without axes is replicated.
        role: What the array is to an optimizer: `"embedding"`, `"matrix"`, `"head"` or `"vector"`, as in `roles`. Use
            `"vector"` for a stack of vectors, such as one for each head. If the field holds a part, this is the role
            of that part's matrices. By default, the role follows from the number of axes.
        static: Whether the field is a plain, hashable value, such as a size. It is then not a leaf of the pytree.
        default: The value of the field if the constructor is not given one.

    Returns:
        A dataclass field.

    Raises:
        TypeError: If an axis is neither a string nor `None`, or a static field has axes or a role.
        ValueError: If the role is unknown.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> class Gate(jf.Part):
        ...     projection: jf.Linear = jf.field("embed", "ffn")
        ...     gain: jax.Array = jf.field(None)
        ...     groups: int = jf.field(static=True, default=1)
    """
    if not all(isinstance(axis, str | None) for axis in axes):
        raise TypeError(f"field takes the names of axes, such as 'embed', or None; got {axes}. Write default=")
    if static and axes:
        raise TypeError(f"a static field holds no array, so it cannot have the axes {axes}")
    if role not in (None, *_ROLES):
        raise ValueError(f"role must be one of {', '.join(map(repr, _ROLES))}; got {role!r}")
    if static and role:
        raise TypeError(f"a static field holds no array, so it cannot have the role {role!r}")
    return struct.field(pytree_node=not static, default=default, metadata={"axes": axes, "role": role})


@dataclass_transform(field_specifiers=(field,))
class Part(struct.PyTreeNode):
    """The base class of every built-in part, and of your own parts that declare their axes with `field`.

    A subclass is a frozen dataclass and a pytree. It prints as shapes. Give it a method `__call__(self, h)`, or
    `__call__(self, h, *, site)` to receive a `Site`. See "Changing the block" in the manual.

    A `Part` that has the fields `attention`, `attention_norm`, `ffn` and `ffn_norm` is a block, and its slots work as
    those of a `BlockParams` do.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> class SquaredFFN(jf.Part):
        ...     up: jf.Linear = jf.field("embed", "ffn")
        ...     down: jf.Linear = jf.field("ffn", "embed")
        ...
        ...     def __call__(self, h, *, site):
        ...         hidden = jax.nn.relu(site.apply(self.up, h)) ** 2
        ...         return site.apply(self.down, site.dropout(hidden, site.cfg.ffn_dropout))
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg)
        >>> params = jf.modify(params, "ffn", lambda ffn: SquaredFFN(ffn.up, ffn.down))
        >>> params.ffn.up
        Linear(kernel=float32[16, 64], bias=float32[64])
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**{"repr": False} | options)
        if not cls.__module__.startswith("jaxformer."):
            _refuse_unknown_axes(cls)
        elif not cls.__name__.startswith("_") and dataclasses.fields(cls):
            BUILT_IN[cls.__name__] = cls

    def __repr__(self) -> str:
        return as_shapes(self)


def _refuse_unknown_axes(kind: type) -> None:
    """A mistyped one would leave its array unsplit."""

    def axes_in(owner: type) -> set[str | None]:
        return {axis for each in dataclasses.fields(owner) for axis in each.metadata.get("axes", ())}

    if unknown := axes_in(kind).difference([None], *map(axes_in, BUILT_IN.values())):
        raise ValueError(
            f"{kind.__name__} declares the unknown axis {unknown.pop()!r}. "
            f"Use 'embed', 'heads', 'kv_heads', 'ffn' or 'experts', or None for an axis that is never split"
        )


def low_level(call: T) -> T:
    """Marks a `__call__` that lays its arrays out on a mesh by itself, and keeps padding finite.

    The site does both for every other part. A subclass with a `__call__` of its own does not inherit the mark.
    """
    call.is_low_level = True  # type: ignore[attr-defined]
    return call


def is_low_level(node: Any) -> bool:
    return callable(node) and hasattr(type(node).__call__, "is_low_level")


def is_built_in(node: Any) -> bool:
    """Whether `node` is one of our classes, or a subclass that has no `__call__` of its own."""
    if not isinstance(node, tuple(BUILT_IN.values())):
        return False
    return not callable(node) or type(node).__call__.__module__.startswith("jaxformer.")


def is_users(node: Any) -> bool:
    """Whether calling `node` runs a user's code."""
    return callable(node) and not is_built_in(node)


def users_parts(params: Any) -> list[Any]:
    """The outermost ones."""
    return [node for node in jax.tree.leaves(params, is_leaf=is_users) if is_users(node)]


def asks_for_site(part: Any) -> bool:
    """Whether the part's signature names `site`."""
    try:
        return "site" in inspect.signature(part).parameters
    except ValueError:  # A built-in function has none.
        return False


def any_users_part_asks_for_site(params: Any) -> bool:
    return any(map(asks_for_site, users_parts(params)))


class Field(NamedTuple):
    """What one field of a class declares."""

    owner: type
    axes: tuple[str | None, ...]
    kind: type | None  # The built-in part that its annotation names, if it is a slot.
    is_static: bool
    is_required: bool  # It has no default, and cannot be None.
    role: str | None

    @property
    def holds_layers(self) -> bool:
        """Whether it holds a tuple of parts, or one part with a leading layer axis."""
        return "layers" in self.axes


def _read_fields(owner: type) -> dict[str, Field]:
    """A slot that takes any part names the usual one as `Annotated[Any, Usual]`."""
    found = {}
    for each in dataclasses.fields(owner):
        names = re.findall(r"\w+", each.type.__name__ if isinstance(each.type, type) else str(each.type))
        kind = next((BUILT_IN[name] for name in names if name in BUILT_IN), None)
        is_required = each.default is dataclasses.MISSING and not {"None", "Optional"} & set(names)
        is_static = not each.metadata.get("pytree_node", True)
        axes, role = each.metadata.get("axes", ()), each.metadata.get("role")
        found[each.name] = Field(owner, axes, kind, is_static, is_required, role)
    return found


declared: Callable[[type], dict[str, Field]] = functools.cache(_read_fields)


def settings_of(kind: type) -> dict[str, Any]:
    """The defaults of the static fields."""
    return {each.name: each.default for each in dataclasses.fields(kind) if not each.metadata.get("pytree_node", True)}


def instances_in(params: Any, kind: Any) -> list[Any]:
    """The outermost nodes of this class, also inside users' parts."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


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
