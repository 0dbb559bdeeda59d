"""`generate` and `stream`: one token after another, in one compiled loop or a step at a time."""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Integer

from jaxformer._core import checks, layouts, unstable
from jaxformer.decoding import prompts
from jaxformer.decoding.sampler import NO_TOKEN, Endings, Prompt, Sampler
from jaxformer.decoding.step import learned_length
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords, checked, requested
from jaxformer.inputs.masks import Mask
from jaxformer.models.transformer import TransformerParams
from jaxformer.site.cache import Cache, check_room, state_names


class Request(NamedTuple):
    keywords: Keywords
    sampler: Sampler
    endings: Endings


class State(NamedTuple):
    step: Array  # How many steps have been taken.
    token: Array  # [*batch]: the latest. The cache has yet to take it.
    tokens: Array  # [*batch, count]: all of them, and then -1.
    lengths: Array  # [*batch]: how many of them are the row's own, and no filler.
    has_ended: Array  # [*batch]
    log_probs: Array | None  # [*batch, count], if they are wanted.
    prompt: Prompt | None  # If the sampler reads it.
    cache: Cache

    @property
    def is_real(self) -> Array:
        """[*batch]: whether `token` is the row's own."""
        return self.lengths == self.step


def begin(
    params: TransformerParams, prompt: Any, cfg: Config, request: Request, cache: Cache | None,
    *, count: int, keeps_cache: bool, with_log_probs: bool = False,
) -> State:  # fmt: skip
    """The state after the prompt, with the first new token in it."""
    keywords, sampler, _ = request
    earlier, is_known = prompts.history(prompt, keywords, cache, sampler) if sampler.reads_prompt else (None, True)
    logits, cache, took_prompt = prompts.read_prompt(
        params, prompt, cfg, keywords, cache, count, keeps_tokens=keeps_cache
    )
    zeros = jnp.zeros_like(logits[..., 0], jnp.int32)
    for_each_step = jnp.broadcast_to(zeros[..., None], (*zeros.shape, count))
    state = State(
        step=jnp.int32(0),
        token=zeros + NO_TOKEN,
        tokens=for_each_step + NO_TOKEN,
        lengths=zeros,
        has_ended=~(took_prompt & is_known),
        log_probs=for_each_step.astype(logits.dtype) if with_log_probs else None,
        prompt=earlier,
        cache=cache,
    )
    return _with_next_token(request, state, logits) if count else state


def advance(params: TransformerParams, state: State, cfg: Config, request: Request, *, keeps_cache: bool) -> State:
    """The state after the latest token has gone through the model, and the next has been chosen."""
    # Filler does no harm among the keys of a cache that is thrown away, and a mask would cost time.
    is_real = state.is_real if keeps_cache or state_names(state.cache) else None
    logits, cache = prompts.take_step(params, state.token, cfg, state.cache, request.keywords, is_real)
    return _with_next_token(request, state._replace(cache=cache), logits)


def to_the_end(params: TransformerParams, state: State, cfg: Config, request: Request, *, keeps_cache: bool) -> State:
    """The state when every row has ended, with filler to the end of `tokens`."""

    def goes_on(state: State) -> Array:
        return (state.is_real if keeps_cache else ~state.has_ended).any()  # The cache takes the last tokens too.

    step = functools.partial(advance, params, cfg=cfg, request=request, keeps_cache=keeps_cache)
    end = lax.while_loop(goes_on, step, layouts.carry_for(step, state))
    was_made = _indices(end.tokens) < end.step
    end = end._replace(tokens=jnp.where(was_made, end.tokens, _filler(request, end)[..., None]))
    return _cut_to(end, end.cache.length - state.cache.length) if keeps_cache else end


def _cut_to(state: State, taken: Array) -> State:
    """A full cache has `taken` fewer new tokens than the row made. Such a row gives -1 from there on."""
    is_lost = (taken < state.lengths)[..., None] & (_indices(state.tokens) >= taken[..., None])
    log_probs = None if state.log_probs is None else jnp.where(is_lost, 0, state.log_probs)
    return state._replace(tokens=jnp.where(is_lost, NO_TOKEN, state.tokens), lengths=taken, log_probs=log_probs)


