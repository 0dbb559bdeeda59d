"""The TPU's splash attention from Pallas, with its quirks papered over. Off a TPU it runs interpreted.

Splash takes one example at a time, heads first, with q already scaled and lengths in whole blocks. Padding goes in
as a segment that no query belongs to. Rows that see nothing are told by their logsumexp, and cleared.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer.kernels import fused
from jaxformer.kernels.facts import Facts
from jaxformer.kernels.tiles import pad_axis, pad_facts, round_up

_LANES = 128


def refusal(q: Any, k: Any, v: Any, facts: Facts) -> str | None:
    """Why splash cannot take this call, if it cannot."""
    if q.dtype == jnp.float64:
        return "it takes float32, bfloat16 or float16, not float64"
    if facts.has_offsets:
        return "it has no bias or ALiBi"
    if facts.query_seed is not None:
        return "it has no attention dropout"
    return None


def caution(q: Any, k: Any, v: Any, facts: Facts) -> str | None:
    """Why `auto` leaves a call alone that splash could take."""
    if facts.pairs is not None or facts.cached:
        return "this mask would become a dense array"
    if q.shape[-1] > 256:
        return f"head_dim {q.shape[-1]} might not fit the TPU's fast memory"
    if min(q.shape[1], k.shape[1]) < _LANES:
        return f"a length is below its block of {_LANES}"
    return None


class _Form:
    """One example, rearranged for splash."""

    def __init__(self, q: Array, k: Array, facts: Facts, interpret: bool) -> None:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import, and rarely needed.

        (length, heads, width), keys = q.shape, k.shape[0]
        self.scale, self.width = facts.scale, round_up(width, _LANES)
        self.dtype = jnp.float32 if q.dtype == jnp.float16 else q.dtype
        # Large blocks are quicker; small ones waste less on padding.
        block = 512 if min(length, keys) >= 2048 and width <= _LANES else _LANES
        self.queries, self.keys = shape = round_up(length, block), round_up(keys, block)
        facts = pad_facts(jax.tree.map(lambda x: x[None], facts), *shape)

        mask: Any
        self.segments = None
        if facts.pairs is not None or facts.cached:
            mask = jnp.broadcast_to(facts.allowed(), (1, heads, *shape))[0]  # type: ignore[arg-type]
        else:
            if facts.window is not None:
                reach = min(facts.window, max(length, keys)) - 1
                mask = splash.LocalMask(shape, (reach, 0 if facts.causal else reach), offset=keys - length)
            else:
                mask = splash.CausalMask(shape, offset=keys - length) if facts.causal else splash.FullMask(shape)
            mask = splash.MultiHeadMask([mask] * heads)
            if facts.valid is not None or facts.key_segment is not None:
                self.segments = splash.SegmentIds(*_segment_ids(facts, *shape))
        blocks: list[Any] = [block] * 8  # For the forward kernel and the two backward ones.
        self.make = functools.partial(
            splash.make_splash_mha_single_device, mask, block_sizes=splash.BlockSizes(*blocks), interpret=interpret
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


def _segment_ids(facts: Facts, queries: int, keys: int) -> tuple[Array, Array]:
    def ids(x: Array | None, length: int) -> Array:
        return jnp.broadcast_to(0 if x is None else x.ravel(), (length,)).astype(jnp.int32)

    key_ids = ids(facts.key_segment, keys)
    if facts.valid is not None:
        key_ids = jnp.where(facts.valid.ravel(), key_ids, -1)
    return ids(facts.query_segment, queries), key_ids


def _each_example(fn: Any, *args: Any) -> Any:
    batch = args[0].shape[0]
    axes = jax.tree.map(lambda x: 0 if x.shape[0] == batch else None, args)
    args = jax.tree.map(lambda x: x if x.shape[0] == batch else x[0], args)
    # Splash cannot be traced under shard_map's type check, which has no public switch once a shard_map is entered.
    with jax.enable_x64(False), jax._src.config._check_vma(False):
        return jax.vmap(fn, in_axes=axes)(*args)


def forward(q: Array, k: Array, v: Array, facts: Facts, *, interpret: bool) -> tuple[Array, Array]:
    def example(q: Array, k: Array, v: Array, facts: Facts) -> tuple[Array, Array]:
        form, (length, _, width) = _Form(q, k, facts, interpret), q.shape
        out, (logsumexp,) = form.kernel(*form.arrange(q, k, v), save_residuals=True)
        out, logsumexp = out[:, :length, :width].astype(q.dtype), logsumexp[:, :length]
        sees_keys = ~(logsumexp < jnp.finfo(jnp.float32).min / 2)  # Hidden keys score 0.7 of the least float32.
        out = jnp.where(sees_keys[..., None], out, 0).swapaxes(0, 1)
        return out, fused.as_stats(jnp.where(sees_keys, logsumexp, 0), sees_keys)

    return _each_example(example, q, k, v, facts)


def backward(
    q: Array, k: Array, v: Array, facts: Facts, out: Array, stats: Array, d_out: Array, *, interpret: bool
) -> tuple[Array, ...]:
    def example(q: Array, k: Array, v: Array, facts: Facts, out: Array, stats: Array, d_out: Array) -> Any:
        form = _Form(q, k, facts, interpret)
        qkv, restore = jax.vjp(form.arrange, q, k, v)
        d_out = jnp.where(stats[..., 1].T[..., None] != 0, d_out, 0)
        out, d_out = (form.arrange_one(x, form.queries) for x in (out, d_out))
        return restore(fused.pull_back(form.kernel, qkv, out, pad_axis(stats[..., 0], 1, form.queries), d_out))

    return _each_example(example, q, k, v, facts, out, stats, d_out)
