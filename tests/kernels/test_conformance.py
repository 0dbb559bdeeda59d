"""One suite for every back end. Off their hardware, splash and mosaic run interpreted and cuDNN is a stand-in."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cudnn_stand_in import cudnn_or_stand_in
from helpers import SMALL, close, make, normal, run_jitted, slow, slow_except, strict, token_ids
from jax.sharding import PartitionSpec as P
from mosaic_interpreter import mosaic_or_interpreter, needs_mosaic

import jaxformer as jf


class Backend(NamedTuple):
    name: str
    dtype: type = np.float32
    tolerance: float = 1e-5

    def __call__(self, q, k, v, *, valid=None, segments=None, pairs=None, **options):
        return jf.attention(q, k, v, mask=jf.Mask(valid, segments, pairs), backend=self.name, **options)

    def qkv(self, queries, keys=None, batch=2):
        shapes = [(queries, 4), (keys or queries, 2), (keys or queries, 2)]
        return tuple(normal(batch, *shape, 8, seed=i, dtype=self.dtype) for i, shape in enumerate(shapes))

    def refuses(self, options):
        return (self.name == "splash" and "bias" in options) or (self.name in ("splash", "cudnn") and "key" in options)


DENSE = Backend("dense")
KERNELS = [Backend("tiled"), Backend("splash"), Backend("cudnn", np.float16, 4e-3)]
MOSAIC = pytest.param(Backend("mosaic"), marks=[pytest.mark.slow, needs_mosaic])


def on(*backends):
    return pytest.mark.parametrize("backend", [*backends, MOSAIC], ids=lambda b: b.name)


everywhere, kernels = on(DENSE, *KERNELS), on(*KERNELS)
portable_first, tiled_first = on(DENSE, KERNELS[0], *map(slow, KERNELS[1:])), on(KERNELS[0], *map(slow, KERNELS[1:]))


@pytest.fixture(autouse=True)
def hardware_or_stand_ins():
    with cudnn_or_stand_in(), mosaic_or_interpreter():
        yield


def features(queries, keys):
    rng = np.random.default_rng(1)
    return {
        "causal": True,
        "window": max(keys // 3, 1),
        "valid": rng.random((2, keys)) > 0.3,
        "segments": np.array([7, -1, 3])[np.sort(rng.integers(0, 3, (2, keys)))],
        "pairs": rng.random((2, 1, queries, keys)) > 0.3,
        "bias": normal(1, 4, queries, keys),
    }


def with_gradients(fn, *args):
    def run(*args):
        out, pullback = jax.vjp(fn, *args)
        return out, pullback(jnp.asarray(normal(*out.shape, seed=9, dtype=np.float16)).astype(out.dtype))

    return run_jitted(run, *args)


def in_float32(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def conforms(backend, qkv, **options):
    """The output equals NumPy's, and the gradients equal those that JAX derives from the definition."""
    if backend.refuses(options):
        with pytest.raises(ValueError, match=f"{backend.name}.*cannot take this call: it does not support"):
            backend(*qkv, **options)
        return
    out, grads = with_gradients(functools.partial(backend, **options), *qkv)
    assert out.dtype == backend.dtype
    close(out, reference.batched_attention(*qkv, **options), backend.tolerance)
    if backend is not DENSE:
        close(grads, with_gradients(functools.partial(DENSE, **options), *in_float32(qkv))[1], backend.tolerance)
    assert all(np.isfinite(x).all() for x in grads)


@everywhere
@pytest.mark.parametrize(
    "names", [(), *(slow((name,)) for name in features(1, 1)), tuple(features(1, 1))], ids="+".join
)
def test_no_mask_each_one_and_all(backend, names):
    conforms(backend, backend.qkv(12), **{name: features(12, 12)[name] for name in names})


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("names", list(itertools.combinations(features(1, 1), 2)), ids="+".join)
def test_masks_in_pairs(backend, names):
    conforms(backend, backend.qkv(12), **{name: features(12, 12)[name] for name in names})


@tiled_first
@pytest.mark.parametrize("length", [slow(2), slow(63), slow(65), slow(100), 257, slow(513)])
def test_awkward_lengths(backend, length):
    conforms(backend, backend.qkv(length), causal=length != 513)


