"""What the mask and the positions mean, worked out once for all layers."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer._core import layouts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.positions import Rotation, alibi_slopes, waves_by_axis
from jaxformer.kernels.functions import At
from jaxformer.kernels.scoring import Scoring, locate, make_scoring, of_keys, of_queries
from jaxformer.site.entries import Placement


class Relations(struct.PyTreeNode):
    """How the queries of one kind of layer relate to its keys."""

    scoring: Scoring
    source_shape: tuple[int, ...] = struct.field(pytree_node=False)  # Of the tokens that give new keys and values.
    source_valid: Array | None
    rotation: Rotation | None = None
    positions: tuple[Array, Array | None] | None = None  # Of the queries, and of the keys if those are known.
    shared_score: Any = None  # The stack's.

    def at(self, batch: tuple[int, ...], heads: int) -> At:
        if self.positions is None or self.positions[1] is None:
            raise ValueError(
                "a score function or a rule cannot be decoded with positions=, since the cache does not keep the "
                "positions of earlier tokens. Leave positions= out, so that they are counted from the start of each row"
            )
        return locate(batch, heads, self.positions[0], self.positions[1])

    def with_rule(self, rule: Any, x: Array, heads: int) -> Self:
        """These relations narrowed by a mask's rule, for queries made from `x` [*batch, T, …]."""
        if rule is None:
            return self
        batch = x.shape[: len(self.source_shape) - 1]
        return self.replace(scoring=self.scoring.with_rule(rule, self.at(batch, heads), x))

    def for_heads(self, heads: int, q: Array) -> Self:
        """These relations for queries that have another number of heads than the config."""
        scoring = self.scoring
        for name, x in (("bias", scoring.bias), ("mask.pairs", scoring.pairs)):
            if x is not None and x.shape[-3] not in (1, heads):
                raise ValueError(f"{name} is for {x.shape[-3]} heads, but site.attend got q of shape {q.shape}")
        if scoring.slopes is not None:
            scoring = scoring.replace(slopes=_slopes(heads, scoring.slopes.ndim, q.dtype))
        return self.replace(scoring=scoring).with_rule(scoring.rule, q, heads)


def _slopes(heads: int, ndim: int, dtype: Any) -> Array:
    return jnp.asarray(alibi_slopes(heads), at_least_float32(dtype)).reshape(*[1] * (ndim - 3), heads, 1, 1)


def rotation(coordinates: Array, widths: Sequence[int], cfg: Config, stream: Any) -> Rotation:
    """RoPE for runs of channels of these widths, laid out like the tokens of `stream`."""
    coordinates = layouts.place(coordinates, layouts.spec(stream)[: coordinates.ndim - 1], stream)
    return waves_by_axis(coordinates, widths, cfg.rope_base, stream.dtype, cfg.rope_scaling)


def with_rope(relations: Relations, cfg: Config, x: Array, coordinates: Array) -> Relations:
    if cfg.positions != "rope":
        return relations
    return relations.replace(rotation=rotation(coordinates, cfg.rope_axes or (cfg.rope_size,), cfg, x))


def base_scoring(x: Array, keys: int, cfg: Config, mask: Mask, bias: Any = None, **settings: Any) -> Scoring:
    shape = (*x.shape[:-2], cfg.num_heads, x.shape[-2], keys)
    scale = cfg.attention_scale or cfg.head_size**-0.5
    return make_scoring(shape, mask, bias, scale=scale, cap=cfg.score_cap, dropout=cfg.attention_dropout, **settings)


def without_unread_bias(scoring: Scoring, valid: Array | None) -> Scoring:
    """Clears the bias in rows that only padded queries read: a NaN there would reach gradients."""
    if scoring.bias is not None and valid is not None:
        shared = tuple(axis for axis, size in enumerate(scoring.bias.shape[:-3]) if size == 1)
        read = layouts.like(of_queries(valid.any(axis=shared, keepdims=True)), scoring.bias)
        scoring = scoring.replace(bias=jnp.where(read, scoring.bias, 0))
    return scoring


def with_alibi(relations: Relations, cfg: Config, x: Array, positions: Array, key_positions: Array) -> Relations:
    if cfg.positions != "alibi":
        return relations
    scoring = relations.scoring.replace(
        slopes=_slopes(cfg.num_heads, positions.ndim + 2, x.dtype),
        query_position=of_queries(positions),
        key_position=of_keys(key_positions),
    )
    return relations.replace(scoring=scoring)


