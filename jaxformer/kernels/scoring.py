"""The one record from which every kernel makes any tile's mask, bias and dropout."""

import dataclasses
import functools
import math
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxformer._core import checks, layouts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.inputs import masks
from jaxformer.inputs.masks import Mask
from jaxformer.kernels import functions
from jaxformer.kernels.functions import At, UserFunction

_HIDING_GAP = 1000.0  # A bias hides a key if it lies this far below the highest in its row. Users write 1e4 or more.


def _array(feature: str | None) -> Any:
    return struct.field(default=None, metadata={"feature": feature})


def _static(default: Any, feature: str | None) -> Any:
    return struct.field(pytree_node=False, default=default, metadata={"feature": feature})


class Scoring(struct.PyTreeNode):
    """All that lies between the products Q Kᵀ and the attention weights.

    Every array broadcasts against the scores [*batch, heads, T, S] and has that rank: one about queries ends in
    [T, 1], one about keys in [1, S]. So slicing each array like a tile of scores gives that tile's scoring. Any
    further axes are an array's own, and are never cut.

    Each field names the feature that it belongs to. A kernel lists the features that it supports, so it refuses a
    new field until it has been taught it.
    """

    query_slot: Array = struct.field(metadata={"feature": None})
    key_slot: Array = struct.field(metadata={"feature": None})
    valid: Array | None = _array("padding")
    query_segment: Array | None = _array("packing")
    key_segment: Array | None = _array("packing")
    query_place: Array | None = _array("a window over padding")  # Slots, less the padding between real tokens.
    key_place: Array | None = _array("a window over padding")
    last_seen: Array | None = _array("bidirectional runs")  # The slot up to which causality lets each query see.
    pairs: Array | None = _array("pairs")
    bias: Array | None = _array("bias")
    slopes: Array | None = _array("ALiBi")
    query_position: Array | None = _array("ALiBi")
    key_position: Array | None = _array("ALiBi")
    query_remainder: Array | None = _array("ALiBi")  # A cache holds each position as a sum of two floats.
    key_remainder: Array | None = _array("ALiBi")
    query_seed: Array | None = _array("attention dropout")
    key_seed: Array | None = _array("attention dropout")
    # How many slots of a cache each row had filled. Without a cache, the queries' slots are the last T.
    filled: Array | None = _array("cache")
    at: At | None = _array(None)  # For users' functions.
    score_functions: tuple[UserFunction, ...] | None = _array("score functions")
    query_valid: Array | None = _array("score functions")  # A padded query's position may be none that it expects.
    query_data: Any = _array("score functions")  # Pytrees of arrays, which the functions read from `at`.
    key_data: Any = _array("score functions")
    rule: UserFunction | None = _array("mask rules")
    rule_sparsity: functions.Sparsity | None = _array("mask rules")
    scale: float = _static(1.0, None)
    cap: float | None = _static(None, "soft capping")
    causal: bool = _static(False, "causality")
    window: int | None = _static(None, "window")
    dropout: float = _static(0.0, None)  # The rate, which acts once there are seeds.
    ignores_padded_queries: bool = _static(False, None)  # T = S, and the caller discards rows that are not valid.
    starts_empty: bool = _static(False, "cache")  # `filled` is known to be zero.
    cross_segments: bool = _static(False, "packing")  # The queries' segments are not those of the last T keys.
    split_over: tuple[str, ...] | None = _static(None, "split sequences")  # The mesh axes that share out the queries.

    def features(self) -> set[str]:
        """The features that this call uses."""
        used = [field for field in dataclasses.fields(self) if getattr(self, field.name) is not field.default]
        return {field.metadata.get("feature", field.name) for field in used} - {None}

    @property
    def cached(self) -> bool:
        return self.filled is not None

    @property
    def causal_limit(self) -> Array:
        return self.query_slot if self.last_seen is None else self.last_seen

    @property
    def places(self) -> tuple[Array, Array]:
        """Those of the queries and of the keys, between which a window measures."""
        if self.query_place is None or self.key_place is None:
            return self.query_slot, self.key_slot
        return self.query_place, self.key_place

    def allowed(self) -> Array | None:
        """Whether each query may see each key; None if all may."""
        rules = [rule for rule in (self.valid, self.query_valid, self.pairs) if rule is not None]
        if self.causal:
            rules.append(self.key_slot <= self.causal_limit)
        if self.window is not None:
            query_place, key_place = self.places
            rules.append(jnp.abs(query_place - key_place) < min(self.window, 2**31 - 1))
        if self.query_segment is not None and self.key_segment is not None:
            rules.append(self.query_segment == self.key_segment)
        if self.rule is not None:
            rules.append(self.rule(self.at) & jnp.ones_like(self.key_slot, bool))
        return functools.reduce(operator.and_, rules) if rules else None

    def seen(self) -> Array:
        """Whether each query may see each key, and the bias leaves it any weight."""
        is_seen, allowed = jnp.ones_like(self.query_slot, bool), self.allowed()
        if allowed is not None:
            is_seen &= allowed
        if self.bias is None:
            return is_seen
        bias = jnp.where(is_seen, widened(self.bias), -jnp.inf)
        peak = bias.max(axis=-1, keepdims=True, initial=jnp.finfo(bias.dtype).min)
        return is_seen & (bias - peak > -_HIDING_GAP)

    def count_visible(self, every: int = 1) -> np.ndarray:
        """How many keys each query sees in a row with no padding, if one key in `every` is kept."""
        if by_value := self.features() & {"packing", "bidirectional runs", "pairs", "mask rules", "cache"}:
            raise ValueError(f"cost cannot count attention with {by_value.pop()}, where values say what is visible")
        queries, keys = self.query_slot.shape[-2], self.key_slot.shape[-1]
        slots, reach = np.arange(keys - queries, keys, dtype=np.int64), self.window or queries + keys
        first, end = (slots - reach + 1).clip(0, keys), (slots + (1 if self.causal else reach)).clip(0, keys)
        return end // every - first // every

    def offsets(self, dtype: Any) -> Array | None:
        """What is added to the scores: the bias and ALiBi's -slope · distance."""
        terms = [] if self.bias is None else [self.bias.astype(dtype)]
        if self.slopes is not None and self.query_position is not None and self.key_position is not None:
            distance = self.query_position - self.key_position
            if self.query_remainder is not None and self.key_remainder is not None:
                distance += self.query_remainder - self.key_remainder
            terms.append(-self.slopes.astype(dtype) * jnp.abs(distance).astype(dtype))
        return functools.reduce(operator.add, terms) if terms else None

    def scores(self, products: Array) -> Array:
        """The scores of the products Q Kᵀ, before the mask."""
        scores = products * self.scale if self.cap is None else self.cap * jnp.tanh(products * (self.scale / self.cap))
        if (offsets := self.offsets(products.dtype)) is not None:
            scores = scores + offsets
        if self.score_functions is None or self.at is None:
            return scores
        at = _with_data(self.at, self.query_data, self.key_data)
        return functions.apply_scores(self.score_functions, scores, at, self.allowed())

    def hide(self, scores: Array) -> Array:
        """What softmax takes: the scores, with -inf where a key is hidden."""
        allowed = self.allowed()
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
        """This scoring with dropout switched on by `key`, for queries `q` [*batch, T, heads, head_dim]."""
        if key is None or not self.dropout:
            return self
        *batch, length, heads, _ = q.shape
        words = jax.random.bits(key, (*batch, heads, length + self.key_slot.shape[-1]), jnp.uint32)
        return self.replace(query_seed=words[..., :length, None], key_seed=words[..., None, length:])

    def with_rule(self, rule: Any, at: At, like: Array) -> Self:
        """This scoring narrowed by a user's rule, for tokens whose batch is laid out like that of `like`."""
        if rule is None:
            return self
        rule = rule if isinstance(rule, UserFunction) else functions.read_rule(rule, at)
        layout = layouts.spec(like)[: at.key.ndim - 3]
        return self.replace(at=at, rule=rule, rule_sparsity=functions.find(rule, at, layout))

    def with_scores(
        self, named: dict[str, Any], at: At, dtype: Any, query_data: Any = None, key_data: Any = None
    ) -> Self:
        """This scoring with users' score functions, in order, for queries of `dtype`.

        They may read two pytrees: `query_data`, with leaves [*batch, heads or 1, T, 1], and `key_data`, with leaves
        [*batch, heads or 1, 1, S]. Narrow floats reach them as float32, since their gradients are sums over tokens.
        """
        if not named:
            return self
        query_data, key_data = jax.tree.map(widened, (query_data, key_data))
        where = _with_data(at, query_data, key_data)
        read = tuple(functions.read_score(name, fn, where, at_least_float32(dtype)) for name, fn in named.items())
        return self.replace(at=at, score_functions=read, query_data=query_data, key_data=key_data)

    @property
    def is_sparse(self) -> bool:
        return self.window is not None or self.key_segment is not None or self.rule is not None

    @property
    def has_offsets(self) -> bool:
        return self.bias is not None or self.slopes is not None


