"""What the `mosaic` back end makes of users' functions, and what it refuses. No kernel runs here."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import apart, close, normal, run_jitted, slow_except
from jax import lax
from jax.tree_util import Partial
from mosaic_scores import SCORES, TABLE_ROWS

import jaxformer as jf
from jaxformer.kernels import registry
from jaxformer.kernels.backends import mosaic
from jaxformer.kernels.backends.mosaic import hopper, operations, pairs, steps
from jaxformer.kernels.functions import At
from jaxformer.kernels.protocol import Call, Target
from jaxformer.kernels.scoring import locate, make_scoring

IS_AVAILABLE = jax.__version_info__ >= mosaic.OLDEST_JAX
available = pytest.mark.skipif(not IS_AVAILABLE, reason="this JAX cannot lower the kernel")
SHAPE = (2, 4, 64, 64)
Q = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.bfloat16)


def value_of(result, given):
    """A step for all pairs at once, by the functions that the kernel would use."""
    values = dict(given)
    for step in steps.in_order([result], known=given):
        operands = [values[x] for x in step.operands]
        if isinstance(step, steps.Apply):
            values[step] = step.in_kernel(*operands)
        elif isinstance(step, steps.LookUp):
            values[step] = step.array.at[operands[0]].get(mode="fill", wrap_negative_indices=False)
        else:
            values[step] = jnp.broadcast_to(step.array if isinstance(step, steps.Read) else step.value, SHAPE)
        assert values[step].dtype == step.dtype and values[step].shape == SHAPE
    return values[result]


def by_steps(score, table, products, d_scores):
    def trace(table):
        positions = jnp.arange(64)[None]
        scoring = make_scoring(SHAPE, jf.Mask(), causal=True)
        scoring = scoring.with_scores(
            {"score": Partial(score, table)}, locate((2,), 4, positions, positions), "float32"
        )
        learned = tuple(i for i, x in enumerate(jax.tree.leaves(scoring)) if x.dtype == jnp.float32)
        q = jax.ShapeDtypeStruct((2, 64, 4, 8), jnp.float32)
        return pairs.trace(Call(q, q, q, scoring, backward=True, learned=learned))

    pair = trace(table)
    given = {pair.product: products, pair.d_score: d_scores}

    def gradient_times_entries(table):
        """It has the gradient that the kernel's sums would give."""
        total = 0.0
        for (step, share), moving in zip(pair.gradients.items(), trace(table).gradients, strict=True):
            is_table = isinstance(step, steps.LookUp)
            entries = moving.array[value_of(step.operands[0], given)] if is_table else moving.array
            total += (entries * value_of(share, given)).sum()
        return total

    return value_of(pair.score, given), value_of(pair.d_product, given), jax.grad(gradient_times_entries)(table)


@available
@pytest.mark.parametrize("name", slow_except(SCORES, "fade"))
def test_steps_give_a_functions_values_and_gradients(name):
    table, products, d_scores = (
        normal(TABLE_ROWS, 4),
        2 * normal(*SHAPE),
        normal(*SHAPE, seed=1) * np.tri(64, dtype="f"),
    )
    scores, d_products, d_table = run_jitted(functools.partial(by_steps, SCORES[name]), table, products, d_scores)
    is_seen = np.broadcast_to(np.tri(64, dtype=bool), SHAPE)

    def directly(table, products):
        out, pull_back = jax.vjp(lambda *args: SCORES[name](*args, At(*np.int32(np.nonzero(is_seen)))), table, products)
        return out, *pull_back(d_scores[is_seen])

    close((scores[is_seen], d_table, d_products[is_seen]), run_jitted(directly, table, products[is_seen]))
    assert (scores[~is_seen] == -np.inf).all() and not d_products[~is_seen].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["floor", "ceil", "log1p", "expm1", "pow"])
def test_rewritten_functions_are_accurate_at_every_size(name):
    sizes = np.float32([0, *np.geomspace(1e-12, 30, 200), 0.5, 1, 2, 2**23 + 1, np.inf])
    operands = [np.concatenate([sizes, -sizes])]
    if name == "pow":
        operands = np.meshgrid(operands[0][np.isfinite(operands[0])], np.float32([0, 1, 2, 3, -1, 0.5, -1.5]))
    with np.errstate(all="ignore"):
        expected = np.float32(getattr(np, name)(*np.float64(operands)))
    tolerance = {"floor": 0, "ceil": 0, "pow": 1e-5}.get(name, 1e-6)
    np.testing.assert_allclose(jax.jit(operations.REWRITTEN[name])(*operands), expected, rtol=tolerance, atol=1e-37)


