"""`linear_attention` against the recurrence, taken a token at a time in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, compile_fully, mesh_of, normal, run_jitted, slow, slow_except, strict
from jax.sharding import AxisType
from reference import f64

import jaxformer as jf

LENGTH = 150  # Two whole steps of 64 tokens, and a part of one.


def recurrence(inputs, sequences):
    """`sequences` [batch, length] numbers each token's sequence, with -1 at padding."""
    x = {name: x if np.iscomplexobj(x) else f64(x) for name, x in inputs.items()}
    dtype = np.result_type(*x.values())
    if x["k"].ndim == 4:  # One write for each token
        x |= {name: x[name][:, :, None] for name in x.keys() & {"k", "v", "beta", "erase"}}
    (*_, writes, heads, value_dim), states = x["v"].shape, x["state"].astype(dtype)
    q, k = (np.repeat(x[name], heads // x[name].shape[-2], axis=-2) for name in "qk")
    out = np.zeros((*sequences.shape, heads, value_dim), dtype)
    for row, state in enumerate(states):
        current = None
        for t in np.flatnonzero(sequences[row] >= 0):
            if current not in (None, sequences[row, t]):
                state[...] = 0
            current = sequences[row, t]
            if "log_decay" in x:
                state *= np.exp(x["log_decay"][row, t]).reshape(heads, -1, 1)
            for at in ((row, t, write) for write in range(writes)):
                u = x["v"][at]
                if "beta" in x:
                    u = x["beta"][at][:, None] * (u - np.einsum("hkv,hk->hv", state, k[at]))
                if "erase" in x:
                    u = u - np.einsum("hkv,hk->hv", state, x["erase"][at])
                state += k[at][:, :, None] * u[:, None, :]
            out[row, t] = np.einsum("hkv,hk->hv", state, q[row, t])
    return out, states


def draw(batch=2, length=LENGTH, key_heads=2, heads=4, key_dim=5, value_dim=3, *, form="delta"):
    """`form` has "delta", "erase" or neither. It may also have "channels" and "writes"."""
    tokens = (batch, length)
    writes, channels = (*tokens, 3) if "writes" in form else tokens, (key_dim,) * ("channels" in form)
    k, rng = normal(*writes, key_heads, key_dim, seed=1), np.random.default_rng(0)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    inputs = {
        "q": normal(*tokens, key_heads, key_dim),
        "k": k,
        "v": normal(*writes, heads, value_dim),
        "log_decay": -0.2 * rng.random((*tokens, heads, *channels), np.float32),
        "state": normal(batch, heads, key_dim, value_dim),
    }
    if "delta" in form:
        inputs["beta"] = rng.random((*writes, heads), np.float32)
    if "erase" in form:
        inputs["erase"] = k.repeat(heads // key_heads, axis=-2) * rng.random((*writes, heads, key_dim), np.float32)
    return inputs


def packing(length=LENGTH):
    """Sequences start on the last and the first token of a chunk and of a step, and one is a single token."""
    sequences = np.searchsorted([31, 32, 63, 96, 128], np.arange(length), side="right")[None].repeat(2, axis=0)
    sequences[1, :35], sequences[1, 60:66], sequences[1, -9:] = -1, -1, -1
    return sequences


def mask_of(sequences):
    return jf.Mask(valid=sequences >= 0, segments=np.where(sequences >= 0, sequences, 0))


@jax.jit
def with_derivatives(inputs, mask, tangents, cotangents):
    def run(inputs):
        return jf.linear_attention(**inputs, mask=mask)

    results, pull_back = jax.vjp(run, inputs)
    return results, jax.jvp(run, (inputs,), (tangents,))[1], pull_back(cotangents)[0]


def check(inputs, sequences, tolerance=1e-5, put=lambda name, x: x):
    """The results, the `jvp`, and each input's gradient along a direction, against complex-step derivatives."""
    dtype = inputs["v"].dtype
    tangents = {name: normal(*x.shape, seed=2, dtype=x.dtype) for name, x in inputs.items()}
    shapes = (*sequences.shape, *inputs["v"].shape[-2:]), inputs["state"].shape
    cotangents = tuple(normal(*shape, seed=3, dtype=dtype) for shape in shapes)
    dirty = {name: x.copy() for name, x in inputs.items()}
    for name in dirty.keys() - {"state"}:
        dirty[name][sequences < 0] = np.nan
    dirty, placed = ({name: put(name, x) for name, x in tree.items()} for tree in (dirty, tangents))
    placed_cotangents = put("v", cotangents[0]), put("state", cotangents[1])
    results, slopes, gradients = jax.device_get(with_derivatives(dirty, mask_of(sequences), placed, placed_cotangents))
    close(results, recurrence(inputs, sequences), tolerance)

    total = [0, 0]
    for name, along in tangents.items():
        moved = recurrence(inputs | {name: f64(inputs[name]) + 1e-20j * f64(along)}, sequences)
        differences = [x.imag / 1e-20 for x in moved]
        total = [a + b for a, b in zip(total, differences, strict=True)]
        expected = sum((x * cotangent).sum() for x, cotangent in zip(differences, cotangents, strict=True))
        terms = f64(gradients[name]) * along
        assert abs(terms.sum() - expected) <= max(tolerance, 1e-7) * 10 * np.linalg.norm(terms) + 1e-30, name
    close(slopes, tuple(total), max(tolerance, 1e-8))


FORMS = ["delta", "delta channels", "channels", "erase", "erase channels writes", "delta writes"]


@pytest.mark.parametrize("form", slow_except(FORMS, "delta"))
def test_packed_and_padded_with_a_state(form):
    check(draw(form=form), packing())


EXTREMES = {
    "a decay of -200 throughout": lambda x: x["log_decay"].fill(-200),
    "-25 over a whole chunk": lambda x: x["log_decay"][:, 32:64].fill(-25),
    "-25 throughout": lambda x: x["log_decay"].fill(-25),
    "-inf in the first channel or head": lambda x: x["log_decay"][:, ::5, ..., 0].fill(-np.inf),
    "-200 among small decays": lambda x: x["log_decay"][:, ::7].fill(-200),
    "-inf among small decays": lambda x: x["log_decay"][:, ::9].fill(-np.inf),
    "-inf throughout": lambda x: x["log_decay"].fill(-np.inf),
    "equal keys": lambda x: (np.copyto(x["k"], x["k"][:, :1]), x["beta"].fill(1), x["log_decay"].fill(0)),
    "beta of 2": lambda x: (x["beta"].fill(2), x["log_decay"].fill(0)),
    "beta of 0": lambda x: x["beta"].fill(0),
}


@pytest.mark.parametrize("form", ["delta", slow("delta channels")])
@pytest.mark.parametrize("extreme", EXTREMES)
def test_extremes(extreme, form):
    EXTREMES[extreme](inputs := draw(form=form))
    check(inputs, np.zeros((2, LENGTH), int))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["erase", "erase channels writes", "delta writes"])
@pytest.mark.parametrize("extreme", ["-25 over a whole chunk", "-inf among small decays"])
def test_extreme_decays_in_other_forms(extreme, form):
    test_extremes(extreme, form)


def test_a_row_of_padding_keeps_its_state():
    check(draw(), np.repeat([[0], [-1]], LENGTH, axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("left_out", [["beta"], ["log_decay"], ["beta", "log_decay"]], ids=str)
def test_without_decay_or_the_delta_rule(left_out):
    check({name: x for name, x in draw().items() if name not in left_out}, packing())


SHORT = [(length, "delta") for length in (1, 2, 13, 32, 33, 64)]
SHORT += [(1, "erase channels"), (1, "delta writes"), (2, "channels"), (7, "delta channels")]


@pytest.mark.parametrize(("length", "form"), slow_except(SHORT, (1, "delta"), (1, "erase channels")))
def test_short_lengths(length, form):
    check(draw(length=length, form=form), np.stack([np.arange(length) // 5, np.arange(length) % 2 - 1]))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["delta", "erase channels writes"])
def test_float64(form):
    with jax.enable_x64():
        check(jax.tree.map(f64, draw(form=form)), packing(), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["delta", "delta channels"])
@pytest.mark.parametrize("shape", [(1, 5000, 1, 2, 64, 64), (1, 1000, 2, 2, 128, 128)], ids=str)
def test_real_sizes(shape, form):
    inputs = draw(*shape, form=form)
    check(inputs | {"log_decay": inputs["log_decay"] / 50}, np.zeros(shape[:2], int))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("axis", "key_heads"), [(2, 2), (2, 1), (1, 2)], ids=["heads", "value heads", "length"])
def test_on_a_mesh(kind, axis, key_heads):
    def put(name, x):
        where = {2: 1, 1: None}[axis] if name == "state" else axis
        return jax.device_put(x, jax.P("data", *["model" if i == where and x.shape[i] > 1 else None for i in (1, 2)]))

    with jax.set_mesh(mesh_of((2, 2), kind=kind)):
        check(draw(key_heads=key_heads), packing(), put=put)


@pytest.mark.slow
def test_second_derivatives_under_strict_settings():
    """A Hessian-vector product, forward over reverse and reverse over reverse, against second differences.

    XLA 0.10 gets the first wrong under the suite's two flags for quick compilation together, so this compiles fully.
    """
    inputs, sequences = jax.tree.map(f64, draw(length=70)), packing(70)
    along = jax.tree.map(lambda x: normal(*x.shape, seed=5, dtype=np.float64), inputs)

    def moved(t):
        return jax.tree.map(lambda x, direction: x + t * direction, inputs, along)

    def ours(t):
        return jnp.sin(jf.linear_attention(**moved(t), mask=mask_of(sequences))[0]).sum()

    behind, here, ahead = (np.sin(recurrence(moved(t), sequences)[0]).sum() for t in (-1e-5, 0, 1e-5))
    with strict():
        for second in (jax.hessian(ours), jax.grad(jax.grad(ours))):
            close(compile_fully(jax.jit(second).lower(0.0))(0.0), (behind - 2 * here + ahead) / 1e-10, 1e-4)


@pytest.mark.slow
def test_under_vmap_with_no_batch_axis_and_no_state():
    inputs = draw()
    expected = recurrence(inputs | {"state": 0 * inputs.pop("state")}, np.zeros((2, LENGTH), int))
    close(run_jitted(jax.vmap(lambda inputs: jf.linear_attention(**inputs)), inputs), expected)


@pytest.mark.slow
def test_several_writes_under_vmap_over_a_split_batch():
    inputs = draw(length=13, form="erase channels writes")
    with jax.set_mesh(mesh_of((2, 2))):
        found = run_jitted(
            jax.vmap(lambda inputs: jf.linear_attention(**inputs)), jax.device_put(inputs, jax.P("data"))
        )
    close(found, recurrence(inputs, np.zeros((2, 13), int)))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["delta", "erase channels writes"])
def test_exported_with_a_symbolic_batch_and_length(form):
    inputs = draw(form=form)
    shapes = {name: "batch, 4, 5, 3" if name == "state" else "batch, length, ..." for name in inputs}
    specs = jax.export.symbolic_args_specs(inputs, shapes)
    exported = jax.export.export(jax.jit(lambda inputs: jf.linear_attention(**inputs)))(specs)
    close(exported.call(inputs), recurrence(inputs, np.zeros((2, LENGTH), int)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_the_state_is_summed_in_float32(dtype):
    """In 16 bits, a sum of ones stops growing at 256 or 2,048."""
    ones = np.ones((3000, 1, 1), dtype)
    out, state = jax.device_get(jf.linear_attention(ones, ones, ones))
    assert (out.dtype, state.dtype, state.item()) == (dtype, np.float32, 3000)
    np.testing.assert_array_equal(out.ravel(), np.arange(1, 3001).astype(dtype))


@pytest.mark.slow
def test_scratch_is_linear_in_the_length():
    def scratch(length):
        def gradients(inputs):
            return jax.grad(lambda inputs: jnp.square(jf.linear_attention(**inputs)[0]).sum())(inputs)

        return (
            compile_fully(jax.jit(gradients).lower(draw(1, length, 8, 8, 128, 128)))
            .memory_analysis()
            .temp_size_in_bytes
        )

    short, long = scratch(1250), scratch(5000)
    assert long < 150e6 and long < 4.2 * short


def test_no_tokens():
    inputs = draw(length=0)
    out, state = jf.linear_attention(**inputs)
    assert out.shape == inputs["v"].shape
    np.testing.assert_array_equal(state, inputs["state"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": normal(2, LENGTH, 2, 4)}, "q and k must have the same shape"),
        ({"v": normal(2, LENGTH, 3, 3)}, "a multiple of its heads"),
        ({"beta": normal(2, LENGTH, 2)}, r"beta must have shape \[\*batch, length, heads\] = \(2, 150, 4\)"),
        ({"log_decay": normal(2, LENGTH, 4, 3)}, "log_decay must have shape"),
        ({"erase": normal(2, LENGTH, 4, 5)}, "beta or erase, not both"),
        ({"beta": None, "erase": normal(2, LENGTH, 2, 5)}, r"erase must have shape .* = \(2, 150, 4, 5\)"),
        ({"k": normal(2, LENGTH, 3, 2, 5)}, "v must have the leading axes of k"),
        ({"k": normal(2, LENGTH, 3, 2, 5), "v": normal(2, LENGTH, 3, 4, 3)}, "beta must .*length, writes, heads"),
        ({"k": normal(2, LENGTH, 65, 2, 5)}, "the number of writes for each token must be .*64"),
        ({"state": normal(2, 4, 3, 5)}, r"state must have shape .* = \(2, 4, 5, 3\)"),
        ({"mask": jf.Mask(pairs=np.ones((LENGTH, LENGTH), bool))}, "cannot follow mask.pairs or mask.rule"),
        ({"mask": jf.Mask(rule=lambda at: at.key > 0)}, "cannot follow mask.pairs or mask.rule"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        jf.linear_attention(**draw() | change)
