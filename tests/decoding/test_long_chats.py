"""A cache gives what the whole history would, however long it has been in use, or else the row is refused."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, normal, token_ids

import jaxformer as jf
from jaxformer.interop.hub.generation import PublishedRules

CFG = SMALL.replace(positions="rope", norm_placement="pre", num_layers=1)
PARAMS = make(jf.init_transformer, CFG)
PROMPT, REPLY = token_ids(2, 3), token_ids(2, 2, seed=1)
SETTINGS = {"penalty": {"repetition_penalty": 3.0}, "n-grams": {"process": PublishedRules(no_repeat_ngram=1)}}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_second_turn_remembers_the_first(name):
    settings = SETTINGS[name] | {"max_new_tokens": 3}
    first = jf.generate(PARAMS, PROMPT, CFG, max_new_tokens=3, return_details=True)
    earlier = np.concatenate([PROMPT, first.tokens], axis=1)
    whole = np.concatenate([earlier, REPLY], axis=1)
    expected = jf.generate(PARAMS, whole, CFG, **settings)
    by_hand = jf.decode(PARAMS, earlier, CFG, jf.init_cache(CFG, 2, 11, keep_tokens=True))[1]
    for cache in (first.cache, by_hand):
        np.testing.assert_array_equal(jf.generate(PARAMS, REPLY, CFG, cache=cache, **settings), expected)
    beams = jf.beam_search(PARAMS, REPLY, CFG, cache=first.cache, beams=2, **settings)
    close(beams, jf.beam_search(PARAMS, whole, CFG, beams=2, **settings))

    without_ids = by_hand.replace(tokens=None).reset(np.array([False, True]))
    with pytest.raises(ValueError, match="keep_tokens=True"):
        jf.generate(PARAMS, REPLY, CFG, cache=without_ids, **settings)
    traced = jax.jit(lambda cache: jf.generate(PARAMS, REPLY, CFG, cache=cache, **settings))(without_ids)
    assert (traced == -1).all(axis=1).tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rope", "alibi"])
def test_a_window_that_is_longer_than_the_first_turn_rolls_later(positions):
    cfg, cache, history = CFG.replace(window=24, positions=positions), None, []
    for turn in range(8):
        prompt = token_ids(1, 3, seed=turn)
        made = jf.generate(PARAMS, prompt, cfg, max_new_tokens=4, cache=cache, return_details=True)
        cache, history = made.cache, [*history, *prompt[0], *made.tokens[0].tolist()]
    assert cache.layers[0]["k"].shape[-2] == 24 and cache.tokens[0, :56].tolist() == history
    expected = jax.nn.log_softmax(reference.transformer(PARAMS, history, cfg))[np.arange(51, 55), history[52:]]
    close(made.log_probs[0], expected, 5e-5)
    stored = flax.serialization.from_bytes(jf.init_cache(cfg, 1, 24), flax.serialization.to_bytes(cache))
    assert jax.tree.structure(stored) == jax.tree.structure(cache)


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rope", "alibi"])
def test_a_rolling_cache_goes_on_for_a_billion_tokens(positions):
    cfg, x = CFG.replace(window=3, positions=positions), normal(2, 8, 16)
    cache, outputs = jf.init_cache(cfg, 2, 4, rolling=True), []
    cache = cache.replace(length=jnp.array([2**26 - 3, 2**30 - 3]))  # Its three keys leave the window first.
    for chunk in (slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 8)):
        y, cache = jf.decode_stack(PARAMS.stack, x[:, chunk], cfg, cache)
        outputs.append(y)
    close(np.concatenate(outputs, axis=1)[:, 2:], jf.stack(PARAMS.stack, x, cfg)[:, 2:], 5e-5)
    assert cache.layers[0]["k"].shape[-2] == 3


@pytest.mark.slow
def test_a_cache_without_a_limit_keeps_ids_in_calls_that_cannot_grow_it():
    cfg = CFG.replace(window=2)
    cache = jf.generate(PARAMS, PROMPT, cfg, max_new_tokens=1, return_details=True).cache
    cache = jf.decode(PARAMS, token_ids(2, 30), cfg, cache)[1]
    np.testing.assert_array_equal(np.asarray(cache.tokens)[:, 4:34], token_ids(2, 30))


def nan_rows(cache, **keywords):
    logits = jax.jit(jf.decode)(PARAMS, REPLY, CFG, cache, **keywords)[0]
    return np.isnan(logits).any(axis=(1, 2)).tolist()


@pytest.mark.slow
def test_a_bidirectional_run_is_never_cut():
    marks, empty = np.array([[0, 1, 1], [1, 1, 0]]), jf.init_cache(CFG, 2, 8)
    cache = jf.decode(PARAMS, PROMPT, CFG, empty, mask=jf.Mask(bidirectional=marks))[1]
    with pytest.raises(ValueError, match="into a bidirectional run"):
        cache.rewind(1)
    assert nan_rows(jax.jit(jf.Cache.rewind)(cache, 1)) == [True, False]
    assert cache.rewind(np.array([2, 1])).length.tolist() == [1, 2]

    more = jf.Mask(bidirectional=np.array([1, 0]))
    with pytest.raises(ValueError, match="began in an earlier call"):
        jf.decode(PARAMS, REPLY, CFG, cache, mask=more)
    assert nan_rows(cache, mask=more) == [True, False]
    assert nan_rows(jf.decode(PARAMS, REPLY, CFG, cache)[1], mask=more) == [False, False]


def test_rewinding_too_far_under_jit_spoils_the_row_until_it_is_reset():
    cache = jf.decode(PARAMS, REPLY, CFG, jf.init_cache(CFG, 2, 8))[1]
    spoilt = jax.jit(jf.Cache.rewind)(cache, np.array([99, 1]))
    assert nan_rows(spoilt) == [True, False] and nan_rows(spoilt.reset(np.array([True, False]))) == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "inputs"), [("bfloat16", "float32"), ("float32", "float64")])
def test_only_a_cache_whose_dtype_was_chosen_rounds(weights, inputs):
    cfg = CFG.replace(param_dtype=weights, num_layers=2, layer_pattern=({"mixer": "mamba2"}, {"cross_attention": True}))
    with jax.enable_x64(inputs == "float64"):
        params, x, context = make(jf.init_stack, cfg), normal(1, 4, 16, dtype=inputs), normal(1, 3, 16, dtype=inputs)
        context = context.astype(jnp.dtype(weights))  # So its keys are first made too narrow.
        cache = jf.cache_context(params, context, cfg, jf.init_cache(cfg, 1, 4))
        for chunk in (slice(0, 2), slice(2, 4)):
            y, cache = jf.decode_stack(params, x[:, chunk], cfg, cache)
        close(y, jf.stack(params, x, cfg, context=context)[:, 2:], 100 * np.finfo(inputs).eps)
        chosen = jf.cache_context(params, context, cfg, jf.init_cache(cfg, 1, 4, dtype=weights))
        assert jax.eval_shape(jf.decode_stack, params, x, cfg, chosen)[1].layers[1]["k"].dtype == weights
