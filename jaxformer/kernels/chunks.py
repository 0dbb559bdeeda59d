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

from jaxformer import masks
from jaxformer.sharding import layouts

CHUNK = 32  # Longer chunks cost more arithmetic.
CHUNKS_PER_STEP = 2  # The backward pass keeps one state for each step, and recomputes the rest.
FORGET = -1e4  # A log decay whose exponential is exactly 0, in float64 too. Unlike -inf, it can be multiplied by 0.


class Tokens(NamedTuple):
    """The inputs. Each leads with [rows, length], until `_in_chunks` has rearranged it."""

    q: Array  # [groups, key_dim]
    k: Array  # [groups, key_dim]
    v: Array  # [groups, heads of a group, value_dim]
    log_decay: Array  # [groups, heads of a group]
    beta: Any  # As `log_decay`, or None.


def recur(tokens: Tokens, valid: Array | None, state: Array) -> tuple[Array, Array]:
    """The outputs, shaped like v, and the last state [rows, groups, heads of a group, key_dim, value_dim]."""
    rows, length = tokens.v.shape[:2]
    if length == 0:
        return tokens.v, state
    if length == 1:
        token = jax.tree.map(lambda x: masks.zero_padding(x, valid)[:, 0].astype(state.dtype), tokens)
        state, out = _one_token(state, token)
        return out[:, None].astype(tokens.v.dtype), state
    if isinstance(length, int) and length <= CHUNK:
        chunk, count = 1 << (length - 1).bit_length(), 1
    else:
        chunk, count = CHUNK, CHUNKS_PER_STEP
    span = chunk * count

    def step(state: Array, start: Array) -> tuple[Array, Array]:
        def take(x: Array) -> Array:
            # XLA adds a gather's gradient in place. Scanning over the arrays would copy each, and pad it, both ways.
            at = x.at[:, start + jnp.arange(span, dtype=jnp.int32)]
            return at.get(mode="fill", fill_value=0, unique_indices=True, wrap_negative_indices=False)

        is_real = None if valid is None else take(valid)
        taken = jax.tree.map(lambda x: masks.zero_padding(take(x), is_real).astype(state.dtype), tokens)
        state, out = _chunks_in_turn(state, _in_chunks(taken, count))
        out = jnp.moveaxis(out, (0, 4), (1, 2)).reshape(taken.v.shape)
        return state, out.astype(tokens.v.dtype)

    starts = span * jnp.arange((length + span - 1) // span, dtype=jnp.int32)
    state, out = lax.scan(jax.checkpoint(step, prevent_cse=False), layouts.varying(state, tokens, valid), starts)
    out = jnp.moveaxis(out, 0, 1).reshape(rows, starts.shape[0] * span, *tokens.v.shape[2:])
    return lax.slice_in_dim(out, 0, length, axis=1), state


def _one_token(state: Array, token: Tokens) -> tuple[Array, Array]:
    """A step of decoding, which is the recurrence as it is written."""
    state, u = jnp.exp(token.log_decay)[..., None, None] * state, token.v
    if token.beta is not None:
        u = token.beta[..., None] * (token.v - jnp.einsum("bgk,bghkv->bghv", token.k, state))
    state = state + token.k[:, :, None, :, None] * u[..., None, :]
    return state, jnp.einsum("bgk,bghkv->bghv", token.q, state)


def _in_chunks(tokens: Tokens, count: int) -> Tokens:
    """Each as [chunks, rows, groups, heads of a group or 1, tokens of a chunk, width or 1]."""

    def rearranged(x: Array) -> Array:
        x = x.reshape(x.shape[0], count, x.shape[1] // count, *x.shape[2:])
        return jnp.moveaxis(x, (1, 2), (0, 4))

    q, k, v, log_decay, beta = tokens
    beta = None if beta is None else beta[..., None]
    return jax.tree.map(rearranged, Tokens(q[..., None, :], k[..., None, :], v, log_decay[..., None], beta))


def _chunks_in_turn(state: Array, chunks: Tokens) -> tuple[Array, Array]:
    """The equations at the top. What does not depend on the state is worked out for all the chunks at once."""
    q, k, v, log_decay, beta = chunks
    from_start, between = _decays(log_decay[..., 0])
    is_earlier = np.tri(q.shape[-2], k=-1, dtype=bool).reshape(1, 1, 1, 1, *between.shape[-2:])
    weights = between * (q @ k.mT)
    if beta is not None:
        overlaps = beta * jnp.where(is_earlier, between, 0) * (k @ k.mT)
        inverses = _inverse(lax.stop_gradient(overlaps))
    q_decayed, k_decayed, k_at_end = from_start * q, from_start * k, between[..., -1, :, None] * k

    outputs = []
    for chunk in range(len(v)):
        u = v[chunk]
        if beta is not None:
            u = _solve(overlaps[chunk], inverses[chunk], beta[chunk] * (u - k_decayed[chunk] @ state))
        outputs.append(q_decayed[chunk] @ state + weights[chunk] @ u)
        state = from_start[chunk, ..., -1:, :] * state + k_at_end[chunk].mT @ u
    return state, jnp.stack(outputs)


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
