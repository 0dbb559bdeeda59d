"""Multi-head attention: project, attend per head, project back."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import callables, checks, layouts, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer._core.parts import Part, field
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config, of_one_layer, read_input
from jaxformer.inputs.masks import Mask
from jaxformer.layers.linear import Linear, feature_vector, init_projection, is_linear
from jaxformer.layers.mixing import size_or
from jaxformer.layers.norms import Norm, init_norm
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.site import slots
from jaxformer.site.call import Context
from jaxformer.site.relations import for_cross_attention, for_self_attention
from jaxformer.site.scope import Scope
from jaxformer.site.site import Site, run_part
from jaxformer.site.slots import Slot


@parts.grown("score", "gate", "sinks")
class AttentionParams(Part):
    """The parameters of multi-head attention: four projections, and some optional extras.

    `init_attention` makes them, and `multi_head_attention` applies them. They go in a block's `attention` or
    `cross_attention` slot. In each projection, the heads lie side by side.

    The output gate and the sinks act after the softmax over the keys. The `"pattern"` and `"z"` that `trace` captures
    do not include them. Capture `"attn_gate"` and `"keys_share"` for the two factors.

    Attributes:
        query: A `Linear` from `d_model` to `num_heads * head_dim`.
        key: A `Linear` from `d_model` to `num_kv_heads * head_dim`. In cross-attention, its input has the width of
            the context.
        value: A `Linear` with the same shape as `key`.
        out: A `Linear` from `num_heads * head_dim` back to `d_model`.
        query_norm: A `Norm` that is applied to the queries before RoPE (QK-norm), or None. A norm of shape
            `[head_dim]` acts on each head separately. A norm of shape `[num_heads * head_dim]` acts on all the heads
            together.
        key_norm: The same for the keys, of shape `[head_dim]` or `[num_kv_heads * head_dim]`, or None.
        score: A function `score(scores, at)` that changes the attention scores, such as a `RelativeBias`, or None. See
            "Changing the block" in the manual.
        gate: The output gate (Qiu et al., 2025), a `Linear` from `d_model` to `num_heads * head_dim`, or None. The
            heads' outputs are multiplied by `sigmoid(gate(x))` before `out`.
        sinks: Learned attention sinks (OpenAI, 2025, gpt-oss), `[num_heads]`, or None. A sink is one more score in a
            head's softmax. It has no value, so it lets the head attend to nothing.
    """

    query: Linear = field("embed", "heads")
    key: Linear = field("embed", "kv_heads")
    value: Linear = field("embed", "kv_heads")
    out: Linear = field("heads", "embed")
    query_norm: Norm | None = field("head_dim", default=None)
    key_norm: Norm | None = field("head_dim", default=None)
    score: Annotated[Any, RelativeBias] = field(default=None)
    gate: Linear | None = field("embed", "heads", default=None)
    sinks: Array | None = field("sinks", default=None)

    def __call__(self, h: Array, *, site: Site) -> Array:
        q, k, v = site.project(self, h)
        if self.sinks is None:
            z = site.attend(q, k, v, score=self.score)
        else:
            z = _beside_sinks(self.sinks, *site.attend(q, k, v, score=self.score, return_logsumexp=True), site=site)
        if self.gate is not None:
            z = z * site.tap("attn_gate", jax.nn.sigmoid(site.apply(self.gate, h)).reshape(z.shape))
        if site.is_tapped("result"):  # Only `trace` needs the heads' shares apart.
            return _summed_over_heads(self.out, z, site)
        return site.apply(self.out, z.reshape(*h.shape[:-1], z.shape[-2] * z.shape[-1]))

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", callables.as_pytree(self.score))

    __setstate__ = callables.set_state


def _beside_sinks(sinks: Array, z: Array, logsumexp: Array, *, site: Site) -> Array:
    """The keys' share of the softmax is Σ exp(score) / (Σ exp(score) + exp(sink))."""
    share = site.tap("keys_share", jax.nn.sigmoid(logsumexp - feature_vector("sinks", sinks, logsumexp)))
    return (widened(z) * share[..., None]).astype(z.dtype)


@functools.partial(jax.jit, static_argnames=("gate", "sinks", "d_context"))
def init_attention(
    key: Array, cfg: Config, *, gate: bool = False, sinks: bool = False, d_context: int | None = None
) -> AttentionParams:
    """Create the parameters of multi-head attention.

    Each projection starts as in `init_linear`, with a normal kernel of variance `1 / d_in` and a zero bias. So the
    variance of the weights does not depend on how the width is divided into heads.

    Args:
        key: A random key.
        cfg: The config. `num_heads`, `num_kv_heads` and `head_dim` give the sizes. `qk_norm` adds norms for the
            queries and the keys, which start as in `init_norm`.
        gate: Whether to add an output gate, which starts like the other projections.
        sinks: Whether to add a learned attention sink for each head, which starts at 0.
        d_context: For cross-attention, the width of the context. The default is `d_model`.

    Returns:
        An `AttentionParams`.

    Raises:
        ValueError: If the layers of `cfg.layer_pattern` differ. Pass `cfg.for_layer(index)` instead.
    """
    cfg = of_one_layer(cfg)
    params = init_attention_over(key, cfg, size_or("d_context", d_context, cfg.d_model))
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


