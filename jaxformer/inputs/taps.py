"""The seam through which `trace` watches and edits a running model."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks, layouts

NAMES = (
    "resid_pre", "q", "k", "v", "scores", "pattern", "z", "result", "attn_out", "resid_mid", "mlp_in", "mlp_pre",
    "mlp_post", "router_logits", "mlp_out", "resid_post", "cross_q", "cross_k", "cross_v", "cross_scores",
    "cross_pattern", "cross_z", "cross_result", "cross_attn_out", "resid_cross",
)  # fmt: skip
# To capture this is to note what enters and leaves each part, in order, for `check`. The result is an ordered dict
# from (the path of the part that computed the value, a name for the moment) to the value. The layers must be looped.
# An edit of this name gets (a part's path, "input" or "output", the value), and returns the value.
EVERY_PART = "what enters and leaves every part"
Edit = Callable[[Any, Array], Any]
Captures = dict[str, Any]


@dataclasses.dataclass
class Taps:
    """What `trace` was asked for, and what one layer, or the model outside its layers, has shown so far.

    A layer's are made and drained inside the function that is checkpointed or scanned, so that no tracer leaks.
    """

    capture: tuple[str, ...] = ()
    edit: Mapping[str, Edit] = dataclasses.field(default_factory=dict)
    offered: set[str] = dataclasses.field(default_factory=set)  # In any layer.
    captured: Captures = dataclasses.field(default_factory=dict)

    def for_layer(self) -> "Taps":
        return Taps(self.capture, self.edit, self.offered)

    def wants(self, name: str) -> bool:
        """Whether `name` was asked for, at every tap in a layer, or as `name#2` at one of them."""
        return any(name in (asked, re.sub(r"#\d+$", "", asked)) for asked in (*self.capture, *self.edit))

    def note(self, path: str, moment: str, value: Any) -> None:
        self.offered.add(EVERY_PART)
        self.captured.setdefault(EVERY_PART, collections.OrderedDict())[path, moment] = value

    def edited(self, name: str, value: Any, layer: Array) -> Any:
        if name not in self.edit:
            return value
        with checks.traced(f"edit[{name!r}]", "value and layer", "jnp.where(layer == 2, new, value)"):
            new = self.edit[name](value, layer)
        expected, found = (jax.tree.map(lambda x: getattr(x, "shape", type(x).__name__), x) for x in (value, new))
        if found != expected:
            raise ValueError(f"edit[{name!r}] must return an array of its input's shape {expected}, got {found}")
        return jax.tree.map(lambda old, new: layouts.like(jnp.asarray(new).astype(old.dtype), old), value, new)

    def keep(self, name: str, value: Any) -> None:
        if name in self.captured:
            raise ValueError(
                f"{name!r} is tapped twice in one layer, or both in and outside the layers. Within a layer, capture "
                f"'{name}#1' for the first time, '{name}#2' for the second, and so on. Otherwise rename one"
            )
        if name in self.capture:
            self.captured[name] = value

    def refuse_unknown_names(self) -> None:
        if unknown := [name for name in (*self.capture, *self.edit) if name not in self.offered]:
            names = [name for name in NAMES if name in self.offered] + sorted(self.offered - set(NAMES))
            raise ValueError(
                f"no activation is named {', '.join(map(repr, unknown))}; the names are {', '.join(names)}"
            )


def with_layer_axis(captured: Captures) -> Captures:
    return jax.tree.map(lambda x: x[None], captured)


def joined(captures: list[Captures], depths: list[int]) -> Captures:
    """Captures of runs of layers, joined along their layer axis. Layers that lack a name get zeros."""
    if len(captures) == 1:
        return captures[0]
    result = {}
    for name in dict.fromkeys(name for captured in captures for name in captured):
        found = [captured[name] for captured in captures if name in captured]
        shapes = [jax.tree.map(lambda x: x.shape[1:], value) for value in found]
        if any(shape != shapes[0] for shape in shapes):
            raise ValueError(f"{name!r} cannot be captured, since its shape differs between layers: {shapes}")
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x[:1]), found[0])
        pieces = [
            piece
            for captured, depth in zip(captures, depths, strict=True)
            for piece in ([captured[name]] if name in captured else [zeros] * depth)
        ]
        result[name] = jax.tree.map(lambda *xs: jnp.concatenate([layouts.like(x, xs[0]) for x in xs]), *pieces)
    return result
