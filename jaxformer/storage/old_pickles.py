"""Pickles name each class by its module. These modules have moved since a release, so each gets a stand-in."""

import sys
import types
from typing import Any

from jaxformer._core import parts
from jaxformer.inputs.config import Overrides

MOVED = (
    "blocks", "config", "embedding", "heads", "masks", "model", "per_layer", "positions", "rope_scaling", "stacking",
    "stacks", "tuning", "analysis.checking.report", "analysis.surgery", "decoding.cache", "decoding.making",
    "decoding.published", "decoding.sampling", "layers.multi_head", "layers.sharing_attention", "layers.signals",
)  # fmt: skip


def install(names: dict[str, Any]) -> None:
    """Let each moved module give these names, and the private classes that params and configs hold."""
    names = names | parts.BUILT_IN | {"Overrides": Overrides}
    for path in MOVED:
        module = types.ModuleType(f"jaxformer.{path}")
        vars(module).update(names)
        sys.modules.setdefault(module.__name__, module)
