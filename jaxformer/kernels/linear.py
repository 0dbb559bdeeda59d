"""`linear_attention`, a chunk of tokens at a time (Yang et al., 2024, "Gated Delta Networks").

Let D[i, j] be the decay from token j to a later token i, and γ[i] the decay from the chunk's start to token i. For a
chunk that starts from the state S:

    (I + β · (D ⊙ K Kᵀ)) U = β · (V − γ K S)       with the delta rule, and otherwise U = V
    out = γ Q S + ((D + I) ⊙ Q Kᵀ) U
    S ← γ[last] S + (D[last] K)ᵀ U                 where D[last, last] is 1

Here the heads of q and k are called groups, since each serves one or more heads of v.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, layouts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.inputs import entry, masks
from jaxformer.inputs.masks import Mask

CHUNK = 32  # Longer chunks cost more arithmetic.
CHUNKS_PER_STEP = 2  # The backward pass keeps one state for each step, and recomputes the rest.
FORGET = -1e4  # A log decay whose exponential is exactly 0, in float64 too. Unlike -inf, it can be multiplied by 0.


class Tokens(NamedTuple):
    """The inputs. Each leads with [rows, length], until `_in_chunks` has rearranged it."""

    q: Array  # [groups, key_dim]
    k: Array  # [groups, key_dim]
    v: Array  # [heads, value_dim]
    log_decay: Array  # [heads]
    beta: Any  # [heads], or None.


def recur(tokens: Tokens, valid: Array | None, state: Array) -> tuple[Array, Array]:
    """The outputs, shaped like v, and the last state [rows, groups, heads of a group, key_dim, value_dim]."""
    rows, length = tokens.v.shape[:2]
    if length == 0:
        return tokens.v, state
    if length == 1:
        token = _in_chunks(_cleaned(tokens, valid, state.dtype), 1)
        state, out = _one_token(state, jax.tree.map(lambda x: x[0], token))
        return _reshaped(out, tokens.v.shape).astype(tokens.v.dtype), state
    if isinstance(length, int) and length <= CHUNK:
        chunk, count = 1 << (length - 1).bit_length(), 1
    else:
        chunk, count = CHUNK, CHUNKS_PER_STEP
    span = chunk * count

    def step(state: Array, start: Array) -> tuple[Array, Array]:
        def take(x: Array) -> Array:
            # XLA adds a gather's gradient in place. Scanning over the arrays would copy each, and pad it, both ways.
            at = x.at[:, start + jnp.arange(span, dtype=jnp.int32)]
            return at.get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=layouts.sharding((), x))

        taken = _cleaned(jax.tree.map(take, tokens), jax.tree.map(take, valid), state.dtype)
        state, out = _chunks_in_turn(state, _in_chunks(taken, count))
        out = _reshaped(jnp.moveaxis(out, (0, 4), (1, 2)), taken.v.shape)
        return state, out.astype(tokens.v.dtype)

    starts = span * jnp.arange((length + span - 1) // span, dtype=jnp.int32)
    state, out = lax.scan(jax.checkpoint(step, prevent_cse=False), layouts.varying(state, tokens, valid), starts)
    out = _reshaped(jnp.moveaxis(out, 0, 1), (rows, starts.shape[0] * span, *tokens.v.shape[2:]))
    return lax.slice_in_dim(out, 0, length, axis=1), state


def _reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """For a device's own share. Under a user's `vmap` over a split batch, JAX must be told that it is whole."""
    return jnp.reshape(x, shape, out_sharding=layouts.sharding((), x))


def _cleaned(tokens: Tokens, valid: Array | None, dtype: Any) -> Tokens:
    """With zeros at padding. Such a token leaves the state as it is, and its output is zero."""
    return jax.tree.map(lambda x: masks.zero_padding(x, valid).astype(dtype), tokens)


def _in_chunks(tokens: Tokens, count: int) -> Tokens:
    """Each as [chunks, rows, groups, heads of a group or 1, tokens of a chunk, width or 1]."""
    rows, length, groups, _ = tokens.k.shape

    def rearranged(x: Array) -> Array:
        width = x.shape[3] if x.ndim == 4 else 1
        x = _reshaped(x, (rows, count, length // count, groups, x.shape[2] // groups, width))
        return jnp.moveaxis(x, (1, 2), (0, 4))

    return jax.tree.map(rearranged, tokens)


def _one_token(state: Array, token: Tokens) -> tuple[Array, Array]:
    """A step of decoding, which is the recurrence as it is written."""
    q, k, v, log_decay, beta = token
    # With one q and k for several heads, a product would first copy the state into another order.
    q, k = (jnp.broadcast_to(x, (*v.shape[:-1], x.shape[-1])) for x in (q, k))
    state = jnp.exp(log_decay) * state
    u = v if beta is None else beta * (v - k @ state)
    state = state + k.mT * u
    return state, q @ state


def _chunks_in_turn(state: Array, chunks: Tokens) -> tuple[Array, Array]:
    """The equations at the top. What does not depend on the state is worked out for all the chunks at once."""
    q, k, v, log_decay, beta = chunks
    from_start, between = _decays(log_decay[..., 0])
    is_earlier = np.tri(q.shape[-2], k=-1, dtype=bool).reshape(1, 1, 1, 1, *between.shape[-2:])
    weights = between * (q @ k.mT)
    overlaps = None if beta is None else beta * jnp.where(is_earlier, between, 0) * (k @ k.mT)
    inverses = None if overlaps is None else _inverse(lax.stop_gradient(overlaps))
    k_at_end = between[..., -1, :, None] * k

    def one_chunk(state: Array, chunk: tuple[Any, ...]) -> tuple[Array, Array]:
        q, k, v, beta, from_start, weights, overlaps, inverse, k_at_end = chunk
        u = v if beta is None else _solve(overlaps, inverse, beta * (v - (from_start * k) @ state))
        out = (from_start * q) @ state + weights @ u
        return from_start[..., -1:, :] * state + k_at_end.mT @ u, out

    return lax.scan(one_chunk, state, (q, k, v, beta, from_start, weights, overlaps, inverses, k_at_end), unroll=True)


def _decays(log_decay: Array) -> tuple[Array, Array]:
    """γ [..., n, 1] and D + I [..., n, n], from the log decays [..., n].

    Each entry sums just the tokens that it spans. A difference of two running sums would lose a small decay that
    comes after a large one.
    """
    n = log_decay.shape[-1]
    token, later, earlier = np.ogrid[:n, :n, -1:n]  # An `earlier` of -1 is the chunk's start.
    is_spanned = jnp.asarray((earlier < token) & (token <= later), log_decay.dtype)
    decays = jnp.exp(jnp.tensordot(log_decay, is_spanned, 1, precision="highest"))
    is_seen = np.tri(n, dtype=bool).reshape(*[1] * (log_decay.ndim - 1), n, n)
    return decays[..., :1], jnp.where(is_seen, decays[..., 1:], 0)


def _solve(lower: Array, inverse: Array, right: Array) -> Array:
    """The u for which (I + lower) u = right. Derivatives of any order use `inverse`, and never go through it."""
    return lax.custom_linear_solve(
        lambda u: u + lower @ u, right, solve=lambda _, b: inverse @ b, transpose_solve=lambda _, b: inverse.mT @ b
    )


def _inverse(lower: Array) -> Array:
    """(I + lower)⁻¹, for strictly lower triangular matrices whose side is a power of two.

    It inverts the two blocks on the diagonal, and joins them. The power series is shorter to write, but its terms grow
    vast and cancel where keys are alike. A gradient through LAPACK's batched solver can hang XLA's CPU runtime.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    top, bottom = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_small_product(_small_product(bottom, lower[..., half:, :half]), top)
    return jnp.block([[top, jnp.zeros_like(corner)], [corner, bottom]])


