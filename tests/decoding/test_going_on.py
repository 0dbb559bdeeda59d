"""Generating from a cache, stop sequences, details, and the settings of beams."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import todays_blocks
from decoding.test_generation import CFG, MASK, PARAMS, PROMPTS, bigram
from harness import Case
from helpers import close, make, mesh_of, pieces, strict, token_ids
from jax import P

import jaxformer as jf
from jaxformer.interop.hub.generation import PublishedRules

slow = pytest.mark.slow


def log_probs_of(params, tokens, cfg):
    if cfg == todays_blocks.HYBRID:
        return Case(params, todays_blocks.twin, cfg).log_probabilities(np.array(tokens))
    logits = reference.transformer(params, tokens, cfg)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


@slow
@pytest.mark.parametrize(
    ("cfg", "scanned"),
    [
        (CFG, False),
        (CFG.replace(window=4), True),
        (CFG.replace(positions="alibi"), False),
        (todays_blocks.HYBRID, True),
    ],
    ids=["plain", "rolling", "alibi", "hybrid"],
)
def test_three_turns_are_one_sequence(cfg, scanned):
    """The rows end at different times, and the first turn's cache is too small for the second."""
    looped = make(todays_blocks.init_hybrid if cfg == todays_blocks.HYBRID else jf.init_transformer, cfg)
    params = jf.modify(looped, "stack.blocks", jf.stack_layers) if scanned else looped
    options = {"mask": MASK, "eos_id": [3, 7], "max_new_tokens": 6, "temperature": 2.0, "top_k": 9}
    rows, cache, lengths = [[], []], None, set()
    for turn in range(3):
        prompts, key = token_ids(2, 5, seed=turn), jax.random.key(turn)
        found = jf.generate(
            params, prompts, cfg.replace(scan_layers=scanned), cache=cache, key=key, return_details=True, **options
        )
        tokens, counts, log_probs = jax.device_get(found[:3])
        cache, lengths = found.cache, lengths | set(counts.tolist())
        for row, count in enumerate(counts):
            assert count == [*np.isin(tokens[row, :-1], [3, 7]), True].index(True) + 1
            rows[row] += [*prompts[row, MASK.valid[row]], *tokens[row, :count]]
            expected = log_probs_of(looped, rows[row], cfg)[np.arange(-count - 1, -1), tokens[row, :count]]
            close(log_probs[row], np.pad(expected, (0, 6 - count)), 1e-4)
        assert cache.length.tolist() == [len(row) for row in rows]
    assert len(lengths) > 1


@slow
def test_a_stream_gives_its_cache_at_any_time_and_leaves_the_given_one():
    _, given = jf.decode(PARAMS, PROMPTS, CFG, jf.init_cache(CFG, 2, 5))
    before, options = jax.tree.map(np.array, given), {"mask": MASK, "cache": given, "key": jax.random.key(0)}
    stream = jf.stream(PARAMS, PROMPTS, CFG, max_new_tokens=6, eos_id=3, **options)
    assert stream.cache.length.tolist() == [10, 8]
    for count, token in enumerate(stream, 1):
        expected = jf.generate(PARAMS, PROMPTS, CFG, max_new_tokens=count, eos_id=3, return_details=True, **options)
        assert token.tolist() == expected.tokens[:, -1].tolist()
        close(stream.cache, expected.cache)
    assert count > 2
    chex.assert_trees_all_equal(given, before)
    stream = jf.stream(PARAMS, PROMPTS, CFG, max_new_tokens=6, eos_id=3, **options)
    next(stream), stream.close()
    assert list(stream) == [] and stream.cache.length.tolist() == [11, 9]


@slow
def test_ten_turns_share_a_few_programs():
    traces, counts, cache = [], [], None

    def process(logits, tokens, step):
        traces.append(step)
        return logits

    for turn in range(10):
        options = {"max_new_tokens": 30, "process": process, "cache": cache, "return_details": True}
        cache = jf.generate(PARAMS, token_ids(1, 4 + turn), CFG, **options).cache
        counts.append(len(traces))
    assert cache.length[0] == 385 and cache.max_len == 512 and len(set(counts)) == 3


@slow
def test_beams_go_on_from_a_cache_and_from_its_context():
    params = make(jf.init_transformer, cfg := CFG.replace(encoder=CFG.replace(causal=False)))
    context = jf.encode_source(params, PROMPTS, cfg)
    cache = jf.cache_context(params, context, cfg, jf.init_cache(cfg, 2, 3))
    _, cache = jf.decode(params, PROMPTS[:, :3], cfg, cache)
    for search in (functools.partial(jf.beam_search, beams=3), jf.generate):
        expected = search(params, PROMPTS, cfg, max_new_tokens=4, context=context)
        close(search(params, PROMPTS[:, 3:], cfg, max_new_tokens=4, cache=cache), expected)
        close(search(params, PROMPTS[:, 3:], cfg, max_new_tokens=4, cache=cache, context=context), expected)


