"""The form of the experts that a GPU gets, run on this device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from gpu_forms import gpu_forms
from helpers import SMALL, close, compile_fully, make, mesh_of, normal, strict, token_ids
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer.layers.expert_products import Weights, in_batches

pytestmark = pytest.mark.slow
CFG = SMALL.replace(num_layers=1, num_experts=4, active_experts=2, d_ff=8, gated=True, activation="silu")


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


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 0.03)])
@pytest.mark.parametrize("tokens", [2, 100])
def test_the_gradient_of_each_leaf(tokens, dtype, tolerance):
    x = normal(1, 16) + 0.3 * normal(tokens, 16)  # Most of them choose alike, and fill spare blocks.
    args = with_biases(CFG.replace(param_dtype=dtype)), x.astype(dtype), normal(tokens, 16, seed=1, dtype=dtype)
    with gpu_forms():
        found = jax.jit(functools.partial(out_and_gradients, jf.feed_forward))(*args)
    close(found, in_float64(functools.partial(out_and_gradients, every_expert), *args), tolerance)


def test_an_experts_blocks_are_summed_in_float32():
    """All of 600 pairs have one expert and a block of their own. In bfloat16, a sum of ones stops at 256."""
    ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)

    def total(up, down):
        weights = Weights(up, None, down, None, None, None)
        return in_batches(ones((600, 1)), np.zeros((600, 1), np.int32), weights, lambda up, gate: up).sum()

    for gradient in jax.jit(jax.grad(total, (0, 1)))(ones((600, 1, 1)), ones((600, 1, 1))):
        assert gradient.ravel().tolist() == [600] + [0] * 599


def test_second_derivatives_under_vmap_and_strict_settings():
    def derivatives(fn, params, x):
        gradient = jax.vmap(jax.grad(lambda params, x: jnp.sin(fn(params, x, CFG)).sum(), (0, 1)), (None, 0))
        return jax.jvp(gradient, (params, x), (params, x))

    args = with_biases(CFG), normal(2, 1, 16) + 0.3 * normal(2, 30, 16)
    with gpu_forms(), strict():
        found = jax.jit(functools.partial(derivatives, jf.feed_forward))(*args)
    close(found, in_float64(functools.partial(derivatives, every_expert), *args), 1e-4)


@pytest.mark.parametrize(("bits", "tokens"), [(8, 1), (4, 50)])
def test_quantized_kernels(bits, tokens):
    params, x = jf.quantize(make(jf.init_feed_forward, CFG), bits=bits), normal(1, 16) + 0.3 * normal(tokens, 16)
    assert isinstance(params.up, jf.Quantized)
    with gpu_forms():
        close(jf.feed_forward(params, x, CFG), reference.feed_forward(jf.dequantize(params), x, CFG))


def test_on_a_mesh_with_and_without_vmap():
    params, x = with_biases(CFG.replace(param_dtype=jnp.bfloat16)), normal(2, 1, 16) + 0.3 * normal(2, 30, 16)

    def gradients(fn, params, x):
        return jax.grad(lambda params, x: jnp.sin(fn(params, x, CFG)).sum(), (0, 1))(params, x)

    def row_by_row(fn):
        return jax.vmap(fn, (None, 0, None))

    expected = in_float64(functools.partial(gradients, row_by_row(every_expert)), params, x)
    with gpu_forms(), jax.set_mesh(mesh := mesh_of((2, 2))):
        params = jax.device_put(params, jf.partition_specs(params, CFG, mesh, tensor="model"))
        assert params.up.addressable_shards[0].data.shape[0] == 2
        for fn in (jf.feed_forward, row_by_row(jf.feed_forward)):
            close(jax.jit(functools.partial(gradients, fn))(params, jax.device_put(x, P("data"))), expected, 0.01)


def test_each_beam_goes_through_its_own_experts():
    params, prompt = make(jf.init_transformer, CFG), token_ids(4)
    with gpu_forms():
        beams, scores = jax.device_get(jf.beam_search(params, prompt, CFG, max_new_tokens=3, beams=3, length_penalty=0))
    for beam, score in zip(beams, scores, strict=True):
        logits = reference.transformer(params, np.concatenate([prompt, beam]), CFG)[3:-1]
        close(score, scipy.special.log_softmax(logits, axis=-1)[np.arange(3), beam].sum())


def test_the_choice_of_form_keeps_no_kernels_for_the_backward_pass():
    cfg = CFG.replace(d_model=256, d_ff=256, num_experts=16, num_layers=8, scan_layers=True)
    params = jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg)
    gradient = jax.jit(jax.grad(lambda params, tokens: jf.transformer(params, tokens, cfg).sum()))
    scratch = compile_fully(gradient.lower(params, token_ids(8))).memory_analysis().temp_size_in_bytes
    assert scratch < 3 * params.stack.blocks.ffn.up.size * 4  # The bytes of up, gate and down in all the layers.
