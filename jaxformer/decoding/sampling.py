"""`generate` and `stream`: one token after another, in one compiled loop or a step at a time."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Integer

from jaxformer._core import callables, checks
from jaxformer.config import Config
from jaxformer.decoding import loop, prompts
from jaxformer.decoding.cache import Cache, check_room
from jaxformer.decoding.choosing import Sampler
from jaxformer.decoding.endings import Endings
from jaxformer.decoding.step import learned_length
from jaxformer.embedding import as_array
from jaxformer.masks import Mask
from jaxformer.model import TransformerParams
from jaxformer.site.keywords import checked
from jaxformer.site.taps import Taps, compiled, requested, traceable


class Generation(NamedTuple):
    """What `generate` returns with `return_details=True`.

    Attributes:
        tokens: [*batch, max_new_tokens], as without details.
        lengths: [*batch]: how many of them each row made, with its end token or stop sequence.
        log_probs: [*batch, max_new_tokens]: the log-probability of each token, and 0 past a row's end. They are the
            model's own: no penalty, `process`, temperature or cut changes them.
        cache: holds the prompt and each row's new tokens, with no padding or filler. Pass it as `cache=` to go on.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    cache: Cache


@traceable
def generate(
    params: TransformerParams,
    prompt: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    max_new_tokens: int,
    mask: Mask | None = None,
    key: Array | None = None,
    temperature: ArrayLike | None = None,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    eos_id: ArrayLike | Sequence[int] | None = None,
    cond: Any = None,
    repetition_penalty: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    process: Callable[[Array, Array, Array], Array] | None = None,
    context: ArrayLike | None = None,
    context_mask: Mask | None = None,
    stop: Sequence[Sequence[int]] | None = None,
    cache: Cache | None = None,
    return_details: bool = False,
) -> Any:
    """The tokens [*batch, max_new_tokens] that follow each prompt. Greedy without a key, and at temperature 0.

    Args:
        mask: `valid` marks each prompt's real tokens; pad on either side. A `rule` holds at every step.
            `bidirectional` marks runs in the prompt.
        repetition_penalty: makes the tokens of the prompt and the output less likely, by this factor on their logits.
        process: then `process(logits, tokens, step) -> logits`. `tokens` [*batch, max_new_tokens] are the new tokens
            so far, with -1 from index `step` on.
        temperature: then divides the logits; 1 by default.
        top_k: sample among this many likeliest tokens.
        top_p: then among the fewest likeliest whose probability reaches this.
        min_p: then among those with at least this share of the likeliest one's probability.
        eos_id: one id or several. A row stops when it makes any of them, and is filled with the first.
        cond: for parts of your own, the same at every step.
        context, context_mask: what an encoder-decoder attends to, from `encode_source`, and its `valid` tokens.
        stop: sequences of ids. A row stops when its new tokens end with one of them. With no `eos_id`, it is filled
            with the last id of the first sequence.
        cache: go on from this one, which is left as it is. `prompt` is then the tokens that it has not seen. A cache
            that is too small grows, except under a trace. The penalty does not see the tokens in it.
        return_details: return a `Generation`, which also has the lengths, the log-probabilities and the cache.

    Integers cannot be NaN, so a row whose logits are NaN gives -1 from there on. Under a trace, so does a row with a
    bad id, an empty prompt, a bad setting or a full cache.

    >>> import jaxformer as jf
    >>> cfg = jf.Config(d_model=8, num_heads=2, vocab_size=11, causal=True)
    >>> generate(jf.init_transformer(jax.random.key(0), cfg), jnp.array([[3, 1]]), cfg, max_new_tokens=4).shape
    (1, 4)
    """
    if requested().capture:
        raise ValueError("generate takes edits only. To capture, trace transformer on the prompt with the new tokens")
    keywords = checked(mask=mask, key=key, cond=cond, context=context, context_mask=context_mask)
    count = prompts.check_request(params, prompt, keywords, max_new_tokens)
    with_details = checks.flag("return_details", return_details)
    cache = prompts.make_room(params, prompt, keywords, cache, count, keeps_last=with_details)
    if not requested().edit:  # An edit may count on the prompt's shape.
        prompt, keywords = prompts.padded(prompt, keywords)
    sampler = Sampler(repetition_penalty, process, temperature, top_k, top_p, min_p).checked(key)
    request = loop.Request(params, cfg, keywords, sampler, Endings.checked(params, eos_id, stop))
    return compiled(_generate, params, count=count, with_details=with_details)(request, as_array(prompt), cache)


