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
    - `**` matches any number of names, so `"stack.**.out"` is every part called `out` in the stack. It takes scanned
      layers one at a time, and does not look inside a match. At the end of a path, it matches every array.
    - A wildcard skips empty slots. To fill an empty slot, give its exact name, in a path with no `**`. `fn` then gets
      `None`.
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

    pattern = path.split(".")

    def visit(node: Any, reached: set[int], where: list[str], is_stacked: bool = False) -> tuple[Any, bool]:
        """The node with its matches changed, and whether it had any. So many names of `pattern` can have led here."""
        reached, is_array = _past_any_names(pattern, reached), jax.tree_util.all_leaves([node])
        if len(pattern) in reached and (pattern[-1] != "**" or (is_array and not callable(node))):
            return callables.as_pytree(fn(node)), True
        if node is None or is_array:
            dead_ends.append((max(reached), f"{'.'.join(where)} has no parts"))
            return node, False
        wanted, is_unlike = (
            [pattern[index] for index in reached if index < len(pattern)],
            isinstance(node, UnlikeLayers),
        )
        if (is_stacked or is_unlike) and any(name in ("*", "**") or name.isdecimal() for name in wanted):
            layers, matched = visit(unstack_layers(node), reached, where)
            return stack_layers(layers) if matched else node, matched
        if is_unlike and wanted != ["kinds"]:  # A path from `summary` names one kind, as in "blocks.kinds.0.ffn".
            kinds, matches = zip(*(visit(kind, reached, where) for kind in node.kinds), strict=True)
            return node.replace(kinds=kinds), any(matches)
        (names, children, treedef), matched = parts.one_level(node), False
        for index, (name, child) in enumerate(zip(names, children, strict=True)):
            if further := _past_name(pattern, reached, name, is_empty=child is None):
                holds_layers = isinstance(node, StackParams) and name == "blocks" and not is_looped(child)
                children[index], found = visit(child, further, [*where, name], holds_layers)
                matched |= found
        if matched:
            return treedef.unflatten(children), True
        dead_ends.append((max(reached), f"{'.'.join(where) or 'params'} has {', '.join(names)}"))
        return node, False

    changed, matched = visit(params, {0}, [])
    if not matched and "**" in pattern:
        raise ValueError(f"nothing is at {path!r}. summary lists the paths that there are")
    if not matched:
        raise ValueError(f"nothing is at {path!r}: {max(dead_ends, key=lambda end: end[0])[1]}")
    return changed


def _past_any_names(pattern: list[str], reached: set[int]) -> set[int]:
    """`**` may stand for no names at all."""
    reached = set(reached)
    for index, name in enumerate(pattern):
        if name == "**" and index in reached:
            reached.add(index + 1)
    return reached


def _past_name(pattern: list[str], reached: set[int], name: str, *, is_empty: bool) -> set[int]:
    """How many names of `pattern` can have been matched after one more name."""
    further = set()
    for index in reached - {len(pattern)}:
        if is_empty and (name != pattern[index] or "**" in pattern):
            continue
        if pattern[index] == "**":
            further.add(index)
        elif name == pattern[index] or fnmatchcase(name, pattern[index]):
            further.add(index + 1)
    return further
