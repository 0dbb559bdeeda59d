"""Experts, sinks, sampling and the loss, built by XLA's GPU compiler with no GPU. Nothing is executed."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from targets import CAPABILITIES, TOY, build, generation, mesh_on, params_of, sharded_step

import jaxformer as jf
from jaxformer import training
from jaxformer.decoding.sampler import Sampler

pytestmark = pytest.mark.compile
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
CUDNN = r'custom_call_target="__cudnn\$fmha'
COND, WHILE = r" conditional\(", r" while\("
KEY = jax.eval_shape(jax.random.key, 0)
SPARSE = jf.Config(
    d_model=1024, num_heads=8, d_ff=512, num_experts=48, active_experts=6, gated=True, activation="silu", causal=True,
    vocab_size=512, positions="rope", dtype=BF16, param_dtype=BF16,
)  # fmt: skip
KERNEL_MB = 48 * 1024 * 512 * 2 / 1e6  # One layer's `up` in bfloat16.


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    """JAX and cuDNN each ask this machine for its GPU, so both are told of the one that is compiled for."""
    monkeypatch.setenv("PRETENDED_COMPUTE_CAPABILITY", str(CAPABILITIES["h100"]))
    check = "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability"
    with mock.patch(check, lambda least: CAPABILITIES["h100"] >= float(least)), jax.default_matmul_precision(None):
        yield


def gradients(fn, *args):
    """The program for the gradients of `fn` with respect to all its floating-point arguments."""
    return build(jax.grad(lambda args: jnp.square(fn(*args).astype(F32)).sum(), allow_int=True), args, chip="h100")


def turns(program):
    """Of each loop whose length is known."""
    return [int(count) for count in re.findall(r'known_trip_count":\{"n":"(\d+)', program.text)]


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(("tokens", "scratch"), [(1, 20), (3000, 500)])
def test_experts_have_no_branch_and_no_loop(tokens, scratch, dtype):
    cfg = SPARSE.replace(dtype=dtype, param_dtype=dtype)
    args = jax.eval_shape(jf.init_feed_forward, KEY, cfg), jax.ShapeDtypeStruct((tokens, 1024), dtype)

    def experts(params, x):
        return jf.feed_forward(params, x, cfg)

    for program in (build(experts, *args, chip="h100"), gradients(experts, *args)):
        assert not program.count(COND) and not program.count(WHILE) and program.scratch < scratch
        assert bool(program.count(r"f32\[48,(1024,512|512,1024|524288)\]")) == (dtype == F32)


@pytest.mark.parametrize("tokens", [1, 3000])
def test_the_experts_cost_follows_the_chosen_ones(tokens):
    args = jax.eval_shape(jf.init_feed_forward, KEY, SPARSE), jax.ShapeDtypeStruct((tokens, 1024), BF16)
    text = jax.jit(jf.feed_forward).trace(*args, SPARSE).lower(lowering_platforms=("cuda",)).as_text()
    products_with_down = re.findall(r"dot_general.*tensor<(\d+)x(\d+)x512xbf16>, tensor<\d+x512x1024xbf16>", text)
    assert 6 * tokens <= sum(int(blocks) * int(size) for blocks, size in products_with_down) < 2.1 * 6 * tokens


def test_quantized_experts_stay_quantized_while_decoding():
    run, params, *rest = generation(SPARSE.replace(num_layers=2), 32, 1, 8)
    program = build(run, jax.eval_shape(jf.quantize, params), *rest, chip="h100")
    assert not program.count(COND) and program.count(WHILE) == 1 and program.scratch < 2 * KERNEL_MB


def test_scanned_experts_on_eight_cards():
    cfg = SPARSE.replace(num_layers=4, scan_layers=True, param_dtype=F32)
    program = sharded_step(cfg, mesh_on("h100", (2, 4), AxisType.Explicit), 2, 256)
    assert not program.count(COND) and turns(program) == [4, 4] and program.count(WHILE) == 2


def test_a_padded_batch_within_its_window():
    cfg = jf.Config(d_model=128, num_heads=2, causal=True, window=4096, dtype=BF16)
    x, valid = jax.ShapeDtypeStruct((32, 4096, 128), BF16), jax.ShapeDtypeStruct((32, 4096), bool)
    params = jax.eval_shape(jf.init_block, KEY, cfg)
    program = gradients(lambda params, x, valid: jf.block(params, x, cfg, mask=jf.Mask(valid)), params, x, valid)
    assert program.kernels == {"cudnn"} and program.count(CUDNN) == 2 and not program.count(r"4096,4096\]")


@pytest.mark.parametrize(("dtype", "calls"), [(BF16, 2), (F16, 3)])
def test_sinks_stay_on_cudnn_both_ways(dtype, calls):
    cfg = jf.Config(d_model=512, num_heads=8, num_kv_heads=2, causal=True, window=128, dtype=dtype)
    block = jax.eval_shape(jf.init_block, KEY, cfg)
    block = block.replace(attention=block.attention.replace(sinks=jax.ShapeDtypeStruct((8,), F32)))
    program = gradients(lambda block, x: jf.block(block, x, cfg), block, jax.ShapeDtypeStruct((2, 2048, 512), dtype))
    assert program.kernels == {"cudnn"} and program.count(CUDNN) == calls and not program.count(WHILE)


def test_a_decoding_step_with_a_relative_bias():
    params, cache = params_of(TOY), jax.eval_shape(lambda: jf.init_cache(TOY, 2, 32))
    params = params.replace(stack=params.stack.replace(score=jf.RelativeBias(jax.ShapeDtypeStruct((32, 4), F32))))
    program = build(jf.decode, params, jax.ShapeDtypeStruct((2, 1), jnp.int32), TOY, cache, chip="h100")
    assert not program.count(COND)


def top_k(h, *, site):
    def attend(q, keys, visible):
        scores, chosen = jax.lax.top_k(jnp.where(visible, keys @ q, -jnp.inf), min(64, len(keys)))
        return jax.nn.softmax(scores) @ keys[chosen]

    return site.map_queries(attend, h, h, every=4)


def parallel_scan(h, *, site):
    return site.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (1, 0), (jnp.cos(h), h))[1]


def serial_scan(h, *, site):
    return site.scan(lambda state, x: (jnp.tanh(state + x),) * 2, jnp.zeros(h.shape[-1]), h)


def two_writes_that_erase(h, *, site):
    q = h.reshape(*h.shape[:-1], 2, 64)
    k = jnp.stack([q, jnp.sin(q)], axis=-3)
    return site.linear_attention(q, k, k, erase=jnp.cos(k), log_decay=-abs(q)).reshape(h.shape)


@pytest.mark.parametrize(
    ("part", "lengths"),
    [(top_k, {64}), (parallel_scan, set()), (serial_scan, {128, 32}), (two_writes_that_erase, {128})],
)
def test_the_loops_of_a_mixer_have_known_lengths(part, lengths):
    cfg = jf.Config(d_model=128, num_heads=2, num_layers=1, causal=True, positions="none", dtype=BF16)
    stack, x = jf.StackParams((jax.tree_util.Partial(part),)), jax.ShapeDtypeStruct((2, 4096, 128), BF16)
    ids = jax.ShapeDtypeStruct((2, 4096), jnp.int32)
    program = gradients(lambda x, ids: jf.stack(stack, x, cfg, mask=jf.Mask(ids > 0, ids)), x, ids)
    assert set(turns(program)) == lengths and program.count(WHILE) == len(turns(program)) and not program.count(COND)

    cache = jax.eval_shape(lambda: jf.init_cache(cfg, 2, 4096, params=stack))
    step = build(jf.decode_stack, stack, jax.ShapeDtypeStruct((2, 1, 128), BF16), cfg, cache, chip="h100")
    assert not step.count(WHILE) and not step.count(COND)


def test_top_p_takes_a_known_number_of_turns():
    logits = jax.ShapeDtypeStruct((64, 128_000), F32)
    program = build(Sampler(top_p=0.9).choose, logits, KEY, chip="h100")
    assert turns(program) == [30] and program.count(WHILE) == 1 and program.scratch < 2 * logits.size * 4 / 1e6


def test_the_loss_over_128000_classes_takes_few_turns():
    cfg, tokens = TOY.replace(vocab_size=128_000, dtype=BF16), jax.ShapeDtypeStruct((128, 32), jnp.int32)
    program = gradients(lambda params, tokens: training.model_loss(params, tokens, cfg)[0], params_of(cfg), tokens)
    assert turns(program) == [8, 8] and program.count(WHILE) == 2 and program.scratch < 700  # The logits take 2,097.
