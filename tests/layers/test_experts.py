"""Experts, in both of their forms: a loop over blocks of tokens, and the batched products that a GPU gets."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from gpu_forms import gpu_forms
from helpers import SMALL, close, compile_fully, make, mesh_of, normal, pieces, slow, strict, token_ids
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer import training
from jaxformer.layers.expert_products import Weights, in_batches

CFG = SMALL.replace(num_experts=4, active_experts=2, d_ff=8, gated=True, activation="silu")
LARGE = CFG.replace(d_model=1024, d_ff=512, num_experts=64, num_layers=1)
ONE_EXPERT = 3 * 1024 * 512 * 4  # Its bytes in float32.

in_each_form = pytest.mark.parametrize(
    "form", [pytest.param(contextlib.nullcontext, id="loop"), slow(gpu_forms, id="batches")]
)


def with_biases(cfg):
    biases = {"up_bias": normal(4, 8), "gate_bias": normal(4, 8, seed=1), "down_bias": normal(4, 16)}
    return make(jf.init_feed_forward, cfg).replace(**jax.tree.map(lambda x: x.astype(cfg.param_dtype), biases))


def every_expert(params, x, cfg):
    """The formula in plain JAX, at the cost of all the experts."""
    shares = jax.nn.softmax(x @ params.router.kernel)
    shares = jnp.where(shares >= jnp.sort(shares)[:, -cfg.active_experts, None], shares, 0)
    hidden = jax.nn.silu(x @ params.gate + params.gate_bias[:, None]) * (x @ params.up + params.up_bias[:, None])
    outputs = hidden @ params.down + params.down_bias[:, None]
    return jnp.einsum("te,etd->td", shares / shares.sum(-1, keepdims=True), outputs)


def out_and_gradients(fn, params, x, d_out):
    out, pull_back = jax.vjp(lambda params, x: fn(params, x, CFG), params, x)
    return out, pull_back(d_out)


def in_float64(fn, *args):
    with jax.enable_x64():
        return jax.device_get(jax.jit(fn)(*jax.tree.map(reference.f64, args)))


def scratch(fn, init, cfg, x):
    params = jax.eval_shape(lambda: init(jax.random.key(0), cfg))
    return compile_fully(jax.jit(fn).lower(params, x)).memory_analysis().temp_size_in_bytes


def search(params, prompt):
    return jf.beam_search(params, prompt, CFG, max_new_tokens=3, beams=3, length_penalty=0.0)


@in_each_form
@pytest.mark.parametrize(("tokens", "changes"), [(1, {}), slow(37, {"active_experts": 1, "gated": False}), (200, {})])
def test_no_token_is_dropped_even_if_all_choose_alike(form, tokens, changes):
    params = make(jf.init_feed_forward, cfg := CFG.replace(**changes))
    with form():
        for x in (normal(tokens, 16), normal(1, 16) + 1e-3 * normal(tokens, 16)):
            close(jf.feed_forward(params, x, cfg), reference.feed_forward(params, x, cfg))


@pytest.mark.slow
@in_each_form
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 0.03)])
@pytest.mark.parametrize("tokens", [1, 100])
def test_the_gradient_of_each_leaf(form, tokens, dtype, tolerance):
    x = normal(1, 16) + 0.3 * normal(tokens, 16)  # Most of them choose alike, and fill spare blocks.
    args = with_biases(CFG.replace(param_dtype=dtype)), x.astype(dtype), normal(tokens, 16, seed=1, dtype=dtype)
    with form():
        found = jax.jit(functools.partial(out_and_gradients, jf.feed_forward))(*args)
    close(found, in_float64(functools.partial(out_and_gradients, every_expert), *args), tolerance)


@pytest.mark.slow
@in_each_form
def test_second_derivatives_under_vmap_and_strict_settings(form):
    def derivatives(fn, params, x):
        gradient = jax.vmap(jax.grad(lambda params, x: jnp.sin(fn(params, x, CFG)).sum(), (0, 1)), (None, 0))
        return jax.jvp(gradient, (params, x), (params, x))

    args = with_biases(CFG), normal(2, 1, 16) + 0.3 * normal(2, 30, 16)
    with form(), strict():
        found = jax.jit(functools.partial(derivatives, jf.feed_forward))(*args)
    close(found, in_float64(functools.partial(derivatives, every_expert), *args), 1e-4)


@pytest.mark.slow
@in_each_form
@pytest.mark.parametrize(("bits", "tokens"), [(8, 1), (4, 50)])
def test_quantized_kernels(form, bits, tokens):
    params, x = jf.quantize(make(jf.init_feed_forward, CFG), bits=bits), normal(1, 16) + 0.3 * normal(tokens, 16)
    assert isinstance(params.up, jf.Quantized)
    with form():
        close(jf.feed_forward(params, x, CFG), reference.feed_forward(jf.dequantize(params), x, CFG))


@pytest.mark.slow
@in_each_form
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 0.01)])
def test_on_a_mesh_with_and_without_vmap(form, dtype, tolerance):
    params, x = with_biases(CFG.replace(param_dtype=dtype)), normal(2, 1, 16) + 0.3 * normal(2, 30, 16)

    def gradients(fn, params, x):
        return jax.grad(lambda params, x: jnp.sin(fn(params, x, CFG)).sum(), (0, 1))(params, x)

    def row_by_row(fn):
        return jax.vmap(fn, (None, 0, None))

    expected = in_float64(functools.partial(gradients, row_by_row(every_expert)), params, x)
    with form(), jax.set_mesh(mesh := mesh_of((2, 2))):
        params = jax.device_put(params, jf.partition_specs(params, CFG, mesh, tensor="model"))
        assert params.up.addressable_shards[0].data.shape[0] == 2
        for fn in (jf.feed_forward, row_by_row(jf.feed_forward)):
            close(jax.jit(functools.partial(gradients, fn))(params, jax.device_put(x, P("data"))), expected, tolerance)


@pytest.mark.slow
@in_each_form
def test_each_beam_goes_through_its_own_experts(form):
    params, prompts = make(jf.init_transformer, CFG), token_ids(2, 4)
    with form():
        found = jax.device_get(search(params, prompts))
    for prompt, beams, scores in zip(prompts, *found, strict=True):
        for beam, score in zip(beams, scores, strict=True):
            logits = reference.transformer(params, np.concatenate([prompt, beam]), CFG)[3:-1]
            close(score, scipy.special.log_softmax(logits, axis=-1)[np.arange(3), beam].sum())


# The loop over blocks.


@pytest.mark.slow
def test_bfloat16_gradients_are_summed_in_float32():
    params = make(jf.init_feed_forward, CFG.replace(param_dtype=jnp.bfloat16))
    x = np.tile(normal(4, 16), (4096, 1)).astype(jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda params, x: jf.feed_forward(params, x, CFG).astype(np.float32).sum()))
    close(gradient(params, x), gradient(*jax.tree.map(lambda x: x.astype(np.float32), (params, x))), 0.03)


def test_one_bfloat16_token_copies_only_the_expert_in_use():
    cfg = LARGE.replace(param_dtype=jnp.bfloat16)
    x = jax.ShapeDtypeStruct((1, 1024), jnp.bfloat16)
    assert scratch(lambda params, x: jf.feed_forward(params, x, cfg), jf.init_feed_forward, cfg, x) < 2 * ONE_EXPERT


@pytest.mark.slow
def test_beams_share_each_expert():
    def sixteen_beams(params, prompt):
        return jf.beam_search(params, prompt, LARGE, max_new_tokens=3, beams=16)

    assert scratch(sixteen_beams, jf.init_transformer, LARGE, token_ids(1, 2)) < 4 * ONE_EXPERT


@pytest.mark.slow
@pytest.mark.parametrize("how", ["Explicit", "Auto", "vmap", "shard_map"])
def test_beams_on_a_mesh(how):
    params, prompts = make(jf.init_transformer, CFG), token_ids(2, 4)
    expected = search(params, prompts)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=AxisType.Auto if how == "Auto" else AxisType.Explicit)):
        if how == "vmap":
            run, specs = jax.vmap(search, (None, 0)), P()
        elif how == "shard_map":
            run, specs = jax.jit(jax.shard_map(search, in_specs=(P(), P("data")), out_specs=P("data"))), P()
        else:
            run, specs = search, jf.partition_specs(params, CFG, mesh, tensor="model")
        close(run(jax.device_put(params, specs), jax.device_put(prompts, P("data"))), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "kind", "spec"),
    [
        (4, AxisType.Explicit, P(None, "model", "data", None)),
        (3, AxisType.Explicit, P(None, None, "data", "model")),
        (4, AxisType.Auto, P(None, "model", "data", None)),
    ],
)
def test_on_a_mesh(experts, kind, spec):
    cfg, tokens = CFG.replace(num_experts=experts, scan_layers=True), token_ids(4, 9)
    params, gradient = make(jf.init_transformer, cfg), jax.jit(jax.grad(lambda *args: training.model_loss(*args)[0]))
    on_one = compile_fully(gradient.lower(params, tokens, cfg))
    expected = on_one(params, tokens, cfg)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        specs = jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model")
        assert specs.stack.blocks.ffn.up == spec
        args = jax.device_put(params, specs), jax.device_put(tokens, P("data")), cfg
        if kind == AxisType.Auto:  # The compiler would otherwise choose the layout of the result.
            gradient = jax.jit(gradient, out_shardings=specs)
        on_four = compile_fully(gradient.lower(*args))
        found = on_four(*args)
    close(found, expected, 1e-4)
    assert pieces(args[0].stack.blocks.ffn.up) == pieces(found.stack.blocks.ffn.up) == 4
    assert on_four.cost_analysis()["flops"] < 0.5 * on_one.cost_analysis()["flops"]  # For each device.
    if kind == AxisType.Explicit:  # On Auto axes the compiler gathers them, as docs/training.md says.
        all_of_a_layers_experts = f"f32[{experts},16,8]"
        assert all_of_a_layers_experts in on_one.as_text() and all_of_a_layers_experts not in on_four.as_text()


# The batched products.


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 5, 45], ids=["a block for each pair", "no spare block", "spare blocks"])
def test_no_token_is_dropped_however_they_are_routed(tokens):
    weights = Weights(normal(4, 16, 8), None, normal(4, 8, 16), None, None, normal(4, 16))
    x, rng = normal(tokens, 16), np.random.default_rng(0)
    run = jax.jit(lambda chosen: in_batches(x, chosen, weights, lambda up, gate: jnp.tanh(up)))
    up, _, down, _, _, bias = jax.tree.map(reference.f64, weights)
    by_expert = np.tanh(reference.f64(x) @ up) @ down + bias[:, None]

    # Experts -1 and 4 are on other devices. Loads of 1 modulo the blocks' 32 rows need the most blocks.
    routings = [np.full((tokens, 2), expert) for expert in (-1, 0, 3, 4)]
    routings.append(np.repeat([0, 2, 3], [33, 33, 24])[: 2 * tokens].reshape(tokens, 2))
    routings += [rng.choice(np.arange(-1, 5), (tokens, 2), p=rng.dirichlet([0.4] * 6)) for _ in range(40)]
    for chosen in routings:
        is_here = (chosen >= 0) & (chosen < 4)
        close(run(chosen), by_expert[chosen % 4, np.arange(tokens)[:, None]] * is_here[..., None])


@pytest.mark.slow
def test_an_experts_blocks_are_summed_in_float32():
    """All of 600 pairs have one expert and a block of their own. In bfloat16, a sum of ones stops at 256."""
    ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)

    def total(up, down):
        weights = Weights(up, None, down, None, None, None)
        return in_batches(ones((600, 1)), np.zeros((600, 1), np.int32), weights, lambda up, gate: up).sum()

    for gradient in jax.jit(jax.grad(total, (0, 1)))(ones((600, 1, 1)), ones((600, 1, 1))):
        assert gradient.ravel().tolist() == [600] + [0] * 599


@pytest.mark.slow
def test_the_choice_of_form_keeps_no_kernels_for_the_backward_pass():
    cfg = CFG.replace(d_model=256, d_ff=256, num_experts=16, num_layers=8, scan_layers=True)
    params = jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg)
    gradient = jax.jit(jax.grad(lambda params, tokens: jf.transformer(params, tokens, cfg).sum()))
    scratch = compile_fully(gradient.lower(params, token_ids(8))).memory_analysis().temp_size_in_bytes
    assert scratch < 3 * params.stack.blocks.ffn.up.size * 4  # The bytes of up, gate and down in all the layers.


# The balance loss.


@jax.jit
def balance(params, tokens, mask):
    def loss(params):
        _, seen = jf.trace(jf.encode, params, tokens, CFG, mask=mask, capture=("router_logits", "chosen_experts"))
        return training.balance_loss(seen["router_logits"], CFG, mask=mask, chosen=seen["chosen_experts"])

    return jax.value_and_grad(loss)(params)


@pytest.mark.slow
def test_padding_changes_neither_the_balance_loss_nor_its_gradient():
    params, tokens = make(jf.init_transformer, CFG), token_ids(16)
    close(balance(params, tokens, jf.Mask(np.arange(16) < 5)), balance(params, tokens[:5], None), 1e-4)


def test_the_balance_loss_of_a_worked_example():
    logits, cfg = np.log([[[0.4, 0.3, 0.2, 0.1], [0.5, 0.1, 0.3, 0.1]]]), CFG.replace(num_layers=1)
    highest, by_a_bias = np.array([[[0, 1], [0, 2]]]), np.array([[[3, 1], [3, 0]]])
    close(training.balance_loss(logits, cfg, chosen=highest), 4 * (0.45 / 2 + 0.2 / 4 + 0.25 / 4))
    close(training.balance_loss(logits, cfg, chosen=by_a_bias), 4 * (0.45 / 4 + 0.2 / 4 + 0.1 / 2))
    with pytest.raises(ValueError, match=r"needs chosen=.*chosen_experts"):
        training.balance_loss(logits, cfg)
