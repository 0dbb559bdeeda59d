"""A whole model: embedding, stack and head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float, Integer

from jaxformer._core import checks, parts
from jaxformer.blocks import StackParams, init_stack, run_stack
from jaxformer.config import Config
from jaxformer.embedding import (
    EmbeddingParams,
    as_array,
    check_ids,
    embedding_reads_positions,
    init_embedding,
    run_embedding,
)
from jaxformer.layers.dropout import split_key
from jaxformer.layers.ffn import ACTIVATIONS
from jaxformer.layers.linear import Linear, linear, normal
from jaxformer.layers.norms import Norm, normalize
from jaxformer.layers.relations import attention_reads_positions, for_self_attention
from jaxformer.layers.taps import MakeTap, Tap
from jaxformer.masks import Mask, zero_padding
from jaxformer.sharding import layouts


@parts.part
class HeadParams(struct.PyTreeNode):
    """`kernel` [d_model, vocab], None when tied to the token table, and `bias`. `transform` and `norm` are BERT's."""

    transform: Linear | None = parts.slot(Linear, "embed", "embed", default=None)
    norm: Norm | None = parts.slot(Norm, "embed", default=None)
    kernel: Array | None = parts.array("embed", "vocab", default=None)
    bias: Array | None = parts.array("vocab", default=None)


@parts.part
class TransformerParams(struct.PyTreeNode):
    """A model over tokens. `head` is None in an encoder that has no logits."""

    embedding: EmbeddingParams = parts.slot(EmbeddingParams)
    stack: StackParams = parts.slot(StackParams)
    head: HeadParams | None = parts.slot(HeadParams)


def init_transformer(key: Array, cfg: Config) -> TransformerParams:
    """The parts as in `init_embedding` and `init_stack`. The head's kernel has deviation 1 / (4 √d_model), so the
    first loss is near log(vocab_size)."""
    keys = jax.random.split(key, 3)
    embedding = init_embedding(keys[0], cfg)
    shape = embedding.tokens.shape[::-1]
    head = HeadParams(
        kernel=None if cfg.tie_embeddings else normal(keys[2], shape, cfg.d_model**-0.5 / 4, cfg.param_dtype),
        bias=jnp.zeros(shape[1], cfg.param_dtype) if cfg.use_bias else None,
    )
    return TransformerParams(embedding, init_stack(keys[1], cfg), head)


def encode(
    params: TransformerParams,
    tokens: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch length d_model"]:
    """Hidden states: `embed`, then `stack`. The keywords are theirs."""
    check_tokens(params, tokens, mask, positions, token_types)
    return _compiled(params, as_array(tokens), cfg, mask, bias, positions, token_types, key, logits=False)[0]


def transformer(
    params: TransformerParams,
    tokens: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch length vocab"]:
    """Logits: `encode`, then the head. Padded rows are zeros.

    >>> cfg = Config(d_model=8, num_heads=2, vocab_size=11)
    >>> transformer(init_transformer(jax.random.key(0), cfg), jnp.array([[3, 1, 4]]), cfg).shape
    (1, 3, 11)
    """
    check_tokens(params, tokens, mask, positions, token_types)
    return _compiled(params, as_array(tokens), cfg, mask, bias, positions, token_types, key, logits=True)[0]


def check_tokens(params: Any, tokens: Any, mask: Any, positions: Any = None, token_types: Any = None) -> None:
    checks.instance("params", params, TransformerParams)
    check_ids(params.embedding, tokens, mask, positions, token_types)


def run_model(
    params: TransformerParams,
    tokens: Any,
    cfg: Config,
    mask: Mask | None = None,
    bias: Any = None,
    positions: Any = None,
    token_types: Any = None,
    key: Array | None = None,
    *,
    logits: bool,
    make_tap: MakeTap = Tap,
) -> tuple[Array, dict[str, Array]]:
    """Hidden states or logits, with what the taps captured."""
    embedding_key, stack_key = split_key(key, 2)
    x = run_embedding(params.embedding, tokens, cfg, mask, positions, token_types, embedding_key)
    if embedding_reads_positions(params.embedding, cfg) and not attention_reads_positions(cfg):
        positions = None
    info = for_self_attention(x, cfg, mask, bias, positions)
    x, _, captured = run_stack(params.stack, x, cfg, info, stack_key, make_tap)
    return zero_padding(run_head(params, x, cfg), info.valid) if logits else x, captured


_compiled = jax.jit(run_model, static_argnames="logits")


def run_head(params: TransformerParams, x: Array, cfg: Config) -> Array:
    head = params.head
    if head is None:
        raise ValueError("params.head is None, so this model has no logits: use encode for its hidden states")
    checks.instance("params.head", head, HeadParams)
    if head.transform is not None:
        transform = jax.tree.map(layouts.gathered, head.transform)
        x = ACTIVATIONS[cfg.head_activation or cfg.activation](linear(transform, layouts.keep_whole(x)))
    kernel = layouts.gathered(params.embedding.tokens).T if head.kernel is None else layouts.gathered(head.kernel)
    return linear(Linear(kernel, head.bias), layouts.keep_whole(normalize(head.norm, x, cfg)))
