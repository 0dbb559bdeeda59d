"""The cache: what it holds, where new tokens go in it, and what one layer's parts read and write there.

A layer's stores are a dict, whose arrays all lead with the batch axes:

- "k", "v" and "data" are those of its first call of `attend`, each [*batch, heads, slots, width]. Those of later
  calls are "k#2", "v#2" and so on.
- A name that starts with "state" holds what one call of `previous`, `scan` or `set_state` left, at any shape.
- "rolling" says that token i is in slot i modulo the number of slots. Its value is None.
- During a call, "context_k" and "context_v" are those of its cross-attention.

Scanned layers of one kind are a group that shares one dict, whose arrays have a layer axis after the batch axes. Each
looped layer is a group of its own. Other modules see a tuple of groups, through `stores_of` and `with_stores`.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct
from jax import Array, lax
from jaxtyping import ArrayLike

from jaxformer._core import checks, layouts, parts, unstable
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer._core.parts import as_shapes
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.products import heads_first

Stores = dict[str, Any]
ROLLING = "rolling"
SHARES = "shares"  # Left by a dry run in a layer that shares keys with another, and so cannot roll.
_NOWHERE = 2**30  # As a target it is dropped, and as a key's slot causality hides it.
_FEW_TOKENS = 8  # Attention for more goes by tiles, which skip empty slots by themselves.
_LEAST_GROWN = 256


@parts.grown("remainders", "context", "outside")
class Cache(struct.PyTreeNode):
    """The KV cache, which holds what a model needs to continue each row from its earlier tokens.

    It holds attention's keys and values, and the state of any recurrent or convolutional layers. Padding is not
    stored. Make one with `init_cache`, or take one from `generate` or `stream`. It is a pytree, and every array in it
    starts with the batch axes.

    Attributes:
        layers: A tuple with a dict for each layer. Attention stores `"k"` and `"v"`, each
            `[*batch, kv_heads, max_len, head_dim]`, and other parts add their own entries. With `scan_layers`, layers
            that are alike share one dict, whose arrays have a layer axis after the batch axes. If they are all alike,
            `layers` is that dict. A rolling layer's dict also has the key `"rolling"`, and stores token `i` at index
            `i` modulo its size.
        length: The number of tokens that each row has taken, `[*batch]`.
        positions: The position of each stored token, `[*batch, max_len]`, if the model uses ALiBi. Otherwise `None`.
        remainders: What must be added to `positions` to make them exact, since float32 cannot hold every integer above
            2²⁴. It has the same shape as `positions`, or is `None`.
        context: The context and its keys and values, from `cache_context`, or `None`.
        outside: The state of an embedding, a final norm or a head of your own, or `None`.
    """

    layers: Any
    length: Array
    positions: Array | None = None
    remainders: Array | None = None
    context: Any = None
    outside: Any = None

    @property
    def max_len(self) -> int:
        """The most tokens that a row can take, which is 2²⁶ if no layer stores every token."""
        for stores in _groups(self.layers):
            if keeps_every_token(stores):
                return stores["k"].shape[-2]
        return checks.MOST_TOKENS if self.positions is None else self.positions.shape[-1]

    def reset(self, rows: ArrayLike) -> Self:
        """Empty some rows, so that they start again as in a new cache.

        It works under `jit`, `scan` and `vmap`. The rows keep their context, if the cache has one.

        Args:
            rows: Booleans, `[*batch]`, which are `True` for the rows to empty.

        Returns:
            A new cache.

        Raises:
            ValueError: If `rows` is not boolean, or does not have the batch shape.
        """
        rows = jnp.asarray(rows)
        if rows.dtype != bool or rows.shape != jnp.shape(self.length):
            raise ValueError(
                f"rows must be booleans of the batch shape {jnp.shape(self.length)}, got {as_shapes(rows)}"
            )
        return _emptied(self.replace(context=None), rows).replace(context=self.context)

    def rewind(self, n: ArrayLike) -> Self:
        """Remove the last `n` tokens of each row.

        It works under `jit`, `scan` and `vmap`. The rows keep their context, if the cache has one.

        Args:
            n: An integer, or one integer for each row, `[*batch]`. Under a JAX transform it cannot be checked, so it is
                clipped to between 0 and the row's length.

        Returns:
            A new cache, exactly as this one was before it took those tokens.

        Raises:
            ValueError: If `n` is negative or more than a row's length. Also if a part keeps state, or a rolling layer
                has overwritten a token. Neither can be undone, so keep the earlier cache instead. Under a JAX
                transform, any rolling layer is refused.
        """
        known, n = checks.concrete(n), checks.integers("n", n)
        if n.shape not in ((), jnp.shape(self.length)):
            raise ValueError(f"n must be a scalar or have the batch shape {jnp.shape(self.length)}, got {n.shape}")
        _check_rewind(self, known, checks.concrete(self.length))
        return _shortened(self.replace(context=None), n).replace(context=self.context)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.positions is not None and self.remainders is None:  # The first release stored none.
            vars(self)["remainders"] = self.positions * 0

    def __repr__(self) -> str:
        return as_shapes(self)


@jax.jit
def _emptied(cache: Cache, rows: Array) -> Cache:
    return jax.tree.map(lambda x: by_row(rows, jnp.zeros_like(x), x), cache)


def _check_rewind(cache: Cache, n: np.ndarray | None, length: np.ndarray | None) -> None:
    if n is not None and ((n < 0).any() or (length is not None and (n > length).any())):
        raise ValueError(f"n must lie between 0 and each row's length, got {n} for lengths {length}")
    if n is not None and not n.any():
        return
    advice = "Keep the cache from before those tokens instead"
    if names := state_names(cache):
        raise ValueError(
            f"cannot rewind a model with recurrent or convolutional layers, because the cache holds only their "
            f"latest state, such as the {names[0]}. {advice}"
        )
    for size in filter(None, map(ring_size, _groups(cache.layers))):
        if n is None or length is None or ((n > 0) & (length > size)).any():
            raise ValueError(
                f"cannot rewind a rolling layer: it stores only {size} tokens, so it may have overwritten older ones. "
                f"{advice}, or start from a cache that init_cache makes with rolling=False"
            )


@jax.jit
def _shortened(cache: Cache, n: Array) -> Cache:
    length = cache.length - jnp.clip(n.astype(jnp.int32), 0, cache.length)

    def without_later_slots(x: Array, axis: int) -> Array:
        """A hidden key still gets a weight of 0, so what was there must go: it may be NaN."""
        slots = jnp.arange(x.shape[axis], dtype=jnp.int32).reshape(-1, *[1] * (-axis - 1))
        ends = length.reshape(length.shape + (1,) * (x.ndim - length.ndim))
        return jnp.where(layouts.like(slots, x) < layouts.like(ends, x), x, jnp.zeros((), x.dtype))

    return _map_slots(without_later_slots, cache, also_rolling=True).replace(length=length)


def with_room(cache: Cache, needed: int) -> Cache:
    """`cache`, grown if a row cannot take `needed` tokens. It grows to a power of two, so that few sizes occur."""
    if needed <= cache.max_len:
        return cache
    needed = checks.positive_int("the cache's length", needed, checks.MOST_TOKENS)
    room = max(_LEAST_GROWN, 2 ** (needed - 1).bit_length())
    return _grown(cache.replace(context=None), room - cache.max_len).replace(context=cache.context)


@functools.partial(jax.jit, static_argnums=1)
def _grown(cache: Cache, slots: int) -> Cache:
    def with_more_slots(x: Array, axis: int) -> Array:
        widths = [(0, 0)] * x.ndim
        widths[axis] = (0, slots)
        return jnp.pad(x, widths)

    return _map_slots(with_more_slots, cache, also_rolling=False)


def _map_slots(fn: Callable[[Array, int], Array], cache: Cache, *, also_rolling: bool) -> Cache:
    """`cache` with `fn(array, axis)` in place of each array that has an axis of slots."""

    def in_layer(stores: Stores) -> Stores:
        if ROLLING in stores and not also_rolling:
            return stores
        by_slot = {name: entry for name, entry in stores.items() if not is_state(name)}
        return stores | jax.tree.map(lambda x: fn(x, -2), by_slot)

    positions, remainders = jax.tree.map(lambda x: fn(x, -1), (cache.positions, cache.remainders))
    layers = _like_layers([in_layer(stores) for stores in _groups(cache.layers)], cache)
    return cache.replace(layers=layers, positions=positions, remainders=remainders)


def is_state(name: str) -> bool:
    return name.startswith("state")


def slot_count(stores: Stores) -> int | None:
    """None where there are no keys."""
    return stores["k"].shape[-2] if "k" in stores else None


def ring_size(stores: Stores) -> int | None:
    return slot_count(stores) if ROLLING in stores else None


def keeps_every_token(stores: Stores) -> bool:
    return "k" in stores and ROLLING not in stores


def _groups(layers: Any) -> tuple[Stores, ...]:
    """Stored caches and exported programs hold a single group of scanned layers as the bare dict."""
    return (layers,) if isinstance(layers, dict) else tuple(layers)


def _like_layers(groups: Sequence[Stores], cache: Cache) -> Any:
    return groups[0] if isinstance(cache.layers, dict) else tuple(groups)


def stores_of(cache: Cache) -> tuple[Stores, ...]:
    """Each group's stores, with the context's keys and values among them."""
    if cache.context is None:
        return _groups(cache.layers)
    return tuple(map(operator.or_, _groups(cache.layers), _groups(cache.context["layers"])))


def with_stores(cache: Cache, groups: Sequence[Stores]) -> Cache:
    """The inverse of `stores_of`. The context's entries never change."""
    own = [{name: new[name] for name in old} for old, new in zip(_groups(cache.layers), groups, strict=True)]
    return cache.replace(layers=_like_layers(own, cache))


