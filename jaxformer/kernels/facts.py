"""The one record from which every kernel makes any tile's mask, bias and dropout."""

import functools
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer import checks, masks
from jaxformer.masks import Mask


def _static(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


class Facts(struct.PyTreeNode):
    """What attention needs to know about its tokens.

    Every array broadcasts against the scores [*batch, heads, T, S] and has that rank: a fact about queries ends in
    [T, 1], one about keys in [1, S]. So slicing each array like a tile of scores gives that tile's facts.
    """

    query_slot: Array
    key_slot: Array
    valid: Array | None = None
    query_segment: Array | None = None
    key_segment: Array | None = None
    pairs: Array | None = None
    bias: Array | None = None
    slopes: Array | None = None  # ALiBi's, with the two positions below
    query_position: Array | None = None
    key_position: Array | None = None
    query_seed: Array | None = None  # dropout's
    key_seed: Array | None = None
    scale: float = _static(1.0)
    causal: bool = _static(False)
    window: int | None = _static(None)
    dropout: float = _static(0.0)
    cached: bool = _static(False)  # Query slots are known only at run time; otherwise they are the last T.
    ignores_padded_queries: bool = _static(False)  # T = S, and the caller discards the rows that are not valid.
    cross_segments: bool = _static(False)  # The queries' segments are not simply those of the last T keys.

    def allowed(self) -> Array | None:
        """Whether each query may see each key; None if all may."""
        rules = [rule for rule in (self.valid, self.pairs) if rule is not None]
        if self.causal:
            rules.append(self.key_slot <= self.query_slot)
        if self.window is not None:
            rules.append(jnp.abs(self.query_slot - self.key_slot) < min(self.window, 2**31 - 1))
        if self.query_segment is not None and self.key_segment is not None:
            rules.append(self.query_segment == self.key_segment)
        return functools.reduce(operator.and_, rules) if rules else None

    def offsets(self, dtype: Any) -> Array | None:
        """What is added to the scores: the bias and ALiBi's -slope · distance."""
        terms = [] if self.bias is None else [self.bias.astype(dtype)]
        if self.slopes is not None and self.query_position is not None and self.key_position is not None:
            terms.append(-self.slopes.astype(dtype) * jnp.abs(self.query_position - self.key_position).astype(dtype))
        return functools.reduce(operator.add, terms) if terms else None

    def scores(self, products: Array) -> Array:
        """What softmax takes, from the products Q Kᵀ: scaled, offset, and -inf where a key is hidden."""
        scores, offsets, allowed = products * self.scale, self.offsets(products.dtype), self.allowed()
        scores = scores if offsets is None else scores + offsets
        return scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)

    def drop(self, weights: Array) -> Array:
        """Dropout as a hash of a random word per query and one per key, so that any tiling drops the same weights."""
        if self.query_seed is None or self.key_seed is None:
            return weights
        bits = self.query_seed ^ self.key_seed
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser
            bits = (bits ^ (bits >> shift)) * jnp.uint32(multiplier)
        return jnp.where(bits >= jnp.uint32(int(self.dropout * 2**32)), weights / (1 - self.dropout), 0)

    def seeded(self, key: Array | None, q: Array) -> Self:
        """These facts with dropout switched on by `key`, for queries `q` [*batch, T, heads, head_dim]."""
        if key is None or not self.dropout:
            return self
        *batch, length, heads, _ = q.shape
        words = jax.random.bits(key, (*batch, heads, length + self.key_slot.shape[-1]), jnp.uint32)
        return self.replace(query_seed=words[..., :length, None], key_seed=words[..., None, length:])

    @property
    def has_offsets(self) -> bool:
        return self.bias is not None or self.slopes is not None


def of_queries(x: Array) -> Array:
    """[*batch, T] as a fact about queries."""
    return x[..., None, :, None]


def of_keys(x: Array) -> Array:
    """[*batch, S] as a fact about keys."""
    return x[..., None, None, :]


def gather_facts(shape: tuple[int, ...], mask: Mask, bias: Any = None, **settings: Any) -> Facts:
    """The facts for scores of `shape` = (*batch, heads, T, S), given a mask from `masks.read` for the keys."""
    *batch, _, queries, keys = shape
    if queries == 0 or keys == 0:
        raise ValueError(f"attention needs a length of at least 1, got {queries} queries and {keys} keys")
    ones = (1,) * len(batch)
    facts = Facts(
        query_slot=of_queries((jnp.arange(queries, dtype=jnp.int32) + (keys - queries)).reshape(*ones, queries)),
        key_slot=of_keys(jnp.arange(keys, dtype=jnp.int32).reshape(*ones, keys)),
        valid=None if mask.valid is None else of_keys(mask.valid),
        pairs=None if mask.pairs is None else masks.per_pair("pairs", mask.pairs, shape),
        bias=None if bias is None else masks.per_pair("bias", checks.floats("bias", bias), shape),
        **settings,
    )
    if mask.segments is None:
        return facts
    if isinstance(queries, int) and queries > keys:
        raise ValueError(f"mask.segments covers {keys} keys, so it cannot describe {queries} queries")
    starts = masks.segment_starts(mask.segments)
    return facts.replace(query_segment=of_queries(starts[..., keys - queries :]), key_segment=of_keys(starts))
