"""`generate`: choosing tokens, in one compiled loop."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Integer

from jaxformer._core import checks
from jaxformer._core.dtypes import at_least_float32
from jaxformer.config import Config
from jaxformer.decoding.cache import count_real, init_cache
from jaxformer.decoding.step import decode_hidden, learned_length
from jaxformer.embedding import EmbeddingParams, as_array, read_tokens, run_embedding
from jaxformer.layers.scope import Options, Scope
from jaxformer.layers.taps import NO_PROBE, Probe, Taps, compiled
from jaxformer.masks import Mask
from jaxformer.model import TransformerParams, check_tokens, run_head
from jaxformer.sharding import layouts

NO_TOKEN = -1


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
) -> Integer[Array, "*batch new"]:
    """The `max_new_tokens` tokens that follow each prompt. Greedy without a key, and at temperature 0.

    Args:
        mask: `valid` marks each prompt's real tokens; pad on either side.
        temperature: divides the logits; 1 by default.
        top_k: sample among this many likeliest tokens.
        top_p: then among the fewest likeliest whose probability reaches this.
        eos_id: one id or several. A row stops at any of them, and is filled with the first.
        cond: for parts of your own, the same at every step.

    Integers cannot be NaN, so a row whose logits are NaN gives -1 from there on. Under a trace, so does a row with a
    bad id, an empty prompt or a bad setting.

    >>> import jaxformer as jf
    >>> cfg = jf.Config(d_model=8, num_heads=2, vocab_size=11, causal=True)
    >>> generate(jf.init_transformer(jax.random.key(0), cfg), jnp.array([[3, 1]]), cfg, max_new_tokens=4).shape
    (1, 4)
    """
    return probed_generate(
        NO_PROBE, params, prompt, cfg, Options(mask, key=key, cond=cond),
        max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, eos_id=eos_id,
    )[0]  # fmt: skip


def probed_generate(
    probe: Probe, params: Any, prompt: Any, cfg: Config, options: Options, *,
    max_new_tokens: int, temperature: Any = None, top_k: int | None = None, top_p: Any = None, eos_id: Any = None,
) -> Any:  # fmt: skip
    if probe.capture:
        raise ValueError("generate takes edits only. To capture, trace transformer on the prompt with the new tokens")
    check_tokens(params, prompt, options)
    prompt = as_array(prompt)
    if isinstance(max_new_tokens, bool) or max_new_tokens != 0:
        max_new_tokens = checks.positive_int("max_new_tokens", max_new_tokens, checks.MOST_TOKENS)
    top_k = None if top_k is None else checks.positive_int("top_k", top_k)
    _check_sampling(options.key, temperature, top_k, top_p)
    if isinstance(params.embedding, EmbeddingParams):
        checks.indices("eos_id", eos_id, len(params.embedding.tokens), None, "token")
    if (lengths := count_real(np.shape(prompt), options.mask)) is not None and lengths.size:
        if lengths.min() == 0:
            raise ValueError("every prompt needs at least one real token, but one is empty")
        rows = learned_length(params)
        if rows is not None and lengths.max() + max_new_tokens - 1 > rows:  # The last token is never fed back.
            raise ValueError(
                f"a prompt of {lengths.max()} tokens and max_new_tokens={max_new_tokens} pass the end of the learned "
                f"position table, which has max_len={rows} rows"
            )
    run = compiled(_generate, probe, count=max_new_tokens, top_k=top_k)
    return run(params, prompt, cfg, options, temperature, top_p, as_array(eos_id))


def _check_sampling(key: Array | None, temperature: Any, top_k: int | None, top_p: Any) -> None:
    for name, value in (("temperature", temperature), ("top_p", top_p)):
        if np.ndim(value):
            raise ValueError(f"{name} must be a scalar (vmap for one per row), got shape {np.shape(value)}")
    heat, mass = checks.concrete(temperature), checks.concrete(top_p)
    if heat is not None:
        checks.number("temperature", heat.item())
    if mass is not None and not 0 < checks.number("top_p", mass.item()) <= 1:
        raise ValueError(f"top_p must lie in (0, 1], got {top_p}")
    settings = {"temperature": None if heat == 0 else temperature, "top_k": top_k, "top_p": top_p}
    if key is None and (given := [name for name, value in settings.items() if value is not None]):
        raise ValueError(
            f"{' and '.join(given)} without key=: sampling needs a key, and greedy decoding reads none of them"
        )


def _choose(logits: Array, key: Array | None, temperature: Any, top_k: int | None, top_p: Any) -> Array:
    """One token for each row of logits [*batch, vocab]."""
    logits = logits.astype(at_least_float32(logits.dtype))
    peak = logits.max(axis=-1, keepdims=True)
    best, sound = lax.argmax(logits, logits.ndim - 1, jnp.int32), jnp.isfinite(peak[..., 0])
    if key is None:
        return jnp.where(sound, best, NO_TOKEN)

    temperature = jnp.asarray(1 if temperature is None else temperature).astype(logits.dtype)
    sound &= (temperature >= 0) & (temperature < math.inf)
    scaled = (logits - peak) / jnp.where(temperature > 0, temperature, 1)
    if ranked := top_k is not None or top_p is not None:
        scaled, ids = lax.top_k(scaled, min(top_k or scaled.shape[-1], scaled.shape[-1]))
    if top_p is not None:
        top_p, shares = jnp.asarray(top_p).astype(logits.dtype), jax.nn.softmax(scaled)
        sound &= (top_p > 0) & (top_p <= 1)
        scaled = jnp.where((jnp.cumsum(shares, axis=-1) - shares < top_p) | (top_p == 1), scaled, -jnp.inf)
    drawn = lax.argmax(scaled + jax.random.gumbel(key, scaled.shape, scaled.dtype), scaled.ndim - 1, jnp.int32)
    if ranked:
        drawn = jnp.take_along_axis(ids, drawn[..., None], axis=-1)[..., 0]
    return jnp.where(sound, jnp.where(temperature > 0, drawn, best), NO_TOKEN)


def _generate(
    taps: Taps, params: TransformerParams, prompt: Any, cfg: Config, options: Options,
    temperature: Any, top_p: Any, eos_id: Any, *, count: int, top_k: int | None,
) -> Array:  # fmt: skip
    key, options = options.key, options._replace(key=None)  # The key is for sampling, and dropout stays off.
    prompt = read_tokens(prompt, "prompt")
    *batch, length = prompt.shape
    stops = (
        None if eos_id is None or not jnp.size(eos_id) else checks.integers("eos_id", eos_id).astype(jnp.int32).ravel()
    )
    dtype = jax.eval_shape(lambda: run_embedding(params.embedding, prompt, cfg, options, None)[0]).dtype
    cache = init_cache(cfg, batch, length + count, dtype=dtype)
    x, cache, scope = decode_hidden(taps, params, prompt, cfg, cache, options, empty=True)
    mask = scope.mask
    if count == 0:
        return prompt[..., :0].astype(jnp.int32)
    if mask.valid is None:
        x = x[..., -1:, :]
    else:
        last = mask.valid & (jnp.cumsum(mask.valid, axis=-1, dtype=jnp.int32) == cache.length[..., None])
        x = jnp.where(last[..., None], x, 0).sum(axis=-2, keepdims=True)

    def choose(x: Array, length: Array, step: Any) -> Array:
        scope = Scope.open(cfg, x.shape[:-1], Options(positions=length[..., None] - 1, cond=options.cond), taps)
        step_key = None if key is None else jax.random.fold_in(key, step)
        return _choose(run_head(params, x, scope)[..., 0, :], step_key, temperature, top_k, top_p)

    def finished(token: Array) -> Array:
        ended = token == NO_TOKEN
        return (
            ended if stops is None else ended | (token[..., None] == stops.reshape(*[1] * token.ndim, -1)).any(axis=-1)
        )

    def filler(token: Array) -> Array:
        return token if stops is None else jnp.where(token == NO_TOKEN, token, stops[0])

    steps = jnp.arange(count, dtype=jnp.int32).reshape(*[1] * len(batch), count)

    def write(out: Array, step: Any, token: Array) -> Array:
        """Also fills the rest of the row, since the loop ends as soon as every row has finished."""
        zeros = jnp.zeros_like(out)
        return jnp.where(
            steps < step, out, jnp.where(steps == step, zeros + token[..., None], zeros + filler(token)[..., None])
        )

    def advance(state: Any) -> Any:
        step, token, out, cache = state
        x, cache, _ = decode_hidden(
            taps, params, jnp.maximum(token, 0)[..., None], cfg, cache, options._replace(mask=Mask(rule=mask.rule))
        )
        token = jnp.where(finished(token), filler(token), choose(x, cache.length, step))
        return step + 1, token, write(out, step, token), cache

    first = jnp.where(cache.length > 0, choose(x, cache.length, 0), NO_TOKEN)
    state = layouts.carry_for(advance, (jnp.int32(1), first, write(first[..., None] + 0 * steps, 0, first), cache))
    return lax.while_loop(lambda state: (state[0] < count) & ~finished(state[1]).all(), advance, state)[2]