def _small_product(a: Array, b: Array) -> Array:
    if a.shape[-1] <= 4:  # Starting a matmul would take longer than this.
        return (a[..., :, :, None] * b[..., None, :, :]).sum(axis=-2)
    return jnp.matmul(a, b, precision="highest")


@entry.compiled()
def linear_attention(
    q: Float[ArrayLike, "*batch length key_heads key_dim"],
    k: Float[ArrayLike, "*batch length key_heads key_dim"],
    v: Float[ArrayLike, "*batch length heads value_dim"],
    *,
    log_decay: Float[ArrayLike, "*batch length heads"] | None = None,
    beta: Float[ArrayLike, "*batch length heads"] | None = None,
    mask: Mask | None = None,
    state: Float[ArrayLike, "*batch heads key_dim value_dim"] | None = None,
) -> tuple[Float[Array, "*batch length heads value_dim"], Float[Array, "*batch heads key_dim value_dim"]]:
    r"""Compute causal linear attention, with an optional decay and an optional delta rule.

    Each head keeps a state matrix S, of shape `[key_dim, value_dim]`. At each token t, the state decays by the factor
    α, which is `exp(log_decay)`. The token then writes a vector u under its key, and reads with its query:

    $$
    S_t = \alpha_t S_{t-1} + k_t u_t^\top
    $$

    $$
    o_t = S_t^\top q_t
    $$

    Without `beta`, u is the value v. With `beta`, u follows the delta rule, which replaces what the state holds under
    the key instead of adding to it:

    $$
    u_t = \beta_t (v_t - \alpha_t S_{t-1}^\top k_t)
    $$

    With neither `log_decay` nor `beta`, this is the linear attention of Katharopoulos et al. (2020), without their
    normaliser. With `log_decay`, it is the recurrence of Mamba-2 (Dao and Gu, 2024). With both, it is that of Gated
    DeltaNet (Yang et al., 2024).

    It computes in at least float32, and its time and memory are linear in the length. Inside a part, call
    `site.linear_attention` instead, which supplies the mask and keeps the state in the cache.

    Args:
        q: The queries, `[*batch, length, key_heads, key_dim]`. They are not scaled or normalised for you.
        k: The keys, with the shape of `q`. They are not scaled or normalised either.
        v: The values, `[*batch, length, heads, value_dim]`. `heads` must be a multiple of `key_heads`. Each query and
            key head serves `heads // key_heads` consecutive value heads.
        log_decay: The log of the fraction of the state that is kept at each token, `[*batch, length, heads]`. 0 keeps
            all of it, and `-inf` forgets all of it. The default is no decay.
        beta: How much of the value stored under its key each token replaces, `[*batch, length, heads]`. The delta rule
            is stable while `beta` times the squared length of the key lies between 0 and 2.
        mask: A `Mask` with `valid`, `segments` or both. Padded tokens leave the state unchanged. Each packed sequence
            after the first in a row starts from a state of zeros.
        state: The state before each row's first real token, `[*batch, heads, key_dim, value_dim]`. Pass the state
            that an earlier call returned to continue from it. The default is zeros.

    Returns:
        A pair `(out, state)`. `out` has the shape and dtype of `v`, with zeros at padded tokens. `state` is the state
        after each row's last real token, `[*batch, heads, key_dim, value_dim]`, in at least float32.

    Raises:
        ValueError: If the shapes do not agree, or `mask` has `pairs`, a `rule` or `bidirectional`. A state that sums
            the earlier tokens cannot follow those.
        TypeError: If an array is not floating-point.

    Examples:
        Each token here writes 4 to the state, and half of the state is kept at each step.

        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> ones = jnp.ones((3, 1, 1))  # 3 tokens, and 1 head of width 1
        >>> log_decay = jnp.log(jnp.full((3, 1), 0.5))
        >>> out, state = jf.linear_attention(ones, ones, 4 * ones, log_decay=log_decay)
        >>> [round(value, 3) for value in out.ravel().tolist()]
        [4.0, 6.0, 7.0]
    """
    return run(q, k, v, log_decay, beta, mask, state)


