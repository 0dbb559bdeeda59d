"""The cache, and running new tokens against it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Integer

from jaxformer import masks
from jaxformer._core import checks, parts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.blocks import StackParams, run_stack
from jaxformer.config import Config, read_input
from jaxformer.embedding import as_array, poison, read_tokens, run_embedding
from jaxformer.kernels.products import heads_first
from jaxformer.kernels.scoring import of_keys, of_queries
from jaxformer.layers import relations
from jaxformer.layers.positions import read_positions
from jaxformer.layers.taps import Tap
from jaxformer.masks import Mask, zero_padding
from jaxformer.model import TransformerParams, check_tokens, run_head
from jaxformer.sharding import layouts


@parts.grown("remainders")
class Cache(struct.PyTreeNode):
    """The keys and values of each row's real tokens, from slot 0 on. Every leaf leads with the batch axes.

    Attributes:
        layers: for each layer, {"k": …, "v": …} of shape [*batch, kv_heads, max_len, head_dim]. With `scan_layers`,
            one such dict whose arrays have a layer axis after the batch axes.
        length: [*batch], how many slots of each row are filled.
        positions: [*batch, max_len], kept for ALiBi only.
        remainders: like `positions`, and to be added to them: what float32 cannot hold of an integer past 2²⁴.
    """

    layers: Any
    length: Array
    positions: Array | None = None
    remainders: Array | None = None

    @property
    def max_len(self) -> int:
        return jax.tree.leaves(self.layers)[0].shape[-2]


def init_cache(cfg: Config, batch_shape: int | Sequence[int], max_len: int, *, dtype: DTypeLike | None = None) -> Cache:
    """An empty cache with `max_len` slots per row. `dtype` defaults to `cfg.dtype`, or else `cfg.param_dtype`."""
    checks.instance("cfg", cfg, Config)
    batch = tuple(batch_shape) if isinstance(batch_shape, Sequence) else (batch_shape,)
    dtype = checks.float_dtype("dtype", next(x for x in (dtype, cfg.dtype, cfg.param_dtype) if x is not None))
    max_len = checks.positive_int("max_len", max_len, checks.MOST_TOKENS)

    def layer(*stacked: int) -> dict[str, Array]:
        return {name: jnp.zeros((*batch, *stacked, cfg.kv_heads, max_len, cfg.head_size), dtype) for name in "kv"}

    def for_alibi() -> Array | None:
        return jnp.zeros((*batch, max_len), at_least_float32(dtype)) if cfg.positions == "alibi" else None

    return Cache(
        layers=layer(cfg.num_layers) if cfg.scan_layers else tuple(layer() for _ in range(cfg.num_layers)),
        length=jnp.zeros(batch, jnp.int32),
        positions=for_alibi(),
        remainders=for_alibi(),
    )


def decode_stack(
    params: StackParams,
    x: Float[ArrayLike, "*batch length d_model"],
    cfg: Config,
    cache: Cache,
    *,
    mask: Mask | None = None,
    positions: ArrayLike | None = None,
) -> tuple[Float[Array, "*batch length d_model"], Cache]:
    """`stack` on new inputs that follow those in `cache`. Returns their outputs and the cache with them added.

    `mask.valid` marks the real ones among them; padding takes no slot. Overflow raises. Under a trace, the row comes
    out NaN and its cache is left as it was.
    """
    _check_room(cache, np.shape(x)[:-1], mask, "the cache")
    checks.positions(positions, getattr(mask, "valid", None))
    return _decode_stack(params, x, cfg, cache, mask, positions)


def decode(
    params: TransformerParams,
    tokens: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    cache: Cache,
    *,
    mask: Mask | None = None,
) -> tuple[Float[Array, "*batch length vocab"], Cache]:
    """`transformer` on any number of tokens that follow those in `cache`. Otherwise as `decode_stack`."""
    check_tokens(params, tokens, mask)
    tokens = as_array(tokens)
    _check_room(cache, np.shape(tokens), mask, "the cache")
    if params.embedding.positions is not None:
        _check_room(cache, np.shape(tokens), mask, "the learned position table", len(params.embedding.positions))
    return _decode(params, tokens, cfg, cache, mask)


def count_real(shape: tuple[int, ...], mask: Mask | None) -> np.ndarray | None:
    """The number of real tokens in each row, where that is known before tracing."""
    valid = checks.concrete(True if mask is None or mask.valid is None else mask.valid)
    if valid is None or not shape or not all(isinstance(size, int) for size in shape):
        return None
    fits = checks.broadcasts((1,) * (len(shape) - valid.ndim) + valid.shape, shape)
    return np.broadcast_to(valid != 0, shape).sum(axis=-1) if fits else None


def _check_room(cache: Cache, shape: tuple[int, ...], mask: Mask | None, what: str, room: int | None = None) -> None:
    checks.instance("cache", cache, Cache)
    masks.check_concrete("mask", mask)
    room, filled, new = room or cache.max_len, checks.concrete(cache.length), count_real(shape, mask)
    if filled is not None and new is not None and filled.shape == new.shape and (filled + new > room).any():
        row = np.argmax(filled + new)
        raise ValueError(
            f"overflow: {what} holds max_len={room} tokens, "
            f"but a row has {filled.flat[row]} and {new.flat[row]} more came"
        )


def _read_mask(cfg: Config, cache: Cache, mask: Mask | None, shape: tuple[int, ...]) -> Mask:
    """The checked mask, after checking that the call can be decoded with this cache at all."""
    if not cfg.causal:
        raise ValueError("decoding needs cfg.causal=True: otherwise earlier tokens would depend on later ones")

    def layout(cache: Cache) -> list[tuple[int, ...]]:
        return [x.shape for x in jax.tree.leaves(cache.replace(remainders=None))]

    expected = layout(jax.eval_shape(lambda: init_cache(cfg, shape[:-1], cache.max_len)))
    if layout(cache) != expected:
        raise ValueError(
            f"cache does not fit cfg and batch shape {shape[:-1]}: expected {len(expected)} arrays, starting with "
            f"{expected[0]}; got {len(layout(cache))}, starting with {layout(cache)[0]}. Make it with init_cache"
        )
    mask = masks.read(mask, shape)
    if mask.segments is not None or mask.pairs is not None:
        raise ValueError("decoding reads only mask.valid: segments and pairs cannot describe the cached tokens")
    return mask


def _slots(cache: Cache, mask: Mask, shape: tuple[int, ...]) -> Array:
    """Where each new real token goes, which is also its default position."""
    return cache.length[..., None] + masks.count_positions(mask, shape)


def _scatter(store: Array, slots: Array, values: Array, *layer: Array) -> Array:
    """Write values [*batch, T, heads, d] to store [*batch, (layers,) heads, max_len, d], except past its end."""
    *batch, _, heads, _ = layouts.spec(values)
    layout = (*batch, *[None] * len(layer), heads, None, None)

    def write(store: Array, slots: Array, values: Array, *layer: Array) -> Array:
        rows = math.prod(slots.shape[:-1])
        if slots.size == 1:
            # XLA rewrites a one-entry scatter into a slice update that it then duplicates, copying the cache at
            # every token. A second entry, which is dropped, keeps the write in place.
            slots, values = jnp.concatenate([slots, slots + store.shape[-2]], axis=-1), jnp.repeat(values, 2, axis=-3)
        flat = store.reshape(rows, *store.shape[len(batch) :])
        at = flat.at[
            (jnp.arange(rows, dtype=jnp.int32)[:, None], *layer, slice(None), slots.reshape(rows, slots.shape[-1]))
        ]
        return at.set(values.reshape(rows, *values.shape[-3:]), mode="drop").reshape(store.shape)

    specs = (layout, (*batch, None), (*batch, None, heads, None), *[()] * len(layer))
    return layouts.per_device(write, (store, slots, values.astype(store.dtype), *layer), specs, layout)


class _CacheTap(Tap):
    """Adds the new keys and values to the cache, and hands the block all that it holds."""

    def __init__(self, slots: Array, stacked: bool, layer: Array, memory: dict[str, Array]) -> None:
        super().__init__(layer, dict(memory))
        self.slots, self.stacked = slots, stacked

    def __call__(self, name: str, value: Array) -> Array:
        if name not in self.memory:
            return value
        store = self.memory[name] = _scatter(self.memory[name], self.slots, value, *[self.layer] * self.stacked)
        if self.stacked:
            store = jax.lax.dynamic_index_in_dim(store, self.layer, store.ndim - 4, keepdims=False)
        return heads_first(store).astype(value.dtype)


def _with_alibi(
    info: relations.Relations, cfg: Config, cache: Cache, positions: Array, targets: Array
) -> tuple[relations.Relations, Cache]:
    """ALiBi's distances to the cached tokens, and the cache with the new positions in it."""

    def stored(store: Any, values: Array) -> Array:
        return _scatter(store[..., None, :, None], targets, values[..., None, None])[..., 0, :, 0]

    assert cache.positions is not None
    dtype = cache.positions.dtype
    rounded = positions.astype(dtype)
    if cache.remainders is not None:
        remainders = jnp.zeros_like(positions)
        if jnp.issubdtype(positions.dtype, jnp.integer):
            # Its top 24 bits always fit. Rounding them up could overflow, so they are cut instead.
            spare_bits = jnp.maximum(jnp.iinfo(positions.dtype).bits - 24 - jax.lax.clz(abs(positions)), 0)
            remainders = positions & ((1 << spare_bits) - 1)
            rounded = (positions - remainders).astype(dtype)
        cache = cache.replace(remainders=(kept := stored(cache.remainders, remainders)))
        scoring = info.scoring.replace(
            query_remainder=of_queries(remainders.astype(dtype)), key_remainder=of_keys(kept)
        )
        info = info.replace(scoring=scoring)
    cache = cache.replace(positions=stored(cache.positions, rounded))
    return relations.with_positions(info, cfg, dtype, rounded, cache.positions), cache


