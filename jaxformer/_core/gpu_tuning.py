"""Forms for a GPU, where a `cond` makes the host wait and each turn of a loop launches its kernels again.

The choice falls when a program is lowered. The sizes follow from compiled programs: none was timed on a GPU.
"""

from collections.abc import Callable
from typing import Any

from jax import lax

# A slice of `model_loss` has about this many logits, 256 MiB in float32, and no fewer classes than this.
MOST_LOGITS = 2**26
LEAST_CLASSES = 8192
# Tensor cores want each side of a product to be a multiple of this.
ALIGNMENT = 16


def on_gpu(quick: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    """`plain(*args)`, which a program for a GPU computes as `quick(*args)`."""
    return lax.platform_dependent(*args, cuda=quick, rocm=quick, default=plain)


def aligned(size: int) -> int:
    """`size`, rounded up to suit tensor cores."""
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
