"""What a train state is made of that its arrays do not show, so that a run resumes only as itself."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxformer._core import parts
from jaxformer.storage import settings
from jaxformer.training.contents import by_name
from jaxformer.training.records import Record
from jaxformer.training.step import TrainState


def describe(state: TrainState) -> Record:
    trainable = dict(zip(by_name(state.params), state.trainable or (), strict=False))
    return {
        "optimizer": _optimizer_kind(state.opt_state),
        "parts": dict(_parts(state.params, "params")),
        "frozen": [name for name, rows in trainable.items() if rows is False],
        "trained_layers": {name: list(rows) for name, rows in trainable.items() if isinstance(rows, tuple)},
    }


def _optimizer_kind(opt_state: Any) -> list[str]:
    """The classes of an optimizer's states, which tell it from another that keeps the same arrays."""

    def is_state(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    states = filter(is_state, jax.tree.leaves(opt_state, is_leaf=is_state))
    return [name for state in states for name in (type(state).__name__, *_optimizer_kind(tuple(state)))]


def _parts(node: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The path, class and settings of each part and function in the params."""
    if jax.tree_util.all_leaves([node]):
        if callable(node):
            yield path, {"func": settings.described(node)}
        return
    if isinstance(node, jax.tree_util.Partial):
        yield path, settings.of_node(node)
    elif not settings.is_container(node):
        yield path, {"class": type(node).__name__} | settings.of_node(node)
    names, children, _ = parts.one_level(node)
    for name, child in zip(names, children, strict=True):
        yield from _parts(child, f"{path}.{name}")


def other_training(saved: Record, current: Record) -> str | None:
    """How the choice of what is trained, or the optimizer, differs from the saved one."""
    saved = current | {"trained_layers": {}} | saved  # Older formats record less.
    if changed := set(saved["frozen"]) ^ set(current["frozen"]):
        name = min(changed)
        was, now = ("frozen", "trained") if name in saved["frozen"] else ("trained", "frozen")
        return f"params.{name} was {was} and is now {now}. Use the first run's trainable= in init_state"
    if saved["trained_layers"] != current["trained_layers"]:
        return "the first run named other layers in init_state's trainable="
    if saved["optimizer"] != current["optimizer"]:
        return (
            f"it holds another optimizer, whose state was {', '.join(saved['optimizer'])} and is now "
            f"{', '.join(current['optimizer'])}. Use the same optimizer, and the same trainable= in init_state"
        )
    return None


def other_parts(saved: Record, current: Record) -> str | None:
    """How the parts or their settings differ from the saved ones."""
    before, after = (current | saved)["parts"], current["parts"]
    change = settings.first_change(before, after)
    if only_in_one := before.keys() ^ after.keys():
        path = min(only_in_one)
        change = path, before.get(path), after.get(path)
    if change is None:
        return None
    name, was, now = change
    return f"it holds another model: {name} was {was!r} and is now {now!r}. Build the params as the first run did"
