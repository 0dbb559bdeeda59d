"""NVIDIA's fused attention, through `jax.nn.dot_product_attention`, with its quirks papered over.

cuDNN aligns causality top-left, has only causal windows, wants even lengths, takes padding only on the right, and
leaves rubbish in rows that see nothing. JAX gives it only queries, keys and values of one width, a multiple of 8, so
they are padded to that with zeros. A call goes to it in one of three forms:

- as it is, when cuDNN's own causal flag and window say everything;
- compacted, when padding is all that is left: real tokens are moved to the front of each row;
- with a dense mask or bias. The causal flag stays on beside it where it can, since only the flag skips tiles.

cuDNN takes no cotangent for the logsumexp, which sinks need. But its backward pass computes

    d_scores = weights · (d_out Vᵀ - d_out · out)

from the `out` that it is given, and that cotangent only adds to the bracket. So it is given another `out`.

JAX asks cuDNN for the gradient of any bias, which takes memory for every score. It asks for none for a boolean mask,
though it turns that into a bias too. So the backward pass is traced with a mask, and then given the real bias.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core.dtypes import widened
from jaxformer.kernels.backends import fused
from jaxformer.kernels.protocol import SCORE_BUDGET, Call, Kernel, Target
from jaxformer.kernels.scoring import Scoring
from jaxformer.kernels.tiles import pad_axis, pad_scoring, round_up, whole

OLDEST_JAX_WITHOUT_MASK_GRADIENTS = (0, 11, 1)


def _width(call: Call) -> int:
    return round_up(max(call.q.shape[-1], call.v.shape[-1]), 8)


def _flag_says_causality(call: Call) -> bool:
    return call.scoring.causal and call.q.shape[1] == call.k.shape[1] and not call.scoring.cached


def _window_hides_keys(call: Call) -> bool:
    """Whether there is a window, and a query may be as far from a key as that. A cache's slots may be any."""
    window = call.scoring.window
    return window is not None and (call.scoring.cached or window < max(call.q.shape[1], call.k.shape[1]))


def _needs_dense_mask(call: Call) -> bool:
    scoring = call.scoring
    if scoring.features() - {"causality", "window", "padding", "a window over padding"}:
        return True
    if _window_hides_keys(call) and not scoring.causal:
        return True
    keeps_padded_queries = scoring.valid is not None and not scoring.ignores_padded_queries
    return scoring.causal and (keeps_padded_queries or not _flag_says_causality(call))


def refusal(call: Call, target: Target) -> str | None:
    dtype, width, capability = call.q.dtype, _width(call), target.compute_capability
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, not {dtype}"
    if capability is not None and capability < 8:
        return f"it needs compute capability 8.0, and this GPU has {capability}"
    if width > (128 if capability is not None and capability < 9 else 256):
        return f"it takes keys and values up to 128 wide (256 from Hopper on), not {width}"
    if call.backward and width > 128 and int(capability or 0) != 9:
        return "its backward pass takes keys or values over 128 wide on Hopper only"
    try:  # JAX checks that cuDNN is installed, and has limits of its own.
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call[:4])
        jax.eval_shape(lambda *arrays: forward(Call(*arrays), target), *shapes)
        if call.through_logsumexp or (call.backward and call.scoring.has_offsets):
            jax.eval_shape(lambda *arrays: _check_saved_arrays_can_be_replaced(Call(*arrays)), *shapes)
    except (RuntimeError, NotImplementedError) as error:
        return str(error).rstrip(".")
    return None


def _check_saved_arrays_can_be_replaced(call: Call) -> None:
    form = _Form(call)
    out, pullback = jax.vjp(form.kernel_for_gradients, *form.arrange(*call[:3]))
    if not any(leaf is out for leaf in jax.tree.leaves(pullback)):
        raise NotImplementedError(f"JAX {jax.__version__} keeps its output in an unknown form")
    if form.bias is not None and fused.find(pullback, form.bias.shape, form.bias.dtype) is None:
        raise NotImplementedError(f"JAX {jax.__version__} keeps its mask in an unknown form")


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
        return "its dense mask would exceed the memory budget"
    if call.backward and jax.__version_info__ < OLDEST_JAX_WITHOUT_MASK_GRADIENTS:
        gradient_entries = math.prod(whole(call))
        if gradient_entries > 8 * SCORE_BUDGET * target.ways:  # Up to here, tiles would take as much memory.
            return f"JAX {jax.__version__} would make a gradient for its dense mask, beyond the memory budget"
    return None


