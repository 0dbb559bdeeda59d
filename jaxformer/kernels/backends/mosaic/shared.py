"""The values of a function that all pairs share, such as a table or a constant."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxformer.kernels.backends.mosaic import shapes

# JAX's indexing, division and casts apply these to their constants. NumPy does so while tracing, so that the kernel
# gets a constant and need not load one. Each takes its primitive's operands.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "convert_element_type": lambda x: x,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "sign": np.sign,
    "eq": np.equal,
    "lt": np.less,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """An array that all pairs share. It is NumPy's if it is known while tracing."""

    array: Any
    needs_gradient: bool = False
    by_row: bool = False  # `vmap` has mapped over it, so its first axis holds an array for each row of the batch.

    @property
    def is_known(self) -> bool:
        return isinstance(self.array, np.ndarray)


Value = Shared | np.ndarray  # The NumPy array holds steps.


def needs_gradient(value: Value) -> bool:
    return value.needs_gradient if isinstance(value, Shared) else any(x.needs_gradient for x in value.flat)


def constant(x: Any) -> Shared:
    """One of a jaxpr's constants."""
    is_known = _is_small(x) and not isinstance(x, jax.core.Tracer)
    return Shared(np.asarray(x) if is_known else jnp.asarray(x))


def _is_small(x: Any) -> bool:
    return x.size <= shapes.MOST_ELEMENTS and not jnp.issubdtype(x.dtype, jax.dtypes.extended)


def bind(equation: Any, *arrays: Any) -> Sequence[Array]:
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def results(equation: Any, args: Sequence[Shared]) -> list[Shared]:
    """Those of an equation whose operands are all shared. What NumPy does not compute, XLA does before the kernel."""
    name, arrays, types = equation.primitive.name, [x.array for x in args], [x.aval for x in equation.outvars]
    if all(x.is_known for x in args) and all(map(_is_small, types)):
        if name in shapes.REARRANGEMENTS:
            return [Shared(np.asarray(x)) for x in shapes.rearranged(name, arrays, equation.params)]
        if name in _IN_NUMPY:
            with np.errstate(all="ignore"):
                return [Shared(np.asarray(_IN_NUMPY[name](*arrays)).astype(types[0].dtype))]
    run, by_row = functools.partial(bind, equation), any(x.by_row for x in args)
    if by_row:
        run = jax.vmap(run, [0 if x.by_row else None for x in args])
    is_learned = any(x.needs_gradient for x in args)
    return [Shared(jnp.asarray(x), is_learned and jnp.issubdtype(x.dtype, jnp.floating), by_row) for x in run(*arrays)]
