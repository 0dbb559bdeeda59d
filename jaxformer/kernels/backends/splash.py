"""The TPU's splash attention from Pallas, with its quirks papered over. Off a TPU it runs interpreted.

Splash takes one example at a time, heads first, with q already scaled and lengths in whole blocks. Padding goes in
as a segment that no query belongs to. Rows that see nothing are told by their logsumexp, and cleared. Its
window counts slots, so a batch with padding in the middle of a row goes to `tiled` when it runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import unstable
from jaxformer.kernels.backends import fused, tiled
from jaxformer.kernels.protocol import Call, Kernel, Target
from jaxformer.kernels.scoring import Scoring
from jaxformer.kernels.tiles import by_slots_if_possible, pad_axis, pad_scoring, round_up

_LANES = 128
_ONE_PASS = (None, "default", "fastest", "bfloat16")  # JAX's names for its default matmul precision.


def refusal(call: Call, target: Target) -> str | None:
    if call.q.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"it takes float32, bfloat16 or float16, not {call.q.dtype}"
    if target.device_kind in ("TPU v2", "TPU v3"):
        return f"it needs a TPU v4 or later, and this is a {target.device_kind}"
    return None


def caution(call: Call, target: Target) -> str | None:
    (_, queries, _, width), keys = call.q.shape, call.k.shape[1]
    if call.scoring.features() & {"pairs", "cache"}:
        return "this mask would become a dense array"
    if width > 256:
        return f"head_dim {width} might not fit the fast memory of a TPU"
    if min(queries, keys) < _LANES:
        return f"a length is below its smallest block size of {_LANES}"
    if not call.fits_budget(target):
        return None
    # Its gain over dense attention starts at length 512, where it is under twofold.
    if min(queries, keys) < 512:
        return "it is no quicker than dense attention below length 512"
    if width < 64:
        return f"padding head_dim {width} to {_LANES} would waste more than it saves"
    return None


def _precision(dtype: Any) -> str:
    """Mosaic knows two precisions, and takes "highest" for float32 operands only."""
    setting = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return "default" if dtype == jnp.bfloat16 or setting in _ONE_PASS else "highest"


def _block(length: int, largest: int) -> int:
    """The largest block that pads this length by an eighth at most. Large blocks are much quicker."""
    blocks = [block for block in (1024, 512, 256) if block <= largest and round_up(length, block) <= 9 * length / 8]
    return max(blocks, default=_LANES)


def _largest_block(q: Array, scoring: Scoring) -> int:
    """Blocks of 1,024 are the quickest that fit the TPU's fast memory, which wider numbers and masks fill sooner."""
    if q.shape[-1] > 256:
        return _LANES
    if _precision(q.dtype) == "highest" or scoring.features() & {"pairs", "cache"}:
        return 256
    if q.dtype != jnp.bfloat16 or q.shape[-1] > _LANES or (scoring.window or 1024) < 1024:
        return 512
    return 1024


