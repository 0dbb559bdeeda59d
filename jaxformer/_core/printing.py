"""Params as text: shapes, and never values."""

import dataclasses
import itertools
from typing import Any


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
