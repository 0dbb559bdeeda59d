"""What 16-bit training needs to learn as float32 does: float32 copies of the weights, and a scaled loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core.dtypes import is_narrow, widened
from jaxformer.training.gradients import Gradient

HIGHEST_SCALE, _LOWEST_SCALE = 2.0**24, 2.0**-9
_SCALE_FACTOR = 8.0  # A power of two, so that scaling rounds nothing.
_STEPS_BETWEEN_RISES = 100


def copies_of(wide: Any, weights: Any) -> Any:
    """The arrays of `wide` whose twins in `weights` have fewer than 32 bits. None if there are none."""
    copies = jax.tree.map(lambda x, weight: widened(x) if is_narrow(weight.dtype) else None, wide, weights)
    return copies if jax.tree.leaves(copies) else None


def in_float32(weights: Any, copies: Any) -> Any:
    """`weights`, with the digits that `copies` kept. A weight that has been set to another value keeps that value."""
    if jax.tree.structure(copies) != jax.tree.structure(copies_of(weights, weights)):  # type: ignore[operator]
        raise ValueError("the dtypes of state.params have changed since init_state. Call init_state on the new params")

    def exact(weight: Array, copy: Array | None) -> Array:
        if copy is None:
            return weight
        # As bits, because a compiler may skip a rounding that is followed by a widening.
        bits = jnp.dtype(f"uint{jnp.finfo(weight.dtype).bits}")
        is_current = lax.bitcast_convert_type(copy.astype(weight.dtype), bits) == lax.bitcast_convert_type(weight, bits)
        return jnp.where(is_current, copy, widened(weight))

    return weights if copies is None else jax.tree.map(exact, weights, copies)


def cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, other: x if x.dtype == other.dtype else x.astype(other.dtype), tree, like)


def with_loss_scale(gradient_at: Callable[[Array], Gradient], scale: Array, step: Array) -> tuple[Gradient, Array]:
    """The gradient, and the scale that the next step should try first.

    `gradient_at(scale)` runs the backward pass on the loss times `scale`, and divides by it again. It is scaled only if
    that pass uses float16. While that overflows, it is run again with a lower scale, so no batch is lost.
    """
    gradient_at = jax.jit(gradient_at)  # So that it is traced only once.
    if not _reaches_float16(jax.make_jaxpr(gradient_at)(scale), [True]):
        return gradient_at(jnp.ones_like(scale)), scale

    def should_try(carry: tuple[Gradient, Array, Array]) -> Array:
        _, last_scale, has_overflowed = carry
        return has_overflowed & (last_scale > _LOWEST_SCALE)

    def try_lower(carry: tuple[Gradient, Array, Array]) -> tuple[Gradient, Array, Array]:
        lower = carry[1] / _SCALE_FACTOR
        gradient = gradient_at(lower)
        is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(gradient.grads)]).all()
        return gradient, lower, jnp.isfinite(gradient.loss) & ~is_finite

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradient_at, scale))
    start = blank, scale * _SCALE_FACTOR, jnp.array(True)
    gradient, used, has_overflowed = lax.while_loop(should_try, try_lower, start)

    # It falls by one factor at most, so one odd batch does not cost the next ones their precision.
    lowered = jnp.where(has_overflowed, scale, scale / _SCALE_FACTOR)
    raised = jnp.where((step + 1) % _STEPS_BETWEEN_RISES == 0, jnp.minimum(scale * _SCALE_FACTOR, HIGHEST_SCALE), scale)
    return gradient, jnp.where(used < scale, lowered, raised)


def _reaches_float16(program: Any, is_scaled: list[bool]) -> bool:
    """Whether a jaxpr computes a float16 value from the inputs that `is_scaled` marks."""
    program = getattr(program, "jaxpr", program)
    if len(is_scaled) != len(program.invars):  # As in `cond` and `while_loop`. Any may then be scaled.
        is_scaled = [True] * len(program.invars)
    scaled = {id(value) for value, is_marked in zip(program.invars, is_scaled, strict=True) if is_marked}
    for equation in program.eqns:
        inputs = [id(value) in scaled for value in equation.invars]
        if not any(inputs):
            continue
        if any(getattr(value.aval, "dtype", None) == jnp.float16 for value in equation.outvars):
            return True
        inner_programs = [inner for inner in jax.tree.leaves(equation.params) if hasattr(inner, "eqns")]
        if any(_reaches_float16(inner, inputs) for inner in inner_programs):
            return True
        scaled.update(map(id, equation.outvars))
    return False
