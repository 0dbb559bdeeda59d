"""`site.scan` and `site.associative_scan` on long rows, and what they cost. See test_every_mode.py too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, compile_fully, make, normal, slow, strict
from jax.tree_util import Partial
from reference import f64

import jaxformer as jf

CFG = jf.Config(d_model=4, num_heads=2, num_layers=1, causal=True, positions="none")
LENGTH = 150  # Four whole stretches of a scan, and a part of one.
X = normal(2, LENGTH, 4)
SEQUENCES = np.searchsorted([31, 32, 64, 140], np.arange(LENGTH), side="right")[None].repeat(2, axis=0)
SEQUENCES[1, :35], SEQUENCES[1, 60:66], SEQUENCES[1, -9:] = -1, -1, -1
PACKED = jf.Mask(SEQUENCES >= 0, SEQUENCES % 2)


def in_turn(h, *, site):
    def step(state, x):
        state = jnp.cos(x) * state + x
        return state, state

    return site.scan(step, jnp.zeros(h.shape[-1], h.dtype), h)


def in_parallel(h, *, site):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return site.associative_scan(combine, (1, 0), (jnp.cos(h), h))[1]


def run(part, x, mask=None, cfg=CFG):
    return jf.stack(jf.StackParams((part,)), x, cfg, mask=mask)


def recurrence(x):
    out = np.zeros(x.shape)
    for row, ids in enumerate(SEQUENCES):
        for number in set(ids) - {-1}:
            state = 0
            for t in np.flatnonzero(ids == number):
                state = out[row, t] = np.cos(x[row, t]) * state + x[row, t]
    return out


@pytest.mark.parametrize("part", [in_turn, slow(in_parallel)])
def test_outputs_and_derivatives_under_strict_settings(part):
    along, cotangent = normal(*X.shape, seed=1), normal(*X.shape, seed=2)

    def derivatives(x):
        y, pull_back = jax.vjp(lambda x: run(part, x, PACKED), x)
        return y, jax.jvp(lambda x: run(part, x, PACKED), (x,), (along,))[1], pull_back(cotangent)[0]

    with strict():
        y, slope, gradient = jax.device_get(jax.jit(derivatives)(X))
    difference = (recurrence(f64(X) + 1e-6 * f64(along)) - recurrence(f64(X) - 1e-6 * f64(along))) / 2e-6
    close((y, slope), (recurrence(f64(X)), difference))
    terms = f64(gradient) * along
    assert abs(terms.sum() - (difference * cotangent).sum()) < 1e-5 * np.linalg.norm(terms)


def test_the_parallel_scan_has_no_loop():
    assert "while" not in jax.jit(lambda x: run(in_parallel, x, PACKED)).lower(X).as_text()


@pytest.mark.slow
def test_the_backward_pass_of_a_scan_keeps_few_states():
    def with_a_matrix(h, *, site):
        def step(state, x):
            state = jnp.cos(x)[:, None] * state + jnp.outer(x, x)
            return state, x @ state

        return site.scan(step, jnp.zeros((128, 128)), h)

    gradient = jax.jit(jax.grad(lambda x: run(with_a_matrix, x, cfg=CFG.replace(d_model=128)).sum()))
    program = compile_fully(gradient.lower(jax.ShapeDtypeStruct((2050, 128), jnp.float32)))
    assert program.memory_analysis().temp_size_in_bytes < 2050 * 128 * 128 * 4 / 8


@pytest.mark.slow
def test_sums_over_16_bit_tokens_are_in_float32():
    """In bfloat16, a sum of ones stops growing at 256."""

    def scaled(gain, h, *, site):
        return site.scan(lambda state, x: (state, gain * x), (), h)

    def count(h, *, site):
        return site.associative_scan(jnp.add, 0, h) % 100

    ones = jnp.ones((2048, 4), jnp.bfloat16)
    gradient = jax.grad(lambda gain: run(Partial(scaled, gain), ones).astype(jnp.float32).sum())(ones[0])
    assert f64(gradient).tolist() == [2048] * 4
    assert f64(run(count, ones))[:, 0].tolist() == (np.arange(1, 2049) % 100).tolist()


@pytest.mark.slow
def test_a_parts_bias_that_hides_earlier_tokens_from_a_recurrence_is_refused():
    def both(attention, h, *, site):
        return site.apply(attention, h) + site.apply(in_parallel, h)

    def biased(inner, h, *, site):
        return site.apply(inner, h, bias=np.array([-3, -np.inf]).reshape(2, 1, 1, 1) * np.ones((5, 5), np.float32))

    part = Partial(biased, Partial(both, make(jf.init_attention, CFG)))
    scanned = jf.StackParams(jf.stack_layers([part] * 3)), CFG.replace(num_layers=3, scan_layers=True, remat=True)
    for fn, params, cfg in ((jf.stack, *scanned), (jf.block, part, CFG), (jf.multi_head_attention, part, CFG)):
        with pytest.raises(ValueError, match=r"gives site\.apply a bias that hides earlier tokens"):
            fn(params, X[:, :5], cfg)
    assert np.isnan(jax.jit(lambda x: run(part, x))(X[:, :5])).all(axis=(1, 2)).tolist() == [False, True]
    assert np.isfinite(run(part, X[:, :5], jf.Mask(attention_only=True))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda site, h: site.associative_scan(jnp.add, jnp.zeros(3), h), r"identity .* one token of xs, float32\[4\]"),
        (lambda site, h: site.associative_scan(jnp.add, 0, (h, h)), "identity of site.associative_scan"),
        (lambda site, h: site.associative_scan(jnp.outer, 0, h), "must return a pytree like each of its arguments"),
        (lambda site, h: site.associative_scan(jnp.add, 0, h[0]), r"start with \[\*batch, length\]"),
        (lambda site, h: site.associative_scan(jnp.divide, 1, h.astype(int)), "a state of float32, but its init"),
        (lambda site, h: site.associative_scan(lambda a, b: site.tap("a", a), 0, h), "gave to site.associative_scan"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(lambda h, *, site: call(site, h), X[:, :5])


def test_the_parallel_scan_refuses_a_mask_that_it_cannot_follow():
    with pytest.raises(ValueError, match=r"associative_scan, which cannot follow mask\.pairs"):
        run(in_parallel, X[:, :5], jf.Mask(pairs=np.eye(5, dtype=bool)))