def layer_groups(cache: Cache, kinds: list[list[int]]) -> list[list[int]]:
    """The layers in each group, given those of each kind. A cache that was made without params has one for all."""
    return [sorted(itertools.chain(*kinds))] if isinstance(cache.layers, dict) else kinds


def dtype_of_keys(cache: Cache, cfg: Config) -> Any:
    return next((stores["k"].dtype for stores in _groups(cache.layers) if "k" in stores), cfg.param_dtype)


def state_names(cache: Cache) -> list[str]:
    return [name for stores in (*_groups(cache.layers), cache.outside or {}) for name in stores if is_state(name)]


def merged(layers: Sequence[Stores]) -> Stores:
    """Every entry that any of these layers has, for the one dict that they will share."""
    stores: Stores = {}
    for layer in layers:
        for name, entry in layer.items():
            if jax.tree.map(jnp.shape, stores.setdefault(name, entry)) != jax.tree.map(jnp.shape, entry):
                raise ValueError(
                    f"scanned layers share a cache's arrays, but they differ in {name!r}: {as_shapes(stores[name])} "
                    f"and {as_shapes(entry)}. If their weights differ in shape, give init_cache params=. "
                    f"Otherwise use scan_layers=False"
                )
    return stores


def _from_state(target: Cache, state: dict[str, Any]) -> Cache:
    """Flax's msgpack. A stored layer that does not roll is read as it is, even if the target's layer rolls."""
    stored = {"0": state.get("layers", {})} if isinstance(target.layers, dict) else state.get("layers", {})
    groups = [
        {name: x for name, x in stores.items() if name != ROLLING or name in stored.get(str(index), {})}
        for index, stores in enumerate(_groups(target.layers))
    ]
    return parts.from_state(target.replace(layers=_like_layers(groups, target)), state)