def _with_next_token(request: Request, state: State, logits: Array) -> State:
    sampler, endings, step = request.sampler, request.endings, state.step
    key = request.keywords.get("key")
    adjusted = sampler.adjust(logits, state.prompt, state.tokens, step)
    chosen = sampler.choose(adjusted, None if key is None else jax.random.fold_in(key, step))
    is_real = ~state.has_ended & (chosen != NO_TOKEN)
    token = jnp.where(state.has_ended, _filler(request, state), chosen)
    tokens = with_column(state.tokens, step, token)

    log_probs = state.log_probs
    if log_probs is not None:
        of_token = jnp.where(_indices(logits) == token[..., None], jax.nn.log_softmax(logits), 0).sum(axis=-1)
        log_probs = with_column(log_probs, step, jnp.where(is_real, of_token, 0))
    made = step + 1
    is_last = (made == tokens.shape[-1]) | endings.is_end_token(token) | endings.ends_with_sequence(tokens, made)
    lengths, has_ended = state.lengths + is_real.astype(jnp.int32), ~is_real | is_last
    return State(made, token, tokens, lengths, has_ended, log_probs, state.prompt, state.cache)


def _filler(request: Request, state: State) -> Array:
    """[*batch]: what follows in a row that has ended. A row that has failed goes on with -1."""
    return jnp.where(state.token == NO_TOKEN, state.token, request.endings.filler)


def with_column(x: Array, index: Array, column: Array) -> Array:
    """`x` [..., n] with `column` [...] at `index`. An index past the end changes nothing."""
    return jnp.where(_indices(x) == index, column[..., None] + jnp.zeros_like(x), x)


def _indices(like: Array) -> Array:
    return layouts.like(jnp.arange(like.shape[-1], dtype=jnp.int32), like)


def without_gradient(log_probs: Array) -> Array:
    """`log_probs` from a loop of unknown length. It has a `jvp`, and its gradient is an error that says what to do."""
    return _forward_only.bind(log_probs)


def _refuse_gradient(cotangent: Any, _: Any) -> list[Any]:
    if isinstance(cotangent, unstable.ad.Zero):
        return [cotangent]
    raise TypeError(
        "the log-probabilities from generate and beam_search have no gradient, because JAX cannot run their loop "
        "backwards. Generate first. Then differentiate training.model_loss(params, tokens, cfg, per_token=True) on the "
        "prompt and the new tokens, which gives the same numbers with a minus sign"
    )


_forward_only = unstable.Primitive("jaxformer_forward_only")
_forward_only.def_impl(lambda x: x)
_forward_only.def_abstract_eval(lambda x: x)
unstable.mlir.register_lowering(_forward_only, lambda _, x: [x])
unstable.ad.deflinear2(_forward_only, _refuse_gradient)
unstable.batching.defvectorized(_forward_only)


