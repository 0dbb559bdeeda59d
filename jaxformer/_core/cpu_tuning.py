"""Forms that are quicker on a CPU only. The choice falls when a program is lowered, so no other platform gets them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxformer._core import layouts

# Attention's tiles: enough scores for XLA to share between threads, and few enough to stay in cache.
TILE_SCORES = 2**19
TILE_SIDE = 512
# Under a window, packing or a rule, small tiles skip more. Several go side by side, and still a score costs more.
SMALL_TILE_SIDE = 128
SMALL_TILES_SCORES = 2**18
SMALL_TILE_COST = 1.6
# A stack takes a batch of at least this many numbers in pieces of about this many tokens.
LEAST_TO_CUT = 2**19
PIECE_TOKENS = 512
# Before JAX 0.12, a CPU may run what follows an `optimization_barrier` before its other inputs are ready.
IGNORES_BARRIERS = jax.__version_info__ < (0, 12)
# For a program that runs only a few times, and so should compile quickly. JAX 0.10's older emitters are twice as quick,
# but give wrong gradients under its preset for quick compilation.
QUICK_TO_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_opt_preset": "CPU_OPT_PRESET_DEFAULT"}


def on_cpu(quick: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    """`plain(*args)`, which a program for a CPU computes as `quick(*args)`."""
    return lax.platform_dependent(*args, cpu=quick, default=plain)


def over_filled_slots(over_first: Callable[[int], Any], room: int, filled: Array | None) -> Any:
    """`over_first(room)`. A CPU reads only the first 256, 1,024, … slots of a cache, if no more are `filled`.

    An accelerator would wait for the host at the branch.
    """
    if filled is None or not isinstance(room, int) or room <= 512:
        return over_first(room)
    counts = [4**power for power in range(4, 14) if 2 * 4**power <= room]

    def fewest() -> Any:
        index = (filled > jnp.array(counts, jnp.int32)).sum(dtype=jnp.int32)
        return lax.switch(index, [functools.partial(over_first, count) for count in (*counts, room)])

    return on_cpu(fewest, lambda: over_first(room))


def outer_product(column: Array, row: Array) -> Array:
    """[..., 1] times [1, n]. As a matmul, the row's gradient is one too; as a broadcast it is a sum, which is slow."""

    def broadcast(column: Array, row: Array) -> Array:
        return column * row.reshape((1,) * (column.ndim - 1) + (-1,))

    def product(column: Array, row: Array) -> Array:
        if not layouts.mesh_of(column, row).empty:
            return jnp.matmul(column, row, precision="highest")
        # As one matrix, the cotangent is not copied into its transpose.
        flat = jnp.matmul(column.reshape(column.size, 1), row, precision="highest")
        return flat.reshape(*column.shape[:-1], row.shape[1])

    return on_cpu(product, broadcast, column, row)


def is_matvec(x: Array, kernel: Array) -> bool:
    """Whether this is one of the products that are the bulk of decoding, whose time goes into reading the kernel."""
    return x.shape[0] == 1 and x.dtype == jnp.float32 and kernel.size >= 2**16


@jax.custom_jvp
def matvec(x: Array, kernel: Array) -> Array:
    """[1, in] times [in, out]. A CPU takes the kernel in bands of rows, so that each thread reads memory in order.

    Derivatives and `vmap` get the plain product. With many rows, the bands' results would outweigh the kernel.
    It has no transpose, so it is only for decoding.
    """
    return _banded_matvec(x, kernel)


@functools.partial(matvec.defjvp, symbolic_zeros=True)
def _matvec_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (x, kernel), (d_x, d_kernel) = primals, tangents
    if isinstance(d_kernel, SymbolicZero):
        return x @ kernel, d_x @ kernel
    if isinstance(d_x, SymbolicZero):
        return x @ kernel, x @ d_kernel
    return x @ kernel, x @ d_kernel + d_x @ kernel


def _count_bands(rows: int) -> int:
    for rows_per_band in (128, 64):
        if rows % rows_per_band == 0:
            return rows // rows_per_band
    return 2 if rows % 2 == 0 else 1


@custom_vmap
def _banded_matvec(x: Array, kernel: Array) -> Array:
    bands = _count_bands(len(kernel))

    def in_bands(x: Array, kernel: Array) -> Array:
        by_band = jnp.einsum("bk,bkn->bn", x.reshape(bands, -1), kernel.reshape(bands, -1, kernel.shape[1]))
        return by_band.sum(axis=0, keepdims=True)

    return on_cpu(in_bands, jnp.dot, x, kernel)


@_banded_matvec.def_vmap
def _matvec_vmap(size: int, are_batched: list[bool], x: Array, kernel: Array) -> tuple[Array, bool]:
    return jax.vmap(jnp.dot, [0 if is_batched else None for is_batched in are_batched])(x, kernel), True


def matvec_by_table(x: Array, table: Array) -> Array:
    """[1, in] times the transpose of [out, in]. As one plain product, a CPU would read the table across its rows."""

    def plain(x: Array, table: Array) -> Array:
        return jnp.dot(x, table.T)

    def by_rows(x: Array, table: Array) -> Array:
        return jnp.dot(table, lax.optimization_barrier(x[0]))[None]

    return on_cpu(by_rows, plain, x, table)


def is_few_rows(x: Array) -> bool:
    """Whether `x` [..., in] is as few tokens as a step of decoding has."""
    rows = math.prod(x.shape[:-1])
    return isinstance(rows, int) and 0 < rows <= 16


def is_few_narrow_rows(x: Array) -> bool:
    """Whether this is a step of decoding in bfloat16."""
    return is_few_rows(x) and x.dtype == jnp.bfloat16


def narrow_product(x: Array, kernel: Array) -> Array:
    """Asked for a bfloat16 result, a CPU first makes a float32 copy of the kernel."""
    return on_cpu(lambda *xs: jnp.dot(*xs, preferred_element_type=jnp.float32).astype(x.dtype), jnp.dot, x, kernel)


def _slice(stack: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False)


@jax.custom_jvp
def bfloat16_slice(stack: Array, index: Array) -> Array:
    """`stack[index]` inside a loop. Without the barrier, a CPU on JAX 0.10 first copies the whole stack to float32."""
    return on_cpu(lambda *args: _slice(*lax.optimization_barrier(args)), _slice, stack, index)


@bfloat16_slice.defjvp
def _bfloat16_slice_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    return bfloat16_slice(*primals), _slice(tangents[0], primals[1])  # A barrier here would cost a whole stack.
