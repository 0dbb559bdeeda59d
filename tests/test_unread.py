"""A setting or a keyword that would have no effect is refused, and so is a mask that a recurrence cannot follow."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, close, make, normal, token_ids

import jaxformer as jf

BASE = jf.Config(d_model=16, num_heads=4, causal=True)
LATENT, RECURRENT = BASE.replace(mixer="latent", positions="rope"), BASE.replace(mixer="conv")
HYBRID = BASE.replace(num_layers=2, layer_pattern=({"mixer": "conv"}, {}))
X, DOCUMENTS = normal(6, 16), np.arange(6) // 3
SAME = DOCUMENTS[:, None] == DOCUMENTS


def run(cfg, change=lambda params: params, **keywords):
    def traced():
        return jf.stack(change(jf.init_stack(jax.random.key(0), cfg)), X, cfg, **keywords)

    return jax.eval_shape(traced)


@pytest.mark.parametrize(
    ("cfg", "setting"),
    [
        (LATENT, {"qk_norm": True}),
        (LATENT, {"num_kv_heads": 2}),
        (LATENT, {"rope_fraction": 0.5}),
        (RECURRENT, {"window": 2}),
        (RECURRENT, {"causal": False}),
        (RECURRENT, {"score_cap": 5.0}),
        (BASE, {"rope_scaling": jf.LinearScaling(factor=2)}),
    ],
)
def test_a_setting_is_refused_unless_a_users_part_might_read_it(cfg, setting):
    with pytest.raises(ValueError, match=f"nothing here reads cfg.{next(iter(setting))}="):
        run(cfg.replace(**setting))
    assert run(cfg.replace(**setting), lambda params: jf.modify(params, "blocks.0.ffn", lambda _: jnp.tanh))


def test_a_setting_must_be_read_in_a_layer_that_has_it():
    assert run(HYBRID.replace(window=2, causal=False))
    with pytest.raises(ValueError, match=r"nothing here reads cfg\.window=2"):
        run(HYBRID.replace(layer_pattern=({"mixer": "conv", "window": 2}, {})))


def test_one_layer_of_a_model_leaves_settings_to_the_others():
    params = make(jf.init_block, RECURRENT)
    assert jax.eval_shape(jf.block, params, X, HYBRID.replace(window=2).for_layer(0))
    with pytest.raises(ValueError, match=r"cfg\.window"):
        jax.eval_shape(jf.block, params, X, RECURRENT.replace(window=2))


def test_an_unstated_causal_does_not_share_the_program_of_a_stated_one():
    assert run(RECURRENT.replace(causal=None))
    params = make(jf.init_stack, RECURRENT)
    jf.stack(params, X, RECURRENT.replace(causal=None))
    with pytest.raises(ValueError, match="always causal"):
        jf.stack(params, X, RECURRENT.replace(causal=False))


@pytest.mark.parametrize("keyword", [{"bias": normal(6, 6)}, {"positions": np.arange(6)}])
def test_a_keyword_with_recurrent_mixers_only(keyword):
    with pytest.raises(ValueError, match=f"nothing here reads {next(iter(keyword))}="):
        run(RECURRENT.replace(positions="rope"), **keyword)


@pytest.mark.parametrize(
    ("keyword", "name"), [({"bias": normal(6, 6)}, "bias"), ({"mask": jf.Mask(pairs=SAME)}, "pairs")]
)
def test_a_keyword_with_cross_attention_only(keyword, name):
    def without_self_attention(params):
        return jf.modify(params, "blocks.0.attention", lambda _: None)

    with pytest.raises(ValueError, match=f"nothing here reads .*{name}="):
        run(BASE.replace(cross_attention=True, causal=False), without_self_attention, context=X, **keyword)


def test_a_users_head_may_apply_the_cap_itself():
    def head(h, *, site):
        return site.cfg.logit_cap * jnp.tanh(h / site.cfg.logit_cap)

    params = make(jf.init_transformer, SMALL).replace(head=head)
    assert jax.eval_shape(lambda: jf.transformer(params, token_ids(3), SMALL.replace(logit_cap=2.0)))


def test_the_config_that_a_part_gets_is_like_any_other():
    def part(h, *, site):
        assert site.cfg == BASE == site.cfg and hash(site.cfg) == hash(BASE) and repr(site.cfg) == repr(BASE)
        copies = site.cfg.replace(), dataclasses.replace(site.cfg), pickle.loads(pickle.dumps(site.cfg))
        assert all(type(cfg) is jf.Config and cfg == BASE for cfg in copies)
        return jax.jit(lambda cfg: h * cfg.d_model)(site.cfg)

    assert jax.eval_shape(lambda: jf.block(part, X, BASE)).shape == X.shape


@pytest.mark.parametrize("mask", [jf.Mask(pairs=SAME), jf.Mask(rule=lambda at: at.query // 3 == at.key // 3)])
@pytest.mark.parametrize("mixer", ["conv", "gated_delta"])
def test_a_recurrence_cannot_follow_pairs_or_a_rule(mixer, mask):
    cfg = HYBRID.replace(layer_pattern=({"mixer": mixer}, {}))
    with pytest.raises(ValueError, match=r"cannot follow mask\..*attention_only=True"):
        run(cfg, mask=mask)
    assert run(cfg, mask=mask.replace(attention_only=True))


def test_a_bias_that_keeps_documents_apart_in_a_hybrid():
    params, x = make(jf.init_stack, HYBRID), np.stack([X, X])
    biases = np.where([SAME, np.tri(6, dtype=bool)], 0, -np.inf).astype(np.float32)[:, None]
    with pytest.raises(ValueError, match="bias hides earlier tokens"):
        jf.stack(params, x, HYBRID, bias=biases)
    y = jax.jit(jf.stack)(params, x, HYBRID, bias=biases)
    assert np.isnan(y[0]).all()
    close(y[1], jf.stack(params, X, HYBRID))


@pytest.mark.slow
def test_such_a_bias_is_taken_if_it_is_for_attention_alone_or_repeats_the_mask():
    params, bias = make(jf.init_stack, HYBRID), np.where(SAME, 0, -np.inf).astype(np.float32)
    by_pairs = jf.stack(params, X, HYBRID, mask=jf.Mask(pairs=SAME, attention_only=True))
    close(jf.stack(params, X, HYBRID, bias=bias, mask=jf.Mask(attention_only=True)), by_pairs)
    close(jf.stack(params, X, HYBRID, bias=bias, mask=jf.Mask(segments=DOCUMENTS))[3:], jf.stack(params, X[3:], HYBRID))


def test_a_traced_base_and_the_gradient_of_sampling_say_what_to_do():
    with pytest.raises(TypeError, match="loop over the bases"):
        jax.vmap(lambda base: jf.rope(normal(3, 1, 4), np.arange(3), base=base))(np.float32([10, 100]))

    def generation(params):
        return jf.generate(params, token_ids(3), SMALL, max_new_tokens=2, return_details=True)

    params = make(jf.init_transformer, SMALL)
    with pytest.raises(TypeError, match=r"differentiate training\.model_loss"):
        jax.eval_shape(jax.grad(lambda params: generation(params).log_probs.sum()), params)
    assert jax.eval_shape(jax.grad(lambda params: params.head.bias[generation(params).tokens].sum()), params)


def test_passing_the_config_on_applies_no_cap():
    params = make(jf.init_transformer, SMALL)

    def head(h, *, site):
        with site.apart():
            return jf.feed_forward(params.stack.blocks[0].ffn, h, site.cfg)

    with pytest.raises(ValueError, match=r"nothing here reads cfg\.logit_cap"):
        jf.transformer(params.replace(head=head), token_ids(3), SMALL.replace(logit_cap=2.0))


def test_a_hybrid_runs_layer_by_layer_with_keywords_for_its_attention():
    params, keywords = make(jf.init_stack, HYBRID), {"bias": normal(6, 6)}
    y = X
    for index, block in enumerate(params.blocks):
        y = jf.block(block, y, HYBRID.for_layer(index), **keywords)
    close(y, jf.stack(params, X, HYBRID, **keywords))
