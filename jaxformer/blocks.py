"""The Transformer block.

post-norm    H = LN(X + MultiHead(X))      Y = LN(H + FFN(H))
pre-norm     H = X + MultiHead(LN(X))      Y = H + FFN(LN(H))
parallel     Y = X + MultiHead(LN₁(X)) + FFN(LN₂(X))
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import callables, parts
from jaxformer.config import Config, of_one_layer, read_input
from jaxformer.layers.ffn import FeedForwardParams, init_feed_forward
from jaxformer.layers.gated_delta import init_gated_delta
from jaxformer.layers.latent_attention import init_latent_attention
from jaxformer.layers.mamba2 import init_mamba2
from jaxformer.layers.multi_head import AttentionParams, init_attention, init_attention_over
from jaxformer.layers.norms import Norm, init_norm
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.layers.short_conv import init_short_conv
from jaxformer.masks import Mask
from jaxformer.nesting import warn_if_lost
from jaxformer.sharding import layouts
from jaxformer.site.dropout import dropout, later_keys, split_key
from jaxformer.site.keywords import Keywords, checked, refuse_unread
from jaxformer.site.record import Record
from jaxformer.site.relations import for_self_attention
from jaxformer.site.site import Site
from jaxformer.site.slots import Slot
from jaxformer.site.taps import LAYER_NAMES, Captures, Taps, compiled, traceable, with_layer_axis


def add_and_norm(x: Array, sublayer: Callable[[Array], Array], norm: Any, site: Site) -> Array:
    if site.cfg.norm_placement == "post":
        return site.apply(norm, x + sublayer(x))
    return x + sublayer(site.apply(norm, x))


@parts.part
@parts.grown("attention_post", "ffn_post", "cross_attention", "cross_attention_norm")
class BlockParams(struct.PyTreeNode):
    """The two sublayers, each with its norm, and with a post slot that acts on its output before the Add.

    Any slot may hold a part of your own. A sublayer that is None is skipped, with its norm and its Add. In a
    decoder, `cross_attention` is a third sublayer between the two, which attends to `context=`.
    """

    attention: Any = parts.slot(AttentionParams)
    attention_norm: Any = parts.slot(Norm, "embed")
    ffn: Any = parts.slot(FeedForwardParams)
    ffn_norm: Any = parts.slot(Norm, "embed")
    attention_post: Any = parts.slot(Norm, "embed", default=None)
    ffn_post: Any = parts.slot(Norm, "embed", default=None)
    cross_attention: Any = parts.slot(AttentionParams, default=None)
    cross_attention_norm: Any = parts.slot(Norm, "embed", default=None)

    _mixes_tokens: ClassVar[bool] = True

    def _run(self, x: Array, *, site: Site) -> Array:
        keys = _keys_by_slot(site._record.dropout_key)
        site, clear_padding = Site(site._record.replace(slot_keys=keys)), site._record.clear

        def attention(h: Array) -> Array:
            out = site.tap("attn_out", site.apply(self.attention, h))
            return _before_add(site.apply(self.attention_post, out), site.cfg, keys["attention_post"])

        def cross_attention(h: Array) -> Array:
            out = site.tap("cross_attn_out", site.apply(self.cross_attention, h))
            return _before_add(out, site.cfg, keys["cross_attention_norm"])

        def ffn(h: Array) -> Array:
            out = site.tap("mlp_out", site.apply(self.ffn, site.tap("mlp_in", h)))
            return _before_add(site.apply(self.ffn_post, out), site.cfg, keys["ffn_post"])

        if site.cfg.norm_placement == "parallel":
            y, normed = x, site.apply(self.attention_norm, x)
            if self.attention is not None:
                y += attention(normed)
            if self.cross_attention is not None:
                norm = self.cross_attention_norm
                y += cross_attention(normed if norm is None else site.apply(norm, x))
            if self.ffn is not None:
                y += ffn(normed if self.ffn_norm is None else site.apply(self.ffn_norm, x))
            return clear_padding(y)

        if self.attention is not None:
            x = clear_padding(add_and_norm(x, attention, self.attention_norm, site))
        x = site.tap("resid_mid", x)
        if self.cross_attention is not None:
            x = clear_padding(add_and_norm(x, cross_attention, self.cross_attention_norm, site))
            x = site.tap("resid_cross", x)
        if self.ffn is not None:
            x = clear_padding(add_and_norm(x, ffn, self.ffn_norm, site))
        return x


def _before_add(out: Array, cfg: Config, key: Array | None) -> Array:
    """A sublayer's output after dropout and `cfg.residual_scale`."""
    out = dropout(out, cfg.dropout, key)
    return out if cfg.residual_scale is None else out * cfg.residual_scale


def _keys_by_slot(key: Array | None) -> dict[str, Array | None]:
    """One key for each sublayer, and one for what lies round it: its norm, its post slot and its dropout."""
    attention, ffn, round_attention, round_ffn = split_key(key, 4)
    cross_attention, round_cross_attention = later_keys(key, 4, 5)
    return {
        "attention": attention,
        "attention_norm": round_attention,
        "attention_post": round_attention,
        "cross_attention": cross_attention,
        "cross_attention_norm": round_cross_attention,
        "ffn": ffn,
        "ffn_norm": round_ffn,
        "ffn_post": round_ffn,
    }