@tiled_first
def test_a_single_token_gets_its_own_value(backend):
    q, k, v = backend.qkv(1)
    out, (dq, dk, dv) = with_gradients(backend, q, k, v)
    close((out, dv), (v.repeat(2, axis=2), with_gradients(DENSE, *in_float32((q, k, v)))[1][2]), backend.tolerance)
    assert max(abs(dq).max(), abs(dk).max()) < backend.tolerance


@pytest.mark.slow
@kernels
@pytest.mark.parametrize("names", ["causal window", "window", "causal segments valid", "pairs bias", "valid"])
def test_masks_across_many_tiles(backend, names):
    options = {name: features(600, 600)[name] for name in names.split()}
    if "valid" in options:
        options["valid"][0, :530] = options["valid"][1, 300:] = False
    conforms(backend, backend.qkv(600), **options)


@portable_first
@pytest.mark.parametrize(("queries", "keys"), [slow(1, 7), (3, 7), slow(300, 9), slow(270, 530)])
def test_queries_are_the_last_positions(backend, queries, keys):
    q, k, v = backend.qkv(queries, keys)
    conforms(backend, (q, k, v), causal=True)
    if keys == 7:
        whole = reference.batched_attention(np.concatenate([normal(2, 7 - queries, 4, 8), q], 1), k, v, causal=True)
        close(backend(q, k, v, causal=True), whole[:, -queries:], backend.tolerance)


@portable_first
@pytest.mark.parametrize("causal", [slow(False), True])
def test_rows_that_see_nothing_are_zero(backend, causal):
    valid = np.array([[0, 0, 1, 1, 1, 1], [0] * 6])
    out, grads = with_gradients(functools.partial(backend, valid=valid, causal=causal), *backend.qkv(6))
    assert not out[1].any() and out[0, :2].any() != causal
    assert all(np.isfinite(x).all() and not x[1].any() for x in grads)


@portable_first
def test_rubbish_in_padded_keys_reaches_nothing(backend):
    q, k, v = backend.qkv(8)
    k[:, 5:], v[:, 5:], v[:, 7] = np.nan, np.inf, np.nan
    out, (dq, dk, dv) = with_gradients(functools.partial(backend, valid=np.arange(8) < 5), q, k, v)
    alone = with_gradients(DENSE, *in_float32((q, k[:, :5], v[:, :5])))
    close((out, (dq, dk[:, :5], dv[:, :5])), alone, backend.tolerance)
    assert not dk[:, 5:].any() and not dv[:, 5:].any()


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_survives_large_scores(backend, dtype):
    q, k, v = (normal(1, 10, 2, 64, seed=i) for i in range(3))
    q, k, v, valid = (q + 100).astype(dtype), (k + 100).astype(dtype), v.astype(dtype), np.arange(10)[None] < 7
    out = backend(q, k, v, causal=True, valid=valid)
    assert out.dtype == dtype
    close(out, reference.batched_attention(q, k, v, causal=True, valid=valid), 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [DENSE, KERNELS[0]], ids=lambda b: b.name)
def test_float64_and_extreme_bias(backend):
    with jax.enable_x64():
        conforms(backend._replace(dtype=np.float64), backend._replace(dtype=np.float64).qkv(9), causal=True)
        qkv = backend._replace(dtype=np.float64).qkv(300)
        close(backend(*qkv, causal=True), reference.batched_attention(*qkv, causal=True), 1e-12)
    bias = np.where(np.arange(6)[:, None] < 2, -np.inf, normal(6, 6)).astype(np.float32)
    conforms(backend, backend.qkv(6), bias=bias)


@pytest.mark.slow
@pytest.mark.parametrize("length", [12, 600])
@pytest.mark.parametrize("floor", [-1e9, np.finfo(np.float32).min])
def test_a_huge_negative_bias_over_a_whole_row(length, floor):
    """An additive mask does this to the rows of padding. Their logsumexp cannot hold the number of keys."""
    qkv, bias = KERNELS[0].qkv(length, batch=1), np.where(np.tri(length, k=-3), 0, floor).astype(np.float32)
    close(*(with_gradients(functools.partial(f, bias=bias), *qkv) for f in (KERNELS[0], DENSE)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1, 270, 270), (2, 4, 270, 270)])
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_a_learned_bias_under_vmap(shape, order):
    q, k, v = KERNELS[0].qkv(270)

    def run(backend):
        f = scalar(lambda bias, q: backend(q, k, v, bias=bias, window=200))
        if order == "vmap of grad":
            return jax.jit(jax.vmap(jax.grad(f), (None, 0)))(normal(*shape), twice(q))
        return jax.jit(jax.grad(lambda bias: jax.vmap(f, (None, 0))(bias, twice(q)).sum()))(normal(*shape))

    close(run(KERNELS[0]), run(DENSE))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiled", "cudnn"])
