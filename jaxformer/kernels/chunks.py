"""Linear attention, a chunk of tokens at a time (Yang et al., 2024, "Gated Delta Networks").

Let γ[i] be the decay from the chunk's start to token i, and ⟨X, K⟩[i, j] the product of x[i] with k[j], decayed from
token j to a later token i. For a chunk that starts from the state S:

    (I + ⟨E, K⟩) U = V − γ E S           E is `erase`. The delta rule has β K for E, and β V for V.
    out = γ Q S + ⟨Q, K⟩ U               Here j = i counts too.
    S ← γ[last] S + K̃ᵀ U                 K̃ is K, decayed to the chunk's end.

Here the heads of q and k are called groups, since each serves one or more heads of v.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import layouts
from jaxformer.inputs import masks
from jaxformer.kernels.tiles import pad_axis

CHUNK = 32  # Longer chunks cost more arithmetic.
CHUNKS_PER_STEP = 2  # The backward pass keeps one state for each step, and recomputes the rest.
RUNS_JOINED = 4  # At a time, with a decay for each channel.


class Tokens(NamedTuple):
    """The inputs. Each leads with [rows, length], until `_in_chunks` has rearranged it."""

    q: Any  # [groups, key_dim]
    k: Any  # [groups, key_dim]
    v: Any  # [heads, value_dim]
    log_decay: Any  # [heads] or [heads, key_dim]
    beta: Any  # [heads], or None.
    erase: Any  # [heads, key_dim], or None.


class _Decayed(NamedTuple):
    """The terms of a chunk's equations that do not depend on the state."""

    q: Array
    erase: Any  # E, or None. For the delta rule it is K, with no β yet.
    from_start: Any  # γ, or None if `q` and `erase` hold it already.
    k: Array  # K̃
    whole: Array  # γ[last], as a column.
    weights: Array  # ⟨Q, K⟩
    overlaps: Any  # ⟨E, K⟩, or None.


