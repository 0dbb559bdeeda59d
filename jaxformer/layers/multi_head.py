"""Multi-head attention: project, attend per head, project back."""

import functools
from typing import Any

import jax
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer import masks
from jaxformer._core import checks, parts
from jaxformer.config import Config, read_input
from jaxformer.kernels.dispatch import attend, attend_through
from jaxformer.layers import relations
from jaxformer.layers.linear import Linear, init_linear, linear
from jaxformer.layers.norms import Norm, init_norm, normalize
from jaxformer.layers.positions import rotate
from jaxformer.layers.relations import Relations
from jaxformer.layers.taps import Tap
from jaxformer.masks import Mask, zero_padding


@parts.part
class AttentionParams(struct.PyTreeNode):
    """The four projections, and optional norms [head_dim] on each head's queries and keys."""

    query: Linear = parts.slot(Linear, "embed", "heads")
    key: Linear = parts.slot(Linear, "embed", "kv_heads")
    value: Linear = parts.slot(Linear, "embed", "kv_heads")
    out: Linear = parts.slot(Linear, "heads", "embed")
    query_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    key_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)


@jax.jit
def init_attention(key: Array, cfg: Config) -> AttentionParams:
    """Each projection as in `init_linear`, so the weights' variance does not depend on the number of heads."""
    keys = jax.random.split(key, 4)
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


@masks.jit_with_masks
def multi_head_attention(
    params: AttentionParams,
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
    x = read_input(x, cfg, "length")
    if context is None:
        if context_mask is not None:
            raise ValueError("context_mask was given without context")
        info = relations.for_self_attention(x, cfg, mask, bias, positions)
        x = source = zero_padding(x, info.valid)
    else:
        source = checks.floats("context", context, "S", "d_context").astype(x.dtype)
        if source.shape[:-2] != x.shape[:-2]:
            raise ValueError(f"context must have the batch axes of x, {x.shape[:-2]}; got shape {source.shape}")
        if positions is not None:
            raise ValueError("nothing reads positions= with context=: RoPE and ALiBi act in self-attention only")
        mask, context_mask = masks.read(mask, x.shape[:-1]), masks.read(context_mask, source.shape[:-1], "context_mask")
        info = relations.for_cross_attention(x, source, cfg, mask, context_mask, bias)
        x, source = zero_padding(x, mask.valid), zero_padding(source, context_mask.valid)
    return zero_padding(run_attention(params, x, source, cfg, info, key, Tap()), info.valid)


def run_attention(
    params: AttentionParams, x: Array, source: Array, cfg: Config, info: Relations, key: Array | None, tap: Tap
) -> Array:
    checks.instance("params", params, AttentionParams)
    q = normalize(params.query_norm, _heads("query", params.query, x, cfg.num_heads, cfg), cfg)
    k = normalize(params.key_norm, _heads("key", params.key, source, cfg.kv_heads, cfg), cfg)
    v = _heads("value", params.value, source, cfg.kv_heads, cfg)
    if info.rotation is not None:
        q, k = rotate(q, *info.rotation), rotate(k, *info.rotation)
    q, k, v = tap("q", q), tap("k", k), tap("v", v)
    if tap.wants_pattern:
        z = attend_through(functools.partial(tap, "pattern"), q, k, v, info.scoring, key)
    else:
        z = attend(q, k, v, info.scoring, key, cfg.backend)
    return linear(params.out, tap("z", z).reshape(*x.shape[:-1], cfg.num_heads * cfg.head_size))


def _heads(name: str, params: Any, x: Array, heads: int, cfg: Config) -> Array:
    y = linear(params, x)
    if y.shape[-1] != heads * cfg.head_size:
        raise ValueError(
            f"the {name} projection gives {y.shape[-1]} features, but cfg has {heads} heads of {cfg.head_size} there"
        )
    return y.reshape(*y.shape[:-1], heads, cfg.head_size)
