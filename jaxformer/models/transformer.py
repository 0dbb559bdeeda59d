"""A whole model: embedding, stack and head."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, parts
from jaxformer._core.parts import Part, field
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config, period, read_input
from jaxformer.inputs.entry import Keywords
from jaxformer.inputs.masks import Mask
from jaxformer.layers.linear import normal
from jaxformer.models.embedding import (
    EmbeddingParams,
    Signal,
    check_ids,
    init_embedding,
    our_embedding,
    run_embedding,
    token_table,
)
from jaxformer.models.heads import HeadParams, TaskHead, run_head
from jaxformer.models.stack import StackParams, final_norm, init_stack, run_stack
from jaxformer.site.dropout import fold_in, split_key
from jaxformer.site.scope import Scope


@parts.grown("encoder")
class TransformerParams(Part):
    """The parameters of a whole model: an embedding, a stack of blocks and a head.

    In an encoder-decoder, the first three fields belong to the decoder.

    Attributes:
        embedding: The part that turns the input into `[*batch, length, d_model]`. It is an `EmbeddingParams` for token
            ids, `Patches` for images, `Frames` for audio, or a part of your own.
        stack: The `StackParams` with the blocks and the final norm.
        head: The part that turns hidden states into logits. It is a `HeadParams` for a language model, a `TaskHead` for
            classification, or a part of your own. It is `None` in a model that has no logits.
        encoder: The encoder of an encoder-decoder, which is another `TransformerParams` with no head. Otherwise `None`.
    """

    embedding: Annotated[Any, EmbeddingParams]
    stack: StackParams
    head: Annotated[Any, HeadParams]
    encoder: Annotated[Any, "TransformerParams"] = field(default=None)


def init_transformer(key: Array, cfg: Config) -> TransformerParams:
    """Create the parameters of a whole language model.

    The embedding and the stack start as described in `init_embedding` and `init_stack`. The head's kernel is normal
    with a standard deviation of `1 / (4 √d_model)`, and its bias is zero. So the first loss is close to
    `log(vocab_size)`. With `cfg.tie_embeddings` the head has no kernel, and uses the token table instead.

    If `cfg.encoder` is set, the model gets an encoder too. The encoder shares the decoder's token table in two cases:

    - `cfg.encoder.vocab_size` is `None`.
    - `cfg.tie_embeddings` is set, and both configs have the same `vocab_size` and `d_model`.

    A shared table is stored once, in the decoder, and `params.encoder.embedding.tokens` is `None`.

    Args:
        key: A JAX random key.
        cfg: The model's settings. It needs a `vocab_size`, and also a `max_len` if `positions` is `"learned"`.

    Returns:
        A `TransformerParams` with arrays of `cfg.param_dtype`. An encoder's arrays follow `cfg.encoder.param_dtype`.

    Raises:
        ValueError: If `vocab_size` or `max_len` is needed and missing, or if an encoder with no `vocab_size` has a
            different `d_model` from the decoder.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> params.embedding.tokens.shape, params.head.kernel.shape
        ((10, 16), (16, 10))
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
        raise ValueError(
            f"the encoder cannot share the decoder's token table, because its d_model is {cfg.d_model} and the "
            f"decoder's is {decoder.d_model}. Set vocab_size in cfg.encoder to give it its own table"
        )
    if cfg.vocab_size is None or (decoder.tie_embeddings and (cfg.vocab_size, cfg.d_model) == table):
        sharing = cfg.replace(vocab_size=1, tie_embeddings=decoder.tie_embeddings)
        embedding = init_embedding(keys[0], sharing).replace(tokens=None)
    else:
        embedding = init_embedding(keys[0], cfg)
    return TransformerParams(embedding, init_stack(keys[1], cfg), None)


def check_tokens(params: Any, tokens: Any, cfg: Config, keywords: Keywords) -> None:
    checks.instance("params", params, TransformerParams)
    check_ids(params.embedding, tokens, cfg, keywords)


