"""Multi-head attention: project, attend per head, project back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer import masks
from jaxformer._core import checks, closures, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.config import Config, of_one_layer, read_input
from jaxformer.layers import relations, site
from jaxformer.layers.attending import attend
from jaxformer.layers.linear import Linear, feature_vector, init_linear, project
from jaxformer.layers.norms import Norm, init_norm, normalize
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.layers.scope import Options, Scope
from jaxformer.masks import Mask
from jaxformer.sharding import layouts


@parts.part
@parts.grown("score")
class AttentionParams(struct.PyTreeNode):
    """The four projections, optional norms [head_dim] on each head's queries and keys, and a score function."""

    query: Linear = parts.slot(Linear, "embed", "heads")
    key: Linear = parts.slot(Linear, "embed", "kv_heads")
    value: Linear = parts.slot(Linear, "embed", "kv_heads")
    out: Linear = parts.slot(Linear, "heads", "embed")
    query_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    key_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    score: Any = parts.slot(RelativeBias, default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", closures.as_pytree(self.score))


@jax.jit
def init_attention(key: Array, cfg: Config) -> AttentionParams:
    """Each projection as in `init_linear`, so the weights' variance does not depend on the number of heads."""
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 4)
    init = functools.partial(init_linear, use_bias=cfg.use_bias, dtype=cfg.param_dtype)
    width, kv_width = cfg.num_heads * cfg.head_size, cfg.kv_heads * cfg.head_size
    return AttentionParams(
        query=init(keys[0], cfg.d_model, width),
        key=init(keys[1], cfg.d_model, kv_width),
        value=init(keys[2], cfg.d_model, kv_width),
        out=init(keys[3], width, cfg.d_model),
        query_norm=init_norm(cfg, size=cfg.head_size) if cfg.qk_norm else None,
        key_norm=init_norm(cfg, size=cfg.head_size) if cfg.qk_norm else None,
    )


def multi_head_attention(
    params: AttentionParams | Any,
    x: Float[ArrayLike, "*batch length d_model"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    key: Array | None = None,
    context: Float[ArrayLike, "*batch S d_context"] | None = None,
    context_mask: Mask | None = None,
) -> Float[Array, "*batch length d_model"]:
    """Concat(head₁ … headₙ) W_O, where headᵢ = attention(x W_Qᵢ, x W_Kᵢ, x W_Vᵢ). Padded rows come out as zeros.

    With `context`, keys and values come from it, `context_mask` describes it, and causality, the window, RoPE and
    ALiBi do not apply. `key` switches on `cfg.attention_dropout`.
    """
    options = Options(mask, bias, positions, key, context=context, context_mask=context_mask)
    return _multi_head_attention(params, x, cfg, options.checked())


@jax.jit
def _multi_head_attention(params: Any, x: Any, cfg: Config, options: Options) -> Array:
    x, cfg = read_input(x, cfg, "length"), of_one_layer(cfg)
    scope = Scope.open(cfg, x.shape[:-1], options).at("attention")
    x = scope.clear(x)
    if options.context is None:
        if options.context_mask is not None:
            raise ValueError("context_mask was given without context")
        options.refuse_unread(params, cfg)
        related = relations.for_self_attention(x, scope.mask, options.bias, scope.positions, cfg)
        return scope.clear(run_attention(params, x, scope.replace(relations=related)))

    context = checks.floats("context", options.context, "S", "d_context").astype(x.dtype)
    if context.shape[:-2] != x.shape[:-2]:
        raise ValueError(f"context must have the batch axes of x, {x.shape[:-2]}; got shape {context.shape}")
    if options.positions is not None:
        raise ValueError("nothing reads positions= with context=: RoPE and ALiBi act in self-attention only")
    checks.instance("params, with context=,", params, AttentionParams)
    context_mask = masks.read(options.context_mask, context.shape[:-1], "context_mask")
    scope = scope.replace(
        relations=relations.for_cross_attention(
            x, scope.mask, scope.positions, context.shape[:-1], context_mask, options.bias, cfg
        )
    )
    source = Scope.open(cfg, context.shape[:-1], Options(context_mask, key=options.key)).at("attention")
    k, v = keys_and_values(params, source.clear(context), source)
    return scope.clear(merge_heads(params.out, attend(queries(params, x, scope), k, v, scope, params.score), scope))


def run_attention(params: AttentionParams | Any, x: Array, scope: Scope) -> Array:
    """Self-attention: what is in an attention slot, applied to `x`."""
    if callable(params):
        out = site.apply(params, x, scope)
        if scope.cache is not None and scope.cache.uses != 1:
            raise ValueError(
                f"to decode from a cache, the {type(params).__name__} in {scope.slot!r} must call site.attend "
                f"exactly once, and it made {scope.cache.uses} calls"
            )
        return out
    checks.instance(scope.slot, params, AttentionParams)
    z = attend(queries(params, x, scope), *keys_and_values(params, x, scope), scope, params.score)
    return merge_heads(params.out, z, scope)


def queries(params: AttentionParams, x: Array, scope: Scope) -> Array:
    q = _split_heads("query", params.query, x, scope.cfg.num_heads, scope)
    return normalize(params.query_norm, q, scope.at("query_norm", relations=None))


def keys_and_values(params: AttentionParams, x: Array, scope: Scope) -> tuple[Array, Array]:
    k = _split_heads("key", params.key, x, scope.cfg.kv_heads, scope)
    k = normalize(params.key_norm, k, scope.at("key_norm", relations=None))
    return k, _split_heads("value", params.value, x, scope.cfg.kv_heads, scope)


def _split_heads(name: str, params: Any, x: Array, heads: int, scope: Scope) -> Array:
    y, width = project(params, x, scope.at(name, relations=None)), scope.cfg.head_size
    if y.shape[-1] != heads * width:
        raise ValueError(
            f"the {name} projection gives {y.shape[-1]} features, but cfg has {heads} heads of {width} there"
        )
    return y.reshape(*y.shape[:-1], heads, width)


def merge_heads(out: Linear | Any, z: Array, scope: Scope) -> Array:
    """Concat(head₁ … headₙ) W_O."""
    *tokens, heads, width = z.shape
    scope.taps.seen.add("result")
    if not scope.taps.probe.wants("result"):
        return project(out, z.reshape(*tokens, heads * width), scope.at("out", relations=None))
    if not isinstance(out, Linear):
        raise ValueError(f"'result' splits a Linear by heads, but attention.out is a {type(out).__name__}")
    kernel = layouts.gathered(out.kernel, z).astype(z.dtype).reshape(heads, width, -1)
    results = jnp.einsum("...hd,hdm->...hm", z, kernel, preferred_element_type=at_least_float32(z.dtype))
    total = widened(scope.tap("result", results.astype(z.dtype))).sum(axis=-2)
    return (total if out.bias is None else total + feature_vector("bias", out.bias, total)).astype(z.dtype)
