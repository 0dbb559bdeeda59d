"""A context in the cache, so that its keys and values are made once and not at every step."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, layouts, parts
from jaxformer._core.parts import Part
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.unread import Reads
from jaxformer.layers.attention import AttentionParams
from jaxformer.models.block import BlockParams
from jaxformer.models.embedding import EmbeddingParams, our_embedding
from jaxformer.models.stack import StackParams
from jaxformer.models.stacked_layers import read_layers, unstack_layers
from jaxformer.models.transformer import TransformerParams, with_context_mask_by_tokens
from jaxformer.site.cache import Cache, context_layers, dtype_of_keys, is_dtype_chosen, wider
from jaxformer.site.call import Context
from jaxformer.site.scope import Scope
from jaxformer.site.site import keys_and_values_of_context
from jaxformer.site.slots import Slot


def cache_context(
    params: TransformerParams | StackParams,
    context: Float[ArrayLike, "*batch S d_context"],
    cfg: Config,
    cache: Cache,
    *,
    mask: Mask | None = None,
    cond: Any = None,
) -> Cache:
    """Store the keys and values of a cross-attention context in a KV cache.

    Call it once before `decode` or `decode_stack`, so that they are not computed again at every step. `generate`,
    `stream` and `beam_search` do this themselves when you pass `context=`.

    Args:
        params: The model, or its stack.
        context: What the model attends to, `[*batch, S, d_context]`, such as the result of `encode_source`.
        cfg: The model's config.
        cache: The cache, from `init_cache`. Any context that it already has is replaced.
        mask: Its `valid`, `[*batch, S]`, marks the real tokens of the context.
        cond: A conditioning input. If a part of your own computes the context's keys or values from `site.cond`, pass
            the same `cond` here and to `decode`.

    Returns:
        A new cache that holds the context.

    Raises:
        ValueError: If nothing in the model reads a context, or `mask` has `segments`, `pairs` or a `rule`.
    """
    checks.instance("cache", cache, Cache)
    masks.check_concrete("mask", mask)
    keywords = checked(cond=cond, context=context, context_mask=mask)
    if cond is not None and not parts.any_users_part_asks_for_site(params):
        Reads().refuse_keywords(["cond"])
    return cache.replace(
        context=remembered(params, cfg, keywords, cache, dtype_of_context(params, cfg, cache, context))
    )


def dtype_of_context(params: Any, cfg: Config, cache: Cache, context: Any) -> Any:
    """That of the cache's keys, once `decode` has widened them for the activations that it is likely to get."""
    dtype, embedding = dtype_of_keys(cache, cfg), our_embedding(getattr(params, "embedding", None))
    like = embedding.tokens if isinstance(embedding, EmbeddingParams) else context
    if is_dtype_chosen(cache, cfg) or not hasattr(like, "dtype"):
        return dtype
    return wider(dtype, jax.dtypes.canonicalize_dtype(like.dtype))


def remembered(params: Any, cfg: Config, keywords: Keywords, cache: Cache, dtype: Any) -> dict[str, Any]:
    """`Cache.context` for this cache, with keys and values of `dtype`."""
    return _cache_context(params, cache.replace(context=None), cfg, keywords, dtype=dtype)


@entry.compiled(static=("dtype",))
def _cache_context(params: Any, cache: Cache, cfg: Config, keywords: Keywords, *, dtype: Any) -> dict[str, Any]:
    stack = params.stack if isinstance(params, TransformerParams) else params
    checks.instance("params", stack, StackParams)
    kinds = read_layers(stack.blocks, cfg).groups
    context, cond = (
        Context.read(with_context_mask_by_tokens(params, keywords), cache.length.shape),
        keywords.get("cond"),
    )
    if context is None:
        raise TypeError("context must be a floating-point array, got None")
    if any(x is not None for x in (context.mask.segments, context.mask.pairs, context.mask.rule)):
        raise ValueError("decoding reads only `valid` of the context's mask: leave out its segments, pairs and rule")
    states = context.states.astype(dtype if cfg.dtype is None else cfg.dtype)
    context = context._replace(states=layouts.place(states, layouts.spec(states)[:-2]))
    by_layer = jax.tree.map(lambda x: x.astype(dtype), _keys_and_values(stack, cfg, context, cond))
    layers = context_layers(cache, by_layer, kinds if cfg.scan_layers else None)
    valid = context.mask.valid
    if valid is not None:
        valid = masks.zero_padding(jnp.ones_like(context.states[..., 0], bool), valid)
    remembered = {"states": context.states, "valid": valid, "layers": layers}
    if _depend_on(cond, stack, cfg, context):
        remembered["made_with_cond"] = None
    return remembered


def _keys_and_values(stack: StackParams, cfg: Config, context: Context, cond: Any) -> list[Any]:
    """Those of each layer's cross-attention."""
    scope = Scope.open(cfg, (*context.states.shape[:-2], 1), {"cond": cond}).with_call(context=context)

    def of_layer(index: int, block: Any) -> tuple[jax.Array, jax.Array] | None:
        attention = getattr(block, "cross_attention", None) if isinstance(block, Part) else None
        if not (isinstance(attention, AttentionParams) and parts.is_built_in(attention)):
            return None  # A user's part projects site.context itself.
        layer = scope.with_layer(cfg=cfg.for_layer(index), index=index, uses=collections.Counter())
        return keys_and_values_of_context(Slot("cross_attention", attention), layer)

    blocks = unstack_layers(stack.blocks) if cfg.scan_layers else stack.blocks
    has_cross_attention = any(block.cross_attention is not None for block in parts.instances_in(blocks, BlockParams))
    if not (has_cross_attention or parts.any_users_part_asks_for_site(blocks)):
        Reads().refuse_keywords(["context"])
    return [of_layer(index, block) for index, block in enumerate(blocks)]


def _depend_on(cond: Any, stack: StackParams, cfg: Config, context: Context) -> bool:
    """Whether the context's keys or values are computed from `cond`."""
    if cond is None:
        return False
    program = jax.make_jaxpr(lambda cond: _keys_and_values(stack, cfg, context, cond))(cond).jaxpr
    operands = {id(operand) for step in program.eqns for operand in step.invars}
    return any(id(leaf) in operands for leaf in program.invars)


def check_cond(stack: StackParams, cfg: Config, cache: Cache, context: Context, cond: Any) -> None:
    """Raise if the context's keys or values depend on `cond`, and only the cache or only this call was given one."""
    if "made_with_cond" in cache.context:
        if cond is None:
            raise ValueError("the context's keys or values in the cache were made from cond=: pass the same one here")
    elif _depend_on(cond, stack, cfg, context):
        raise ValueError(
            "a part that makes the context's keys or values reads site.cond, but those in the cache were made "
            "without it: pass the same cond= to cache_context"
        )
