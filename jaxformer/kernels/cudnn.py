"""NVIDIA's fused attention, through `jax.nn.dot_product_attention`, with its quirks papered over.

cuDNN aligns causality top-left, has only causal windows, wants even lengths, takes padding only on the right, and
leaves rubbish in rows that see nothing. A call goes to it in one of three forms:

- as it is, when cuDNN's own causal flag and window say everything;
- compacted, when padding is all that is left: real tokens are moved to the front of each row;
- with a dense bias that holds the whole mask.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer.kernels import fused
from jaxformer.kernels.facts import Facts
from jaxformer.kernels.tiles import pad_axis, pad_facts, round_up

# The most scores per head for which `auto` builds a dense bias.
MAX_DENSE_MASK = 2048 * 2048


def _needs_dense_bias(q: Any, k: Any, facts: Facts) -> bool:
    if facts.has_offsets or facts.pairs is not None or facts.key_segment is not None or facts.cached:
        return True
    if facts.window is not None and (not facts.causal or facts.valid is not None):
        return True
    return facts.causal and (q.shape[1] != k.shape[1] or (facts.valid is not None and not facts.ignores_padded_queries))


def refusal(q: Any, k: Any, v: Any, facts: Facts) -> str | None:
    """Why cuDNN cannot take this call, if it cannot."""
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, not {q.dtype}"
    if q.shape[-1] % 8 or q.shape[-1] > 256:
        return f"head_dim must be a multiple of 8 up to 128 (256 on Hopper), not {q.shape[-1]}"
    if facts.query_seed is not None:
        return "it has no attention dropout"
    for device in jax.local_devices():
        if float(getattr(device, "compute_capability", 8)) < 8:
            return f"it needs compute capability 8.0, and this GPU has {device.compute_capability}"
    try:  # JAX knows whether cuDNN is installed and what this GPU allows.
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (q, k, v, facts))
        jax.eval_shape(lambda *args: forward(*args), *shapes)
    except (RuntimeError, NotImplementedError) as error:
        return str(error).rstrip(".")
    return None


def caution(q: Any, k: Any, v: Any, facts: Facts) -> str | None:
    """Why `auto` leaves a call alone that cuDNN could take."""
    if not _needs_dense_bias(q, k, facts):
        return None
    if q.shape[1] * k.shape[1] > MAX_DENSE_MASK:
        return "this mask would become a dense bias larger than 2048 x 2048"
    if q.dtype == jnp.float16:
        return "a float16 bias cannot hide a key whose score is very large"
    if facts.slopes is not None or (facts.bias is not None and facts.bias.dtype != q.dtype):
        return f"it would round the bias to {q.dtype}"
    return None


class _Form:
    """One call, rearranged for cuDNN."""

    def __init__(self, q: Array, k: Array, facts: Facts) -> None:
        (batch, self.length, _, _), keys = q.shape, k.shape[1]
        self.queries, self.keys = round_up(self.length, 2), round_up(keys, 2)
        self.options: dict[str, Any] = {"scale": facts.scale, "implementation": "cudnn"}
        self.query_order = self.key_order = self.real_keys = None
        self.sees_keys = jnp.ones((1, 1, self.length), bool)  # [batch, heads, T], in the caller's order

        if _needs_dense_bias(q, k, facts):
            self._use_dense_bias(pad_facts(facts, self.queries, self.keys), q.dtype)
            return
        self.options["is_causal"] = facts.causal
        if facts.window is not None and facts.window < keys:
            self.options["local_window_size"] = (facts.window - 1, 0)
        count = jnp.full((batch,), keys, jnp.int32)
        if facts.valid is not None:
            valid = jnp.broadcast_to(facts.valid[:, 0, 0], (batch, keys))
            count = valid.sum(axis=-1, dtype=jnp.int32)
            self.key_order = jnp.argsort(~valid, axis=-1, stable=True)
            self.query_order = self.key_order if facts.causal else None
            self.real_keys = jnp.arange(keys) < count[:, None]
            self.sees_keys = valid[:, None] if facts.causal else (count > 0)[:, None, None]
        if not facts.causal and (facts.valid is not None or self.keys != keys):  # Causality hides the tail by itself.
            self.options["key_value_seq_lengths"] = jnp.maximum(count, 1)

    def _use_dense_bias(self, facts: Facts, dtype: Any) -> None:
        scores = facts.scores(jnp.zeros((1, 1, self.queries, self.keys), jnp.float32))
        peak = scores.max(axis=-1, keepdims=True)
        empty = peak == -jnp.inf
        # Each row's peak is moved to 0, where 16 bits are finest. cuDNN overflows near bfloat16's least value.
        floor = max(float(jnp.finfo(dtype).min), -(2.0**40))
        bias = jnp.where(empty, 0, jnp.maximum(scores - jnp.where(empty, 0, peak), floor))
        self.options["bias"] = bias.astype(dtype)
        self.sees_keys = ~empty[:, :, : self.length, 0]

    def kernel(self, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(q, k, v, **self.options)

    def arrange_queries(self, x: Array) -> Array:
        return pad_axis(_reorder(self.clear(x), self.query_order), 1, self.queries)

    def arrange_keys(self, x: Array) -> Array:
        x = _reorder(x, self.key_order)
        x = x if self.real_keys is None else jnp.where(self.real_keys[:, :, None, None], x, 0)
        return pad_axis(x, 1, self.keys)

    def arrange(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        return self.arrange_queries(q), self.arrange_keys(k), self.arrange_keys(v)

    def clear(self, x: Array) -> Array:
        return jnp.where(self.sees_keys.mT[..., None], x, 0)


def _reorder(x: Array, order: Array | None) -> Array:
    return x if order is None else jax.vmap(lambda x, order: x.at[order].get(unique_indices=True))(x, order)


def forward(q: Array, k: Array, v: Array, facts: Facts) -> tuple[Array, Array]:
    form, (batch, length, heads, _) = _Form(q, k, facts), q.shape
    out, logsumexp = fused.run(form.kernel, form.arrange(q, k, v), (batch, heads, form.queries))
    out = _reorder(out[:, :length], None if form.query_order is None else jnp.argsort(form.query_order, axis=-1))
    return form.clear(out), fused.as_stats(logsumexp[..., :length], form.sees_keys)


def backward(q: Array, k: Array, v: Array, facts: Facts, out: Array, stats: Array, d_out: Array) -> tuple[Array, ...]:
    form = _Form(q, k, facts)
    qkv, restore = jax.vjp(form.arrange, q, k, v)
    logsumexp = pad_axis(stats[..., 0], 2, form.queries)
    return restore(fused.pull_back(form.kernel, qkv, form.arrange_queries(out), logsumexp, form.arrange_queries(d_out)))
