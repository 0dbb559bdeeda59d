"""What a user's part is told, and what happens when it misbehaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, normal, slow, token_ids
from jax.tree_util import Partial

import jaxformer as jf

X = normal(4, 16)


def with_part(slot, fn, cfg=SMALL):
    return jf.modify(make(jf.init_stack, cfg), f"blocks.*.{slot}", lambda _: Partial(fn))


@pytest.mark.parametrize("scan", [slow(False), True])
def test_a_site_tells_the_truth_under_a_cache(scan):
    def report(h, *, site):
        site.tap("facts", (site.layer, site.cfg.window or 0, site.valid, site.positions, site.cond["t"]))
        return h

    cfg = SMALL.replace(scan_layers=scan, layer_pattern=({}, {"window": 3}))
    params = with_part("ffn_post", report, cfg)
    _, cache = jf.decode_stack(params, X, cfg, jf.init_cache(cfg, (), 9), cond={"t": 0})
    mask = jf.Mask([0, 1, 1, 1])
    _, seen = jf.trace(jf.decode_stack, params, X, cfg, cache, mask=mask, cond={"t": 7}, capture="facts")
    layer, window, valid, positions, t = (x.tolist() for x in seen["facts"])
    assert (layer, window, t) == ([0, 1], [0, 3], [7, 7])
    assert valid[1] == [False, True, True, True] and positions[1][1:] == [4, 5, 6]


def test_each_slot_and_layer_has_a_key_of_its_own():
    def drawing(name):
        return Partial(lambda h, site: h + 0 * site.tap(name, jax.random.uniform(site.key)))

    slots = ["attention_norm", "attention_post", "ffn", "ffn_norm", "ffn_post"]
    params = jf.modify(make(jf.init_stack, SMALL), "blocks.*", lambda b: b.replace(**{s: drawing(s) for s in slots}))
    _, seen = jf.trace(jf.stack, params, X, SMALL, key=jax.random.key(0), capture=slots)
    assert len(np.unique(list(seen.values()))) == 10


def test_an_auxiliary_loss_leaves_through_a_tap_and_has_a_gradient():
    def scaled(gain, h, *, site):
        site.tap("penalty", gain**2)
        return gain * h

    def penalty(gain):
        params = jf.modify(make(jf.init_stack, cfg), "blocks.*.ffn", lambda _: Partial(scaled, gain))
        return jf.trace(jf.stack, params, X, cfg, capture="penalty")[1]["penalty"].sum()

    cfg = SMALL.replace(scan_layers=True, remat=True)
    assert jax.grad(penalty)(3.0) == 12


def test_an_embedding_and_a_head_of_your_own():
    params, w, features = make(jf.init_transformer, SMALL), normal(3, 16), normal(5, 3)
    own = params.replace(embedding=Partial(lambda w, x: x @ w, w), head=Partial(lambda h: h.mean(axis=-2)))
    close(jf.transformer(own, features, SMALL), reference.stack(params.stack, features @ w, SMALL).mean(axis=0))


@pytest.mark.slow
def test_edits_steer_decoding_and_generation():
    params, tokens, push = make(jf.init_transformer, SMALL), token_ids(1, 3), 9 * normal(16, seed=1)
    edit = {"resid_mid": lambda h, layer: h + jnp.where(layer == 1, push, 0)}
    new, _ = jf.trace(jf.generate, params, tokens, SMALL, max_new_tokens=4, edit=edit)
    whole = np.concatenate([tokens, new], axis=1)
    logits, _ = jf.trace(jf.transformer, params, whole, SMALL, edit=edit)
    assert np.asarray(logits)[:, 2:-1].argmax(-1).tolist() == new.tolist()
    assert new.tolist() != jf.generate(params, tokens, SMALL, max_new_tokens=4).tolist()
    close(jf.trace(jf.decode, params, whole, SMALL, jf.init_cache(SMALL, 1, 8), edit=edit)[0][0], logits)
    with pytest.raises(ValueError, match="edits only"):
        jf.trace(jf.generate, params, tokens, SMALL, max_new_tokens=4, capture="q")


def attend(h, site):
    q = h.reshape(4, 4, 4)
    return site.attend(q, q[:, :2], q[:, :2]).reshape(4, 16)


@pytest.mark.parametrize(
    ("slot", "fn", "message"),
    [
        ("attention", lambda h, site: attend(attend(h, site), site), "keeps 'k#2'.*params=params"),
        ("attention", lambda h, site: site.attend(*[h.reshape(4, 2, 8)] * 3), r"float32\[2, 8, 8\].*params=params"),
        ("ffn", lambda h, site: site.previous(h, 1)[:, 0], "in 'ffn' keeps state.*params=params"),
        ("ffn", lambda h: (h, 0.0), "such as an auxiliary loss, use site.tap"),
        ("ffn_post", lambda h: h[:1], r"'ffn_post' must return its input's shape \(4, 16\)"),
    ],
)
def test_parts_that_cannot_work_say_why(slot, fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.decode_stack(with_part(slot, fn), X, SMALL, jf.init_cache(SMALL, (), 8))


def test_a_condition_that_nothing_reads_is_refused():
    with pytest.raises(ValueError, match="nothing here reads cond="):
        jf.stack(with_part("ffn", lambda h: h), X, SMALL, cond=1.0)
