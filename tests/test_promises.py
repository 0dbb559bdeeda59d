"""Property tests of the two promises: one answer per token, and every transform works."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from beartype import beartype
from helpers import SCHEMES, SMALL, close, make, normal, slow, slow_except, strict, token_ids
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from jaxtyping import TypeCheckError, jaxtyped

import jaxformer as jf

LENGTH = 14
seeds = st.integers(0, 10**6)
# For each sequence of a row: the padding before it, and its length.
layouts = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5)), min_size=1, max_size=4).filter(
    lambda r: np.sum(r) <= LENGTH
)


def pack(layout, rng):
    """A row's mask, and the slice of each of its sequences. Padding belongs to any segment at all."""
    valid, segments, spans, at = np.zeros(LENGTH, bool), rng.integers(-3, 4, LENGTH), [], 0
    for (gap, length), name in zip(layout, rng.permutation(7) - 3, strict=False):
        spans.append(span := slice(at + gap, at := at + gap + length))
        valid[span], segments[span] = True, name
    return valid, segments, spans


@jax.jit
def row_by_row(params, tokens, cfg, mask):
    return jax.vmap(lambda tokens, mask: jf.transformer(params, tokens, cfg, mask=mask))(tokens, mask)


@pytest.mark.parametrize("window", [None, slow(3)])
@pytest.mark.parametrize("backend", ["dense", slow("tiled")])
@pytest.mark.parametrize("positions", slow_except(SCHEMES, "learned"))
@given(rows=st.tuples(layouts, layouts), seed=seeds)
def test_one_answer_per_token(positions, backend, window, rows, seed):
    cfg = SMALL.replace(positions=positions, backend=backend, causal=positions != "alibi", window=window, max_len=5)
    params, rng = make(jf.init_transformer, cfg, seed), np.random.default_rng(seed)
    valid, segments, spans = zip(*(pack(row, rng) for row in rows), strict=True)
    mask = jf.Mask(np.stack(valid), np.stack(segments))
    tokens = np.where(mask.valid, token_ids(2, LENGTH, seed=seed), 10**6)
    expected = np.zeros((2, LENGTH, cfg.vocab_size))
    for row in range(2):
        for span in spans[row]:
            expected[row, span] = reference.transformer(params, tokens[row, span], cfg)
    close(jf.transformer(params, tokens, cfg, mask=mask), expected)
    close(row_by_row(params, tokens, cfg, mask), expected)


@jax.jit
def loss(params, x, cfg, mask):
    return jnp.sin(jf.stack(params, x, cfg, mask=mask)).sum()


loss_gradients = jax.jit(jax.grad(loss, (0, 1)))


@pytest.mark.parametrize(
    ("placement", "backend"), [("post", "dense"), slow("post", "tiled"), slow("pre", "dense"), ("pre", "tiled")]
)
@given(layout=layouts, seed=seeds, rubbish=st.sampled_from([np.nan, np.inf, 1e30]))
def test_padding_reaches_no_gradient(backend, placement, layout, seed, rubbish):
    cfg = SMALL.replace(backend=backend, norm_placement=placement, positions="rope", norm_eps=0, num_layers=1)
    params, x = make(jf.init_stack, cfg), normal(LENGTH, 16, seed=seed)
    mask = jf.Mask(*pack(layout, np.random.default_rng(seed))[:2])
    dirty = loss_gradients(params, np.where(mask.valid[:, None], x, np.float32(rubbish)), cfg, mask)
    close(dirty, loss_gradients(params, x, cfg, mask), 0)
    assert not np.asarray(dirty[1])[~mask.valid].any()


@jax.jit
def derivatives(params, x, direction, cfg, mask):
    f = functools.partial(loss, params, cfg=cfg, mask=mask)
    forward, reverse = jax.jvp(f, (x,), (direction,))[1], jnp.vdot(jax.grad(jax.checkpoint(f))(x), direction)
    return forward, reverse, jnp.vdot(jax.jvp(jax.grad(f), (x,), (direction,))[1], direction)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["dense", "tiled"])
