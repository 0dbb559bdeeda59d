"""Turns a JAX function of one pair into steps, by reading its jaxpr.

Each value in the jaxpr is one of two things. It may be `Shared` by all pairs, as a table is. XLA then computes it
before the kernel starts, with any operation at all. Or it differs between pairs, and is a small NumPy array of `Step`s.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer.kernels.backends.mosaic import operations, shapes, shared, steps
from jaxformer.kernels.backends.mosaic.operations import UnsupportedError, held_as
from jaxformer.kernels.backends.mosaic.shared import Shared, Value
from jaxformer.kernels.backends.mosaic.steps import Apply, Constant, LookUp, Read, Step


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


MOST_STEPS = 2000

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_ANNOTATIONS = ("copy", "name", "pvary", "reshard", "sharding_constraint")
_REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
# JAX shares the gradient evenly between tied elements, which a chain of comparisons would not.
_EXTREMES: dict[Any, Callable[..., Array]] = {
    lax.max: lambda *terms: jnp.stack(terms).max(),
    lax.min: lambda *terms: jnp.stack(terms).min(),
}


class Tracer:
    """Makes the steps of one call. A step that is asked for twice is made once."""

    def __init__(self) -> None:
        self._made: dict[Any, Step] = {}

    def call(self, fn: Callable[..., Any], types: Sequence[Any], args: Sequence[Value]) -> list[Step]:
        """A step for each result of `fn`, which are single numbers."""
        traced = jax.make_jaxpr(fn)(*types)
        return [self._elements(x).item() for x in self._run(traced, args)]

    def apply(self, fn: Callable[..., Array], *operands: Step) -> Step:
        """The step for a JAX function of scalars."""
        types = [jax.ShapeDtypeStruct((), x.dtype) for x in operands]
        args = [Shared(np.asarray(x.value)) if isinstance(x, Constant) else np.array(x) for x in operands]
        return self.call(fn, types, args)[0]

    def pull_back(self, result: Step, cotangent: Step) -> dict[Step, Step]:
        """Reverse mode, a step at a time: the cotangent of each step that needs a gradient and affects `result`."""
        cotangents = {result: cotangent}
        for step in reversed(steps.in_order([result])):
            if not isinstance(step, Apply) or step not in cotangents:
                continue
            for position, operand in enumerate(step.operands):
                if not operand.needs_gradient:
                    continue
                pull = functools.partial(_cotangent_of_operand, step.definition, position)
                share = self.apply(pull, cotangents[step], *step.operands)
                if isinstance(share, Constant):  # It is zero, as behind stop_gradient.
                    continue
                if operand in cotangents:
                    share = self.apply(lax.add, cotangents[operand], share)
                cotangents[operand] = share
        return cotangents

    # Reading a jaxpr

    def _run(self, traced: Any, args: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(shared.constant, constants), *args], strict=True))

        def read(variable: Any) -> Value:
            is_literal = hasattr(variable, "val")
            return Shared(np.asarray(variable.val, variable.aval.dtype)) if is_literal else values[variable]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(x) for x in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _equation(self, equation: Any, args: list[Value]) -> Sequence[Value]:
        try:
            return self._for_each_pair(equation, args)
        except UnsupportedError:
            if not is_enough(args):
                raise
            return results(equation, args)

    def _for_each_pair(self, equation: Any, args: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._run(params[_CALLS[name]], args)
        if name in _ANNOTATIONS:
            return args
        shared_args = [x for x in args if isinstance(x, Shared)]
        if len(shared_args) == len(args):
            return shared.results(equation, shared_args)
        if name == "pow" and is_enough(args):  # XLA's is more accurate than the kernel's.
            return results(equation, args)
        if name in _CUSTOM_DERIVATIVES:
            return self._with_custom_derivative(equation, args)
        if name == "cond" and params.get("branches_platforms"):  # lax.platform_dependent
            return self._run(params["branches"][_branch_for_cuda(params["branches_platforms"])], args[1:])
        if name in ("gather", "dynamic_slice"):
            return [self._index(equation, *args)]
        if name in shapes.REARRANGEMENTS:
            return shapes.rearranged(name, [self._elements(x) for x in args], params)
        if name in _REDUCTIONS:
            return [self._reduce(_REDUCTIONS[name], self._elements(args[0]), params["axes"])]
        if name in operations.NATIVE or name in operations.REWRITTEN:
            return [_for_each(functools.partial(self._elementwise, equation), *map(self._elements, args))]
        raise UnsupportedError(f"uses {name}")

    def _elements(self, value: Value) -> np.ndarray:
        """A step for each element of a value."""
        if not isinstance(value, Shared):
            return value
        shape = value.array.shape[1:] if value.by_row else value.array.shape
        shapes.check_size(shape)
        if value.is_known:
            return _for_each(self._constant, value.array)
        places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        return _for_each(lambda place: self._look_up(value, self._constant(place)), places)

    def _reduce(self, combine: Callable[..., Array], elements: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        def reduced(*terms: Step) -> Step:
            result = functools.reduce(functools.partial(self.apply, combine), terms)
            if combine in _EXTREMES and result.needs_gradient:
                return self._with_derivative_of(_EXTREMES[combine], result, terms)
            return result

        elements = np.moveaxis(elements, axes, range(len(axes)))
        return _for_each(reduced, *elements.reshape(-1, *elements.shape[len(axes) :]))

    def _index(self, equation: Any, table: Value, *indices: Value) -> np.ndarray:
        """Indexing, with each index clamped as XLA clamps it, since nothing checks the kernel's loads."""
        if not isinstance(table, Shared):
            raise UnsupportedError(f"uses {equation.primitive.name} on an array that differs between pairs")
        shapes.check_size(equation.outvars[0].aval.shape)
        window = shapes.Window.of(equation, [self._elements(x) for x in indices])

        def element(offset: np.int32, *starts: Step) -> Step:
            found = self._look_up(table, self.apply(lambda *at: window.flat_start(*at) + offset, *starts))
            if window.mode == lax.GatherScatterMode.CLIP:
                return found
            return self.apply(window.unless_outside, found, *starts)

        return _for_each(element, window.offsets, *window.starts)

    def _with_custom_derivative(self, equation: Any, args: list[Value]) -> Sequence[Value]:
        """The function's own steps give the value. One more step stands for it when a derivative is taken."""
        results = self._run(equation.params["call_jaxpr"], args)
        if not any(map(shared.needs_gradient, args)):
            return results
        if any(x.aval.size != 1 for x in (*equation.invars, *equation.outvars)):
            raise UnsupportedError("uses a custom derivative, as relu and softplus do, on more than single numbers")
        operands = [self._elements(x).item() for x in args]

        def standing_for(number: int, result: Step) -> Step:
            def definition(*scalars: Array) -> Array:
                pairs = zip(scalars, equation.invars, strict=True)
                arrays = [x.astype(variable.aval.dtype).reshape(variable.aval.shape) for x, variable in pairs]
                return shared.bind(equation, *arrays)[number].reshape(()).astype(result.dtype)

            return self._with_derivative_of(definition, result, operands)

        return [_for_each(functools.partial(standing_for, i), self._elements(x)) for i, x in enumerate(results)]

    # Making steps

    def _once(self, key: Any, make: Callable[[], Step]) -> Step:
        if key not in self._made:
            if len(self._made) == MOST_STEPS:
                raise UnsupportedError(f"takes over {MOST_STEPS} steps for each pair")
            self._made[key] = make()
        return self._made[key]

    def _constant(self, value: Any) -> Step:
        held = held_as(value.dtype).type(value)
        return self._once((held.dtype, held.tobytes()), lambda: Constant(value=held, dtype=held.dtype))

    def _apply(self, key: Any, definition: Any, in_kernel: Any, dtype: np.dtype, *operands: Step) -> Step:
        step = Apply(
            definition=definition,
            in_kernel=in_kernel,
            dtype=dtype,
            operands=operands,
            varies_along=frozenset[int]().union(*(x.varies_along for x in operands)),
            needs_gradient=dtype.kind == "f" and any(x.needs_gradient for x in operands),
        )
        return self._once((key, operands), lambda: step)

    def _with_derivative_of(self, fn: Callable[..., Array], result: Step, operands: Sequence[Step]) -> Step:
        """A step with the value of `result`, and the derivative of `fn(*operands)`."""
        return self._apply(fn, lambda _, *xs: fn(*xs), lambda value, *_: value, result.dtype, result, *operands)

    def _elementwise(self, equation: Any, *operands: Step) -> Step:
        primitive, params, dtype = equation.primitive, equation.params, equation.outvars[0].aval.dtype
        held = held_as(dtype)
        operations.check_widths(primitive.name, equation.invars[0].aval.dtype, dtype)
        if primitive.name == "convert_element_type":
            params = {**params, "new_dtype": held, "weak_type": False, "sharding": None}
        if primitive.name == "convert_element_type" and operands[0].dtype == held:
            step = operands[0]
        else:
            definition = functools.partial(primitive.bind, **params)
            in_kernel = operations.in_kernel(primitive, params, operands[0].dtype)
            step = self._apply((primitive, repr(params)), definition, in_kernel, held, *operands)
        if held == dtype:
            return step
        rounded = functools.partial(operations.rounded, dtype)
        return self._apply(dtype.name, rounded, rounded, held, step)

    def _look_up(self, table: Shared, index: Step) -> Step:
        def make() -> Step:
            flat, flat_index = jnp.ravel(table.array).astype(held_as(table.array.dtype)), index
            if flat.size >= 2**31:
                raise UnsupportedError("reads a table of 2,147,483,648 entries or more")
            if table.by_row:
                row_starts = jnp.arange(0, flat.size, flat.size // len(table.array), dtype=jnp.int32)
                flat_index = self.apply(lax.add, index, Read.of(row_starts.reshape(-1, 1, 1, 1)))
            if index.varies_along != steps.BOTH:  # As in rates[at.head]. XLA looks up each token's entry beforehand.
                return Read.of(flat[steps.for_all_pairs(flat_index)], table.needs_gradient)
            return LookUp(
                array=flat,
                dtype=flat.dtype,
                operands=(flat_index,),
                varies_along=steps.BOTH,
                needs_gradient=table.needs_gradient,
            )

        return self._once((table, index), make)


def _for_each(make: Callable[..., Step], *arrays: Any) -> np.ndarray:
    """A step for each element of arrays that broadcast against each other."""
    arrays = tuple(np.broadcast_arrays(*arrays))
    shapes.check_size(arrays[0].shape)
    made = [make(*elements) for elements in zip(*(x.flat for x in arrays), strict=True)]
    return np.array(made, object).reshape(arrays[0].shape)


def _cotangent_of_operand(definition: Callable[..., Array], position: int, cotangent: Array, *operands: Array) -> Array:
    def of_operand(x: Array) -> Array:
        return definition(*operands[:position], x, *operands[position + 1 :])

    return jax.vjp(of_operand, operands[position])[1](cotangent)[0]


def _branch_for_cuda(platforms: Sequence[Sequence[str] | None]) -> int:
    for number, names in enumerate(platforms):
        if names is None or "cuda" in names:
            return number
    raise UnsupportedError("has no branch for CUDA")
