"""Weights and activations in 16 bits learn as float32 ones do."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoint_helpers import resume, write
from helpers import SMALL, close, make, mesh_of, normal, pieces, slow, token_ids
from reference import f64

import jaxformer as jf
from jaxformer import training

KEY, ADAMW = jax.random.key(0), optax.adamw(2e-5)
SLOPES = normal(64, seed=1, dtype=jnp.bfloat16).astype(np.float32)  # Each is exact in either 16-bit dtype.
STEP = training.make_step(lambda params, x, key: (params["w"].astype(jnp.float32) * x).sum(), ADAMW)


def after(steps, state, step=STEP, batch=SLOPES):
    for _ in range(steps):
        state, _ = step(state, batch)
    return state


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_updates_add_up(dtype):
    w = (0.1 * normal(64)).astype(dtype)
    state = after(200, training.init_state({"w": w, "gain": np.ones(2, "f")}, ADAMW, KEY))
    expected = f64(w)
    for _ in range(200):  # Under a constant gradient, Adam's direction is its sign.
        expected = expected - 2e-5 * (np.sign(SLOPES) + 1e-4 * expected)
    close(f64(state.copies["w"]) - f64(w), expected - f64(w), 2e-3)
    np.testing.assert_array_equal(state.params["w"], np.asarray(state.copies["w"]).astype(dtype), strict=True)
    assert state.copies["gain"] is None and state.skipped == 0


def test_a_weight_that_the_user_sets_keeps_that_value():
    state = after(100, training.init_state({"w": jnp.ones(64, jnp.bfloat16)}, ADAMW, KEY))
    is_pruned = np.arange(64) < 32
    state = after(1, state.replace(params={"w": jnp.where(is_pruned, 0, state.params["w"])}))
    expected = np.where(is_pruned, -2e-5 * np.sign(SLOPES), 1 - 101 * 2e-5 * np.sign(SLOPES))
    np.testing.assert_allclose(state.copies["w"], expected, rtol=1e-3)
    np.testing.assert_allclose(state.copies["w"], expected, atol=1e-5)


def test_the_small_changes_of_post_update_add_up():
    step = training.make_step(
        lambda p, x, key: p["w"].sum(), optax.sgd(0.0), post_update=lambda p, _: {"w": p["w"] + 1e-3}
    )
    state = after(200, training.init_state({"w": jnp.ones(2, jnp.bfloat16)}, optax.sgd(0.0), KEY), step)
    close(state.params["w"], np.full(2, 1.2), 2**-8)


def test_params_that_are_cast_in_a_state_are_refused():
    state = training.init_state({"w": jnp.ones(64)}, ADAMW, KEY)
    with pytest.raises(ValueError, match="Call init_state on the new params"):
        STEP(state.replace(params={"w": jnp.ones(64, jnp.bfloat16)}), SLOPES)


def test_the_copies_are_checkpointed(tmp_path):
    def start():
        return training.init_state({"w": jnp.ones(64, jnp.bfloat16)}, ADAMW, KEY)

    write(tmp_path, after(30, start()))
    chex.assert_trees_all_equal(after(30, resume(tmp_path, start())), after(60, start()))


def test_a_state_that_was_pickled_without_copies_learns():
    params = {"w": jnp.ones(64, jnp.bfloat16)}
    old = training.TrainState(params, ADAMW.init(params), KEY, jnp.int32(0), jnp.int32(0))
    del vars(old)["copies"], vars(old)["loss_scale"]
    state = after(200, pickle.loads(pickle.dumps(old)))
    close(state.copies["w"] - 1, -200 * 2e-5 * np.sign(SLOPES), 5e-3)
    assert state.opt_state[0].nu["w"].dtype == jnp.float32


@pytest.mark.slow
def test_a_bfloat16_model_learns_as_much_as_its_float32_twin():
    narrow, tokens = make(jf.init_transformer, SMALL.replace(param_dtype="bfloat16")), token_ids(4, 9)
    step = training.make_step(lambda params, x, key: training.model_loss(params, x, SMALL), ADAMW, microbatches=2)

    def loss(params):
        return training.model_loss(jax.tree.map(lambda x: x.astype(jnp.float32), params), tokens, SMALL)[0]

    wide = jax.tree.map(lambda x: x.astype(jnp.float32), narrow)
    ours, twin = (after(200, training.init_state(params, ADAMW, KEY), step, tokens) for params in (narrow, wide))
    close(loss(wide) - loss(ours.copies), loss(wide) - loss(twin.params), 0.01)
    close(loss(wide) - loss(ours.params), loss(wide) - loss(twin.params), 0.05)


@pytest.mark.parametrize(("factor", "microbatches"), [(1.0, 1), (2.0**15, 1), (2.0**-10, 1), slow(1.0, 2)], ids=str)
def test_float16_gets_the_true_gradient_at_the_first_step(factor, microbatches):
    """Without a scale, the gradient of 2e-8 times `x` rounds to 0. `factor` is a scale that the user adds."""

    @chex.assert_max_traces(n=1)
    def loss_fn(w, x, key):
        return factor * 2e-8 * 2**10 * (w.astype(jnp.float16) * x).astype(jnp.float32).mean()

    chex.clear_trace_counter()
    x, optimizer = normal(1024, dtype=np.float16), optax.sgd(1 / factor)
    step = training.make_step(loss_fn, optimizer, microbatches=microbatches)
    state, metrics = step(training.init_state(jnp.zeros(1), optimizer, KEY), x + np.float16(1))
    gradient = 2e-8 * 2**10 * f64(x + np.float16(1)).mean()
    close((state.params[0], metrics["grad_norm"]), (-gradient, factor * gradient), 5e-3)


def test_the_scale_falls_after_an_overflow_and_rises_again():
    step = training.make_step(lambda w, x, key: jnp.sqrt(w.astype(jnp.float16) * x).sum(), optax.sgd(0.0))
    state = training.init_state(jnp.ones(()), optax.sgd(0.0), KEY)
    scales = []
    for x in [0, np.nan] + [4] * 99:  # No scale mends a NaN gradient, or a NaN loss.
        state, metrics = step(state, np.float16(x))
        scales.append(int(np.log2(state.loss_scale)))
        assert metrics["finite"] == (x == 4) and (x != 4 or metrics["grad_norm"] == 1)
    assert scales[:6] == [24, 24, 21, 18, 15, 15] and scales[-3:] == [15, 18, 15]


@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {}), ("float32", {"microbatches": 2}), ("float16", {"scale_loss": False})]
)
def test_a_backward_rule_that_clips_sees_unscaled_values(dtype, options):
    """Float16 data alone does not turn scaling on."""
    clipping = jax.custom_vjp(lambda x: x)
    clipping.defvjp(lambda x: (x, None), lambda _, d: (d.clip(-1, 1),))
    step = training.make_step(
        lambda w, x, key: (clipping(w.astype(dtype)) * x.astype(dtype)).mean(), optax.sgd(1.0), **options
    )
    state, _ = step(training.init_state(jnp.zeros(()), optax.sgd(1.0), KEY), np.full(2, 0.5, np.float16))
    assert state.params == -0.5


@pytest.mark.parametrize(
    "wrap",
    [
        jax.checkpoint,
        lambda f: lambda w: jax.lax.cond(w.sum() > 0, f, jnp.sum, w),
        lambda f: lambda w: jax.lax.map(f, w).sum(),
    ],
    ids=["remat", "cond", "scan"],
)
def test_float16_is_found_inside_other_programs(wrap):
    tiny = wrap(lambda w: 2e-9 * w.astype(jnp.float16).astype(jnp.float32).sum())
    step = training.make_step(lambda w, x, key: tiny(w), optax.sgd(1.0))
    close(step(training.init_state(jnp.ones(1), optax.sgd(1.0), KEY), None)[1]["grad_norm"], 2e-9, 1e-3)


def test_only_float16_is_scaled():
    def program(dtype):
        step = training.make_step(lambda w, x, key: jax.jit(lambda w: w.astype(dtype).sum())(w), optax.sgd(0.1))
        return str(jax.make_jaxpr(step)(training.init_state(jnp.ones(2), optax.sgd(0.1), KEY), None))

    assert ["while" in program(dtype) for dtype in ("float32", "bfloat16", "float16")] == [False, False, True]


@pytest.mark.slow
def test_float16_with_16384_classes_and_8160_targets():
    cfg = jf.Config(d_model=16, num_heads=2, vocab_size=16_384, causal=True)
    params, tokens = jf.init_transformer(KEY, cfg), np.random.default_rng(0).integers(0, 64, (32, 256))

    def loss_fn(params, tokens, key):
        return training.model_loss(params, tokens, cfg.replace(dtype="float16"))

    optimizer = optax.trace(0.0)  # Its state is the gradient.
    state, _ = training.make_step(loss_fn, optimizer)(training.init_state(params, optimizer, KEY), tokens)
    found, expected = state.opt_state.trace, jax.grad(lambda p: training.model_loss(p, tokens, cfg)[0])(params)
    np.testing.assert_allclose(found.head.bias[64:], expected.head.bias[64:], rtol=0.01)  # The classes that never come.
    close(found, expected, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_float16_weights_with_one_scanned_layer_trained_on_a_mesh(kind):
    cfg = SMALL.replace(param_dtype="float16", scan_layers=True, activation="gelu")  # Rounding would flip ReLUs.
    optimizer = optax.sgd(1.0, momentum=0.0)
    params, tokens = make(jf.init_transformer, cfg), token_ids(4, 9)
    step = training.make_step(lambda params, x, key: training.model_loss(params, x, cfg), optimizer)
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), params)
    expected = jax.grad(lambda params: training.model_loss(params, tokens, cfg)[0])(wide).stack.blocks.ffn.up.kernel[1:]
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        sharded = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        state = training.init_state(sharded, optimizer, KEY, trainable="stack.blocks.1")
        state, _ = step(state, jax.device_put(tokens, jax.P("data")))
    copy = state.copies.stack.blocks.ffn.up.kernel
    close(f64(params.stack.blocks.ffn.up.kernel)[1:] - f64(copy), expected, 0.02)
    assert pieces(copy) == 4
