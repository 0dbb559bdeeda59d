"""A user's part on a mesh's Explicit axes, where JAX refuses much plain code unless it is told how to split results.

Such a part runs on the same mesh with Auto axes, so that the compiler decides. Its site goes back to the Explicit axes
for each call, so the parts that it applies are laid out as always.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec, get_abstract_mesh, use_abstract_mesh

from jaxformer._core import callables, layouts
from jaxformer.site import slots
from jaxformer.site.scope import Scope


class AutoAxes:
    """Moves the arrays of one call of a part between the two kinds of axes."""

    def __init__(self, scope: Scope, h: Array) -> None:
        self._scope, self._explicit = scope, layouts.mesh_of(scope.part, h)
        self._auto = self._explicit.update_axis_types(dict.fromkeys(self._explicit.explicit_axes, AxisType.Auto))
        self.part = self._to_auto(layouts.beside_tokens(scope.part, h))
        pairs = zip(slots.slots_of(self.part), slots.slots_of(scope.part), strict=True)
        self._originals = {id(copy.part): slot.part for copy, slot in pairs if callable(slot.part)}
        self._originals[id(self.part)] = scope.part

    def run(self, fn: Callable[[Array], Any], h: Array) -> Any:
        """`fn(h)` on Auto axes."""
        h = self._to_auto(h)
        with use_abstract_mesh(self._auto):
            out = fn(h)
        return self._to_explicit(out)

    def member(self, read: Callable[[], Any]) -> Any:
        """A property or a method of the site, for code that runs on Auto axes."""
        if get_abstract_mesh() != self._auto:  # As in the step of a scan, which the site itself calls.
            return read()
        with use_abstract_mesh(self._explicit):
            found = read()
        return functools.partial(self._call, found) if hasattr(found, "__self__") else self._to_auto(found)

    def _call(self, method: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        args, keywords = self._to_explicit((args, keywords))
        with use_abstract_mesh(self._explicit):
            return self._to_auto(method(*args, **keywords))

    def _to_auto(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: _on(self._auto, (), x), tree)

    def _to_explicit(self, tree: Any) -> Any:
        """Activations are split as the tokens are. The arrays in a function, or in a new part, are whole."""

        def move(node: Any) -> Any:
            if not callable(node):
                return _on(self._explicit, self._layout(node), node)
            if id(node) in self._originals:
                return self._originals[id(node)]
            arrays, make = callables.take_apart(node)
            return make([_on(self._explicit, (), x) for x in arrays])

        return jax.tree.map(move, tree, is_leaf=callable)

    def _layout(self, x: Any) -> tuple[Any, ...]:
        shape, tokens = getattr(x, "shape", ()), self._scope.call.shape
        shared = next((count for count in (len(tokens), len(tokens) - 1) if shape[:count] == tokens[:count]), 0)
        return layouts.spec(self._scope.layer.stream)[:shared]


def _on(mesh: Any, parts: tuple[Any, ...], x: Any) -> Any:
    if not isinstance(x, Array):
        return x
    with use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*parts)))
