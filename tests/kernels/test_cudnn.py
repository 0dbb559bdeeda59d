"""What cuDNN lacks: a cotangent for the logsumexp, a window beside padding, and unequal widths.

Off a GPU it is a stand-in.
"""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cudnn_stand_in import cudnn_or_stand_in, stand_in
from helpers import apart, close, make, normal

import jaxformer as jf

pytestmark = pytest.mark.slow
LENGTH = 21
VALID = np.stack([np.arange(LENGTH) % 5 != 0, np.arange(LENGTH) < 12])
TOLERANCES = {jnp.bfloat16: 0.02, jnp.float16: 4e-3}
FORMS = ["as it is", "compacted", "mask", "bias"]


@pytest.fixture(autouse=True)
def cudnn():
    with apart("cuDNN's own tests"), cudnn_or_stand_in():
        yield


def qkv(dtype, key_dim=8, value_dim=8):
    shapes = [(4, key_dim), (2, key_dim), (2, value_dim)]
    return [normal(2, LENGTH, *shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def options_for(form, dtype):
    return {
        "as it is": {"causal": True},
        "compacted": {"mask": jf.Mask(VALID)},
        "mask": {"causal": True, "window": 4, "mask": jf.Mask(VALID)},  # Some queries see nothing.
        "bias": {"bias": normal(LENGTH, LENGTH, dtype=dtype)},
    }[form]


def by_hand(q, k, v, d_out, d_logsumexp, *, mask=None, **options):
    """dq, dk and dv in float64, for two query heads to each key head."""
    q, k, v, d_out, d_logsumexp = map(reference.f64, (q, k, v, d_out, d_logsumexp))
    rows = [None, None] if mask is None else mask.valid
    weights = np.stack([reference.weights(q[i], k[i], valid=valid, **options) for i, valid in enumerate(rows)])
    d_weights = np.einsum("bthd,bshd->bhts", d_out, v.repeat(2, axis=2))
    mean = (weights * d_weights).sum(axis=-1, keepdims=True)
    d_products = weights * (d_weights - mean + d_logsumexp.mT[..., None]) / np.sqrt(q.shape[-1])

    def per_key(by_pair, x):
        return np.einsum("bhts,bthd->bshd", by_pair, x).reshape(2, LENGTH, 2, 2, -1).sum(axis=3)

    dq = np.einsum("bhts,bshd->bthd", d_products, k.repeat(2, axis=2))
    return dq, per_key(d_products, q), per_key(weights, d_out)


def pull_back(q, k, v, d_out, d_logsumexp, **options):
    attend = functools.partial(jf.attention, backend="cudnn", return_logsumexp=True, **options)
    return jax.vjp(attend, q, k, v)[1]((d_out, d_logsumexp))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("form", FORMS)
def test_a_cotangent_for_the_logsumexp(form, dtype):
    options = options_for(form, dtype)
    d_out, d_logsumexp = normal(2, LENGTH, 4, 8, seed=3), normal(2, LENGTH, 4)
    ours = jax.jit(functools.partial(pull_back, **options))
    choices = jf.which_backend(ours, *qkv(dtype), d_out.astype(dtype), d_logsumexp)
    assert choices == ["cudnn: asked for by name"]

    by_query = np.resize([1, 0, 1e-3, 1e-20], LENGTH)[:, None, None]
    for of_out, of_logsumexp in [(1, 1), (0, 1), (1, 0), (by_query, 1), (1e-3, 1e-3), (1e-2, 100)]:
        cotangents = (d_out * of_out).astype(dtype), d_logsumexp * of_logsumexp
        close(ours(*qkv(dtype), *cotangents), by_hand(*qkv(dtype), *cotangents, **options), TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("key_dim", "value_dim", "dtype"), [(24, 16, jnp.bfloat16), (8, 24, jnp.float16), (5, 3, jnp.float16)]
)
@pytest.mark.parametrize("form", FORMS)
def test_keys_and_values_of_any_width(form, key_dim, value_dim, dtype):
    options, arrays = options_for(form, dtype), qkv(dtype, key_dim, value_dim)
    cotangents = normal(2, LENGTH, 4, value_dim, seed=3, dtype=dtype), normal(2, LENGTH, 4)

    @jax.jit
    def both_ways(*arrays):
        return jf.attention(*arrays, backend="cudnn", **options), pull_back(*arrays, *cotangents, **options)

    assert jf.which_backend(both_ways, *arrays) == ["cudnn: asked for by name"]
    out, gradients = both_ways(*arrays)
    close(gradients, by_hand(*arrays, *cotangents, **options), TOLERANCES[dtype])
    others = {name: value for name, value in options.items() if name != "mask"}
    expected = reference.batched_attention(*arrays, valid=VALID if "mask" in options else None, **others)
    close(out, expected, TOLERANCES[dtype])


def test_latent_attention():
    cfg = jf.Config(d_model=16, num_heads=2, causal=True, positions="rope", mixer="latent", activation="gelu")
    params, x = make(jf.init_block, cfg), normal(2, LENGTH, 16)

    @jax.jit
    def both_ways(x, cfg):
        out, pullback = jax.vjp(lambda x: jf.block(params, x, cfg, mask=jf.Mask(VALID)), x)
        return out, pullback(jnp.cos(out))

    by_cudnn = cfg.replace(backend="cudnn", dtype=jnp.float16)
    assert jf.which_backend(both_ways, x, by_cudnn) == ["cudnn: asked for by name"]
    close(both_ways(x, by_cudnn), both_ways(x, cfg.replace(backend="dense")), TOLERANCES[jnp.float16])


def test_a_scaled_loss_on_the_logsumexp_may_pass_float16s_range():
    q, k, v = qkv(jnp.float16)
    args = q / 64, k / 64, v, np.zeros((2, LENGTH, 4, 8), np.float16), np.full((2, LENGTH, 4), 2.0**17, np.float32)
    close(jax.jit(pull_back)(*args), by_hand(*args), TOLERANCES[jnp.float16])


def test_sinks():
    def by_cudnn(q, k, v, sinks):
        out, logsumexp = jf.attention(q, k, v, causal=True, backend="cudnn", return_logsumexp=True)
        return out * jax.nn.sigmoid(logsumexp - sinks)[..., None]

    def as_one_more_score(q, k, v, sinks):
        scores = jnp.einsum("bthd,bshd->bhts", q, k.repeat(2, axis=2)) / np.sqrt(8)
        scores = jnp.where(np.tri(LENGTH, dtype=bool), scores, -jnp.inf)
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (2, 4, LENGTH, 1))], axis=-1)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores)[..., :-1], v.repeat(2, axis=2))

    def gradients(fn):
        return jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), range(4)))

    args = *qkv(jnp.bfloat16), np.float32([-2, 0, 2, 4])
    assert jf.which_backend(gradients(by_cudnn), *args) == ["cudnn: asked for by name"]
    found = gradients(by_cudnn)(*args)
    with jax.enable_x64():
        close(found, gradients(as_one_more_score)(*map(reference.f64, args)), TOLERANCES[jnp.bfloat16])