serialization.register_serialization_state(Cache, parts.to_state, _from_state, override=True)


# The layers that share one dict of stores, and the shapes that one of those layers needs for one token.
Group = tuple[list[int], Stores]


def _has_alibi(cfg: Config) -> bool:
    return any(layer.positions == "alibi" for layer in period(cfg))


def _window(cfg: Config, layers: list[int], stores: Stores) -> int | None:
    """How many tokens these layers look back over, or None if they must keep them all."""
    kinds = period(cfg)
    configs = {kinds[index % len(kinds)] for index in layers}
    if SHARES in stores or any(layer.window is None or layer.positions == "alibi" for layer in configs):
        return None
    return max(layer.window or 0 for layer in configs)


def empty(
    cfg: Config, batch: tuple[int, ...], max_len: int, dtype: Any, rolling: bool, groups: list[Group], outside: Any
) -> Cache:
    """A cache of zeros. Only a window that is shorter than `max_len` rolls."""

    def zeros(name: str, x: Any, layer_axis: tuple[int, ...], slots: int) -> Array:
        shape = x.shape[len(batch) :]
        if not is_state(name):
            shape = (shape[0], slots, shape[2])
        is_key_or_value = name.partition("#")[0] in ("k", "v")
        return jnp.zeros((*batch, *layer_axis, *shape), dtype if is_key_or_value else x.dtype)

    def for_group(layers: list[int], shapes: Stores) -> Stores:
        window = _window(cfg, layers, shapes) if rolling and "k" in shapes else None
        slots, layer_axis = min(window or max_len, max_len), (len(layers),) if cfg.scan_layers else ()
        stores: Stores = {ROLLING: None} if slots < max_len else {}
        for name in shapes.keys() - {SHARES}:
            stores[name] = jax.tree.map(lambda x, name=name: zeros(name, x, layer_axis, slots), shapes[name])
        return dict(sorted(stores.items()))

    def for_alibi() -> Array | None:
        return jnp.zeros((*batch, max_len), at_least_float32(dtype)) if _has_alibi(cfg) else None

    stores = tuple(for_group(*group) for group in groups)
    return Cache(
        layers=stores[0] if cfg.scan_layers and len(stores) == 1 else stores,
        length=jnp.zeros(batch, jnp.int32),
        positions=for_alibi(),
        remainders=for_alibi(),
        outside=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outside),
    )


