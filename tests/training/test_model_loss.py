import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from gpu_forms import gpu_forms
from helpers import SMALL, close, compile_fully, make, mesh_of, normal, token_ids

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


@pytest.mark.slow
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


BOTH_WAYS = SMALL.replace(causal=False)


@pytest.mark.parametrize(
    "cfg", [BOTH_WAYS, SMALL.replace(causal=None), SMALL.replace(layer_pattern=({}, {"causal": False}))]
)
def test_a_model_that_can_read_its_targets_is_refused(cfg):
    with pytest.raises(ValueError, match="not causal"):
        jax.eval_shape(training.model_loss, make(jf.init_transformer, SMALL), token_ids(5), cfg)


def test_logits_over_a_vocabulary_need_causal_to_be_stated():
    params, tokens, unstated = make(jf.init_transformer, SMALL), token_ids(5), SMALL.replace(causal=None)
    assert unstated == BOTH_WAYS and hash(unstated) == hash(BOTH_WAYS) and unstated != SMALL
    in_each_layer = unstated.replace(layer_pattern=({"causal": False},))
    for run in (jf.transformer, jax.jit(lambda params, tokens, cfg: jf.transformer(params, tokens, cfg))):
        with pytest.raises(ValueError, match="Write causal=True"):
            run(params, tokens, unstated)
        close(run(params, tokens, BOTH_WAYS), reference.transformer(params, tokens, BOTH_WAYS), 1e-4)
    hidden = jf.encode(params, tokens, unstated)
    jf.unembed(params, hidden, in_each_layer)
    own_head = params.replace(head=jax.tree_util.Partial(lambda w, h: h @ w, params.head.kernel))
    for call, model, x in [
        (jf.transformer, params, tokens),
        (jf.unembed, params, hidden),
        (jf.unembed, own_head, hidden),
    ]:
        with pytest.raises(ValueError, match="Write causal=True"):  # Also once the stated config has a program.
            call(model, x, unstated)
    q = normal(5, 4, 4)
    close(jf.attention(q, q, q, causal=unstated.causal), reference.attention(q, q, q))
    tagger = params.replace(head=jf.TaskHead(jf.Linear(params.head.kernel)))
    assert jf.unembed(tagger, hidden, unstated).shape == (5, 13)


