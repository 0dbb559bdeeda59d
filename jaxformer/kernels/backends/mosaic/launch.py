"""Runs a function on each block of tokens, and streams past it the blocks that it has to see.

One warpgroup holds a block of queries, and keys stream past. For the keys' gradients it is the other way round. In
both cases a block of scores has the held tokens as its rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import unstable
from jaxformer.kernels.backends.mosaic import hopper, steps
from jaxformer.kernels.backends.mosaic.hopper import BLOCK, Pieces, Ref
from jaxformer.kernels.backends.mosaic.steps import KEYS, QUERIES, Apply, Constant, LookUp, Read, Step

_SHARED_MEMORY = 226 * 1024  # The bytes that one warpgroup may take, less some for its barriers.


class Plan(NamedTuple):
    """One launch. Arrays of tokens are [batch, length, heads, width] in whole blocks, each as a list of pieces."""

    held_axis: int  # QUERIES or KEYS.
    held: Sequence[Sequence[Array]]
    streamed: Sequence[Sequence[Array]]
    needed: Array  # [batch or 1, query blocks, key blocks]: False for those that are skipped.
    steps: Sequence[Step]  # All whose values the body asks for.

    @property
    def grid(self) -> tuple[int, int, int]:
        """There is a warpgroup for each row of the batch, held head and held block."""
        batch, length, heads, _ = self.held[0][0].shape
        return batch, heads, length // BLOCK

    @property
    def axes(self) -> tuple[int, int]:
        """The axes of the scores that are a block's rows and columns."""
        return (QUERIES, KEYS) if self.held_axis == QUERIES else (KEYS, QUERIES)

    @property
    def stages(self) -> int:
        """How many streamed blocks shared memory holds. With two, one arrives while the other is worked on."""
        held, streamed = (
            sum(BLOCK * x.shape[-1] * x.dtype.itemsize for x in jax.tree.leaves(arrays))
            for arrays in (self.held, self.streamed)
        )
        return min(2, (_SHARED_MEMORY - held) // streamed)


class _Inputs(NamedTuple):
    """What the kernel reads from global memory."""

    held: Any
    streamed: Any
    order: Any  # [batch or 1, held blocks, streamed blocks]: those that are needed come first.
    count: Any  # [batch or 1, held blocks]: how many are needed.
    arrays: Any  # One for each step that has an array.


class _Scratch(NamedTuple):
    """What it keeps in shared memory."""

    held: Any
    stages: Any
    held_arrived: Any
    stage_arrived: Any


def launch(body: Callable[..., None], plan: Plan, outputs: Sequence[Any]) -> Any:
    """Runs `body(warpgroup, *outputs)` on the grid, with references in place of arrays. Returns what they then hold."""
    with_arrays = [step for step in steps.in_order(plan.steps) if isinstance(step, Read | LookUp)]
    needed = plan.needed if plan.held_axis == QUERIES else plan.needed.mT
    inputs = _Inputs(
        plan.held,
        plan.streamed,
        order=jnp.argsort(~needed, axis=-1, stable=True).astype(jnp.int32),
        count=needed.sum(axis=-1, dtype=jnp.int32),
        arrays=[_for_loading(step, plan) for step in with_arrays],
    )
    gpu = unstable.mosaic
    scratch = _Scratch(
        held=jax.tree.map(_in_shared_memory, plan.held),
        stages=jax.tree.map(lambda x: _in_shared_memory(x, plan.stages), plan.streamed),
        held_arrived=gpu.Barrier(num_arrivals=len(jax.tree.leaves(plan.held))),
        stage_arrived=gpu.Barrier(num_arrivals=len(jax.tree.leaves(plan.streamed)), num_barriers=plan.stages),
    )

    def kernel(inputs: _Inputs, outputs: Sequence[Any], scratch: _Scratch) -> None:
        arrays = dict(zip(with_arrays, inputs.arrays, strict=True))
        body(Warpgroup(plan, inputs._replace(arrays=arrays), scratch), *outputs)

    return run_kernel(kernel, math.prod(plan.grid), scratch, inputs, outputs)


def run_kernel(kernel: Callable[..., None], warpgroups: int, scratch: Any, inputs: Any, outputs: Any) -> Any:
    """The one call into Pallas."""
    gpu = unstable.mosaic
    start = gpu.kernel(
        kernel,
        scratch_types=[scratch],
        grid=(warpgroups,),
        grid_names=("warpgroup",),
        compiler_params=gpu.CompilerParams(approx_math=False),  # Its quick tanh has 11 bits, too few for a soft cap.
    )

    def write(refs: Any) -> None:
        start(inputs, refs)

    return unstable.pallas.run_state(write)(outputs)


def _in_shared_memory(x: Array, *leading: int) -> Any:
    """Room for blocks of `x`, laid out as the tensor cores read them."""
    gpu, width = unstable.mosaic, x.shape[-1]
    swizzle = gpu.find_swizzle(width * x.dtype.itemsize * 8)
    layout = gpu.TilingTransform((8, swizzle // x.dtype.itemsize)), gpu.SwizzleTransform(swizzle)
    return gpu.SMEM((*leading, BLOCK, width), x.dtype, transforms=layout)


def _for_loading(step: Read | LookUp, plan: Plan) -> Array:
    """A step's array, with no booleans. A `Read`'s keeps only those of a block's axes that it varies along."""
    array = step.array.astype(jnp.int32) if step.dtype == jnp.bool else step.array
    if isinstance(step, LookUp):
        return array
    lengths = [array.shape[axis] for axis in plan.axes if axis in step.varies_along]
    return array.transpose(0, 1, *plan.axes).reshape(*array.shape[:2], *lengths)


def _tokens(block: Array) -> Any:
    return unstable.pallas.ds(block * BLOCK, BLOCK)


class Warpgroup:
    """The 128 threads that hold one block of one head."""

    def __init__(self, plan: Plan, inputs: _Inputs, scratch: _Scratch) -> None:
        self._plan, self._inputs, self._scratch = plan, inputs, scratch
        _, heads, blocks = map(jnp.int32, plan.grid)
        self.number = lax.axis_index("warpgroup")
        self.row, self.head = lax.div(self.number, heads * blocks), lax.rem(lax.div(self.number, blocks), heads)
        self._block = lax.rem(self.number, blocks)
        if plan.held_axis == QUERIES:  # Under causality the last queries have the most to do, so they start first.
            self._block = blocks - 1 - self._block
        self._copy(inputs.held, self.head, self._block, scratch.held, scratch.held_arrived)
        unstable.mosaic.barrier_wait(scratch.held_arrived)
        self.held: Sequence[Pieces] = scratch.held

    def store_vectors(self, ref: Ref, x: Array) -> None:
        """A vector for each held token, into an array [batch, length, heads, width]."""
        hopper.store(ref.at[self.row, _tokens(self._block), self.head], x)

    def store_numbers(self, ref: Ref, query_head: Array, x: Array) -> None:
        """A number for each held token, into an array [batch, query heads, length]."""
        hopper.store(ref.at[self.row, query_head, _tokens(self._block)], x)

    def sweep(self, visit: Callable[..., Any], state: Any, query_head: Array, key_head: Array) -> Any:
        """`state = visit(state, block, *streamed)` for each `Block` that the held tokens need."""
        inputs, scratch, stages = self._inputs, self._scratch, self._plan.stages
        streamed_head = key_head if self._plan.held_axis == QUERIES else query_head
        row = self.row if inputs.count.shape[0] > 1 else 0
        count = inputs.count[row, self._block]

        def stage_of(turn: Array) -> tuple[Any, Ref]:
            stage = lax.rem(turn, jnp.int32(stages))
            return [[ref.at[stage] for ref in pieces] for pieces in scratch.stages], scratch.stage_arrived.at[stage]

        def fetch(turn: Array) -> None:
            @unstable.pallas.when(turn < count)
            def _() -> None:
                self._copy(inputs.streamed, streamed_head, inputs.order[row, self._block, turn], *stage_of(turn))

        def take_turn(turn: Array, state: Any) -> Any:
            # These loads start before the wait and the first product, which hide the time that they take.
            block = Block(self._read(query_head, inputs.order[row, self._block, turn]), inputs.arrays)
            streamed, arrived = stage_of(turn)
            unstable.mosaic.barrier_wait(arrived)
            state = visit(state, block, *streamed)
            fetch(turn + stages)  # Only now, since it overwrites what `visit` read.
            return state

        for turn in range(stages):
            fetch(jnp.int32(turn))
        return lax.fori_loop(jnp.int32(0), count, take_turn, state)

    def _copy(self, sources: Any, head: Array, block: Array, targets: Any, arrived: Ref) -> None:
        """Starts to copy a block of each piece to shared memory."""
        for source_pieces, target_pieces in zip(sources, targets, strict=True):
            for source, target in zip(source_pieces, target_pieces, strict=True):
                unstable.mosaic.copy_gmem_to_smem(source.at[self.row, _tokens(block), head], target, arrived)

    def _read(self, query_head: Array, streamed_block: Array) -> dict[Step, Array]:
        """The value of each `Read`."""
        values: dict[Step, Array] = {}
        for step, ref in self._inputs.arrays.items():
            if isinstance(step, Read):
                axes = [i for i, axis in enumerate(self._plan.axes) if axis in step.varies_along]
                tokens = [_tokens((self._block, streamed_block)[i]) for i in axes]
                row, head = self.row if ref.shape[0] > 1 else 0, query_head if ref.shape[1] > 1 else 0
                values[step] = _as_dtype(hopper.load(ref.at[row, head, *tokens], axes), step)
        return values


def _as_dtype(loaded: Array, step: Step) -> Array:
    return loaded != 0 if step.dtype == jnp.bool else loaded


class Block:
    """The values of steps for one block of pairs: `block[step]`. Each is computed when it is first asked for."""

    def __init__(self, values: dict[Step, Array], arrays: dict[Step, Ref]) -> None:
        self._values, self._arrays = values, arrays

    def __setitem__(self, step: Step, value: Array) -> None:
        self._values[step] = value

    def __getitem__(self, result: Step) -> Array:
        for step in steps.in_order([result], known=self._values):
            operands = [self._values[x] for x in step.operands]
            if isinstance(step, Apply):
                self._values[step] = step.in_kernel(*operands)
            elif isinstance(step, LookUp):
                self._values[step] = _as_dtype(hopper.gather(self._arrays[step], *operands), step)
            else:
                assert isinstance(step, Constant)
                self._values[step] = hopper.full(hopper.SHAPE, step.value, step.dtype)
        return self._values[result]
