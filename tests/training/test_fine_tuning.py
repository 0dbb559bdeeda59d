"""Frozen weights, `post_update`, the loss's further terms, and Muon."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
import todays_blocks
from helpers import SMALL, close, compile_fully, make, mesh_of, no_warnings, normal, pieces, token_ids
from jax.sharding import AxisType

import jaxformer as jf
from jaxformer import training
from jaxformer.training import loss

slow, KEY = pytest.mark.slow, jax.random.key(0)
CFG, TOKENS = SMALL.replace(num_layers=3, use_bias=False), token_ids(4, 6)


def trained(params, cfg, optimizer, trainable=None, steps=2, tokens=TOKENS, **options):
    state = training.init_state(jax.tree.map(jnp.copy, params), optimizer, KEY, trainable=trainable)
    step = training.make_step(lambda p, tokens, key: training.model_loss(p, tokens, cfg), optimizer, **options)
    for _ in range(steps):
        state, _ = step(state, tokens)
    assert state.skipped == 0
    return state


def changed(before, after):
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    return {jax.tree_util.keystr(path, simple=True, separator=".") for (path, a), b in pairs if (a != b).any()}


def scanned(params):
    return jf.modify(params, "stack.blocks", jf.stack_layers)


def test_frozen_arrays_are_the_same_objects_and_post_update_may_change_them():
    params = {"w": jnp.ones(3), "frozen": jnp.ones(3, jnp.bfloat16), "mean": jnp.zeros(()), "ids": jnp.arange(3)}
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.0))
    step = training.make_step(
        lambda p, x, key: ((p["w"] * p["frozen"] * x).sum(), x.mean()),
        optimizer,
        has_aux=True,
        post_update=lambda p, aux: p | {"mean": p["mean"] + aux + p["w"][0]},
    )
    state = training.init_state(params, optimizer, KEY, trainable="w")
    state, _ = step(state, np.array([1.0, 2.0, 3.0]))
    state, metrics = step(state, np.array([1.0, np.nan, 3.0]))
    assert not metrics["finite"] and len(jax.tree.leaves(state.opt_state)) == 1
    close((state.params["w"], state.params["mean"]), (np.array([0.85, 0.75, 0.65]), 2.85))
    assert state.params["frozen"] is params["frozen"] and params["frozen"].tolist() == [1, 1, 1]


@slow
@pytest.mark.parametrize("pattern", [None, ({}, {"d_ff": 8})], ids=["alike", "unlike"])
def test_chosen_layers_of_a_scanned_stack_train_as_looped_ones(pattern):
    params = make(jf.init_transformer, cfg := CFG.replace(layer_pattern=pattern))
    paths, optimizer = ["stack.blocks.2.ffn", "stack.blocks.*.attention.out", "head"], optax.adamw(0.01, eps=1e-3)
    expected = trained(params, cfg, optimizer, paths)
    names = {f"stack.blocks.{layer}.attention.out.kernel" for layer in range(3)} | {"head.kernel"}
    assert changed(params, expected.params) == names | {f"stack.blocks.2.ffn.{name}.kernel" for name in ("up", "down")}
    found = trained(scanned(params), cfg.replace(scan_layers=True), optimizer, paths, microbatches=2)
    unstacked = jf.modify(found.params, "stack.blocks", jf.unstack_layers)
    assert changed(params, unstacked) == changed(params, expected.params)
    close(unstacked, expected.params, 1e-4)
    assert len({sum(x.size for x in jax.tree.leaves(state.opt_state)) for state in (found, expected)}) == 1
    state = training.init_state(scanned(params), optimizer, KEY, trainable="stack.blocks.ffn.up")
    assert sum(x.size for x in jax.tree.leaves(state.opt_state[0].mu)) == 16 * (136 if pattern else 192)


@slow
@no_warnings
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_lora_over_a_quantized_base_in_microbatches_on_a_tensor_axis(kind, tmp_path):
    params = jf.add_lora(KEY, jf.quantize(make(jf.init_transformer, CFG)), "stack", rank=2)
    optimizer = optax.sgd(0.5, momentum=0.0)

    def loss_of(params):  # Through float kernels, with plain `grad`.
        return training.model_loss(params, TOKENS, CFG)[0]

    def is_adapter(path):
        return path[-1].name in ("down", "up")

    expected = jf.dequantize(params)
    for _ in range(2):
        grads = jax.grad(loss_of)(expected)
        expected = jax.tree.map_with_path(lambda path, x, d: x - 0.5 * d * is_adapter(path), expected, grads)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        sharded = jax.device_put(params, jf.partition_specs(params, CFG, mesh, fsdp="data", tensor="model"))
        tokens = jax.device_put(TOKENS, jax.P("data"))
        state = trained(sharded, CFG, optimizer, jf.LoRA, tokens=tokens, microbatches=2)
        with training.Checkpoints(tmp_path, CFG, resume=True) as checkpoints:
            checkpoints.save(state)
            restored = checkpoints.restore(training.init_state(sharded, optimizer, KEY, trainable=jf.LoRA))
    chex.assert_trees_all_equal(*jax.device_get((restored.params, state.params)))
    assert pieces(state.params.stack.blocks[0].ffn.up.base.values) == 4 and restored.trainable == state.trainable
    found = jax.device_get(state.params)
    assert {name.rpartition(".")[2] for name in changed(params, found)} == {"down", "up"}
    close(jf.dequantize(found), expected, 1e-4)


@slow
@no_warnings
def test_a_frozen_bfloat16_base_gets_no_gradient_state_or_float32_copy():
    params = {"base": jnp.ones((2000, 2000), jnp.bfloat16), "w": jnp.ones(2000)}
    optimizer = optax.adamw(0.1)
    step = training.make_step(lambda p, ids, key: (p["base"][ids] * p["w"]).mean(), optimizer, microbatches=2)
    state = training.init_state(params, optimizer, KEY, trainable="w")
    memory = compile_fully(
        jax.jit(lambda *args: step(*args)[0].params["w"]).lower(state, np.arange(4))
    ).memory_analysis()
    assert memory.argument_size_in_bytes < 1.01 * params["base"].nbytes
    text = jax.jit(step).lower(state, np.arange(4)).as_text()
    assert "2000x2000xbf16" in text and "2000x2000xf32" not in text


@slow
def test_a_run_does_not_resume_with_other_layers_trained(tmp_path):
    params, cfg = scanned(make(jf.init_transformer, CFG)), CFG.replace(scan_layers=True)
    first, second = (training.init_state(params, optax.adam(0.1), KEY, trainable=f"stack.blocks.{n}") for n in (0, 1))
    with training.Checkpoints(tmp_path, cfg, resume=True) as checkpoints:
        checkpoints.save(first.replace(step=jnp.int32(3)))
        assert checkpoints.restore(first).step == 3
        with pytest.raises(ValueError, match="named other layers"):
            checkpoints.restore(second)


def test_refusals():
    params, optimizer = {"a": {"b": jnp.ones(2)}, "ids": jnp.arange(2)}, optax.sgd(0.1)
    for trainable, error, message in [
        ("a.c", ValueError, "nothing is at 'a.c': a has b"),
        ("ids", ValueError, "nothing at 'ids' can be trained"),
        (jf.LoRA, ValueError, "call add_lora"),
        ([], TypeError, "trainable must be a path"),
        (lambda path: True, TypeError, "trainable must be a path"),
    ]:
        with pytest.raises(error, match=message):
            training.init_state(params, optimizer, KEY, trainable=trainable)
    for post_update, message in [
        (lambda p, _: None, "same structure"),
        (lambda p, _: p | {"ids": 0}, "changed the shape"),
    ]:
        step = training.make_step(lambda p, batch, key: p["a"]["b"].sum(), optimizer, post_update=post_update)
        with pytest.raises(ValueError, match=message):
            step(training.init_state(params, optimizer, KEY), None)
    with pytest.raises(ValueError, match=r"label_smoothing must lie in \[0, 1\]"):
        training.model_loss(make(jf.init_transformer, SMALL), TOKENS, SMALL, label_smoothing=1.5)


@pytest.mark.torch
def test_the_losss_terms_against_pytorch(monkeypatch):
    import torch

    monkeypatch.setattr(loss, "_MOST_LOGITS", 1)
    monkeypatch.setattr(loss, "_LEAST_CLASSES", 5)  # Three slices of 13 classes, so the last overlaps.
    params, weights = make(jf.init_transformer, SMALL), abs(normal(4, 6))
    valid = np.arange(6) < np.array([[6], [3], [1], [6]])
    logits = torch.tensor(
        np.stack([reference.transformer(params, row, SMALL)[:-1] for row in TOKENS]), requires_grad=True
    )
    targets, counts = torch.tensor(TOKENS[:, 1:]).long(), torch.tensor((weights * valid)[:, 1:])
    losses = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=0.2)
    losses = counts * (losses + 0.03 * logits.logsumexp(-1) ** 2)
    (mean := losses.sum() / counts.sum()).backward()

    def ours(params, z_loss=0.03, **options):
        options |= {"mask": jf.Mask(valid), "weights": weights, "z_loss": z_loss, "label_smoothing": 0.2}
        return training.model_loss(params, TOKENS, SMALL, **options)

    close(ours(params, per_token=True), losses.detach().numpy())
    (found, count), grads = jax.jit(jax.value_and_grad(ours, has_aux=True))(params, 0.03)
    close((found, count, grads.head.bias), (mean.item(), counts.sum().item(), logits.grad.sum((0, 1)).numpy()))


def orthogonalised(gradient):
    """Five Newton-Schulz steps with the coefficients of Jordan et al., on the singular values."""
    left, s, right = np.linalg.svd(reference.f64(gradient), full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (left * s) @ right * max(1, gradient.shape[1] / gradient.shape[0]) ** 0.5


@slow
def test_muon_takes_each_layers_and_experts_matrix_alone():
    cfg = todays_blocks.HYBRID.replace(num_layers=8, num_experts=3, active_experts=2)
    params, grads = (make(jf.init_transformer, cfg, seed) for seed in range(2))
    optimizer = training.muon(1.0, adam_learning_rate=0.25)

    @jax.jit
    def first_step(params, grads):
        return optimizer.update(grads, optimizer.init(params), params)[0]

    updates = first_step(params, grads)
    close(updates, jf.modify(first_step(scanned(params), scanned(grads)), "stack.blocks", jf.unstack_layers), 1e-4)
    adam = optax.adamw(0.25, weight_decay=0, nesterov=True)
    by_adam = jax.jit(lambda: adam.update(grads, adam.init(params), params)[0])()
    for (path, found), gradient, otherwise in zip(
        jax.tree.leaves_with_path(updates), jax.tree.leaves(grads), jax.tree.leaves(by_adam), strict=True
    ):
        if path[0].name == "stack" and path[-1].name == "kernel":
            close(found, -orthogonalised(gradient), 1e-3)
        elif path[-1].name in ("up", "down"):
            close(found, -np.stack([orthogonalised(expert) for expert in gradient]), 1e-3)
        else:
            close(found, otherwise)


@slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_muon_with_frozen_weights_on_a_mesh(kind):
    params, optimizer = make(jf.init_transformer, CFG), training.muon(0.01, weight_decay=0.1, eps=1e-4)
    expected = trained(params, CFG, optimizer, ["stack.blocks.1", "head"], steps=1)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        cfg, params = CFG.replace(scan_layers=True), scanned(params)
        sharded = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        tokens = jax.device_put(TOKENS, jax.P("data"))
        found = trained(sharded, cfg, optimizer, ["stack.blocks.1", "head"], steps=1, tokens=tokens)
    close(found.params, scanned(expected.params), 1e-4)
    assert pieces(found.params.stack.blocks.ffn.up.kernel) == 4


@pytest.mark.parametrize("as_function", [True, False])
def test_muons_mask_covers_the_weights_that_adam_takes(as_function):
    experts = jf.Experts(jf.Linear(normal(4, 2)), normal(2, 4, 3), normal(2, 3, 4), routing=jf.Routing(normal(2)))
    params = {"embedding": {"table": normal(5, 4)}, "norm": jf.Norm(normal(4), None), "ffn": experts}
    mask = training.weight_decay_mask if as_function else training.weight_decay_mask(params)
    optimizer = training.muon(1.0, weight_decay=0.25, adam_weight_decay=0.5, weight_decay_mask=mask)
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    close((updates["embedding"]["table"], updates["ffn"].up), (-0.5 * normal(5, 4), -0.25 * experts.up))
    assert not updates["norm"].scale.any() and not updates["ffn"].routing.bias.any()


def test_adaptive_muon_is_refused_where_it_would_mix_layers():
    params, optimizer = make(jf.init_transformer, CFG), training.muon(1.0, adaptive=True)
    jax.eval_shape(optimizer.init, params)
    with pytest.raises(ValueError, match=r"adaptive=True.*scan_layers=False"):
        jax.eval_shape(optimizer.init, jax.eval_shape(scanned, params))


def test_muon_under_inject_hyperparams():
    params, grads = ({"w": normal(4, 6, seed=seed), "b": normal(6, seed=seed)} for seed in range(2))
    optimizer = optax.inject_hyperparams(training.muon)(learning_rate=1.0, adam_learning_rate=0.25)
    state = optimizer.init(params)
    state.hyperparams["learning_rate"] = 0.5
    updates, _ = jax.jit(optimizer.update)(grads, state, params)
    close(updates["w"], -0.5 * orthogonalised(grads["w"]), 1e-3)
    close(updates["b"], -0.25 * (0.9 * 0.1 / 0.19 + 1) * np.sign(grads["b"]), 1e-4)  # NAdam's first step