def for_self_attention(x: Array, mask: Mask, bias: Any, positions: Array, cfg: Config) -> Relations:
    scoring = base_scoring(
        x, x.shape[-2], cfg, mask, bias, causal=bool(cfg.causal), window=cfg.window, ignores_padded_queries=True
    )
    relations = Relations(
        without_unread_bias(scoring, mask.valid), x.shape[:-1], mask.valid, positions=(positions, positions)
    )
    return with_alibi(relations.with_rule(mask.rule, x, cfg.num_heads), cfg, x, positions, positions)


def for_cached_attention(
    x: Array, mask: Mask, positions: Array, placement: Placement, cfg: Config, *, are_counted: bool
) -> Relations:
    """New tokens `x` attend to what `placement` reads of a cache. `are_counted` says that `positions` are counted."""
    # Causality alone hides the empty slots.
    scoring = base_scoring(
        x, placement.keys, cfg, Mask(), causal=True, window=cfg.window, starts_empty=placement.into_empty
    )
    key_slots = scoring.key_slot[..., 0, 0, :] if placement.key_slots is None else placement.key_slots
    scoring = scoring.replace(
        query_slot=of_queries(placement.places - placement.first),
        key_slot=of_keys(key_slots),
        filled=(placement.before - placement.first)[..., None, None],
    )
    end = placement.before + placement.count
    if mask.bidirectional is not None:
        last_seen = masks.last_seen(mask, placement.places, end)
        scoring = scoring.replace(last_seen=of_queries(last_seen - placement.first))
    key_numbers = jnp.minimum(key_slots + placement.first, end)
    if placement.starts is not None:
        starts = placement.starts_of_keys()
        scoring = scoring.replace(query_segment=of_queries(placement.starts), key_segment=of_keys(starts))
        key_numbers -= starts
    key_positions = key_numbers if are_counted else None
    relations = Relations(scoring, x.shape[:-1], mask.valid, positions=(positions, key_positions))
    relations = relations.with_rule(mask.rule, x, cfg.num_heads)
    if cfg.positions != "alibi":
        return relations

    assert placement.positions is not None
    new, held = placement.positions
    scoring = relations.scoring.replace(
        query_remainder=of_queries(new.remainders),
        key_remainder=of_keys(placement.for_keys(held.remainders, new.remainders)),
    )
    relations = relations.replace(scoring=scoring)
    return with_alibi(relations, cfg, x, new.rounded, placement.for_keys(held.rounded, new.rounded))


def for_cross_attention(
    x: Array, mask: Mask, positions: Array, shape: tuple[int, ...], context_mask: Mask, bias: Any, cfg: Config
) -> Relations:
    """Queries from `x`, and keys from a context whose tokens have `shape`."""
    if (mask.segments is None) != (context_mask.segments is None):
        raise ValueError("with context=, give segments in both mask and context_mask (equal ids attend), or in neither")
    for name in ("pairs", "rule"):
        if getattr(mask, name) is not None and getattr(context_mask, name) is not None:
            raise ValueError(f"with context=, give {name} in mask or in context_mask, not in both")
    pairs = context_mask.pairs if mask.pairs is None else mask.pairs
    scoring = base_scoring(x, shape[-1], cfg, Mask(valid=context_mask.valid, pairs=pairs), bias)
    if mask.segments is not None:
        rows, length = jnp.broadcast_shapes(mask.segments.shape[:-1], context_mask.segments.shape[:-1]), x.shape[-2]
        both = [jnp.broadcast_to(ids, (*rows, ids.shape[-1])) for ids in (mask.segments, context_mask.segments)]
        starts = masks.first_with_same_id(jnp.concatenate(both, axis=-1, dtype=jnp.result_type(int)))
        scoring = scoring.replace(
            query_segment=of_queries(starts[..., :length]),
            key_segment=of_keys(starts[..., length:]),
            cross_segments=True,
        )
    both_sides = positions, masks.count_positions(context_mask, shape)
    relations = Relations(without_unread_bias(scoring, mask.valid), shape, context_mask.valid, positions=both_sides)
    return relations.with_rule(context_mask.rule if mask.rule is None else mask.rule, x, cfg.num_heads)
