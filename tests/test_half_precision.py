"""Gradients in bfloat16 and float16, at sizes where a narrow sum over tokens goes wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cudnn_stand_in import cudnn_or_stand_in
from helpers import close, normal, query_twin

import jaxformer as jf
from jaxformer import training

HALVES = [jnp.bfloat16, jnp.float16]
halves = pytest.mark.parametrize("dtype", HALVES)
STOCK = jf.Config(d_model=64, num_heads=2, vocab_size=64, causal=True)
CHANGED = STOCK.replace(
    norm_placement="pre", positions="learned", max_len=1024, num_kv_heads=1, qk_norm=True, tie_embeddings=True,
    activation="gelu", gated=True, scan_layers=True, remat=True,
)  # fmt: skip


def total(x):
    return x.astype(jnp.float32).sum()


def errors(actual, expected):
    """Each leaf's error as a share of that leaf's own norm."""
    actual, expected = (
        {jax.tree_util.keystr(path): np.float64(x) for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (actual, expected)
    )
    sizes = {name: max(np.linalg.norm(expected[own]) for own in (name, query_twin(name))) for name in expected}
    return {name: np.linalg.norm(actual[name] - expected[name]) / sizes[name] for name in expected}


@pytest.mark.slow
@halves
@pytest.mark.parametrize("how", ["batched", "vmapped"])
def test_a_bias_and_a_norm_count_every_token(dtype, how):
    x, linear = jnp.ones((64, 64, 4), dtype), jf.Linear(jnp.ones((4, 3)), jnp.zeros(3))
    for fn, params in ((jf.linear, linear), (jf.rms_norm, jf.Norm(jnp.ones(4), jnp.zeros(4)))):
        fn = fn if how == "batched" else jax.vmap(jax.vmap(fn, (None, 0)), (None, 0))
        grads = jax.grad(lambda params, fn=fn: total(fn(params, x)))(params)
        close(grads, jax.tree.map(lambda p: np.full(p.shape, 4096), params))


@pytest.mark.slow
@halves
def test_each_table_counts_every_token(dtype):
    cfg, ids = jf.Config(d_model=4, num_heads=1, positions="learned"), np.zeros((1, 4096), int)
    tables = jf.EmbeddingParams(*jnp.ones((3, 2, 4), dtype))
    grads = jax.grad(lambda p: total(jf.embed(p, ids, cfg, positions=ids, token_types=ids)))(tables)
    assert [x[:, 0].tolist() for x in jax.tree.leaves(grads)] == [[4096, 0]] * 3


@functools.cache
def model_gradient(cfg):
    params, tokens = jf.init_transformer(jax.random.key(0), cfg), np.random.default_rng(0).zipf(1.5, (16, 1024)) % 64
    return jax.jit(jax.grad(lambda p: training.next_token_loss(jf.transformer(p, tokens, cfg), tokens)[0]))(params)


@pytest.mark.slow
@halves
@pytest.mark.parametrize(
    ("cfg", "backend"),
    [
        *(pytest.param(STOCK, name, id=f"stock-{name}") for name in ("tiled", "dense", "cudnn", "splash")),
        pytest.param(CHANGED, "tiled", id="changed-tiled"),
    ],
)
def test_every_leaf_of_a_model_on_16384_tokens(cfg, backend, dtype):
    with cudnn_or_stand_in():
        found = errors(model_gradient(cfg.replace(dtype=dtype, backend=backend)), model_gradient(cfg))
    # Tied tables start so small that float16 cotangents underflow a little without loss scaling.
    limit = 0.02 if cfg.tie_embeddings and dtype == jnp.float16 else 0.01
    assert max(found.values()) < limit, found


def attention_errors(backend, dtype, derivative):
    """The error of each of a derivative's results, against dense attention in float32 on the same numbers."""
    shapes = [(4, 1100, 4, 16), (4, 1100, 1, 16), (4, 1100, 1, 16), (1100, 1100), ()]
    args = [(normal(*shape, seed=i) + (i == 2)).astype(dtype) for i, shape in enumerate(shapes)]
    args[-1], d_out = np.float32(0.25), normal(*shapes[0], seed=9).astype(dtype)

    def run(backend, *args):
        def loss(q, k, v, bias, scale):
            out = jf.attention(q, k, v, bias=bias, scale=scale, causal=True, backend=backend)
            return (out.astype(np.float32) * np.float32(d_out)).sum()

        return jax.jit(functools.partial(derivative, loss))(*args)

    return errors(run(backend, *args), run("dense", *map(np.float32, args)))


def first_order(loss, *args):
    return jax.grad(loss, range(5))(*args)


def second_order(loss, *args):
    return jax.grad(lambda *moved: jax.jvp(loss, moved, args)[1], range(5))(*args)


@pytest.mark.slow
@halves
@pytest.mark.parametrize("derivative", [first_order, second_order])
def test_tiles_and_grouped_heads_are_as_exact_as_dense(dtype, derivative):
    tiled, dense = (attention_errors(name, dtype, derivative) for name in ("tiled", "dense"))
    *arrays, scale = tiled
    assert all(tiled[name] < 1.25 * dense[name] for name in arrays), (tiled, dense)
    assert max(tiled[scale], dense[scale]) < 4 * jnp.finfo(dtype).eps


@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_keys_that_a_vmap_shares_count_every_example(backend):
    q, k = jnp.zeros((4096, 1, 1, 8), jnp.bfloat16), jnp.ones((1, 1, 8), jnp.bfloat16)
    each = jax.vmap(functools.partial(jf.attention, backend=backend), (0, None, None))
    assert jax.grad(lambda v: total(each(q, k, v)))(k).ravel().tolist() == [4096] * 8


@pytest.mark.slow
def test_loss_scaling_keeps_a_float16_gradient_from_vanishing():
    """By itself and by hand, at 4,080 targets and 16,384 classes."""
    tokens, classes = np.zeros((16, 256), int), 16384

    def update(scale, **options):
        def loss_fn(bias, tokens, key):
            logits = jf.linear(jf.Linear(jnp.zeros((1, classes)), bias), jnp.zeros((*tokens.shape, 1), jnp.float16))
            loss, count = training.next_token_loss(logits, tokens)
            return loss * scale, count

        optimizer = optax.chain(optax.scale(1 / scale), optax.sgd(1.0))
        state = training.init_state(jnp.zeros(classes), optimizer, jax.random.key(0))
        return training.make_step(loss_fn, optimizer, **options)(state, tokens)[0].params[1:]

    assert not update(1.0, scale_loss=False).any()
    for scale in (1.0, 2.0**15):
        close(update(scale), np.full(classes - 1, -1 / classes), 1e-3)
