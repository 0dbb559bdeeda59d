"""Programs built by XLA's GPU compiler and cuDNN, with no GPU. `.ci/compile gpu` runs these. Nothing is executed."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from targets import (
    CAPABILITIES,
    DECODER,
    TOY,
    attention,
    build,
    generation,
    mesh_on,
    params_of,
    sharded_step,
    training_step,
)

import jaxformer as jf
from jaxformer import training

pytestmark = pytest.mark.compile
CUDNN = r'custom_call_target="__cudnn\$fmha'
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


@pytest.fixture(autouse=True)
def chip(request, monkeypatch):
    """JAX and cuDNN each ask this machine for its GPU, so both are told of the one that is compiled for."""
    chip = getattr(request, "param", "h100")
    monkeypatch.setenv("PRETENDED_COMPUTE_CAPABILITY", str(CAPABILITIES[chip]))
    check = "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability"
    with mock.patch(check, lambda least: CAPABILITIES[chip] >= float(least)), jax.default_matmul_precision(None):
        yield chip


def waits_for_the_host(program):
    return program.count(r" while\(") > program.count("known_trip_count")


@pytest.mark.parametrize("chip", ["h100", "blackwell"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "length", "width", "features", "scratch"),
    [
        (BF16, 2048, 64, "causal", 150),
        (BF16, 2048, 64, "causal packed", 400),
        (BF16, 2048, 128, "causal window grouped", 400),
        (BF16, 1001, 64, "pairs", 300),
        (BF16, 512, 64, "causal bias", 400),
        (F16, 1001, 80, "padded", 300),
    ],
)
def test_cudnn_builds_its_plans_both_ways(chip, dtype, length, width, features, scratch):
    program = build(*attention((8, length, 16, width), dtype, features), chip=chip)
    assert program.kernels == {"cudnn"} and program.count(CUDNN) >= 2 and program.scratch < scratch
    assert bool(program.count('"mask_type":"CAUSAL"')) == ("causal" in features)


@pytest.mark.parametrize(
    ("chip", "kernels"), [("h100", {"cudnn"}), ("blackwell", {"cudnn", "dense"})], indirect=["chip"]
)
def test_heads_of_256(chip, kernels):
    assert build(*attention((1, 1024, 4, 256), BF16), chip=chip).kernels == kernels


@pytest.mark.parametrize("bias_shape", [(2048, 2048), (1, 16, 2048, 2048)])
def test_a_constant_bias_gets_no_gradient(chip, bias_shape):
    """Its gradient would take 4,295 MB."""
    *args, given = attention((32, 2048, 16, 64), BF16, "bias")
    program = build(*args, {"bias": given["bias"].update(shape=bias_shape)}, chip=chip)
    assert program.kernels == {"cudnn"} and program.scratch < 1000

    # The backward pass is traced with a mask, whose place the forward pass's bias must have taken.
    calls = re.findall(rf"custom-call\((.*?)\), {CUDNN}", program.text)
    forward, *_, backward = (re.findall(r"%[\w.-]+", operands) for operands in calls)
    assert backward[5] == forward[3]


@pytest.mark.parametrize(("key_dim", "value_dim", "scratch"), [(192, 128, 200), (64, 128, 150), (20, 12, 50)])
def test_keys_and_values_of_any_width(chip, key_dim, value_dim, scratch):
    both_ways, q, k, v, _, given = attention((2, 2048, 16, key_dim), BF16)
    v = v.update(shape=(*v.shape[:3], value_dim))
    program = build(both_ways, q, k, v, v, given, chip=chip)
    assert program.kernels == {"cudnn"} and program.count(CUDNN) == 2 and program.scratch < scratch


@pytest.mark.parametrize(
    ("chip", "kernels", "scratch"),
    [("h100", {"cudnn"}, 300), ("blackwell", {"cudnn", "dense"}, 2000)],
    indirect=["chip"],
)
def test_latent_attention_with_keys_of_192_and_values_of_128(chip, kernels, scratch):
    cfg = DECODER.replace(mixer="latent", num_heads=16, num_kv_heads=None, head_dim=128)
    program = build(*training_step(cfg, 2, 2048), chip=chip)
    assert program.kernels == kernels and program.scratch < scratch


@pytest.mark.parametrize("chip", ["blackwell"], indirect=True)
def test_cudnn_really_is_asked(chip):
    """Were cuDNN skipped, every test here would pass. This is the call that `auto` avoids, and it must fail."""
    bare = jax.grad(lambda q: jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum())
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)cudnn|hidden_dim"):
        build(bare, jax.ShapeDtypeStruct((1, 1024, 4, 256), BF16), chip=chip)


@pytest.mark.parametrize(
    ("dtype", "precision", "shape", "features", "kernel", "scratch"),
    [
        (F32, "highest", (1, 2048, 16, 64), "causal", "dense", 1000),
        (F32, None, (1, 1024, 16, 64), "bias", "dense", 1000),
        (F32, None, (8, 2048, 16, 64), "causal", "tiled", 2000),
        (BF16, None, (8, 2048, 16, 64), "causal dropout", "tiled", 2000),
        (F16, None, (1, 32768, 16, 64), "causal packed", "tiled", 2000),  # Against 68,719 MB of scores.
    ],
)
def test_where_cudnn_does_not_apply(chip, dtype, precision, shape, features, kernel, scratch):
    with jax.default_matmul_precision(precision):
        program = build(*attention(shape, dtype, features), chip=chip)
    assert program.kernels == {kernel} and program.scratch < scratch
    assert program.count(r" while\(") == (2 if kernel == "tiled" else 0) and not waits_for_the_host(program)
    assert bool(program.count(r" conditional\(")) == ("packed" in features)


def test_alibi_has_loops_of_known_length(chip):
    cfg = DECODER.replace(positions="alibi", num_heads=16)
    program = build(*training_step(cfg, 8, 2048), chip=chip)
    assert program.kernels == {"tiled"} and not waits_for_the_host(program) and not program.count(r" conditional\(")


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_copy_task_trains_and_decodes(chip, dtype):
    cfg = TOY.replace(dtype=dtype)
    for program in (build(*training_step(cfg, 32, 33), chip=chip), build(*generation(cfg, 32, 17, 16), chip=chip)):
        assert program.kernels == {"dense"} and program.scratch < 100


def test_a_prompt_into_an_empty_cache(chip):
    run, params, prompt, *rest = generation(DECODER, 2, 2048, 128)
    generate = build(run, params, prompt, *rest, chip=chip)
    assert generate.kernels == {"cudnn", "dense"} and generate.count(CUDNN) == 1 and generate.scratch < 200

    cache = jax.eval_shape(lambda: jf.init_cache(DECODER, 2, 2176))
    decode = build(jf.decode, params_of(DECODER), prompt, DECODER, cache, chip=chip)
    assert decode.kernels == {"cudnn"} and decode.count('"mask_type": ?"CAUSAL"') == 1


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_fsdp_with_tensor_parallelism_on_eight_cards(chip, kind, capfd):
    program = sharded_step(DECODER, mesh_on(chip, (4, 2), kind), 8, 1024)
    assert program.kernels == {"cudnn"} and program.count(CUDNN) == 3  # Forward, again for remat, and backward.
    assert program.scratch < 400 and not program.count(r" all-to-all(-start)?\(")
    assert "rematerialization" not in capfd.readouterr().err


def test_a_rule_and_a_learned_score(chip):
    program = build(*attention((1, 16384, 4, 64), jnp.bfloat16, "causal rule score"), chip=chip)
    assert program.kernels == {"tiled"} and program.scratch < 600  # The scores alone would take 4,295 MB.


@pytest.mark.parametrize(("kv_heads", "kernel"), [(8, "cudnn"), (2, "tiled")])
def test_a_length_that_is_split_over_four_cards(chip, kv_heads, kernel):
    cfg = DECODER.replace(num_kv_heads=kv_heads)
    program = sharded_step(cfg, mesh_on(chip, (4, 2), AxisType.Explicit), 1, 8192, split=(None, "data"))
    assert program.kernels == {kernel} and program.scratch < 1000


def test_linear_attention_has_loops_of_known_length(chip):
    def gradients(*arrays):
        def total(q, k, v, log_decay, beta, segments):
            out = jf.linear_attention(q, k, v, log_decay=log_decay, beta=beta, mask=jf.Mask(segments=segments))[0]
            return jnp.square(out).sum()

        return jax.grad(total, range(5))(*arrays)

    vectors, scalars = jax.ShapeDtypeStruct((2, 5000, 8, 128), BF16), jax.ShapeDtypeStruct((2, 5000, 8), F32)
    program = build(gradients, *[vectors] * 3, scalars, scalars, jax.ShapeDtypeStruct((2, 5000), jnp.int32), chip=chip)
    assert program.count(r" while\(") == 2 and not waits_for_the_host(program) and not program.count(r" conditional\(")
    assert program.scratch < 300


def test_a_hybrid_trains_with_loops_of_known_length_and_decodes(chip):
    pattern = [{"mixer": mixer} for mixer in ("gated_delta", "mamba2", "conv", "latent")]
    cfg = TOY.replace(dtype=BF16, num_layers=4, layer_pattern=pattern, positions="rope", max_len=None)
    program = build(*training_step(cfg, 4, 200), chip=chip)
    assert program.count(r" while\(") == 4 and not waits_for_the_host(program)
    assert build(*generation(cfg, 4, 17, 16), chip=chip).scratch < 100


@pytest.mark.parametrize("bits", [8, 4])
def test_lora_over_quantized_weights_trains_and_decodes(chip, bits):
    cfg, key, optimizer = TOY.replace(dtype=BF16), jax.random.key(0), training.muon(0.01)
    params = jax.eval_shape(lambda p: jf.add_lora(key, jf.quantize(p, bits=bits), "stack", rank=4), params_of(cfg))
    state = jax.eval_shape(lambda p: training.init_state(p, optimizer, key, trainable=jf.LoRA), params)
    step = training.make_step(lambda p, tokens, key: training.model_loss(p, tokens, cfg, z_loss=1e-4), optimizer)
    tokens = jax.ShapeDtypeStruct((4, 16), jnp.int32)
    program = build(step, state, tokens, chip=chip)
    assert not waits_for_the_host(program) and not program.count(r" conditional\(")

    def turn(params, prompt, cache):
        mask = jf.Mask(bidirectional=prompt > 0)
        return jf.generate(
            params, prompt, cfg, max_new_tokens=4, mask=mask, stop=[[1, 2]], cache=cache, return_details=True
        )

    program = build(turn, params, tokens, jax.eval_shape(lambda: jf.init_cache(cfg, 4, 32)), chip=chip)
    assert program.count(r" while\(") == 1 and not program.count(r" conditional\(")
