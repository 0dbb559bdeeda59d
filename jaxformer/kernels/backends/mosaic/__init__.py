"""Our own fused kernel for Hopper GPUs, written in Pallas's Mosaic GPU. Users' functions run inside it.

passes      flash attention, forward and backward: start here
launch      the grid, and how blocks stream through shared memory
hopper      products, loads and look-ups on one block
pairs       a call's scoring as the steps for one pair of a query and a key
steps       what a step is
tracing     how a jaxpr becomes steps, with `shared`, `per_token`, `shapes` and `operations`
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer.kernels.backends.mosaic import pairs, passes, steps
from jaxformer.kernels.backends.mosaic.operations import UnsupportedError
from jaxformer.kernels.protocol import Call, Kernel, Target
from jaxformer.kernels.scoring import Scoring

OLDEST_JAX = (0, 11, 2)
WIDEST_HEAD = 128


def refusal(call: Call, target: Target) -> str | None:
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, and this is {jax.__version__}"
    return hardware_refusal(target) or _shape_refusal(call) or _function_refusal(call)


def hardware_refusal(target: Target) -> str | None:
    """Compiling the kernel for another card would abort the process."""
    if target.platform not in ("cuda", "unknown") or target.several_platforms:
        return "it runs only on NVIDIA GPUs"
    if target.compute_capability is not None and int(target.compute_capability) != 9:
        return f"it needs compute capability 9, and {target.device_kind} has {target.compute_capability}"
    if target.exported:
        return "it cannot be exported, since an exported program might be compiled for any card"
    if target.devices > 1 and not target.has_mesh:
        return "this call is split over a mesh that jaxformer cannot see (use jax.set_mesh)"
    return None


def _shape_refusal(call: Call) -> str | None:
    if call.q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"it takes bfloat16, float16 or float32, not {call.q.dtype}"
    if (width := max(call.q.shape[-1], call.v.shape[-1])) > WIDEST_HEAD:
        return f"it takes heads up to {WIDEST_HEAD} wide, not {width}"
    if not isinstance(call.q.shape[0], int):
        return "the batch size is symbolic"
    return None


def _function_refusal(call: Call) -> str | None:
    def trace(q: Array, k: Array, v: Array, scoring: Scoring) -> None:
        for step in pairs.trace(call._replace(q=q, k=k, v=v, scoring=scoring)).gradients:
            if isinstance(step, steps.Read) and step.varies_along == steps.BOTH:
                raise UnsupportedError("has a learned bias for each pair")

    try:
        jax.eval_shape(trace, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call[:4]))
    except UnsupportedError as error:
        return f"the score or the rule {error}"
    return None


KERNEL = Kernel(
    "mosaic",
    passes.forward,
    passes.backward,
    supports=frozenset(
        {
            *("causality", "window", "padding", "packing", "bidirectional runs", "pairs", "mask rules", "cache"),
            *(
                "a window over padding",
                "bias",
                "ALiBi",
                "soft capping",
                "score functions",
                "attention dropout",
                "values whose width is not head_dim",
            ),
            *(
                "gradients for a bias, positions or arrays in a score function",
                "gradients through the logsumexp",
                "split sequences",
            ),
        }
    ),
    refusal=refusal,
    platform="cuda",
    needs=("ShardingContext", "pallas", "mosaic", "mosaic_utils", "llvm"),
)
