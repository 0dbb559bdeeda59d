from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import SMALL, close, make, normal, token_ids

import jaxformer as jf
from jaxformer import training

KEY = jax.random.key(0)


def test_the_loss_respects_padding_packing_and_weights():
    logits, tokens = normal(8, 13), token_ids(8)
    valid, segments, weights = np.array([0, 1, 1, 1, 1, 1, 1, 0]), np.array([0, 0, 0, 0, 1, 1, 1, 1]), np.arange(8.0)
    targets = np.array([2, 3, 5, 6])
    losses = np.log(np.exp(logits[targets - 1]).sum(-1)) - logits[targets - 1, tokens[targets]]
    logits[[0, 7]], tokens[[0, 7]] = np.nan, -100

    def loss(logits, **options):
        return training.next_token_loss(logits, tokens, mask=jf.Mask(valid, segments), **options)

    close(loss(logits), (losses.mean(), 4))
    close(loss(logits, weights=weights), (np.average(losses, weights=targets), 16))
    assert np.flatnonzero(jax.grad(lambda x: loss(x)[0])(logits).any(-1)).tolist() == [1, 2, 4, 5]
    assert loss(logits, weights=0 * weights) == (0, 0)


@pytest.mark.parametrize("label", [-100, 13])
def test_a_label_outside_the_vocabulary(label):
    logits, tokens = normal(3, 13), np.array([0, label, 2])
    with pytest.raises(ValueError, match=rf"weights=\(tokens != {label}\)"):
        training.next_token_loss(logits, tokens)
    expected = np.log(np.exp(logits[1]).sum()) - logits[1, 2]
    close(training.next_token_loss(logits, tokens, weights=tokens != label), (expected, 1))
    assert np.isnan(jax.jit(training.next_token_loss)(logits, tokens)[0])


def test_the_loss_refuses_pairs():
    with pytest.raises(ValueError, match=r"does not read mask\.pairs"):
        training.next_token_loss(normal(3, 13), token_ids(3), mask=jf.Mask(pairs=np.tri(3, dtype=bool)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [optax.contrib.prodigy(), optax.contrib.dog(), optax.contrib.mechanize(optax.sgd(0.1)),
     optax.contrib.schedule_free_sgd(0.1)],
    ids=["prodigy", "dog", "mechanize", "schedule free"],
)  # fmt: skip
def test_optimizers_that_keep_the_params(optimizer):
    step = training.make_step(lambda w, x, key: ((w - 2) ** 2).sum(), optimizer)
    state = training.init_state(jnp.ones(3), optimizer, KEY)
    for _ in range(100):
        state, metrics = step(state, None)
    assert metrics["loss"] < 1 and state.skipped == 0


@pytest.mark.parametrize("scan", [False, True])
def test_only_matrices_decay(scan):
    params = make(jf.init_transformer, SMALL.replace(scan_layers=scan, qk_norm=True, positions="learned"))
    for tree in (params, params.stack.blocks):
        for path, decays in jax.tree.leaves_with_path(training.weight_decay_mask(tree)):
            assert decays == (path[-1].name in ("kernel", "tokens", "positions"))


def language_model(params, batch, key):
    tokens, mask = batch
    return training.next_token_loss(jf.transformer(params, tokens, SMALL, mask=mask), tokens, mask=mask)


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 2, 4])
def test_accumulation_equals_the_whole_batch_and_buffers_are_donated(microbatches):
    batch = token_ids(4, 9), jf.Mask(np.arange(9) < np.array([[9], [2], [7], [0]]))
    params = make(jf.init_transformer, SMALL)
    (loss, _), grads = jax.value_and_grad(language_model, has_aux=True)(params, batch, None)
    expected = jax.tree.map(lambda p, g: p - g, params, grads)
    old = training.init_state(params, optax.sgd(1.0), KEY)
    new, metrics = training.make_step(language_model, optax.sgd(1.0), microbatches=microbatches)(old, batch)
    close(new.params, expected)
    close((metrics["loss"], metrics["weight"], new.step), (loss, 15, 1))
    assert old.params.head.kernel.is_deleted() and not any(x.is_deleted() for x in jax.tree.leaves((params, KEY)))


