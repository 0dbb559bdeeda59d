"""Running new tokens against a cache."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, Integer

from jaxformer._core import checks, layouts, parts
from jaxformer.decoding.context import check_cond
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config, period, read_input
from jaxformer.inputs.entry import Keywords, as_array
from jaxformer.inputs.masks import Mask, poison
from jaxformer.models.embedding import EmbeddingParams, our_embedding, read_tokens, run_embedding
from jaxformer.models.heads import run_head
from jaxformer.models.stack import StackParams, run_layers
from jaxformer.models.stacked_layers import read_layers
from jaxformer.models.transformer import TransformerParams, check_tokens
from jaxformer.site.cache import (
    Cache,
    check_fit,
    check_room,
    stores_of,
    wide_enough,
    with_marks,
    with_stores,
    without_stale_slots,
)
from jaxformer.site.call import Context
from jaxformer.site.dropout import split_key
from jaxformer.site.entries import Entries, place, with_records
from jaxformer.site.scope import Scope


def _check_inputs(params: Any, x: Any, cfg: Config, cache: Cache, keywords: Keywords) -> None:
    checks.instance("params", params, StackParams)
    check_room(cache, np.shape(x)[:-1], keywords, "the cache")


def _check_tokens(params: Any, tokens: Any, cfg: Config, cache: Cache, keywords: Keywords) -> None:
    check_tokens(params, tokens, cfg, keywords)
    shape = np.shape(as_array(tokens))
    check_room(cache, shape, keywords, "the cache")
    if rows := learned_length(params):
        check_room(cache, shape, keywords, "the learned position table", rows)


@entry.traceable
@entry.compiled(check=_check_inputs)
def decode_stack(
    params: StackParams,
    x: Float[ArrayLike, "*batch length d_model"],
    cfg: Config,
    cache: Cache,
    *,
    mask: Mask | None = None,
    positions: ArrayLike | None = None,
    cond: Any = None,
    reset: ArrayLike | None = None,
    key: Array | None = None,
) -> tuple[Float[Array, "*batch length d_model"], Cache]:
    """Run a stack on new inputs that follow those in a KV cache.

    This is `decode` for continuous inputs, with no embedding and no head.

    Args:
        params: The stack.
        x: The new inputs, `[*batch, length, d_model]`.
        cfg: The stack's config, with `causal=True`.
        cache: The cache, from `init_cache` or an earlier call. It is not modified.
        mask: Its `valid`, `[*batch, length]`, marks the real inputs among the new ones, as in `decode`.
        positions: The positions of the new inputs, `[*batch, length]`. By default, each row counts on from its length
            in the cache.
        cond: A conditioning input for parts of your own, as in `block`.
        reset: Booleans, `[*batch, length]`. The row starts again before each marked input, as in `decode`.
        key: A random key, which switches on dropout.

    Returns:
        The outputs, `[*batch, length, d_model]`, and a new cache that includes the new inputs.

    Raises:
        ValueError: If a row would overflow the cache. Under `jit`, that row's output is NaN instead, and its cache is
            unchanged. Also if the stack is not causal, the cache does not fit `cfg` or the batch shape, or the mask has
            `segments` or `pairs`.
    """
    keywords = entry.given(mask=mask, positions=positions, cond=cond, reset=reset, key=key)
    y, cache, scope = decode_hidden(params, x, cfg, cache, keywords, entry.taps())
    return y, with_outside(cache, scope)


@entry.traceable
@entry.compiled(check=_check_tokens)
def decode(
    params: TransformerParams,
    tokens: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    cache: Cache,
    *,
    mask: Mask | None = None,
    cond: Any = None,
    reset: ArrayLike | None = None,
    key: Array | None = None,
) -> tuple[Float[Array, "*batch length vocab"], Cache]:
    """Run a model on new tokens that follow those in a KV cache.

    It takes any number of tokens, so it serves both for the prompt and for each later step. The logits are those that
    `transformer` gives for the same tokens in the whole sequence. For an encoder-decoder, call `cache_context` first.

    Args:
        params: The model.
        tokens: The new token ids, `[*batch, length]`.
        cfg: The model's config, with `causal=True`.
        cache: The cache, from `init_cache` or an earlier call. It is not modified.
        mask: Its `valid`, `[*batch, length]`, marks the real tokens among the new ones. Padding takes no space in the
            cache. Its `rule` and `bidirectional` also apply. A bidirectional run must be passed in one call.
        cond: A conditioning input for parts of your own, as in `block`.
        reset: Booleans, `[*batch, length]`. The row starts again before each marked token, as if `Cache.reset` had
            emptied it there. Use it to train on a segment in which an agent's episodes end. The new cache holds only
            each row's last sequence, and only each sequence by itself must fit.
        key: A random key, which switches on dropout. Parts of your own get their `site.key` from it.

    Returns:
        The logits, `[*batch, length, vocab]`, and a new cache that includes the new tokens.

    Raises:
        ValueError: If a row would overflow the cache. Under `jit`, that row's logits are NaN instead, and its cache is
            unchanged. Also if a row would pass the end of a learned position table, the model is not causal, the cache
            does not fit `cfg` or the batch shape, or the mask has `segments` or `pairs`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> cache = jf.init_cache(cfg, (1,), max_len=8)
        >>> logits, cache = jf.decode(params, tokens, cfg, cache)
        >>> logits.shape, cache.length.tolist()
        ((1, 3, 10), [3])
    """
    keywords = entry.given(mask=mask, cond=cond, reset=reset, key=key)
    x, cache, scope = decode_hidden(params, tokens, cfg, cache, keywords, entry.taps())
    logits = run_head(params, x, scope)
    return logits, with_outside(cache, scope)


def learned_length(params: TransformerParams) -> int | None:
    """The rows of the model's learned position table, if it has one."""
    embedding = our_embedding(params.embedding)
    table = embedding.positions if isinstance(embedding, EmbeddingParams) else None
    return None if table is None else len(table)


