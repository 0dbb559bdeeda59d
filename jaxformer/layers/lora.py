"""A low-rank adapter beside an affine map."""

from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxformer._core import layouts, parts
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import Part, field
from jaxformer.layers.linear import Linear, affine, is_linear, linear
from jaxformer.site.site import Site


class LoRA(Part):
    r"""A low-rank adapter (LoRA) round a linear layer.

    $$
    y = \operatorname{base}(x) + s \cdot x A B
    $$

    Here A is `down`, B is `up` and s is `scale` (Hu et al., 2021). A `LoRA` goes in any slot that takes a `Linear`.
    You can also call it on an array `[*batch, d_in]`.

    `add_lora` puts adapters into a model, and `merge_lora` folds them into the weights. In a new adapter, `down` is
    normal with variance `1 / d_in` and `up` is zero, so the model's outputs do not change until it is trained.

    Attributes:
        base: The layer that is adapted: a `Linear`, a `Quantized` or a part of your own.
        down: The projection to the low rank, `[d_in, rank]`.
        up: The projection from the low rank, `[rank, d_out]`.
        scale: The factor on the adapter's output, which the paper calls α / r. It is a Python number, and is not
            trained.
    """

    base: Annotated[Any, Linear] = field("in", "out")
    down: Array = field("in", "rank")
    up: Array = field("rank", "out")
    scale: float = field(static=True, default=1.0)

    _stands_in_for: ClassVar[str] = "Linear"

    @parts.low_level
    def __call__(self, x: Array, *, site: Site | None = None) -> Array:
        y = linear(self.base, x) if site is None else site.apply(self.base, x)
        change = affine(Linear(self.up), affine(Linear(self.down), x))
        if change.shape != y.shape:
            raise ValueError(f"LoRA.up gives {change.shape[-1]} features, but its base gives {y.shape[-1]}")
        return y + self.scale * layouts.like(change, y)

    @property
    def kernel(self) -> Array:
        """The merged kernel `base.kernel + scale * down @ up`, of shape `[d_in, d_out]`, in at least float32.

        Raises:
            TypeError: If `base` is a part of your own.
        """
        if not is_linear(self.base):
            raise TypeError(
                f"a LoRA whose base is a {type(self.base).__name__} has no one kernel that could replace it. "
                "Only a Linear or a Quantized base can be merged with its adapter"
            )
        kernel = widened(jnp.asarray(self.base.kernel))
        down, up = (layouts.gathered(widened(jnp.asarray(x)), kernel) for x in (self.down, self.up))
        change = layouts.like(jnp.matmul(down, up, precision="highest"), kernel)
        return kernel + self.scale * change.astype(kernel.dtype)

    @property
    def bias(self) -> Array | None:
        """The bias of `base`, of shape `[d_out]`, or None."""
        return self.base.bias