class _Form:
    """One example, rearranged for splash."""

    def __init__(self, q: Array, k: Array, scoring: Scoring, target: Target) -> None:
        splash, (length, heads, width), keys = unstable.splash, q.shape, k.shape[0]
        self.scale, self.width = scoring.scale, round_up(width, _LANES)
        self.dtype = jnp.float32 if q.dtype == jnp.float16 else q.dtype
        rows, columns = (_block(n, _largest_block(q, scoring)) for n in (length, keys))
        self.queries, self.keys = shape = round_up(length, rows), round_up(keys, columns)
        scoring = pad_scoring(jax.tree.map(lambda x: x[None], scoring), *shape)

        mask: Any
        self.segments = None
        if scoring.pairs is not None or scoring.cached:
            mask = jnp.broadcast_to(scoring.allowed(), (1, heads, *shape))[0]  # type: ignore[arg-type]
        else:
            if scoring.window is not None:
                reach = min(scoring.window, max(length, keys)) - 1
                mask = splash.LocalMask(shape, (reach, 0 if scoring.causal else reach), offset=keys - length)
            else:
                mask = splash.CausalMask(shape, offset=keys - length) if scoring.causal else splash.FullMask(shape)
            mask = splash.MultiHeadMask([mask] * heads)
            if scoring.valid is not None or scoring.key_segment is not None:
                self.segments = splash.SegmentIds(*_segment_ids(scoring, *shape))
        blocks = splash.BlockSizes(
            block_q=rows, block_kv=columns, block_kv_compute=min(columns, 512),
            block_q_dkv=rows, block_kv_dkv=columns, block_kv_dkv_compute=min(columns, 512),
            block_q_dq=rows, block_kv_dq=columns,
        )  # fmt: skip
        self.make = functools.partial(
            splash.make_splash_mha_single_device,
            mask,
            block_sizes=blocks,
            attn_logits_soft_cap=scoring.cap,
            interpret=target.platform != "tpu",
        )

    def kernel(self, q: Array, k: Array, v: Array, **options: Any) -> Any:
        kernel = self.make(**options)
        # Splash makes this flag a tracer, and then branches on it.
        if kernel.fwd_mask_info.is_dynamic_mask is not None:
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(q, k, v, segment_ids=self.segments)

    def arrange_one(self, x: Array, length: int) -> Array:
        return pad_axis(pad_axis(x.astype(self.dtype), 0, length), 2, self.width).swapaxes(0, 1)

    def arrange(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        scaled = self.arrange_one(q.astype(jnp.float32) * self.scale, self.queries)
        return scaled, self.arrange_one(k, self.keys), self.arrange_one(v, self.keys)


def _segment_ids(scoring: Scoring, queries: int, keys: int) -> tuple[Array, Array]:
    def ids(x: Array | None, length: int) -> Array:
        return jnp.broadcast_to(0 if x is None else x.ravel(), (length,)).astype(jnp.int32)

    key_ids = ids(scoring.key_segment, keys)
    if scoring.valid is not None:
        key_ids = jnp.where(scoring.valid.ravel(), key_ids, -1)
    return ids(scoring.query_segment, queries), key_ids


def _each_example(fn: Callable[..., Any], *args: Any) -> Any:
    batch, precision = args[0].shape[0], _precision(args[0].dtype)
    axes = jax.tree.map(lambda x: 0 if x.shape[0] == batch else None, args)
    args = jax.tree.map(lambda x: x if x.shape[0] == batch else x[0], args)
    # Splash cannot be traced under shard_map's type check, which has no public switch once a shard_map is entered.
    with jax.enable_x64(False), unstable.check_vma(False), jax.default_matmul_precision(precision):
        return jax.vmap(fn, in_axes=axes)(*args)


def forward(call: Call, target: Target) -> tuple[Array, Array]:
    def example(q: Array, k: Array, v: Array, scoring: Scoring) -> tuple[Array, Array]:
        form, (length, _, width) = _Form(q, k, scoring, target), q.shape
        out, (logsumexp,) = form.kernel(*form.arrange(q, k, v), save_residuals=True)
        out, logsumexp = out[:, :length, :width].swapaxes(0, 1).astype(q.dtype), logsumexp[:, :length].T
        blind = logsumexp < jnp.finfo(jnp.float32).min / 2  # Hidden keys score 0.7 of the least float32.
        return jnp.where(blind[..., None], 0, out), jnp.where(blind, -jnp.inf, logsumexp)

    return by_slots_if_possible(
        lambda call: _each_example(example, *call[:4]), lambda call: tiled.KERNEL.forward(call, target), call
    )


def backward(call: Call, target: Target, out: Array, logsumexp: Array, d_out: Array) -> tuple[Array, ...]:
    def example(q: Array, k: Array, v: Array, scoring: Scoring, out: Array, logsumexp: Array, d_out: Array) -> Any:
        form, blind = _Form(q, k, scoring, target), logsumexp == -jnp.inf
        qkv, restore = jax.vjp(form.arrange, q, k, v)
        out, d_out = (form.arrange_one(x, form.queries) for x in (out, jnp.where(blind[..., None], 0, d_out)))
        logsumexp = pad_axis(jnp.where(blind, 0, logsumexp).T, 1, form.queries)
        return restore(fused.pull_back(form.kernel, qkv, out, logsumexp, d_out))

    return by_slots_if_possible(
        lambda call: _each_example(example, *call[:4], out, logsumexp, d_out),
        lambda call: tiled.KERNEL.backward(call, target, out, logsumexp, d_out),
        call,
    )


KERNEL = Kernel(
    "splash",
    forward,
    backward,
    supports=frozenset(
        {"causality", "window", "padding", "a window over padding", "packing", "pairs", "cache", "soft capping"}
    ),
    refusal=refusal,
    caution=caution,
    platform="tpu",
    needs=("splash", "check_vma"),
)
