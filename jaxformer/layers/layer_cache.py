"""One layer's view of a cache, which attention takes as an argument."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer.kernels.products import heads_first
from jaxformer.sharding import layouts


class LayerCache:
    """`stores` is {"k": …, "v": …}: this layer's own, or with a `layer` index those of a whole scanned stack.

    It is made and drained inside the function that is checkpointed or scanned, so that no tracer leaks.
    """

    def __init__(self, stores: dict[str, Array], slots: Array, layer: Array | None) -> None:
        self.stores, self.slots, self.layer, self.uses = dict(stores), slots, layer, 0

    def extend(self, k: Array, v: Array) -> tuple[Array, Array]:
        """Add the new tokens' keys and values. Returns all that the cache then holds."""
        self.uses += 1
        return self._extend("k", k), self._extend("v", v)

    def _extend(self, name: str, new: Array) -> Array:
        heads, _, width = self.stores[name].shape[-3:]
        if new.shape[-2:] != (heads, width):
            raise ValueError(
                f"the cache holds {heads} key-value heads of {width}, as cfg says, but {name} has shape {new.shape}"
            )
        if self.layer is None:
            store = self.stores[name] = scatter(self.stores[name], self.slots, new)
        else:
            stacked = self.stores[name] = scatter(self.stores[name], self.slots, new, self.layer)
            store = jax.lax.dynamic_index_in_dim(stacked, self.layer, stacked.ndim - 4, keepdims=False)
        return heads_first(store).astype(new.dtype)


def scatter(store: Array, slots: Array, values: Array, *layer: Array) -> Array:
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
