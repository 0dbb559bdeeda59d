"""Every kernel's two passes on their own, as they are built for an accelerator, and in any pairing."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cudnn_stand_in import cudnn_or_stand_in
from helpers import SMALL, apart, close, make, normal, run_jitted, token_ids

import jaxformer as jf
from jaxformer.inputs import masks
from jaxformer.kernels import primitive, registry, tiles
from jaxformer.kernels.protocol import Call, Target
from jaxformer.kernels.registry import KERNELS
from jaxformer.kernels.scoring import make_scoring

GPU = Target("cuda")  # Off a TPU splash is interpreted, and the others need nothing of the hardware.


@pytest.fixture(autouse=True)
def small_tiles():
    """Tiles that split every axis of these small calls, as an accelerator's do of large ones."""
    small = mock.patch.object(tiles, "tile_size", lambda *_, **__: tiles.Tile(1, 2, 32, 48))
    with apart("an accelerator's tiles"), small, cudnn_or_stand_in():
        yield


def case(names, queries=100, keys=100, dtype=np.float16):
    rng = np.random.default_rng(0)
    options = {
        "causal": True,
        "window": 20,
        "valid": (rng.random((2, keys)) > 0.3) & (np.arange(keys) > 2),
        "segments": np.sort(rng.integers(0, 4, (2, keys))),
        "bias": normal(1, 4, queries, keys, dtype=dtype),
    }
    options = {name: options[name] for name in names.split()}
    qkv = [normal(2, *shape, 8, seed=i, dtype=dtype) for i, shape in enumerate([(queries, 4), (keys, 2), (keys, 2)])]
    mask = masks.read(jf.Mask(options.get("valid"), options.get("segments")), (2, keys))
    settings = {"causal": "causal" in options, "window": options.get("window"), "scale": 8**-0.5}
    return Call(
        *map(jnp.asarray, qkv), make_scoring((2, 4, queries, keys), mask, options.get("bias"), **settings)
    ), options


def expected_gradients(call, options, d_out):
    options = dict(options)
    mask = jf.Mask(options.pop("valid", None), options.pop("segments", None))
    dense = functools.partial(jf.attention, mask=mask, backend="dense", **options)
    qkv = [np.float32(x) for x in call[:3]]
    return run_jitted(lambda qkv, d_out: jax.vjp(dense, *qkv)[1](d_out), qkv, np.float32(d_out))


def both_passes(first, second, call, d_out):
    out, logsumexp = KERNELS[first].forward(call, GPU)
    return out, logsumexp, KERNELS[second].backward(call._replace(backward=True), GPU, out, logsumexp, d_out)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(["tiled", "cudnn", "splash"], 2)))
@pytest.mark.parametrize("names", ["causal valid", "valid"])
def test_any_backward_pass_follows_any_forward_pass(first, second, names):
    (call, options), d_out = case(names), normal(2, 100, 4, 8, dtype=np.float16)
    _, logsumexp, grads = jax.jit(functools.partial(both_passes, first, second, call))(d_out)
    close(grads, expected_gradients(call, options, d_out), 4e-3)

    scores = np.einsum("bthd,bshd->bths", reference.f64(call.q), reference.f64(call.k).repeat(2, axis=2)) / 8**0.5
    seen = options["valid"][:, None, None] & (np.tri(100, dtype=bool)[:, None] if "causal" in options else True)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(logsumexp, np.log((np.exp(scores) * seen).sum(-1)), atol=2e-3)


def test_cudnns_logsumexp_includes_the_bias():
    call, _ = case("bias causal")

    def logsumexps(q):
        return [KERNELS[name].forward(call._replace(q=q), GPU)[1] for name in ("cudnn", "dense")]

    close(*run_jitted(logsumexps, call.q), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "names", "queries"),
    [
        *(("tiled", names, 100) for names in ("", "causal window", "window valid", "causal segments", "bias causal")),
        ("tiled", "causal", 170),
        ("tiled", "causal window", 40),
        ("dense", "causal segments valid bias", 100),
    ],
)
def test_the_loops_that_an_accelerator_gets(name, names, queries):
    (call, options), d_out = case(names, queries, dtype=np.float32), normal(2, queries, 4, 8)
    out, _, grads = jax.jit(functools.partial(both_passes, name, name, call))(d_out)
    close(out, reference.batched_attention(*call[:3], **options))
    close(grads, expected_gradients(call, options, d_out))


@pytest.mark.slow
@pytest.mark.parametrize("names", ["causal", "window", "segments"])
def test_those_loops_skip_hidden_tiles(names):
    """A tile that was computed and then masked would spread the NaN, since 0 · NaN is NaN."""
    call, _ = case(names)
    spoilt = np.array(call.v)
    spoilt[:, -1] = np.nan
    out, _ = run_jitted(lambda v: KERNELS["tiled"].forward(call._replace(v=v), GPU), spoilt)
    assert np.isfinite(out[:, :32]).all() and np.isnan(out[:, -1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("fused", ["cudnn", "splash"])
def test_a_fused_prompt_and_then_more_tokens_equal_one_pass(fused):
    cfg = SMALL.replace(head_dim=8, positions="rope", window=9, num_layers=1, dtype=np.float16, backend="tiled")
    params, tokens = make(jf.init_transformer, cfg), token_ids(2, 40)
    valid = np.stack([np.arange(40) > 3, np.arange(40) % 5 != 4])
    kernel = registry.kernel(KERNELS[fused], otherwise=KERNELS["tiled"])
    cache, pieces = jf.init_cache(cfg, 2, 44), []
    choice = primitive.registry.Choice(kernel, "")
    with apart(f"a prompt by {fused}"), mock.patch.object(primitive.registry, "choose", return_value=choice) as choose:
        for piece in (slice(0, 20), slice(20, 40)):
            logits, cache = jf.decode(params, tokens[:, piece], cfg, cache, mask=jf.Mask(valid[:, piece]))
            pieces.append(logits)
    assert choose.called
    for logits, row, real in zip(np.concatenate(pieces, axis=1), tokens, valid, strict=True):
        close(logits[real], reference.transformer(params, row[real], cfg), 8e-3)
