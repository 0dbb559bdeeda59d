"""`linear_attention`: its arguments, masks and layout on a mesh. `chunks` has the arithmetic."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, layouts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.inputs import entry, masks
from jaxformer.inputs.masks import Mask
from jaxformer.kernels import chunks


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
    mask = masks.read(mask, v.shape[:-2])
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
    log_decay = jnp.maximum(masks.zero_padding(log_decay, mask.valid), chunks.FORGET)
    if mask.segments is not None:
        restarts = _restarts(mask, v.shape[:-2])[..., None]
        log_decay = jnp.where(layouts.like(restarts, log_decay), chunks.FORGET, log_decay)
    valid = None if mask.valid is None else jnp.broadcast_to(mask.valid, v.shape[:-2])

    # On a mesh, each device takes whole sequences of its own rows and heads.
    *rows, _, heads, _ = layouts.spec(v)
    if k.shape[-2] % layouts.ways(heads, v):
        heads = None
    tokens, by_heads = chunks.Tokens(q, k, v, log_decay, beta), (*rows, None, heads)
    tokens = jax.tree.map(lambda x: layouts.keep_whole(x, (len(rows) - x.ndim,)), tokens)
    state = state.astype(zeros.dtype).swapaxes(-2, -3)  # Its heads then lie where those of v do.
    out, state = layouts.per_device(_on_device, (tokens, state, valid), (by_heads, by_heads, tuple(rows)), by_heads)
    return layouts.like(out, v), layouts.like(state.swapaxes(-2, -3), zeros)


def _on_device(tokens: chunks.Tokens, state: Array, valid: Array | None) -> tuple[Array, Array]:
    """`chunks.recur`, with the batch axes as one."""
    *batch, _, heads, value_dim = (shape := tokens.v.shape)
    rows, (groups, key_dim) = math.prod(batch), tokens.k.shape[-2:]
    tokens, valid = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(batch) :]), (tokens, valid))
    state = state.swapaxes(-2, -3).reshape(rows, groups, heads // groups, key_dim, value_dim)
    out, state = chunks.recur(tokens, valid, state)
    return out.reshape(shape), state.reshape(*batch, heads, key_dim, value_dim).swapaxes(-2, -3)


def _restarts(mask: Mask, shape: tuple[int, ...]) -> Array:
    """True at the first token of each packed sequence but a row's first. At padding it means nothing."""
    return (masks.count_positions(mask, shape) == 0) & (masks.count_positions(Mask(mask.valid), shape) > 0)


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
