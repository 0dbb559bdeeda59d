"""`reset=` and `key=`: one parallel call gives what acting a token at a time does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, mesh_of, normal, slow_except, strict, token_ids

import jaxformer as jf

ROPE = SMALL.replace(positions="rope", norm_placement="pre")
CONFIGS = {
    "rope": ROPE,
    "learned": SMALL.replace(positions="learned", max_len=6, scan_layers=True),
    "alibi windows": SMALL.replace(positions="alibi", layer_pattern=({"window": 2}, {"window": 4})),
    "hybrid": ROPE.replace(layer_pattern=({"mixer": "gated_delta"}, {"window": 3}), scan_layers=True),
    "function": ROPE.replace(backend=jf.attention),
}
TOKENS = token_ids(4, 11)
RESET = np.array([[index in row for index in range(8)] for row in ([3], [0, 1, 5], [2, 7], [2, 4])])
VALID = np.array([[1] * 8, [1] * 8, [1, 0, 0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 1, 0, 1]], bool)


def started(params, cfg):
    cache = jf.init_cache(cfg, 4, 6, params=params, rolling=True, keep_tokens=True)
    return jf.decode(params, TOKENS[:, :3], cfg, cache)[1]


def in_parallel(params, cfg, cache):
    return jf.decode(params, TOKENS[:, 3:], cfg, cache, mask=jf.Mask(VALID), reset=RESET)


def in_turn(params, cfg, cache):
    def step(cache, column):
        token, is_real, reset = column
        logits, cache = jf.decode(params, token[:, None], cfg, cache.reset(reset), mask=jf.Mask(is_real[:, None]))
        return cache, logits[:, 0]

    cache, logits = jax.lax.scan(step, cache, (TOKENS[:, 3:].T, VALID.T, RESET.T))
    return logits.swapaxes(0, 1), cache


def with_gradients(run, params, cfg):
    def loss(params):
        logits, cache = run(params, cfg, started(params, cfg))
        return jnp.sin(logits).sum(), (logits, cache)

    return jax.jit(jax.grad(loss, has_aux=True))(params)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_gradients_and_the_last_cache(name):
    cfg = CONFIGS[name]
    params = make(jf.init_transformer, cfg)
    close(with_gradients(in_parallel, params, cfg), with_gradients(in_turn, params, cfg), 5e-5)


def test_each_episode_is_a_sequence_of_its_own():
    params = make(jf.init_transformer, ROPE)
    logits, cache = in_parallel(params, ROPE, started(params, ROPE))
    close(logits[0, :3], reference.transformer(params, TOKENS[0, :6], ROPE)[3:])
    close(logits[0, 3:], reference.transformer(params, TOKENS[0, 6:], ROPE))
    assert cache.length.tolist() == [5, 3, 0, 2] and cache.tokens[3].tolist() == [*TOKENS[3, [8, 10]], -1, -1, -1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("split", [jax.P("data"), jax.P(None, "data")], ids=["batch", "length"])
def test_on_a_mesh(split):
    cfg = CONFIGS["hybrid"]
    params = make(jf.init_transformer, cfg)
    expected = in_parallel(params, cfg, started(params, cfg))
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        tokens, valid, reset = jax.device_put((TOKENS[:, 3:], VALID, RESET), split)
        close(jf.decode(params, tokens, cfg, started(params, cfg), mask=jf.Mask(valid), reset=reset), expected, 5e-5)


@pytest.mark.slow
def test_a_rule_sees_positions_that_restart_and_the_context_stays():
    cfg = ROPE.replace(cross_attention=True, num_layers=1)
    params, x, context = make(jf.init_stack, cfg), normal(1, 7, 16), normal(1, 3, 16)
    mask = jf.Mask(rule=lambda at: (at.key == 0) | (at.key == at.query))
    with strict():
        cache = jf.cache_context(params, context, cfg, jf.init_cache(cfg, 1, 4))
        cache = jf.decode_stack(params, x[:, :2], cfg, cache, mask=mask)[1]
        y = jf.decode_stack(params, x[:, 2:], cfg, cache, mask=mask, reset=np.arange(5) == 2)[0]
    close(y[:, :2], jf.stack(params, x[:, :4], cfg, mask=mask, context=context)[:, 2:])
    close(y[:, 2:], jf.stack(params, x[:, 4:], cfg, mask=mask, context=context))


@pytest.mark.parametrize("width", slow_except([1, 8], 8))
def test_a_reset_at_the_first_token_leaves_nan_behind(width):
    params, tokens, reset = make(jf.init_transformer, ROPE), TOKENS[:, 3 : 3 + width], RESET[:, :width]
    cache, mask = started(params, ROPE), jf.Mask(VALID[:, :width])
    spoilt = cache.replace(layers=jax.tree.map(lambda x: np.full_like(x, np.nan), cache.layers))
    found, expected = (jf.decode(params, tokens, ROPE, each, mask=mask, reset=reset)[0] for each in (spoilt, cache))
    close(found[1], expected[1], 0)


def test_an_episode_that_overflows_and_a_reset_of_the_wrong_kind():
    params, reset = make(jf.init_transformer, ROPE), RESET & (np.arange(4) != 0)[:, None]
    cache, keywords = started(params, ROPE), {"mask": jf.Mask(VALID), "reset": reset}
    with pytest.raises(ValueError, match="overflow"):
        jf.decode(params, TOKENS[:, 3:], ROPE, cache, **keywords)
    logits, after = jax.jit(jf.decode)(params, TOKENS[:, 3:], ROPE, cache, **keywords)
    assert np.isnan(logits).any(axis=(1, 2)).tolist() == [True, False, False, False]
    close(*(jax.tree.map(lambda x: np.asarray(x)[0], each) for each in (after, cache)), 0)
    with pytest.raises(TypeError, match="reset must be boolean"):
        jf.decode(params, TOKENS[:, :2], ROPE, cache, reset=np.ones((4, 2)))
    with pytest.raises(ValueError, match="reset must have one entry per token"):
        jf.decode(params, TOKENS[:, :2], ROPE, cache, reset=np.ones(4, bool))


@pytest.mark.slow
def test_a_key_gives_the_dropout_of_a_whole_call():
    cfg, key = ROPE.replace(dropout=0.3, ffn_dropout=0.3), jax.random.key(0)
    params = make(jf.init_transformer, cfg)
    found = jf.decode(params, TOKENS, cfg, jf.init_cache(cfg, 4, 11), key=key)[0]
    close(found, jf.transformer(params, TOKENS, cfg, key=key))
    assert not np.allclose(found, jf.transformer(params, TOKENS, cfg), atol=0.1)