def can_roll_for_ever(cfg: Config, groups: list[Group]) -> bool:
    return not _has_alibi(cfg) and all(_window(cfg, *group) for group in groups if "k" in group[1])


def for_dry_run(cfg: Config, batch: tuple[int, ...], dtype: Any) -> Cache:
    """One with room for one token, and no entries."""
    return empty(cfg.replace(scan_layers=False), batch, 1, dtype, False, [([], {})] * cfg.num_layers, None)


def context_layers(cache: Cache, by_layer: list[Any], kinds: list[list[int]] | None) -> Any:
    """Each layer's keys and values of a context, or None, laid out for this cache."""
    groups = [
        {} if kv is None else {"context_k": heads_first(kv[0]), "context_v": heads_first(kv[1])} for kv in by_layer
    ]

    def stacked(layers: list[Stores]) -> Stores:
        zeros = jax.tree.map(jnp.zeros_like, merged(layers))  # For layers that have none, and never read them.
        return jax.tree.map(lambda *xs: jnp.stack(xs, cache.length.ndim), *[zeros | layer for layer in layers])

    if kinds is not None:
        groups = [stacked([groups[index] for index in group]) for group in layer_groups(cache, kinds)]
    return _like_layers(groups, cache)


def count_real(shape: tuple[int, ...], mask: Mask | None) -> np.ndarray | None:
    """The number of real tokens in each row, where that is known before tracing."""
    valid = checks.concrete(True if mask is None or mask.valid is None else mask.valid)
    if valid is None or not shape or not all(isinstance(size, int) for size in shape):
        return None
    fits = checks.broadcasts((1,) * (len(shape) - valid.ndim) + valid.shape, shape)
    return np.broadcast_to(valid != 0, shape).sum(axis=-1) if fits else None


def check_room(cache: Cache, shape: tuple[int, ...], mask: Mask | None, what: str, room: int | None = None) -> None:
    checks.instance("cache", cache, Cache)
    room, filled, new = room or cache.max_len, checks.concrete(cache.length), count_real(shape, mask)
    if filled is not None and new is not None and filled.shape == new.shape and (filled + new > room).any():
        row = np.argmax(filled + new)
        raise ValueError(
            f"overflow: {what} holds max_len={room} tokens, "
            f"but a row has {filled.flat[row]} and {new.flat[row]} more were given"
        )


