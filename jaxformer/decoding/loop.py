"""The state of `generate` and `stream`, and the step from one token to the next."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import layouts, unstable
from jaxformer.decoding import prompts
from jaxformer.decoding.endings import NO_TOKEN, Endings
from jaxformer.decoding.sampler import Prompt, Sampler
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords
from jaxformer.models.transformer import TransformerParams
from jaxformer.site.cache import Cache, state_names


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
    *, count: int, with_log_probs: bool = False,
) -> State:  # fmt: skip
    """The state after the prompt, with the first new token in it."""
    keywords, sampler, _ = request
    logits, cache, took_prompt = prompts.read_prompt(params, prompt, cfg, keywords, cache, count)
    zeros = jnp.zeros_like(logits[..., 0], jnp.int32)
    for_each_step = jnp.broadcast_to(zeros[..., None], (*zeros.shape, count))
    state = State(
        step=jnp.int32(0),
        token=zeros + NO_TOKEN,
        tokens=for_each_step + NO_TOKEN,
        lengths=zeros,
        has_ended=~took_prompt,
        log_probs=for_each_step.astype(logits.dtype) if with_log_probs else None,
        prompt=Prompt(prompts.real_tokens(prompt, keywords), cache.length) if sampler.reads_prompt else None,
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
