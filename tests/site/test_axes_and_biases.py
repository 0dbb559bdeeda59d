"""RoPE over several axes, and biases that parts give to attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, normal
from jax.tree_util import Partial
from reference import f64

import jaxformer as jf

PLAIN = jf.Config(d_model=16, num_heads=2, positions="none")
AXES = PLAIN.replace(positions="rope", rope_axes=(2, 6), rope_base=50.0)
ATTENTION, X = make(jf.init_attention, PLAIN), normal(2, 6, 16)


def rotated(x, coordinates, widths, base):
    """Each run's two halves as a complex number. `x` is [length, heads, head_dim]."""
    runs = []
    for run, at in zip(np.split(f64(x), np.cumsum(widths)[:-1], axis=-1), f64(coordinates).T, strict=True):
        real, imaginary = np.split(run, 2, axis=-1)
        turned = (real + 1j * imaginary) * np.exp(
            1j * at[:, None, None] * base ** -np.linspace(0, 1, real.shape[-1], False)
        )
        runs += [turned.real, turned.imag]
    return np.concatenate(runs, axis=-1)


def attended(x, rotate=lambda x: x, source=None, **options):
    source = x if source is None else source
    q, k, v = (
        reference.linear(p, f64(h)).reshape(len(h), 2, 8)
        for p, h in ((ATTENTION.query, x), (ATTENTION.key, source), (ATTENTION.value, source))
    )
    return reference.linear(ATTENTION.out, reference.attention(rotate(q), rotate(k), v, **options).reshape(x.shape))


def test_rope_at_the_size_of_a_video_model():
    x, coordinates = normal(40, 3, 64), 30 * normal(40, 3)
    close(jf.rope(x, coordinates, axes=(16, 24, 24)), rotated(x, coordinates, (16, 24, 24), 1e4))


def test_packed_point_clouds_with_nan_at_padding():
    ids, coordinates = np.array([[0, 0, 1, 1, 1, -1], [0] * 6]), normal(2, 6, 2)
    positions = np.where(ids[..., None] < 0, np.nan, coordinates)
    y = np.asarray(jf.multi_head_attention(ATTENTION, X, AXES, mask=jf.Mask(ids >= 0, ids), positions=positions))
    for row, number in ((0, 0), (0, 1), (1, 0)):
        at = row, ids[row] == number
        close(y[at], attended(X[at], lambda x, at=at: rotated(x, coordinates[at], (2, 6), 50.0)))


@pytest.mark.slow
def test_without_positions_every_axis_counts_tokens():
    counts = np.stack([np.arange(6)] * 2, axis=-1)
    close(jf.multi_head_attention(ATTENTION, X[0], AXES), attended(X[0], lambda x: rotated(x, counts, (2, 6), 50.0)))


@pytest.mark.slow
def test_a_model_with_axes_is_saved_and_passes_the_check(tmp_path):
    def shifted(attention, h, *, site):
        return site.apply(attention, h + site.positions.sum(axis=-1, keepdims=True))

    cfg = AXES.replace(causal=True, window=3, head_dim=16, rope_fraction=0.5)
    jf.save(tmp_path / "model", make(jf.init_stack, cfg), cfg)
    params, loaded = jf.load(tmp_path / "model")
    params = jf.modify(params, "blocks.0.attention", lambda attention: Partial(shifted, attention))
    report = jf.check(params, X, loaded, positions=normal(2, 6, 2))
    assert loaded == cfg and report and report.results["decoded"].verdict == "ok", report


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AXES.replace(rope_axes=(2, 4)), "add up to the 8 channels"),
        (lambda: AXES.replace(rope_axes=(3, 5)), "must be even"),
        (lambda: AXES.replace(rope_axes=8), "must be a tuple"),
        (lambda: jf.rope(normal(3, 1, 8), normal(3, 2), axes=(2, 2)), "add up to head_dim = 8"),
        (lambda: jf.multi_head_attention(ATTENTION, X, AXES, positions=np.arange(6)), r"\[length, axes\]"),
        (lambda: jf.multi_head_attention(ATTENTION, X, AXES.replace(positions="alibi")), "nothing here reads"),
    ],
)
def test_axes_that_do_not_fit(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def passing_down(part, bias, h, *, site):
    return site.apply(part, h, bias=bias)


def attending(attention, bias, h, *, site):
    return site.apply(attention.out, site.attend(*site.project(attention, h), bias=bias).reshape(h.shape))


def test_the_biases_of_the_call_of_apply_and_of_attend_add_up_and_get_gradients():
    biases, valid = (normal(6, 6), normal(2, 1, 6, 6), normal(1, 2, 6, 6)), np.arange(6) != 2

    def run(biases):
        outer = jnp.where(valid[:, None] & valid, biases[1], jnp.nan)
        part = Partial(passing_down, Partial(attending, ATTENTION, biases[2]), outer)
        return jf.multi_head_attention(part, X, PLAIN, bias=biases[0], mask=jf.Mask(valid))[1, valid]

    def expected(step):
        total = f64(biases[0]) + biases[1][1] + (1 + step) * f64(biases[2][0])
        return attended(X[1, valid], bias=total[:, valid][:, :, valid]).sum()

    value, gradients = jax.jit(jax.value_and_grad(lambda biases: run(biases).sum()))(biases)
    close((value, (gradients[2] * biases[2]).sum()), (expected(0), (expected(1e-6) - expected(-1e-6)) / 2e-6), 1e-4)
    close(gradients[1].sum(axis=(0, 1)), gradients[0])


@pytest.mark.slow
def test_a_bias_reaches_cross_attention_only_when_that_is_the_part():
    class Reading(jf.Part):
        cross_attention: jf.AttentionParams

        def __call__(self, h, *, site):
            return site.apply(self.cross_attention, h, bias=normal(6, 3))

    context = normal(3, 16)
    found = jf.block(Reading(ATTENTION), X[0], PLAIN, context=context)
    close(found, attended(X[0], source=context, bias=normal(6, 3)))
    cfg = PLAIN.replace(cross_attention=True)
    block, bias = make(jf.init_block, cfg), normal(6, 6)
    found = jf.block(Partial(passing_down, block, bias), X, cfg, context=X)
    close(found, jf.block(block, X, cfg, context=X, bias=bias))


def test_a_bias_that_would_be_lost_is_refused():
    with pytest.raises(ValueError, match="no attention reads it"):
        jf.block(Partial(passing_down, ATTENTION.out, normal(6, 6)), X, PLAIN)
    cfg = SMALL.replace(num_layers=1)
    params = jf.StackParams((Partial(passing_down, make(jf.init_attention, cfg), normal(6, 6)),))
    with pytest.raises(ValueError, match="cannot be decoded"):
        jf.decode_stack(params, X, cfg, jf.init_cache(cfg, 2, 6))