@slow
def test_under_a_trace_a_full_cache_or_an_empty_prompt_gives_no_token():
    _, cache = jf.decode(PARAMS, PROMPTS, CFG, jf.init_cache(CFG, 2, 9), mask=MASK)
    generate = jax.jit(functools.partial(jf.generate, max_new_tokens=3))
    tokens = generate(PARAMS, PROMPTS, CFG, cache=cache)  # 10 tokens do not fit, and 8 leave room for one more.
    assert (tokens == -1).tolist() == [[True] * 3, [False, False, True]]
    tokens = generate(PARAMS, PROMPTS, CFG, cache=cache, mask=jf.Mask(np.arange(5) < np.array([[1], [0]])))
    assert (tokens == -1).tolist() == [[False] * 3, [True] * 3]
    with_details = jax.jit(functools.partial(jf.generate, max_new_tokens=3, return_details=True))
    found = with_details(PARAMS, PROMPTS[:, :2], CFG, cache=cache)  # The cache must take the last token too.
    assert (found.tokens == -1).tolist() == [[False, False, True], [False] * 3] == (found.log_probs == 0).tolist()
    assert found.lengths.tolist() == [2, 3] and found.cache.length.tolist() == [9, 8]


COUNTING = bigram(np.roll(np.eye(8), 1, axis=1))  # Each token is followed by the next.


@pytest.mark.parametrize(
    ("options", "expected", "lengths"),
    [
        ({"stop": [[2, 3, 4], [6, 7]]}, [[1, 2, 3, 4, 4, 4], [3, 4, 5, 6, 7, 4]], [4, 5]),
        pytest.param(
            {"stop": [[2, 4], [3, 4]], "eos_id": 2}, [[1, 2, 2, 2, 2, 2], [3, 4, 2, 2, 2, 2]], [2, 2], marks=slow
        ),
        pytest.param({"stop": []}, [[1, 2, 3, 4, 5, 6], [3, 4, 5, 6, 7, 0]], [6, 6], marks=slow),
    ],
)
def test_stop_sequences_count_only_new_tokens(options, expected, lengths):
    params, cfg = COUNTING
    found = jf.generate(params, [[0], [2]], cfg, max_new_tokens=6, return_details=True, **options)
    assert found.tokens.tolist() == expected and found.lengths.tolist() == lengths
    assert found.cache.length.tolist() == [1 + length for length in lengths]


@slow
def test_a_stream_ends_with_a_stop_sequence():
    params, cfg = COUNTING
    assert [int(token) for token in jf.stream(params, [0], cfg, max_new_tokens=6, stop=[(2, 3)])] == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stop": [1, 2]}, TypeError, "list of sequences"),
        ({"stop": ["\n"]}, TypeError, "list of sequences"),
        ({"stop": [[]]}, TypeError, "none of them empty"),
        ({"stop": [[1, 13]]}, ValueError, r"stop must lie in \[0, 13\)"),
        ({"stop": [[1]] * 1025}, ValueError, "limit"),
        ({"cache": {}}, TypeError, "cache must be a Cache"),
        ({"cache": jf.Cache((), np.zeros(3, int))}, ValueError, r"batch shape \(3,\)"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        jf.generate(PARAMS, PROMPTS, CFG, max_new_tokens=2, **options)


@slow
def test_learned_positions_count_the_cache_and_the_last_token():
    params = make(jf.init_transformer, cfg := CFG.replace(positions="learned", max_len=8))
    stream = jf.stream(params, PROMPTS, cfg, max_new_tokens=4)
    assert len(list(stream)) == 4
    with pytest.raises(ValueError, match="learned position table"):
        _ = stream.cache
    with pytest.raises(ValueError, match="learned position table"):
        jf.generate(params, PROMPTS, cfg, max_new_tokens=4, return_details=True)
    cache = jf.generate(params, PROMPTS, cfg, max_new_tokens=1, return_details=True).cache
    with pytest.raises(ValueError, match="a cache and a prompt of 11 tokens"):
        jf.generate(params, PROMPTS, cfg, max_new_tokens=1, cache=cache)


@slow
def test_process_in_beams_sees_one_beam_of_each_row():
    params, cfg = bigram(np.full((4, 4), 0.25))
    favoured = np.eye(4, dtype=np.float32)[[1, 3]]  # [batch, vocab]

    def process(log_probs, tokens, step):
        return jnp.where((tokens[..., None] == jnp.arange(4)).any(axis=-2), -jnp.inf, log_probs + favoured / (step + 1))

    tokens, scores = jf.beam_search(params, [[0], [0]], cfg, beams=2, max_new_tokens=3, process=process)
    assert tokens[:, :, 0].tolist() == [[1, 1], [3, 3]]
    assert all(len(set(beam)) == 3 for row in tokens.tolist() for beam in row)
    close(scores, np.full((2, 2), np.log(0.25) + 1 / 3))


def two_turns(params, prompts, valid):
    options = {"max_new_tokens": 4, "mask": jf.Mask(valid, bidirectional=valid), "repetition_penalty": 1.5}
    options["process"] = PublishedRules(no_repeat_ngram=2, forced_last=(3,), eos_ids=(3,))
    first = jf.generate(params, prompts, CFG, stop=[[1, 2]], return_details=True, **options)
    return first, jf.beam_search(params, prompts, CFG, beams=2, cache=first.cache, early_stopping=True, **options)


@slow
def test_on_a_mesh_and_with_strict_settings():
    expected = two_turns(PARAMS, PROMPTS, MASK.valid)
    assert np.isfinite(expected[1][1]).all()
    with strict():
        close(two_turns(PARAMS, PROMPTS, MASK.valid), expected)
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        params = jax.device_put(PARAMS, jf.partition_specs(PARAMS, CFG, mesh, fsdp="data", tensor="model"))
        found = two_turns(params, *jax.device_put((PROMPTS, MASK.valid), P("data")))
    close(found, expected)
    assert pieces(found[0].tokens) == 2
