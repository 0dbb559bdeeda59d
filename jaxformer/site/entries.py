"""One call with a cache: where its tokens go, and what one layer's parts read and write."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import layouts, unstable
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import as_shapes
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.products import heads_first
from jaxformer.site.cache import (
    ROLLING,
    SHARES,
    Cache,
    Stores,
    by_row,
    is_state,
    ring_size,
    slot_count,
    slots_for,
)

_NOWHERE = 2**31 - 1  # As a target it is dropped, and as a key's slot causality hides it.
_FEW_TOKENS = 8  # Attention for more goes by tiles, which skip empty slots by themselves.


class Positions(NamedTuple):
    """For ALiBi. A cache holds each position as a sum of two floats."""

    rounded: Array
    remainders: Array


@dataclasses.dataclass(frozen=True)
class Placement:
    """The new tokens of one call.

    A token's number is that of the real tokens before it in its sequence. Its place counts those in its whole row, as
    if no reset in this call had started a new sequence.
    """

    numbers: Array  # [*batch, T]
    places: Array
    starts: Array | None  # With resets, the place at which each token's sequence starts.
    is_kept: Array  # Whether each is real, and its row can take it.
    before: Array  # [*batch, 1]: each row's length before this call, and after it.
    after: Array
    count: Array  # [*batch, 1]: how many tokens each row takes.
    is_fresh: Array  # [*batch]: whether its first new token starts a sequence.
    into_empty: bool  # `before` is known to be 0.

    targets: Array  # [*batch, T]: the slots that they are written to. Those past the end are dropped.
    keys: int  # How many slots attention reads, from the first on.
    filled: Array | None = None  # The most slots that any row has filled, where the others hold nothing.
    first: Array | int = 0  # The place of the token in slot 0 of what attention reads.
    key_slots: Array | None = None  # [*batch, keys], where they are not 0, 1, 2, …
    positions: tuple[Positions, Positions] | None = None  # Of the new tokens, and those that the cache held.

    # In a rolling store, and after a reset, new tokens overwrite keys that earlier new tokens still see. So attention
    # reads a copy: the store's slots, in the order `oldest_first` if it rolls, with the new tokens at `copy_targets`.
    oldest_first: Array | None = None
    copy_targets: Array | None = None

    def in_ring(self, size: int, *, needs_order: bool) -> Self:
        """The same tokens in stores that keep the last `size`, each in the slot of its number modulo `size`."""
        new = self.numbers.shape[-1]
        ring = dataclasses.replace(self, targets=self.ring_targets(size), filled=None)
        if self.into_empty:
            return dataclasses.replace(ring, keys=new, copy_targets=self.targets)
        slots = self._counting(size)
        if new == 1 and not needs_order:
            held = self.after - 1 - (self.after - 1 - slots) % size
            key_slots = jnp.where(held < 0, _NOWHERE, held)
            return dataclasses.replace(ring, keys=size, filled=self.after.max(initial=0), key_slots=key_slots)
        first = jnp.maximum(self.before - size, 0)
        in_copy = jnp.where(self.is_kept, self.places - first, _NOWHERE)
        order = (first + slots) % size
        return dataclasses.replace(ring, keys=size + new, first=first, oldest_first=order, copy_targets=in_copy)

    def ring_targets(self, size: int) -> Array:
        is_stored = (self.targets != _NOWHERE) & (self.numbers >= self.after - size)
        return jnp.where(is_stored, self.numbers % size, _NOWHERE)

    def for_keys(self, held: Array, new: Array) -> Array:
        """[*batch, keys]: a value for each key that attention reads, from a ring of those `held` and the `new`."""
        places = self.first + self._counting(self.keys) if self.key_slots is None else self.key_slots
        old = layouts.take_by_row(held, places % held.shape[-1] + jnp.zeros_like(self.before))
        return _written(old, self.targets if self.copy_targets is None else self.copy_targets, new)

    def starts_of_keys(self) -> Array:
        """[*batch, keys]: `starts` for each key that attention reads. Empty slots go with the last sequence."""
        assert self.starts is not None
        starts = self.for_keys(jnp.zeros_like(self.before), self.starts)
        return lax.cummax(starts, axis=starts.ndim - 1)

    def _counting(self, n: int) -> Array:
        slots = jnp.arange(n, dtype=jnp.int32).reshape(*[1] * (self.numbers.ndim - 1), n)
        return layouts.place(slots, (), self.numbers)


def place(cache: Cache, tokens: Array, mask: Mask, reset: Array | None, into_empty: bool) -> tuple[Placement, Array]:
    """Where `tokens` [*batch, length] go, and which rows cannot take theirs. Such a row stays as it is."""
    room, new = cache.max_len, tokens.shape[-1]
    length = layouts.like(cache.length[..., None], tokens)
    before = jnp.maximum(length, 0)
    places = layouts.like(before + masks.count_positions(Mask(mask.valid), tokens.shape), tokens)
    is_real = jnp.ones_like(places, bool) if mask.valid is None else jnp.ones_like(places, bool) & mask.valid
    count, is_first = is_real.sum(axis=-1, keepdims=True, dtype=jnp.int32), places == before

    numbers, starts, after, is_stored, is_fresh = places, None, before + count, is_real, length == 0
    if reset is not None:
        starts = lax.cummax(layouts.whole_rows(jnp.where(reset, places, 0)), axis=places.ndim - 1)
        last_start, starts = starts[..., -1:], layouts.like(starts, places)
        numbers, after, is_stored = places - starts, after - last_start, is_real & (starts == last_start)
        is_fresh |= (reset & is_first).any(axis=-1, keepdims=True)

    fits = (is_fresh | (length >= 0)) & ~(is_real & (numbers >= room)).any(axis=-1, keepdims=True)
    if mask.bidirectional is not None and cache.bidirectional is not None:
        splits_run = ~is_fresh & (is_real & is_first & mask.bidirectional).any(axis=-1, keepdims=True)
        splits_run &= layouts.take_by_row(cache.bidirectional, (before - 1) % cache.bidirectional.shape[-1])
        entry.fail_if(
            splits_run.any(),
            "mask.bidirectional continues a run that began in an earlier call, whose tokens could not see these. "
            "Pass the whole run in one call, or put an unmarked token between two runs",
        )
        fits &= ~splits_run

    is_kept, after, count = is_real & fits, jnp.where(fits, after, length), jnp.where(fits, count, 0)
    targets = jnp.where(is_stored & fits, numbers, _NOWHERE)
    placement = Placement(
        numbers, places, starts, is_kept, before, after, count, is_fresh[..., 0], into_empty, targets, keys=room
    )
    if reset is not None:
        placement = dataclasses.replace(placement, keys=room + new, copy_targets=jnp.where(is_kept, places, _NOWHERE))
    elif into_empty and isinstance(new, int) and isinstance(room, int):
        placement = dataclasses.replace(placement, keys=min(new, room))
    elif isinstance(new, int) and new <= _FEW_TOKENS:
        placement = dataclasses.replace(placement, filled=after.max(initial=0))
    return placement, (is_real & ~is_kept).any(axis=-1)


def with_records(cache: Cache, placement: Placement, ids: Any, marks: Any, positions: Array) -> tuple[Cache, Placement]:
    """The cache with what it notes of each new token, if it does: its id, its bidirectional mark and its position."""

    def in_ring(ring: Array, new: Any) -> Array:
        return _written(ring, placement.ring_targets(ring.shape[-1]), new)

    if cache.tokens is not None and ids is not None:
        cache = cache.replace(tokens=_written(cache.tokens, placement.targets, ids))
    if cache.bidirectional is not None:
        cache = cache.replace(bidirectional=in_ring(cache.bidirectional, False if marks is None else marks))
    if cache.positions is None or cache.remainders is None:
        return cache, placement
    held = Positions(cache.positions, cache.remainders)
    new = _as_two_floats(positions + jnp.zeros_like(placement.targets, positions.dtype), cache.positions.dtype)
    rounded, remainders = map(in_ring, held, new)
    return cache.replace(positions=rounded, remainders=remainders), dataclasses.replace(
        placement, positions=(new, held)
    )


def _as_two_floats(positions: Array, dtype: Any) -> Positions:
    if jnp.issubdtype(positions.dtype, jnp.integer):
        # Its top 24 bits always fit. Rounding them up could overflow, so they are cut instead.
        spare_bits = jnp.maximum(jnp.iinfo(positions.dtype).bits - 24 - lax.clz(abs(positions)), 0)
        remainders = positions & ((1 << spare_bits) - 1)
    else:
        remainders = positions - positions.astype(dtype).astype(positions.dtype)
    return Positions((positions - remainders).astype(dtype), remainders.astype(dtype))


def _written(store: Array, slots: Array, values: Any) -> Array:
    """`scatter` for one number in each slot: `store` is [*batch, slots], and `values` broadcast to [*batch, T]."""
    values = jnp.zeros_like(slots, store.dtype) + jnp.asarray(values).astype(store.dtype)
    return scatter(store[..., None, :, None], slots, values[..., None, None])[..., 0, :, 0]


class Entries:
    """One layer's stores during one call. Where scanned layers share them, `row` is this layer's place among those.

    It is made and drained inside the function that is checkpointed or scanned, so that no tracer leaks. In a dry run
    the stores start empty, and each call adds the entry that it needs.
    """

    def __init__(
        self,
        stores: Stores,
        placement: Placement,
        row: Array | None = None,
        *,
        is_dry_run: bool,
        is_of_a_layer: bool = True,
    ):
        self.is_of_a_layer = is_of_a_layer
        self.stores, self.placement, self.row, self.is_dry_run = dict(stores), placement, row, is_dry_run
        self._copies: dict[str, Any] = {}
        self._layer_axis, self._trace = placement.numbers.ndim - 1, unstable.current_trace()

    def add_keys(self, new: dict[str, Any], cfg: Config, suffix: str, who: str) -> Callable[[str, int | None], Any]:
        """Store the "k", "v" and "data" of one call of `attend`. It returns what reads the first slots of each."""
        self._check_window(cfg)
        for name, x in new.items():
            self._extend(name + suffix, x, who)
        return lambda name, count: self._read(name + suffix, self.placement.keys if count is None else count)

    def add_mapped_keys(self, name: str, new: Any, every: int, cfg: Config, who: str) -> tuple[Any, Any]:
        """Store each `every`-th of the keys [*batch, T, width] of one call of `map_queries`.

        A sequence's i-th key goes to slot i, modulo the number of slots. It returns the stores before and after, for
        `read_mapped_keys`.
        """
        self._check_window(cfg)
        slots = slots_for(self._slots(), every)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*x.shape[:-2], 1, slots, x.shape[-1]), x.dtype), new)
        self._need(name, shapes, who)
        counts, row = self.placement.numbers + 1, () if self.row is None else (self.row,)
        is_stored = (self.placement.targets != _NOWHERE) & (counts % every == 0)
        targets, before = jnp.where(is_stored, (counts // every - 1) % slots, _NOWHERE), self.stores[name]
        self.stores[name] = jax.tree.map(lambda store, x: scatter(store, targets, x[..., None, :], *row), before, new)
        return before, self.stores[name]

    def read_mapped_keys(self, stores: Any, count: int | None = None) -> Any:
        """[*batch, count, width]: the first slots, or all of them."""
        return jax.tree.map(lambda store: self._first_slots(store, count)[..., 0, :, :], stores)

    def _check_window(self, cfg: Config) -> None:
        size = ring_size(self.stores)
        if size is not None and (cfg.window is None or cfg.window > size):
            self.refuse(f"it is a rolling cache that keeps only the last {size} tokens of a layer that needs more")

    def share_keys(self, who: str) -> None:
        """Layers that share keys may differ in their windows, so none of them rolls."""
        if self.is_dry_run:
            self.stores[SHARES] = None
        elif ROLLING in self.stores:
            self.refuse(f"{who} shares keys, which a layer with a rolling cache cannot do")

    def context_keys(self, dtype: Any) -> tuple[Array, Array] | None:
        """The keys and values that `cache_context` has made for this layer, if any."""
        if "context_k" not in self.stores:
            return None
        return self._read("context_k").astype(dtype), self._read("context_v").astype(dtype)

    def _extend(self, name: str, new: Any, who: str) -> None:
        """Add the new tokens' keys, values or data: a pytree of [*batch, T, heads, width]."""

        def empty(x: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*x.shape[:-3], x.shape[-2], self._slots(), x.shape[-1]), x.dtype)

        self._need(name, jax.tree.map(empty, new), who)
        if self.placement.copy_targets is not None:
            self._copies[name] = jax.tree.map(self._unrolled_with, self.stores[name], new)
        row = () if self.row is None else (self.row,)
        self.stores[name] = jax.tree.map(
            lambda store, x: scatter(store, self.placement.targets, x, *row), self.stores[name], new
        )

    def _read(self, name: str, count: int | None = None) -> Any:
        """[*batch, count, heads, width]: the first slots of what `_extend` wrote, or all of them."""
        if name in self._copies:
            return jax.tree.map(heads_first, self._copies[name])
        return jax.tree.map(lambda store: heads_first(self._first_slots(store, count)), self.stores[name])

    def state(self, name: str, init: Any, who: str) -> Any:
        """What the last call left under `name`, and `init` [*batch, …] in each row that has taken no token."""
        self._need(name, init, who)

        def of_this_layer(store: Array, init: Array) -> Array:
            if self.row is not None:
                store = lax.dynamic_index_in_dim(store, self.row, self._layer_axis, keepdims=False)
            return by_row(self.placement.is_fresh, init, store)

        return jax.tree.map(of_this_layer, self.stores[name], init)

    def set_state(self, name: str, value: Any, who: str) -> None:
        """A row that takes no token, because it overflows or has only padding, keeps the state that it had."""
        self._need(name, value, who)
        takes_tokens = self.placement.count[..., 0] > 0
        if self.placement.starts is not None:  # A reset may come after a row's last token.
            is_emptied = self.placement.after[..., 0] == 0
            value = jax.tree.map(lambda x: by_row(is_emptied, jnp.zeros_like(x), x), value)
            takes_tokens |= is_emptied

        def write(store: Array, new: Array) -> Array:
            new, axis = as_kept(new, store.dtype, who), self._layer_axis
            if self.row is None:
                return by_row(takes_tokens, new, store)
            new = jnp.expand_dims(new, axis)
            new = by_row(takes_tokens, new, lax.dynamic_index_in_dim(store, self.row, axis))
            return lax.dynamic_update_index_in_dim(layouts.like(store, new), new, self.row, axis)

        self.stores[name] = jax.tree.map(write, self.stores[name], value)

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"the cache does not fit these params: {reason}. "
            f"Make it with init_cache(cfg, batch_shape, max_len, params=params), which makes room for every part. "
            f"The shapes that a part stores must not depend on the number of tokens in a call"
        )

    def _slots(self) -> int:
        return slot_count(self.stores) or self.placement.keys

    def _need(self, name: str, like: Any, who: str) -> None:
        """Raise unless there is an entry with the shapes of `like`. A dry run makes one."""
        if unstable.current_trace() != self._trace:
            raise ValueError(
                f"{who} writes to the cache from inside a vmap, scan, cond, checkpoint or jit that a part has "
                f"opened, so the write would be lost. Call the site outside that transform. To repeat a call, use a "
                f"Python loop"
            )
        if self.is_dry_run and name not in self.stores:
            self.stores[name] = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
        what = "state" if is_state(name) else repr(name)
        if name not in self.stores:
            self.refuse(f"{who} keeps {what}, for which the cache has no entry")

        def shape_in_one_layer(store: Array) -> tuple[int, ...]:
            axis = self._layer_axis
            return store.shape if self.row is None else store.shape[:axis] + store.shape[axis + 1 :]

        if jax.tree.map(shape_in_one_layer, self.stores[name]) != jax.tree.map(jnp.shape, like):
            self.refuse(f"{who} keeps {what} of {as_shapes(like)}, but the cache has {as_shapes(self.stores[name])}")

    def _unrolled_with(self, store: Array, new: Array) -> Array:
        """A copy of a store, oldest token first, followed by the new tokens."""
        copy = jnp.zeros_like(heads_first(new), store.dtype)
        if not self.placement.into_empty:
            room = layouts.place(copy, layouts.spec(copy)[:-2])
            old = layouts.like(self._first_slots(store, None), room)
            if (order := self.placement.oldest_first) is not None:
                order = layouts.like(order[..., None, :, None], old)
                old = jnp.take_along_axis(old, order, -2, mode="promise_in_bounds")
            if self.placement.starts is not None:  # A hidden key still gets a weight of 0, and it may be NaN.
                old = by_row(self.placement.is_fresh, jnp.zeros_like(old), old)
            copy = jnp.concatenate([old, room], axis=-2)
        assert self.placement.copy_targets is not None
        return scatter(copy, self.placement.copy_targets, new)

    def _first_slots(self, store: Array, count: int | None) -> Array:
        if self.row is None:
            return store[..., :count, :]
        # One slice, since each would be a copy.
        starts = [jnp.int32(0)] * (store.ndim - 4) + [self.row] + [jnp.int32(0)] * 3
        *batch, _, heads, room, width = store.shape
        sizes = (*batch, 1, heads, count or room, width)
        return lax.dynamic_slice(store, starts, sizes, allow_negative_indices=False).squeeze(self._layer_axis)


