"""What cuDNN lacks: a cotangent for the logsumexp, and a window beside padding. Off a GPU it is a stand-in."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cudnn_stand_in import cudnn_or_stand_in, stand_in
from helpers import apart, close, normal

import jaxformer as jf

pytestmark = pytest.mark.slow
LENGTH = 21
VALID = np.stack([np.arange(LENGTH) % 5 != 0, np.arange(LENGTH) < 12])
TOLERANCES = {jnp.bfloat16: 0.02, jnp.float16: 4e-3}


@pytest.fixture(autouse=True)
def cudnn():
    with apart("cuDNN's own tests"), cudnn_or_stand_in():
        yield


def qkv(dtype):
    return [normal(2, LENGTH, heads, 8, seed=seed, dtype=dtype) for seed, heads in enumerate([4, 2, 2])]


def by_hand(q, k, v, d_out, d_logsumexp, *, mask=None, **options):
    """dq, dk and dv in float64, for two query heads to each key head."""
    q, k, v, d_out, d_logsumexp = map(reference.f64, (q, k, v, d_out, d_logsumexp))
    rows = [None, None] if mask is None else mask.valid
    weights = np.stack([reference.weights(q[i], k[i], valid=valid, **options) for i, valid in enumerate(rows)])
    d_weights = np.einsum("bthd,bshd->bhts", d_out, v.repeat(2, axis=2))
    mean = (weights * d_weights).sum(axis=-1, keepdims=True)
    d_products = weights * (d_weights - mean + d_logsumexp.mT[..., None]) / np.sqrt(8)

    def per_key(by_pair, x):
        return np.einsum("bhts,bthd->bshd", by_pair, x).reshape(2, LENGTH, 2, 2, 8).sum(axis=3)

    dq = np.einsum("bhts,bshd->bthd", d_products, k.repeat(2, axis=2))
    return dq, per_key(d_products, q), per_key(weights, d_out)


def pull_back(q, k, v, d_out, d_logsumexp, **options):
    attend = functools.partial(jf.attention, backend="cudnn", return_logsumexp=True, **options)
    return jax.vjp(attend, q, k, v)[1]((d_out, d_logsumexp))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("form", ["as it is", "compacted", "mask", "bias"])
def test_a_cotangent_for_the_logsumexp(form, dtype):
    options = {
        "as it is": {"causal": True},
        "compacted": {"mask": jf.Mask(VALID)},
        "mask": {"causal": True, "window": 4, "mask": jf.Mask(VALID)},  # Some queries see nothing.
        "bias": {"bias": normal(LENGTH, LENGTH, dtype=dtype)},
    }[form]
    d_out, d_logsumexp = normal(2, LENGTH, 4, 8, seed=3), normal(2, LENGTH, 4)
    ours = jax.jit(functools.partial(pull_back, **options))
    choices = jf.which_backend(ours, *qkv(dtype), d_out.astype(dtype), d_logsumexp)
    assert choices == ["cudnn: asked for by name"]

    by_query = np.resize([1, 0, 1e-3, 1e-20], LENGTH)[:, None, None]
    for of_out, of_logsumexp in [(1, 1), (0, 1), (1, 0), (by_query, 1), (1e-3, 1e-3), (1e-2, 100)]:
        cotangents = (d_out * of_out).astype(dtype), d_logsumexp * of_logsumexp
        close(ours(*qkv(dtype), *cotangents), by_hand(*qkv(dtype), *cotangents, **options), TOLERANCES[dtype])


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
