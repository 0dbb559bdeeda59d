"""`coordinate_check`: whether training moves each activation as far in a large model as in a small one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxformer as jf
from jaxformer import training
from jaxformer.study.arguments import whole_number
from jaxformer.study.results import Row, aligned

STEPS = 3
MOST_SLOPE = 0.3  # A wrong rule gives a slope of at least 0.5, and a right one 0 with some noise.
_IN_EACH_LAYER = ("attn_out", "mlp_out", "resid_post")


class Growth(NamedTuple):
    """One row of the table."""

    verdict: str  # "ok" or "FAILED"
    slope: float
    changes: list[float]


@dataclasses.dataclass(frozen=True, repr=False)
class CoordinateReport:
    """The result of `coordinate_check`. It is true if no activation failed, and it prints as a table.

    Attributes:
        results: For each activation, in the order of computation, its `verdict`, which is `"ok"` or `"FAILED"`, its
            `slope`, and its `changes` at each size.
        sizes: The sizes, from the smallest up.
    """

    results: dict[str, Growth]
    sizes: list[int]

    @property
    def first_fault(self) -> str | None:
        """The name of the first activation that failed, or None."""
        return next((name for name, growth in self.results.items() if growth.verdict == "FAILED"), None)

    @property
    def rows(self) -> list[Row]:
        """A dict of `"activation"`, `"size"` and `"change"` for each measurement, which `plot.sweep` can draw."""
        return [
            {"activation": name, "size": size, "change": change}
            for name, growth in self.results.items()
            for size, change in zip(self.sizes, growth.changes, strict=True)
        ]

    def __bool__(self) -> bool:
        return self.first_fault is None

    def __repr__(self) -> str:
        lines = [["activation", "result", "slope", *(f"size {size}" for size in self.sizes)]]
        for name, (verdict, slope, changes) in self.results.items():
            lines.append([name, verdict, f"{slope:+.2f}", *(f"{change:.2g}" for change in changes)])
        return "\n".join(aligned(lines) + ([] if self else [f"The first activation at fault is {self.first_fault}."]))


def coordinate_check(
    build: Callable[[int], tuple[jf.TransformerParams, jf.Config, optax.GradientTransformation]],
    tokens: Any,
    sizes: Sequence[int],
) -> CoordinateReport:
    """Test whether a parameterisation keeps training the same as a model grows (Yang et al., 2022).

    At each size, the model takes 3 steps on the next-token loss of `tokens`. The *change* of an activation is the root
    mean square of how far its entries move. Its *slope* is that of log change against log size. Under muP the slopes
    are near 0. An activation fails if its slope is beyond ±0.3, or if it is not finite.

    The activations are the embedding's output, each layer's `"attn_out"`, `"mlp_out"` and `"resid_post"`, and the
    logits. If the depth varies, only the first layer's sublayers and the last layer are compared. An activation that
    never moves is left out. Use a constant learning rate near the one that you train with, and at least a few hundred
    tokens.

    Args:
        build: A function that takes a size, and returns the `params`, the `cfg` and the Optax `optimizer` for it.
        tokens: Token ids, `[*batch, length]`.
        sizes: The widths or depths to try. The largest must be at least twice the smallest, and 8 times is better.

    Returns:
        A `CoordinateReport`. To draw it, call `plot.sweep(report, x="size", y="change")`.

    Raises:
        ValueError: If the sizes span too little, the model is the same at every size, or nothing moves.
    """
    sizes = sorted({whole_number("each size", size) for size in sizes})
    if not sizes or sizes[-1] < 2 * sizes[0]:
        raise ValueError(f"the largest of the sizes must be at least twice the smallest, got {sizes}")
    measured, counts, depths = [], set(), set()
    for size in sizes:
        params, cfg, optimizer = build(size)
        measured.append(_changes(params, cfg, optimizer, jnp.asarray(tokens)))
        counts.add(sum(np.size(x) for x in jax.tree.leaves(params)))
        depths.add(cfg.num_layers)
    if len(counts) == 1:
        raise ValueError("build gives a model with the same number of weights at every size, so nothing is compared")

    layers = {f"layer {index}": index for index in range(min(depths))}
    layers = layers if len(depths) == 1 else {"first layer": 0, "last layer": -1}
    changes = {"embedding": [each["resid_pre"][0] for each in measured]}
    for where, index in layers.items():
        for name in _IN_EACH_LAYER:
            if all(name in each for each in measured):
                changes[f"{where} {name}"] = [each[name][index] for each in measured]
    changes.pop("first layer resid_post", None)  # It is a smaller share of a deeper model, and rightly moves less.
    changes["logits"] = [each["logits"][0] for each in measured]
    results = {name: _growth(sizes, by_size) for name, by_size in changes.items() if any(by_size)}
    if not results:
        raise ValueError("no activation moved in 3 steps. Give the optimizer a constant learning rate above 0")
    return CoordinateReport(results, sizes)


def _changes(params: Any, cfg: jf.Config, optimizer: optax.GradientTransformation, tokens: Array) -> dict[str, Any]:
    """For each name, a list with the change in each layer."""

    def has(name: str) -> bool:
        try:
            jax.eval_shape(lambda: jf.trace(jf.transformer, params, tokens, cfg, capture=name))
        except ValueError:  # If that is not for want of the name, it will come again.
            return False
        return True

    names = ["resid_pre", *filter(has, _IN_EACH_LAYER)]

    def activations(params: Any) -> dict[str, np.ndarray]:
        logits, captured = jf.trace(jf.transformer, params, tokens, cfg, capture=names)
        return {name: np.asarray(x, np.float64) for name, x in (captured | {"logits": logits[None]}).items()}

    def loss_fn(params: Any, tokens: Array, key: Array) -> Any:
        return training.next_token_loss(jf.transformer(params, tokens, cfg), tokens)

    before, step = activations(params), training.make_step(loss_fn, optimizer)
    state = training.init_state(params, optimizer, jax.random.key(0))
    for _ in range(STEPS):
        state, _ = step(state, tokens)

    def change(old: np.ndarray, new: np.ndarray) -> float:
        moved = old != new  # A banned class has a logit of -inf both times.
        return np.nan if state.skipped else float(np.sqrt(np.sum((new[moved] - old[moved]) ** 2) / old.size))

    return {name: list(map(change, before[name], x)) for name, x in activations(state.params).items()}


def _growth(sizes: list[int], changes: list[float]) -> Growth:
    is_sound = all(0 < change < np.inf for change in changes)
    slope = float(np.polyfit(np.log(sizes), np.log(changes), 1)[0]) if is_sound else np.nan
    return Growth("ok" if abs(slope) <= MOST_SLOPE else "FAILED", slope, changes)
