"""The Transformer block.

post-norm    H = LN(X + MultiHead(X))      Y = LN(H + FFN(H))
pre-norm     H = X + MultiHead(LN(X))      Y = H + FFN(LN(H))
parallel     Y = X + MultiHead(LN₁(X)) + FFN(LN₂(X))
"""

import collections
import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import layouts, parts, static_leaves
from jaxformer._core.parts import Part, field
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config, of_one_layer, read_input
from jaxformer.inputs.entry import checked
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.taps import Captures, with_layer_axis
from jaxformer.layers.attention import AttentionParams, init_attention, init_attention_over
from jaxformer.layers.ffn import FeedForwardParams, init_feed_forward
from jaxformer.layers.gated_delta import init_gated_delta
from jaxformer.layers.latent_attention import init_latent_attention
from jaxformer.layers.mamba2 import init_mamba2
from jaxformer.layers.norms import Norm, init_norm
from jaxformer.layers.short_conv import init_short_conv
from jaxformer.site import slots
from jaxformer.site.dropout import dropout
from jaxformer.site.relations import for_self_attention
from jaxformer.site.scope import Scope
from jaxformer.site.site import Site, run_part
from jaxformer.site.slots import Slot


@parts.grown("attention_post", "ffn_post", "cross_attention", "cross_attention_norm")
class BlockParams(Part):
    """The parameters of one Transformer block.

    Each field is a *slot* that holds a *part*: one of the library's parameter classes, or a callable pytree of your
    own. The block applies the parts that are present. A sublayer that is `None` is skipped, together with its norm and
    its residual connection. A norm or a post slot that is `None` leaves its input unchanged. See "Changing the block"
    in the manual.

    Attributes:
        attention: The first sublayer, which mixes tokens. It is an `AttentionParams`, or another mixer such as
            `Mamba2`.
        attention_norm: The `Norm` of the attention sublayer, with a scale of `[d_model]`.
        ffn: The last sublayer, which acts on each token alone. It is a `FeedForwardParams`, or `Experts`.
        ffn_norm: The `Norm` of the FFN. If it is `None` in a parallel block, the FFN shares `attention_norm`.
        attention_post: A part that acts on the attention's output before the residual addition, such as a `Norm` or a
            `Scale`. `None` by default.
        ffn_post: The same for the FFN's output.
        cross_attention: The `AttentionParams` of a third sublayer, which attends to `context`. It runs between the
            other two. `None` by default.
        cross_attention_norm: The `Norm` of the cross-attention. If it is `None` in a parallel block, the
            cross-attention shares `attention_norm`.
    """

    attention: Annotated[Any, AttentionParams] = field("embed")
    attention_norm: Annotated[Any, Norm] = field("embed")
    ffn: Annotated[Any, FeedForwardParams] = field("embed")
    ffn_norm: Annotated[Any, Norm] = field("embed")
    attention_post: Annotated[Any, Norm] = field("embed", default=None)
    ffn_post: Annotated[Any, Norm] = field("embed", default=None)
    cross_attention: Annotated[Any, AttentionParams] = field("embed", default=None)
    cross_attention_norm: Annotated[Any, Norm] = field("embed", default=None)

    def __call__(self, x: Array, *, site: Site) -> Array:
        def add_and_norm(x: Array, sublayer: Callable[[Array], Array], norm: Any) -> Array:
            if site.cfg.norm_placement == "post":
                return site.apply(norm, x + sublayer(x))
            return x + sublayer(site.apply(norm, x))

        def attention(h: Array) -> Array:
            out = site.tap("attn_out", site.apply(self.attention, h))
            return before_add(site.apply(self.attention_post, out))

        def cross_attention(h: Array) -> Array:
            return before_add(site.tap("cross_attn_out", site.apply(self.cross_attention, h)))

        def ffn(h: Array) -> Array:
            out = site.tap("mlp_out", site.apply(self.ffn, site.tap("mlp_in", h)))
            return before_add(site.apply(self.ffn_post, out))

        def before_add(out: Array) -> Array:
            out = site.dropout(out, site.cfg.dropout)
            return out if site.cfg.residual_scale is None else out * site.cfg.residual_scale

        if site.cfg.norm_placement == "parallel":
            y, normed = x, site.apply(self.attention_norm, x)
            if self.attention is not None:
                y += attention(normed)
            if self.cross_attention is not None:
                norm = self.cross_attention_norm
                y += cross_attention(normed if norm is None else site.apply(norm, x))
            if self.ffn is not None:
                y += ffn(normed if self.ffn_norm is None else site.apply(self.ffn_norm, x))
            return y

        if self.attention is not None:
            x = add_and_norm(x, attention, self.attention_norm)
        x = site.tap("resid_mid", x)
        if self.cross_attention is not None:
            x = site.tap("resid_cross", add_and_norm(x, cross_attention, self.cross_attention_norm))
        if self.ffn is not None:
            x = add_and_norm(x, ffn, self.ffn_norm)
        return x


