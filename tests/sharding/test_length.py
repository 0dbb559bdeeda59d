"""A sequence that is split between CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cudnn_stand_in import cudnn_or_stand_in
from helpers import SMALL, close, compile_fully, make, mesh_of, normal, pieces, token_ids
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer import training

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs 8 CPU devices as the default")
CFG = SMALL.replace(num_layers=1, backend="tiled", positions="rope")
NAMES = ("data", "length", "model")


def sparse(at):
    return (abs(at.query - at.key) < 3 + at.head) | (at.key == at.batch)


def loss(params, tokens, mask, cfg):
    logits = jf.transformer(params, tokens, cfg, mask=mask, key=jax.random.key(0))
    return training.next_token_loss(logits, tokens, mask=jf.Mask(mask.valid, mask.segments))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "features", "shape"),
    [
        ({}, "packed", (1, 4, 1)),
        ({"backend": "dense"}, "packed padded rule score", (2, 2, 2)),
        ({"positions": "alibi", "window": 5, "attention_dropout": 0.2}, "padded rule score", (2, 2, 2)),
        ({"positions": "learned", "causal": False, "scan_layers": True, "remat": True}, "pairs", (1, 4, 1)),
        ({"positions": "sinusoidal", "causal": False, "window": 3, "score_cap": 1.0}, "padded", (2, 4, 1)),
        ({"positions": "none", "backend": "splash"}, "packed", (1, 2, 1)),
    ],
    ids=str,
)
def test_loss_and_gradients_equal_one_devices(changes, features, shape):
    cfg, tokens, rng = CFG.replace(**changes), token_ids(2, 16), np.random.default_rng(0)
    params = make(jf.init_transformer, cfg)
    if "score" in features:
        params = jf.modify(params, "stack.score", lambda _: jf.RelativeBias(normal(8, 4)))
    mask = jf.Mask(
        valid=rng.random((2, 16)) > 0.2 if "padded" in features else None,
        segments=np.tile([0] * 5 + [1] * 11, (2, 1)) if "packed" in features else None,
        pairs=rng.random((16, 16)) > 0.3 if "pairs" in features else None,
        rule=sparse if "rule" in features else None,
    )
    gradient = jax.jit(jax.value_and_grad(loss))
    expected = gradient(params, tokens, mask, cfg.replace(backend="dense"))
    with jax.set_mesh(mesh := mesh_of(shape, NAMES)):
        specs = jf.partition_specs(params, cfg, mesh, fsdp=("data", "length"), tensor="model")
        tokens, valid, segments = jax.device_put((tokens, mask.valid, mask.segments), P("data", "length"))
        found = gradient(jax.device_put(params, specs), tokens, mask.replace(valid=valid, segments=segments), cfg)
    close(found, expected, 1e-4)
    assert pieces(tokens) == shape[0] * shape[1] and pieces(found[1].embedding.tokens) == mesh.size


def both_ways(q, k, v, extra, **options):
    def attend(q, k, v, extra):
        return jf.attention(q, k, v, causal=True, return_logsumexp=True, **extra, **options)

    results, pull_back = jax.vjp(attend, q, k, v, extra)
    return results, pull_back(results)


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["bias", "score"])
def test_several_turns_of_several_tiles(extra):
    arrays = [normal(1, 2200, 1, 4, seed=seed) for seed in range(3)]
    learned = {extra: normal(2200, 2200) if extra == "bias" else jf.RelativeBias(normal(8, 1))}
    run = jax.jit(functools.partial(both_ways, mask=jf.Mask(rule=lambda at: at.key % 1000 < 400)))
    expected = run(*arrays, learned)
    with jax.set_mesh(mesh_of((2,), ("length",))):
        found = run(*jax.device_put(arrays, P(None, "length")), learned)
    close(found, expected, 1e-4)
    assert [pieces(x) for x in (*found[0], *found[1][:3])] == [2] * 5


@pytest.mark.slow
def test_vmap_a_second_derivative_a_trace_and_a_cache():
    params, x = make(jf.init_stack, CFG), normal(2, 16, 16)

    @jax.jit
    def everything(x):
        gradient = jax.vmap(jax.grad(lambda x: jnp.sin(jf.stack(params, x, CFG)).sum()))
        decoded, cache = jf.decode_stack(params, x, CFG, jf.init_cache(CFG, 2, 20))
        return jax.jvp(gradient, (x,), (x,)), jf.trace(jf.stack, params, x, CFG, capture="pattern"), decoded, cache

    expected = everything(x)
    with jax.set_mesh(mesh_of((4,), ("length",))):
        params = jax.device_put(params, P())
        found = everything(jax.device_put(x, P(None, "length")))
    close(found, expected, 1e-4)
    assert [pieces(y) for y in found[0]] == [4, 4]


@pytest.mark.slow
def test_a_fused_kernel_gets_the_whole_length_of_some_heads():
    q, mask = normal(1, 32, 4, 8).astype(jnp.bfloat16), jf.Mask(segments=np.arange(32) // 12)

    @jax.jit(static_argnums=1)
    def gradient(q, backend):
        return jax.grad(lambda q: jnp.sin(jf.attention(q, q, q, causal=True, mask=mask, backend=backend)).sum())(q)

    expected = gradient(q.astype(np.float32), "dense")
    with cudnn_or_stand_in(), jax.set_mesh(mesh_of((4,), ("length",))):
        found = gradient(jax.device_put(q, P(None, "length")), "cudnn")
        close(found, expected, 0.03)
        assert pieces(found) == 4
        with pytest.raises(ValueError, match="key heads divide"):
            jf.attention(*[jax.device_put(q[:, :, :2], P(None, "length"))] * 3, backend="cudnn")


@pytest.mark.slow
def test_each_of_four_devices_needs_about_a_quarter_of_the_scratch():
    cfg = jf.Config(d_model=256, num_heads=4, causal=True, positions="rope")
    gradient = jax.grad(lambda params, x: (jf.block(params, x, cfg) ** 2).sum(), (0, 1))

    def scratch(devices):
        with jax.set_mesh(mesh_of((devices,), ("length",))):
            params = jax.eval_shape(jf.init_block, jax.random.key(0), cfg)
            x = jax.ShapeDtypeStruct((1, 65536, 256), jnp.float32, sharding=P(None, "length"))
            return compile_fully(jax.jit(gradient).lower(params, x)).memory_analysis().temp_size_in_bytes

    assert scratch(4) <= 0.35 * scratch(1)


def test_no_device_repeats_anothers_scores():
    seen = []

    def record(scores, at):
        jax.debug.callback(
            lambda *x: seen.extend(zip(*(y.ravel().tolist() for y in np.broadcast_arrays(*x)), strict=True)),
            at.head,
            at.query,
            at.key,
        )
        return scores

    with jax.set_mesh(mesh_of((4,), ("length",))):
        q = jax.device_put(normal(1, 16, 2, 4), P(None, "length"))
        jax.block_until_ready(jf.attention(q, q, q, score=record, backend="tiled"))
    jax.effects_barrier()
    assert sorted(seen) == list(np.ndindex(2, 16, 16))