@pytest.mark.slow
def test_whole_powers_and_roots_are_exact():
    x, y = np.float32([10, 2, 169, -3, 7, 1.5]), np.float32([2, 15, 0.5, 5, 1, 2])
    assert jax.jit(operations.REWRITTEN["pow"])(x, y).tolist() == [100, 32768, 13, -243, 7, 2.25]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_are_accurate_to_200000_and_bounded_beyond(name):
    x, wave = np.float32(np.geomspace(1e-9, 2e5, 50_000)) * np.resize([1, -1], 50_000), operations.REWRITTEN[name]
    np.testing.assert_allclose(jax.jit(wave)(np.float32(x)), getattr(np, name)(x), rtol=0, atol=4e-7)
    assert np.abs(jax.jit(wave)(np.float32(np.geomspace(2e5, 1e38, 1000)))).max() <= 1 + 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [(None, 2**-16), ("tensorfloat32", 2**-16), ("highest", 2**-24)])
def test_the_pieces_of_float32_follow_the_precision(precision, error):
    x = normal(1000)
    with jax.default_matmul_precision(precision):
        found = np.abs(np.float64(run_jitted(hopper.in_pieces, x)).sum(axis=0) / x - 1).max()
    assert found <= error and (precision == "highest" or found > 2**-24)


def attend(q, **options):
    return jf.attention(q, q, q, backend="mosaic", **options)


@pytest.mark.skipif(IS_AVAILABLE, reason="this JAX can lower the kernel")
def test_an_old_jax_is_named():
    with pytest.raises(ValueError, match=rf"needs JAX 0\.11\.2 or later, and this is {jax.__version__}"):
        jax.eval_shape(attend, Q)


def many_steps(s, at):
    return functools.reduce(lambda s, _: jnp.sin(s), range(2001), s)


@available
@pytest.mark.parametrize(
    ("score", "words"),
    slow_except(
        [
            (lambda s, at: s + lax.lgamma(s), "uses lgamma"),
            (lambda s, at: s % 2.0, "uses rem on float32"),
            (lambda s, at: lax.fori_loop(0, 3, lambda _, s: s * s, s), "uses scan"),
            (lambda s, at: s + jax.nn.one_hot(at.query - at.key, 65).sum(-1), "makes 65 numbers at once"),
            (lambda s, at: s.astype(jnp.float8_e4m3fn).astype(s.dtype), "computes in float8_e4m3fn"),
            (lambda s, at: s + s.astype(jnp.int8), "uses convert_element_type to make int8"),
            (many_steps, "takes over 2000 steps"),
        ]
    ),
)
def test_an_operation_that_it_cannot_lower_is_named_while_tracing(score, words):
    with pytest.raises(ValueError, match=f"'mosaic' cannot take this call: the score or the rule {words}"):
        jax.eval_shape(functools.partial(attend, score=score), Q)


@available
def test_a_wide_head_float64_and_a_cpu_are_refused():
    with pytest.raises(ValueError, match="heads up to 128 wide, not 136"):
        jax.eval_shape(attend, Q.update(shape=(1, 8, 1, 136)))
    with jax.enable_x64(), pytest.raises(ValueError, match="float32, not float64"):
        jax.eval_shape(attend, Q.update(dtype=np.dtype("float64")))
    with pytest.raises(ValueError, match="it runs only on NVIDIA GPUs"):
        jf.which_backend(attend, Q, platform="cpu")


def plain_call(dtype):
    q = Q.update(dtype=dtype)
    return Call(q, q, q, make_scoring((2, 4, 256, 256), jf.Mask(), causal=True))


@available
@pytest.mark.parametrize(("card", "capability"), [("NVIDIA A100", 8.0), ("NVIDIA B200", 10.0)])
def test_another_card_is_refused_by_name(card, capability):
    with pytest.raises(ValueError, match=f"needs compute capability 9, and {card} has {capability}"):
        registry.choose("mosaic", plain_call(jnp.bfloat16), Target("cuda", card, capability))


@available
def test_auto_takes_it_only_once_it_is_listed():
    def chosen(dtype, capability):
        kernel, reason, _ = registry.choose("auto", plain_call(dtype), Target("cuda", "the card", capability))
        return kernel.name, reason

    assert chosen(jnp.float32, 9.0)[0] == "dense"
    with mock.patch.dict(registry.PREFERRED, cuda=["cudnn", "mosaic"]):
        not_cudnn = "not cudnn, because it takes bfloat16 or float16, not float32"
        assert chosen(jnp.float32, 9.0) == ("mosaic", not_cudnn)
        not_mosaic = "not mosaic, because it needs compute capability 9, and the card has 8.0"
        assert chosen(jnp.float32, 8.0) == ("dense", f"{not_cudnn}, and {not_mosaic}")
        with mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=91200):
            assert chosen(jnp.bfloat16, 9.0)[0] == "cudnn"


@available
@pytest.mark.slow
def test_a_learned_bias_for_each_pair_leaves_the_backward_pass_to_another(request):
    gradient = jax.grad(lambda bias, q: attend(q, bias=bias).astype(jnp.float32).sum())
    with apart(request.node.nodeid):
        choices = jf.which_backend(gradient, jax.ShapeDtypeStruct((256, 256), jnp.float32), Q, platform="cuda")
    assert choices == [
        "dense: not mosaic for the backward pass, because the score or the rule has a learned bias for each pair",
        "mosaic: asked for by name",
    ]
