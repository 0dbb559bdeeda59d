"""From activations to the queries, keys and values of an `AttentionParams`."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from jaxformer._core import parts

if TYPE_CHECKING:
    from jaxformer.site.site import Site


def project(site: "Site", attention: Any, h: Array) -> tuple[Array, Any, Any]:
    if not (parts.is_part(attention) and hasattr(attention, "query_norm")):
        raise TypeError(f"site.project takes an AttentionParams, got {type(attention).__name__}")
    record = site._record
    if record.slot_of(attention).is_cross and not record.is_cross:
        raise ValueError(
            f"{record.who} projects a block's cross_attention from outside that slot, where site.attend is "
            f"self-attention. Run it with site.apply, or put your part in the slot"
        )
    q = _in_heads(site, "query", attention.query, attention.query_norm, h, record.cfg.num_heads)
    if attention.key is None and attention.value is None and parts.is_users(record.part):
        return q, None, None
    if not record.is_cross:
        return q, *keys_and_values(site, attention, h)

    context, entries = record.needed_context(), record.entries
    is_in_the_slot = record.path == "cross_attention" and record.part is attention and not parts.is_users(attention)
    if is_in_the_slot and entries is not None and "context_k" in entries.stores:  # `cache_context` has made them.
        return q, entries.read("context_k").astype(h.dtype), entries.read("context_v").astype(h.dtype)
    return q, *keys_and_values(type(site)(record.over_context()), attention, context.states)


def keys_and_values(site: "Site", attention: Any, h: Array) -> tuple[Array, Array]:
    k = _in_heads(site, "key", attention.key, attention.key_norm, h, site.cfg.kv_heads)
    v = _in_heads(site, "value", attention.value, None, h, site.cfg.kv_heads)
    return k, v


def _in_heads(site: "Site", name: str, projection: Any, norm: Any, h: Array, heads: int) -> Array:
    """[*batch, length, heads, head_dim]"""
    if projection is None:
        raise TypeError(f"the {name} projection in {site._record.path!r} must be a Linear, got None")
    y, width = site.apply(projection, h), site.cfg.head_size
    if y.shape[-1] != heads * width:
        raise ValueError(
            f"the {name} projection gives {y.shape[-1]} features, "
            f"but cfg expects {heads} heads of {width} features each"
        )
    shape = (*y.shape[:-1], heads, width)
    scale = None if parts.is_users(norm) else getattr(norm, "scale", None)
    if scale is not None and jnp.shape(scale) == y.shape[-1:]:  # The norm spans all the heads.
        return site.apply(norm, y).reshape(shape)
    return site.apply(norm, y.reshape(shape))
