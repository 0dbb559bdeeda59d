"""Every name of JAX's that is private, experimental or likely to go.

Those in `NAMES` are looked up when they are used, as `unstable.splash`. A kernel lists those that it needs, and is left
out once one is `missing`.
"""

import functools
import pkgutil
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.core import eval_jaxpr as eval_jaxpr
from jax.extend.core import Primitive as Primitive
from jax.extend.core import get_opaque_trace_state
from jax.extend.core import jaxprs_in_params as jaxprs_in_params
from jax.interpreters import ad as ad
from jax.interpreters import batching as batching
from jax.interpreters import mlir as mlir
from jax.interpreters import partial_eval as partial_eval

current_trace = get_opaque_trace_state  # Its values compare equal only within one JAX transformation.

NAMES = {
    "ShardingContext": "jax.interpreters.mlir:ShardingContext",
    "axis_env": "jax._src.core:get_axis_env",
    "check_vma": "jax._src.config:_check_vma",
    "splash": "jax.experimental.pallas.ops.tpu.splash_attention",
    "pallas": "jax.experimental.pallas",
    "mosaic": "jax.experimental.pallas.mosaic_gpu",
    "mosaic_utils": "jax.experimental.mosaic.gpu.utils",
    "llvm": "jaxlib.mlir.dialects.llvm",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return pkgutil.resolve_name(NAMES[name])


def missing(names: Iterable[str]) -> str | None:
    """A sentence about the first of these names that this JAX lacks, if it lacks one."""
    for name in names:
        try:
            pkgutil.resolve_name(NAMES[name])
        except (ImportError, AttributeError):
            return f"JAX {jax.__version__} has no {NAMES[name].replace(':', '.')}"
    return None


@functools.cache
def is_jaxs_own(primitive: Any) -> bool:
    """Whether JAX defines this primitive, apart from cuDNN's. Any other is some library's kernel."""
    names = [name for name in list(sys.modules) if name.startswith("jax._src.") and ".cudnn" not in name]
    return any(x is primitive for name in names for x in list(vars(sys.modules[name]).values()))


def vmapped_mesh_axes() -> frozenset[str]:
    """The Explicit mesh axes that an enclosing `vmap` runs over. They are hidden from the types of its arrays."""
    try:
        return __getattr__("axis_env")().explicit_mesh_axis_names
    except AttributeError:
        return frozenset()


class Lowering(NamedTuple):
    """What a lowering rule's context tells. The defaults claim nothing, so that only portable kernels are chosen."""

    device: Any = None  # One of the devices that the program is compiled for, if they are at hand.
    devices: int | None = None  # How many of them the compiler may split this operation between.
    exported: bool = True
    several_platforms: bool = True


def read_lowering(ctx: Any) -> Lowering:
    try:
        module = ctx.module_context
        axes, client = module.axis_context, module.backend
        if hasattr(axes, "manual_axes"):
            devices = axes.mesh.size
            for name in axes.manual_axes:
                devices //= axes.mesh.shape[name]
        else:
            devices = axes.num_devices
        device = None if client is None else client.devices()[0]
        return Lowering(device, devices, module.lowering_parameters.for_export, len(module.platforms) > 1)
    except AttributeError:
        return Lowering()


def on_one_device(ctx: Any) -> Any:
    """The context, saying that its operation runs whole on one device.

    Otherwise JAX's cuDNN wrapper asks for the list of devices, to split the call by itself. JAX makes that list only
    for programs in which it saw the wrapper before lowering began.
    """
    alone = __getattr__("ShardingContext")(1, tuple(jax.local_devices()[:1]))  # Only their number is read.
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=alone))


def without_mesh_types(ctx: Any) -> Any:
    """The context with plain arrays as operands. A kernel sees one device's share, so a mesh means nothing to it."""
    return ctx.replace(avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in])
