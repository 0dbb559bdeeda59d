"""A context in the cache, so that its keys and values are made once and not at every step."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float

from jaxformer import masks
from jaxformer._core import checks
from jaxformer.blocks import StackParams
from jaxformer.config import Config
from jaxformer.decoding.cache import Cache, each_layer
from jaxformer.layers.multi_head import context_keys_and_values
from jaxformer.layers.scope import Context, Options, Scope
from jaxformer.masks import Mask
from jaxformer.model import TransformerParams
from jaxformer.stacking import check_layers, unstack_layers


def cache_context(
    params: TransformerParams | StackParams,
    context: Float[ArrayLike, "*batch S d_context"],
    cfg: Config,
    cache: Cache,
    *,
    mask: Mask | None = None,
) -> Cache:
    """`cache` with the keys and values of `context` in it, for `decode`. `mask.valid` marks its real tokens."""
    checks.instance("cache", cache, Cache)
    masks.check_concrete("mask", mask)
    stack = params.stack if isinstance(params, TransformerParams) else params
    dtype = each_layer(cache.layers)[0]["k"].dtype
    options = Options(context=context, context_mask=mask)
    return cache.replace(context=remembered(stack, cfg, options, jnp.zeros_like(cache.length, dtype)))


@jax.jit
def remembered(stack: StackParams, cfg: Config, options: Options, rows: jax.Array) -> dict[str, Any]:
    """`Cache.context`, for a cache of the batch shape and the dtype of `rows`."""
    checks.instance("params", stack, StackParams)
    check_layers(stack.blocks, cfg)
    shape = (*rows.shape, 1)
    context = Context.read(options.context, options.context_mask, shape, rows.dtype if cfg.dtype is None else cfg.dtype)
    if any(x is not None for x in (context.mask.segments, context.mask.pairs, context.mask.rule)):
        raise ValueError("decoding reads only `valid` of the context's mask")
    scope = Scope.open(cfg, shape, Options(cond=options.cond)).at("cross_attention", context=context)

    def of_layer(index: int, attention: Any) -> dict[str, jax.Array]:
        if attention is None or callable(attention):  # A user's part projects site.context itself.
            return {}
        k, v = context_keys_and_values(attention, scope.replace(cfg=cfg.for_layer(index), layer=index))
        return {"context_k": k.swapaxes(-2, -3).astype(rows.dtype), "context_v": v.swapaxes(-2, -3).astype(rows.dtype)}

    blocks = unstack_layers(stack.blocks) if cfg.scan_layers else stack.blocks
    if all(block.cross_attention is None for block in blocks):
        raise ValueError("nothing here reads context=: make the params with cfg.cross_attention=True or cfg.encoder")
    layers: Any = tuple(of_layer(index, block.cross_attention) for index, block in enumerate(blocks))
    if cfg.scan_layers:
        layers = jax.tree.map(lambda *xs: jnp.stack(xs, axis=rows.ndim), *layers)
    valid = context.mask.valid
    valid = None if valid is None else valid & jnp.ones_like(context.states[..., 0], bool)
    return {"states": context.states, "valid": valid, "layers": layers}
