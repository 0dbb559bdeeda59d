"""The seam through which tracing and decoding run the one block."""

from collections.abc import Callable
from typing import Any

from jax import Array


class Tap:
    """Sees each named activation of one layer and returns what the layer goes on with. This one changes nothing.

    A tap is made and drained inside the function that is checkpointed or scanned, so that no tracer leaks. It gets
    the layer's index, and `memory`, which it may update: this layer's own in a looped stack, all layers' in a scanned
    one. What it puts in `captured` is stacked over the layers.
    """

    wants_pattern = False

    def __init__(self, layer: Any = None, memory: Any = None) -> None:
        self.layer = layer
        self.memory = memory
        self.captured: dict[str, Array] = {}

    def __call__(self, name: str, value: Array) -> Array:
        return value


MakeTap = Callable[[Any, Any], Tap]