def empty_state(k: Any, v: Any) -> Array:
    """Zeros [*batch, heads, key_dim, value_dim], laid out like the rows and heads of `v`."""
    k, v = checks.floats("k", k, "length", "heads", "key_dim"), checks.floats("v", v, "length", "heads", "value_dim")
    *rows, _, heads, _ = layouts.spec(v)
    zeros = jnp.zeros((*v.shape[:-3], v.shape[-2], k.shape[-1], v.shape[-1]), at_least_float32(v.dtype))
    return layouts.place(zeros, (*rows, heads), v)


@jax.jit
def run(q: Any, k: Any, v: Any, log_decay: Any, beta: Any, mask: Mask | None, state: Any) -> tuple[Array, Array]:
    q, k, v = _checked_vectors(q, k, v)
    v, mask = masks.poison_if_faulty(v, mask, v.ndim - 3), masks.read(mask, v.shape[:-2])
    if not mask.attention_only and any(field is not None for field in (mask.pairs, mask.rule, mask.bidirectional)):
        raise ValueError(
            "linear attention sums all earlier tokens into one state, so it cannot follow mask.pairs or mask.rule, "
            "nor mask.bidirectional. Use only mask.valid for padding and mask.segments for packing"
        )
    zeros = empty_state(k, v)
    state = zeros if state is None else _checked("state", state, zeros.shape, "heads, key_dim, value_dim")
    beta = None if beta is None else _checked("beta", beta, v.shape[:-1], "length, heads")
    if log_decay is None:
        log_decay = jnp.zeros_like(v[..., 0], zeros.dtype)
    log_decay = _checked("log_decay", log_decay, v.shape[:-1], "length, heads").astype(zeros.dtype)
    log_decay = jnp.maximum(masks.zero_padding(log_decay, mask.valid), FORGET)
    if mask.segments is not None:
        restarts = _restarts(mask, v.shape[:-2])[..., None]
        log_decay = jnp.where(layouts.like(restarts, log_decay), FORGET, log_decay)
    valid = None if mask.valid is None else jnp.broadcast_to(mask.valid, v.shape[:-2])

    # On a mesh, each device takes whole sequences of its own rows and heads.
    *rows, _, heads, _ = layouts.spec(v)
    if k.shape[-2] % layouts.ways(heads, v):
        heads = None
    tokens, by_heads = Tokens(q, k, v, log_decay, beta), (*rows, None, heads)
    tokens = jax.tree.map(lambda x: layouts.keep_whole(x, (len(rows) - x.ndim,)), tokens)
    state = state.astype(zeros.dtype).swapaxes(-2, -3)  # Its heads then lie where those of v do.
    out, state = layouts.per_device(_on_device, (tokens, state, valid), (by_heads, by_heads, tuple(rows)), by_heads)
    return layouts.like(out, v), layouts.like(state.swapaxes(-2, -3), zeros)


