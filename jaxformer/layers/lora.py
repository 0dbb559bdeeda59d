"""A low-rank adapter beside an affine map."""

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer._core import parts
from jaxformer._core.dtypes import widened
from jaxformer.layers.linear import Linear, affine, is_linear, linear
from jaxformer.sharding import layouts
from jaxformer.site.site import Site


@parts.part
class LoRA(struct.PyTreeNode):
    """A part for any slot that takes a `Linear`: base(x) + scale · x · down · up (Hu et al., 2021).

    `add_lora` makes it. `kernel` and `bias` give the one affine map that it equals.

    Attributes:
        base: a `Linear`, a `Quantized` or a part of your own.
        down: [in, rank].
        up: [rank, out].
        scale: a Python number. The paper calls it α / rank.
    """

    base: Any = parts.slot(Linear, "in", "out")
    down: Array = parts.array("in", "rank")
    up: Array = parts.array("rank", "out")
    scale: float = parts.setting(1.0)

    _stands_in_for: ClassVar[str] = "Linear"

    def __call__(self, x: Array, *, site: Site | None = None) -> Array:
        y = linear(self.base, x) if site is None else site.apply(self.base, x)
        change = affine(Linear(self.up), affine(Linear(self.down), x))
        if change.shape != y.shape:
            raise ValueError(f"LoRA.up gives {change.shape[-1]} features, but its base gives {y.shape[-1]}")
        return y + self.scale * layouts.like(change, y)

    @property
    def kernel(self) -> Array:
        """[in, out]: base.kernel + scale · down · up, in at least float32."""
        if not is_linear(self.base):
            raise TypeError(f"a LoRA whose base is a {type(self.base).__name__} has no one kernel")
        kernel = widened(jnp.asarray(self.base.kernel))
        down, up = (layouts.gathered(widened(jnp.asarray(x)), kernel) for x in (self.down, self.up))
        change = layouts.like(jnp.matmul(down, up, precision="highest"), kernel)
        return kernel + self.scale * change.astype(kernel.dtype)

    @property
    def bias(self) -> Array | None:
        return self.base.bias