def _with_data(at: At, query_data: Any, key_data: Any) -> At:
    return at if query_data is None and key_data is None else at._replace(data=(query_data, key_data))


def of_queries(x: Array) -> Array:
    """[*batch, T] as an array about queries."""
    return jax.lax.expand_dims(x, (-3, -1))


def of_keys(x: Array) -> Array:
    """[*batch, S] as an array about keys."""
    return jax.lax.expand_dims(x, (-3, -2))


def locate(batch: tuple[int, ...], heads: int, query_positions: Array, key_positions: Array) -> At:
    """`at` for all the scores [*batch, heads, T, S], from positions [*batch, T] and [*batch, S]."""
    rows = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1, 1, 1)
    head = jnp.arange(heads, dtype=jnp.int32).reshape(*[1] * len(batch), heads, 1, 1)
    return At(rows, head, of_queries(query_positions), of_keys(key_positions))


def make_scoring(shape: tuple[int, ...], mask: Mask, bias: Any = None, **settings: Any) -> Scoring:
    """The scoring of scores of `shape` = (*batch, heads, T, S), given a mask from `masks.read` for the keys.

    The mask's rule needs positions, so it is left to `with_rule`.
    """
    *batch, _, queries, keys = shape
    if queries == 0 or keys == 0:
        raise ValueError(f"attention needs a length of at least 1, got {queries} queries and {keys} keys")
    ones = (1,) * len(batch)
    scoring = Scoring(
        query_slot=of_queries((jnp.arange(queries, dtype=jnp.int32) + (keys - queries)).reshape(*ones, queries)),
        key_slot=of_keys(jnp.arange(keys, dtype=jnp.int32).reshape(*ones, keys)),
        valid=None if mask.valid is None else of_keys(mask.valid),
        pairs=None if mask.pairs is None else masks.per_pair("pairs", mask.pairs, shape),
        bias=None if bias is None else masks.per_pair("bias", checks.floats("bias", bias), shape),
        **settings,
    )
    for name in ("segments", "bidirectional"):
        if getattr(mask, name) is not None and isinstance(queries, int) and queries > keys:
            raise ValueError(
                f"mask.{name} needs at least as many keys as queries, got {keys} keys and {queries} queries"
            )
    if mask.bidirectional is not None and scoring.causal:
        last_seen = masks.last_seen(mask, scoring.key_slot[..., 0, 0, :], keys)
        scoring = scoring.replace(last_seen=of_queries(last_seen[..., keys - queries :]))
    if mask.valid is not None and scoring.window is not None:
        gaps = masks.gaps_so_far(mask.valid)
        of_last = jnp.pad(gaps, [(0, 0)] * len(batch) + [(queries, 0)])[..., keys:]
        scoring = scoring.replace(
            query_place=scoring.query_slot - of_queries(of_last), key_place=scoring.key_slot - of_keys(gaps)
        )
    if mask.segments is None:
        return scoring
    runs = masks.run_numbers(mask, for_padding_too=not scoring.ignores_padded_queries)
    return scoring.replace(query_segment=of_queries(runs[..., keys - queries :]), key_segment=of_keys(runs))
