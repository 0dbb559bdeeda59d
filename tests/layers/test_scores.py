"""Score and mask functions in whole models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from helpers import SMALL, close, make, normal, token_ids
from jax.tree_util import Partial

import jaxformer as jf

CFG = SMALL.replace(positions="none")


def tilt(rates, scores, at):
    return scores * (1 + rates[at.head] * jnp.sin(at.query)) + 0.1 * at.key


def rule(at):
    return (at.query - at.key < 3) | (at.key == 0)


def model(cfg=CFG):
    params = make(jf.init_transformer, cfg)
    params = jf.modify(params, "stack.blocks.*.attention.score", lambda _: Partial(tilt, jnp.asarray(normal(4))))
    return jf.modify(params, "stack.score", lambda _: jf.RelativeBias(jnp.asarray(normal(8, 4)), 8, False))


def test_the_stacks_score_acts_first_and_the_trace_shows_both():
    params, tokens, at = model(), token_ids(6), np.arange(6)
    _, seen = jf.trace(jf.transformer, params, tokens, CFG, mask=jf.Mask(rule=rule), capture=["q", "k", "scores"])
    seen = jax.device_get(seen)
    distance = at[:, None] - at
    buckets = np.array([0, 1, 2, 3, 4, 5])[distance.clip(0)]  # 5 lies in 4 + ⌊4 · log(5/4) / log(8/4)⌋.
    products = np.einsum("thd,shd->hts", seen["q"][1], np.repeat(seen["k"][1], 2, axis=1)) / 2
    scores = (products + normal(8, 4).T[:, buckets]) * (1 + normal(4)[:, None, None] * np.sin(at)[:, None]) + 0.1 * at
    allowed = (distance >= 0) & ((distance < 3) | (at == 0))
    close(np.exp(seen["scores"][1]), np.exp(scores) * allowed)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"scan_layers": True, "remat": True, "backend": "tiled"}], ids=str)
def test_one_answer_padded_packed_and_decoded(changes):
    cfg, tokens = CFG.replace(**changes), token_ids(9)
    params = model(cfg)
    alone = jf.transformer(params, tokens, cfg, mask=jf.Mask(rule=rule))
    row = np.concatenate([token_ids(3), [0], tokens[:4], [0, 0], tokens[4:]])
    valid = np.array([1] * 3 + [0] + [1] * 4 + [0, 0] + [1] * 5, bool)
    mask = jf.Mask(valid, (np.arange(15) > 3) * 1, rule=rule)
    close(jax.jit(jf.transformer)(params, row, cfg, mask=mask)[valid][3:], alone)

    cache, pieces = jf.init_cache(cfg, (), 16), []
    for piece in np.split(tokens, [5, 8]):
        logits, cache = jf.decode(params, piece, cfg, cache, mask=jf.Mask(rule=rule))
        pieces.append(logits)
    close(jnp.concatenate(pieces), alone)

    new = jf.generate(params, tokens[:4], cfg, max_new_tokens=6, mask=jf.Mask(rule=rule))
    whole = jf.transformer(params, np.concatenate([tokens[:4], new[:5]]), cfg, mask=jf.Mask(rule=rule))
    assert new.tolist() == whole[3:].argmax(-1).tolist()


@pytest.mark.slow
def test_given_positions_are_read_and_a_cache_refuses_them():
    params, x = model().stack, normal(5, 16)
    assert abs(jf.stack(params, x, CFG, positions=np.arange(5) * 2) - jf.stack(params, x, CFG)).max() > 0.01
    with pytest.raises(ValueError, match="cannot be decoded with positions="):
        jf.decode_stack(params, x, CFG, jf.init_cache(CFG, (), 8), positions=np.arange(5))


def test_scores_are_saved_and_exported(tmp_path):
    jf.save(path := tmp_path / "m.safetensors", params := model(), cfg := CFG.replace(score_cap=2.0))
    loaded, loaded_cfg = jf.load(path, like=params)
    assert loaded_cfg == cfg and jax.tree.structure(loaded) == jax.tree.structure(params)
    close(loaded, params, 0)
    args = jf.modify(params, "stack.blocks.*.attention.score", lambda _: None), token_ids(5), cfg
    program = jax.export.deserialize(jax.export.export(jax.jit(jf.transformer))(*args).serialize())
    close(program.call(*args), jf.transformer(*args))


class Sinks(struct.PyTreeNode):
    sinks: jax.Array

    def bend(self, scores, at):
        return scores + self.sinks[at.head] * at.key

    def __call__(self, h, *, site):
        q = h.reshape(*h.shape[:-1], 4, 4)
        z, logsumexp = site.attend(q, q[..., :2, :], q[..., 2:, :], score=self.bend, return_logsumexp=True)
        return (z * jax.nn.sigmoid(logsumexp - self.sinks)[..., None]).reshape(h.shape)


@pytest.mark.slow
def test_a_part_with_a_score_and_sinks_trains_and_decodes():
    params = jf.modify(make(jf.init_stack, CFG), "blocks.*.attention", lambda _: Sinks(jnp.asarray(normal(4))))
    x, gradient = normal(6, 16), jax.jit(jax.grad(lambda params, cfg: (jf.stack(params, x, cfg) * x).sum()))
    close(*(gradient(params, CFG.replace(backend=name)) for name in ("tiled", "dense")), 1e-4)
    first, cache = jf.decode_stack(params, x[:5], CFG, jf.init_cache(CFG, (), 8))
    close(jnp.concatenate([first, jf.decode_stack(params, x[5:], CFG, cache)[0]]), jf.stack(params, x, CFG))


def by_distance(q, k, v, *, bias, **options):
    queries, keys = q.shape[-3], k.shape[-3]
    return jf.attention(q, k, v, bias=jnp.cos(jnp.arange(keys - queries, keys)[:, None] - jnp.arange(keys)), **options)


@pytest.mark.slow
def test_a_backend_function_finds_true_distances_in_a_cache():
    cfg, tokens = CFG.replace(backend=by_distance), token_ids(2, 10)
    params, cache = make(jf.init_transformer, cfg), jf.init_cache(cfg, 2, 16)
    valid = np.arange(8) < np.array([[7], [7]])
    first, cache = jf.decode(params, tokens[:, :8], cfg, cache, mask=jf.Mask(valid))
    rest, _ = jf.decode(params, tokens[:, 7:], cfg, cache)
    close(np.concatenate([np.asarray(first)[:, :7], rest], axis=1), jf.transformer(params, tokens, cfg))


def fade(rates, scores, at):
    return scores - rates[at.head] * jnp.log1p(at.query - at.key)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_a_padded_querys_position_reaches_no_gradient(backend):
    cfg, x = CFG.replace(backend=backend, num_layers=1), normal(6, 16)
    params = make(jf.init_stack, cfg).replace(score=Partial(fade, jnp.ones(4)))
    gradient = jax.jit(jax.grad(lambda params, x, mask: jf.stack(params, x, cfg, mask=mask)[..., 0].sum()))
    close(gradient(params, x, jf.Mask(np.arange(6) < 4)), gradient(params, x[:4], None), 1e-4)


def test_two_calls_of_attend_drop_different_weights():
    def difference(h, *, site):
        q = h.reshape(6, 4, 4)
        return (site.attend(q, q, q) - site.attend(q, q, q)).reshape(h.shape)

    run = functools.partial(
        jf.multi_head_attention, Partial(difference), normal(6, 16), CFG.replace(attention_dropout=0.5)
    )
    assert not run().any() and run(key=jax.random.key(0)).any()