@pytest.mark.parametrize("shape", [(12, 12), (2, 4, 12, 12)])
def test_float32_bias_gets_its_gradient_beside_bfloat16(name, shape):
    qkv = Backend(name, jnp.bfloat16).qkv(12)
    (_, (ours,)), (_, (dense,)) = (
        with_gradients(lambda b, f=f: f(*qkv, bias=b), normal(*shape)) for f in (Backend(name), DENSE)
    )
    assert ours.dtype == np.float32
    close(ours, dense, 2e-2)


def scalar(f):
    return lambda *args: jnp.sin(f(*args).astype(jnp.float32)).sum()


def twice(x):
    return jnp.stack([x, -x / 2])


TRANSFORMS = {
    "jvp": lambda f, *a: jax.jvp(f, a, a)[1],
    "hvp": lambda f, *a: jax.jvp(jax.grad(scalar(f), (0, 1, 2)), a, a)[1],
    "grad_of_grad": lambda f, *a: jax.grad(scalar(jax.grad(scalar(f))), (0, 1, 2))(*a),
    "grad_of_jvp": lambda f, *a: jax.grad(scalar(lambda *b: jax.jvp(f, b, a)[1]), (0, 1, 2))(*a),
    "hessian": lambda f, q, k, v: jax.hessian(lambda w: scalar(f)(q * w[0], k + w[1] * v, v))(jnp.ones(2, q.dtype)),
    "jacfwd": lambda f, q, k, v: jax.jacfwd(lambda w: f(q * w[0], k, v * w[1]))(jnp.ones(2, q.dtype)),
    "jacrev": lambda f, *a: jax.jacrev(lambda *a: f(*a)[:, -1, 0, :2], (0, 1, 2))(*a),
    "vmap_q": lambda f, q, k, v: jax.vmap(f, (2, None, None))(jnp.stack([q, -q], 2), k, v),
    "vmap_of_grad": lambda f, q, k, v: jax.vmap(jax.grad(scalar(f), (0, 1)), (None, 0, None))(q, twice(k), v),
    "grad_of_vmap": lambda f, q, k, v: jax.grad(scalar(jax.vmap(f, (0, None, None))), (0, 1))(twice(q), k, v),
    "checkpoint": lambda f, *a: jax.grad(scalar(jax.checkpoint(f)), (0, 1, 2))(*a),
    "scan": lambda f, q, k, v: jax.grad(
        scalar(lambda k: jax.lax.scan(lambda q, _: (f(q, k, v), None), q, length=2)[0])
    )(k),
    "transposed_vjp": lambda f, q, k, v: jax.linear_transpose(jax.vjp(f, q, k, v)[1], q)((q, k, v)),
}


@tiled_first
@pytest.mark.parametrize("transform", slow_except(TRANSFORMS, "jvp", "vmap_of_grad"))
def test_transforms_agree_with_dense(backend, transform):
    length = 261 if backend.name == "tiled" else 7
    qkv, options = backend.qkv(length), {"causal": True, "valid": features(length, length)["valid"]}

    def run(backend, *qkv):
        return run_jitted(functools.partial(TRANSFORMS[transform], functools.partial(backend, **options)), *qkv)

    close(run(backend, *qkv), run(DENSE, *in_float32(qkv)), 3 * backend.tolerance)


@pytest.mark.slow
@everywhere
def test_vmap_over_the_mask_alone(backend):
    qkv, valid = backend.qkv(12), np.random.default_rng(0).random((3, 2, 12)) > 0.4
    out = jax.vmap(lambda valid: backend(*qkv, valid=valid, causal=True))(valid)
    close(
        out, np.stack([reference.batched_attention(*qkv, valid=row, causal=True) for row in valid]), backend.tolerance
    )


@pytest.mark.slow
@everywhere
def test_strict_settings(backend):
    qkv, options = (
        backend.qkv(260),
        {name: features(260, 260)[name] for name in ("causal", "valid", "segments", "window")},
    )
    with strict():
        f = functools.partial(backend, **options)
        out, tangent = jax.jit(lambda *a: jax.jvp(f, a, a))(*qkv)
        grads = jax.grad(scalar(f), (0, 1, 2))(*qkv)
    assert {x.dtype for x in (out, tangent, *grads)} == {np.dtype(backend.dtype)}
    close(out, reference.batched_attention(*qkv, **options), backend.tolerance)


