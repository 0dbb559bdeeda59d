"""A whole model: embedding, stack and head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, parts
from jaxformer.blocks import StackParams
from jaxformer.config import Config, read_input
from jaxformer.embedding import (
    EmbeddingParams,
    as_array,
    check_ids,
    embedding_reads_positions,
    init_embedding,
    our_embedding,
    run_embedding,
    token_table,
)
from jaxformer.heads import HeadParams as HeadParams  # Pickles look for it here.
from jaxformer.heads import run_head
from jaxformer.layers.linear import normal
from jaxformer.layers.signals import Frames, mask_by_tokens
from jaxformer.masks import Mask
from jaxformer.site.dropout import later_keys, split_key
from jaxformer.site.keywords import Keywords, checked, refuse_unread
from jaxformer.site.record import Record
from jaxformer.site.taps import Taps, compiled, traceable
from jaxformer.stacks import final_norm, init_stack, run_stack


@parts.part
@parts.grown("encoder")
class TransformerParams(struct.PyTreeNode):
    """A whole model. `head` is None in one that has no logits. Either end may be a part of your own.

    In an encoder-decoder these are the decoder's parts, and `encoder` is another such model with no head.
    """

    embedding: Any = parts.slot(EmbeddingParams)
    stack: StackParams = parts.slot(StackParams)
    head: Any = parts.slot(HeadParams)
    encoder: Any = parts.slot("TransformerParams", default=None)


def init_transformer(key: Array, cfg: Config) -> TransformerParams:
    """The parts as in `init_embedding` and `init_stack`. The head's kernel has deviation 1 / (4 √d_model), so the
    first loss is near log(vocab_size).

    An encoder shares the token table if its config has no `vocab_size`, or the same one with `tie_embeddings` here.
    """
    keys = jax.random.split(key, 3)
    embedding = init_embedding(keys[0], cfg)
    shape = embedding.tokens.shape[::-1]
    head = HeadParams(
        kernel=None if cfg.tie_embeddings else normal(keys[2], shape, cfg.d_model**-0.5 / 4, cfg.param_dtype),
        bias=jnp.zeros(shape[1], cfg.param_dtype) if cfg.use_bias else None,
    )
    encoder = None if cfg.encoder is None else _init_encoder(jax.random.fold_in(key, 3), cfg.encoder, cfg)
    return TransformerParams(embedding, init_stack(keys[1], cfg), head, encoder)


def _init_encoder(key: Array, cfg: Config, decoder: Config) -> TransformerParams:
    keys, table = jax.random.split(key), (decoder.vocab_size, decoder.d_model)
    if cfg.vocab_size is None and cfg.d_model != decoder.d_model:
        raise ValueError(f"an encoder of another d_model ({cfg.d_model}) cannot share the table: give it a vocab_size")
    if cfg.vocab_size is None or (decoder.tie_embeddings and (cfg.vocab_size, cfg.d_model) == table):
        sharing = cfg.replace(vocab_size=1, tie_embeddings=decoder.tie_embeddings)
        embedding = init_embedding(keys[0], sharing).replace(tokens=None)
    else:
        embedding = init_embedding(keys[0], cfg)
    return TransformerParams(embedding, init_stack(keys[1], cfg), None)


@traceable
def encode(
    params: TransformerParams,
    tokens: ArrayLike,
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
    cond: Any = None,
    context: Float[ArrayLike, "*batch S d_context"] | None = None,
    context_mask: Mask | None = None,
) -> Float[Array, "*batch length d_model"]:
    """Hidden states: `embed`, then `stack`. The keywords are theirs.

    `tokens` are ids [*batch, length], or the images or audio features that the embedding takes. The states have been
    through the stack's final norm, if it has one, whereas `unembed` takes states that have not.
    """
    keywords = checked(
        mask=mask, bias=bias, positions=positions, token_types=token_types, key=key, cond=cond, context=context,
        context_mask=context_mask,
    )  # fmt: skip
    check_tokens(params, tokens, keywords)
    return compiled(_encode, params)(params, as_array(tokens), cfg, keywords)


@traceable
def transformer(
    params: TransformerParams,
    tokens: ArrayLike,
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
    cond: Any = None,
    context: Float[ArrayLike, "*batch S d_context"] | None = None,
    context_mask: Mask | None = None,
) -> Array:
    """Logits [*batch, length, vocab], or a `TaskHead`'s: `encode`, then the head. Padded rows are zeros.

    >>> cfg = Config(d_model=8, num_heads=2, vocab_size=11)
    >>> transformer(init_transformer(jax.random.key(0), cfg), jnp.array([[3, 1, 4]]), cfg).shape
    (1, 3, 11)
    """
    keywords = checked(
        mask=mask, bias=bias, positions=positions, token_types=token_types, key=key, cond=cond, context=context,
        context_mask=context_mask,
    )  # fmt: skip
    check_tokens(params, tokens, keywords)
    return compiled(_transformer, params)(params, as_array(tokens), cfg, keywords)


@traceable
def encode_source(
    params: TransformerParams, source: ArrayLike, cfg: Config, *, mask: Mask | None = None, key: Array | None = None
) -> Float[Array, "*batch length d_model"]:
    """The encoder's hidden states, which the decoder takes as `context=`, with this same mask as `context_mask=`.

    >>> cfg = Config(d_model=8, num_heads=2, vocab_size=11, causal=True, encoder=Config(d_model=8, num_heads=2))
    >>> params = init_transformer(jax.random.key(0), cfg)
    >>> transformer(params, [[0, 5]], cfg, context=encode_source(params, [[3, 1, 4]], cfg)).shape
    (1, 2, 11)
    """
    checks.instance("params", params, TransformerParams)
    checks.instance("cfg", cfg, Config)
    if params.encoder is None or cfg.encoder is None:
        raise ValueError("encode_source needs params.encoder and cfg.encoder. For a model with one stack, use encode")
    encoder = params.encoder
    tables = our_embedding(encoder.embedding)
    if isinstance(tables, EmbeddingParams) and tables.tokens is None:
        shared = tables.replace(tokens=token_table(params.embedding))
        encoder = jax.tree.map(lambda x: shared if x is tables else x, encoder, is_leaf=lambda x: x is tables)
    (key,) = later_keys(key, 2)  # So that one key can serve the encoder and the decoder.
    return encode(encoder, source, cfg.encoder, mask=mask, key=key)


@jax.jit
def unembed(
    params: TransformerParams, h: Float[ArrayLike, "*batch d_model"], cfg: Config, *, cond: Any = None
) -> Float[Array, "*batch vocab"]:
    """The final norm and the head, on any point of the residual stream: the logit lens (nostalgebraist, 2020).

    `h` may have any leading axes, such as the layer axis of what `trace` captures.

    What `encode` returns has been through the final norm already, and this would apply it a second time. For those
    states, leave the norm out: `unembed(modify(params, "stack.final_norm", lambda _: None), h, cfg)`.
    """
    checks.instance("params", params, TransformerParams)
    h, keywords = read_input(h, cfg, name="h"), checked(cond=cond)
    refuse_unread(keywords, params, cfg)
    nothing_was_sent = {"receive": "unembed runs no layer. Give it params whose final norm and head receive nothing"}
    record = Record.open(cfg, h.shape[:-1], keywords).replace(refusals=nothing_was_sent)
    return run_head(params, final_norm(params.stack, h, record), record)


def check_tokens(params: Any, tokens: Any, keywords: Keywords) -> None:
    checks.instance("params", params, TransformerParams)
    check_ids(params.embedding, tokens, keywords)


def _encode(params: TransformerParams, tokens: Any, cfg: Config, keywords: Keywords, taps: Taps | None = None) -> Array:
    return hidden_states(params, tokens, cfg, keywords, taps)[0]


def _transformer(params: Any, tokens: Any, cfg: Config, keywords: Keywords, taps: Taps | None = None) -> Array:
    return run_head(params, *hidden_states(params, tokens, cfg, keywords, taps))


def hidden_states(params: Any, tokens: Any, cfg: Config, keywords: Keywords, taps: Taps | None) -> tuple[Array, Record]:
    embedding_key, stack_key = split_key(keywords.get("key"), 2)
    keywords = with_context_mask_by_tokens(params, keywords)
    x, record = run_embedding(params.embedding, tokens, cfg, keywords | {"key": embedding_key}, taps)
    refuse_unread(keywords, params, cfg, embedding_reads_positions=embedding_reads_positions(params.embedding, cfg))
    record = record.replace(key=stack_key)
    return run_stack(params.stack, x, record), record


def with_context_mask_by_tokens(params: Any, keywords: Keywords) -> Keywords:
    """The mask that an audio encoder took may be by frames, and it serves as the context's mask too."""
    encoder, context = getattr(params, "encoder", None), keywords.get("context")
    if encoder is None or not isinstance(encoder.embedding, Frames) or context is None or jnp.ndim(context) < 2:
        return keywords
    return keywords | {"context_mask": mask_by_tokens(keywords.get("context_mask"), jnp.shape(context)[-2])}
