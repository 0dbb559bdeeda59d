"""What `generate`, `stream` and `beam_search` share: checking a prompt, reading it, and the step that follows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import checks, layouts, parts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.decoding.context import dtype_of_context, remembered
from jaxformer.decoding.init_cache import smallest_cache
from jaxformer.decoding.sampler import Prompt, Sampler
from jaxformer.decoding.step import decode_hidden, learned_length, with_outside
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.inputs.masks import Mask
from jaxformer.models.embedding import EmbeddingParams, read_tokens, run_embedding
from jaxformer.models.heads import TaskHead, run_head
from jaxformer.models.transformer import TransformerParams, check_tokens
from jaxformer.site.cache import LEAST_IDS, MOST_LENGTH, NO_TOKEN, Cache, count_real, with_ids, with_room
from jaxformer.site.scope import Scope


def check_request(params: Any, prompt: Any, cfg: Config, keywords: Keywords, count: Any) -> int:
    """Raise for what can be seen to be wrong before tracing. Returns the number of new tokens."""
    check_tokens(params, prompt, cfg, keywords)
    if isinstance(params.head, TaskHead):
        raise ValueError("generating needs a head over the vocabulary, and params.head is a TaskHead")
    if isinstance(count, bool) or count != 0:
        count = checks.positive_int("max_new_tokens", count, checks.MOST_TOKENS)
    lengths = count_real(np.shape(prompt), keywords.get("mask"))
    if lengths is not None and (lengths == 0).any():
        raise ValueError("every prompt needs at least one real token, but one is empty")
    return count


def make_room(
    params: TransformerParams,
    prompt: Any,
    keywords: Keywords,
    cache: Cache | None,
    count: int,
    *,
    keeps_last: bool,
    keeps_tokens: bool,
) -> Cache | None:
    """The user's cache, with room for the prompt and `count` new tokens. Raises if the learned positions run out.

    The last new token goes through the model only if the cache `keeps_last`.
    """
    shape = np.shape(prompt)
    lengths = count_real(shape, keywords.get("mask"))
    if cache is not None:
        checks.instance("cache", cache, Cache)
        if np.shape(cache.length) != shape[:-1]:
            raise ValueError(f"the cache has the batch shape {np.shape(cache.length)}, but the prompt has {shape[:-1]}")
        filled = checks.concrete(cache.length)
        lengths = None if lengths is None or filled is None else lengths + filled
    if lengths is None or not lengths.size:
        return cache
    longest, rows = int(lengths.max()), learned_length(params)
    fed_back = count if keeps_last else max(count - 1, 0)
    if rows is not None and longest + fed_back > rows:
        raise ValueError(
            f"{'a prompt' if cache is None else 'a cache and a prompt'} of {longest} tokens and "
            f"max_new_tokens={count} pass the end of the learned position table, which has max_len={rows} rows"
        )
    return None if cache is None else with_room(cache, longest + count, keeps_tokens=keeps_tokens)


def padded(prompt: Any, keywords: Keywords) -> tuple[Any, Keywords]:
    """A concrete prompt padded to one of a few lengths, four in each doubling, so that few programs are compiled."""
    mask = keywords.get("mask", Mask())
    tokens, valid = checks.concrete(prompt), checks.concrete(True if mask.valid is None else mask.valid)
    if tokens is None or valid is None or valid.dtype.kind not in "biu" or count_real(tokens.shape, mask) is None:
        return prompt, keywords
    if mask.segments is not None or (isinstance(prompt, Array) and any(layouts.spec(prompt)[-1:])):
        return prompt, keywords
    marked = checks.concrete(mask.bidirectional)
    if mask.bidirectional is not None and (marked is None or marked.shape[-1:] != tokens.shape[-1:]):
        return prompt, keywords
    length = tokens.shape[-1]

    def lengthened(x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % max(16, 2 ** (length.bit_length() - 3)))])

    tokens, valid = lengthened(tokens), lengthened(np.broadcast_to(valid != 0, tokens.shape))
    if isinstance(prompt, Array) and prompt.committed and prompt.sharding.shard_shape(prompt.shape)[-1] == length:
        tokens, valid = jax.device_put((tokens, valid), prompt.sharding)
    mask = mask.replace(valid=valid, bidirectional=None if marked is None else lengthened(marked))
    return tokens, keywords | {"mask": mask}


def read_prompt(
    params: TransformerParams, prompt: Any, cfg: Config, keywords: Keywords, given: Cache | None, count: int,
    *, keeps_tokens: bool = False,
) -> tuple[Array, Cache, Array]:  # fmt: skip
    """The logits [*batch, vocab] of the first new token, the cache with the prompt in it, and the rows that took one.

    Without a `given` cache, it makes one with room for `count` more tokens.
    """
    prompt = read_tokens(prompt, "prompt")
    for_prompt = checked(mask=keywords.get("mask"), cond=keywords.get("cond"))  # Dropout stays off.
    *batch, length = prompt.shape
    if given is None:
        dtype = _dtype_of_stream(params.embedding, prompt, cfg, for_prompt)
        for_dry_run = {name: keywords[name] for name in ("cond", "context") if name in keywords}
        before = smallest_cache(params, cfg, tuple(batch), length + count, dtype, for_dry_run)
        if keeps_tokens:  # A cache with no limit may go on in calls that cannot grow it.
            before = with_ids(before, max(length + count, LEAST_IDS if before.max_len == MOST_LENGTH else 0))
    else:
        before, dtype = given, dtype_of_context(params, cfg, given, keywords.get("context"))
    if "context" in keywords:
        before = before.replace(context=remembered(params, cfg, keywords, before, dtype))
    elif "context_mask" in keywords:
        raise ValueError("context_mask was given without context")
    x, cache, scope = decode_hidden(params, prompt, cfg, before, for_prompt, entry.taps(), into_empty=given is None)
    if parts.any_users_part_asks_for_site(params.head):  # It may keep state, or receive something about every token.
        logits = _at_last_token(run_head(params, x, scope), scope.call.mask.valid)
    else:
        last = Scope.open(cfg, (*batch, 1), {"positions": cache.length[..., None] - 1}, entry.taps())
        logits = run_head(params, _at_last_token(x, scope.call.mask.valid), last)
    took_prompt = cache.length > layouts.like(before.length, cache.length)
    return logits[..., 0, :].astype(at_least_float32(x.dtype)), with_outside(cache, scope), took_prompt


def history(prompt: Any, keywords: Keywords, given: Cache | None, sampler: Sampler) -> tuple[Prompt, Array]:
    """The tokens in the `given` cache and in the prompt, and the rows that have all the ids that `sampler` needs."""
    ids = layouts.whole_rows(read_tokens(prompt, "prompt").astype(jnp.int32))
    valid = masks.read(keywords.get("mask"), ids.shape).valid
    ids = masks.fill_padding(ids, valid, NO_TOKEN)
    length = masks.zero_padding(jnp.ones_like(ids), valid).sum(axis=-1, dtype=jnp.int32)
    is_known = jnp.ones_like(length, bool)
    if given is not None:
        length += layouts.like(given.length, length)
    if given is not None and sampler.reads_earlier_ids:
        if given.tokens is not None:
            ids = jnp.concatenate([layouts.like(given.tokens, ids), ids], axis=-1)
        is_known = (ids != NO_TOKEN).sum(axis=-1, dtype=jnp.int32) >= length
        entry.fail_if(
            ~is_known.all(),
            "repetition_penalty and bans of token sequences need the ids of all the tokens in the cache, and this one "
            "has not kept them all. Start from init_cache(..., keep_tokens=True), with a max_len that covers them",
        )
    return Prompt(lax.sort((ids != NO_TOKEN, ids), num_keys=1)[1], length), is_known


def _dtype_of_stream(embedding: Any, prompt: Array, cfg: Config, keywords: Keywords) -> Any:
    if type(embedding) is EmbeddingParams and cfg.dtype is None:  # This spares tracing it a third time.
        return embedding.tokens.dtype
    return jax.eval_shape(lambda: run_embedding(embedding, prompt, cfg, keywords, None)[0]).dtype


def _at_last_token(x: Array, valid: Array | None) -> Array:
    """[*batch, 1, n]: `x` [*batch, length, n] at each row's last real token."""
    if valid is None and not layouts.spec(x)[-2]:
        return x[..., -1:, :]
    if valid is None:
        valid = jnp.ones((1,) * (x.ndim - 2) + x.shape[-2:-1], bool)
    is_last = valid & (lax.cumsum(valid.astype(jnp.int32), axis=valid.ndim - 1, reverse=True) == 1)
    return masks.zero_padding(x, is_last).sum(axis=-2, keepdims=True)


def take_step(
    params: TransformerParams, token: Array, cfg: Config, cache: Cache, keywords: Keywords,
    is_real: Array | None = None,
) -> tuple[Array, Cache]:  # fmt: skip
    """The logits [*batch, vocab] that follow one more token [*batch]. A row's cache takes it if it `is_real`."""
    valid = None if is_real is None else is_real[..., None]
    for_step = checked(
        mask=keywords.get("mask", Mask()).replace(valid=valid, bidirectional=None), cond=keywords.get("cond")
    )
    x, cache, scope = decode_hidden(params, jnp.maximum(token, 0)[..., None], cfg, cache, for_step, entry.taps())
    logits = run_head(params, x, scope)
    return logits[..., 0, :].astype(at_least_float32(x.dtype)), with_outside(cache, scope)
