"""Positions, norms, the FFN and attention heads, against worked values and float64 NumPy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, normal, run_jitted, slow

import jaxformer as jf
from jaxformer.layers.linear import affine

PLAIN = jf.Norm(None, None)


class WorkedValues(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_sinusoids(self):
        encoding = self.variant(lambda p: jf.sinusoidal_encoding(p, 3))(np.arange(3))
        np.testing.assert_allclose(encoding, [[0, 1, 0], [0.84, 0.54, 0.00215], [0.91, -0.42, 0.00431]], rtol=1e-2)

    @chex.variants(with_jit=True, without_jit=True)
    def test_layer_norm(self):
        y = self.variant(functools.partial(jf.layer_norm, eps=0))(PLAIN, np.float32([2, 4, 6, 8]))
        close(y, np.array([-3, -1, 1, 3]) / 5**0.5)
        close(self.variant(jf.layer_norm)(PLAIN, np.float32([1, 3])), np.array([-1, 1]))


def test_an_odd_width_has_one_more_sine_than_cosine():
    np.testing.assert_array_equal(jf.sinusoidal_encoding(0, 7), [0, 1, 0, 1, 0, 1, 0])
    close(jf.sinusoidal_encoding(np.array([0.5, 9.25]), 7), reference.sinusoids([0.5, 9.25], 7))
    with pytest.raises(ValueError, match="head_dim must be even; got 5"):
        jf.rope(normal(3, 2, 5), np.arange(3))


def test_bfloat16_keeps_positions_apart():
    at, x = np.array([256, 257, 4095]), np.ones((3, 1, 16), jnp.bfloat16)
    for ours, exact in [
        (jf.sinusoidal_encoding(at, 16, dtype=jnp.bfloat16), reference.sinusoids(at, 16)),
        (jf.rope(x, at), reference.rope(reference.f64(x), at)),
    ]:
        assert ours.dtype == jnp.bfloat16 and (ours[0] != ours[1]).any()
        close(ours, exact, 2**-8)


@pytest.mark.parametrize(("interleaved", "channel"), [(True, 1), (False, 2)])
def test_rope_pairs_the_right_channels(interleaved, channel):
    y = jf.rope(np.eye(4, dtype=np.float32)[:1, None], np.array([1]), interleaved=interleaved)
    close(y.ravel(), np.cos(1) * np.eye(4)[0] + np.sin(1) * np.eye(4)[channel])


def test_layer_norm_of_a_large_mean_and_of_a_constant():
    x = normal(4, 64) + 3000
    close(jf.layer_norm(PLAIN, x), reference.norm(PLAIN, reference.f64(x)), 3e-4)
    for eps in (1e-5, 0):
        grad = jax.grad(lambda x, eps=eps: jf.layer_norm(PLAIN, x, eps=eps) @ jnp.arange(8.0))(jnp.full(8, 3.0))
        assert np.isfinite(grad).all()


@pytest.mark.parametrize(("kind", "fn"), [("layer", jf.layer_norm), ("rms", jf.rms_norm)])
def test_norm_statistics_are_wider_than_float16(kind, fn):
    params, x = jf.Norm(normal(16), normal(16, seed=1)), (normal(2, 3, 16) * 1000).astype(np.float16)
    assert fn(params, x).dtype == np.float16
    close(fn(params, x), reference.norm(params, reference.f64(x), kind), 1e-3)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_feed_forward(activation, gated):
    cfg = SMALL.replace(activation=activation, gated=gated)
    params, x = make(jf.init_feed_forward, cfg), normal(16)
    close(jf.feed_forward(params, x, cfg), reference.feed_forward(params, reference.f64(x), cfg))


def test_a_single_row_through_a_large_linear():
    params, x = jf.Linear(normal(256, 300), normal(300)), normal(1, 1, 256)
    close(jf.linear(params, x), reference.linear(params, x))


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rope", "alibi"])
def test_timestamps_as_positions_with_six_heads(positions):
    cfg = SMALL.replace(num_heads=6, head_dim=4, positions=positions, causal=False, qk_norm=True, rope_base=500)
    params, x, at = make(jf.init_attention, cfg), normal(5, 16), np.float32([0.5, 0.75, 3, 10.5, 11])
    close(jf.multi_head_attention(params, x, cfg, positions=at), reference.multi_head(params, x, cfg, at))
    gradient = jax.jit(jax.grad(lambda at, cfg: jf.multi_head_attention(params, x, cfg, positions=at).sum()))
    close(gradient(at, cfg.replace(backend="tiled")), gradient(at, cfg.replace(backend="dense")))


def test_cross_attention_ignores_causality_and_positions_and_padding():
    cfg = SMALL.replace(positions="rope", window=2)
    params, x, context = make(jf.init_attention, cfg), normal(4, 16), normal(7, 16)
    expected = reference.multi_head(params, x[:3], cfg, context=context[2:])
    x[3:] = context[:2] = np.nan
    masks = {"mask": jf.Mask(np.arange(4) < 3), "context_mask": jf.Mask(np.arange(7) >= 2)}
    close(jf.multi_head_attention(params, x, cfg, context=context, **masks), np.pad(expected, ((0, 1), (0, 0))))


@pytest.mark.parametrize("backend", ["dense", "tiled", "splash"])
def test_packed_cross_attention_matches_segments_by_id(backend):
    params, x, context = make(jf.init_attention, SMALL), normal(4, 16), normal(5, 16)
    masks = {"mask": jf.Mask(segments=[-1, -1, 8, 3]), "context_mask": jf.Mask(segments=[8, 8, 8, -1, -1])}
    y = np.asarray(jf.multi_head_attention(params, x, SMALL.replace(backend=backend), context=context, **masks))
    close(y[:2], reference.multi_head(params, x[:2], SMALL, context=context[3:]))
    close(y[2:3], reference.multi_head(params, x[2:3], SMALL, context=context[:3]))
    close(y[3], params.out.bias)


def test_a_learned_scale():
    q, k = normal(5, 2, 4), normal(5, 2, 4, seed=1)
    slope = (reference.attention(q, k, k, scale=0.3001) - reference.attention(q, k, k, scale=0.2999)) / 0.0002
    close(jax.jacfwd(lambda scale: jf.attention(q, k, k, scale=scale))(0.3), slope)


@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_attention_dropout_is_unbiased_and_independent(backend):
    zeros, eye = np.zeros((4, 64, 2, 64), np.float32), np.eye(64, dtype=np.float32)[:, None]
    weights = 64 * jf.attention(zeros, zeros, zeros + eye, dropout=0.25, key=jax.random.key(0), backend=backend)
    np.testing.assert_allclose(np.unique(weights), [0, 4 / 3], rtol=1e-6)
    assert abs(weights.mean() - 1) < 0.02
    for axis in range(4):  # Example, query, head and key.
        assert abs(np.corrcoef(np.ravel(weights), np.roll(weights, 1, axis).ravel())[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("positions", "x64"),
    [
        (np.int32([2**17, 2**24 + 1, 1_700_000_001, 2**31 - 1, -(2**24) - 1]), False),
        (np.float32([2**20 + 0.25, -(2**20) - 0.25, 2**30]), False),
        (np.int64([2**24 + 1, 2**33 + 1]), True),
    ],
)
def test_float32_waves_at_far_positions(positions, x64):
    with jax.enable_x64(x64):
        encoding = jf.sinusoidal_encoding(positions, 16, dtype=np.float32)
    close(encoding, reference.sinusoids(np.float64(positions), 16))


@pytest.mark.parametrize("d_in", [slow(256), 192, slow(130), slow(129)])
def test_one_row_through_a_large_kernel(d_in):
    """In decoding, a CPU takes it in bands, with rules of their own for `vmap` and derivatives."""
    kernels, x = normal(3, d_in, 512), normal(3, d_in)

    def everything(kernels, x):
        def one(kernel, x):
            return affine(jf.Linear(kernel), x, is_decoding=True)

        gradients = [jax.vmap(jax.grad(lambda *args: one(*args).sum(), by))(kernels, x) for by in (0, 1, (0, 1))]
        return one(kernels[0], x[0]), jax.vmap(one, (None, 0))(kernels[0], x), jax.vmap(one)(kernels, x), gradients

    wide = x.astype(np.float64)
    gradients = np.broadcast_to(x[..., None], kernels.shape), kernels.sum(axis=-1, dtype=np.float64)
    expected = wide[0] @ kernels[0], wide @ kernels[0], np.einsum("bi,bio->bo", wide, kernels), [*gradients, gradients]
    close(run_jitted(everything, kernels, x), expected)


def test_a_linear_on_one_row_can_be_transposed():
    params, x, cotangent = jf.Linear(normal(192, 512)), normal(192), normal(512)
    (found,) = run_jitted(jax.linear_transpose(functools.partial(jf.linear, params), x), cotangent)
    close(found, params.kernel.astype(np.float64) @ cotangent)


@pytest.mark.slow
def test_decoding_one_row_through_a_large_tied_table():
    cfg = SMALL.replace(num_layers=1, vocab_size=4099, tie_embeddings=True)
    params, tokens = make(jf.init_transformer, cfg), np.array([[5], [4000]])

    def first_step(token):
        return jf.decode(params, token, cfg, jf.init_cache(cfg, (), 4))[0]

    expected = np.stack([reference.transformer(params, token, cfg) for token in tokens])
    close(run_jitted(jax.vmap(first_step), tokens), expected)
    close(run_jitted(first_step, tokens[0]), expected[0])
