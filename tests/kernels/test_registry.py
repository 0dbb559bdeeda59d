"""Which back end a call gets, and the call that it makes when lowered for a GPU or a TPU."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cudnn_stand_in import cudnn_or_stand_in
from helpers import SMALL, apart, close, make, normal, slow, token_ids
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer.inputs import config
from jaxformer.kernels import registry
from jaxformer.kernels.protocol import Call, Target
from jaxformer.kernels.scoring import Scoring
from jaxformer.layers.linear import affine

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these tests stand in for the hardware")
Q = jax.ShapeDtypeStruct((2, 512, 4, 64), jnp.bfloat16)
LONG = Q.update(shape=(2, 16384, 4, 64))
VALID = np.arange(512) < np.array([[200], [512]])


@pytest.fixture
def cudnn_detected():
    check = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    with apart("cuDNN is detected"), mock.patch(check, return_value=91200):
        yield


def gradient(**options):
    return jax.grad(lambda *qkv: (jf.attention(*qkv, **options).astype(jnp.float32) ** 2).sum(), (0, 1, 2))


def lowered(fn, platform, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def cudnn_calls(text):
    return re.findall(r"custom_call @\"?__cudnn\$(\w+)", text)


@pytest.mark.parametrize(
    ("options", "call", "settings"),
    [
        ({}, "fmhaSoftmax", ["NO_MASK"]),
        ({"causal": True, "window": 32}, "fmhaSoftmax", ["CAUSAL", r"sliding_window_length\\22: 32\b"]),
        ({"mask": jf.Mask(VALID)}, "fmhaSoftmax", ["PADDING"]),
        ({"window": 32}, "fmhaScaleBiasSoftmax", ["NO_MASK"]),
        ({"causal": True, "mask": jf.Mask(segments=VALID.astype(int))}, "fmhaScaleBiasSoftmax", ["CAUSAL"]),
    ],
)
def test_cuda_runs_cudnn_once_each_way(cudnn_detected, options, call, settings):
    text = lowered(gradient(**options), "cuda", Q, Q, Q)
    assert cudnn_calls(text) == [call, call + "Backward"]
    assert all(re.search(setting, text) for setting in settings)


def test_a_padded_causal_block_needs_no_dense_mask_on_cuda(cudnn_detected):
    cfg = jf.Config(d_model=64, num_heads=2, causal=True, dtype=jnp.bfloat16)
    every_pair = r"tensor<[\dx]*20[12]x20[12]x"
    loss = lambda p, x, valid, cfg: jf.block(p, x, cfg, mask=jf.Mask(valid)).sum()  # noqa: E731
    args = make(jf.init_block, cfg), normal(2, 201, 64), VALID[:, :201]
    text = lowered(jax.grad(loss), "cuda", *args, cfg)
    assert cudnn_calls(text) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
    assert not re.search(every_pair, text)
    assert re.search(every_pair, lowered(loss, "cuda", *args, cfg.replace(backend="dense")))


@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_vmap_stays_fused(cudnn_detected, order):
    loss = lambda q: (jf.attention(q, q, q, causal=True) ** 2).sum()  # noqa: E731
    fn = jax.vmap(jax.grad(loss)) if order == "vmap of grad" else jax.grad(lambda q: jax.vmap(loss)(q).sum())
    assert cudnn_calls(lowered(fn, "cuda", Q)) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]


@pytest.mark.parametrize("options", [{}, {"causal": True, "mask": jf.Mask(VALID, VALID.astype(int))}, {"window": 40}])
def test_tpu_runs_splash_once_each_way(options):
    text = lowered(gradient(**options), "tpu", Q, Q, Q)
    assert re.findall(r"kernel_name = \"splash_mha_([a-z]+)", text) in (["fwd", "dkv", "dq"], ["fwd", "dq", "dkv"])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("backend", ["auto", slow("dense"), slow("tiled")])
def test_a_model_and_its_second_derivative_lower(cudnn_detected, platform, backend):
    cfg = SMALL.replace(
        head_dim=64, positions="rope", backend=backend, dtype=jnp.bfloat16, scan_layers=True, remat=True
    )
    params, tokens = make(jf.init_transformer, cfg), token_ids(2, 513)
    grad = jax.grad(lambda p: jf.transformer(p, tokens, cfg).sum())
    expected = {"cuda": "cudnn", "tpu": "splash"}[platform] if backend == "auto" else backend
    (choice,) = jf.which_backend(lambda p: jax.jvp(grad, (p,), (p,)), params, platform=platform)
    assert choice.startswith(expected)


@pytest.mark.parametrize(
    ("platform", "q", "options", "expected"),
    [
        ("cpu", Q, {}, "tiled: there is no fused kernel"),
        ("cuda", Q.update(shape=(2, 16, 4, 64)), {}, "dense: 16 x 16"),
        ("cuda", Q.update(dtype=jnp.float32), {}, "dense: .*bfloat16 or float16"),
        ("cuda", LONG.update(dtype=jnp.float32), {}, "tiled: .*bfloat16 or float16"),
        ("cuda", Q.update(shape=(2, 256, 4, 20)), {}, "cudnn"),
        ("cuda", Q.update(shape=(2, 256, 4, 256)), {}, "dense: .*head dim must be"),
        ("cuda", Q, {"dropout": 0.1, "key": jax.random.key(0)}, "dense: .*dropout"),
        ("cuda", Q, {"dropout": 0.1}, "cudnn"),
        ("cuda", Q, {"bias": normal(512, 512)}, "dense: .*round the bias"),
        ("cuda", LONG, {"window": 9}, "cudnn"),
        ("cuda", LONG.update(shape=(1, 32768, 4, 64)), {"window": 9}, "tiled: .*dense mask"),
        ("tpu", Q, {"bias": normal(512, 512)}, "dense: .*does not support bias"),
        ("tpu", Q, {"mask": jf.Mask(pairs=normal(512, 512) > 0)}, "dense: .*dense array"),
        ("tpu", Q.update(shape=(2, 256, 4, 64)), {}, "dense: .*below length 512"),
        ("tpu", Q.update(shape=(2, 512, 4, 16)), {}, "dense: .*padding head_dim 16"),
        ("tpu", LONG.update(shape=(2, 16384, 4, 16)), {}, "splash"),
    ],
)
def test_auto_says_what_it_picks_and_why(cudnn_detected, platform, q, options, expected):
    (choice,) = jf.which_backend(jf.attention, q, q, q, platform=platform, **options)
    assert re.match(expected, choice)


def test_without_cudnn_auto_falls_back_and_the_name_raises():
    assert "not detected" in jf.which_backend(jf.attention, Q, Q, Q, platform="cuda")[0]
    with apart("no stand-in for cuDNN"), pytest.raises(ValueError, match="cuDNN is not detected"):
        jax.eval_shape(functools.partial(jf.attention, backend="cudnn"), Q, Q, Q)


@pytest.mark.parametrize(("platform", "fused"), [("cuda", "cudnn"), ("tpu", "splash")])
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "unseen"])
def test_auto_is_fused_on_any_mesh_that_it_sees(cudnn_detected, platform, fused, kind):
    mesh = jax.make_mesh((2, 2), ("b", "h"), (AxisType.Explicit if kind == "Explicit" else AxisType.Auto,) * 2)
    sharding, fn = NamedSharding(mesh, P("b", None, "h")), gradient(causal=True)
    q, fn = (Q, jax.jit(fn, in_shardings=sharding)) if kind == "unseen" else (Q.update(sharding=sharding), fn)
    (choice,) = jf.which_backend(fn, q, q, q, platform=platform)
    assert re.match("dense: .*use jax.set_mesh" if kind == "unseen" else fused, choice)


@pytest.mark.parametrize(
    ("length", "width", "block"), [slow(512, 64, 512), (4096, 128, 1024), slow(4096, 256, 512), (1100, 64, 128)]
)
def test_splash_gets_large_blocks_that_pad_little(length, width, block):
    from jax.experimental.pallas.ops.tpu import splash_attention

    q = Q.update(shape=(1, length, 2, width))
    with mock.patch.object(splash_attention, "BlockSizes", wraps=splash_attention.BlockSizes) as sizes:
        lowered(gradient(causal=True), "tpu", q, q, q)
    assert {call.kwargs[name] for call in sizes.mock_calls for name in ("block_q", "block_kv_dq")} == {block}


def test_a_learned_bias_leaves_cudnn_for_the_backward_pass_only(cudnn_detected):
    bias = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    fn = jax.value_and_grad(lambda bias, q: jf.attention(q, q, q, bias=bias).sum())
    forward, backward = jf.which_backend(fn, bias, Q, platform="cuda")
    assert forward.startswith("cudnn") and re.match("dense: .*not support gradients for a bias", backward)


def test_a_constant_bias_stays_on_cudnn(cudnn_detected):
    fn = jax.grad(lambda q, bias: jf.attention(q, q, q, bias=bias).sum())
    text = lowered(fn, "cuda", Q, jax.ShapeDtypeStruct((512, 512), jnp.bfloat16))
    assert cudnn_calls(text)[-1] == "fmhaScaleBiasSoftmaxBackward"


@pytest.mark.parametrize(
    ("version", "batch", "expected"), [((0, 11, 0), 16, "cudnn"), ((0, 11, 0), 17, "tiled"), ((0, 11, 1), 17, "cudnn")]
)
@pytest.mark.parametrize(("field", "dtype"), [("bias", jnp.bfloat16), ("pairs", bool)])
def test_an_old_jax_gets_no_dense_mask_whose_gradient_is_too_large(version, batch, expected, field, dtype):
    q, slots = Q.update(shape=(batch, 2048, 16, 64)), np.arange(2048, dtype=np.int32)
    per_pair = {field: jax.ShapeDtypeStruct((1, 1, 2048, 2048), dtype)}
    call = Call(q, q, q, Scoring(slots.reshape(1, 1, -1, 1), slots.reshape(1, 1, 1, -1), **per_pair), backward=True)
    with cudnn_or_stand_in(), mock.patch("jax.__version_info__", version):
        assert registry.choose("auto", call, Target("cuda")).kernel.name == expected


@pytest.mark.parametrize(("platform", "fused"), [("cuda", "cudnn"), ("tpu", "splash")])
def test_a_prompt_into_an_empty_cache_is_fused(cudnn_detected, platform, fused):
    cfg = SMALL.replace(head_dim=64, dtype=jnp.bfloat16, num_layers=1)
    args = make(jf.init_transformer, cfg), token_ids(1, 2048), cfg, jf.init_cache(cfg, 1, 2176)
    (choice,) = jf.which_backend(jf.decode, *args, platform=platform)
    assert choice.startswith(f"{fused}: a prompt into an empty cache")


def test_an_export_for_cuda_leaves_cudnn_out(cudnn_detected):
    exported = jax.export.export(jax.jit(gradient(causal=True)), platforms=("cuda",))(Q, Q, Q)
    assert "cannot export" in exported.mlir_module() and not cudnn_calls(exported.mlir_module())


@pytest.mark.parametrize(
    ("target", "width", "backward", "expected"),
    [
        (Target("tpu", "TPU v3"), 64, False, "dense"),
        (Target("tpu", "TPU v4"), 64, False, "splash"),
        (Target("cuda", compute_capability=7.5), 64, False, "dense"),
        (Target("cuda", compute_capability=8.0), 256, False, "dense"),
        (Target("cuda", compute_capability=9.0), 256, True, "cudnn"),
        (Target("cuda", compute_capability=10.0), 256, False, "cudnn"),
        (Target("cuda", compute_capability=10.0), 256, True, "dense"),
    ],
)
def test_the_choice_follows_the_targets_devices(target, width, backward, expected):
    q, slots = Q.update(shape=(1, 512, 2, width)), np.arange(512)
    call = Call(q, q, q, Scoring(slots.reshape(1, 1, -1, 1), slots.reshape(1, 1, 1, -1)), backward)
    with cudnn_or_stand_in():
        assert registry.choose("auto", call, target).kernel.name == expected


@pytest.mark.parametrize("name", ["cudnn", "splash"])
def test_a_fused_kernel_refuses_a_feature_that_it_was_never_taught(name):
    class Extended(Scoring):
        novelty: float | None = None

    call = Call(Q, Q, Q, Extended(np.zeros((1, 1, 512, 1)), np.zeros((1, 1, 1, 512)), novelty=1.0))
    assert registry.refusal(registry.KERNELS[name], call, Target()) == "it does not support novelty"


def test_config_knows_every_kernel():
    assert set(config.BACKENDS) == {"auto", *registry.KERNELS}


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_cpu_tuning_reaches_cpu_programs_only(platform):
    row, square = normal(1, 512), normal(512, 512)
    norm = lowered(jf.layer_norm, platform, jf.Norm(row[0]), square)
    matvec = lowered(functools.partial(affine, is_decoding=True), platform, jf.Linear(square), row)
    tiled = lowered(functools.partial(jf.attention, backend="tiled"), platform, *[LONG] * 3)
    tuned = ["dot_general" in norm, "4x128x512" in matvec, "1x2x512x512xf32" in tiled]
    assert tuned == [platform == "cpu"] * 3


@pytest.mark.slow
def test_one_export_for_every_platform_and_any_batch():
    cfg = jf.Config(d_model=16, num_heads=2, causal=True)
    params, x = make(jf.init_block, cfg), normal(3, 130, 16)
    for shape in ("b, 130, 16", "b, t, 16"):
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
        exported = jax.export.export(jax.jit(jf.block), platforms=("cpu", "cuda", "tpu"))(params, spec, cfg)
        close(exported.call(params, x, cfg)[1], reference.block(params, x[1], cfg))


@pytest.mark.parametrize("backend", ["tiled", "cudnn", "splash"])
def test_a_named_kernel_refuses_a_symbolic_length(backend):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, t, 2, 8"), jnp.bfloat16)
    with pytest.raises(ValueError, match="cannot take a symbolic length"):
        jax.export.export(jax.jit(lambda q: jf.attention(q, q, q, backend=backend)))(spec)


def test_precision_set_inside_a_jit_reaches_the_kernel():
    def fn(q):
        with jax.default_matmul_precision("bfloat16"):
            return jf.attention(q, q, q, backend="tiled")

    assert "HIGHEST" not in lowered(fn, "cuda", Q)
    assert "HIGHEST" in lowered(lambda q: jf.attention(q, q, q, backend="tiled"), "cuda", Q)


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rope", "alibi"])
def test_a_users_function_is_a_back_end(positions):
    calls = []

    def mine(q, k, v, *, causal, window, mask, bias, scale, dropout, key):
        calls.append(bias is not None)
        return jf.attention(q, k, v, causal=causal, window=window, mask=mask, bias=bias, scale=scale, backend="dense")

    cfg = SMALL.replace(positions=positions, window=3)
    params, tokens = make(jf.init_transformer, cfg), token_ids(2, 6)
    mask = jf.Mask(valid=np.arange(6) > 0, segments=np.arange(6) // 4)
    close(
        jf.transformer(params, tokens, cfg.replace(backend=mine), mask=mask),
        jf.transformer(params, tokens, cfg, mask=mask),
    )
    logits, _ = jf.decode(params, tokens, cfg.replace(backend=mine), jf.init_cache(cfg, 2, 8))
    close(logits[1], reference.transformer(params, tokens[1], cfg))
    assert set(calls) == {positions == "alibi"}
