"""Score and mask functions, and the logsumexp, against the formula with every score in memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import ROOT, close, compile_fully, example, make, normal, run_jitted, strict
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer.kernels import registry, tiles
from jaxformer.kernels.backends import tiled
from jaxformer.kernels.functions import At

both_back_ends = pytest.mark.parametrize("backend", ["dense", "tiled"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name, size in [("TILE_SIDE", 64), ("SMALL_TILE_SIDE", 16), ("TILE_SCORES", 2 * 64 * 64)]:
        monkeypatch.setattr(tiles.cpu_tuning, name, size)


def qkv(length, batch=2, width=8):
    return normal(batch, length, 4, 8), normal(batch, length, 2, 8, seed=1), normal(batch, length, 2, width, seed=2)


def formula(q, k, v, bias, allowed, gain=1.0):
    """The output and the logsumexp, in plain JAX. Every query must see a key."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.where(allowed, gain * jnp.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5 + bias, -jnp.inf)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, axis=-1).mT


def scalar(results):
    return sum((x * normal(*x.shape, seed=9)).sum() for x in results)


def fade(rates, scores, at):  # Not finite at the pairs that `earlier` hides.
    return scores * rates[0, 0] - rates[at.batch, at.head] * jnp.log(at.query - at.key + 1)


def earlier(at):
    return (at.key <= at.query) & ((at.query - at.key < 20 + 10 * at.head) | (at.key < 3 + at.batch))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["dense", "tiled"])
