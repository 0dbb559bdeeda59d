"""Beam search."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Integer

from jaxformer._core import checks, folding, layouts
from jaxformer.decoding import generate, prompts
from jaxformer.decoding.generate import with_column
from jaxformer.decoding.sampler import NO_TOKEN, Endings, Sampler
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.inputs.masks import Mask
from jaxformer.models.transformer import TransformerParams
from jaxformer.site.cache import Cache

MOST_BEAMS = 4096


def beam_search(
    params: TransformerParams,
    prompt: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    beams: int,
    max_new_tokens: int,
    eos_id: ArrayLike | Sequence[int] | None = None,
    length_penalty: float = 1.0,
    mask: Mask | None = None,
    context: ArrayLike | None = None,
    context_mask: Mask | None = None,
    cond: Any = None,
    process: Callable[[Array, Array, Array], Array] | None = None,
    repetition_penalty: ArrayLike | None = None,
    early_stopping: bool | str = False,
    length_offset: int = 0,
    cache: Cache | None = None,
) -> tuple[Integer[Array, "*batch beams new"], Float[Array, "*batch beams"]]:
    r"""Find the likeliest continuations of each prompt by beam search.

    A continuation with probability $p$ and $n$ new tokens, including its end token, has this score:

    $$
    \text{score} = \frac{\log p}{(n + n_0)^\alpha}
    $$

    Args:
        params: The model.
        prompt: The token ids, `[*batch, length]`.
        cfg: The model's config, with `causal=True`.
        beams: The beam width, which is also the number of continuations returned. It can be at most 4,096.
        max_new_tokens: The most tokens in a continuation, at least 1. Each step reorders caches of this size, so keep
            it close to what you need.
        eos_id: The id of the end token, or several ids. A continuation is finished when it generates any of them, and
            the rest of it is filled with the first.
        length_penalty: The exponent α in the score, in `[-10, 10)`. Larger values favour longer continuations.
        mask: Its `valid`, `[*batch, length]`, marks the real tokens of the prompt, as in `generate`.
        context: What an encoder-decoder attends to, `[*batch, S, d_context]`.
        context_mask: Its `valid`, `[*batch, S]`, marks the real tokens of the context.
        cond: A conditioning input for parts of your own.
        process: As in `generate`, and with the same shapes, but it gets one beam's log-probabilities in place of
            logits. The scores add up what it returns.
        repetition_penalty: As in `generate`, but it acts on each beam's log-probabilities, and so on the scores.
        early_stopping: When a row's search ends, once it has `beams` finished continuations. With `True`, it ends at
            once. With `False`, it ends when the best unfinished beam, scored at its current length, beats no finished
            beam. With `"never"`, it ends only when that beam could not beat a finished beam at any length.
        length_offset: The number n₀ of prompt tokens that count in the length. Hugging Face Transformers counts a
            forced first token in this way.
        cache: A KV cache to continue from, as in `generate`. It is not modified.

    Returns:
        The new tokens, `[*batch, beams, max_new_tokens]`, and their scores, `[*batch, beams]`, best first. Where there
        are fewer continuations than beams, or the logits are NaN, the tokens are -1 and the score is `-inf`.

    Raises:
        ValueError: If a setting is out of range, a prompt is empty, an id is outside the vocabulary, the model is not
            causal, or the tokens would not fit in a learned position table.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> beams, scores = jf.beam_search(params, tokens, cfg, beams=2, max_new_tokens=4)
        >>> beams.shape, scores.shape
        ((1, 2, 4), (1, 2))
    """
    keywords = checked(mask=mask, cond=cond, context=context, context_mask=context_mask)
    count = prompts.check_request(params, prompt, cfg, keywords, checks.positive_int("max_new_tokens", max_new_tokens))
    beams = checks.positive_int("beams", beams, MOST_BEAMS)
    cache = prompts.make_room(params, prompt, keywords, cache, count, keeps_last=False, keeps_tokens=False)
    if not (isinstance(early_stopping, bool) or early_stopping == "never"):
        raise ValueError(f"early_stopping must be True, False or 'never', got {early_stopping!r}")
    rules = _Rules(
        Sampler(repetition_penalty, process).checked(None),
        Endings.checked(params, eos_id),
        checks.number("length_penalty", length_penalty, least=-10.0, below=10.0),  # Its power must fit a float.
        checks.number("length_offset", length_offset),
    )
    prompt, keywords = prompts.padded(prompt, keywords)
    return _beam_search(
        params, prompt, cfg, keywords, cache, rules, beams=beams, count=count, early_stopping=early_stopping
    )


class _Rules(NamedTuple):
    sampler: Sampler
    endings: Endings
    length_penalty: Any
    length_offset: Any

    def score(self, log_probs: Array, new_tokens: Any) -> Array:
        length = jnp.asarray(new_tokens).astype(log_probs.dtype) + self.length_offset
        return log_probs / length**self.length_penalty


class _Beams(NamedTuple):
    tokens: Array  # [*batch, n, count]
    scores: Array  # [*batch, n]

    def best(self, n: int) -> tuple["_Beams", Array]:
        """The `n` with the highest scores, and where they were."""
        scores, order = lax.top_k(self.scores, n)
        return _Beams(layouts.take_by_row(self.tokens, order), scores), order


class _State(NamedTuple):
    step: Array
    open: _Beams  # Scored by their log-probabilities.
    finished: _Beams
    may_improve: Array  # [*batch]
    cache: Cache  # Its stores have a beam axis after the batch axes. All else is the same for every beam.


def _extend(state: _State, log_probs: Array, rules: _Rules, early_stopping: bool | str) -> _State:
    """One step, from the log-probabilities [*batch, beams, vocab] that follow each open beam."""
    (*batch, beams, vocab), count = log_probs.shape, state.open.tokens.shape[-1]
    totals = state.open.scores[..., None] + log_probs
    totals = jnp.where(jnp.isfinite(totals), totals, -jnp.inf).reshape(*batch, beams * vocab)
    # So many that `beams` of them stay open, even if every beam offers every end token.
    scores, chosen = lax.top_k(totals, beams * min(1 + len(rules.endings.end_tokens), vocab))
    parents, token = chosen // vocab, chosen % vocab
    tokens = with_column(layouts.take_by_row(state.open.tokens, parents), state.step, token)

    length = state.step + 1
    ends = rules.endings.is_end_token(token) | (length == count)
    newly = jnp.where(ends & state.may_improve[..., None], rules.score(scores, length), -jnp.inf)[..., :beams]
    pool = jnp.concatenate([state.finished.tokens, tokens[..., :beams, :]], axis=-2)
    finished, _ = _Beams(pool, jnp.concatenate([state.finished.scores, newly], axis=-1)).best(beams)
    still_open, order = _Beams(tokens, jnp.where(ends, -jnp.inf, scores)).best(beams)

    best_hope, worst_finished = rules.score(still_open.scores[..., 0], length), finished.scores[..., -1]
    if early_stopping == "never":
        best_hope = jnp.maximum(best_hope, rules.score(still_open.scores[..., 0], count))
    may_improve = state.may_improve & (best_hope > worst_finished)
    if early_stopping is True:
        may_improve &= worst_finished == -jnp.inf
    parents = layouts.take_by_row(parents, order)
    cache = _map_stores(lambda x: layouts.take_by_row(x, parents), state.cache)
    return _State(length, still_open, finished, may_improve, cache)


def _map_stores(fn: Any, cache: Cache) -> Cache:
    return cache.replace(layers=jax.tree.map(fn, cache.layers), outside=jax.tree.map(fn, cache.outside))


@entry.compiled(static=("beams", "count", "early_stopping"))
def _beam_search(
    params: TransformerParams, prompt: Any, cfg: Config, keywords: Keywords, given: Cache | None, rules: _Rules,
    *, beams: int, count: int, early_stopping: bool | str,
) -> tuple[Array, Array]:  # fmt: skip
    logits, cache, took_prompt = prompts.read_prompt(params, prompt, cfg, keywords, given, count)
    before, is_known = prompts.history(prompt, keywords, given, rules.sampler)
    axis, cache = logits.ndim - 1, cache.replace(tokens=None, bidirectional=None)

    def for_each_beam(x: Array) -> Array:
        return jnp.broadcast_to(jnp.expand_dims(x, axis), (*x.shape[:axis], beams, *x.shape[axis:]))

    def extend(state: _State, logits: Array) -> _State:
        def of_one_beam(logits: Array, tokens: Array) -> Array:
            return rules.sampler.adjust(jax.nn.log_softmax(logits), before, tokens, state.step)

        return _extend(state, jax.vmap(of_one_beam, axis, axis)(logits, state.open.tokens), rules, early_stopping)

    def advance(state: _State) -> _State:
        def step(token: Array, cache: Cache) -> tuple[Array, Cache]:
            return prompts.take_step(params, token, cfg, cache, keywords)

        axes = axis, Cache(layers=axis, length=None, outside=axis)  # type: ignore[arg-type]
        token = lax.dynamic_index_in_dim(state.open.tokens, state.step - 1, axis + 1, keepdims=False)
        logits, cache = folding.vmap(step, axes)(token, state.cache)
        return extend(state._replace(cache=cache), logits)

    nothing = for_each_beam(jnp.full_like(logits[..., 0], -jnp.inf))
    blank = jnp.broadcast_to(jnp.full_like(nothing, NO_TOKEN, jnp.int32)[..., None], (*nothing.shape, count))
    first = jnp.where(layouts.like(jnp.arange(beams) == 0, nothing), jnp.zeros_like(nothing), nothing)
    cache = _map_stores(for_each_beam, cache)
    state = _State(jnp.int32(0), _Beams(blank, first), _Beams(blank, nothing), took_prompt & is_known, cache)
    state = layouts.carry_for(advance, extend(state, for_each_beam(logits)))
    tokens, scores = lax.while_loop(lambda state: state.may_improve.any(), advance, state).finished
    tokens = jnp.where(tokens == NO_TOKEN, rules.endings.filler, tokens)
    return jnp.where(scores[..., None] == -jnp.inf, NO_TOKEN, tokens), generate.without_gradient(scores)