_INIT_OF_MIXER: dict[str, Callable[[Array, Config], Any]] = {
    "attention": init_attention,
    "latent": init_latent_attention,
    "gated_delta": init_gated_delta,
    "mamba2": init_mamba2,
    "conv": init_short_conv,
}


@jax.jit
def init_block(key: Array, cfg: Config) -> BlockParams:
    """Create the parameters of one block.

    The weights start as described in `init_attention`, `init_feed_forward` and `init_norm`. If `cfg.mixer` names
    another mixer, its initialiser replaces `init_attention`. The block also gets cross-attention and its norm if
    `cfg.cross_attention` or `cfg.encoder` is set.

    Args:
        key: A JAX random key.
        cfg: The model's settings. If it has a `layer_pattern`, pass `cfg.for_layer(index)`.

    Returns:
        A `BlockParams` with arrays of `cfg.param_dtype`. Its two post slots are `None`.

    Raises:
        ValueError: If `cfg.layer_pattern` has entries that differ.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg)
        >>> params.ffn.up.kernel.shape
        (16, 64)
    """
    cfg, (attention_key, ffn_key) = of_one_layer(cfg), jax.random.split(key)
    attention = _INIT_OF_MIXER[cfg.mixer](attention_key, cfg)
    block = BlockParams(attention, init_norm(cfg), init_feed_forward(ffn_key, cfg), init_norm(cfg))
    if not (cfg.cross_attention or cfg.encoder):
        return block
    cross = init_attention_over(jax.random.fold_in(key, 2), cfg, (cfg.encoder or cfg).d_model)
    return block.replace(cross_attention=cross, cross_attention_norm=init_norm(cfg))