@portable_first
def test_export_and_eval_shape(backend):
    qkv, f = backend.qkv(12), jax.jit(functools.partial(backend, causal=True))
    assert jax.eval_shape(f, *qkv).shape == qkv[0].shape
    if backend.name == "cudnn" and jax.default_backend() == "gpu":  # Which is why `auto` leaves it out of an export.
        with pytest.raises(ValueError, match="custom calls whose targets have no compatibility guarantees"):
            jax.export.export(f)(*qkv)
        return
    if backend.name == "mosaic":
        with pytest.raises(ValueError, match="an exported program might be compiled for any card"):
            jax.export.export(f)(*qkv)
        return
    exported = jax.export.export(f)(*qkv)
    close(with_gradients(exported.call, *qkv), with_gradients(f, *qkv), backend.tolerance)


@portable_first
@pytest.mark.parametrize("kind", ["Explicit", slow("Auto"), slow("Manual"), slow("partly Manual")])
def test_sharded_over_batch_and_heads(backend, kind):
    types = (jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit,) * 2
    mesh, spec = jax.make_mesh((2, 2), ("b", "h"), types, devices=jax.devices("cpu")[:4]), P("b", None, "h")
    if backend.name in ("cudnn", "mosaic") and jax.default_backend() == "gpu":
        pytest.skip("a GPU's kernel cannot run on the CPU mesh")
    args = backend.qkv(12) + (() if backend.name == "splash" else (normal(12, 12),))
    specs = (spec, spec, spec, P())[: len(args)]

    def f(q, k, v, bias=None, backend=backend):
        return backend(q, k, v, causal=True, bias=bias)

    def run(f, *args):
        return (
            f(*args),
            jax.grad(scalar(f), range(len(args)))(*args),
            jax.grad(scalar(f))(*args),
            jax.jvp(f, args, args)[1],
        )

    with jax.set_mesh(mesh):
        sharded = jax.shard_map(f, in_specs=specs, out_specs=spec) if kind == "Manual" else f
        if kind == "partly Manual":
            rows = tuple(P(*spec[:1]) for spec in specs)
            sharded = jax.shard_map(f, in_specs=rows, out_specs=P("b"), axis_names={"b"})
        result = jax.jit(functools.partial(run, sharded))(*jax.device_put(args, specs))
    assert result[0].sharding.shard_shape(result[0].shape) == (1, 12, 2, 8)
    close(
        result,
        jax.jit(functools.partial(run, functools.partial(f, backend=DENSE)))(*in_float32(args)),
        backend.tolerance,
    )


@kernels
def test_dropout_drops_the_same_weights_as_dense(backend):
    qkv, options = backend.qkv(300), {"causal": True, "dropout": 0.3, "key": jax.random.key(0)}
    if backend.refuses(options):
        conforms(backend, qkv, **options)
    else:
        close(*(with_gradients(functools.partial(f, **options), *qkv) for f in (backend, DENSE)))


@pytest.mark.slow
@kernels
@pytest.mark.parametrize("causal", [False, True])
def test_one_answer_per_token_through_a_model(backend, causal):
    cfg = SMALL.replace(
        head_dim=8, positions="rope", causal=causal, backend=backend.name, dtype=backend.dtype, num_layers=1
    )
    params, tokens = make(jf.init_transformer, cfg), token_ids(2, 7)
    valid = np.array([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 0, 0]], bool)
    results = [jf.transformer(params, tokens, cfg, mask=jf.Mask(valid))]
    if causal:
        results.append(jf.decode(params, tokens, cfg, jf.init_cache(cfg, 2, 9), mask=jf.Mask(valid))[0])
    for logits, row in itertools.product(results, range(2)):
        close(
            logits[row][valid[row]], reference.transformer(params, tokens[row][valid[row]], cfg), 2 * backend.tolerance
        )

    def gradient(cfg):
        return jax.jit(jax.grad(scalar(lambda p: jf.transformer(p, tokens, cfg, mask=jf.Mask(valid)))))(params)

    close(gradient(cfg), gradient(cfg.replace(backend="dense", dtype=None)), 5 * backend.tolerance)
