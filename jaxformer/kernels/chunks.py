"""The recurrence of linear attention, a chunk of tokens at a time (Yang et al., 2024, "Gated Delta Networks").

Let D[i, j] be the decay from token j to a later token i, and γ[i] the decay from the chunk's start to token i. For a
chunk that starts from the state S:

    (I + β · (D ⊙ K Kᵀ)) U = β · (V − γ K S)       with the delta rule, and otherwise U = V
    out = γ Q S + ((D + I) ⊙ Q Kᵀ) U
    S ← γ[last] S + (D[last] K)ᵀ U                 where D[last, last] is 1

Here the heads of q and k are called groups, since each serves one or more heads of v.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import layouts
from jaxformer.inputs import masks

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
        return out.reshape(tokens.v.shape).astype(tokens.v.dtype), state
    if isinstance(length, int) and length <= CHUNK:
        chunk, count = 1 << (length - 1).bit_length(), 1
    else:
        chunk, count = CHUNK, CHUNKS_PER_STEP
    span = chunk * count

    def step(state: Array, start: Array) -> tuple[Array, Array]:
        def take(x: Array) -> Array:
            # XLA adds a gather's gradient in place. Scanning over the arrays would copy each, and pad it, both ways.
            at = x.at[:, start + jnp.arange(span, dtype=jnp.int32)]
            return at.get(mode="fill", fill_value=0, wrap_negative_indices=False)

        taken = _cleaned(jax.tree.map(take, tokens), jax.tree.map(take, valid), state.dtype)
        state, out = _chunks_in_turn(state, _in_chunks(taken, count))
        out = jnp.moveaxis(out, (0, 4), (1, 2)).reshape(taken.v.shape)
        return state, out.astype(tokens.v.dtype)

    starts = span * jnp.arange((length + span - 1) // span, dtype=jnp.int32)
    state, out = lax.scan(jax.checkpoint(step, prevent_cse=False), layouts.varying(state, tokens, valid), starts)
    out = jnp.moveaxis(out, 0, 1).reshape(rows, starts.shape[0] * span, *tokens.v.shape[2:])
    return lax.slice_in_dim(out, 0, length, axis=1), state


def _cleaned(tokens: Tokens, valid: Array | None, dtype: Any) -> Tokens:
    """With zeros at padding. Such a token leaves the state as it is, and its output is zero."""
    return jax.tree.map(lambda x: masks.zero_padding(x, valid).astype(dtype), tokens)


def _in_chunks(tokens: Tokens, count: int) -> Tokens:
    """Each as [chunks, rows, groups, heads of a group or 1, tokens of a chunk, width or 1]."""
    rows, length, groups, _ = tokens.k.shape

    def rearranged(x: Array) -> Array:
        width = x.shape[3] if x.ndim == 4 else 1
        x = x.reshape(rows, count, length // count, groups, x.shape[2] // groups, width)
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
