"""The JSON record that a checkpoint keeps of its run, and whether another run may go on from it."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from jaxformer._core import checks
from jaxformer.inputs.config import Config, every_kind_of_layer
from jaxformer.storage.format import config_from_json, config_to_json
from jaxformer.storage.settings import described, differs, essence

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
