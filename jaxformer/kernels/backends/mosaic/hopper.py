"""What one warpgroup of a Hopper GPU does to a block: matrix products, loads, stores and look-ups.

A tensor core multiplies 16-bit numbers and sums in float32. So a float32 matrix goes in as several bfloat16 `Pieces`
that add up to it, and a product is the sum of the pieces' products.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import unstable

BLOCK = 64  # The rows of one tensor core instruction. A block of scores has as many columns.
SHAPE = (BLOCK, BLOCK)

Ref = Any  # One of Pallas's references to memory.
Pieces = Sequence[Ref]

# Two pieces keep 16 bits, which is more than any of these settings of `jax.default_matmul_precision` asks for.
_MODEST_PRECISIONS = (
    None, "default", "high", "bfloat16", "tensorfloat32",
    "F16_F16_F32", "BF16_BF16_F32", "BF16_BF16_F32_X3", "TF32_TF32_F32",
)  # fmt: skip


def count_pieces(dtype: Any) -> int:
    if dtype != jnp.float32:
        return 1
    return 2 if jax.config.jax_default_matmul_precision in _MODEST_PRECISIONS else 3  # type: ignore[attr-defined]


def in_pieces(x: Array) -> list[Array]:
    """Before the kernel: the pieces of `x`, largest first."""
    if x.dtype != jnp.float32:
        return [x]
    pieces = []
    for _ in range(count_pieces(x.dtype)):
        piece = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA may drop a cast there and back.
        pieces.append(piece.astype(jnp.bfloat16))
        x = x - piece
    return pieces


def _terms(count: int) -> list[tuple[int, int]]:
    """The pairs of pieces whose product is large enough to matter, smallest first."""
    return [(i, rank - i) for rank in reversed(range(count)) for i in range(rank + 1)]


def products(a: Pieces, b: Pieces) -> Array:
    """A Bᵀ, for two blocks [BLOCK, width] in shared memory."""
    gpu = unstable.mosaic

    def multiply(total: Ref) -> Array:
        for i, j in _terms(len(a)):
            gpu.wgmma(total, a[i], b[j].transpose((1, 0)))
        return total[...]

    return unstable.pallas.run_scoped(multiply, gpu.ACC(SHAPE, jnp.float32))


def add_product(total: Array, weights: Array, b: Pieces) -> Array:
    """total + W B, for float32 weights in registers and a block [BLOCK, width] in shared memory."""
    gpu = unstable.mosaic
    pieces = []
    for _ in b:
        pieces.append(weights.astype(b[0].dtype))
        weights = weights - pieces[-1].astype(jnp.float32)

    def multiply(total: Ref) -> None:
        for i, j in _terms(len(b)):
            gpu.wgmma(total, pieces[i], b[j])

    accumulate = unstable.pallas.run_state(multiply)
    if len(b) < 3:
        return accumulate(gpu.ACC.init(total))
    # A tensor core rounds its sum towards zero. Over a long sequence, that would undo the third piece.
    return total + accumulate(gpu.ACC.init(full(total.shape, 0)))


def add_scaled_product(total: Array, weights: Array, b: Pieces) -> Array:
    """`add_product` for weights of any size, such as cotangents, which could vanish or overflow in float16."""
    if b[0].dtype != jnp.float16:
        return add_product(total, weights, b)
    largest = jnp.maximum(abs(weights).max(axis=1), 1e-30)
    product = add_product(full(total.shape, 0), weights * along_rows(1 / largest), b)
    return total + product * along_rows(largest, total.shape)


def full(shape: tuple[int, ...], value: Any, dtype: Any = jnp.float32) -> Array:
    """A block in registers, or a number for each of its rows."""
    gpu = unstable.mosaic
    layout = gpu.Layout.WGMMA if len(shape) == 2 else gpu.Layout.WGMMA.reduce(1)
    return gpu.layout_cast(jnp.full(shape, value, dtype), layout)


def along_rows(x: Array, shape: tuple[int, ...] = SHAPE) -> Array:
    """A block in which each row holds its entry of `x` throughout."""
    return lax.broadcast_in_dim(x, shape, [0])


def load(ref: Ref, axes: Sequence[int]) -> Array:
    """A block from global memory, which holds only these of its two axes."""
    gpu = unstable.mosaic
    if not axes:
        return full(SHAPE, ref[...], ref.dtype)
    if len(axes) == 2:
        return gpu.load(ref, layout=gpu.Layout.WGMMA, optimized=False)
    vector = gpu.load(ref, layout=gpu.Layout.WGMMA.reduce(1 - axes[0]), optimized=False)
    return lax.broadcast_in_dim(vector, SHAPE, axes)


def store(ref: Ref, x: Array) -> None:
    """From registers to global memory."""
    if hasattr(unstable.mosaic, "store"):  # From JAX 0.12 on.
        unstable.mosaic.store(ref, x.astype(ref.dtype), optimized=False)
    else:
        ref[...] = x.astype(ref.dtype)


def add_to_table(table: Ref, index: Array, x: Array) -> None:
    """table[index] += x for a block of indices, of which any may repeat.

    Additions to one address wait for each other, and far from the diagonal a whole row often has one bucket. So what
    goes to the same entry as a row's first element is summed there first.
    """
    gpu = unstable.mosaic
    is_first = gpu.broadcasted_iota(jnp.int32, SHAPE, 1, layout=gpu.Layout.WGMMA) == 0
    joins_first = index == along_rows(jnp.where(is_first, index, 0).max(axis=1))
    joined = along_rows(jnp.where(joins_first, x, 0).sum(axis=1))
    scatter_add(table, index, jnp.where(is_first, joined, jnp.where(joins_first, 0, x)))


# Pallas has no operation for the last two functions, so they are written in MLIR. Its interpreter cannot run them.


def gather(table: Ref, index: Array) -> Array:
    """table[index] for a block of indices."""
    gpu, layout = unstable.mosaic, unstable.mosaic.Layout.WGMMA
    read_only = gpu.RefType(write=False) if hasattr(gpu.RefType, "write") else gpu.RefType()  # From JAX 0.12 on.
    is_signed = None if table.dtype == jnp.float32 else table.dtype == jnp.int32

    @gpu.inline_mgpu(arg_types=(read_only, layout), return_type=gpu.ShapeDtypeStruct(SHAPE, table.dtype, layout=layout))
    def in_mlir(_: Any, table: Any, index: Any) -> Any:
        element_type = table.type.element_type

        def load_one(place: Any, _: Any) -> Any:
            return unstable.llvm.load(element_type, _address(table, place))

        return index.foreach(load_one, create_array=True, is_signed=is_signed)

    return in_mlir(table, index)


def scatter_add(table: Ref, index: Array, x: Array) -> None:
    """table[index] += x, by an atomic addition for each element that is not zero."""
    gpu, layout = unstable.mosaic, unstable.mosaic.Layout.WGMMA
    add_unless_zero = "{ .reg .pred p; setp.neu.f32 p, $1, 0f00000000; @p red.add.f32 [$0], $1; }"

    @gpu.inline_mgpu(arg_types=(gpu.RefType(), layout, layout))
    def in_mlir(_: Any, table: Any, index: Any, x: Any) -> None:
        places, values = [], []  # Those of one thread. The two have one layout, so they come in one order.
        index.foreach(lambda place, _: places.append(place))
        x.foreach(lambda value, _: values.append(value))
        for place, value in zip(places, values, strict=True):
            operands = [_address(table, place), value]
            unstable.llvm.inline_asm(None, operands, add_unless_zero, "l,f", has_side_effects=True)

    in_mlir(table, index, x)


def _address(table: Any, place: Any) -> Any:
    utils = unstable.mosaic_utils
    return utils.getelementptr(utils.memref_ptr(table), [place], table.type.element_type)