_INIT_OF_MIXER: dict[str, Callable[[Array, Config], Any]] = {
    "attention": init_attention,
    "latent": init_latent_attention,
    "gated_delta": init_gated_delta,
    "mamba2": init_mamba2,
    "conv": init_short_conv,
}


@jax.jit
def init_block(key: Array, cfg: Config) -> BlockParams:
    """The parts as in `init_attention`, `init_feed_forward` and `init_norm`. `cfg.mixer` may replace attention."""
    cfg, (attention_key, ffn_key) = of_one_layer(cfg), jax.random.split(key)
    attention = _INIT_OF_MIXER[cfg.mixer](attention_key, cfg)
    block = BlockParams(attention, init_norm(cfg), init_feed_forward(ffn_key, cfg), init_norm(cfg))
    if not (cfg.cross_attention or cfg.encoder):
        return block
    cross = init_attention_over(jax.random.fold_in(key, 2), cfg, (cfg.encoder or cfg).d_model)
    return block.replace(cross_attention=cross, cross_attention_norm=init_norm(cfg))


@traceable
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
    """One Transformer block (Vaswani et al., 2017; pre-norm: Xiong et al., 2020). Padded rows come out as zeros.

    Sinusoidal and learned encodings are not added here: add them to x, or use `embed`. `positions` is for RoPE and
    ALiBi, `bias` is added to the attention scores, and `key` switches on dropout. `cond` is any pytree of arrays,
    which parts of your own read as `site.cond`. `context` is what a block with cross-attention attends to, and
    `context_mask` describes it.

    >>> cfg = Config(d_model=8, num_heads=2)
    >>> block(init_block(jax.random.key(0), cfg), jnp.ones((5, 8)), cfg).shape
    (5, 8)
    """
    keywords = checked(
        mask=mask, bias=bias, positions=positions, key=key, cond=cond, context=context, context_mask=context_mask
    )
    warn_if_lost("block", x, keywords, reads="tokens", taps=LAYER_NAMES)
    return compiled(_block, params)(params, x, cfg, keywords)


def _block(params: Any, x: Any, cfg: Config, keywords: Keywords, taps: Taps | None = None) -> Array:
    x, cfg = read_input(x, cfg, "length"), of_one_layer(cfg)
    refuse_unread(keywords, params, cfg)
    record = Record.open(cfg, x.shape[:-1], keywords, taps)
    relations = for_self_attention(x, record.mask, record.bias, record.positions, cfg)
    layer = functools.partial(run_layer, record.for_layers(x, cfg, relations))
    y, _, captured = (jax.checkpoint(layer) if cfg.remat else layer)(params, record.clear(x), {})
    record.refuse_unread_context()
    record.taps.captured |= with_layer_axis(captured)
    return y


def run_layer(record: Record, params: Any, x: Array, sent: dict[str, Any]) -> tuple[Array, dict[str, Any], Captures]:
    """One layer on checked input whose padded rows are zero. Also all that has been sent, and what `trace` captured."""
    if params is None:
        raise TypeError("params must be a BlockParams, got None")
    params, record = layouts.without_fsdp(params), record.for_one_layer(sent)
    site = Site(record.holding(Slot("", params, BlockParams, keeps_width=True, is_on_stream=True), x))
    y = site.apply(params, site.tap("resid_pre", layouts.keep_whole(x)))
    return site.tap("resid_post", y), record.sent, record.taps.captured


def residual(
    norm_params: Norm | Any,
    x: Float[ArrayLike, "*batch d_model"],
    sublayer: Callable[[Array], Array],
    cfg: Config,
    *,
    mask: Mask | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch d_model"]:
    """Add & Norm round any `sublayer(h)`: LN(x + sublayer(x)) post-norm, and otherwise x + sublayer(LN(x)).

    Padded rows are zeroed on entry and on exit. `key` switches on `cfg.dropout`, on the sublayer's output. This
    function is not compiled by itself, since each new closure would compile it again: call it under your `jit`.
    """
    x, cfg = read_input(x, cfg), of_one_layer(cfg)
    record = Record.open(cfg, x.shape[:-1], checked(mask=mask, key=key))

    def branch(h: Array) -> Array:
        out = jnp.asarray(sublayer(record.clear(layouts.as_stream(h, x)))).astype(h.dtype)
        if out.shape != h.shape:
            raise ValueError(f"a sublayer must return its input's shape {h.shape}, got {out.shape}")
        return record.clear(_before_add(layouts.as_stream(out, x), cfg, key))

    site = Site(record.holding(Slot("norm_params", norm_params, Norm, keeps_width=True), x))
    return record.clear(add_and_norm(record.clear(x), branch, norm_params, site))


@parts.part
@parts.grown("score")
class StackParams(struct.PyTreeNode):
    """`blocks` is a tuple with an entry for each layer, or with `scan_layers=True` what `stack_layers` makes of that.

    An entry is a `BlockParams`, or a part of your own that maps the residual stream to the residual stream.

    `score` is a score function that the layers' self-attention shares. It acts before each layer's own.
    """

    blocks: Any = parts.layers(BlockParams)
    final_norm: Any = parts.slot(Norm, "embed", default=None)
    score: Any = parts.slot(RelativeBias, default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", callables.as_pytree(self.score))

    __setstate__ = callables.set_state