class _Form:
    """One call, rearranged for cuDNN."""

    def __init__(self, call: Call) -> None:
        scoring, (batch, self.length, _, _), keys = call.scoring, call.q.shape, call.k.shape[1]
        dense = _needs_dense_mask(call)
        multiple = 128 if dense else 2  # With a mask and a length of 64 modulo 128, cuDNN 9.20 gives NaN gradients.
        self.queries, self.keys = round_up(self.length, multiple), round_up(keys, multiple)
        self.width = _width(call)
        self.options: dict[str, Any] = {"scale": scoring.scale, "implementation": "cudnn"}
        self.query_order = self.key_order = self.real_keys = None
        self.sees_keys: Array | None = None  # [batch, T, heads], in the caller's order. None if every query does.
        self.bias: Array | None = None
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
        self.bias = jnp.where(empty, 0, jnp.maximum(scores - peak, floor)).astype(dtype)
        self.sees_keys, self.shift = self._per_query(~empty), self._per_query(peak)

    def _per_query(self, x: Array) -> Array:
        return x[:, :, : self.length, 0].mT

    def kernel(self, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(q, k, v, bias=self.bias, **self.options)

    def kernel_for_gradients(self, q: Array, k: Array, v: Array) -> Array:
        """The kernel, with a mask that holds the place of any bias."""
        if self.bias is None:
            return self.kernel(q, k, v)
        return jax.nn.dot_product_attention(q, k, v, mask=jnp.ones(self.bias.shape, bool), **self.options)

    def pad_width(self, x: Array) -> Array:
        return pad_axis(x, 3, self.width)

    def arrange_queries(self, x: Array) -> Array:
        return pad_axis(_reorder(self.fill_blind_rows(x, 0), self.query_order), 1, self.queries)

    def arrange_keys(self, x: Array) -> Array:
        x = _reorder(x, self.key_order)
        x = x if self.real_keys is None else jnp.where(self.real_keys[:, :, None, None], x, 0)
        return pad_axis(x, 1, self.keys)

    def arrange(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        q, k, v = map(self.pad_width, (q, k, v))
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
    out = out[..., : call.v.shape[-1]]
    return form.restore_queries(out, 0), form.restore_queries(logsumexp.mT[..., None], -jnp.inf)[..., 0] + form.shift


def backward(
    call: Call, target: Target, out: Array, logsumexp: Array, d_out: Array, d_logsumexp: Array | None = None
) -> tuple[Array, ...]:
    form = _Form(call)
    qkv, restore = jax.vjp(form.arrange, *call[:3])
    out, d_out = form.pad_width(out), form.pad_width(d_out)
    if call.scoring.has_offsets:  # A large shift has swallowed the logsumexp's last digits, so cuDNN makes it again.
        out, logsumexp = fused.run(form.kernel, qkv, (len(out), out.shape[2], form.queries))
    else:
        out, logsumexp = form.arrange_queries(out), form.arrange_queries(logsumexp[..., None])[..., 0].mT

    def pull_back(v: Array, out: Array, d_out: Array) -> tuple[Array, ...]:
        gain = _gain(call, d_out)
        d_out = _times(d_out, gain).astype(v.dtype)
        grads = fused.pull_back(form.kernel_for_gradients, (*qkv[:2], v), out, logsumexp, d_out, form.bias)
        return tuple(_times(x, None if gain is None else 1 / gain) for x in grads)

    v, d_out = qkv[2], form.arrange_queries(d_out)
    if d_logsumexp is None:
        return restore(pull_back(v, out, d_out))
    d_logsumexp = form.arrange_queries(d_logsumexp[..., None])
    if out.dtype == jnp.bfloat16:
        dq, dk, dv = pull_back(v, *_folded_in(d_logsumexp, out, d_out))
        reaches_v = d_out.any(axis=(1, 2, 3), keepdims=True)  # A loss on the logsumexp alone does not.
        return restore((dq, dk, jnp.where(reaches_v, dv, 0)))

    # float16 lacks the range for that. So there is a second pass, in which the bracket is just the cotangent.
    dq, dk, dv = pull_back(v, out, d_out)
    more_dq, more_dk, _ = pull_back(jnp.zeros_like(v), jnp.full_like(out, -1), form.pad_width(d_logsumexp))
    return restore((dq + more_dq, dk + more_dk, dv))


def _folded_in(d_logsumexp: Array, out: Array, d_out: Array) -> tuple[Array, Array]:
    """An `out` and a `d_out` whose product is less by `d_logsumexp` [batch, T, heads, 1].

    `out` moves along `d_out`. Where that is next to nothing, it first becomes 2⁻⁴⁰ of `d_logsumexp`.
    """
    least = (jnp.abs(d_logsumexp) * 2.0**-40).astype(d_out.dtype)
    peak = jnp.abs(d_out).max(axis=-1, keepdims=True)
    d_out = jnp.where(peak < least, least, d_out)
    peak = widened(jnp.maximum(peak, least))
    peak = jnp.where(peak == 0, 1, peak)
    direction = widened(d_out) / peak  # Its square can neither overflow nor vanish.
    length_squared = jnp.maximum(jnp.square(direction).sum(axis=-1, keepdims=True), 1)
    return (widened(out) - direction * (d_logsumexp / peak / length_squared)).astype(out.dtype), d_out


def _gain(call: Call, d_out: Array) -> Array | None:
    """A power of two for each example that lifts a small float16 cotangent.

    cuDNN rounds weight · cotangent to float16, where it would vanish. The lift stops short of what the sum over all
    queries could overflow. The logsumexp's cotangent comes in float32, and may have to be lowered too.
    """
    if call.q.dtype != jnp.float16:
        return None
    _, queries, heads, _ = call.q.shape
    ceiling = min(1.0, 2**14 / (queries * heads // call.k.shape[2]))
    _, exponent = jnp.frexp(jnp.abs(d_out).max(axis=(1, 2, 3), keepdims=True).astype(jnp.float32) / ceiling)
    return jnp.ldexp(jnp.float32(1), jnp.maximum(-exponent, 0) if d_out.dtype == jnp.float16 else -exponent)


def _times(x: Array, gain: Array | None) -> Array:
    return x if gain is None else (x.astype(jnp.float32) * gain).astype(x.dtype)


KERNEL = Kernel(
    "cudnn",
    forward,
    backward,
    supports=frozenset(
        {
            "causality",
            "window",
            "padding",
            "a window over padding",
            "packing",
            "pairs",
            "cache",
            "bias",
            "ALiBi",
            "gradients through the logsumexp",
            "values whose width is not head_dim",
        }
    ),
    refusal=refusal,
    caution=caution,
    platform="cuda",
    needs=("ShardingContext",),
)
