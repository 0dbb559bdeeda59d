"""`fit`, `accuracy` and `coordinate_check`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers import close, make, slow, slow_except

import jaxformer as jf
from jaxformer import plot, study, training

KEY = jax.random.key(0)
CFG = jf.Config(d_model=8, num_heads=2, vocab_size=11, causal=True, norm_placement="pre")


def fixed_task(vocab, share, rows=6, length=16):
    """Unequal weights, a row with none, and the label -100 where there is no target."""
    rng = np.random.default_rng(0)
    tokens, targets = rng.integers(0, vocab, (2, rows, length))
    weights = rng.uniform(0.5, 2, tokens.shape) * (rng.random(tokens.shape) < share) * (np.arange(rows) > 0)[:, None]
    return tokens, np.where(weights > 0, targets, -100), weights


class Centred(jf.Part):
    def __call__(self, h):
        return h - h.mean(axis=0) + jnp.tanh(h)


@pytest.mark.parametrize(
    ("settings", "share", "rows", "norm"),
    [
        ({}, 0.5, 64, None),  # In four microbatches.
        ({"vocab_size": 64, "tie_embeddings": True}, 0.03, 6, None),
        slow({"vocab_size": 64, "logit_scale": 2.0}, 0.2, 6, None),
        slow({"vocab_size": 64}, 1, 6, None),
        slow({}, 0.5, 64, Centred()),
    ],
)
def test_fit_takes_the_steps_of_a_plain_loop(settings, share, rows, norm):
    params = make(jf.init_transformer, cfg := CFG.replace(**settings))
    params = jf.modify(params, "stack.blocks.0.ffn_norm", lambda old: norm or old)
    tokens, targets, weights = batch = fixed_task(cfg.vocab_size, share, rows)
    trained, losses = study.fit(params, cfg, lambda *_: batch, optax.sgd(0.1), KEY, steps=2, batch_size=rows, length=16)

    @jax.jit
    def step(params):
        def loss(params):
            shares = jax.nn.log_softmax(jf.transformer(params, tokens, cfg))
            return (
                -(jnp.take_along_axis(shares, targets.clip(0)[..., None], -1)[..., 0] * weights).sum() / weights.sum()
            )

        value, grads = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda x, grad: x - 0.1 * grad, params, grads), value

    for found in losses:
        params, expected = step(params)
        close(found, expected, 1e-5)
    close(trained, params, 1e-5)


@pytest.mark.parametrize("vocab", slow_except([11, 64], 11))
def test_accuracy_against_numpy(vocab):
    params = make(jf.init_transformer, cfg := CFG.replace(vocab_size=vocab))
    tokens, targets, weights = fixed_task(vocab, 0.2, rows=256)
    best = np.stack([reference.transformer(params, row, cfg).argmax(axis=-1) for row in tokens])
    targets[::3] = best[::3]
    measure = jax.jit(
        lambda p: study.accuracy(p, cfg, lambda *_: (tokens, targets, weights), KEY, length=16, count=256)
    )
    assert measure(params) == pytest.approx(np.average(best == targets, weights=weights), abs=1e-5)
    assert np.isnan(measure(jax.tree.map(lambda x: x * np.nan, params)))


@pytest.mark.slow
def test_under_vmap_a_run_learns_in_bfloat16_while_another_diverges():
    task, cfg = study.copy(4), CFG.replace(d_model=16, param_dtype=jnp.bfloat16, dropout=0.01)

    def run(rate):
        params = jf.init_transformer(KEY, cfg)
        params, losses = study.fit(params, cfg, task, optax.adam(rate), KEY, steps=300, batch_size=16, length=4)
        return losses, study.accuracy(params, cfg, task, KEY, length=4)

    losses, accuracy = jax.jit(jax.vmap(run))(jnp.array([0.01, 1e38]))
    assert accuracy[0] > 0.95 and np.isnan(accuracy[1]) and np.isnan(losses[1, 2:]).all()


@pytest.mark.parametrize(
    ("cfg", "task", "message"),
    [
        (CFG, study.copy(), "needs vocab_size=17"),
        (CFG.replace(causal=False), study.copy(4), "could read"),
        (CFG, lambda *_: (np.zeros((2, 4), int), np.zeros(2, int), np.ones((2, 4))), "a task must return"),
        (CFG, lambda *_: np.random.default_rng().integers(0, 9, (3, 2, 4)), "another batch for the same key"),
    ],
)
def test_a_task_that_does_not_fit(cfg, task, message):
    with pytest.raises(ValueError, match=message):
        study.fit(make(jf.init_transformer, cfg), cfg, task, optax.sgd(1), KEY, steps=1, batch_size=2, length=4)


def coordinates(rules, sizes=(32, 256), **settings):
    def config(size):
        grown = {"num_layers": size} if sizes[0] < 8 else {"d_model": size, "num_heads": size // 16}
        return CFG.replace(**{"d_model": 32, "head_dim": 16, "vocab_size": 64} | grown | settings)

    def build(size):
        params, cfg = jf.init_transformer(KEY, config(size)), config(size)
        if rules == "standard":
            return params, cfg, optax.adam(3e-3)
        params, cfg, scale = training.mup(
            params, cfg, jax.eval_shape(jf.init_transformer, KEY, config(sizes[0])), optimizer=rules
        )
        return params, cfg, optax.chain(optax.adam(3e-3) if rules == "adam" else training.muon(3e-3), scale)

    return study.coordinate_check(build, np.random.default_rng(0).integers(0, 64, (8, 32)), sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "settings", "fault"),
    [
        ("adam", {}, None),
        ("standard", {}, "layer 0 attn_out"),
        ("muon", {}, None),
        ("adam", {"sizes": (2, 16), "scan_layers": True}, None),
        ("standard", {"sizes": (2, 16), "scan_layers": True}, "last layer"),
    ],
)
def test_the_coordinate_check_tells_mup_from_the_standard_rules(rules, settings, fault):
    report = coordinates(rules, **settings)
    assert bool(report) == (fault is None), report
    assert fault is None or (report.first_fault.startswith(fault) and f"at fault is {fault}" in str(report))
    # Three steps of Adam move a looked-up entry by at most about three times the rate.
    assert rules == "muon" or 0.003 < report.results["embedding"].changes[0] < 0.0095
    legend = plot.sweep(report, x="size", y="change").axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == list(report.results)


def test_a_coordinate_check_needs_two_sizes():
    with pytest.raises(ValueError, match="at least twice the smallest"):
        study.coordinate_check(None, [[1, 2]], [16, 24])
