"""`linear_attention`: its checks, masks and layouts. `chunks` does the arithmetic."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, counting, layouts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.inputs import entry, masks
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.chunks import Tokens, recur, reshaped

FORGET = -1e4  # A log decay whose exponential is exactly 0, in float64 too. Unlike -inf, it can be multiplied by 0.
MOST_WRITES = 64


@entry.compiled()
def linear_attention(
    q: Float[ArrayLike, "*batch length key_heads key_dim"],
    k: Float[ArrayLike, "..."],
    v: Float[ArrayLike, "..."],
    *,
    log_decay: Float[ArrayLike, "..."] | None = None,
    beta: Float[ArrayLike, "..."] | None = None,
    erase: Float[ArrayLike, "..."] | None = None,
    mask: Mask | None = None,
    state: Float[ArrayLike, "*batch heads key_dim value_dim"] | None = None,
) -> tuple[Float[Array, "*batch length heads value_dim"], Float[Array, "*batch heads key_dim value_dim"]]:
    r"""Compute causal linear attention, with an optional decay and an optional delta rule.

    Each head keeps a state matrix S, of shape `[key_dim, value_dim]`. At each token, the state decays by the factor α,
    which is `exp(log_decay)`. The token then writes a vector u under its key, and reads with its query:

    $$
    S \leftarrow \alpha \odot S, \qquad S \leftarrow S + k u^\top, \qquad o = S^\top q
    $$

    By default, u is the value v. With `beta`, u follows the delta rule, which replaces what the state holds under the
    key instead of adding to it. With `erase` instead, the token takes out what the state holds under another key, e:

    $$
    u = \beta (v - S^\top k) \qquad \text{or} \qquad u = v - S^\top e
    $$

    A token can also make up to 64 writes, one after another, between its decay and its read. Then `k`, `v`, `beta` and
    `erase` have one more axis, after the length.

    | Arguments | Recurrence |
    |---|---|
    | None | Linear attention (Katharopoulos et al., 2020), without its normaliser |
    | A decay for each head | Mamba-2 (Dao and Gu, 2024). With `beta`, Gated DeltaNet (Yang et al., 2024). |
    | A decay for each channel | GLA (Yang et al., 2023). With `beta`, KDA (Kimi Team, 2025). |
    | Several writes, and `beta` | DeltaProduct (Siems et al., 2025) |
    | Two writes, `erase` and a decay for each channel | RWKV-7 (Peng et al., 2025) |

    It computes in at least float32, and its time and memory are linear in the length. Inside a part, call
    `site.linear_attention` instead, which supplies the mask and keeps the state in the cache.

    Args:
        q: The queries, `[*batch, length, key_heads, key_dim]`. They are not scaled or normalised for you.
        k: The keys, with the shape of `q`, or `[*batch, length, writes, key_heads, key_dim]`. They are not scaled or
            normalised either.
        v: The values, `[*batch, length, heads, value_dim]`. `heads` must be a multiple of `key_heads`. Each query and
            key head serves `heads // key_heads` consecutive value heads.
        log_decay: The log of the fraction of the state that is kept at each token. It is `[*batch, length, heads]`, or
            `[*batch, length, heads, key_dim]` for a decay in each row of S. 0 keeps all of the state, and `-inf`
            forgets all of it. The default is no decay.
        beta: How much of the value stored under its key each write replaces, `[*batch, length, heads]`. The delta rule
            is stable while `beta` times the squared length of the key lies between 0 and 2.
        erase: The key whose stored value each write subtracts from its own, `[*batch, length, heads, key_dim]`. It
            reads the state after the decay. To read it before, as RWKV-7 does, divide `erase` by the decay.
        mask: A `Mask` with `valid`, `segments` or both. Padded tokens leave the state unchanged. Each packed sequence
            after the first in a row starts from a state of zeros.
        state: The state before each row's first real token, `[*batch, heads, key_dim, value_dim]`. Pass the state
            that an earlier call returned to continue from it. The default is zeros.

    Returns:
        A pair `(out, state)`. `out` is `[*batch, length, heads, value_dim]`, in the dtype of `v`, with zeros at padded
        tokens. `state` is the state after each row's last real token, `[*batch, heads, key_dim, value_dim]`, in at
        least float32.

    Raises:
        ValueError: If the shapes do not agree, if both `beta` and `erase` are given, or if `mask` has `pairs`, a `rule`
            or `bidirectional`. A state that sums the earlier tokens cannot follow those.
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
    return run(Tokens(q, k, v, log_decay, beta, erase), mask, state)


