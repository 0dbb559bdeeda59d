"""`modify`: change the parts at a path."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import jax

from jaxformer._core import checks, parts
from jaxformer._core.axes import is_looped
from jaxformer.blocks import StackParams
from jaxformer.stacking import UnlikeLayers, stack_layers, unstack_layers

T = TypeVar("T")


def modify(params: T, path: str, fn: Callable[[Any], Any]) -> T:
    """A copy of `params` with `fn(part)` in place of each part or array at `path`.

    Paths are those of `summary` and of a saved file, and `*` stands for any one name or layer. An empty slot matches
    only its own name, and `fn` then gets None. A scanned stack takes `*` or a layer's number like a looped one,
    and its layers may then differ. Without either, `fn` gets all its layers stacked, once for each kind of layer.
    A path that matches nothing raises.

    >>> import jaxformer as jf
    >>> stack = jf.init_stack(jax.random.key(0), jf.Config(d_model=8, num_heads=2, num_layers=2))
    >>> [block.ffn for block in modify(stack, "blocks.*.ffn", lambda ffn: None).blocks]
    [None, None]
    """
    checks.instance("path", path, str)
    dead_ends: list[tuple[int, str]] = []

    def visit(node: Any, pattern: list[str], where: list[str], is_stacked: bool = False) -> tuple[Any, bool]:
        """The node with its matches changed, and whether it had any."""
        if not pattern:
            return fn(node), True
        if node is None or jax.tree_util.all_leaves([node]):
            dead_ends.append((len(where), f"{'.'.join(where)} has no parts"))
            return node, False
        is_unlike = isinstance(node, UnlikeLayers)
        if (is_stacked or is_unlike) and (pattern[0] == "*" or pattern[0].isdecimal()):
            layers, matched = visit(unstack_layers(node), pattern, where)
            return stack_layers(layers) if matched else node, matched
        if is_unlike and pattern[0] != "kinds":  # A path from `summary` names one kind, as in "blocks.kinds.0.ffn".
            kinds, matches = zip(*(visit(kind, pattern, where) for kind in node.kinds), strict=True)
            return node.replace(kinds=kinds), any(matches)
        (names, children, treedef), matched = parts.one_level(node), False
        for index, (name, child) in enumerate(zip(names, children, strict=True)):
            if name == pattern[0] or (child is not None and fnmatchcase(name, pattern[0])):
                holds_layers = isinstance(node, StackParams) and name == "blocks" and not is_looped(child)
                children[index], found = visit(child, pattern[1:], [*where, name], holds_layers)
                matched |= found
        if matched:
            return treedef.unflatten(children), True
        dead_ends.append((len(where), f"{'.'.join(where) or 'params'} has {', '.join(names)}"))
        return node, False

    changed, matched = visit(params, path.split("."), [])
    if not matched:
        raise ValueError(f"nothing is at {path!r}: {max(dead_ends, key=lambda end: end[0])[1]}")
    return changed