def recur(tokens: Tokens, valid: Array | None, state: Array) -> tuple[Array, Array]:
    """The outputs, shaped like v, and the last state [rows, groups, heads of a group, key_dim, value_dim]."""
    rows, length = tokens.v.shape[:2]
    if length == 0:
        return tokens.v, state
    if length == 1:
        token = _in_chunks(_cleaned(tokens, valid, state.dtype), 1)
        state, out = _one_token(state, jax.tree.map(lambda x: x[0], token))
        return reshaped(out, tokens.v.shape).astype(tokens.v.dtype), state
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
        out = reshaped(jnp.moveaxis(out, (0, 4), (1, 2)), taken.v.shape)
        return state, out.astype(tokens.v.dtype)

    starts = span * jnp.arange((length + span - 1) // span, dtype=jnp.int32)
    state, out = lax.scan(jax.checkpoint(step, prevent_cse=False), layouts.varying(state, tokens, valid), starts)
    out = reshaped(jnp.moveaxis(out, 0, 1), (rows, starts.shape[0] * span, *tokens.v.shape[2:]))
    return lax.slice_in_dim(out, 0, length, axis=1), state


def reshaped(x: Array, shape: tuple[int, ...]) -> Array:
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
        x = reshaped(x, (rows, count, length // count, groups, x.shape[2] // groups, width))
        return jnp.moveaxis(x, (1, 2), (0, 4))

    return jax.tree.map(rearranged, tokens)


def _erased(tokens: Tokens) -> Array | None:
    """The key under which each token reads what it will take out of the state."""
    return tokens.erase if tokens.beta is None else tokens.k


def _scaled(factor: Array | None, x: Array) -> Array:
    return x if factor is None else factor * x


def _one_token(state: Array, token: Tokens) -> tuple[Array, Array]:
    """A step of decoding, which is the recurrence as it is written."""
    # With one q and k for several heads, a product would first copy the state into another order.
    q, k = (jnp.broadcast_to(x, (*token.v.shape[:-1], x.shape[-1])) for x in (token.q, token.k))
    state, erase = jnp.exp(token.log_decay).mT * state, _erased(token._replace(k=k))
    u = token.v if erase is None else _scaled(token.beta, token.v - erase @ state)
    state = state + k.mT * u
    return state, q @ state


def _chunks_in_turn(state: Array, chunks: Tokens) -> tuple[Array, Array]:
    """The equations at the top. What does not depend on the state is worked out for all the chunks at once."""
    decay = _decayed_by_head if chunks.log_decay.shape[-1] == 1 else _decayed_by_channel
    decayed, inverses = decay(chunks), None
    if decayed.overlaps is not None:
        inverses = _inverse(lax.stop_gradient(decayed.overlaps))

    def one_chunk(state: Array, chunk: tuple[_Decayed, Array, Any, Any]) -> tuple[Array, Array]:
        decayed, u, beta, inverse = chunk
        if decayed.erase is not None:
            held = _scaled(decayed.from_start, decayed.erase) @ state
            u = _solve(decayed.overlaps, inverse, _scaled(beta, u - held))
        out = _scaled(decayed.from_start, decayed.q) @ state + decayed.weights @ u
        return decayed.whole * state + decayed.k.mT @ u, out

    return lax.scan(one_chunk, state, (decayed, chunks.v, chunks.beta, inverses), unroll=True)


def _decayed_by_head(chunks: Tokens) -> _Decayed:
    """With one decay for all channels, it is a factor on each plain product."""
    q, k, erase = chunks.q, chunks.k, _erased(chunks)
    from_start, between = _decays(chunks.log_decay[..., 0])
    is_earlier = np.tri(q.shape[-2], k=-1, dtype=bool).reshape(1, 1, 1, 1, *between.shape[-2:])
    return _Decayed(
        q=q,
        erase=erase,
        from_start=from_start,
        k=between[..., -1, :, None] * k,
        whole=from_start[..., -1:, :],
        weights=between * (q @ k.mT),
        overlaps=None if erase is None else _scaled(chunks.beta, jnp.where(is_earlier, between, 0)) * (erase @ k.mT),
    )


def _decayed_by_channel(chunks: Tokens) -> _Decayed:
    """With a decay for each channel, it lies inside each product's sum.

    It cannot be split as q · γ and k / γ, which overflows. So each token starts as a run of its own, and neighbouring
    runs are joined until one is the chunk. That only ever multiplies by decays.
    """
    *leading, n, width = (log_decay := chunks.log_decay).shape
    q, k = (jnp.broadcast_to(x, log_decay.shape) for x in (chunks.q, chunks.k))
    erase = _erased(chunks)
    readers = [x * jnp.exp(log_decay) for x in (q, erase) if x is not None]
    # Before JAX 0.12, a CPU crashes on arrays with too many axes. A mesh can still split the rows and the groups.
    # With an axis of size 1 among them, the whole gradient would take nearly twice as long.
    tokens = *(size for size in leading[:2] if size != 1), math.prod(leading[2:]) * n
    runs = _Runs(
        readers=reshaped(jnp.stack(readers, axis=-2), (*tokens, len(readers), width)),
        keys=reshaped(k, (*tokens, 1, width)),
        log_decay=reshaped(log_decay, (*tokens, 1, width)),
        products=jnp.zeros((*tokens, len(readers), 1), k.dtype),
    )
    while (length := runs.keys.shape[-2]) < n:
        runs = _joined(runs, min(RUNS_JOINED, n // length))

    decayed_q, *decayed_erase = jnp.unstack(reshaped(runs.readers, (*leading, n, len(readers), width)), axis=-2)
    weights, *overlaps = jnp.unstack(reshaped(runs.products, (*leading, n, len(readers), n)), axis=-2)
    is_own = np.eye(n, dtype=bool).reshape(*[1] * len(leading), n, n)
    return _Decayed(
        q=decayed_q,
        from_start=None,
        erase=None if erase is None else decayed_erase[0],
        k=reshaped(runs.keys, k.shape),
        whole=reshaped(jnp.exp(runs.log_decay), (*leading, width, 1)),
        weights=jnp.where(is_own, (q * k).sum(axis=-1, keepdims=True), weights),
        overlaps=None if erase is None else _scaled(chunks.beta, overlaps[0]),
    )


class _Runs(NamedTuple):
    """Runs of n consecutive tokens. Each token has r readers: its q, and its `erase` if it has one."""

    readers: Array  # [..., runs, n · r, key_dim], decayed from the run's start.
    keys: Array  # [..., runs, n, key_dim], decayed to the run's end.
    log_decay: Array  # [..., runs, 1, key_dim], over the whole run.
    products: Array  # [..., runs, n · r, n], of each reader with the earlier keys of its run.


def _joined(runs: _Runs, count: int) -> _Runs:
    """Each `count` consecutive runs as one."""

    def side_by_side(x: Array) -> Array:
        return reshaped(x, (*x.shape[:-3], x.shape[-3] // count, count, *x.shape[-2:]))

    arrays = (runs.readers, runs.keys, jnp.exp(runs.log_decay), runs.products)
    own_readers, own_keys, decays, own_products = (jnp.unstack(side_by_side(x), axis=-3) for x in arrays)
    readers, keys, decay_so_far, products = [own_readers[0]], own_keys[0], decays[0], [own_products[0]]
    for run in range(1, count):
        products.append(jnp.concatenate([own_readers[run] @ keys.mT, own_products[run]], axis=-1))
        readers.append(own_readers[run] * decay_so_far)
        keys = jnp.concatenate([keys * decays[run], own_keys[run]], axis=-2)
        decay_so_far *= decays[run]
    products = [pad_axis(x, -1, keys.shape[-2]) for x in products]
    log_decay = side_by_side(runs.log_decay).sum(axis=-3)
    return _Runs(jnp.concatenate(readers, axis=-2), keys, log_decay, jnp.concatenate(products, axis=-2))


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
