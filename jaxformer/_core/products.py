"""The matrix products of a jaxpr, and their FLOPs."""

import collections
import math
from typing import Any

from jaxformer._core import counting, unstable

Place = tuple[tuple[str, str], ...]  # The slot and the class of each part that an operation lies in.

# These hold products that a jaxpr does not show, or repeat them an unknown number of times.
_OPAQUE = {
    "pallas_call", "ffi_call", "pure_callback", "io_callback", "buffer_callback", "call_exported", "fft",
    "ragged_dot_general", "scaled_dot", "scaled_matmul_wrapper", "custom_linear_solve", "triangular_solve", "cholesky",
    "cholesky_update", "lu", "qr", "geqrf", "geqp3", "householder_product", "ormqr", "svd", "eig", "eigh", "schur",
    "hessenberg", "tridiagonal", "tridiagonal_solve", "symmetric_product",
}  # fmt: skip
_CALLS = {
    "jit", "closed_call", "core_call", "call", "eval_jaxpr", "checkpoint", "remat", "remat2", "custom_jvp_call",
    "custom_vjp_call", "custom_vmap_call", "composite",
}  # fmt: skip


def flops_by_place(program: Any, place: Place = ()) -> collections.Counter[Place]:
    """At 2 for a multiply-add. It raises for work that it cannot count."""
    flops = collections.Counter[Place]()
    for equation in getattr(program, "jaxpr", program).eqns:
        here = (*place, *counting.parts_in(equation.source_info.name_stack))
        flops += _of_equation(equation, here)
    return flops


def _of_equation(equation: Any, place: Place) -> collections.Counter[Place]:
    name, settings = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = settings["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        return collections.Counter({place: 2 * terms * math.prod(equation.outvars[0].aval.shape)})
    if name == "conv_general_dilated":
        filters, output_axis = equation.invars[1].aval.shape, settings["dimension_numbers"].rhs_spec[0]
        products = math.prod(filters) // filters[output_axis] * math.prod(equation.outvars[0].aval.shape)
        return collections.Counter({place: 2 * products // math.prod(settings["lhs_dilation"])})
    if name in _OPAQUE or not unstable.is_jaxs_own(equation.primitive):
        raise _refusal(place, f"the work of {name} is not matrix products that JAX shows")

    if name == "cond" and (platforms := settings.get("branches_platforms")):  # The default is the plain form.
        return flops_by_place(settings["branches"][platforms.index(None) if None in platforms else -1], place)
    inner = [flops_by_place(program, place) for program in unstable.jaxprs_in_params(settings)]
    if not any(inner):
        return collections.Counter()
    if name == "scan":
        return collections.Counter({each: flops * settings["length"] for each, flops in inner[0].items()})
    if name in _CALLS or (name == "cond" and len({branch.total() for branch in inner}) == 1):
        return inner[0]
    raise _refusal(place, f"how often its {name} runs matrix products does not follow from the shapes")


def _refusal(place: Place, reason: str) -> ValueError:
    slots = ".".join(slot for slot, _ in place if slot) or "blocks"
    return ValueError(f"cost cannot count the {place[-1][1] if place else 'model'} in {slots!r}: {reason}")
