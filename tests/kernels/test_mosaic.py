"""The `mosaic` back end on what only it fuses, against `dense`. Without a Hopper GPU it runs in the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, close, make, normal, run_jitted, token_ids
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial
from mosaic_interpreter import INTERPRETS, mosaic_or_interpreter, needs_mosaic
from mosaic_scores import SCORES, TABLE_ROWS

import jaxformer as jf
from jaxformer.kernels.backends.mosaic import KERNEL
from jaxformer.kernels.protocol import Call, Target
from jaxformer.kernels.scoring import make_scoring

pytestmark = [needs_mosaic, pytest.mark.slow]
TABLE = normal(TABLE_ROWS, 2)


@pytest.fixture(autouse=True)
def hardware_or_interpreter():
    with mosaic_or_interpreter():
        yield


def qkv(queries=70, keys=None, *, batch=1, kv_heads=1, widths=(8, 8), dtype=np.float32):
    shapes = [(queries, 2, widths[0]), (keys or queries, kv_heads, widths[0]), (keys or queries, kv_heads, widths[1])]
    return [normal(batch, *shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)]


def both_ways(fn, backend, *args, gain=1.0):
    """The results of `fn(*args, backend=)` and all its gradients, for a cotangent that any dtype holds exactly."""

    def cotangent(x):
        return jnp.asarray(np.round(8 * normal(*x.shape, seed=9)) / 8 * gain, x.dtype)

    def run(*args):
        out, pull_back = jax.vjp(functools.partial(fn, backend=backend), *args)
        return out, pull_back(jax.tree.map(cotangent, out))

    if backend == "mosaic":  # Nothing is left to another back end.
        assert jf.which_backend(run, *args) == ["mosaic: asked for by name"]
    return run_jitted(run, *args)


def agrees(fn, *args, tolerance=1e-5, gain=1.0):
    ours = both_ways(fn, "mosaic", *args, gain=gain)
    with jax.default_matmul_precision("highest"):
        close(ours, both_ways(fn, "dense", *jax.tree.map(np.float32, args), gain=gain), tolerance)


def with_score(name, q, k, v, table, **options):
    return jf.attention(q, k, v, score=Partial(SCORES[name], table), causal=True, **options)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 2e-2)], ids=["float32", "bfloat16"]
)
def test_everything_at_once(dtype, tolerance):
    valid, segments = np.arange(200) >= np.array([[3], [70]]), np.arange(200) > np.array([[130], [90]])
    mask = jf.Mask(valid, segments.astype(int), rule=lambda at: (at.query - at.key < 50) | (at.key < 4))
    fn = functools.partial(with_score, "buckets_and_cap", mask=mask, dropout=0.2, key=jax.random.key(0))
    agrees(fn, *qkv(130, 200, batch=2, widths=(40, 24), dtype=dtype), TABLE, tolerance=tolerance)


@pytest.mark.parametrize("name", SCORES)
def test_score_functions(name):
    q, k, v = qkv()
    if name in ("floats", "own_derivatives"):  # They jump, so the products must be exact, and lie between the jumps.
        q, k = np.round(2 * q) / 2, np.round(2 * k) / 2
    agrees(functools.partial(with_score, name, scale=0.123), q, k, v, TABLE)


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 2e-6), ("default", 1e-4)])
def test_float32_at_the_greatest_width(precision, tolerance):
    with jax.default_matmul_precision(precision):
        agrees(jf.attention, *qkv(130, widths=(128, 128)), tolerance=tolerance)


@pytest.mark.parametrize("gain", [2.0**-14, 2.0**10])
def test_float16_cotangents_neither_vanish_nor_overflow(gain):
    q, k, v = qkv(200, dtype=np.float16)
    q, k, v = (q / 64, k * 64, v) if gain < 1 else (q / 64, k / 64, v * 256)
    ours = both_ways(jf.attention, "mosaic", q, k, v, gain=gain)[1]
    close(ours[0], both_ways(jf.attention, "dense", *map(np.float32, (q, k, v)), gain=gain)[1][0], 4e-3)


def test_the_logsumexp_and_its_gradient():
    agrees(functools.partial(jf.attention, window=40, return_logsumexp=True), *qkv())


def test_a_huge_negative_bias_over_a_whole_row():
    agrees(functools.partial(jf.attention, bias=np.where(np.tri(70, k=-3), 0, -1e9).astype(np.float32)), *qkv())


@pytest.mark.parametrize("hidden_by", ["causality", "window", "segments", "rule"])
def test_hidden_blocks_are_skipped_both_ways(hidden_by):
    """A block that was computed and then masked would spread the NaN, since 0 · NaN is NaN."""
    options = {
        "causality": {"causal": True},
        "window": {"window": 20},
        "segments": {"mask": jf.Mask(segments=np.arange(192)[None] // 128)},
        "rule": {"mask": jf.Mask(rule=lambda at: (at.key < 128) | (at.query >= 128))},
    }[hidden_by]
    q, k, v = qkv(192)
    v[:, -1] = np.nan
    out, (dq, _, _) = both_ways(functools.partial(jf.attention, **options), "mosaic", q, k, v)
    assert np.isfinite(out[:, :64]).all() and np.isfinite(dq[:, :64]).all() and np.isnan(out[:, -1]).all()


def test_blocks_of_padding_are_skipped():
    """Padded keys and values are set to zero first, so here the NaN is in a query."""
    (q, k, v), mask = qkv(128), jf.Mask(np.arange(128)[None] < 64)

    def gradient_of_values(q):
        call = Call(q, k, v, make_scoring((1, 2, 128, 128), mask), backward=True)
        return KERNEL.backward(call, Target(), q, jnp.zeros(q.shape[:3]), q)[2]

    dv = run_jitted(gradient_of_values, q * np.nan)
    assert np.isnan(dv[:, :64]).all() and not dv[:, 64:].any()


def test_a_table_for_each_example_of_a_vmap():
    def each(q, k, v, tables, backend):
        def both_scores(q, table):
            return sum(with_score(name, q, k, v, table, backend=backend) for name in ("buckets_and_cap", "fade"))

        return jax.vmap(both_scores)(jnp.stack([q, -q]), tables)

    agrees(each, *qkv(20, batch=2), np.stack([TABLE, TABLE[::-1]]))


@pytest.mark.skipif(not INTERPRETS, reason="a GPU's kernel cannot run on the CPU mesh")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_tables_gradient_is_summed_over_a_mesh(kind):
    fn = functools.partial(with_score, "buckets_and_cap", dropout=0.2, key=jax.random.key(0))

    def gradients(backend, *args):
        return jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args, backend=backend)).sum(), range(4)))(*args)

    arrays = qkv(20, batch=2, kv_heads=2)
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "heads"), (kind, kind))):
        ours = gradients("mosaic", *jax.device_put(arrays, P("batch", None, "heads")), TABLE)
    close(ours, gradients("dense", *arrays, TABLE))


def forgetting(q, k, v, log_gates, backend):
    """Per-token data, of the queries and of the keys, as a part would pass it."""

    def part(h, *, site):
        clock = log_gates.cumsum(axis=1)
        score = lambda s, at: s - jnp.sqrt(at.key_data - at.query_data + 0.1)  # noqa: E731
        return site.attend(q, k, v, data=clock, score=score).reshape(h.shape)

    cfg = jf.Config(d_model=16, num_heads=2, causal=True, backend=backend)
    block = make(jf.init_block, cfg.replace(backend="dense")).replace(attention=Partial(part))
    return jf.block(block, jnp.zeros((1, 70, 16)), cfg)


def test_per_token_data_gets_its_gradient():
    agrees(forgetting, *qkv(), -np.abs(normal(1, 70, 2)), tolerance=3e-5)


def test_alibi_and_a_cap_through_a_cache():
    cfg = SMALL.replace(positions="alibi", score_cap=3.0, num_layers=1, backend="mosaic")
    params, tokens, cache, pieces = make(jf.init_transformer, cfg), token_ids(1, 9), jf.init_cache(cfg, 1, 70), []
    for piece in (tokens[:, :8], tokens[:, 8:]):
        logits, cache = jf.decode(params, piece, cfg, cache)
        pieces.append(logits[0])
    close(np.concatenate(pieces), jf.transformer(params, tokens[0], cfg.replace(backend="dense")))