@functools.partial(jax.jit, static_argnames="empty")
def _decode_stack(
    params: StackParams, x: Any, cfg: Config, cache: Cache, mask: Mask | None, positions: Any, empty: bool = False
) -> tuple[Array, Cache]:
    x = read_input(x, cfg, "length")
    relations.refuse_unread_positions(positions, cfg)
    shape, max_len = x.shape[:-1], cache.max_len
    mask = _read_mask(cfg, cache, mask, shape)
    slots = layouts.like(_slots(cache, mask, shape), x[..., 0])
    real = jnp.ones_like(slots, bool) if mask.valid is None else jnp.ones_like(slots, bool) & mask.valid
    count = real.sum(axis=-1, dtype=jnp.int32)
    length, filled = cache.length + count, cache.length[..., None, None, None]
    overflow = length > max_len
    targets = jnp.where(real & ~overflow[..., None], slots, max_len)
    cache = cache.replace(length=length - count * overflow.astype(jnp.int32))

    # Slots are filled in order, so causality alone hides the empty ones.
    scoring = relations.base_scoring(x, max_len, cfg, Mask(), causal=True, window=cfg.window, starts_empty=empty)
    info = relations.Relations(scoring.replace(query_slot=of_queries(slots), filled=filled), mask.valid)
    if relations.attention_reads_positions(cfg):
        positions = read_positions(slots if positions is None else positions, mask, shape)
        if cache.positions is None:
            info = relations.with_positions(info, cfg, x.dtype, positions, None)
        else:
            info, cache = _with_alibi(info, cfg, cache, positions + jnp.zeros_like(slots, positions.dtype), targets)

    def make_tap(layer: Array, memory: Any) -> Tap:
        return _CacheTap(targets, cfg.scan_layers, layer, memory)

    y, layers, _ = run_stack(params, x, cfg, info, None, make_tap, cache.layers)
    return zero_padding(poison(y, overflow), mask.valid), cache.replace(layers=layers)


def decode_hidden(
    params: TransformerParams, tokens: Any, cfg: Config, cache: Cache, mask: Mask | None, *, empty: bool = False
) -> tuple[Array, Cache, Mask]:
    """The hidden states of new tokens, the new cache, and the checked mask. `empty` says that the cache is new."""
    tokens = read_tokens(tokens)
    mask = _read_mask(cfg, cache, mask, tokens.shape)
    x = run_embedding(params.embedding, tokens, cfg, mask, _slots(cache, mask, tokens.shape), None, None)
    x, cache = _decode_stack(params.stack, x, cfg, cache, mask, None, empty)
    return x, cache, mask


@jax.jit
def _decode(
    params: TransformerParams, tokens: Any, cfg: Config, cache: Cache, mask: Mask | None
) -> tuple[Array, Cache]:
    x, cache, mask = decode_hidden(params, tokens, cfg, cache, mask)
    return zero_padding(run_head(params, x, cfg), mask.valid), cache
