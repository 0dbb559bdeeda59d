"""Where new tokens go in a cache, and which token each key that their attention reads belongs to."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxformer._core import layouts

_NOWHERE = 2**30  # As a target it is dropped, and as a key's slot causality hides it.
_FEW_TOKENS = 8  # Attention for more goes by tiles, which skip empty slots by themselves.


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