def as_kept(state: Array, dtype: Any, who: str) -> Array:
    """`state` in the dtype of its `init`, unless that would drop a fraction or an imaginary part."""
    if jnp.issubdtype(state.dtype, jnp.inexact) and not jnp.can_cast(widened(state).dtype, dtype, "same_kind"):
        raise TypeError(f"{who} has a state of {state.dtype}, but its init has {dtype}")
    return state.astype(dtype)


def scatter(store: Array, slots: Array, values: Array, *layer: Array) -> Array:
    """Write values [*batch, T, heads, d] to store [*batch, (layers,) heads, max_len, d], except past its end.

    `slots` and `layer` must not be negative. Counting back from the end would make tracing slower.
    """
    *batch, _, heads, _ = layouts.spec(values)
    layout = (*batch, *[None] * len(layer), heads, None, None)

    def write(store: Array, slots: Array, values: Array, *layer: Array) -> Array:
        rows = math.prod(slots.shape[:-1])
        if slots.size == 1:
            # XLA rewrites a one-entry scatter into a slice update that it then duplicates, copying the cache at
            # every token. A second entry, which is dropped, keeps the write in place.
            slots, values = (
                jnp.concatenate([slots, jnp.full_like(slots, _NOWHERE)], axis=-1),
                jnp.repeat(values, 2, axis=-3),
            )
        flat = store.reshape(rows, *store.shape[len(batch) :])
        slots, values = slots.reshape(rows, slots.shape[-1]), values.reshape(rows, *values.shape[-3:])
        at = flat.at[(jnp.arange(rows, dtype=jnp.int32)[:, None], *layer, slice(None), slots)]
        return at.set(values, mode="drop", wrap_negative_indices=False).reshape(store.shape)

    specs = (layout, (*batch, None), (*batch, None, heads, None), *[()] * len(layer))
    return layouts.per_device(write, (store, slots, values.astype(store.dtype), *layer), specs, layout)