@entry.traceable
@entry.compiled(check=check_tokens)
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
    """Compute a model's final hidden states, without its head.

    This is `embed` followed by `stack`. `block` explains the shared keywords in full. In an encoder-decoder this
    function runs the decoder, and `encode_source` runs the encoder.

    Args:
        params: The model's parameters, which `init_transformer` creates. The head may be `None`.
        tokens: Token ids, `[*batch, length]`. With a `Patches` or `Frames` embedding, images or audio features.
        cfg: The model's settings.
        mask: A `Mask` for padding and sequence packing, with fields of `[*batch, length]`.
        bias: Added to the self-attention scores, `[length, length]` or `[*batch, heads or 1, length, length]`.
        positions: Each token's position, `[*batch, length]` or `[length]`. By default, real tokens are counted from 0.
        token_types: BERT's token type ids, `[*batch, length]`. They default to 0 if the model has a table for them.
        key: A JAX random key, which switches on dropout.
        cond: Any pytree of arrays, which parts of your own read as `site.cond`.
        context: The sequence that cross-attention attends to, `[*batch, S, d_context]`.
        context_mask: A `Mask` that describes `context`, with fields of `[*batch, S]`.

    Returns:
        The hidden states, `[*batch, length, d_model]`, with zeros at padded tokens. They have passed through the
        stack's final norm, if it has one. `unembed` expects states that have not.

    Raises:
        TypeError: If `params` is not a `TransformerParams`, or token ids are not integers.
        ValueError: If a token id, a token type or a learned position lies outside its table. Under your own `jax.jit`
            the values cannot be checked, and that batch row becomes NaN instead.
        ValueError: If another input is wrong, as described in `block`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> jf.encode(params, tokens, cfg).shape
        (1, 3, 16)
    """
    keywords = entry.given(
        mask=mask, bias=bias, positions=positions, token_types=token_types, key=key, cond=cond, context=context,
        context_mask=context_mask,
    )  # fmt: skip
    return hidden_states(params, tokens, cfg, keywords)[0]


@entry.traceable
@entry.compiled(check=check_tokens)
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
    """Run a whole model, from tokens to logits.

    This is `embed`, then `stack`, then the head. `block` explains the shared keywords in full. For an encoder-decoder,
    pass the result of `encode_source` as `context`.

    Args:
        params: The model's parameters, which `init_transformer` creates.
        tokens: Token ids, `[*batch, length]`. With a `Patches` or `Frames` embedding, images or audio features.
        cfg: The model's settings.
        mask: A `Mask` for padding and sequence packing, with fields of `[*batch, length]`.
        bias: Added to the self-attention scores, `[length, length]` or `[*batch, heads or 1, length, length]`.
        positions: Each token's position, `[*batch, length]` or `[length]`. By default, real tokens are counted from 0.
        token_types: BERT's token type ids, `[*batch, length]`. They default to 0 if the model has a table for them.
        key: A JAX random key, which switches on dropout.
        cond: Any pytree of arrays, which parts of your own read as `site.cond`.
        context: The sequence that cross-attention attends to, `[*batch, S, d_context]`.
        context_mask: A `Mask` that describes `context`, with fields of `[*batch, S]`.

    Returns:
        The logits, `[*batch, length, vocab_size]`, with zeros at padded tokens. A `TaskHead` gives
        `[*batch, length, labels]` instead, or `[*batch, labels]` if it pools. The dtype is `cfg.dtype` if that is set,
        and otherwise that of the embedding.

    Raises:
        TypeError: If `params` is not a `TransformerParams`, or token ids are not integers.
        ValueError: If a token id, a token type or a learned position lies outside its table. Under your own `jax.jit`
            the values cannot be checked, and that batch row becomes NaN instead.
        ValueError: If the logits are over a vocabulary, and `cfg` does not state `causal=True` or `causal=False`.
        ValueError: If `params.head` is `None`, or another input is wrong as described in `block`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> jf.transformer(params, tokens, cfg).shape
        (1, 3, 10)
    """
    keywords = entry.given(
        mask=mask, bias=bias, positions=positions, token_types=token_types, key=key, cond=cond, context=context,
        context_mask=context_mask,
    )  # fmt: skip
    logits = run_head(params, *hidden_states(params, tokens, cfg, keywords))
    _check_causal_is_stated(params.head, logits, cfg)
    return logits


def _check_causal_is_stated(head: Any, logits: Array, cfg: Config) -> None:
    if cfg.causal is not None or isinstance(head, TaskHead):
        return
    is_over_vocabulary = parts.instances_in(head, HeadParams) or logits.shape[-1:] == (cfg.vocab_size,)
    if is_over_vocabulary and any(layer.causal is None for layer in period(cfg)):
        raise ValueError(
            "logits over a vocabulary need causal= in the Config. Write causal=True for a model that predicts the next "
            "token, which could otherwise read it. Write causal=False for one that sees both ways, as BERT does"
        )