def _on_device(tokens: Tokens, state: Array, valid: Array | None) -> tuple[Array, Array]:
    """`chunks.recur`, with the batch axes as one."""
    *batch, _, heads, value_dim = (shape := tokens.v.shape)
    rows, (groups, key_dim) = math.prod(batch), tokens.k.shape[-2:]
    tokens, valid = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(batch) :]), (tokens, valid))
    state = _reshaped(state.swapaxes(-2, -3), (rows, groups, heads // groups, key_dim, value_dim))
    out, state = recur(tokens, valid, state)
    return out.reshape(shape), _reshaped(state, (*batch, heads, key_dim, value_dim)).swapaxes(-2, -3)


def _restarts(mask: Mask, shape: tuple[int, ...]) -> Array:
    """True at the first token of each packed sequence but a row's first."""
    return masks.starts_run(mask) & (masks.count_positions(Mask(mask.valid), shape) > 0)


def _checked_vectors(q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    q, k = checks.floats("q", q, "length", "heads", "key_dim"), checks.floats("k", k, "length", "heads", "key_dim")
    v = checks.floats("v", v, "length", "heads", "value_dim")
    if q.shape != k.shape:
        raise ValueError(f"q and k must have the same shape, got {q.shape} and {k.shape}")
    if v.shape[:-2] != k.shape[:-2] or not k.shape[-2] or v.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"v must have the batch axes and length of k, and a multiple of its heads; got k {k.shape} and v {v.shape}"
        )
    return q, k, v


def _checked(name: str, x: Any, shape: tuple[int, ...], axes: str) -> Array:
    x = checks.floats(name, x)
    if x.shape != shape:
        raise ValueError(f"{name} must have shape [*batch, {axes}] = {shape}, with the heads of v; got {x.shape}")
    return x
