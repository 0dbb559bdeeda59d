"""The gradient of a batch, whole or in microbatches, with the float32 copies and the scaled loss that 16 bits need."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import layouts
from jaxformer._core.dtypes import at_least_float32, is_narrow, widened

LossFn = Callable[[Any, Any, Array], Any]


class Gradient(NamedTuple):
    loss: Array
    weight: Array
    grads: Any
    aux: Any


def of_batch(loss_fn: LossFn, has_aux: bool, params: Any, batch: Any, key: Array, scale: Array) -> Gradient:
    """The backward pass runs on the loss times `scale`, and its result is divided by `scale` again."""

    def scaled_loss_and_rest(params: Any) -> tuple[Array, Any]:
        result: Any = loss_fn(params, batch, key)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("with has_aux=True, loss_fn must return (loss, aux) or ((loss, weight), aux)")
        result, aux = result if has_aux else (result, None)
        result = result if isinstance(result, tuple) else (result, 1.0)
        if len(result) != 2 or not isinstance(result[1], Array | numbers.Real) or jnp.ndim(result[-1]):
            raise TypeError(
                "loss_fn must return the loss, or (loss, weight) with a scalar weight. "
                "To return other values too, pass has_aux=True to make_step"
            )
        loss, weight = result
        return _times(widened(jnp.asarray(loss)), scale), (loss, weight, aux)

    grads, (loss, weight, aux) = jax.grad(scaled_loss_and_rest, has_aux=True)(params)
    loss, grads = jnp.asarray(loss), jax.tree.map(lambda x: _times(x, 1 / scale), grads)
    return Gradient(loss, jnp.asarray(weight).astype(at_least_float32(loss.dtype)), grads, aux)


def _times(x: Array, scale: Array) -> Array:
    return x * scale.astype(x.dtype)


def of_microbatches(
    count: int, loss_fn: LossFn, has_aux: bool, params: Any, batch: Any, key: Array, scale: Array
) -> Gradient:
    """The mean of `count` microbatches' gradients, in proportion to their weights."""
    dealt = jax.tree.map(functools.partial(_deal, count), batch)

    def add(totals: Any, index: Array) -> Any:
        microbatch = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 1, keepdims=False), dealt)
        loss, weight, grads, aux = of_batch(loss_fn, has_aux, params, microbatch, jax.random.fold_in(key, index), scale)

        def weighted(x: Array) -> Array:  # A microbatch with no targets may well have a loss of 0 / 0.
            return jnp.where(weight == 0, 0, widened(x)) * weight.astype(at_least_float32(x.dtype))

        return jax.tree.map(lambda total, x: total + weighted(x), totals, grads), (weighted(loss), weight, aux)

    totals, (losses, weights, aux) = lax.scan(add, jax.tree.map(jnp.zeros_like, params), jnp.arange(count))
    weight = weights.sum()
    divisor = jnp.where(weight == 0, 1, weight)
    loss, grads = jax.tree.map(lambda x: x / divisor.astype(x.dtype), (losses.sum(), totals))

    def averaged(x: Array) -> Array:
        if x.ndim > 1 or not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return (jnp.where(weights == 0, 0, x) * (weights / divisor).astype(x.dtype)).sum()

    return Gradient(loss, weight, grads, jax.tree.map(averaged, aux))


def _deal(count: int, x: Array) -> Array:
    """[batch, …] as [batch / count, count, …]: rows are dealt in turn, so each device keeps its own."""
    if x.ndim == 0 or len(x) % count:
        raise ValueError(
            f"the leading axis of every array in the batch must be a multiple of microbatches={count}, "
            f"got shape {x.shape}"
        )
    rows, *rest = layouts.spec(x)
    ways = layouts.ways(rows, x)
    if len(x) % (count * ways):
        raise ValueError(
            f"the batch size {len(x)} must be a multiple of microbatches={count} times the number of devices that "
            f"share the batch, {ways}"
        )
    return jnp.reshape(x, (len(x) // count, count, *x.shape[1:]), out_sharding=layouts.sharding((rows, None, *rest), x))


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