@pytest.mark.parametrize("transform", ["grad", "jvp", "hvp"])
def test_every_derivative_with_a_rule_a_score_and_the_logsumexp(backend, transform):
    distance, key = np.arange(129)[:, None] - np.arange(129), np.arange(129)
    near, first = distance < np.array([20, 30, 40, 50])[:, None, None], key < np.array([3, 4])[:, None, None, None]
    logs, allowed = np.log(np.maximum(distance, 0) + 1), (distance >= 0) & (near | first)

    def ours(q, k, v, rates):
        options = {"score": Partial(fade, rates), "mask": jf.Mask(rule=earlier), "return_logsumexp": True}
        return scalar(jf.attention(q, k, v, backend=backend, **options))

    def theirs(q, k, v, rates):
        return scalar(formula(q, k, v, -rates[..., None, None] * logs, allowed, rates[0, 0]))

    def derivative(fn, *args):
        if transform == "jvp":
            return jax.jvp(fn, args, args)
        gradient = jax.value_and_grad(fn, (0, 1, 2, 3))
        return gradient(*args) if transform == "grad" else jax.jvp(gradient, args, args)

    args = *qkv(129, width=5), 1 + 0.3 * normal(2, 4)
    close(*(jax.jit(functools.partial(derivative, fn))(*args) for fn in (ours, theirs)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_vmap_over_a_scalar_that_the_score_closes_over(backend):
    q, k, v = qkv(130)

    def ours(gain):
        return scalar([jf.attention(q, k, v, causal=True, score=lambda s, at: s * gain, backend=backend)])

    def theirs(gain):
        return scalar(formula(q, k, v, 0, np.tri(130, dtype=bool), gain)[:1])

    close(*(jax.jit(jax.vmap(jax.value_and_grad(fn)))(jnp.array([0.5, 1, 2])) for fn in (ours, theirs)), 1e-4)


@pytest.mark.slow
def test_vmap_over_a_rules_array_and_per_example_gradients_of_a_shared_table():
    (q, k, v), table, widths = qkv(130), normal(8, 4), jnp.array([5, 70])

    def loss(table, width, backend):
        mask = jf.Mask(rule=lambda at: abs(at.query - at.key) < width)
        options = {"mask": mask} if backend == "tiled" else {"mask": jf.Mask(pairs=abs(distance) < width)}
        return scalar([jf.attention(q, k, v, score=jf.RelativeBias(table), backend=backend, **options)])

    distance = np.arange(130)[:, None] - np.arange(130)
    gradients = [jax.vmap(jax.grad(functools.partial(loss, backend=b)), (None, 0)) for b in ("tiled", "dense")]
    close(*(jax.jit(fn)(table, widths) for fn in gradients), 1e-4)


@pytest.mark.parametrize("backend", ["dense", "tiled", "splash"])
def test_the_mask_comes_after_the_cap(backend):
    cfg = jf.Config(d_model=1, num_heads=1, causal=True, score_cap=1.0, attention_scale=3.0, backend=backend)
    one, level = jf.Linear(jnp.ones((1, 1))), jf.Linear(jnp.zeros((1, 1)), jnp.ones(1))
    out = jf.multi_head_attention(jf.AttentionParams(level, one, one, one), jnp.array([[0.0], [1.0]]), cfg)
    assert out[0, 0] == 0
    close(out[1, 0], 1 / (1 + np.exp(-np.tanh(3))))


@pytest.mark.slow
def test_splash_has_the_caps_gradient_and_leaves_the_logsumexps_to_another():
    cfg = jf.Config(d_model=16, num_heads=2, causal=True, score_cap=0.5)
    params, x = make(jf.init_attention, cfg), normal(1, 128, 16)
    gradient = jax.jit(jax.grad(lambda x, cfg: scalar([jf.multi_head_attention(params, x, cfg)])))
    close(*(gradient(x, cfg.replace(backend=name)) for name in ("splash", "dense")), 1e-4)

    def loss(q, backend):
        return scalar(jf.attention(q, q, q, backend=backend, return_logsumexp=True))

    q = normal(1, 128, 1, 8)
    close(*(jax.jit(jax.grad(loss), static_argnums=1)(q, name) for name in ("splash", "dense")), 1e-4)
    choices = jf.which_backend(jax.grad(loss), q, backend="splash")
    assert any("not support gradients through the logsumexp" in x for x in choices)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_hidden_rows_are_zeros_and_hidden_tiles_are_never_visited(platform, monkeypatch):
    monkeypatch.setattr(tiles, "tile_size", lambda call, target, small=False: tiles.with_side(call, 64))
    forward = lambda call, target: tiled.KERNEL.forward(call, target._replace(platform=platform))  # noqa: E731
    monkeypatch.setitem(registry.KERNELS, "tiled", tiled.KERNEL._replace(forward=forward))
    q, k, v = qkv(256, batch=1)
    pairs = (np.arange(256)[:, None] != 7) & ((np.arange(256) < 64) | (np.arange(256) >= 192))
    mask = jf.Mask(rule=lambda at: (at.query != 7) & ((at.key < 64) | (at.key >= 192)))
    spoilt = v.copy()
    spoilt[:, 64:192] = np.nan  # A tile that was visited would multiply these by 0.
    out, logsumexp = jax.device_get(jf.attention(q, k, spoilt, mask=mask, backend="tiled", return_logsumexp=True))
    close(out, reference.batched_attention(q, k, v, pairs=pairs))
    assert not out[:, 7].any() and (logsumexp[:, 7] == -np.inf).all()


@both_back_ends
def test_functions_see_true_positions_under_padding_packing_and_fewer_queries(backend):
    q, k, v = qkv(7, batch=1)
    valid, segments, at = [0, 1, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1], np.array([0, 0, 1, 2, 2, 0, 1])
    mask = jf.Mask(np.array(valid), np.array(segments), rule=lambda at: at.key != 1)
    out = jf.attention(q[:, 4:], k, v, mask=mask, score=lambda s, at: s + at.key * (1.0 + at.query), backend=backend)
    bias = at * (1.0 + at[4:, None])
    close(out[0], reference.attention(q[0, 4:], k[0], v[0], valid=valid, segments=segments, pairs=at != 1, bias=bias))


@pytest.mark.slow
def test_a_bfloat16_tables_gradient_is_summed_in_float32(monkeypatch):
    monkeypatch.undo()
    q, table = normal(1, 2048, 1, 8).astype(jnp.bfloat16), normal(3).astype(jnp.bfloat16)

    def loss(table, q):
        out = jf.attention(q, q, q, score=lambda s, at: s + table[(at.query - at.key) % 3], return_logsumexp=True)
        return out[1].sum()

    gradient = jax.jit(jax.grad(loss))
    close(gradient(table, q), gradient(table.astype(np.float32), q.astype(np.float32)), 0.01)
    close(gradient(table, q).astype(np.float32).sum(), 2048, 0.01)


@pytest.mark.slow
@both_back_ends
def test_strict_settings(backend):
    q, k, v = qkv(130)

    def loss(bias):
        mask = jf.Mask(rule=lambda at: (at.query > 3) & (at.key < 100))
        return jf.attention(q, k, v, score=bias, mask=mask, backend=backend).sum()

    expected = jax.grad(loss)(bias := jf.RelativeBias(normal(8, 4)))
    with strict():
        close(jax.grad(loss)(bias), expected, 1e-4)


@pytest.mark.slow
def test_scratch_is_linear_with_a_tables_gradient(monkeypatch):
    monkeypatch.undo()
    q, mask = jax.ShapeDtypeStruct((1, 16384, 4, 64), jnp.float32), jf.Mask(rule=earlier)
    loss = lambda q, k, v, bias: jf.attention(q, k, v, score=bias, mask=mask).var()  # noqa: E731
    lowered = jax.jit(jax.grad(loss, (0, 1, 2, 3))).lower(q, q, q, jf.RelativeBias(normal(32, 4)))
    assert compile_fully(lowered).memory_analysis().temp_size_in_bytes < 300e6


class Opaque:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, scores, at):
        return scores * self.gain


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"score": lambda s, at: s.sum(-1)}, ValueError, "score must return the shape"),
        ({"score": lambda s, at: s > 0}, TypeError, "floating-point scores, got dtype bool"),
        ({"score": lambda s, at: (s, s)}, TypeError, "one array, got tuple"),
        ({"score": lambda s, at: jax.nn.log_softmax(s)}, ValueError, "element by element"),
        ({"score": lambda s, at: s * jnp.ones((4, 1, 1))}, (TypeError, ValueError), "element by element"),
        ({"score": lambda s: s}, TypeError, r"called as score\(scores, at\)"),
        ({"score": 3.0}, TypeError, "must be a function"),
        ({"score": jf.RelativeBias(np.ones((8, 3)))}, ValueError, r"\[buckets, 4 heads\], got \(8, 3\)"),
        ({"mask": jf.Mask(rule=lambda at: at.query - at.key)}, TypeError, "must return booleans"),
        ({"mask": jf.Mask(rule=lambda at: jnp.ones((6, 6), bool))}, ValueError, "broadcasts"),
        ({"score": lambda s, at: s, "backend": "splash"}, ValueError, "does not support score functions"),
        ({"score": lambda s, at: s, "backend": jf.attention}, ValueError, "as backend does not support score func"),
    ],
)
def test_a_bad_function_gets_a_clear_error(options, error, words):
    with pytest.raises(error, match=words):
        jf.attention(*qkv(6), **options)