QUERY, KEY = np.indices((9, 9))
PREFIX = (KEY <= QUERY) | (KEY < 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "targets"),
    [
        (
            {"mask": jf.Mask(rule=lambda at: (at.key <= at.query) | (at.key < 4))},
            [4, 5, 6, 7, 8],
        ),
        (
            {"mask": jf.Mask(rule=lambda at: at.key <= at.query)},
            [1, 2, 3, 4, 5, 6, 7, 8],
        ),
        (
            {"mask": jf.Mask(np.arange(9) > 1, pairs=PREFIX | (QUERY < 2))},
            [4, 5, 6, 7, 8],
        ),
        ({"bias": np.where(PREFIX, 0.5, -1e4).astype("f")}, [4, 5, 6, 7, 8]),
        ({"bias": np.where(PREFIX | ((QUERY == 4) & (KEY == 7)), 0, -np.inf).astype("f")}, [4, 8]),
        ({"bias": np.where((KEY <= QUERY) & (QUERY != 5), 0, -1e4).astype("f")}, [1, 2, 3, 4, 5]),
        (
            {"mask": jf.Mask(segments=np.arange(9) // 5, rule=lambda at: at.key <= jnp.maximum(at.query, 1))},
            [2, 3, 4, 7, 8],
        ),
        (
            {"mask": jf.Mask(rule=lambda at: at.key <= at.query + ((at.head == 3) & (at.query == 6)))},
            [1, 2, 3, 4, 5, 6, 8],
        ),
    ],
)
def test_targets_that_can_be_seen_are_left_out(options, targets, monkeypatch):
    """The reference is by experiment: an honest target's prediction stays as it is when the later tokens change."""
    monkeypatch.setattr(loss, "_QUERIES_AT_ONCE", 4)
    cfg, tokens = BOTH_WAYS.replace(num_layers=3), token_ids(9)
    params = make(jf.init_transformer, cfg)
    losses = np.asarray(training.model_loss(params, tokens, cfg, per_token=True, **options))
    assert (np.flatnonzero(losses) + 1).tolist() == targets

    logits, mask = np.asarray(jf.transformer(params, tokens, cfg, **options)), options.get("mask", jf.Mask())
    valid = np.ones(9, bool) if mask.valid is None else mask.valid
    for target in range(1, 9):
        changed = np.where(np.arange(9) < target, tokens, (tokens + 1) % 13)
        is_honest = (
            np.asarray(jf.transformer(params, changed, cfg, **options))[target - 1] == logits[target - 1]
        ).all()
        is_first = not valid[target - 1] or (mask.segments is not None and target == 5)
        assert (target in targets) == (is_honest and not is_first)
    rows = np.array(targets) - 1
    close(losses[rows], -scipy.special.log_softmax(logits, axis=-1)[rows, tokens[targets]], 1e-4)


@pytest.mark.slow
def test_a_bias_that_hides_nothing_leaves_no_target():
    params, tokens, bias = make(jf.init_transformer, SMALL), token_ids(9), normal(9, 9)
    with pytest.raises(ValueError, match="no target left"):
        training.model_loss(params, tokens, BOTH_WAYS, bias=bias)
    assert np.isnan(jax.jit(training.model_loss)(params, tokens, BOTH_WAYS, bias=bias)[0])


@pytest.mark.slow
def test_seen_targets_at_a_real_length_on_a_mesh():
    cfg, tokens, prefixes = BOTH_WAYS.replace(num_layers=1), token_ids(2, 700), np.array([[129], [300]])
    params, mask = (
        make(jf.init_transformer, cfg),
        jf.Mask(rule=lambda at: at.key <= jnp.maximum(at.query, 128 + 171 * at.batch)),
    )
    runs = jf.Mask(bidirectional=np.arange(700) < prefixes)
    expected = training.model_loss(params, tokens, cfg.replace(causal=True), mask=runs)
    assert expected[1] == 1400 - 429
    with jax.set_mesh(mesh_of((2, 2), ("data", "length"))):
        split = jax.device_put(tokens, jax.P("data", "length"))
        close(training.model_loss(jax.device_put(params, jax.P()), split, cfg, mask=mask), expected, 1e-4)
        valid = jax.device_put(np.ones((2, 700), bool), jax.P("data", "length"))
        pairs = np.arange(700) <= np.maximum(np.arange(700)[:, None], prefixes[:, None, None] - 1)
        mask = jf.Mask(valid, pairs=jax.device_put(pairs, jax.P("data", None, "length")))
        close(training.model_loss(jax.device_put(params, jax.P()), split, cfg, mask=mask), expected, 1e-4)


@pytest.mark.slow
def test_tracing_it_gives_the_balance_loss_and_its_gradient():
    cfg, tokens = SMALL.replace(num_layers=1, num_experts=4, active_experts=2, d_ff=8), token_ids(6)
    weights, capture = abs(normal(6)), ("router_logits", "chosen_experts")

    def balance(seen):
        return training.balance_loss(seen["router_logits"], cfg, chosen=seen["chosen_experts"])

    def ours(params):
        (value, _), seen = jf.trace(training.model_loss, params, tokens, cfg, weights=weights, capture=capture)
        return value + balance(seen)

    def whole(params):
        logits, seen = jf.trace(jf.transformer, params, tokens, cfg, capture=capture)
        return training.next_token_loss(logits, tokens, weights=weights)[0] + balance(seen)

    close(*(jax.jit(jax.value_and_grad(fn))(make(jf.init_transformer, cfg)) for fn in (ours, whole)), 1e-4)
