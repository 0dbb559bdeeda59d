"""Which back end a call gets, and the call that it makes when lowered for a GPU or a TPU."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, normal, token_ids
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxformer as jf

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these tests stand in for the hardware")
Q = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.bfloat16)
VALID = np.arange(256) < np.array([[200], [256]])


@pytest.fixture
def cudnn_detected():
    jax.clear_caches()
    with mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=91200):
        yield
    jax.clear_caches()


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
    ],
)
def test_cuda_runs_cudnn_once_each_way(cudnn_detected, options, call, settings):
    text = lowered(gradient(**options), "cuda", Q, Q, Q)
    assert cudnn_calls(text) == [call, call + "Backward"]
    assert all(re.search(setting, text) for setting in settings)


def test_a_padded_causal_block_needs_no_dense_mask_on_cuda(cudnn_detected):
    cfg = jf.Config(d_model=64, num_heads=2, causal=True, dtype=jnp.bfloat16)
    loss = lambda p, x, valid: jf.block(p, x, cfg, mask=jf.Mask(valid)).sum()  # noqa: E731
    text = lowered(jax.grad(loss), "cuda", make(jf.init_block, cfg), normal(2, 201, 64), VALID[:, :201])
    assert cudnn_calls(text) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
    assert not re.search(r"tensor<[\dx]*20[12]x20[12]x", text)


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
@pytest.mark.parametrize("backend", ["auto", "dense", "tiled"])
def test_a_model_and_its_second_derivative_lower(cudnn_detected, platform, backend):
    cfg = SMALL.replace(
        head_dim=16, positions="rope", backend=backend, dtype=jnp.bfloat16, scan_layers=True, remat=True
    )
    params, tokens = make(jf.init_transformer, cfg), token_ids(2, 255)
    grad = jax.grad(lambda p: jf.transformer(p, tokens, cfg).sum())
    expected = {"cuda": "cudnn", "tpu": "splash"}[platform] if backend == "auto" else backend
    (choice,) = jf.which_backend(lambda p: jax.jvp(grad, (p,), (p,)), params, platform=platform)
    assert choice.startswith(expected)


@pytest.mark.parametrize(
    ("platform", "q", "options", "expected"),
    [
        ("cpu", Q, {}, "tiled: there is no fused kernel"),
        ("cuda", Q.update(shape=(2, 16, 4, 64)), {}, "dense: 16 x 16"),
        ("cuda", Q.update(dtype=jnp.float32), {}, "tiled: .*bfloat16 or float16"),
        ("cuda", Q.update(shape=(2, 256, 4, 20)), {}, "tiled: .*multiple of 8"),
        ("cuda", Q.update(shape=(2, 256, 4, 256)), {}, "tiled: .*head dim must be"),
        ("cuda", Q, {"dropout": 0.1, "key": jax.random.key(0)}, "tiled: .*dropout"),
        ("cuda", Q, {"dropout": 0.1}, "cudnn"),
        ("cuda", Q, {"bias": normal(256, 256)}, "tiled: .*round the bias"),
        ("cuda", Q.update(shape=(1, 4096, 4, 64)), {"window": 9}, "tiled: .*dense bias"),
        ("tpu", Q, {"bias": normal(256, 256)}, "tiled: .*no bias"),
        ("tpu", Q, {"mask": jf.Mask(pairs=normal(256, 256) > 0)}, "tiled: .*dense"),
    ],
)
def test_auto_says_what_it_picks_and_why(cudnn_detected, platform, q, options, expected):
    (choice,) = jf.which_backend(jf.attention, q, q, q, platform=platform, **options)
    assert re.match(expected, choice)


def test_without_cudnn_auto_falls_back_and_the_name_raises():
    assert "not detected" in jf.which_backend(jf.attention, Q, Q, Q, platform="cuda")[0]
    with pytest.raises(ValueError, match="cuDNN is not detected"):
        jax.eval_shape(functools.partial(jf.attention, backend="cudnn"), Q, Q, Q)


@pytest.mark.parametrize(("platform", "fused"), [("cuda", "cudnn"), ("tpu", "splash")])
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "unseen"])
def test_auto_is_fused_only_where_it_has_split_the_call_itself(cudnn_detected, platform, fused, kind):
    mesh = jax.make_mesh((2, 2), ("b", "h"), (AxisType.Explicit if kind == "Explicit" else AxisType.Auto,) * 2)
    sharding, fn = NamedSharding(mesh, P("b", None, "h")), gradient(causal=True)
    q, fn = (Q, jax.jit(fn, in_shardings=sharding)) if kind == "unseen" else (Q.update(sharding=sharding), fn)
    (choice,) = jf.which_backend(fn, q, q, q, platform=platform)
    assert choice.startswith(fused if kind == "Explicit" else "tiled")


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
