"""The Transformer block, and a stack of them.

post-norm    H = LN(X + MultiHead(X))      Y = LN(H + FFN(H))
pre-norm     H = X + MultiHead(LN(X))      Y = H + FFN(LN(H))
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer import masks
from jaxformer._core import checks, parts
from jaxformer.config import Config, read_input
from jaxformer.layers.dropout import dropout, split_key
from jaxformer.layers.ffn import FeedForwardParams, feed_forward, init_feed_forward
from jaxformer.layers.multi_head import AttentionParams, init_attention, run_attention
from jaxformer.layers.norms import Norm, init_norm, normalize
from jaxformer.layers.relations import Relations, for_self_attention
from jaxformer.layers.taps import MakeTap, Tap
from jaxformer.masks import Mask, zero_padding
from jaxformer.sharding import layouts
from jaxformer.stacks import run_layers

Sublayer = Callable[[Array], Array]


@parts.part
class BlockParams(struct.PyTreeNode):
    """The two sublayers, each with its norm."""

    attention: AttentionParams = parts.slot(AttentionParams)
    attention_norm: Norm | None = parts.slot(Norm, "embed")
    ffn: FeedForwardParams = parts.slot(FeedForwardParams)
    ffn_norm: Norm | None = parts.slot(Norm, "embed")


@parts.part
class StackParams(struct.PyTreeNode):
    """`blocks` is a tuple of `BlockParams`, or with `scan_layers=True` one `BlockParams` with a leading layer axis."""

    blocks: Any = parts.layers(BlockParams)
    final_norm: Norm | None = parts.slot(Norm, "embed", default=None)


def add_and_norm(
    norm: Norm | None, x: Array, sublayer: Sublayer, cfg: Config, valid: Array | None, key: Array | None
) -> Array:
    def branch(h: Array) -> Array:
        return dropout(layouts.as_stream(sublayer(layouts.as_stream(h, x)), x), cfg.dropout, key)

    if cfg.norm_placement == "post":
        return zero_padding(normalize(norm, x + branch(x), cfg), valid)
    return zero_padding(x + branch(normalize(norm, x, cfg)), valid)


def run_block(params: BlockParams, x: Array, cfg: Config, info: Relations, key: Array | None, tap: Tap) -> Array:
    """The one block, on checked input whose padded rows are zero. Decoding and tracing watch it through `tap`."""
    checks.instance("params", params, BlockParams)
    params, keys = layouts.without_fsdp(params), split_key(key, 4)

    def multi_head(h: Array) -> Array:
        return tap("attn_out", run_attention(params.attention, h, h, cfg, info, keys[0], tap))

    def ffn(h: Array) -> Array:
        return tap("mlp_out", feed_forward(params.ffn, tap("mlp_in", h), cfg, key=keys[1]))

    x = tap("resid_pre", x)
    h = tap("resid_mid", add_and_norm(params.attention_norm, x, multi_head, cfg, info.valid, keys[2]))
    return tap("resid_post", add_and_norm(params.ffn_norm, h, ffn, cfg, info.valid, keys[3]))


def run_stack(
    params: StackParams,
    x: Array,
    cfg: Config,
    info: Relations,
    key: Array | None = None,
    make_tap: MakeTap = Tap,
    memory: Any = None,
) -> tuple[Array, Any, dict[str, Array]]:
    """Each block in turn, then the final norm. Returns the output with the taps' memory and captures."""
    checks.instance("params", params, StackParams)

    def layer(block: BlockParams, x: Array, key: Array | None, tap: Tap) -> Array:
        return run_block(block, x, cfg, info, key, tap)

    x, memory, captured = run_layers(layer, params.blocks, zero_padding(x, info.valid), cfg, key, make_tap, memory)
    return zero_padding(normalize(params.final_norm, x, cfg), info.valid), memory, captured


def residual(
    norm_params: Norm | None,
    x: Float[ArrayLike, "*batch d_model"],
    sublayer: Sublayer,
    cfg: Config,
    *,
    mask: Mask | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch d_model"]:
    """Add & Norm round any `sublayer(h)`: LN(x + sublayer(x)) post-norm, x + sublayer(LN(x)) pre-norm.

    Padded rows are zeroed on entry and on exit. `key` switches on `cfg.dropout`, on the sublayer's output. This
    function is not compiled by itself, since each new closure would compile it again: call it under your `jit`.
    """
    masks.check_concrete("mask", mask)
    x = read_input(x, cfg)
    valid = masks.read(mask, x.shape[:-1]).valid

    def checked(h: Array) -> Array:
        y = jnp.asarray(sublayer(zero_padding(h, valid)))
        if y.shape != h.shape:
            raise ValueError(f"sublayer must return its input's shape {h.shape}, got {y.shape}")
        return zero_padding(y.astype(h.dtype), valid)

    return add_and_norm(norm_params, zero_padding(x, valid), checked, cfg, valid, key)


@masks.jit_with_masks
def block(
    params: BlockParams,
    x: Float[ArrayLike, "*batch length d_model"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch length d_model"]:
    """One Transformer block (Vaswani et al., 2017; pre-norm: Xiong et al., 2020). Padded rows come out as zeros.

    Sinusoidal and learned encodings are not added here: add them to x, or use `embed`. `positions` is for RoPE and
    ALiBi, `bias` is added to the attention scores, and `key` switches on dropout.

    >>> cfg = Config(d_model=8, num_heads=2)
    >>> block(init_block(jax.random.key(0), cfg), jnp.ones((5, 8)), cfg).shape
    (5, 8)
    """
    x = read_input(x, cfg, "length")
    info = for_self_attention(x, cfg, mask, bias, positions)
    run = jax.checkpoint(run_block, static_argnums=5) if cfg.remat else run_block
    return run(params, zero_padding(x, info.valid), cfg, info, key, Tap())


@masks.jit_with_masks
def stack(
    params: StackParams,
    x: Float[ArrayLike, "*batch length d_model"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch length d_model"]:
    """`cfg.num_layers` blocks, then the final norm if there is one. The keywords are those of `block`."""
    x = read_input(x, cfg, "length")
    return run_stack(params, x, cfg, for_self_attention(x, cfg, mask, bias, positions), key)[0]


@jax.jit
def init_block(key: Array, cfg: Config) -> BlockParams:
    """The parts as in `init_attention`, `init_feed_forward` and `init_norm`."""
    attention, ffn = jax.random.split(key)
    return BlockParams(init_attention(attention, cfg), init_norm(cfg), init_feed_forward(ffn, cfg), init_norm(cfg))


def init_stack(key: Array, cfg: Config) -> StackParams:
    """Independent blocks, the same for one key in either layout. A pre-norm stack gets a final norm."""
    keys = jax.random.split(key, cfg.num_layers)
    blocks = jax.vmap(init_block, (0, None))(keys, cfg) if cfg.scan_layers else tuple(init_block(k, cfg) for k in keys)
    return StackParams(blocks, init_norm(cfg) if cfg.norm_placement == "pre" else None)
