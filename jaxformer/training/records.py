"""What a checkpoint records of its run and its state, and whether another run may go on from it."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxformer._core import checks, parts
from jaxformer.inputs.config import Config, every_kind_of_layer
from jaxformer.storage import settings
from jaxformer.storage.format import config_from_json, config_to_json
from jaxformer.storage.settings import described, differs, essence
from jaxformer.training.contents import by_name
from jaxformer.training.step import TrainState

FORMAT_VERSION = 3
Record = dict[str, Any]


def describe(cfg: Config, settings: Mapping[str, Any]) -> Record:
    """The part of the record that every checkpoint of a run shares, as it will read back from JSON."""
    checks.instance("cfg", cfg, Config)
    try:
        settings = json.loads(json.dumps(dict(settings)))
    except TypeError as error:
        raise TypeError(f"settings must hold only JSON values: {error}") from error
    backends = {str(described(layer.backend)) for layer in every_kind_of_layer(cfg) if callable(layer.backend)}
    return {
        "format_version": FORMAT_VERSION,
        "config": config_to_json(essence(cfg)),
        "backend_functions": sorted(backends),
        "settings": settings,
    }


def sealed(record: Record) -> Record:
    return record | {"crc32": _crc(record)}


def unsealed(stored: Mapping[str, Any]) -> Record:
    record = dict(stored)
    has_seal = record["format_version"] != 1 or "crc32" in record
    if has_seal and record.pop("crc32") != _crc(record):
        raise ValueError("its record of the run does not match its checksum")
    return record


def _crc(record: Record) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def changes(saved: Record, current: Record) -> list[str]:
    """The differences that forbid resuming, in words."""
    old, new = (essence(config_from_json(record["config"])) for record in (saved, current))
    found = _changes(vars(old), vars(new)) + _changes(saved["settings"], current["settings"])
    # Unlike our kernels, a user's function may compute something else than attention.
    dropped = [name for name in saved.get("backend_functions", ()) if name not in current["backend_functions"]]
    return found + [f"backend was the function {name} and is now another" for name in dropped]


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    found = []
    for name in {**before, **after}:
        was, now = before.get(name), after.get(name)
        if isinstance(was, Config) and isinstance(now, Config):
            found += [f"{name}.{change}" for change in _changes(vars(was), vars(now))]
        elif differs(was, now):
            found.append(f"{name} was {was!r} and is now {now!r}")
    return found


def describe_state(state: TrainState) -> Record:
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