def dry_run(params: Any, inputs: Array, cfg: Config, cache: Cache, keywords: Keywords) -> Cache:
    """`cache`, which has no entries, with those that these params need."""
    x, cache, scope = decode_hidden(params, inputs, cfg, cache, keywords, None, into_empty=True, is_dry_run=True)
    if isinstance(params, TransformerParams) and parts.any_users_part_asks_for_site(params.head):
        run_head(params, x, scope)
    return with_outside(cache, scope)


def decode_hidden(
    params: TransformerParams | StackParams, inputs: Any, cfg: Config, cache: Cache, keywords: Keywords, taps: Any,
    *, into_empty: bool = False, is_dry_run: bool = False,
) -> tuple[Array, Cache, Scope]:  # fmt: skip
    """The hidden states of new tokens, the cache with its layers brought up to date, and the tokens' scope."""
    if isinstance(params, StackParams):
        stack, inputs = params, read_input(inputs, cfg, "length")
        tokens = inputs[..., 0]
    else:
        stack, tokens = params.stack, read_tokens(inputs)
    checks.instance("params.stack", stack, StackParams)
    if not is_dry_run:
        check_fit(cache, read_layers(stack.blocks, cfg).groups, cfg, keywords.get("mask"), tokens.shape[:-1])
    mask, reset = masks.read(keywords.get("mask"), tokens.shape), _read_reset(keywords.get("reset"), tokens.shape)
    if reset is not None and tokens.shape[-1] == 1:  # No token needs what the row held, so attention needs no copy.
        cache, reset = cache.reset(jnp.broadcast_to(reset[..., 0], cache.length.shape)), None
    if reset is not None:  # To the parts, the new tokens are packed sequences.
        segments = jnp.cumsum(reset, axis=-1, dtype=jnp.int32)
        keywords = keywords | {"mask": keywords.get("mask", Mask()).replace(segments=segments)}
    if mask.bidirectional is not None:
        cache = with_marks(cache)
    if isinstance(params, StackParams):
        cache = wide_enough(cache, cfg, inputs.dtype)

    placement, is_refused = place(cache, tokens, mask, reset, into_empty)
    entries = Entries(cache.outside or {}, placement, is_dry_run=is_dry_run, is_of_a_layer=False)
    if isinstance(params, StackParams):
        x, scope = inputs, Scope.open(cfg, tokens.shape, keywords, taps, entries)
    else:
        embedding_key, stack_key = split_key(keywords.get("key"), 2)
        x, scope = run_embedding(params.embedding, tokens, cfg, keywords | {"key": embedding_key}, taps, entries)
        cache, scope = wide_enough(cache, cfg, x.dtype), scope.with_key(stack_key)

    cache, entries.placement = with_records(
        cache, placement, scope.call.tokens, mask.bidirectional, scope.call.positions
    )
    if cache.context is not None:
        context = Context(cache.context["states"].astype(x.dtype), Mask(cache.context["valid"]))
        check_cond(stack, cfg, cache, context, keywords.get("cond"))
        scope = scope.with_call(context=context)
    y, stores = run_layers(stack, x, scope, stores_of(cache))
    cache = cache.replace(layers=stores) if is_dry_run else with_stores(cache, stores)
    if not is_dry_run:
        scope.call.refuse_unread(params, period(cfg))
    cache = cache.replace(length=placement.after[..., 0])
    y = scope.call.poison_faulty_rows(scope.call.clear(poison(y, is_refused)))
    if reset is not None:
        cache = without_stale_slots(cache)
    return y, cache, scope


def _read_reset(reset: Any, shape: tuple[int, ...]) -> Array | None:
    if reset is None:
        return None
    if (reset := jnp.asarray(reset)).dtype != bool:
        raise TypeError(f"reset must be boolean, with True where a new sequence starts; got dtype {reset.dtype}")
    return layouts.whole_rows(checks.per_token("reset", reset, shape))


def with_outside(cache: Cache, scope: Scope) -> Cache:
    """`cache` with the state that the embedding, the final norm and the head have left in `scope`."""
    assert scope.layer.entries is not None
    return cache.replace(outside=scope.layer.entries.stores or None)
