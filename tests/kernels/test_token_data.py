"""Score functions that read per-token arrays, against the formula with every score in memory."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, compile_fully, mesh_of, normal, run_jitted, slow, strict
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer.inputs import masks
from jaxformer.kernels import dispatch, tiles
from jaxformer.kernels.scoring import locate, make_scoring, of_queries

both_back_ends = pytest.mark.parametrize("backend", ["dense", "tiled"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name, size in [("TILE_SIDE", 16), ("SMALL_TILE_SIDE", 4), ("TILE_SCORES", 2 * 16 * 16)]:
        monkeypatch.setattr(tiles.cpu_tuning, name, size)


def inputs(length):
    """q, k, v with grouped heads, and data whose clock rises, with a gate that the heads share."""
    clock = np.cumsum(0.1 + np.abs(normal(2, length, 4, seed=3)), axis=1) * np.float32([1, 2, 3, 4])
    data = {"clock": clock + np.float32([0, 50])[:, None, None], "gate": normal(2, length, 1, seed=4)}
    return normal(2, length, 4, 8), normal(2, length, 2, 8, seed=1), normal(2, length, 2, 5, seed=2), data


def forget(scores, at):
    return scores + at.query_data - at.key_data


def fade(scores, at):  # Neither it nor its derivative is finite where the key comes after the query.
    query, key = at.query_data, at.key_data
    return scores * jnp.tanh(query["gate"] + key["gate"]) - jnp.sqrt(query["clock"] - key["clock"] + 0.05)


def learned_fade(rates, scores, at):
    return rates[at.head] * fade(scores, at) - rates[0] * jnp.log(at.query - at.key + 1.0)


def as_scores(data, queries):
    """[batch, S, heads or 1] as data of the queries, which are the slice `queries` of the tokens, and of the keys."""
    query_data = jax.tree.map(lambda x: x[:, queries].mT[..., :, None], data)
    return query_data, jax.tree.map(lambda x: x.mT[..., None, :], data)


def ours(score, q, k, v, data, *, backend, mask=None, filled=None, **settings):
    """Causal attention. With `filled`, the keys are a cache and the queries take the slots after that many."""
    (batch, queries, heads, width), keys = q.shape, k.shape[1]
    mask, slots = masks.read(mask, (batch, keys)), jnp.arange(keys, dtype=jnp.int32)[None]
    scoring = make_scoring((batch, heads, queries, keys), mask, causal=True, scale=width**-0.5, **settings)
    new = slice(None) if filled is None else slice(filled, filled + queries)
    if filled is not None:
        scoring = scoring.replace(query_slot=of_queries(slots[:, new]), filled=jnp.full((batch, 1, 1, 1), filled))
    if mask.valid is not None:
        scoring = scoring.replace(query_valid=of_queries(mask.valid))
    at = locate((batch,), heads, slots[:, new], slots)
    scoring = scoring.with_rule(mask.rule, at, q).with_scores({"score": score}, at, q.dtype, *as_scores(data, new))
    return dispatch.run_backend(q, k, v, scoring, None, backend)[0]


def theirs(score, q, k, v, data, *, allowed=True, filled=0):
    """The score is given only the pairs that are seen, as one flat list."""
    (batch, queries, heads, width), keys = q.shape, k.shape[1]
    shape = (batch, heads, queries, keys)
    seen = np.broadcast_to(np.tri(queries, keys, filled, bool) & allowed, shape)
    row, head, query, key = pairs = np.nonzero(seen)

    def of_tokens(token):
        return jax.tree.map(lambda x: jnp.asarray(x)[row, token, head % x.shape[2]], data)

    at = SimpleNamespace(head=head, query=query + filled, key=key)
    at.query_data, at.key_data = of_tokens(at.query), of_tokens(at.key)
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    products = jnp.einsum("bthd,bshd->bhts", q, k) / width**0.5
    scores = jnp.full(shape, -1e30, q.dtype).at[pairs].set(score(products[pairs], at))
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores) * seen, v)


def derivative(transform, attend, *args, **options):
    def loss(*args):
        out = attend(*args, **options)
        return (out * normal(*out.shape, seed=9, dtype=out.dtype)).sum(), out

    gradient = jax.grad(loss, range(len(args)), has_aux=True)
    if transform == "grad":
        return gradient(*args)
    if transform == "second grad":
        return jax.grad(lambda args: sum((x**2).sum() for x in jax.tree.leaves(gradient(*args))))(args)
    tangents = jax.tree.map(lambda x: normal(*x.shape, seed=8), args)
    return jax.jvp(loss if transform == "jvp" else gradient, args, tangents)


def run(transform, attend, args, **options):
    return run_jitted(functools.partial(derivative, transform, attend, **options), *args)


def fading(learned):
    return Partial(learned_fade, 1 + 0.2 * normal(4)) if learned else Partial(fade)


def test_forgetting_attention_equals_a_bias():
    q, k, v, data = inputs(6)
    fn = functools.partial(ours, forget, q, k, v, backend="dense")
    gradient = run_jitted(jax.grad(lambda x: fn(x)[..., 0].sum()), x := data["gate"])
    k, v = (np.repeat(x.astype(np.float64), 2, axis=2) for x in (k, v))
    scores = np.einsum("bthd,bshd->bhts", q, k) / 8**0.5 + x.mT[..., :, None] - x.mT[..., None, :]
    weights = np.exp(scores) * np.tri(6)
    weights, values = weights / weights.sum(-1, keepdims=True), v[..., 0].mT[..., None, :]
    d_scores = weights * (values - (weights * values).sum(-1, keepdims=True))
    close(gradient, (d_scores.sum(-1) - d_scores.sum(-2)).sum(1)[..., None])


@pytest.mark.slow
@both_back_ends
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("transform", ["grad", "jvp", "hvp", "second grad"])
def test_hidden_pairs_reach_no_derivative(backend, learned, transform):
    args = fading(learned), *inputs(37)
    close(run(transform, ours, args, backend=backend), run(transform, theirs, args), 2e-4)


@pytest.mark.slow
def test_forward_mode_over_several_tiles():
    args = fading(True), *jax.tree.map(lambda x: x[:1], inputs(300))
    allowed = ~np.tri(300, k=-9, dtype=bool)
    close(run("hvp", ours, args, backend="tiled", window=9), run("hvp", theirs, args, allowed=allowed), 1e-3)


@pytest.mark.slow
@both_back_ends
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("hiding", ["padding and packing", "window", "rule"])
def test_masks(backend, learned, hiding):
    (q, k, v, data), slots = inputs(37), np.arange(37)
    distance = slots[:, None] - slots
    if hiding == "window":
        options, allowed = {"window": 5}, distance < 5
    elif hiding == "rule":
        options = {"mask": jf.Mask(rule=lambda at: at.query - at.key < 6 * at.head)}
        allowed = distance < 6 * np.arange(4)[:, None, None]
    else:
        valid, segments = np.stack([slots >= 18, slots % 7 != 1]), np.stack([slots // 25, slots // 10])
        options, ids = {"mask": jf.Mask(valid, segments)}, np.where(valid, segments, np.nan)
        allowed = ids[:, None, :, None] == ids[:, None, None, :]
        data = jax.tree.map(lambda x: np.where(valid[..., None], x, np.nan), data)
    args = fading(learned), q, k, v, data
    close(run("grad", ours, args, backend=backend, **options), run("grad", theirs, args, allowed=allowed), 2e-4)


@pytest.mark.slow
@both_back_ends
@pytest.mark.parametrize("queries", [1, 19])
def test_a_cache_with_unfilled_slots(backend, queries):
    q, k, v, data = inputs(45)
    data["clock"][:, 11 + queries :] = np.nan
    args = fading(True), q[:, :queries], k, v, data
    close(run("grad", ours, args, backend=backend, filled=11), run("grad", theirs, args, filled=11), 2e-4)


@pytest.mark.slow
@both_back_ends
@pytest.mark.parametrize("mapped", ["data", "rates", "q"])
def test_vmap(backend, mapped):
    q, k, v, data = inputs(21)
    args = {"rates": fading(True), "q": q, "k": k, "v": v, "data": data}

    def gradients(attend, **options):
        def of_one(x):
            return derivative("grad", attend, *(args | {mapped: x}).values(), **options)

        return run_jitted(jax.vmap(of_one), jax.tree.map(lambda x: np.stack([x, 2 * x, x / 2]), args[mapped]))

    close(gradients(ours, backend=backend), gradients(theirs), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("vmap_is_outside", [False, True])
def test_vmap_keeps_each_members_data_with_its_weights(vmap_is_outside, monkeypatch):
    monkeypatch.undo()  # So that one tile holds both members.
    q, k, v, data = inputs(21)
    signs = np.float32([1, -1])

    def score(sign, scores, at):  # Not finite for one member's sign with the other's clock.
        return scores + sign * jnp.log(sign * (at.query_data - 0.5 * at.key_data))

    def gradients(attend, **options):
        def member(sign, clock):
            return attend(Partial(score, sign), q, k, v, clock, **options)

        args = signs, signs[:, None, None, None] * data["clock"]
        if vmap_is_outside:
            return run_jitted(jax.vmap(functools.partial(derivative, "grad", member)), *args)
        return run("grad", jax.vmap(member), args)

    close(gradients(ours, backend="tiled"), gradients(theirs), 1e-3)


@pytest.mark.slow
@both_back_ends
def test_integers_and_booleans_under_strict_settings(backend):
    q, k, v, data = inputs(21)
    kinds, marks = (normal(2, 21, 4) * 2).astype(np.int8), normal(2, 21, 1) > 0

    def score(gain, scores, at):
        (query_kind, _, query_gate), (key_kind, is_marked, key_gate) = at.query_data, at.key_data
        return jnp.where((query_kind == key_kind) | is_marked, scores + gain * query_gate * key_gate, scores)

    def gradient(attend, **options):
        def of_floats(gain, gate):
            return attend(Partial(score, gain), q, k, v, (kinds, marks, gate), **options)

        return run("grad", of_floats, (np.float32(0.7), data["gate"]))

    expected = gradient(theirs)
    with strict():
        close(gradient(ours, backend=backend), expected, 2e-4)


@pytest.mark.slow
@both_back_ends
@pytest.mark.parametrize(
    ("shape", "kind", "transform"),
    [
        ((2, 1, 2), AxisType.Explicit, "grad"),
        ((1, 4, 1), AxisType.Explicit, "grad"),
        ((1, 2, 4), AxisType.Explicit, "grad"),
        ((2, 2, 2), AxisType.Explicit, "hvp"),
        ((2, 2, 2), AxisType.Auto, "grad"),
    ],
    ids=str,
)
def test_a_mesh(backend, shape, kind, transform):
    score, (q, k, v, data) = fading(True), inputs(40)
    expected = run(transform, theirs, (score, q, k, v, data))

    def on_mesh(score, q, k, v, data):
        place = jax.sharding.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint
        q, clock = place((q, data["clock"]), P("data", "length", "model"))
        k, v, gate = place((k, v, data["gate"]), P("data", "length"))
        return ours(score, q, k, v, {"clock": clock, "gate": gate}, backend=backend)

    with jax.set_mesh(mesh_of(shape, ("data", "length", "model"), kind)):
        close(run(transform, on_mesh, (score, q, k, v, data)), expected, 2e-4)


@pytest.mark.slow
def test_keys_that_go_round_the_devices_in_several_turns(monkeypatch):
    monkeypatch.undo()
    args = fading(True), *jax.tree.map(lambda x: x[:1], inputs(1040))
    expected = run("grad", theirs, args, allowed=~np.tri(1040, k=-40, dtype=bool))

    def on_mesh(score, *arrays):
        return ours(score, *jax.sharding.reshard(arrays, P(None, "length")), backend="tiled", window=40)

    with jax.set_mesh(mesh_of((2,), ("length",))):
        close(run("grad", on_mesh, args), expected, 1e-3)


@pytest.mark.slow
@both_back_ends
def test_bfloat16_gradients_are_summed_in_float32(backend):
    q, data = jnp.zeros((1, 600, 2, 8), jnp.bfloat16), jnp.zeros((1, 600, 1), jnp.bfloat16)
    v = q.at[:, 0].set(1)  # So query t puts out 1 / (t + 1), and the first key's gradient is a sum of small terms.

    def score(scores, at):
        assert at.query_data.dtype == at.key_data.dtype == jnp.float32  # A CPU may sum in float32 even if they are not.
        return forget(scores, at)

    gradient = run_jitted(jax.grad(lambda x: ours(score, q, q, v, x, backend=backend)[..., 0].sum()), data)
    shares = 1 / np.arange(1, 601)
    assert gradient.dtype == jnp.bfloat16
    close(gradient[0, 0, 0], -2 * (shares * (1 - shares)).sum(), 0.005)


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["grad", "hvp"])
def test_scratch_is_linear(transform, monkeypatch):
    monkeypatch.undo()

    def scratch(length):
        fn = jax.jit(functools.partial(derivative, transform, ours, backend="tiled"))
        return compile_fully(fn.lower(fading(True), *inputs(length))).memory_analysis().temp_size_in_bytes

    assert scratch(16384) < min(2 * scratch(8192), 16384**2 * 4)


@pytest.mark.parametrize("backend", [slow("splash"), slow("cudnn"), slow(jf.attention, id="function")])
def test_other_back_ends_refuse(backend):
    with pytest.raises(ValueError, match="score function"):
        jax.eval_shape(functools.partial(ours, fade, backend=backend), *inputs(6))


@pytest.mark.slow
def test_reading_data_that_was_not_given_names_the_argument():
    q, k, v, data = inputs(6)
    with pytest.raises(ValueError, match=r"score reads .* at.query_data .* data="):
        jf.attention(q, k, v, score=forget)
    with pytest.raises(ValueError, match=r"mask.rule reads .* at.key_data is only for the score"):
        ours(fade, q, k, v, data, backend="dense", mask=jf.Mask(rule=lambda at: at.key_data > 0))