@entry.traceable
def encode_source(
    params: TransformerParams, source: ArrayLike, cfg: Config, *, mask: Mask | None = None, key: Array | None = None
) -> Float[Array, "*batch length d_model"]:
    """Run the encoder of an encoder-decoder model.

    Pass the result to `transformer` or `generate` as `context`. Pass the same `mask` to them as `context_mask`.

    Args:
        params: The parameters of the whole model, not only of its encoder.
        source: The source's token ids, `[*batch, length]`, or the images or audio features that the encoder takes.
        cfg: The settings of the whole model. The encoder runs with `cfg.encoder`.
        mask: A `Mask` for the source's padding and packing, with fields of `[*batch, length]`.
        key: A JAX random key, which switches on the encoder's dropout. It is safe to give the decoder the same key.

    Returns:
        The encoder's hidden states, `[*batch, length, d_model]`, where `d_model` is the encoder's.

    Raises:
        ValueError: If `params.encoder` or `cfg.encoder` is `None`, or an input is wrong as described in `encode`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> encoder = jf.Config(d_model=16, num_heads=2)
        >>> cfg = encoder.replace(encoder=encoder, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> context = jf.encode_source(params, jnp.array([[1, 2, 3]]), cfg)
        >>> jf.transformer(params, jnp.array([[0, 5]]), cfg, context=context).shape
        (1, 2, 10)
    """
    entry.refuse_nesting("encode_source")
    checks.instance("params", params, TransformerParams)
    checks.instance("cfg", cfg, Config)
    if params.encoder is None or cfg.encoder is None:
        raise ValueError("encode_source needs params.encoder and cfg.encoder. For a model with one stack, use encode")
    encoder = params.encoder
    tables = our_embedding(encoder.embedding)
    if isinstance(tables, EmbeddingParams) and tables.tokens is None:
        shared = tables.replace(tokens=token_table(params.embedding))
        encoder = jax.tree.map(lambda x: shared if x is tables else x, encoder, is_leaf=lambda x: x is tables)
    key = fold_in(key, 2)  # So that one key can serve the encoder and the decoder.
    return encode(encoder, source, cfg.encoder, mask=mask, key=key)


@entry.compiled()
def unembed(
    params: TransformerParams, h: Float[ArrayLike, "*batch d_model"], cfg: Config, *, cond: Any = None
) -> Float[Array, "*batch vocab"]:
    """Turn the residual stream at any layer into logits, by applying the final norm and the head.

    This is the logit lens (nostalgebraist, 2020). Use it on the states that `trace` captures.

    The result of `encode` has passed through the final norm already, and this function would apply the norm again. For
    those states, remove the norm first: `unembed(modify(params, "stack.final_norm", lambda _: None), h, cfg)`.

    Args:
        params: The parameters of the whole model.
        h: States of the residual stream, `[..., d_model]`. Any leading axes are allowed, such as the layer axis of a
            capture from `trace`.
        cfg: The model's settings.
        cond: Any pytree of arrays, which a final norm or a head of your own reads as `site.cond`.

    Returns:
        The logits, `[..., vocab_size]`.

    Raises:
        ValueError: If `params.head` is `None`, the last axis of `h` is not `cfg.d_model`, or nothing reads `cond`.
            Also if the logits are over a vocabulary, and `cfg` does not state `causal`, or if the head has a
            `pad_id`.
    """
    checks.instance("params", params, TransformerParams)
    if any(head.pad_id is not None for head in parts.instances_in(params.head, TaskHead)):
        raise ValueError(
            "this model's head finds the end of a text by its pad_id, and unembed has no token ids. Use transformer, "
            "or set params.head.pad_id to None to classify by the last state"
        )
    h, keywords = read_input(h, cfg, name="h"), entry.given(cond=cond)
    nothing_was_sent = {"receive": "unembed runs no layer, so nothing was sent. Use a part that does not call it"}
    scope = Scope.open(cfg, h.shape[:-1], keywords).replace(refusals=nothing_was_sent)
    logits = run_head(params, final_norm(params.stack, h, scope), scope)
    scope.call.refuse_unread(params)
    _check_causal_is_stated(params.head, logits, cfg)
    return logits


def hidden_states(params: Any, tokens: Any, cfg: Config, keywords: Keywords) -> tuple[Array, Scope]:
    embedding_key, stack_key = split_key(keywords.get("key"), 2)
    keywords = with_context_mask_by_tokens(params, keywords)
    x, scope = run_embedding(params.embedding, tokens, cfg, keywords | {"key": embedding_key}, entry.taps())
    scope = scope.with_key(stack_key)
    y = run_stack(params.stack, x, scope)
    scope.call.refuse_unread(params, period(cfg))
    return y, scope


def with_context_mask_by_tokens(params: Any, keywords: Keywords) -> Keywords:
    """The mask that an audio encoder took may be by frames, and it serves as the context's mask too."""
    encoder, context = getattr(params, "encoder", None), keywords.get("context")
    if encoder is None or not isinstance(encoder.embedding, Signal) or context is None or jnp.ndim(context) < 2:
        return keywords
    return keywords | {
        "context_mask": encoder.embedding.token_mask(keywords.get("context_mask"), jnp.shape(context)[-2])
    }