def check_fit(cache: Cache, kinds: list[list[int]], cfg: Config, mask: Mask | None, batch: tuple[int, ...]) -> None:
    """Raise unless the call can be decoded with this cache at all. Each part then checks its own entries."""
    if not all(layer.causal for layer in period(cfg)):
        raise ValueError("decoding needs cfg.causal=True: otherwise earlier tokens would depend on later ones")
    groups, found = layer_groups(cache, kinds), _groups(cache.layers)
    fits = cache.length.shape == batch and len(found) == len(groups)
    fits &= cfg.scan_layers or not isinstance(cache.layers, dict)
    for layers, stores in zip(groups, found, strict=False):
        leading = (*batch, len(layers)) if cfg.scan_layers else batch
        fits &= all(x.shape[: len(leading)] == leading for x in jax.tree.leaves(stores))
        fits &= "k" not in stores or stores["k"].ndim == len(leading) + 3
        fits &= ROLLING in stores or slot_count(stores) in (None, cache.max_len)
    if _has_alibi(cfg):
        fits &= all(getattr(x, "shape", None) == (*batch, cache.max_len) for x in (cache.positions, cache.remainders))
    if not fits:
        raise ValueError(
            f"cache does not fit cfg and the input's batch shape {batch}. "
            f"Make it with init_cache, from the same cfg and batch shape. Got {cache!r}"
        )
    if mask is not None and (mask.segments is not None or mask.pairs is not None):
        raise ValueError(
            "decoding reads only mask.valid, mask.rule and mask.bidirectional. It cannot take mask.segments or "
            "mask.pairs, because they do not describe the tokens in the cache"
        )


class StoredPositions(NamedTuple):
    """What ALiBi needs under a cache, which holds each position as a sum of two floats."""

    queries: Array
    query_remainders: Array
    keys: Array
    key_remainders: Array


@dataclasses.dataclass(frozen=True)
class Placement:
    """The new tokens of one call. A token's number is that of the real tokens before it in its row."""

    numbers: Array  # [*batch, T]
    is_kept: Array  # Whether each is real, and its row has room.
    before: Array  # [*batch, 1]: each row's tokens before these, and with them.
    after: Array
    into_empty: bool  # `before` is known to be 0.

    targets: Array  # [*batch, T]: the slots that they are written to. Those past the end are dropped.
    keys: int  # How many slots attention reads, from the first on.
    filled: Array | None = None  # The most slots that any row has filled, where the others hold nothing.
    first: Array | int = 0  # The number of the token in slot 0 of what attention reads.
    key_slots: Array | None = None  # [*batch, keys], where they are not 0, 1, 2, …
    stored_positions: StoredPositions | None = None

    # A rolling store that takes several tokens would overwrite keys that the first of them still see. So attention
    # reads a copy: the store's slots in the order `oldest_first`, with the new tokens written at `copy_targets`.
    oldest_first: Array | None = None
    copy_targets: Array | None = None

    @classmethod
    def in_order(cls, numbers: Array, is_real: Array, length: Array, room: int, into_empty: bool) -> Self:
        """In stores that keep every token, in the slot of its number. A row that would overflow keeps none."""
        count = is_real.sum(axis=-1, keepdims=True, dtype=jnp.int32)
        before = length[..., None]
        fits = before + count <= room
        after, is_kept = before + count * fits.astype(jnp.int32), is_real & fits
        new = numbers.shape[-1]
        keys, filled = room, None
        if into_empty and isinstance(new, int) and isinstance(room, int):
            keys = min(new, room)
        elif isinstance(new, int) and new <= _FEW_TOKENS:
            filled = after.max(initial=0)
        return cls(numbers, is_kept, before, after, into_empty, jnp.where(is_kept, numbers, _NOWHERE), keys, filled)

    def in_ring(self, size: int, *, needs_order: bool) -> Self:
        """The same tokens in stores that keep the last `size`, each in the slot of its number modulo `size`."""
        new = self.numbers.shape[-1]
        targets = jnp.where(self.is_kept & (self.numbers >= self.after - size), self.numbers % size, _NOWHERE)
        ring = dataclasses.replace(self, targets=targets, filled=None)
        if self.into_empty:
            return dataclasses.replace(ring, keys=new, copy_targets=self.targets)
        slots = jnp.arange(size, dtype=jnp.int32).reshape(*[1] * (targets.ndim - 1), size)
        slots = layouts.place(slots, (), targets)
        if new == 1 and not needs_order:
            held = self.after - 1 - (self.after - 1 - slots) % size
            key_slots = jnp.where(held < 0, _NOWHERE, held)
            return dataclasses.replace(ring, keys=size, filled=self.after.max(initial=0), key_slots=key_slots)
        first = jnp.maximum(self.before - size, 0)
        in_copy = jnp.where(self.is_kept, self.numbers - first, _NOWHERE)
        order = (first + slots) % size
        return dataclasses.replace(ring, keys=size + new, first=first, oldest_first=order, copy_targets=in_copy)


