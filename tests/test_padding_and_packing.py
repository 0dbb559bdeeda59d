"""Padding in the middle, ids that come back, and masks that are wrong under `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cudnn_stand_in import cudnn_or_stand_in
from helpers import SMALL, close, make, normal, slow_except, token_ids
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer import training

CFG = SMALL.replace(positions="rope", num_layers=1)
PARAMS = make(jf.init_transformer, CFG)


def counting_slots(q, k, v, *, causal, window, mask, **_):
    """A user's back end, whose window knows nothing of padding."""
    return jf.attention(q, k, v, causal=causal, mask=mask.replace(pairs=np.tri(300, k=-window) == 0))


@pytest.mark.parametrize("backend", slow_except(["dense", "tiled", "cudnn", "splash", counting_slots], "tiled"))
@cudnn_or_stand_in()
def test_a_window_counts_real_tokens(backend):
    """The gap is longer than a tile, so tiles that lie outside the window by their slots are needed."""
    dtype, tolerance = (jnp.float16, 4e-3) if backend == "cudnn" else (jnp.float32, 2e-5)
    cfg, slots = CFG.replace(window=5, backend=backend, dtype=dtype), np.arange(300)
    valid = np.stack([(slots < 9) | (slots > 280), slots % 3 == 1])
    params, x = PARAMS.stack.blocks[0].attention, normal(2, 300, 16)
    attend = functools.partial(jf.multi_head_attention, params, cfg=cfg, mask=jf.Mask(valid))
    y = np.asarray(attend(x))
    for row in range(2):
        close(y[row, valid[row]], reference.multi_head(params, reference.f64(x[row, valid[row]]), cfg), tolerance)
    if backend == "cudnn":
        assert jf.which_backend(attend, x, platform="cuda")[0].startswith("cudnn")


def test_a_target_is_predicted_from_the_last_real_token():
    tokens, valid = token_ids(2, 7), np.array([[1, 1, 0, 0, 1, 1, 0], [0, 1, 0, 1, 1, 0, 1]], bool)
    weights, expected = np.arange(1.0, 8), np.zeros((2, 7))
    for row, real in enumerate(map(np.flatnonzero, valid)):
        log_shares = jax.nn.log_softmax(reference.transformer(PARAMS, tokens[row, real], CFG))
        expected[row, real[1:]] = -weights[real[1:]] * log_shares[np.arange(3), tokens[row, real[1:]]]
    keywords = {"mask": jf.Mask(valid), "weights": weights}
    close(training.model_loss(PARAMS, tokens, CFG, per_token=True, **keywords), expected[:, 1:])
    logits, total = jf.transformer(PARAMS, tokens, CFG, mask=jf.Mask(valid)), (weights * (expected != 0)).sum()
    close(training.next_token_loss(logits, tokens, **keywords), (expected.sum() / total, total))


def test_each_run_of_an_id_is_a_sequence_in_the_loss():
    mask = jf.Mask(np.array([1, 1, 0, 1, 1, 1, 1, 1]), np.array([0, 0, 9, 0, 1, 1, 0, 0]))
    assert jax.jit(training.next_token_loss)(np.zeros((8, 13)), np.zeros(8, int), mask=mask)[1] == 4


X, TOKENS, HEADS = normal(2, 4, 16), token_ids(2, 4), normal(2, 4, 2, 8)
CROSS = CFG.replace(cross_attention=True)
TAKING_A_MASK = {
    "transformer": lambda mask: jf.transformer(PARAMS, TOKENS, CFG, mask=mask),
    "block": lambda mask: jf.block(PARAMS.stack.blocks[0], X, CFG, mask=mask),
    "embed": lambda mask: jf.embed(PARAMS.embedding, TOKENS, CFG, mask=mask),
    "residual": lambda mask: jf.residual(None, X, jnp.sin, CFG, mask=mask),
    "attention": lambda mask: jf.attention(HEADS, HEADS, HEADS, mask=mask),
    "linear_attention": lambda mask: jf.linear_attention(HEADS, HEADS, HEADS, mask=mask)[0],
    "pool": lambda mask: jf.pool(X, "mean", mask=mask),
    "decode": lambda mask: jf.decode(PARAMS, TOKENS, CFG, jf.init_cache(CFG, 2, 4), mask=mask)[0],
    "model_loss": lambda mask: training.model_loss(PARAMS, TOKENS, CFG, mask=mask, per_token=True),
    "context": lambda mask: jf.block(make(jf.init_block, CROSS), X, CROSS, context=X, context_mask=mask),
}


@pytest.mark.parametrize("name", slow_except(TAKING_A_MASK, "block", "pool"))
def test_ids_as_valid_give_a_nan_row_under_jit(name):
    y = np.asarray(jax.jit(TAKING_A_MASK[name])(jf.Mask(np.array([[1, 1, 2, 3], [1, 1, 1, 0]]))))
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


@pytest.mark.slow
def test_an_id_with_two_runs_in_the_context_is_refused():
    ids = np.array([[0, 1, 1, 0], [0, 0, 1, 1]])
    keywords = {"mask": jf.Mask(segments=ids[::-1]), "context": X, "context_mask": jf.Mask(segments=ids)}
    with pytest.raises(ValueError, match="an id comes back"):
        jf.block(make(jf.init_block, CROSS), X, CROSS, **keywords)
    y = jax.jit(jf.block)(make(jf.init_block, CROSS), X, CROSS, **keywords)
    assert np.isnan(y).any(axis=(1, 2)).tolist() == [True, False]


def test_nan_in_the_padding_of_cond_reaches_no_gradient():
    def modulated(linear, h, *, site):
        return h * site.apply(linear, site.cond)

    def loss(linear, cond):
        return jf.block(Partial(modulated, linear), X, CFG, mask=jf.Mask(valid), cond=cond).sum()

    valid, linear = np.arange(4) < 3, PARAMS.stack.blocks[0].attention.out
    gradient = jax.jit(jax.grad(loss))(linear, np.where(valid[:, None], X, np.nan))
    close(gradient.kernel, np.einsum("bti,bto->io", X[:, :3], X[:, :3]))


def test_time_stamps_that_float32_would_round_are_refused():
    with pytest.raises(ValueError, match="Count from a recent origin"):
        jf.block(PARAMS.stack.blocks[0], X, CFG, positions=1e7 + np.arange(4) * 0.3)
