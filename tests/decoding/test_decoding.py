import functools
import itertools
import pickle
import re

import chex
import jax
import numpy as np
import pytest
import reference
from flax import serialization
from helpers import SCHEMES, SMALL, LoRA, close, make, normal, python, slow_except, token_ids

import jaxformer as jf

KEY = jax.random.key(0)
QUICK_CASES = [("rope", None)]


def layout(params, cfg):
    return (
        params.replace(stack=params.stack.replace(blocks=jf.stack_layers(params.stack.blocks)))
        if cfg.scan_layers
        else params
    )


def greedy(params, prompt, cfg, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(reference.transformer(params, tokens, cfg)[-1].argmax())
    return tokens[len(prompt) :]


@pytest.mark.parametrize(("positions", "window"), slow_except(itertools.product(SCHEMES, [None, 3]), *QUICK_CASES))
def test_five_three_and_one_tokens_equal_one_pass(positions, window):
    cfg = SMALL.replace(positions=positions, window=window, scan_layers=window is None)
    params, tokens = make(jf.init_transformer, cfg.replace(scan_layers=False)), token_ids(1, 9)
    cache, pieces = jf.init_cache(cfg, (1,), 11), []
    for piece in np.split(tokens, [5, 8], axis=1):
        logits, cache = jf.decode(layout(params, cfg), piece, cfg, cache)
        pieces.append(logits)
    close(np.concatenate(pieces, axis=1)[0], reference.transformer(params, tokens[0], cfg))
    assert cache.length.tolist() == [9] and all(len(x) == 1 for x in jax.tree.leaves(cache))


@pytest.mark.slow
def test_a_long_prefill_onto_rows_filled_to_different_levels():
    cfg = SMALL.replace(positions="rope", window=200, num_layers=1)
    params, tokens, valid = make(jf.init_transformer, cfg), token_ids(2, 600), np.arange(300) < np.array([[5], [300]])
    _, cache = jf.decode(params, tokens[:, :300], cfg, jf.init_cache(cfg, 2, 700), mask=jf.Mask(valid))
    logits, _ = jf.decode(params, tokens[:, 300:], cfg, cache)
    for row, filled in enumerate([5, 300]):
        close(logits[row], reference.transformer(params, np.r_[tokens[row, :filled], tokens[row, 300:]], cfg)[-300:])


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rope", "alibi"])
def test_continuous_inputs_with_timestamps(positions):
    cfg = SMALL.replace(positions=positions)
    params, x, at = make(jf.init_stack, cfg), normal(6, 16), np.float32([0, 0.5, 2, 2.25, 7, 9])
    first, cache = jf.decode_stack(params, x[:3], cfg, jf.init_cache(cfg, (), 6), positions=at[:3])
    second, _ = jf.decode_stack(params, x[3:], cfg, cache, positions=at[3:])
    close(np.concatenate([first, second]), reference.stack(params, x, cfg, at))


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rope", "alibi"])
@pytest.mark.parametrize("origin", [1_700_000_001, 2**31 - 10, -1_700_000_001])
def test_integer_timestamps_far_from_zero(positions, origin):
    cfg, steps = SMALL.replace(positions=positions), np.array([0, 1, 3, 4, 7, 9])
    params, x, at = make(jf.init_stack, cfg), normal(6, 16), steps + origin
    first, cache = jax.jit(jf.decode_stack)(params, x[:3], cfg, jf.init_cache(cfg, (), 6), positions=at[:3])
    second, _ = jax.jit(jf.decode_stack)(params, x[3:], cfg, cache, positions=at[3:])
    expected = reference.stack(params, x, cfg, steps)  # Both schemes see distances alone.
    close([np.concatenate([first, second]), jf.stack(params, x, cfg, positions=at)], [expected] * 2)


def test_an_alibi_cache_stored_without_remainders_goes_on():
    cfg = SMALL.replace(positions="alibi")
    params, x, empty = make(jf.init_stack, cfg), normal(6, 16), jf.init_cache(cfg, (), 6)
    old = jf.decode_stack(params, x[:3], cfg, empty)[1].replace(remainders=None)
    assert list(serialization.to_state_dict(old)) == ["layers", "length", "positions"]
    for cache in (pickle.loads(pickle.dumps(old)), serialization.from_bytes(empty, serialization.to_bytes(old))):
        close(jf.decode_stack(params, x[3:], cfg, cache)[0], reference.stack(params, x, cfg)[3:])


def test_an_empty_batch():
    params = make(jf.init_transformer, SMALL)
    assert jf.generate(params, token_ids(0, 3), SMALL, max_new_tokens=2, key=KEY, top_k=2, eos_id=1).shape == (0, 2)
    assert jf.decode(params, token_ids(0, 3), SMALL, jf.init_cache(SMALL, 0, 4))[0].shape == (0, 3, 13)


@pytest.mark.slow
@pytest.mark.parametrize("positions", SCHEMES)
def test_prompts_of_different_lengths(positions):
    cfg = SMALL.replace(positions=positions, window=4, scan_layers=positions == "rope", norm_placement="pre")
    params, prompts = make(jf.init_transformer, cfg.replace(scan_layers=False)), token_ids(3, 5)
    valid = np.array([[0, 0, 0, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], bool)
    new = jf.generate(layout(params, cfg), np.where(valid, prompts, -5), cfg, max_new_tokens=6, mask=jf.Mask(valid))
    assert new.tolist() == [greedy(params, prompt[real], cfg, 6) for prompt, real in zip(prompts, valid, strict=True)]


def test_overflow():
    params, valid = make(jf.init_transformer, SMALL), np.arange(6) < np.array([[6], [2]])
    _, cache = jf.decode(params, token_ids(2, 6), SMALL, jf.init_cache(SMALL, 2, 8), mask=jf.Mask(valid))
    with pytest.raises(ValueError, match="max_len=8 tokens, but a row has 6 and 3 more"):
        jf.decode(params, token_ids(2, 3), SMALL, cache)
    logits, after = jax.device_get(jax.jit(jf.decode)(params, token_ids(2, 3), SMALL, cache))
    assert np.isnan(logits[0]).all() and np.isfinite(logits[1]).all() and after.length.tolist() == [6, 5]
    chex.assert_trees_all_equal(*jax.tree.map(lambda x: np.asarray(x)[0], (after, cache)))


@pytest.mark.slow
def test_twenty_steps_compile_once():
    params, cache = make(jf.init_transformer, SMALL), jf.init_cache(SMALL, 2, 20)
    compilations = []

    def listen(event, *args, **kwargs):
        compilations.append("backend_compile" in event)

    keys = list(jax.random.split(KEY, 20))
    for step, key in enumerate(keys):
        if step == 1:
            jax.monitoring.register_event_duration_secs_listener(listen)
        tokens, mask = token_ids(2, 2, seed=step), jf.Mask(np.array([[True, step % 2 == 0], [step % 3 == 0, True]]))
        _, cache = jf.decode(params, tokens[:, :1], SMALL, cache, mask=jf.Mask(mask.valid[:, :1]))
        jf.generate(
            params, tokens, SMALL, max_new_tokens=2, mask=mask, key=key, temperature=step / 10, top_p=1 - step / 40
        )
    in_the_loop = sum(compilations)
    jf.generate(params, token_ids(2, 19), SMALL, max_new_tokens=1)  # A new shape, which the listener must hear of.
    jax.monitoring.unregister_event_duration_listener(listen)
    assert in_the_loop == 0 < sum(compilations) and cache.length.tolist() == [20, 7]


@pytest.mark.slow
def test_the_cache_is_updated_in_place():
    """In a process of its own, which compiles as a user's does."""
    code = """
import jax, jaxformer as jf
from helpers import SMALL, make, token_ids
for rows, donated in ((1, 3), (2, 3), (2, ())):
    args = make(jf.init_transformer, SMALL), token_ids(rows, 1), SMALL, jf.init_cache(SMALL, rows, 999)
    print(jax.jit(jf.decode, donate_argnums=donated).lower(*args).compile().as_text())
"""
    programs = python("-c", code).stdout.split("HloModule")[1:]
    copies = [bool(re.search(r"\n  %copy\S* = f32\[\d,2,999,4\]\{3,2,1,0\}", text)) for text in programs]
    assert copies == [False, False, True]  # Without donation there has to be one.


@pytest.mark.slow
def test_each_row_stops_at_any_eos_id():
    params, prompts = make(jf.init_transformer, SMALL, seed=3), token_ids(6, 3)
    settings = {"max_new_tokens": 12, "key": KEY, "temperature": 2.0}
    expected = np.array(jf.generate(params, prompts, SMALL, **settings))
    ended = np.cumsum(np.isin(expected, [5, 2]), axis=1)
    expected[:, 1:][ended[:, :-1] > 0] = 5
    assert len(set((ended == 0).sum(1))) > 2 and 2 in expected
    np.testing.assert_array_equal(jf.generate(params, prompts, SMALL, eos_id=[5, 2], **settings), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0.0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"top_k": 99, "top_p": 1e-9}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_sampled_frequencies(settings, expected):
    cfg = SMALL.replace(vocab_size=4, num_layers=1)
    head = jf.HeadParams(kernel=np.zeros((16, 4), np.float32), bias=np.log(np.float32([0.1, 0.4, 0.2, 0.3])))
    params = make(jf.init_transformer, cfg).replace(head=head)
    new = jf.generate(params, np.zeros((2000, 1), int), cfg, max_new_tokens=4, key=KEY, **settings)
    shares, expected = np.bincount(new.ravel(), minlength=4) / new.size, np.array(expected) / sum(expected)
    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert not shares[expected == 0].any()
    assert abs((new[:, 1:] == new[:, :-1]).mean() - (expected**2).sum()) < 0.03  # Steps are independent.


@pytest.mark.slow
def test_generate_under_jit_and_vmap_with_lora_and_bad_rows():
    params, prompts = make(jf.init_transformer, SMALL), token_ids(3, 4)
    first, second = params.stack.blocks
    lora = LoRA(first.attention.value, normal(16, 2), normal(2, 8))

    def holding(value):
        block = first.replace(attention=first.attention.replace(value=value))
        return params.replace(stack=params.stack.replace(blocks=(block, second)))

    prompts[2, 0] = 99
    new = jax.jit(jax.vmap(functools.partial(jf.generate, holding(lora), cfg=SMALL, max_new_tokens=5)))(prompts)
    assert new.tolist() == [*(greedy(holding(lora.merged()), prompt, SMALL, 5) for prompt in prompts[:2]), [-1] * 5]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"causal": False}, {}, "causal=True"),
        ({}, {"temperature": 0.7}, "temperature without key"),
        ({}, {"top_k": 3}, "top_k without key"),
        ({}, {"key": KEY, "temperature": -1.0}, "temperature"),
        ({}, {"key": KEY, "top_p": 0.0}, "top_p"),
        ({}, {"eos_id": 13}, "eos_id"),
        ({}, {"max_new_tokens": -1}, "max_new_tokens"),
        ({}, {"max_new_tokens": 2**31}, "max_new_tokens must be at most 67,108,864"),
        ({}, {"mask": jf.Mask(np.zeros((1, 3), bool))}, "empty"),
        ({}, {"mask": jf.Mask(segments=np.zeros((1, 3), int))}, "only mask.valid"),
        ({"positions": "learned"}, {"max_new_tokens": 23}, "max_len=24"),
    ],
)
def test_generate_refuses(changes, options, message):
    cfg = SMALL.replace(**changes)
    with pytest.raises(ValueError, match=message):
        jf.generate(make(jf.init_transformer, cfg), token_ids(1, 3), cfg, **{"max_new_tokens": 2} | options)


def test_a_cache_for_another_batch_is_refused():
    with pytest.raises(ValueError, match="cache does not fit"):
        jf.decode(make(jf.init_transformer, SMALL), token_ids(2, 3), SMALL, jf.init_cache(SMALL, 3, 8))


def test_float64_timestamps_in_a_float32_cache():
    cfg, steps = SMALL.replace(positions="alibi"), np.array([0, 1.5, 3, 4, 7.25, 9])
    params, x = make(jf.init_stack, cfg), normal(6, 16)
    with jax.enable_x64():
        y, _ = jf.decode_stack(params, x, cfg, jf.init_cache(cfg, (), 6), positions=steps + 1.7e9)
    close(y, reference.stack(params, x, cfg, steps))