def place(cache: Cache, tokens: Array, mask: Mask | None, into_empty: bool) -> tuple[Placement, Array]:
    """Where `tokens` [*batch, length] go, and which rows they would overflow."""
    mask = masks.read(mask, tokens.shape)
    numbers = layouts.like(cache.length[..., None] + masks.count_positions(mask, tokens.shape), tokens)
    is_real = jnp.ones_like(numbers, bool)
    if mask.valid is not None:
        is_real &= mask.valid
    placement = Placement.in_order(numbers, is_real, cache.length, cache.max_len, into_empty)
    return placement, (is_real & ~placement.is_kept).any(axis=-1)


def keep_positions(cache: Cache, positions: Array, targets: Array) -> tuple[Cache, StoredPositions | None]:
    """For ALiBi: the cache with the new positions in it, and all the positions as it holds them."""

    def stored(store: Any, values: Array) -> Any:
        return scatter(store[..., None, :, None], targets, values[..., None, None])[..., 0, :, 0]

    if cache.positions is None or cache.remainders is None:
        return cache, None
    positions = positions + jnp.zeros_like(targets, positions.dtype)
    if jnp.issubdtype(positions.dtype, jnp.integer):
        # Its top 24 bits always fit. Rounding them up could overflow, so they are cut instead.
        spare_bits = jnp.maximum(jnp.iinfo(positions.dtype).bits - 24 - lax.clz(abs(positions)), 0)
        remainders = positions & ((1 << spare_bits) - 1)
    else:
        remainders = positions - positions.astype(cache.positions.dtype).astype(positions.dtype)
    rounded, remainders = (x.astype(cache.positions.dtype) for x in (positions - remainders, remainders))
    of_keys = stored(cache.positions, rounded), stored(cache.remainders, remainders)
    return cache.replace(positions=of_keys[0], remainders=of_keys[1]), StoredPositions(rounded, remainders, *of_keys)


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
        size = ring_size(self.stores)
        if size is not None and (cfg.window is None or cfg.window > size or cfg.positions == "alibi"):
            self.refuse(f"it is a rolling cache that keeps only the last {size} tokens of a layer that needs more")
        for name, x in new.items():
            self._extend(name + suffix, x, who)
        return lambda name, count: self._read(name + suffix, self.placement.keys if count is None else count)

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
            return by_row(self.placement.before[..., 0] == 0, init, store)

        return jax.tree.map(of_this_layer, self.stores[name], init)

    def set_state(self, name: str, value: Any, who: str) -> None:
        """A row that takes no token, because it overflows or has only padding, keeps the state that it had."""
        self._need(name, value, who)
        takes_tokens = (self.placement.after > self.placement.before)[..., 0]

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
        """A copy of a rolling store, oldest token first, followed by the new tokens."""
        copy = jnp.zeros_like(heads_first(new), store.dtype)
        if (order := self.placement.oldest_first) is not None:
            room = layouts.place(copy, layouts.spec(copy)[:-2])
            old = layouts.like(self._first_slots(store, None), room)
            old = jnp.take_along_axis(old, layouts.like(order[..., None, :, None], old), -2, mode="promise_in_bounds")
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


def by_row(is_chosen: Array, chosen: Array, other: Array) -> Array:
    """`chosen` [*batch, …] in the rows where `is_chosen` [*batch], and `other` in the rest. It sets type and layout."""
    is_chosen = is_chosen.reshape(is_chosen.shape + (1,) * (chosen.ndim - is_chosen.ndim))
    return jnp.where(layouts.like(is_chosen, chosen), chosen, layouts.like(other.astype(chosen.dtype), chosen))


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
            slots, values = jnp.concatenate([slots, slots + store.shape[-2]], axis=-1), jnp.repeat(values, 2, axis=-3)
        flat = store.reshape(rows, *store.shape[len(batch) :])
        slots, values = slots.reshape(rows, slots.shape[-1]), values.reshape(rows, *values.shape[-3:])
        at = flat.at[(jnp.arange(rows, dtype=jnp.int32)[:, None], *layer, slice(None), slots)]
        return at.set(values, mode="drop", wrap_negative_indices=False).reshape(store.shape)

    specs = (layout, (*batch, None), (*batch, None, heads, None), *[()] * len(layer))
    return layouts.per_device(write, (store, slots, values.astype(store.dtype), *layer), specs, layout)
