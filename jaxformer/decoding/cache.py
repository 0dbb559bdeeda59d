"""The cache, and whether a call fits it. `site/entries.py` says what a layer's stores hold."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct
from jax import Array
from jaxtyping import ArrayLike

from jaxformer._core import checks, layouts, parts
from jaxformer._core.parts import as_shapes
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.masks import Mask
from jaxformer.models.stacked_layers import read_layers
from jaxformer.site.entries import ROLLING, Stores, by_row, is_state, ring_size, slot_count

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
        for stores in each_layer(self.layers):
            if "k" in stores and ROLLING not in stores:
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
    for size in filter(None, map(ring_size, each_layer(cache.layers))):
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
    return cache.replace(layers=map_layers(in_layer, cache.layers), positions=positions, remainders=remainders)


def each_layer(layers: Any) -> Sequence[Stores]:
    return [layers] if isinstance(layers, dict) else layers


def map_layers(fn: Callable[..., Stores], *layers: Any) -> Any:
    return fn(*layers) if isinstance(layers[0], dict) else tuple(map(fn, *layers))


def state_names(cache: Cache) -> list[str]:
    return [name for stores in (*each_layer(cache.layers), cache.outside or {}) for name in stores if is_state(name)]


def layer_groups(blocks: Any, cfg: Config) -> list[list[int]]:
    """The layers that share each dict of stores. Without `blocks`, scanned layers are taken to be alike."""
    if blocks is not None:
        return read_layers(blocks, cfg).groups
    return [list(range(cfg.num_layers))] if cfg.scan_layers else [[layer] for layer in range(cfg.num_layers)]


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

    def as_stored(stores: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in stores.items() if name != ROLLING or name in stored}

    stored, layers = state.get("layers", {}), target.layers
    if isinstance(layers, dict):
        layers = as_stored(layers, stored)
    else:
        layers = tuple(as_stored(stores, stored.get(str(index), {})) for index, stores in enumerate(layers))
    return parts.from_state(target.replace(layers=layers), state)


serialization.register_serialization_state(Cache, parts.to_state, _from_state, override=True)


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


def check_fit(cache: Cache, blocks: Any, cfg: Config, mask: Mask | None, batch: tuple[int, ...]) -> None:
    """Raise unless the call can be decoded with this cache at all. Each part then checks its own entries."""
    if not all(layer.causal for layer in period(cfg)):
        raise ValueError("decoding needs cfg.causal=True: otherwise earlier tokens would depend on later ones")
    is_one_for_all = isinstance(cache.layers, dict)
    groups, found = layer_groups(None if is_one_for_all else blocks, cfg), each_layer(cache.layers)
    fits = cache.length.shape == batch and len(found) == len(groups) and (cfg.scan_layers or not is_one_for_all)
    for layers, stores in zip(groups, found, strict=False):
        leading = (*batch, len(layers)) if cfg.scan_layers else batch
        fits &= all(x.shape[: len(leading)] == leading for x in jax.tree.leaves(stores))
        fits &= "k" not in stores or stores["k"].ndim == len(leading) + 3
        fits &= ROLLING in stores or slot_count(stores) in (None, cache.max_len)
    if any(layer.positions == "alibi" for layer in period(cfg)):
        fits &= all(
            jnp.shape(x) == (*batch, cache.max_len) for x in (cache.positions, cache.remainders) if x is not None
        )
        fits &= cache.positions is not None and cache.remainders is not None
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