def test_another_kernel_takes_over_if_the_saved_output_cannot_be_found():
    args = *qkv(jnp.bfloat16), normal(2, LENGTH, 4, 8, dtype=jnp.bfloat16), normal(2, LENGTH, 4)
    hiding_its_output = mock.patch(
        "jax.nn.dot_product_attention", lambda *args, **options: stand_in(*args, **options) + 0
    )
    with apart("cuDNN hides its output"), hiding_its_output:
        assert any("output in an unknown form" in choice for choice in jf.which_backend(pull_back, *args))
        close(jax.jit(pull_back)(*args), by_hand(*args), TOLERANCES[jnp.bfloat16])


def test_another_kernel_takes_over_if_the_bias_cannot_take_the_place_of_the_mask():
    def keeping_a_mask_for_each_head(q, k, v, mask=None, **options):
        mask = None if mask is None else jnp.broadcast_to(mask, (2, 4, *mask.shape[2:]))
        return stand_in(q, k, v, mask=mask, **options)

    options, arrays = options_for("bias", jnp.bfloat16), qkv(jnp.bfloat16)
    d_out = normal(2, LENGTH, 4, 8, dtype=jnp.bfloat16)

    def gradients(*arrays):
        return jax.vjp(functools.partial(jf.attention, backend="cudnn", **options), *arrays)[1](d_out)

    with apart("cuDNN hides its mask"), mock.patch("jax.nn.dot_product_attention", keeping_a_mask_for_each_head):
        assert any("mask in an unknown form" in choice for choice in jf.which_backend(gradients, *arrays))
        expected = by_hand(*arrays, d_out, np.zeros((2, LENGTH, 4)), **options)
        close(jax.jit(gradients)(*arrays), expected, TOLERANCES[jnp.bfloat16])


@pytest.mark.parametrize(
    ("queries", "window", "kernel"),
    [(200, 200, "cudnn"), (200, 199, "dense"), (100, 199, "dense"), (300, 299, "dense"), (300, 300, "cudnn")],
)
def test_a_window_that_hides_nothing_needs_no_mask(queries, window, kernel):
    """In float16, `auto` gives cuDNN no call that needs a dense mask."""
    q, k = normal(1, queries, 2, 8, dtype=np.float16), normal(1, 200, 2, 8, seed=1, dtype=np.float16)
    valid = np.arange(200)[None] % 7 != 3
    attend = functools.partial(jf.attention, window=window, mask=jf.Mask(valid))
    (choice,) = jf.which_backend(attend, q, k, k, platform="cuda")
    assert choice.startswith(kernel)
    if kernel == "cudnn":
        close(attend(q, k, k, backend="cudnn"), reference.batched_attention(q, k, k, window=window, valid=valid), 4e-3)
