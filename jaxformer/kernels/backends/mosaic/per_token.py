"""An operation that needs the query or the key, but not both, can be left to XLA. The kernel reads its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxformer.kernels.backends.mosaic import shapes, shared, steps
from jaxformer.kernels.backends.mosaic.operations import held_as
from jaxformer.kernels.backends.mosaic.shared import Shared, Value


def is_enough(args: Sequence[Value]) -> bool:
    """Whether a value for each token says everything about these operands."""
    axes = {axis for x in args if not isinstance(x, Shared) for step in x.flat for axis in step.varies_along}
    return axes != steps.BOTH


def results(equation: Any, args: Sequence[Value]) -> list[np.ndarray]:
    """A `Read` for each element of each result."""
    run: Callable[..., Any] = functools.partial(shared.bind, equation)
    for _ in ("batch", "heads", "queries", "keys"):
        run = functools.partial(_over_first_axis, run)
    arrays = [_as_array(x, variable.aval.dtype) for x, variable in zip(args, equation.invars, strict=True)]
    needs_gradient = any(map(shared.needs_gradient, args))
    return [_as_reads(x, needs_gradient) for x in run(*arrays)]


def _over_first_axis(fn: Callable[..., Any], *arrays: Array) -> Any:
    """`vmap`, in which an axis of size 1 broadcasts."""
    axes = [0 if len(x) > 1 else None for x in arrays]
    return jax.vmap(fn, axes, axis_size=max(map(len, arrays)))(*(x if len(x) > 1 else x[0] for x in arrays))


def _as_array(value: Value, dtype: Any) -> Array:
    """Four axes that broadcast against the scores, followed by the value's own."""
    if isinstance(value, Shared):
        return jnp.expand_dims(value.array, (1, 2, 3) if value.by_row else (0, 1, 2, 3))
    elements = jnp.broadcast_arrays(*map(steps.for_all_pairs, value.flat))
    return jnp.stack(elements, axis=-1).reshape(*elements[0].shape, *value.shape).astype(dtype)


def _as_reads(x: Array, needs_gradient: bool) -> np.ndarray:
    shape, x = x.shape[4:], x.astype(held_as(x.dtype))
    shapes.check_size(shape)
    reads = [steps.Read.of(x[..., *index], needs_gradient and x.dtype.kind == "f") for index in np.ndindex(shape)]
    return np.array(reads, object).reshape(shape)