def _generate(
    request: loop.Request, prompt: Any, cache: Cache | None, taps: Taps | None = None, *, count: int, with_details: bool
) -> Array | Generation:
    state = loop.begin(request, prompt, cache, taps, count=count, with_log_probs=with_details)
    if count:
        state = loop.to_the_end(request, state, taps, keeps_cache=with_details)
    if state.log_probs is None:
        return state.tokens
    return Generation(state.tokens, state.lengths, state.log_probs, state.cache)


def stream(
    params: TransformerParams,
    prompt: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    max_new_tokens: int,
    mask: Mask | None = None,
    key: Array | None = None,
    temperature: ArrayLike | None = None,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    eos_id: ArrayLike | Sequence[int] | None = None,
    cond: Any = None,
    repetition_penalty: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    process: Callable[[Array, Array, Array], Array] | None = None,
    context: ArrayLike | None = None,
    context_mask: Mask | None = None,
    stop: Sequence[Sequence[int]] | None = None,
    cache: Cache | None = None,
) -> "Stream":
    """The tokens of `generate`, one for each row at a time, as soon as they are made.

    It ends when every row has stopped. This is a Python loop over a compiled step, so it cannot go under `jit`.

    Returns:
        An iterator of [*batch] tokens. Its attribute `cache` holds the prompt and the tokens that it has given so far,
        so a conversation can go on from it, even after a `break`.
    """
    keywords = checked(mask=mask, key=key, cond=cond, context=context, context_mask=context_mask)
    count = prompts.check_request(params, prompt, keywords, max_new_tokens)
    cache = prompts.make_room(params, prompt, keywords, cache, count, keeps_last=False)
    prompt, keywords = prompts.padded(prompt, keywords)
    sampler = Sampler(repetition_penalty, process, temperature, top_k, top_p, min_p).checked(key)
    request = loop.Request(params, cfg, keywords, sampler, Endings.checked(params, eos_id, stop))
    return Stream(request, compiled(loop.begin, params, count=count)(request, as_array(prompt), cache))


class Stream(Generator[Array, None, None]):
    """What `stream` returns."""

    def __init__(self, request: loop.Request, state: loop.State) -> None:
        self._request, self._state = request, state
        self._advance_in_place = callables.jit_for(loop.advance, request.params, donate=1, keeps_cache=True)
        self._has_given_token = False
        self._is_over = state.tokens.shape[-1] == 0

    def send(self, value: None) -> Array:
        if self._is_over:
            raise StopIteration
        if self._has_given_token:
            self._state = self._advance_in_place(self._request, self._state)
        token, self._is_over = _latest(self._state.token, self._state.has_ended)
        self._has_given_token = True
        return token

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> Array:
        self._is_over = True
        return super().throw(kind, value, traceback)

    @property
    def cache(self) -> Cache:
        """The cache with the prompt and the tokens given so far. Reading it costs a copy and one step."""
        state = _copied(self._state)
        if not self._has_given_token:
            return state.cache
        if rows := learned_length(self._request.params):
            is_real = Mask(state.is_real[..., None])
            check_room(state.cache, (*state.token.shape, 1), is_real, "the learned position table", rows)
        return self._advance_in_place(self._request, state).cache


@jax.jit
def _latest(token: Array, has_ended: Array) -> tuple[Array, Array]:
    """A copy of the token, which the next step will not overwrite, and whether every row has ended."""
    return jnp.copy(token), has_ended.all()


@jax.jit
def _copied(state: loop.State) -> loop.State:
    return jax.tree.map(jnp.copy, state)
