"""Leaves that are not arrays, such as an Equinox layer's activation. To pass through `jit`, each hides in a node."""

import dataclasses
import sys
from typing import Any

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (self.value == other.value) is True

    def __hash__(self) -> int:
        return hash(type(self.value))


@jax.tree_util.register_static
class _StaticFunction(Static):
    """It can still be called, so a part that holds one works on its own, as it may be taken from a training state."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.value(*args, **keywords)

    @property
    def __wrapped__(self) -> Any:
        return self.value  # For `inspect.signature`.


def is_array_type(kind: type) -> bool:
    return hasattr(kind, "shape") and hasattr(kind, "dtype")


def hide(tree: Any) -> Any:
    """`tree` with only its arrays as leaves."""

    def hidden(x: Any) -> Any:
        if is_array_type(type(x)):
            return x
        return _StaticFunction(x) if callable(x) else Static(x)

    return jax.tree.map(hidden, tree)


def hide_all_but_numbers(tree: Any) -> Any:
    """For where Python numbers become arrays, to be stacked or trained. To Equinox, though, they are settings."""

    def is_equinox(node: Any) -> bool:
        return "equinox" in sys.modules and isinstance(node, sys.modules["equinox"].Module)

    return jax.tree.map(lambda x: x if isinstance(x, int | float | complex) else hide(x), tree, is_leaf=is_equinox)


def show(tree: Any) -> Any:
    """The inverse of `hide`."""

    def is_hidden(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda x: x.value if is_hidden(x) else x, tree, is_leaf=is_hidden)