class Generation(NamedTuple):
    """The result of `generate` with `return_details=True`.

    Attributes:
        tokens: The new tokens, `[*batch, max_new_tokens]`.
        lengths: How many tokens each row generated, `[*batch]`. This includes its end token or stop sequence.
        log_probs: The log-probability of each token, `[*batch, max_new_tokens]`, and 0 after a row's end. They come
            from the model's own logits, so `repetition_penalty`, `process`, `temperature`, `top_k`, `top_p` and
            `min_p` do not change them.
        cache: The KV cache. It holds the prompt and each row's new tokens, with no padding or filler. Pass it as
            `cache=` to continue.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    cache: Cache


@entry.traceable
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
    """Generate the tokens that follow each prompt, by greedy decoding or by sampling.

    Decoding is greedy unless you pass a `key`. The whole loop is one compiled program. At each step, the settings act
    in this order: `repetition_penalty`, `process`, `temperature`, `top_k`, `top_p`, `min_p`.

    A row whose logits are NaN gives -1 from that step on. Under `jit`, where values cannot be checked, so does a row
    with an id outside the vocabulary, an empty prompt, a setting that is out of range, or a full cache.

    Args:
        params: The model. Its head must give logits over the vocabulary.
        prompt: The token ids, `[*batch, length]`. Each row needs at least one real token.
        cfg: The model's config, with `causal=True`.
        max_new_tokens: The most tokens to generate in each row. It is static. Together with the prompt's length, it
            can be at most 2²⁶.
        mask: Its `valid`, `[*batch, length]`, marks the real tokens of the prompt. Padding can be on either side. Its
            `rule` applies at every step, and its `bidirectional` marks runs in the prompt.
        key: A random key for sampling. It does not turn dropout on.
        temperature: A scalar that divides the logits, 1 by default. At 0, decoding is greedy.
        top_k: Sample among the k likeliest tokens. It is static.
        top_p: Sample among the fewest tokens whose probabilities add up to at least p (nucleus sampling). It is a
            scalar in `(0, 1]`.
        eos_id: The id of the end token, or several ids. A row stops when it generates any of them, and the rest of
            the row is filled with the first.
        cond: A conditioning input for parts of your own, as in `block`. It is the same at every step.
        repetition_penalty: A scalar above 0, where 1 is no penalty (Keskar et al., 2019). It applies to each token
            that occurs in the cache, the prompt or the output so far. It divides a positive logit and multiplies a
            negative one.
        min_p: Sample among the tokens that are at least p times as likely as the likeliest. It is a scalar in
            `[0, 1]`.
        process: A function `process(logits, tokens, step)` that returns new logits. `logits` is `[*batch, vocab]`.
            `tokens`, `[*batch, max_new_tokens]`, holds the new tokens so far, with -1 from index `step` on. JAX traces
            the function, so `step` is an integer array. It counts from 0.
        context: What an encoder-decoder attends to, `[*batch, S, d_context]`, from `encode_source`.
        context_mask: Its `valid`, `[*batch, S]`, marks the real tokens of the context.
        stop: Stop sequences, as lists of ids: at most 1,024 lists of at most 1,024 ids each. A row stops when its new
            tokens end with one of them. With no `eos_id`, the rest of the row is filled with the last id of the first
            sequence.
        cache: A KV cache to continue from. `prompt` is then only the tokens that the cache has not seen. The cache is
            not modified. If it is too small, a larger copy is used, except under `jit`. `repetition_penalty` sees its
            tokens too, so one from `init_cache` then needs `keep_tokens=True`.
        return_details: Whether to return the lengths, the log-probabilities and the cache too.

    Returns:
        The new tokens, `[*batch, max_new_tokens]`, without the prompt. With `return_details=True`, a `Generation`.

    Raises:
        ValueError: If `top_k`, `top_p`, `min_p` or a non-zero `temperature` is given without a `key`, or a setting is
            out of range. Also if a prompt is empty, an id is outside the vocabulary, the model is not causal, or the
            tokens would not fit in a learned position table.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> jf.generate(params, tokens, cfg, max_new_tokens=4).shape
        (1, 4)
    """
    if requested().capture:
        raise ValueError(
            "with jaxformer.trace, generate takes edits only, and cannot capture activations. "
            "To capture them, trace transformer on the prompt followed by the new tokens"
        )
    keywords = checked(mask=mask, key=key, cond=cond, context=context, context_mask=context_mask)
    count = prompts.check_request(params, prompt, cfg, keywords, max_new_tokens)
    with_details = checks.flag("return_details", return_details)
    cache = prompts.make_room(
        params, prompt, keywords, cache, count, keeps_last=with_details, keeps_tokens=with_details
    )
    if not requested().edit:  # An edit may count on the prompt's shape.
        prompt, keywords = prompts.padded(prompt, keywords)
    sampler = Sampler(repetition_penalty, process, temperature, top_k, top_p, min_p).checked(key)
    request = Request(keywords, sampler, Endings.checked(params, eos_id, stop))
    return _generate(params, prompt, cfg, request, cache, count=count, with_details=with_details)


@entry.compiled(static=("count", "with_details"))
def _generate(
    params: Any, prompt: Any, cfg: Config, request: Request, cache: Cache | None, *, count: int, with_details: bool
) -> Array | Generation:
    state = begin(
        params, prompt, cfg, request, cache, count=count, with_log_probs=with_details, keeps_cache=with_details
    )
    if count:
        state = to_the_end(params, state, cfg, request, keeps_cache=with_details)
    if state.log_probs is None:
        return state.tokens
    return Generation(state.tokens, state.lengths, without_gradient(state.log_probs), state.cache)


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
    """Generate tokens one step at a time, and yield each as soon as it is chosen.

    It gives the same tokens as `generate`, which describes the arguments in full. It is a Python loop over a compiled
    step, so it cannot run under `jit`.

    Args:
        params: The model.
        prompt: The token ids, `[*batch, length]`.
        cfg: The model's config, with `causal=True`.
        max_new_tokens: The most tokens to generate in each row.
        mask: Its `valid`, `[*batch, length]`, marks the real tokens of the prompt.
        key: A random key for sampling. Without it, decoding is greedy.
        temperature: A scalar that divides the logits.
        top_k: Sample among the k likeliest tokens.
        top_p: Sample among the fewest tokens whose probabilities add up to at least p.
        eos_id: The id of the end token, or several ids.
        cond: A conditioning input for parts of your own.
        repetition_penalty: A scalar that, above 1, makes the tokens of the prompt and the output less likely.
        min_p: Sample among the tokens that are at least p times as likely as the likeliest.
        process: A function `process(logits, tokens, step)` that returns new logits.
        context: What an encoder-decoder attends to, `[*batch, S, d_context]`.
        context_mask: Its `valid`, `[*batch, S]`, marks the real tokens of the context.
        stop: Stop sequences, as lists of ids.
        cache: A KV cache to continue from. It is not modified.

    Returns:
        An iterator that yields one token for each row, `[*batch]`, until every row has stopped. A row that stops early
        is filled as in `generate`. The iterator's `cache` attribute is a `Cache` of the prompt and the tokens yielded
        so far, so you can continue from it even after a `break`. Reading it costs one copy and one decoding step.

    Raises:
        ValueError: In the same cases as `generate`.
    """
    keywords = checked(mask=mask, key=key, cond=cond, context=context, context_mask=context_mask)
    count = prompts.check_request(params, prompt, cfg, keywords, max_new_tokens)
    cache = prompts.make_room(params, prompt, keywords, cache, count, keeps_last=False, keeps_tokens=True)
    prompt, keywords = prompts.padded(prompt, keywords)
    sampler = Sampler(repetition_penalty, process, temperature, top_k, top_p, min_p).checked(key)
    request = Request(keywords, sampler, Endings.checked(params, eos_id, stop))
    return Stream(params, cfg, request, _stream(params, prompt, cfg, request, cache, count=count))


@entry.compiled(static=("count",))
def _stream(params: Any, prompt: Any, cfg: Config, request: Request, cache: Any, *, count: int) -> State:
    return begin(params, prompt, cfg, request, cache, count=count, keeps_cache=True)


@entry.compiled(donates=1)
def _advance_in_place(params: Any, state: State, cfg: Config, request: Request) -> State:
    return advance(params, state, cfg, request, keeps_cache=True)


class Stream(Generator[Array, None, None]):
    """What `stream` returns."""

    def __init__(self, params: Any, cfg: Config, request: Request, state: State) -> None:
        self._params, self._state = params, state
        self._advance_in_place = lambda state: _advance_in_place(params, state, cfg, request)
        self._has_given_token = False
        self._is_over = state.tokens.shape[-1] == 0

    def send(self, value: None) -> Array:
        if self._is_over:
            raise StopIteration
        if self._has_given_token:
            self._state = self._advance_in_place(self._state)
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
        if rows := learned_length(self._params):
            keywords = {"mask": Mask(state.is_real[..., None])}
            check_room(state.cache, (*state.token.shape, 1), keywords, "the learned position table", rows)
        return self._advance_in_place(state).cache


@jax.jit
def _latest(token: Array, has_ended: Array) -> tuple[Array, Array]:
    """A copy of the token, which the next step will not overwrite, and whether every row has ended."""
    return jnp.copy(token), has_ended.all()


@jax.jit
def _copied(state: State) -> State:
    return jax.tree.map(jnp.copy, state)
