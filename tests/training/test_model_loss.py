import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from gpu_forms import gpu_forms
from helpers import SMALL, close, compile_fully, make, normal, token_ids

import jaxformer as jf
from jaxformer import training
from jaxformer._core import gpu_tuning
from jaxformer.training import loss


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"dropout": 0.2}, {"tie_embeddings": True, "logit_cap": 2.0, "logit_scale": 0.7}], ids=str
)
def test_it_equals_the_loss_of_all_the_logits(changes, monkeypatch):
    monkeypatch.setattr(loss, "_MOST_LOGITS", 1)
    monkeypatch.setattr(loss, "_LEAST_CLASSES", 5)  # Three slices of 13 classes, so the last overlaps.
    cfg, tokens, weights = SMALL.replace(num_layers=1, **changes), token_ids(3, 11), abs(normal(3, 11))
    mask = jf.Mask(np.arange(11) < np.array([[11], [4], [0]]), segments=np.arange(11) // 6)
    options = {"mask": mask, "key": jax.random.key(0)}

    def ours(params):
        return training.model_loss(params, tokens, cfg, weights=weights, **options)

    def whole(params):
        return training.next_token_loss(
            jf.transformer(params, tokens, cfg, **options), tokens, mask=mask, weights=weights
        )

    close(
        *(jax.jit(jax.value_and_grad(fn, has_aux=True))(make(jf.init_transformer, cfg)) for fn in (ours, whole)), 1e-4
    )


@pytest.mark.slow
def test_the_gradients_scratch_with_4096_tokens_and_128000_classes():
    cfg = jf.Config(d_model=256, num_heads=4, vocab_size=128_000, causal=True, tie_embeddings=True)
    params, tokens = (
        jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg),
        jax.ShapeDtypeStruct((4, 1024), jnp.int32),
    )
    program = compile_fully(jax.jit(jax.grad(training.model_loss, has_aux=True)).lower(params, tokens, cfg))
    assert program.memory_analysis().temp_size_in_bytes < 0.7e9


@pytest.mark.slow
def test_a_gpus_slices_give_the_same_loss_and_gradients(monkeypatch):
    monkeypatch.setattr(gpu_tuning, "MOST_LOGITS", 1)
    monkeypatch.setattr(gpu_tuning, "LEAST_CLASSES", 20)  # Three slices of 32 for 70 classes, so the last overlaps.
    cfg, tokens = SMALL.replace(num_layers=1, vocab_size=70), np.random.default_rng(0).integers(0, 70, 20)
    params = make(jf.init_transformer, cfg)
    with gpu_forms():
        (value, _), gradients = jax.jit(jax.value_and_grad(training.model_loss, has_aux=True))(params, tokens, cfg)
    log_shares = scipy.special.log_softmax(reference.transformer(params, tokens, cfg), axis=-1)
    close(value, -log_shares[np.arange(19), tokens[1:]].mean())
    whole = jax.jit(jax.grad(lambda params: training.next_token_loss(jf.transformer(params, tokens, cfg), tokens)[0]))
    close(gradients, whole(params), 1e-4)


def test_a_head_that_bans_whole_slices_of_classes():
    cfg = SMALL.replace(num_layers=1, vocab_size=3001)
    params = jf.modify(
        make(jf.init_transformer, cfg), "head.bias", lambda x: np.where(np.arange(3001) < 2000, x, -np.inf)
    )
    tokens = np.random.default_rng(0).integers(0, 2000, (128, 33))  # They make three slices, and the last is banned.
    tokens[:, -1], mask = 3000, jf.Mask(np.arange(33) < 32)  # So is the padding's class.

    def whole(params, tokens, cfg, mask):
        return training.next_token_loss(jf.transformer(params, tokens, cfg, mask=mask), tokens, mask=mask)

    ours, expected = (
        jax.jit(jax.value_and_grad(fn, has_aux=True))(params, tokens, cfg, mask=mask)
        for fn in (training.model_loss, whole)
    )
    close(ours, expected, 1e-4)


@pytest.mark.parametrize(
    ("changes", "mask", "warns"),
    [
        ({"causal": False}, None, True),
        ({"layer_pattern": ({}, {"causal": False})}, jf.Mask(np.ones(5, bool)), True),
        ({"causal": False}, jf.Mask(rule=lambda at: at.key <= at.query), False),
        ({}, None, False),
    ],
)
def test_a_warning_when_the_model_can_read_its_targets(changes, mask, warns):
    params = make(jf.init_transformer, SMALL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(training.model_loss, params, token_ids(5), SMALL.replace(**changes), mask=mask)
    assert any("not causal" in str(warning.message) for warning in caught) == warns


def test_tracing_it_gives_the_balance_loss_and_its_gradient():
    cfg, tokens = SMALL.replace(num_layers=1, num_experts=4, active_experts=2, d_ff=8), token_ids(6)
    weights = abs(normal(6))

    def ours(params):
        (value, _), seen = jf.trace(training.model_loss, params, tokens, cfg, weights=weights, capture="router_logits")
        return value + training.balance_loss(seen["router_logits"], cfg)

    def whole(params):
        logits, seen = jf.trace(jf.transformer, params, tokens, cfg, capture="router_logits")
        value, _ = training.next_token_loss(logits, tokens, weights=weights)
        return value + training.balance_loss(seen["router_logits"], cfg)

    close(*(jax.jit(jax.value_and_grad(fn))(make(jf.init_transformer, cfg)) for fn in (ours, whole)), 1e-4)
