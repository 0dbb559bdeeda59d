"""The gradient of a batch, whole or in microbatches, with respect to params of at least 32 bits."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.sharding import layouts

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
