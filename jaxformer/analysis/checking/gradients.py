"""Finding the weights that get no gradient."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxformer._core import parts, static_leaves
from jaxformer.analysis.checking.subject import Subject
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords


def without_gradient(subject: Subject, x: Any, keywords: Keywords) -> list[str]:
    """The paths of the largest parts, or else arrays, whose gradient is zero throughout."""
    is_reached = jax.device_get(_is_reached(subject.params, x, subject.cfg, keywords))
    by_pattern = collections.defaultdict(list)
    for names in _unreached(is_reached, []):
        # Softmax ignores a shift of all keys, so this gradient is only rounding, and now and then exactly zero.
        if names[-2:] not in (["key", "bias"], ["key_norm", "bias"]):
            by_pattern[tuple(_for_any_layer(names))].append(names)
    paths = []
    for pattern, found in by_pattern.items():
        is_in_every_layer = len(found) == subject.cfg.num_layers > 1
        paths += [list(pattern)] if is_in_every_layer else found
    return [subject.public_path(names) for names in paths]


@entry.compiled()
def _is_reached(params: Any, x: Any, cfg: Config, keywords: Keywords) -> Any:
    """The params with looped layers, and a boolean for each float array. Other arrays become None."""

    def loss(params: Any) -> jax.Array:
        out = Subject(static_leaves.show(params), cfg, False).run(x, keywords)
        return (out * jax.random.normal(jax.random.key(0), out.shape, out.dtype)).sum()  # A norm's plain sum is fixed.

    gradients = jax.grad(loss, allow_int=True)(static_leaves.hide(params))
    gradients = static_leaves.hide(Subject(gradients, cfg, False).looped().params)
    return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else jnp.any(x != 0), gradients)


def _unreached(node: Any, names: list[str]) -> Iterator[list[str]]:
    leaves = jax.tree.leaves(node)
    if all(leaves):
        return
    is_above_the_layers = names in ([], ["stack"], ["stack", "blocks"], ["blocks"])
    if not any(leaves) and not is_above_the_layers:
        yield names
        return
    for name, child in zip(*parts.one_level(node)[:2], strict=True):
        yield from _unreached(child, [*names, name])


def _for_any_layer(names: list[str]) -> list[str]:
    if "blocks" not in names[:2]:
        return names
    layer = names.index("blocks") + 1
    return [*names[:layer], "*", *names[layer + 1 :]]