def test_a_traced_array_that_cannot_be_found_is_refused():
    with pytest.raises(TypeError, match="Partial"):
        jax.grad(lambda gain: jf.attention(*qkv(6), score=Opaque(gain)).sum())(1.0)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("buckets", "reach", "both"), [(32, 128, True), (32, 128, False), (12, 20, True), (64, 256, False)]
)
def test_relative_bias_has_t5s_buckets(buckets, reach, both):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    expected = T5Attention._relative_position_bucket(torch.arange(-400, 400), both, buckets, reach)
    bias = jf.RelativeBias(jnp.arange(buckets * 1.0)[:, None], reach, both)
    assert bias(jnp.zeros(800), At(0, 0, 400, jnp.arange(800))).tolist() == expected.tolist()


@pytest.mark.slow
def test_the_example_of_patterns_against_masks_that_are_built_pair_by_pair(tmp_path):
    patterns = example("attention_patterns")
    shown = patterns.PATTERNS
    patterns.draw(tmp_path / "prefix.png", shown["prefix"])
    np.testing.assert_array_equal(
        *(patterns.plt.imread(x / "prefix.png")[..., :3] for x in (tmp_path, ROOT / "docs/figures"))
    )

    def table(fn):
        return np.array([[fn(i, j) for j in range(64)] for i in range(64)])

    def blocks(mask):
        return np.kron(mask, np.ones((8, 8))) > 0

    line = np.eye(8) + np.eye(8, k=1) + np.eye(8, k=-1)
    expected = {
        "prefix": {"pairs": table(lambda i, j: j in range(max(i + 1, 16)))},
        "dilated": {"pairs": table(lambda i, j: j in range(i, i - 24, -3))},
        "global": {"pairs": table(lambda i, j: j in range(i - 5, i + 6) or min(i, j) < 4)},
        "neighbourhood": {"pairs": np.kron(line, line) > 0},
        "block_diffusion": {"pairs": blocks(np.block([[np.eye(4), np.tri(4, k=-1)], [np.zeros((4, 4)), np.tri(4)]]))},
        "graph": {"bias": table(lambda i, j: -0.5 * (i ^ j).bit_count())},
    }
    assert shown.keys() == expected.keys()
    q, k, v = qkv(64)
    for name, options in shown.items():
        out = jf.attention(q, k, v, backend="tiled", **options)
        close(out, reference.batched_attention(q, k, v, **expected[name]))


@pytest.mark.slow
@both_back_ends
def test_hidden_pairs_that_differ_by_head_reach_no_gradient(backend):
    (q, k, v), counts = qkv(12), jnp.array([3, 6, 9, 4])
    left = np.asarray(counts)[:, None, None] - np.arange(12)

    def ours(w):
        options = {"mask": jf.Mask(rule=lambda at: at.key < counts[at.head]), "backend": backend}
        return scalar([jf.attention(q, k, v, score=lambda s, at: s + w * jnp.log(counts[at.head] - at.key), **options)])

    def theirs(w):
        return scalar(formula(q, k, v, w * np.log(left.clip(1)), left > 0)[:1])

    close(*(run_jitted(jax.grad(fn), 1.0) for fn in (ours, theirs)), 1e-4)


@pytest.mark.slow
def test_a_learned_score_takes_a_batch_of_no_rows():
    (q, k, v), mask = qkv(5, batch=0), jf.Mask(np.ones((0, 5), bool))

    def total(w):
        return jf.attention(q, k, v, mask=mask, score=lambda s, at: s + w * jnp.log1p(at.key)).sum()

    assert run_jitted(jax.value_and_grad(total), 1.0) == (0, 0)
