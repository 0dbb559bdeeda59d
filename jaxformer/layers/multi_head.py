"""Multi-head attention: project, attend per head, project back."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import callables, checks, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.config import Config, of_one_layer, read_input
from jaxformer.layers.linear import Linear, feature_vector, init_projection, is_linear
from jaxformer.layers.norms import Norm, init_norm
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.masks import Mask
from jaxformer.nesting import warn_if_lost
from jaxformer.sharding import layouts
from jaxformer.site.keywords import Keywords, checked, refuse_unread
from jaxformer.site.record import Context, Record
from jaxformer.site.relations import for_cross_attention, for_self_attention
from jaxformer.site.site import Site, run_alone
from jaxformer.site.slots import Slot, check_fits

_TAPS = "q", "k", "v", "scores", "pattern", "z", "result"


@parts.part
@parts.grown("score", "gate", "sinks")
class AttentionParams(struct.PyTreeNode):
    """The four projections. The other fields are optional.

    Attributes:
        query_norm, key_norm: a norm of [head_dim] acts on each head alone, and one of [heads · head_dim] on all.
        score: a score function.
        gate: the heads' outputs are multiplied by sigmoid(gate(h)) before `out` (Qiu et al., 2025).
        sinks: [heads]. Each head has one more score in its softmax, with no value, so that it can attend to nothing
            (OpenAI, 2025, gpt-oss). The "pattern" of `trace` is over the keys alone, and "keys_share" is their share.
    """

    query: Linear = parts.slot(Linear, "embed", "heads")
    key: Linear = parts.slot(Linear, "embed", "kv_heads")
    value: Linear = parts.slot(Linear, "embed", "kv_heads")
    out: Linear = parts.slot(Linear, "heads", "embed")
    query_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    key_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    score: Any = parts.slot(RelativeBias, default=None)
    gate: Linear | None = parts.slot(Linear, "embed", "heads", default=None)
    sinks: Array | None = parts.array("sinks", default=None)

    _mixes_tokens: ClassVar[bool] = True

    def _run(self, h: Array, *, site: Site) -> Array:
        q, k, v = site.project(self, h)
        if self.sinks is None:
            z = site.attend(q, k, v, score=self.score)
        else:
            z = _beside_sinks(self.sinks, *site.attend(q, k, v, score=self.score, return_logsumexp=True), site=site)
        if self.gate is not None:
            z = z * site.tap("attn_gate", jax.nn.sigmoid(site.apply(self.gate, h)).reshape(z.shape))
        if site._record.offers("result"):  # Only `trace` needs the heads' shares apart.
            return _summed_over_heads(self.out, z, site)
        return site.apply(self.out, z.reshape(*h.shape[:-1], z.shape[-2] * z.shape[-1]))

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", callables.as_pytree(self.score))

    __setstate__ = callables.set_state


def _beside_sinks(sinks: Array, z: Array, logsumexp: Array, *, site: Site) -> Array:
    """The keys' share of the softmax is Σ exp(score) / (Σ exp(score) + exp(sink))."""
    share = site.tap("keys_share", jax.nn.sigmoid(logsumexp - feature_vector("sinks", sinks, logsumexp)))
    return (widened(z) * share[..., None]).astype(z.dtype)


@functools.partial(jax.jit, static_argnames=("gate", "sinks"))
def init_attention(key: Array, cfg: Config, *, gate: bool = False, sinks: bool = False) -> AttentionParams:
    """Each projection as in `init_linear`, so the weights' variance does not depend on the number of heads.

    `gate` adds an output gate, and `sinks` a learned sink for each head, which starts at 0.
    """
    cfg = of_one_layer(cfg)
    params = init_attention_over(key, cfg, cfg.d_model)
    if checks.flag("gate", gate):
        gate_key = jax.random.fold_in(key, 4)  # Past the keys of the four projections.
        params = params.replace(gate=init_projection(gate_key, cfg, cfg.d_model, cfg.num_heads * cfg.head_size))
    if checks.flag("sinks", sinks):
        params = params.replace(sinks=jnp.zeros(cfg.num_heads, cfg.param_dtype))
    return params


def init_attention_over(key: Array, cfg: Config, source_width: int) -> AttentionParams:
    keys = jax.random.split(key, 4)
    width, kv_width = cfg.num_heads * cfg.head_size, cfg.kv_heads * cfg.head_size
    return AttentionParams(
        query=init_projection(keys[0], cfg, cfg.d_model, width),
        key=init_projection(keys[1], cfg, source_width, kv_width),
        value=init_projection(keys[2], cfg, source_width, kv_width),
        out=init_projection(keys[3], cfg, width, cfg.d_model),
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
    keywords = checked(mask=mask, bias=bias, positions=positions, key=key, context=context, context_mask=context_mask)
    warn_if_lost("multi_head_attention", x, keywords, reads="tokens" if context is None else "nothing", taps=_TAPS)
    return callables.jit_for(_multi_head_attention, params)(params, x, cfg, keywords)


def _multi_head_attention(params: Any, x: Any, cfg: Config, keywords: Keywords) -> Array:
    x, cfg = read_input(x, cfg, "length"), of_one_layer(cfg)
    record = Record.open(cfg, x.shape[:-1], keywords)
    x, bias = record.clear(x), record.bias
    if record.context is None:
        refuse_unread(keywords, params, cfg)
        record = record.replace(relations=for_self_attention(x, record.mask, bias, record.positions, cfg))
    elif "positions" in keywords:
        raise ValueError("nothing reads positions= with context=: RoPE and ALiBi act in self-attention only")
    else:
        states, context_mask, _ = record.context
        relations = for_cross_attention(x, record.mask, record.positions, states.shape[:-1], context_mask, bias, cfg)
        record = record.replace(context=Context(states.astype(x.dtype), context_mask, relations))
    slot = Slot("attention", params, AttentionParams, keeps_width=True, is_cross=record.context is not None)
    if params is None:
        check_fits(slot, slot.name)
    return record.clear(run_alone(slot, x, record))


def _summed_over_heads(out: Linear | Any, z: Array, site: Site) -> Array:
    """Concat(head₁ … headₙ) W_O, as the sum of each head's share."""
    if not is_linear(out):
        raise ValueError(f"'result' splits a Linear by heads, but attention.out is a {type(out).__name__}")
    kernel = layouts.gathered(out.kernel, z).astype(z.dtype).reshape(*z.shape[-2:], -1)
    results = jnp.einsum("...hd,hdm->...hm", z, kernel, preferred_element_type=at_least_float32(z.dtype))
    total = widened(site.tap("result", results.astype(z.dtype))).sum(axis=-2)
    return (total if out.bias is None else total + feature_vector("bias", out.bias, total)).astype(z.dtype)
