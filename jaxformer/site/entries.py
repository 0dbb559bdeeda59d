"""What one layer's parts keep in a cache: an entry for each call that keeps something, shaped by that call.

A layer's stores are a dict, whose arrays all lead with the batch axes:

- "k", "v" and "data" are those of its first call of `attend`, each [*batch, heads, slots, width]. Those of later
  calls are "k#2", "v#2" and so on.
- A name that starts with "state" holds what one call of `previous`, `scan` or `set_state` left, at any shape.
- "rolling" says that token i is in slot i modulo the number of slots. Its value is None.

Scanned layers share one dict, whose arrays have a layer axis after the batch axes.
"""

import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import layouts, unstable
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import as_shapes
from jaxformer.kernels.products import heads_first
from jaxformer.site.placement import Placement

Stores = dict[str, Any]
ROLLING = "rolling"
SHARES = "shares"  # Left by a dry run in a layer that shares keys with another, and so cannot roll.


def is_state(name: str) -> bool:
    return name.startswith("state")


def slot_count(stores: Stores) -> int | None:
    """None where there are no keys."""
    return stores["k"].shape[-2] if "k" in stores else None


def ring_size(stores: Stores) -> int | None:
    return slot_count(stores) if ROLLING in stores else None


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

    def extend(self, name: str, new: Any, who: str) -> None:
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

    def read(self, name: str, count: int | None = None) -> Any:
        """[*batch, count, heads, width]: the first slots of what `extend` wrote, or all of them."""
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
