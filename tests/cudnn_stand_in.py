"""What `jax.nn.dot_product_attention(implementation="cudnn")` does and refuses, in plain JAX.

It is a `custom_vjp` that keeps its output and a logsumexp, aligns causality top-left, lets a window see the future
unless causal, rounds the weights and their cotangents to 16 bits, and leaves NaN wherever cuDNN leaves its results
undefined.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax.interpreters import batching


def stand_in(
    q, k, v, bias=None, mask=None, *, scale, implementation,
    is_causal=False, key_value_seq_lengths=None, local_window_size=None,
):  # fmt: skip
    (batch, queries, heads, width), keys = q.shape, k.shape[1]
    assert implementation == "cudnn" and isinstance(scale, float)
    if v.shape != k.shape or k.shape[-1] != width:
        raise ValueError("q, k and v must have one width, and k and v one shape")
    if q.dtype not in (jnp.bfloat16, jnp.float16) or width % 8 or width > 256:
        raise NotImplementedError(f"unsupported {q.dtype} with head dim {width}")
    if mask is not None:
        assert mask.dtype == bool and bias is None
        bias = jnp.where(mask, 0, -(2.0**15 if q.dtype == jnp.float16 else 2.0**41)).astype(q.dtype)
    if bias is not None and (bias.shape[-2:] != (queries, keys) or bias.ndim != 4 or bias.dtype != q.dtype):
        raise ValueError("bias must be [B, N, T, S] in the dtype of q")
    if key_value_seq_lengths is not None and (key_value_seq_lengths.shape, key_value_seq_lengths.dtype) != (
        (batch,),
        "int32",
    ):
        raise ValueError("lengths must be int32 [B]")
    if local_window_size is not None and local_window_size[1]:
        raise ValueError("no right window")
    assert not any(type(x).__module__ == batching.bdim_at_front.__module__ for x in (q, k, v)), "cuDNN under vmap"
    i, j = jnp.arange(queries)[:, None], jnp.arange(keys)

    def wide(x):
        return jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2)

    def scores(q, k, bias, lengths):
        s = jnp.einsum("bthd,bshd->bhts", wide(q), wide(k)) * scale + (0 if bias is None else bias.astype(jnp.float32))
        seen = (j <= i if is_causal else True) & (i - j <= local_window_size[0] if local_window_size else True)
        return jnp.where(seen & (True if lengths is None else j < lengths[:, None, None, None]), s, -jnp.inf)

    def forward(q, k, v, bias, lengths):
        if queries % 2 or keys % 2:
            raise NotImplementedError("gradients need even lengths")
        s = scores(q, k, bias, lengths)
        logsumexp = jax.nn.logsumexp(s, axis=-1)
        with jax.named_scope("stand_in_forward"):
            out = jnp.einsum("bhts,bshd->bthd", jnp.exp(s - logsumexp[..., None]), wide(v)).astype(q.dtype)
        return out, (q, k, v, bias, lengths, logsumexp, out)

    def backward(saved, d_out):
        q, k, v, bias, lengths, logsumexp, out = saved
        p = jnp.exp(scores(q, k, bias, lengths) - logsumexp[..., None])
        mean = jnp.einsum("bthd,bthd->bht", wide(out), wide(d_out))[..., None]
        ds = p * (jnp.einsum("bthd,bshd->bhts", wide(d_out), wide(v)) - mean) * scale
        p, ds = (jax.lax.reduce_precision(x, 8, jnp.finfo(q.dtype).nmant) for x in (p, ds))
        ds = jnp.round(ds * 2**24) / 2**24 if q.dtype == jnp.float16 else ds  # Its least step.
        ds = ds * jnp.nan if bias is not None and queries % 128 == 64 else ds

        def per_key(w, x):
            total = jnp.einsum("bhts,bthd->bshd", w, wide(x)).reshape(batch, keys, k.shape[2], -1, width).sum(3)
            return total if lengths is None else jnp.where((j < lengths[:, None])[..., None, None], total, jnp.nan)

        grads = jnp.einsum("bhts,bshd->bthd", ds, wide(k)), per_key(ds, q), per_key(p, d_out)
        return *(x.astype(q.dtype) for x in grads), None, None

    kernel = jax.custom_vjp(lambda *args: forward(*args)[0])
    kernel.defvjp(forward, backward)
    return kernel(q, k, v, bias, key_value_seq_lengths)


@contextlib.contextmanager
def cudnn_or_stand_in():
    """The real kernel on a GPU, and the stand-in elsewhere."""
    if jax.default_backend() == "gpu":
        yield
    else:
        with mock.patch("jax.nn.dot_product_attention", stand_in):
            yield