@entry.compiled()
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
    r"""Apply multi-head self-attention, or cross-attention to a context.

    $$
    y = \operatorname{Concat}(z_1, \dots, z_n) W^O
    $$

    $$
    z_i = \operatorname{Attention}(x W_i^Q, x W_i^K, x W_i^V)
    $$

    This is the attention sublayer alone, with no norm and no residual connection. With `context`, the keys and values
    come from the context. The causal mask, the sliding window, RoPE and ALiBi then do not apply. `block` explains the
    keywords in full.

    Args:
        params: An `AttentionParams`, as `init_attention` makes it. It may also be another mixer, such as a
            `GatedDelta`, or a part of your own.
        x: The input, `[*batch, length, d_model]`.
        cfg: The config.
        mask: A `Mask` that describes the tokens of `x`, such as their padding and packing.
        bias: Added to the attention scores, `[length, S]` or `[*batch, heads or 1, length, S]`. `S` is the number of
            keys.
        positions: The tokens' positions, `[*batch, length]`, for RoPE, ALiBi and score or mask functions. It cannot be
            given with `context`.
        key: A random key, which turns on `cfg.attention_dropout`. Without a key there is no dropout.
        context: The sequence to attend to, `[*batch, S, d_context]`. The default is to attend to `x` itself.
        context_mask: A `Mask` that describes the tokens of `context`. For packed input, give `segments` in both masks.
            Tokens then attend to the context tokens that have the same id. `pairs` and `rule` may each be in either
            mask, but not in both.

    Returns:
        An array with the shape of `x`, with zeros at padded tokens. Its dtype is `cfg.dtype` if that is set, and
        otherwise the dtype of `x`.

    Raises:
        ValueError: If a shape does not fit `cfg`, nothing would read `positions`, only one of the two masks has
            `segments`, or the layers of `cfg.layer_pattern` differ.
        TypeError: If `context` is given to a built-in mixer other than `AttentionParams`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg).attention
        >>> jf.multi_head_attention(params, jnp.ones((2, 8, 16)), cfg).shape
        (2, 8, 16)
    """
    keywords = entry.given(
        mask=mask, bias=bias, positions=positions, key=key, context=context, context_mask=context_mask,
    )  # fmt: skip
    slots.refuse_mix_up(params, AttentionParams, "attention")
    x, cfg = read_input(x, cfg, "length"), of_one_layer(cfg)
    scope = Scope.open(cfg, x.shape[:-1], keywords)
    call, bias = scope.call, keywords.get("bias")
    if call.context is None:
        scope = scope.for_layers(x, cfg, for_self_attention(x, call.mask, bias, call.positions, cfg))
    else:
        states, mask = call.context
        relations = for_cross_attention(x, call.mask, call.positions, states.shape[:-1], mask, bias, cfg)
        scope = scope.with_call(context=Context(states.astype(x.dtype), mask)).with_layer(cross_relations=relations)
        call.reads.names.update(["bias", "mask.pairs", "mask.rule"])
    slot = Slot("attention", params, ("embed",), has_tokens=True, is_cross=call.context is not None)
    y = run_part(slot, x, scope)
    call.refuse_unread(params, [cfg] if cfg.num_layers == 1 and call.context is None else [])
    scope.refuse_leaks()
    return call.poison_faulty_rows(y)


def _summed_over_heads(out: Linear | Any, z: Array, site: Site) -> Array:
    """Concat(head₁ … headₙ) W_O, as the sum of each head's share."""
    if not is_linear(out):
        raise ValueError(
            "trace can capture or edit 'result' only if attention.out is jaxformer's own Linear, whose kernel it "
            f"splits by heads. Here attention.out is a {type(out).__name__}, so use 'z' instead"
        )
    kernel = layouts.gathered(out.kernel, z).astype(z.dtype).reshape(*z.shape[-2:], -1)
    results = jnp.einsum("...hd,hdm->...hm", z, kernel, preferred_element_type=at_least_float32(z.dtype))
    total = widened(site.tap("result", results.astype(z.dtype))).sum(axis=-2)
    return (total if out.bias is None else total + feature_vector("bias", out.bias, total)).astype(z.dtype)