def checked(tokens: Tokens) -> Tokens:
    """`tokens` as arrays whose shapes agree."""
    q = checks.floats("q", tokens.q, "length", "heads", "key_dim")
    k = checks.floats("k", tokens.k, "length", "heads", "key_dim")
    v = checks.floats("v", tokens.v, "length", "heads", "value_dim")
    writes = k.shape[-3:-2] if k.ndim > q.ndim else ()
    if k.shape != (*q.shape[:-2], *writes, *q.shape[-2:]):
        raise ValueError(
            f"q and k must have the same shape, but that k may have an axis of writes after the length; "
            f"got {q.shape} and {k.shape}"
        )
    if writes:
        checks.positive_int("the number of writes for each token", writes[0], MOST_WRITES)
    if v.shape[:-2] != k.shape[:-2] or not k.shape[-2] or v.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"v must have the leading axes of k, and a multiple of its heads; got k {k.shape} and v {v.shape}"
        )
    if tokens.beta is not None and tokens.erase is not None:
        raise ValueError("give beta or erase, not both. To scale a write that erases, multiply its v and its erase")

    by_head, by_write = (*q.shape[:-2], v.shape[-2]), "length, writes, heads" if writes else "length, heads"
    decays = {"length, heads": by_head, "length, heads, key_dim": (*by_head, k.shape[-1])}
    log_decay = _with_shape("log_decay", tokens.log_decay, decays)
    beta = _with_shape("beta", tokens.beta, {by_write: v.shape[:-1]})
    erase = _with_shape("erase", tokens.erase, {f"{by_write}, key_dim": (*v.shape[:-1], k.shape[-1])})
    return Tokens(q, k, v, log_decay, beta, erase)


def _with_shape(name: str, x: Any, shapes: dict[str, tuple[int, ...]]) -> Any:
    x = None if x is None else checks.floats(name, x)
    if x is not None and x.shape not in shapes.values():
        allowed = " or ".join(f"[*batch, {axes}] = {shape}" for axes, shape in shapes.items())
        raise ValueError(f"{name} must have shape {allowed}, with the heads of v; got {x.shape}")
    return x


def empty_state(tokens: Tokens) -> Array:
    """Zeros [*batch, heads, key_dim, value_dim] for checked tokens, laid out like the rows and heads of v."""
    q, v = tokens.q, tokens.v
    zeros = jnp.zeros((*q.shape[:-3], v.shape[-2], q.shape[-1], v.shape[-1]), at_least_float32(v.dtype))
    return layouts.place(zeros, (*layouts.spec(v)[: q.ndim - 3], layouts.spec(v)[-2]), v)


@jax.jit
def run(tokens: Tokens, mask: Mask | None, state: Any) -> tuple[Array, Array]:
    tokens = checked(tokens)
    shape, zeros = tokens.q.shape[:-2], empty_state(tokens)
    v, mask = masks.poison_if_faulty(tokens.v, mask, len(shape) - 1), masks.read(mask, shape)
    if not mask.attention_only and any(field is not None for field in (mask.pairs, mask.rule, mask.bidirectional)):
        raise ValueError(
            "linear attention sums all earlier tokens into one state, so it cannot follow mask.pairs or mask.rule, "
            "nor mask.bidirectional. Use only mask.valid for padding and mask.segments for packing"
        )
    state = zeros if state is None else _with_shape("state", state, {"heads, key_dim, value_dim": zeros.shape})
    tokens = tokens._replace(v=v, log_decay=_log_decay(tokens, mask, zeros.dtype))
    valid = None if mask.valid is None else jnp.broadcast_to(mask.valid, shape)

    # On a mesh, each device takes whole sequences of its own rows and heads.
    (*rows, length), heads = layouts.spec(v)[: len(shape)], layouts.spec(v)[-2]
    if tokens.k.shape[-2] % layouts.ways(heads, v):
        heads = None
    by_heads = (*rows, None, heads)
    of_writes = (*rows, None, None, heads) if v.ndim > tokens.q.ndim else by_heads
    tokens = jax.tree.map(lambda x: layouts.keep_whole(x, (len(rows) - x.ndim,)), tokens)
    state = state.astype(zeros.dtype).swapaxes(-2, -3)  # Its heads then lie where those of q do.
    splits = (by_heads, of_writes, of_writes, by_heads, of_writes, of_writes, by_heads, tuple(rows))
    out, state = layouts.per_device(_on_device, (*tokens, state, valid), splits, by_heads)
    return layouts.place(out, (*rows, length, *layouts.spec(v)[-2:]), v), layouts.like(state.swapaxes(-2, -3), zeros)


