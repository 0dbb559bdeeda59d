"""Dropout, which runs if and only if there is a key, and which key each part draws with.

A key gives the same dropout in every release, so none of the numbers or words below may change.
"""

import dataclasses
import numbers
import zlib
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks, layouts
from jaxformer.inputs.config import Config

# A block numbers one key for each sublayer, and one for what lies round it: its norm, its post slot and its dropout.
_OF_SUBLAYER = {"attention": 0, "ffn": 1, "cross_attention": 4}
_ROUND_SUBLAYER = {"attention": 2, "ffn": 3, "cross_attention": 5}


def dropout(x: Array, rate: Any, key: Array | None) -> Array:
    if isinstance(rate, numbers.Real) and checks.number("rate", rate, below=1.0) == 0:
        return x
    if key is None:
        return x
    draws = jax.random.uniform(key, x.shape, jnp.float32, out_sharding=layouts.sharding(layouts.spec(x), x))
    return jnp.where(draws >= rate, x / (1 - rate), 0).astype(x.dtype)


def embedding_rate(cfg: Config) -> float:
    return cfg.dropout if cfg.embedding_dropout is None else cfg.embedding_dropout


def split_key(key: Array | None, count: int) -> list[Array | None]:
    """Independent keys, or None for each."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def fold_in(key: Array | None, number: Any) -> Array | None:
    return None if key is None else jax.random.fold_in(key, number)


@dataclasses.dataclass
class Keys:
    """The keys of one call of a part. Parts inherit one, and tell theirs apart by their paths."""

    inherited: Array | None
    path: str = ""
    is_own: bool = False  # It was made for this part, whose first draw may use it as it is.
    draws: int = 0
    sublayer: str | None = None  # In a block, the one whose output the next dropout is for.

    def for_purpose(self, purpose: str) -> Array | None:
        return fold_in(self.inherited, zlib.crc32(f"{purpose} {self.path}".encode()) >> 1)

    def draw(self, purpose: str) -> Array | None:
        """A key that no other draw gets."""
        if self.sublayer is not None:
            number, self.sublayer = _ROUND_SUBLAYER[self.sublayer], None
            return self._numbered(number)
        self.draws += 1
        return self._own() if self.draws == 1 else fold_in(self.for_purpose(purpose), self.draws - 1)

    def for_slot_of_block(self, name: str, path: str) -> Self:
        sublayer = name.removesuffix("_norm").removesuffix("_post")
        if sublayer not in _OF_SUBLAYER or not path.endswith(name):  # Another slot, or a second call of this one.
            return type(self)(self.inherited, path)
        if name != sublayer:
            return type(self)(self._numbered(_ROUND_SUBLAYER[sublayer]), path)
        self.sublayer = name
        return type(self)(self._numbered(_OF_SUBLAYER[name]), path, is_own=True)

    def _own(self) -> Array | None:
        return self.inherited if self.is_own else self.for_purpose("dropout")

    def _numbered(self, number: int) -> Array | None:
        return split_key(self._own(), 4)[number] if number < 4 else fold_in(self._own(), number)
