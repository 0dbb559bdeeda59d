"""`modify`: change the parts at a path."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import jax

from jaxformer._core import callables, checks, parts
from jaxformer._core.axes import is_looped
from jaxformer.models.stack import StackParams
from jaxformer.models.stacked_layers import UnlikeLayers, stack_layers, unstack_layers

T = TypeVar("T")


def modify(params: T, path: str, fn: Callable[[Any], Any]) -> T:
    """Replace the parts or arrays at a path in a model's parameters.

    A path is field names and layer numbers joined by dots, such as `"stack.blocks.0.attention.query"`. These are the
    paths that `summary` prints, and the names in a saved file.

    - `*` matches any one name or layer, as in `"stack.blocks.*.ffn"`. Other shell-style patterns work too, such as
      `"stack.blocks.[012].ffn"`.
    - A wildcard skips empty slots. To fill an empty slot, give its exact name. `fn` then gets `None`.
    - In a scanned stack, choose layers with `*` or with one layer's number. `fn` gets one layer's part at a time, and
      may make the layers differ. Other patterns do not match scanned layers.
    - In a scanned stack you can also leave the layer out, as in `"stack.blocks.ffn"`. `fn` then gets the part for all
      the layers, stacked on a leading axis. If the layers differ, `fn` is called once for each kind of layer.

    Args:
        params: A model, or any other pytree.
        path: The path to the parts or arrays to replace.
        fn: A function that takes what is at the path and returns its replacement. It is called for each match.

    Returns:
        A copy of `params` with the replacements in it. `params` itself is not changed.

    Raises:
        ValueError: If the path matches nothing. The message lists the names that were found instead.

    Examples:
        Remove the feed-forward network from every layer:

        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, num_layers=2)
        >>> stack = jf.init_stack(jax.random.key(0), cfg)
        >>> attention_only = jf.modify(stack, "blocks.*.ffn", lambda ffn: None)
        >>> [block.ffn for block in attention_only.blocks]
        [None, None]
    """
    checks.instance("path", path, str)
    dead_ends: list[tuple[int, str]] = []

    def visit(node: Any, pattern: list[str], where: list[str], is_stacked: bool = False) -> tuple[Any, bool]:
        """The node with its matches changed, and whether it had any."""
        if not pattern:
            return callables.as_pytree(fn(node)), True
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
