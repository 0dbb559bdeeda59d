"""JAX's operations that only move elements, for NumPy arrays of steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer.kernels.backends.mosaic.operations import UnsupportedError

MOST_ELEMENTS = 64  # In an array that each pair has for itself, such as the difference of two tokens' coordinates.


def check_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MOST_ELEMENTS:
        raise UnsupportedError(f"makes {math.prod(shape)} numbers at once for each pair (the limit is {MOST_ELEMENTS})")


def _broadcast(x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _reshape(x: np.ndarray, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return np.asarray(x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))])


# Each takes its primitive's operands and parameters.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, axis: [part.squeeze(axis) for part in np.split(x, x.shape[axis], axis)],
}


def rearranged(name: str, arrays: Sequence[np.ndarray], params: dict[str, Any]) -> list[np.ndarray]:
    results = REARRANGEMENTS[name](*arrays, **params)
    return results if isinstance(results, list) else [results]


class Window(NamedTuple):
    """Where a `gather` or a `dynamic_slice` reads in a flattened table: at a start, plus an offset for each element."""

    starts: list[np.ndarray]  # For each indexed axis, steps that broadcast against the result.
    last_starts: list[int]  # For each of those axes, the last start from which the window fits.
    strides: list[int]
    offsets: np.ndarray  # They broadcast against the result too.
    mode: lax.GatherScatterMode  # For a window that does not fit.
    fill: Any

    @classmethod
    def of(cls, equation: Any, indices: Sequence[np.ndarray]) -> Self:
        shape, params = equation.invars[0].aval.shape, equation.params
        sizes, strides = params["slice_sizes"], [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        offsets = np.tensordot(strides, np.indices(sizes), axes=1).astype(np.int32)
        axes, starts = range(len(shape)), list(indices)
        if equation.primitive.name == "gather":
            numbers, rank = params["dimension_numbers"], equation.outvars[0].aval.ndim
            if numbers.operand_batching_dims:
                raise UnsupportedError("uses a batched gather")
            axes = numbers.start_index_map
            starts = [np.expand_dims(indices[0][..., i], numbers.offset_dims) for i in range(len(axes))]
            other_axes = [axis for axis in range(rank) if axis not in numbers.offset_dims]
            offsets = np.expand_dims(offsets.squeeze(numbers.collapsed_slice_dims), other_axes)
        mode, fill = params.get("mode", lax.GatherScatterMode.CLIP), params.get("fill_value")
        return cls(starts, [shape[i] - sizes[i] for i in axes], [strides[i] for i in axes], offsets, mode, fill)

    def flat_start(self, *starts: Array) -> Array:
        terms = zip(starts, self.last_starts, self.strides, strict=True)
        first, *others = (jnp.clip(start, 0, last).astype(jnp.int32) * stride for start, last, stride in terms)
        return sum(others, first)

    def unless_outside(self, entry: Array, *starts: Array) -> Array:
        """As in JAX, an index out of bounds gives the fill value, or else the nearest entry but no gradient."""
        pairs = zip(starts, self.last_starts, strict=True)
        is_inside = jnp.stack([(start >= 0) & (start <= last) for start, last in pairs]).all()
        is_filled = self.mode == lax.GatherScatterMode.FILL_OR_DROP
        return jnp.where(is_inside, entry, self.fill if is_filled else lax.stop_gradient(entry))
