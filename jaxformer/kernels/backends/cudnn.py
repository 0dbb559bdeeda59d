"""NVIDIA's fused attention, through `jax.nn.dot_product_attention`, with its quirks papered over.

cuDNN aligns causality top-left, has only causal windows, wants even lengths, takes padding only on the right, and
leaves rubbish in rows that see nothing. A call goes to it in one of three forms:

- as it is, when cuDNN's own causal flag and window say everything;
- compacted, when padding is all that is left: real tokens are moved to the front of each row;
- with a dense mask or bias. The causal flag stays on beside it where it can, since only the flag skips tiles.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer.kernels.backends import fused
from jaxformer.kernels.protocol import SCORE_BUDGET, Call, Kernel, Target
from jaxformer.kernels.scoring import Scoring
from jaxformer.kernels.tiles import pad_axis, pad_scoring, round_up


def _flag_says_causality(call: Call) -> bool:
    return call.scoring.causal and call.q.shape[1] == call.k.shape[1] and not call.scoring.cached


def _needs_dense_mask(call: Call) -> bool:
    scoring = call.scoring
    if scoring.features() - {"causality", "window", "padding"}:
        return True
    if scoring.window is not None and (not scoring.causal or scoring.valid is not None):
        return True
    keeps_padded_queries = scoring.valid is not None and not scoring.ignores_padded_queries
    return scoring.causal and (keeps_padded_queries or not _flag_says_causality(call))


def refusal(call: Call, target: Target) -> str | None:
    dtype, width, capability = call.q.dtype, call.q.shape[-1], target.compute_capability
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, not {dtype}"
    if capability is not None and capability < 8:
        return f"it needs compute capability 8.0, and this GPU has {capability}"
    if width % 8 or width > (128 if capability is not None and capability < 9 else 256):
        return f"head_dim must be a multiple of 8 up to 128 (256 from Hopper on), not {width}"
    if call.backward and width > 128 and int(capability or 0) != 9:
        return f"its backward pass takes head_dim {width} on Hopper only"
    try:  # JAX checks that cuDNN is installed, and has limits of its own.
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call[:4])
        jax.eval_shape(lambda *arrays: forward(Call(*arrays), target), *shapes)
    except (RuntimeError, NotImplementedError) as error:
        return str(error).rstrip(".")
    return None


def caution(call: Call, target: Target) -> str | None:
    scoring, dtype = call.scoring, call.q.dtype
    if target.exported:
        return "JAX cannot export its custom call"
    if not _needs_dense_mask(call):
        return None
    if scoring.slopes is not None or (scoring.bias is not None and scoring.bias.dtype != dtype):
        return f"it would round the bias to {dtype}"
    if dtype == jnp.float16:
        return "a float16 mask cannot hide a key whose score is very large"
    entries = math.prod(jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(scoring))))
    if entries > 2 * SCORE_BUDGET * target.ways:  # They take two bytes each, and scores four.
        return "its dense mask would pass the memory budget"
    return None


class _Form:
    """One call, rearranged for cuDNN."""

    def __init__(self, call: Call) -> None:
        scoring, (batch, self.length, _, _), keys = call.scoring, call.q.shape, call.k.shape[1]
        dense = _needs_dense_mask(call)
        multiple = 128 if dense else 2  # With a mask and a length of 64 modulo 128, cuDNN 9.20 gives NaN gradients.
        self.queries, self.keys = round_up(self.length, multiple), round_up(keys, multiple)
        self.options: dict[str, Any] = {"scale": scoring.scale, "implementation": "cudnn"}
        self.query_order = self.key_order = self.real_keys = None
        self.sees_keys: Array | None = None  # [batch, T, heads], in the caller's order. None if every query does.
        self.shift: Array | float = 0.0  # What was taken off each query's scores.

        if _flag_says_causality(call):
            self.options["is_causal"] = True
            if not dense and scoring.window is not None and scoring.window < keys:
                self.options["local_window_size"] = (scoring.window - 1, 0)
        if dense:
            padded = pad_scoring(scoring, self.queries, self.keys)
            self._use_bias(padded, call.q.dtype) if scoring.has_offsets else self._use_mask(padded)
            return
        count = jnp.full((batch,), keys, jnp.int32)
        if scoring.valid is not None:
            valid = jnp.broadcast_to(scoring.valid[:, 0, 0], (batch, keys))
            count = valid.sum(axis=-1, dtype=jnp.int32)
            self.key_order = jnp.argsort(~valid, axis=-1, stable=True)
            self.query_order = self.key_order if scoring.causal else None
            self.real_keys = jnp.arange(keys) < count[:, None]
            self.sees_keys = valid[..., None] if scoring.causal else (count > 0)[:, None, None]
        if not scoring.causal and (scoring.valid is not None or self.keys != keys):  # Causality hides the tail.
            self.options["key_value_seq_lengths"] = jnp.maximum(count, 1)

    def _use_mask(self, scoring: Scoring) -> None:
        """Booleans, for which cuDNN makes no gradient as it does for a bias."""
        allowed = jnp.logical_and(jnp.ones((1, 1, self.queries, self.keys), bool), scoring.allowed())  # type: ignore
        sees_keys = allowed.any(axis=-1, keepdims=True)
        self.options["mask"] = allowed | ~sees_keys
        self.sees_keys = self._per_query(sees_keys)

    def _use_bias(self, scoring: Scoring, dtype: Any) -> None:
        scores = scoring.hide(scoring.scores(jnp.zeros((1, 1, self.queries, self.keys), jnp.float32)))
        peak = scores.max(axis=-1, keepdims=True)
        empty = peak == -jnp.inf
        peak = jnp.where(empty, 0, peak)
        # Each row's peak is moved to 0, where 16 bits are finest. cuDNN overflows near bfloat16's least value.
        floor = max(float(jnp.finfo(dtype).min), -(2.0**40))
        self.options["bias"] = jnp.where(empty, 0, jnp.maximum(scores - peak, floor)).astype(dtype)
        self.sees_keys, self.shift = self._per_query(~empty), self._per_query(peak)

    def _per_query(self, x: Array) -> Array:
        return x[:, :, : self.length, 0].mT

    def kernel(self, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(q, k, v, **self.options)

    def arrange_queries(self, x: Array) -> Array:
        return pad_axis(_reorder(self.fill_blind_rows(x, 0), self.query_order), 1, self.queries)

    def arrange_keys(self, x: Array) -> Array:
        x = _reorder(x, self.key_order)
        x = x if self.real_keys is None else jnp.where(self.real_keys[:, :, None, None], x, 0)
        return pad_axis(x, 1, self.keys)

    def arrange(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        return self.arrange_queries(q), self.arrange_keys(k), self.arrange_keys(v)

    def restore_queries(self, x: Array, fill: float) -> Array:
        order = None if self.query_order is None else jnp.argsort(self.query_order, axis=-1)
        return self.fill_blind_rows(_reorder(x[:, : self.length], order), fill)

    def fill_blind_rows(self, x: Array, fill: float) -> Array:
        return x if self.sees_keys is None else jnp.where(self.sees_keys[..., None], x, fill)


def _reorder(x: Array, order: Array | None) -> Array:
    return x if order is None else jax.vmap(lambda x, order: x.at[order].get(unique_indices=True))(x, order)


def forward(call: Call, target: Target) -> tuple[Array, Array]:
    form, (batch, _, heads, _) = _Form(call), call.q.shape
    out, logsumexp = fused.run(form.kernel, form.arrange(*call[:3]), (batch, heads, form.queries))
    return form.restore_queries(out, 0), form.restore_queries(logsumexp.mT[..., None], -jnp.inf)[..., 0] + form.shift


def backward(call: Call, target: Target, out: Array, logsumexp: Array, d_out: Array) -> tuple[Array, ...]:
    form, gain = _Form(call), _gain(call, d_out)
    qkv, restore = jax.vjp(form.arrange, *call[:3])
    d_out = form.arrange_queries(_times(d_out, gain))
    if call.scoring.has_offsets:  # A large shift has swallowed the logsumexp's last digits, so cuDNN makes it again.
        grads = jax.vjp(form.kernel, *qkv)[1](d_out)
    else:
        logsumexp = form.arrange_queries(logsumexp[..., None])[..., 0].mT
        grads = fused.pull_back(form.kernel, qkv, form.arrange_queries(out), logsumexp, d_out)
    return tuple(_times(x, None if gain is None else 1 / gain) for x in restore(grads))


def _gain(call: Call, d_out: Array) -> Array | None:
    """A power of two for each example that lifts a small float16 cotangent.

    cuDNN rounds weight · cotangent to float16, where it would vanish. The lift stops short of what the sum over all
    queries could overflow.
    """
    if d_out.dtype != jnp.float16:
        return None
    _, queries, heads, _ = call.q.shape
    ceiling = min(1.0, 2**14 / (queries * heads // call.k.shape[2]))
    _, exponent = jnp.frexp(jnp.abs(d_out).max(axis=(1, 2, 3), keepdims=True).astype(jnp.float32) / ceiling)
    return jnp.ldexp(jnp.float32(1), jnp.maximum(-exponent, 0))


def _times(x: Array, gain: Array | None) -> Array:
    return x if gain is None else (x.astype(jnp.float32) * gain).astype(x.dtype)


KERNEL = Kernel(
    "cudnn",
    forward,
    backward,
    supports=frozenset({"causality", "window", "padding", "packing", "pairs", "cache", "bias", "ALiBi"}),
    refusal=refusal,
    caution=caution,
    platform="cuda",
    needs=("ShardingContext",),
)
