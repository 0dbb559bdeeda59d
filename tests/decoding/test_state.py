"""A cache that is shaped by what the parts keep, and going back in one."""

import pickle

import changed_parts
import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import serialization
from harness import CFG
from helpers import SMALL, close, make, mesh_of, normal, slow, strict, token_ids
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer.decoding import prompts

X = normal(4, 4, 16)


def total_so_far(h, *, site):
    return site.scan(lambda total, x: (total + x, total + x), jnp.zeros(h.shape[-1], h.dtype), h)


def recurrent(cfg=SMALL, path="blocks.*.attention"):
    return jf.modify(make(jf.init_stack, cfg), path, lambda _: Partial(total_so_far))


def shapes_of_cache(cfg, max_len, params, **options):
    return jax.eval_shape(lambda: jf.init_cache(cfg, 4, max_len, params=params, **options))


def test_a_recurrent_layers_entry_does_not_grow_with_max_len():
    hybrid = recurrent(path="blocks.0.attention")
    for max_len in (8, 8000):
        state, keys = shapes_of_cache(SMALL, max_len, hybrid, dtype=jnp.bfloat16).layers
        assert [(x.shape, x.dtype) for x in state.values()] == [((4, 16), jnp.float32)]
        assert [(x.shape, x.dtype) for x in keys.values()] == [((4, 2, max_len, 4), jnp.bfloat16)] * 2
    assert shapes_of_cache(SMALL, 8, recurrent()).max_len > 10**7


@pytest.mark.parametrize("scan", [slow(False), True])
def test_our_own_parts_get_the_same_cache_with_params(scan):
    cfg = SMALL.replace(scan_layers=scan, layer_pattern=({"window": 3}, {"positions": "alibi"}))
    params = jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg)
    assert shapes_of_cache(cfg, 8, params, rolling=True) == shapes_of_cache(cfg, 8, None, rolling=True)


@pytest.mark.slow
def test_keys_that_are_values_or_are_shared_are_stored_once():
    def attend(is_first, h, *, site):
        q = h.reshape(*h.shape[:-1], 2, 8)
        return site.attend(q, q if is_first else None, None, share="all").reshape(h.shape)

    cfg, layers = SMALL.replace(window=2), make(jf.init_stack, SMALL).blocks
    first, second = (
        Partial(lambda h, site: attend(True, h, site=site)),
        Partial(lambda h, site: attend(False, h, site=site)),
    )
    params = jf.StackParams((layers[0].replace(attention=first), layers[1].replace(attention=second)))
    found = shapes_of_cache(cfg, 8, params, rolling=True).layers
    assert jax.tree.map(lambda x: x.shape, found) == ({"k": (4, 2, 8, 8)}, {})
    with pytest.raises(ValueError, match=r"params=params"):
        jf.decode_stack(params, X, cfg, jf.init_cache(cfg, 4, 8, rolling=True))