def _log_decay(tokens: Tokens, mask: Mask, dtype: Any) -> Array:
    """It is finite, is 0 at padding, and forgets everything where a packed sequence starts."""
    shape = tokens.q.shape[:-2]
    if tokens.log_decay is None:
        log_decay = layouts.place(jnp.zeros((*shape, tokens.v.shape[-2]), dtype), layouts.spec(tokens.q)[:-2], tokens.q)
    else:
        log_decay = jnp.maximum(masks.zero_padding(tokens.log_decay.astype(dtype), mask.valid), FORGET)
    if mask.segments is None:
        return log_decay
    restarts = masks.starts_run(mask) & (masks.count_positions(Mask(mask.valid), shape) > 0)
    return masks.fill_padding(log_decay, ~restarts, FORGET)


def _on_device(*arrays: Any) -> tuple[Array, Array]:
    """`chunks.recur`, with the batch axes as one. It takes the fields of `Tokens`, the state and `valid`."""
    tokens, state, valid = Tokens(*arrays[:-2]), *arrays[-2:]
    (*batch, length, groups, key_dim), (heads, value_dim) = tokens.q.shape, tokens.v.shape[-2:]
    rows = math.prod(batch)
    tokens, valid = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(batch) :]), (tokens, valid))
    if counting.IS_ON.value:  # Each token reads the state once. Each write adds to it, and may read it first.
        writes = tokens.v.shape[2] if tokens.v.ndim > tokens.q.ndim else 1
        products = 1 + writes * (1 if tokens.beta is None and tokens.erase is None else 2)
        shape = (*batch, length, heads, value_dim)
        return counting.stand_in(products * key_dim * math.prod(shape), tokens, shape, tokens.v.dtype), state
    state = reshaped(state.swapaxes(-2, -3), (rows, groups, heads // groups, key_dim, value_dim))
    out, state = (_recur_by_writes if tokens.v.ndim > tokens.q.ndim else recur)(tokens, valid, state)
    state = reshaped(state, (*batch, heads, key_dim, value_dim))
    return out.reshape(*batch, length, heads, value_dim), state.swapaxes(-2, -3)


def _recur_by_writes(tokens: Tokens, valid: Array | None, state: Array) -> tuple[Array, Array]:
    """Each write becomes a token of its own. The first takes the decay, and the last takes the query."""
    rows, length, writes = tokens.v.shape[:3]

    def only_in(write: int, x: Array) -> Array:
        return jnp.stack([jnp.where(each == write, x, 0) for each in range(writes)], axis=2)

    by_write = tokens._replace(q=only_in(writes - 1, tokens.q), log_decay=only_in(0, tokens.log_decay))
    valid = None if valid is None else jnp.stack([valid] * writes, axis=2)
    flat, valid = jax.tree.map(lambda x: reshaped(x, (rows, length * writes, *x.shape[3:])), (by_write, valid))
    if length == 1:  # In a step of decoding, a few plain updates are quicker than a chunk.
        for write in range(writes):
            token, is_real = jax.tree.map(lambda x, write=write: x[:, write, None], (flat, valid))
            out, state = recur(token, is_real, state)
        return out, state
    out, state = recur(flat, valid, state)
    return reshaped(out, tokens.v.shape)[:, :, -1], state