def test_a_bad_step_changes_nothing_and_is_reported_without_retracing():
    chex.clear_trace_counter()
    loss_fn, optimizer = chex.assert_max_traces(lambda w, x, key: jnp.sqrt(w * x).sum(), n=1), optax.adam(0.1)
    step = training.make_step(loss_fn, optimizer)
    state, _ = step(training.init_state(jnp.ones(2), optimizer, jax.random.PRNGKey(0)), np.float32(1))
    before = jax.tree.map(np.array, (state.params, state.opt_state))
    for bad in (0, np.nan):  # A finite loss with a NaN gradient, then a NaN loss.
        state, metrics = step(state, np.float32(bad))
        assert not metrics["finite"]
        chex.assert_trees_all_equal((state.params, state.opt_state), before)
    state, metrics = step(state, np.float32(1))
    assert metrics["finite"] and (state.step, state.skipped) == (4, 2) and (state.params < before[0]).all()


def test_an_overflow_in_the_optimizer_is_a_bad_step_and_shared_arrays_are_fine():
    optimizer, w = optax.adam(0.1), jnp.ones(2)
    step = training.make_step(lambda ws, x, key: (ws[0] * x + ws[1]).sum(), optax.chain(optax.scale(1e20), optimizer))
    state = training.init_state([w, w], optax.chain(optax.scale(1e20), optimizer), KEY)
    state, metrics = step(state, np.float32(300))
    assert np.isfinite(metrics["grad_norm"]) and w.tolist() == [1, 1]
    assert not metrics["finite"] and all(np.isfinite(x).all() for x in jax.tree.leaves(state.opt_state))


def test_fifty_skipped_steps_in_a_row_are_an_error_and_lose_nothing():
    def loss_fn(logits, tokens, key):
        return training.next_token_loss(logits, tokens)

    good, bad, optimizer = np.array([0, 1, 2]), np.array([0, -100, 2]), optax.sgd(0.1)
    step = training.make_step(loss_fn, optimizer)
    state, other_run = (training.init_state(normal(3, 13), optimizer, KEY) for _ in range(2))
    for batch in [bad] * 49 + [good] + [bad] * 50:
        state, _ = step(state.replace(params=state.params), batch)
        other_run, _ = step(other_run, good)
    with pytest.raises(ValueError, match=r"last 50 steps were all skipped.*-100"):
        step(state, bad)
    state, metrics = step(state, good)
    assert metrics["finite"] and (state.step, state.skipped, other_run.skipped) == (101, 99, 0)


def test_the_host_reads_nothing_of_the_last_40_steps():
    step = training.make_step(lambda w, x, key: (w * w).sum(), optax.sgd(0.1))
    state, flags = training.init_state(jnp.ones(3), optax.sgd(0.1), KEY), []
    kind = type(state.step)
    with mock.patch.object(kind, "__bool__", autospec=True, side_effect=kind.__bool__) as asked:
        for _ in range(65):
            state, metrics = step(state, None)
            flags.append(metrics["finite"])
    assert [id(call.args[0]) for call in asked.call_args_list] == [id(flags[9]), id(flags[19])]


def test_an_aux_is_refused():
    step = training.make_step(lambda w, x, key: (w * x, {"accuracy": x}), optax.sgd(1.0))
    with pytest.raises(TypeError, match="has_aux=True"):
        step(training.init_state(jnp.ones(()), optax.sgd(1.0), KEY), 1.0)


def test_a_batch_that_does_not_divide():
    step = training.make_step(lambda w, x, key: (w * x).sum(), optax.sgd(1.0), microbatches=3)
    with pytest.raises(ValueError, match="microbatches=3"):
        step(training.init_state(jnp.ones(()), optax.sgd(1.0), KEY), np.ones(4))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_aux_comes_back_weighted_like_the_loss(microbatches):
    def loss_fn(w, x, key):
        return ((w * x).mean(), x.sum()), {"mean": (x * x).sum() / x.sum()}

    step = training.make_step(loss_fn, optax.sgd(1.0), microbatches=microbatches, has_aux=True)
    _, metrics = step(training.init_state(jnp.ones(()), optax.sgd(1.0), KEY), jnp.array([1.0, 3.0]))
    assert metrics["aux"] == {"mean": 2.5}
