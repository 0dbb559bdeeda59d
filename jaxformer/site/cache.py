"""The cache: what it holds, and how it is made, grown, emptied and rewound.

A layer's stores are a dict, whose arrays all lead with the batch axes:

- "k", "v" and "data" are those of its first call of `attend`, each [*batch, heads, slots, width]. Those of later
  calls are "k#2", "v#2" and so on.
- "keys every 4 in attention" is the pytree of keys of one call of `map_queries`, each array [*batch, 1, slots, width].
  It has one slot for every 4 tokens. Its layer also has a note, "holds 128", that says for how many tokens. Its empty
  slots hold ones, as its padding does, since a user's function may divide by a key's norm.
- A name that starts with "state" holds what one call of `previous`, a scan or `set_state` left, at any shape.
- Notes have the value None. "rolling" says that token i is in slot i modulo the number of slots. "rolls at 128" says
  that it will be so once the cache has grown to that many. "rounds" says that the user chose the keys' dtype.
- During a call, "context_k" and "context_v" are those of its cross-attention.

Scanned layers of one kind are a group that shares one dict, whose arrays have a layer axis after the batch axes. Each
looped layer is a group of its own. Other modules see a tuple of groups, through `stores_of` and `with_stores`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct
from jax import Array
from jaxtyping import ArrayLike

from jaxformer._core import checks, layouts, parts
from jaxformer._core.dtypes import at_least_float32
from jaxformer._core.parts import as_shapes
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.products import heads_first

Stores = dict[str, Any]
ROLLING = "rolling"
SHARES = "shares"  # Left by a dry run in a layer that shares keys with another, and so cannot roll.
ROLLS_AT = "rolls at "
ROUNDS = "rounds"
HOLDS = "holds "
MAPPED_KEYS = "keys every "
NO_TOKEN = -1
MOST_LENGTH = 2 * 10**9  # Of a row in which no layer keeps every token. With one more call, that still fits an int32.
_LEAST_GROWN = 256
LEAST_IDS = 4096  # They cost little, and each growth compiles again.


@parts.grown("remainders", "context", "outside", "tokens", "bidirectional")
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
        length: The number of tokens that each row has taken, `[*batch]`. It is -1 after a `rewind` that failed under
            `jit`.
        positions: The position of each stored token, `[*batch, slots]`, if the model uses ALiBi. Otherwise `None`.
        remainders: What must be added to `positions` to make them exact, since float32 cannot hold every integer above
            2²⁴. It has the same shape as `positions`, or is `None`.
        context: The context and its keys and values, from `cache_context`, or `None`.
        outside: The state of an embedding, a final norm or a head of your own, or `None`.
        tokens: The ids of each row's tokens, followed by -1, for `repetition_penalty` and n-gram bans. It is `None` in
            a cache that `init_cache` made without `keep_tokens=True`.
        bidirectional: Which stored tokens lie in bidirectional runs. It is `None` until a call has marked some.
    """

    layers: Any
    length: Array
    positions: Array | None = None
    remainders: Array | None = None
    context: Any = None
    outside: Any = None
    tokens: Array | None = None
    bidirectional: Array | None = None

    @property
    def max_len(self) -> int:
        """The most tokens that a row can take, which is two billion if no layer stores every token."""
        return next(map(slot_count, filter(keeps_every_token, _groups(self.layers))), MOST_LENGTH)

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
            n: An integer, or one integer for each row, `[*batch]`.

        Returns:
            A new cache, exactly as this one was before it took those tokens.

        Raises:
            ValueError: If `n` is negative, is more than a row's length, or would cut a bidirectional run. Under a JAX
                transform, that row's later outputs are NaN instead, until it is reset.
            ValueError: If a part keeps state, or a rolling layer
                has overwritten a token. Neither can be undone, so keep the earlier cache instead. Under a JAX
                transform, any rolling layer is refused.
        """
        known, n = checks.concrete(n), checks.integers("n", n)
        if n.shape not in ((), jnp.shape(self.length)):
            raise ValueError(f"n must be a scalar or have the batch shape {jnp.shape(self.length)}, got {n.shape}")
        _check_rewind(self, known, checks.concrete(self.length))
        shorter = _shortened(self.replace(context=None), n).replace(context=self.context)
        if (lengths := checks.concrete(shorter.length)) is not None and (lengths < 0).any():
            raise ValueError(
                "cannot rewind into a bidirectional run, because its earlier tokens have seen the later ones. "
                "Rewind to the start of the run"
            )
        return shorter

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.positions is not None and self.remainders is None:  # The first release stored none.
            vars(self)["remainders"] = self.positions * 0

    def __repr__(self) -> str:
        return as_shapes(self)


@jax.jit
def _emptied(cache: Cache, rows: Array) -> Cache:
    def empty_slots(name: str, x: Array) -> Array:
        return by_row(rows, jnp.full_like(x, _blank(name)), x)

    emptied = jax.tree.map(lambda x: by_row(rows, jnp.zeros_like(x), x), cache)
    layers = [_map_slots(empty_slots, stores) for stores in _groups(emptied.layers)]
    emptied = emptied.replace(layers=_like_layers(layers, cache))
    if cache.tokens is None:
        return emptied
    return emptied.replace(tokens=_cleared(emptied.tokens, -1, emptied.length, NO_TOKEN))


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
    length = cache.length - n.astype(jnp.int32)
    is_possible = (n >= 0) & (length >= 0) & (length <= cache.length)
    if (marks := cache.bidirectional) is not None:
        either_side = jnp.stack([length - 1, length], axis=-1) % marks.shape[-1]
        is_inside = (length > 0) & (length < cache.length)
        is_possible &= ~(is_inside & layouts.take_by_row(marks, either_side).all(axis=-1))
    return without_stale_slots(cache.replace(length=jnp.where(is_possible, length, -1)))


def without_stale_slots(cache: Cache) -> Cache:
    """Clears the slots past each row's length. A hidden key still gets a weight of 0, and it may be NaN."""
    length = cache.length

    def cleared(name: str, x: Array) -> Array:
        return _cleared(x, -2, length // _tokens_per_slot(name), _blank(name))

    layers = [_map_slots(cleared, stores) for stores in _groups(cache.layers)]
    cache = _map_records(lambda x: _cleared(x, -1, length), cache).replace(layers=_like_layers(layers, cache))
    return cache if cache.tokens is None else cache.replace(tokens=_cleared(cache.tokens, -1, length, NO_TOKEN))


def _cleared(x: Array, axis: int, filled: Array, blank: int = 0) -> Array:
    slots = jnp.arange(x.shape[axis], dtype=jnp.int32).reshape(-1, *[1] * (-axis - 1))
    ends = filled.reshape(filled.shape + (1,) * (x.ndim - filled.ndim))
    return jnp.where(layouts.like(slots, x) < layouts.like(ends, x), x, jnp.full((), blank, x.dtype))


def with_room(cache: Cache, needed: int, *, keeps_tokens: bool) -> Cache:
    """`cache`, grown if a row cannot take `needed` tokens. It grows to a power of two, so that few sizes occur."""
    context, cache = cache.context, cache.replace(context=None)
    room = 2 ** (checks.positive_int("the cache's length", needed, MOST_LENGTH) - 1).bit_length()
    if needed > cache.max_len:
        checks.positive_int("the cache's length", needed, checks.MOST_TOKENS)
        cache = _grown(cache, max(room, _LEAST_GROWN))
    # Ids are of use only if they are all there, so a cache that has taken tokens without them stays as it is.
    lacks_room = not np.asarray(cache.length).any() if cache.tokens is None else needed > cache.tokens.shape[-1]
    if keeps_tokens and lacks_room and needed <= checks.MOST_TOKENS:
        cache = cache.replace(tokens=_room_for_ids(cache.tokens, cache.length, max(room, LEAST_IDS)))
    return cache.replace(context=context)


@functools.partial(jax.jit, static_argnums=1)
def _grown(cache: Cache, room: int) -> Cache:
    def grown(stores: Stores) -> Stores:
        if not keeps_every_token(stores):
            return stores
        note = next((name for name in stores if name.startswith(ROLLS_AT)), None)
        slots = room if note is None else min(room, int(note.removeprefix(ROLLS_AT)))
        stores = _map_slots(
            lambda name, x: _padded(x, -2, slots_for(slots, _tokens_per_slot(name)), _blank(name)), stores
        )
        stores = {f"{HOLDS}{slots}" if name.startswith(HOLDS) else name: x for name, x in stores.items()}
        return stores if slots == room else {ROLLING if name == note else name: x for name, x in stores.items()}

    cache = cache.replace(layers=_like_layers(list(map(grown, _groups(cache.layers))), cache))
    return _map_records(lambda x: _padded(x, -1, _most_slots(_groups(cache.layers))), cache)


@functools.partial(jax.jit, static_argnums=2)
def _room_for_ids(tokens: Array | None, length: Array, room: int) -> Array:
    return _padded(_for_each_row(NO_TOKEN, length, 1) if tokens is None else tokens, -1, room, NO_TOKEN)


def _padded(x: Array, axis: int, slots: int, blank: int = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, slots - x.shape[axis])
    return jnp.pad(x, widths, constant_values=jnp.full((), blank, x.dtype))


def _for_each_row(blank: int, length: Array, slots: int, dtype: Any = jnp.int32) -> Array:
    return jnp.broadcast_to(jnp.full_like(length, blank, dtype)[..., None], (*length.shape, slots))


def with_ids(cache: Cache, room: int) -> Cache:
    """An empty `cache` that will keep the ids of its first `room` tokens."""
    return cache.replace(tokens=_for_each_row(NO_TOKEN, cache.length, room))


def with_marks(cache: Cache) -> Cache:
    """`cache`, with room to note which tokens are bidirectional."""
    if cache.bidirectional is not None:
        return cache
    return cache.replace(bidirectional=_for_each_row(False, cache.length, _most_slots(_groups(cache.layers)), bool))


def _most_slots(groups: Sequence[Stores]) -> int:
    return functools.reduce(jax.core.max_dim, map(slot_count, filter(has_keys, groups)), 1)


def _map_slots(fn: Callable[[str, Array], Array], stores: Stores) -> Stores:
    """`stores` with `fn(name, array)` in place of each array [..., slots, width]."""
    return {name: x if is_state(name) else jax.tree.map(functools.partial(fn, name), x) for name, x in stores.items()}


def _blank(name: str) -> int:
    return 1 if name.startswith(MAPPED_KEYS) else 0


def _tokens_per_slot(name: str) -> int:
    return int(name.removeprefix(MAPPED_KEYS).split()[0]) if name.startswith(MAPPED_KEYS) else 1


def slots_for(tokens: int, every: int) -> int:
    """The most keys that this many consecutive tokens can have, if one in `every` is kept."""
    return (tokens + every - 1) // every


def _map_records(fn: Callable[[Array], Array], cache: Cache) -> Cache:
    """The same for the arrays [*batch, slots], which have the most slots of any layer, and roll if that layer does."""
    names = ("positions", "remainders", "bidirectional")
    return cache.replace(**jax.tree.map(fn, {name: getattr(cache, name) for name in names}))


def wide_enough(cache: Cache, cfg: Config, dtype: Any) -> Cache:
    """`cache` in a dtype that holds activations of `dtype` exactly, unless the user chose a narrower one."""

    def widen(x: Array) -> Array:
        return x.astype(wider(x.dtype, dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x

    if is_dtype_chosen(cache, cfg):
        return cache
    return jax.tree.map(widen, cache.replace(context=None)).replace(context=cache.context)


def wider(first: Any, second: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(first, second)


def is_dtype_chosen(cache: Cache, cfg: Config) -> bool:
    """Whether the config or the user set the keys' dtype. Otherwise `init_cache` has taken that of the weights."""
    has_note = any(ROUNDS in stores for stores in _groups(cache.layers))
    return has_note or cfg.dtype is not None or dtype_of_keys(cache, cfg) != cfg.param_dtype


def is_state(name: str) -> bool:
    return name.startswith("state")


def slot_that_keeps(name: str) -> str:
    """That of the layer or the model. An entry's name ends with its part's path, except for attention's keys."""
    return name.rpartition(" in ")[2].partition(".")[0].partition("#")[0] if " in " in name else "attention"


def has_keys(stores: Stores) -> bool:
    return "k" in stores or _has_mapped_keys(stores)


def _has_mapped_keys(stores: Stores) -> bool:
    return any(name.startswith(MAPPED_KEYS) for name in stores)


def slot_count(stores: Stores) -> Any:
    """For how many tokens there is room. It is None where there are no keys."""
    if "k" in stores:
        return stores["k"].shape[-2]
    return next((int(name.removeprefix(HOLDS)) for name in stores if name.startswith(HOLDS)), None)


def ring_size(stores: Stores) -> int | None:
    return slot_count(stores) if ROLLING in stores else None


def keeps_every_token(stores: Stores) -> bool:
    return has_keys(stores) and ROLLING not in stores


def _groups(layers: Any) -> tuple[Stores, ...]:
    """Stored caches and exported programs hold a single group of scanned layers as the bare dict."""
    return (layers,) if isinstance(layers, dict) else tuple(layers)


def _like_layers(groups: Sequence[Stores], cache: Cache) -> Any:
    return groups[0] if isinstance(cache.layers, dict) else tuple(groups)


def stores_of(cache: Cache) -> tuple[Stores, ...]:
    """Each group's stores, with the context's keys and values among them, unless the cache has widened since."""
    if cache.context is None:
        return _groups(cache.layers)
    widths = [stores["k"].dtype.itemsize for stores in _groups(cache.layers) if "k" in stores]
    if any(x.dtype.itemsize < min(widths, default=0) for x in jax.tree.leaves(cache.context["layers"])):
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
    """Flax's msgpack. A stored cache keeps its own notes, and the records that it has."""
    stored = {"0": state.get("layers", {})} if isinstance(target.layers, dict) else state.get("layers", {})
    groups = []
    for index, stores in enumerate(_groups(target.layers)):
        notes = {name: None for name, x in stored.get(str(index), {}).items() if x is None}
        groups.append({name: x for name, x in stores.items() if x is not None} | notes)
    records = {name: state.get(name) for name in ("tokens", "bidirectional")}
    return parts.from_state(target.replace(layers=_like_layers(groups, target), **records), state)


serialization.register_serialization_state(Cache, parts.to_state, _from_state, override=True)


# The layers that share one dict of stores, and the shapes that one of those layers needs for one token.
Group = tuple[list[int], Stores]


def _has_alibi(cfg: Config) -> bool:
    return any(layer.positions == "alibi" for layer in period(cfg))


def _window(cfg: Config, layers: list[int], stores: Stores) -> int | None:
    """How many tokens these layers look back over, or None if they must keep them all."""
    kinds = period(cfg)
    configs = {kinds[index % len(kinds)] for index in layers}
    if SHARES in stores or any(layer.window is None for layer in configs):
        return None
    return max(layer.window or 0 for layer in configs)


def empty(
    cfg: Config, batch: tuple[int, ...], max_len: int, dtype: Any, groups: list[Group], outside: Any,
    *, rolling: bool = False, may_grow: bool = False, rounds: bool = False,
) -> Cache:  # fmt: skip
    """An empty cache. Only a window that is shorter than `max_len` rolls, until the cache grows."""

    def blank(name: str, x: Any, layer_axis: tuple[int, ...], slots: int) -> Array:
        shape = x.shape[len(batch) :]
        if not is_state(name):
            shape = (shape[0], slots_for(slots, _tokens_per_slot(name)), shape[2])
        is_key_or_value = name.partition("#")[0] in ("k", "v")
        return jnp.full((*batch, *layer_axis, *shape), _blank(name), dtype if is_key_or_value else x.dtype)

    def for_group(layers: list[int], shapes: Stores) -> Stores:
        window = _window(cfg, layers, shapes) if rolling and has_keys(shapes) else None
        slots, layer_axis = min(window or max_len, max_len), (len(layers),) if cfg.scan_layers else ()
        notes = {
            ROLLING: slots < max_len,
            f"{ROLLS_AT}{window}": may_grow and window is not None and slots == max_len,
            ROUNDS: rounds and "k" in shapes,
            f"{HOLDS}{slots}": _has_mapped_keys(shapes),
        }
        stores: Stores = {note: None for note, holds in notes.items() if holds}
        for name in shapes.keys() - {SHARES}:
            stores[name] = jax.tree.map(lambda x, name=name: blank(name, x, layer_axis, slots), shapes[name])
        return dict(sorted(stores.items()))

    def for_alibi() -> Array | None:
        return jnp.zeros((*batch, _most_slots(stores)), at_least_float32(dtype)) if _has_alibi(cfg) else None

    stores = tuple(for_group(*group) for group in groups)
    return Cache(
        layers=stores[0] if cfg.scan_layers and len(stores) == 1 else stores,
        length=jnp.zeros(batch, jnp.int32),
        positions=for_alibi(),
        remainders=for_alibi(),
        outside=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outside),
    )


def can_roll_for_ever(cfg: Config, groups: list[Group]) -> bool:
    return all(_window(cfg, *group) for group in groups if has_keys(group[1]))


def for_dry_run(cfg: Config, batch: tuple[int, ...], dtype: Any) -> Cache:
    """One with room for one token, and no entries."""
    return empty(cfg.replace(scan_layers=False), batch, 1, dtype, [([], {})] * cfg.num_layers, None)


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


def check_room(cache: Cache, shape: tuple[int, ...], keywords: Any, what: str, room: int | None = None) -> None:
    """Raise if a sequence is known to outgrow the cache, or else `room`, with the call's new tokens of `shape`."""
    checks.instance("cache", cache, Cache)
    room, filled = room or cache.max_len, checks.concrete(cache.length)
    new, reset = count_real(shape, keywords.get("mask")), checks.concrete(keywords.get("reset", False))
    if filled is None or new is None or reset is None or filled.shape != new.shape:
        return
    longest = filled + new
    if reset.any() and reset.shape in (shape, shape[-1:]):
        valid = getattr(keywords.get("mask"), "valid", None)
        is_real = np.broadcast_to(True if valid is None else np.asarray(valid) != 0, shape)
        ends = filled[..., None] + is_real.cumsum(axis=-1)
        longest = (ends - np.maximum.accumulate(np.where(reset, ends - is_real, 0), axis=-1)).max(axis=-1)
    elif reset.any():  # It is shared by some rows, or the shape checks will refuse it.
        return
    if (longest > room).any():
        row = np.argmax(longest)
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
        shape = (*batch, _most_slots(found))
        fits &= all(getattr(x, "shape", None) == shape for x in (cache.positions, cache.remainders))
    if not fits:
        raise ValueError(
            f"cache does not fit cfg and the input's batch shape {batch}. "
            f"Make it with init_cache, from the same cfg and batch shape. Got {cache!r}"
        )
    if mask is not None and (mask.segments is not None or mask.pairs is not None):
        raise ValueError(
            "decoding reads only mask.valid, mask.rule and mask.bidirectional. It cannot take mask.segments or "
            "mask.pairs, because they do not describe the tokens in the cache. To start a new sequence, give reset="
        )


def by_row(is_chosen: Array, chosen: Array, other: Array) -> Array:
    """`chosen` [*batch, …] in the rows where `is_chosen` [*batch], and `other` in the rest. It sets type and layout."""
    is_chosen = is_chosen.reshape(is_chosen.shape + (1,) * (chosen.ndim - is_chosen.ndim))
    return jnp.where(layouts.like(is_chosen, chosen), chosen, layouts.like(other.astype(chosen.dtype), chosen))