@entry.traceable
@entry.compiled()
def block(
    params: BlockParams | Any,
    x: Float[ArrayLike, "*batch length d_model"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    key: Array | None = None,
    cond: Any = None,
    context: Float[ArrayLike, "*batch S d_context"] | None = None,
    context_mask: Mask | None = None,
) -> Float[Array, "*batch length d_model"]:
    r"""Apply one Transformer block: self-attention, then a feed-forward network (FFN).

    Each of the two sublayers has a residual connection and a norm. `cfg.norm_placement` says where the norm goes. The
    default is post-norm (Vaswani et al., 2017):

    $$
    H = \operatorname{LN}(X + \operatorname{MultiHead}(X))
    $$

    $$
    Y = \operatorname{LN}(H + \operatorname{FFN}(H))
    $$

    Pre-norm (Xiong et al., 2020) normalises each sublayer's input instead:

    $$
    H = X + \operatorname{MultiHead}(\operatorname{LN}(X))
    $$

    $$
    Y = H + \operatorname{FFN}(\operatorname{LN}(H))
    $$

    A parallel block is like pre-norm, but its FFN reads $X$ in place of $H$.

    The block applies RoPE and ALiBi, which act inside attention. It never adds sinusoidal or learned position
    encodings. Add those to `x` yourself, or use `embed`.

    `stack`, `encode` and `transformer` take the same keywords, with the same meanings.

    Args:
        params: The block's parameters, which `init_block` creates. A layer of your own is accepted too: a callable
            pytree that returns an array of its input's shape.
        x: The input, a floating-point array `[*batch, length, d_model]`. There may be any number of batch axes, or
            none.
        cfg: The model's settings. If it has a `layer_pattern`, pass `cfg.for_layer(index)`.
        mask: A `Mask` that describes the tokens of `x`. Use `Mask(valid=...)` for padding and `Mask(segments=...)` for
            sequence packing. A bare array is refused. Causality and the sliding window come from `cfg`, and need no
            mask. The mask's `pairs` and `rule` apply to self-attention only.
        bias: A floating-point array that is added to the self-attention scores before the softmax. Its shape is
            `[length, length]` or `[*batch, heads, length, length]`, where `heads` and each batch axis may be 1.
        positions: Each token's position, `[*batch, length]` or `[length]`, as integers or floats. RoPE, ALiBi, score
            functions, the mask's `rule` and parts of your own read it. By default, a token's position is the number of
            earlier real tokens in its sequence, so padding and packing do not shift it. With `cfg.rope_axes`, it has
            one more axis at the end, with a coordinate for each.
        key: A JAX random key, which switches on dropout at the rates in `cfg`. Without a key there is no dropout.
        cond: Conditioning for parts of your own, such as a diffusion model's time step. It is any pytree of arrays. A
            part reads it as `site.cond`.
        context: The sequence that cross-attention attends to, `[*batch, S, d_context]`, with the batch axes of `x`.
            It is usually the result of `encode_source`. A block with cross-attention needs it. Causality, the window,
            RoPE and ALiBi do not apply to cross-attention.
        context_mask: A `Mask` that describes the `S` tokens of `context`. Its `pairs` and `rule` apply to
            cross-attention. For packed input, give `segments` in both `mask` and `context_mask`. A token then attends
            to the context tokens that have the same id.

    Returns:
        An array with the shape of `x`, and zeros at padded tokens. Its dtype is `cfg.dtype` if that is set, and
        otherwise that of `x`.

    Raises:
        TypeError: If `x` or `bias` is not floating-point, `mask` is not a `Mask`, or `params` is of the wrong class.
            Also if a part calls this function outside `site.apart()`.
        ValueError: If a shape does not match `x` or `cfg`, or `cfg.layer_pattern` has entries that differ.
        ValueError: If nothing in the block reads a keyword or a field of `mask`, or a setting of a config that has only
            this one layer. Also if the block has cross-attention and `context` is missing.
        ValueError: If `cfg.backend` names a back end that cannot run this call.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg)
        >>> x = jax.random.normal(jax.random.key(1), (2, 8, 16))
        >>> jf.block(params, x, cfg).shape
        (2, 8, 16)

        Here the last two tokens of each row are padding, so their outputs are zero:

        >>> y = jf.block(params, x, cfg, mask=jf.Mask(valid=jnp.arange(8) < 6))
        >>> bool((y[:, 6:] == 0).all())
        True
    """
    keywords = entry.given(
        mask=mask, bias=bias, positions=positions, key=key, cond=cond, context=context, context_mask=context_mask,
    )  # fmt: skip
    slots.refuse_mix_up(params, BlockParams)
    x, cfg = read_input(x, cfg, "length"), of_one_layer(cfg)
    scope = Scope.open(cfg, x.shape[:-1], keywords, entry.taps())
    call = scope.call
    relations = for_self_attention(x, call.mask, keywords.get("bias"), call.positions, cfg)
    layer = functools.partial(run_layer, scope.for_layers(x, cfg, relations))
    y, sent, captured = (jax.checkpoint(layer) if cfg.remat else layer)(static_leaves.hide(params), x, {})
    call.refuse_unread(params, [cfg] if cfg.num_layers == 1 else [])  # Otherwise another layer may read a setting.
    scope.layer.taps.captured |= with_layer_axis(captured)
    scope.with_layer(sent=sent).refuse_leaks()
    return call.poison_faulty_rows(y)


def run_layer(scope: Scope, params: Any, x: Array, sent: dict[str, Any]) -> tuple[Array, dict[str, Any], Captures]:
    """One layer as a pure function. Besides its output, it gives all that has been sent, and what `trace` captured."""
    params = static_leaves.show(layouts.without_fsdp(params))
    slots.refuse_mix_up(params, BlockParams)
    scope = scope.with_layer(taps=scope.layer.taps.for_layer(), sent=dict(sent), uses=collections.Counter())
    x = scope.tap("resid_pre", layouts.keep_whole(x))
    y = run_part(Slot("", params, ("embed",), has_tokens=True), x, scope)
    return scope.tap("resid_post", y), scope.layer.sent, scope.layer.taps.captured


def residual(
    norm_params: Norm | Any,
    x: Float[ArrayLike, "*batch d_model"],
    sublayer: Callable[[Array], Array],
    cfg: Config,
    *,
    mask: Mask | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch d_model"]:
    r"""Wrap any sublayer in a residual connection and a norm ("Add & Norm").

    With `cfg.norm_placement="post"`, and the sublayer $f$, the result is:

    $$
    \operatorname{LN}(x + f(x))
    $$

    With `"pre"` or `"parallel"` it is:

    $$
    x + f(\operatorname{LN}(x))
    $$

    Dropout and `cfg.residual_scale` act on the sublayer's output before the addition.

    Unlike `block`, this function is not jit-compiled, because every new closure would compile it again. Call it inside
    your own `jax.jit`.

    Args:
        norm_params: A `Norm`, or a part of your own. With `None` there is no norm, only the addition.
        x: The input, `[*batch, d_model]`. The length counts as a batch axis here.
        sublayer: A function that takes one array of the shape of `x`, and returns an array of that shape.
        cfg: The model's settings. If it has a `layer_pattern`, pass `cfg.for_layer(index)`.
        mask: A `Mask`. Padded tokens are set to zero on entry and on exit. The mask is not passed to `sublayer`, so a
            sublayer that attends needs the mask too.
        key: A JAX random key, which switches on `cfg.dropout`.

    Returns:
        An array with the shape of `x`. Its dtype is `cfg.dtype` if that is set, and otherwise that of `x`.

    Raises:
        ValueError: If `sublayer` changes the shape, or the last axis of `x` is not `cfg.d_model`.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> x = jax.random.normal(jax.random.key(1), (2, 8, 16))
        >>> jf.residual(jf.init_norm(cfg), x, jax.nn.relu, cfg).shape
        (2, 8, 16)
    """
    entry.refuse_nesting("residual")
    stream, cfg = read_input(x, cfg), of_one_layer(cfg)
    scope = Scope.open(cfg, stream.shape[:-1], checked(mask=mask, key=key))
    clear = scope.call.clear

    def norm(h: Array) -> Array:
        if norm_params is None:
            return h
        return run_part(Slot("norm_params", norm_params, ("embed",), has_tokens=True), h, scope)

    def branch(h: Array) -> Array:
        out = jnp.asarray(sublayer(clear(layouts.as_stream(h, stream)))).astype(h.dtype)
        if out.shape != h.shape:
            raise ValueError(f"a sublayer must return its input's shape {h.shape}, got {out.shape}")
        out = dropout(layouts.as_stream(out, stream), cfg.dropout, key)
        return clear(out if cfg.residual_scale is None else out * cfg.residual_scale)

    h = clear(stream)
    y = norm(h + branch(h)) if cfg.norm_placement == "post" else h + branch(norm(h))
    return scope.call.poison_faulty_rows(clear(y))