@given(layout=layouts, seed=seeds)
def test_derivatives_equal_numpys_differences_under_strict_settings(backend, layout, seed):
    cfg = SMALL.replace(backend=backend, positions="alibi", activation="silu", param_dtype=np.float64, scan_layers=True)
    valid, segments, spans = pack(layout, np.random.default_rng(seed))
    x, direction = normal(2, LENGTH, 16, seed=seed, dtype=np.float64)
    with strict():
        params = make(jf.init_stack, cfg)
        results = derivatives(params, x, direction, cfg, jf.Mask(valid, segments))
        looped = params.replace(blocks=jf.unstack_layers(params.blocks))
    low, middle, high = (
        sum(np.sin(reference.stack(looped, (x + step * direction)[span], cfg)).sum() for span in spans)
        for step in (-1e-4, 0, 1e-4)
    )
    np.testing.assert_allclose(
        results, [(high - low) / 2e-4] * 2 + [(high - 2 * middle + low) / 1e-8], rtol=1e-4, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("positions", SCHEMES)
def test_a_whole_model_under_strict_settings(positions):
    cfg = SMALL.replace(
        positions=positions, dtype=jnp.bfloat16, num_layers=1, dropout=0.1, attention_dropout=0.1, qk_norm=True
    )
    tokens, mask = token_ids(2, 6), jf.Mask(np.arange(6) > 0, np.arange(6) // 3)
    with strict():
        params, key = jf.init_transformer(jax.random.key(0), cfg), jax.random.key(1)
        value, grads = jax.jit(jax.value_and_grad(lambda p: jf.transformer(p, tokens, cfg, mask=mask, key=key).sum()))(
            params
        )
        new = jf.generate(
            params, tokens, cfg, max_new_tokens=3, mask=jf.Mask(mask.valid), key=key, top_p=0.9, eos_id=[1, 2]
        )
    assert value.dtype == jnp.bfloat16 and all(
        x.dtype == np.float32 and np.isfinite(x).all() for x in jax.tree.leaves(grads)
    )
    assert new.min() >= 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_vmap_over_parameters_shard_map_and_a_serialised_export(backend):
    cfg = SMALL.replace(backend=backend, positions="rope", scan_layers=True)
    models, tokens = [make(jf.init_transformer, cfg, seed) for seed in range(2)], token_ids(2, 5)
    expected = [jf.transformer(model, tokens, cfg) for model in models]
    both = jax.tree.map(lambda *x: np.stack(x), *models)
    close(list(jax.vmap(jf.transformer, (0, None, None))(both, tokens, cfg)), expected)

    mesh = jax.make_mesh((2,), ("b",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    sharded = jax.shard_map(lambda p, t: jf.transformer(p, t, cfg), mesh=mesh, in_specs=(P(), P("b")), out_specs=P("b"))
    close(jax.jit(sharded)(jax.device_get(models[0]), tokens), expected[0])

    exported = jax.export.export(jax.jit(jf.transformer))(models[0], tokens, cfg)
    close(jax.export.deserialize(exported.serialize()).call(models[1], tokens, cfg), expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_a_bias_made_from_padded_rubbish_reaches_no_gradient(backend):
    cfg, valid = SMALL.replace(backend=backend), np.arange(6) < np.array([[4], [6]])

    def bias_with(rubbish):
        times = np.where(valid, np.arange(6), rubbish).astype(np.float32)
        return -abs(times[:, None, :, None] - times[:, None, None, :])

    @jax.jit
    @jax.grad
    def gradient(params, bias):
        return jnp.sin(jf.block(params, normal(2, 6, 16), cfg, mask=jf.Mask(valid), bias=bias)).sum()

    params = make(jf.init_block, cfg)
    close(gradient(params, bias_with(np.nan)), gradient(params, bias_with(0)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_a_vmap_of_size_zero(backend):
    cfg, x = SMALL.replace(backend=backend, positions="rope"), normal(0, 2, 5, 16)
    params, mask = make(jf.init_stack, cfg), jf.Mask(np.ones((0, 2, 5), bool))
    each = jax.vmap(jax.value_and_grad(loss, 1), (None, 0, None, 0))
    assert [y.shape for y in each(params, x, cfg, mask)] == [(0,), x.shape]
    total = jax.grad(lambda params: jax.vmap(loss, (None, 0, None, 0))(params, x, cfg, mask).sum())(params)
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(total))


@pytest.mark.slow
def test_a_model_with_token_types_exports_at_a_symbolic_length():
    cfg = SMALL.replace(positions="learned", causal=False, num_layers=1)
    params, tokens = make(jf.init_transformer, cfg), token_ids(2, 5)
    params = params.replace(embedding=params.embedding.replace(token_types=normal(2, 16)))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), np.int32)
    exported = jax.export.export(jax.jit(jf.encode))(params, shape, cfg)
    close(exported.call(params, tokens, cfg), jf.encode(params, tokens, cfg, token_types=0 * tokens))


@pytest.mark.slow
def test_op_by_op_under_debug_nans():
    cfg = SMALL.replace(num_layers=1)
    params = make(jf.init_transformer, cfg)
    with jax.debug_nans(), jax.disable_jit():
        logits = jf.transformer(params, [1, 2, 3], cfg, mask=jf.Mask([0, 1, 1]))
    close(logits[1:], reference.transformer(params, [2, 3], cfg))


def test_the_shapes_in_the_signatures_are_true():
    cfg = SMALL.replace(num_layers=1)
    p, x, q, tokens = make(jf.init_transformer, cfg), normal(2, 5, 16), normal(2, 5, 4, 4), token_ids(2, 5)
    b, cache = p.stack.blocks[0], jf.init_cache(cfg, 2, 8)
    calls = {
        jf.sinusoidal_encoding: (tokens, 6), jf.rope: (q, tokens), jf.linear: (b.ffn.up, x),
        jf.layer_norm: (b.ffn_norm, x),
        jf.rms_norm: (b.ffn_norm, x), jf.feed_forward: (b.ffn, x, cfg), jf.attention: (q, q[:, :3, :2], q[:, :3, :2]),
        jf.multi_head_attention: (b.attention, x, cfg), jf.residual: (b.ffn_norm, x, jnp.sin, cfg),
        jf.block: (b, x, cfg),
        jf.stack: (p.stack, x, cfg), jf.embed: (p.embedding, tokens, cfg), jf.encode: (p, tokens, cfg),
        jf.transformer: (p, tokens, cfg), jf.decode: (p, tokens, cfg, cache), jf.decode_stack: (p.stack, x, cfg, cache),
    }  # fmt: skip
    with jax.numpy_dtype_promotion("strict"):
        for fn, args in calls.items():
            checked = jaxtyped(typechecker=beartype)(getattr(fn, "__wrapped__", fn))
            assert jax.tree.leaves(jax.eval_shape(functools.partial(checked, *args)))[0].shape[:2] == (2, 5)

    def too_short(params, x, cfg):
        return x[:, :1]

    too_short.__annotations__ = {name: jf.stack.__annotations__[name] for name in ("x", "return")}
    with pytest.raises(TypeCheckError, match="return value"):
        jaxtyped(typechecker=beartype)(too_short)(p.stack, jnp.asarray(x), cfg)