@pytest.mark.slow
def test_rows_that_overflow_or_have_ended_keep_their_state():
    params = jf.modify(make(jf.init_transformer, SMALL), "stack.blocks.0.attention", lambda _: Partial(total_so_far))
    tokens, valid = token_ids(2, 3), np.array([[1, 1, 1], [1, 0, 0]], bool)
    _, before = jf.decode(params, tokens, SMALL, jf.init_cache(SMALL, 2, 4, params=params), mask=jf.Mask(valid))
    logits, overflowed = jax.jit(jf.decode)(params, tokens, SMALL, before)
    assert np.isnan(logits[0]).all() and np.isfinite(logits[1]).all()
    _, ended = prompts.take_step(params, tokens[:, 0], SMALL, before, {}, is_real=np.array([False, True]))
    for after in (overflowed, ended):
        chex.assert_trees_all_equal(*jax.tree.map(lambda x: x[0], (after, before)))
        assert all((new[1] != old[1]).any() for new, old in zip(*map(jax.tree.leaves, (after, before)), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_reset_under_scan_and_vmap_is_packing(scan):
    """An agent's episodes end at different steps in each environment. One of them has seen a NaN."""
    looped, cfg = make(changed_parts.init_remembering, CFG).stack, CFG.replace(scan_layers=scan)
    params = jf.modify(looped, "blocks", jf.stack_layers) if scan else looped
    x, starts = normal(2, 6, 16), np.array([[0, 0, 1, 0, 0, 1], [0, 1, 0, 0, 0, 0]], bool)
    x[1, 0] = np.nan

    def step(cache, inputs):
        y, cache = jf.decode_stack(params, inputs[0][None], cfg, cache.reset(inputs[1]))
        return cache, y[0]

    y = jax.vmap(lambda *inputs: jax.lax.scan(step, jf.init_cache(cfg, (), 5, params=params), inputs)[1])(x, starts)
    for row, start, end in [(0, 0, 2), (0, 2, 5), (0, 5, 6), (1, 1, 6)]:
        close(y[row, start:end], changed_parts.twin(looped, reference.f64(x[row, start:end]), CFG), 5e-5)


@pytest.mark.parametrize("cfg", [SMALL, slow(SMALL.replace(positions="alibi", scan_layers=True))])
def test_rewind_and_reset_give_the_cache_that_never_saw_those_tokens(cfg):
    params, empty, kept = make(jf.init_stack, cfg), jf.init_cache(cfg, 4, 8), np.array([4, 3, 1, 0])

    def after(counts):
        return jf.decode_stack(params, X, cfg, empty, mask=jf.Mask(np.arange(4) < counts[:, None]))[1]

    whole = after(np.full(4, 4))
    chex.assert_trees_all_close(whole.rewind(4 - kept), after(kept), atol=1e-6)
    chex.assert_trees_all_close(whole.reset(kept < 4), after(4 * (kept == 4)), atol=1e-6)


def test_what_cannot_be_rewound():
    windowed, lengths = SMALL.replace(window=3), np.int32([3, 4, 0, 1])
    rolling = jf.init_cache(windowed, 4, 8, rolling=True).replace(length=lengths)
    with_state = shapes_of_cache(SMALL, 8, recurrent()).replace(length=lengths)
    assert jax.eval_shape(lambda: rolling.rewind(np.int32([2, 0, 0, 1]))).length.shape == (4,)
    for call, message in [
        (lambda: rolling.rewind(np.int32([0, 1, 0, 0])), "rolling layer"),
        (lambda: jax.eval_shape(jf.Cache.rewind, rolling, 1), "rolling layer"),
        (lambda: with_state.rewind(np.int32([1, 0, 0, 0])), "state of scan in attention"),
        (lambda: rolling.rewind(1), "between 0 and each row's length"),
        (lambda: rolling.rewind(-1), "between 0 and each row's length"),
        (lambda: rolling.rewind(np.int32([1, 1])), "batch shape"),
        (lambda: rolling.reset(np.int32([1, 0, 0, 0])), "booleans"),
        (lambda: jf.init_cache(SMALL, 4, 8, cond=1.0), "params="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_a_cache_with_state_is_stored_and_sharded_like_any_other():
    params, tokens = make(changed_parts.init_remembering, CFG), token_ids(4, 4)
    empty = jf.init_cache(CFG, 4, 8, params=params)
    _, cache = jf.decode(params, tokens, CFG, empty)
    chex.assert_trees_all_equal(serialization.from_bytes(empty, serialization.to_bytes(cache)), cache)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(cache)), cache)
    expected = jf.decode(params, tokens, CFG, cache.reset(np.arange(4) < 1))
    with jax.set_mesh(mesh_of((2, 2))):
        cache, tokens = jax.device_put((cache, tokens), jax.P("data"))
        close(jf.decode(params, tokens, CFG, cache.reset(np.arange(4) < 1)), expected)


@pytest.mark.slow
def test_generate_and_stream_need_nothing_from_the_user():
    params, prompt = make(changed_parts.init_remembering, CFG), token_ids(2, 3)
    new = np.asarray(jf.generate(params, prompt, CFG, max_new_tokens=5))
    logits = jf.transformer(params, np.concatenate([prompt, new], axis=1), CFG)
    assert np.asarray(logits)[:, 2:-1].argmax(-1).tolist() == new.tolist()
    assert np.stack(list(jf.stream(params, prompt, CFG, max_new_tokens=5)), axis=1).tolist() == new.tolist()


@pytest.mark.slow
def test_under_strict_settings():
    def mixer(h, *, site):
        total = total_so_far(site.previous(h, 2).sum(axis=-2), site=site)
        q = h.reshape(*h.shape[:-1], 2, 8)
        z = site.attend(q, q, None, data=total[..., :2], score=lambda s, at: s + at.key_data.astype(s.dtype))
        return z.reshape(h.shape)

    cfg, valid = SMALL.replace(scan_layers=True), np.arange(4) > np.arange(4)[:, None] - 2
    params = jf.modify(make(jf.init_stack, cfg), "blocks.*.attention", lambda _: Partial(mixer))
    with strict():
        whole = jf.stack(params, X, cfg, mask=jf.Mask(valid, np.zeros((4, 4), np.int32)))
        decoded, _ = jf.decode_stack(params, X, cfg, jf.init_cache(cfg, 4, 8, params=params), mask=jf.Mask(valid))
    close(decoded, whole)


@pytest.mark.slow
def test_state_is_summed_in_float32_over_a_long_bfloat16_sequence():
    """In bfloat16 a sum of ones stops at 256."""
    cfg = jf.Config(d_model=256, num_heads=4, causal=True, dtype="bfloat16")
    params = jf.StackParams((Partial(total_so_far),))
    cache, x = jf.init_cache(cfg, 2, 1, params=params), np.ones((2, 4096, 256), np.float32)
    for chunk in (x[:, :4095], x[:, 4095:]):
        y, cache = jf.decode_stack(params, chunk, cfg, cache)
    assert y.dtype == jnp.bfloat16 and (y == 4096).all()
