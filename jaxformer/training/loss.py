"""The language-model loss, and which weights to decay."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Integer

from jaxformer import masks
from jaxformer._core import checks, parts
from jaxformer._core.dtypes import at_least_float32
from jaxformer.masks import Mask
from jaxformer.sharding import layouts


def next_token_loss(
    logits: Float[ArrayLike, "*batch length vocab"],
    tokens: Integer[ArrayLike, "*batch length"],
    *,
    mask: Mask | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The mean cross-entropy, in nats, of each real token given those before it, and the number of such targets.

    `logits` are the model's for these same `tokens`; the shift happens here. The first token of a row or of a packed
    sequence is no target, and neither is a token that is, or follows, padding. `weights` [*batch, length] weighs each
    token as a target: 0 for a prompt. With no target the loss is 0. A target outside the vocabulary, such as -100,
    raises; under a trace it makes the loss NaN.

    >>> loss, count = next_token_loss(jnp.zeros((4, 2)), jnp.array([0, 1, 1, 0]), mask=Mask(segments=[0, 0, 1, 1]))
    >>> round(float(loss), 3), int(count)
    (0.693, 2)
    """
    masks.check_concrete("mask", mask)
    for name in ("pairs", "rule"):
        if getattr(mask, name, None) is not None:
            raise ValueError(
                f"next_token_loss does not read mask.{name}, which cannot say which tokens are targets: pass "
                f"mask.replace({name}=None), and give weights= of 0 to any token that its predecessor can see"
            )
    _check_targets(tokens, np.shape(logits), mask, weights)
    return _loss(logits, tokens, mask, weights)


def _check_targets(tokens: Any, shape: tuple[int, ...], mask: Mask | None, weights: Any) -> None:
    ids = checks.concrete(tokens)
    if ids is None or not ids.ndim or ids.shape != shape[:-1] or not isinstance(shape[-1], int):
        return
    outside = ((ids < 0) | (ids >= shape[-1]))[..., 1:]
    if not outside.any():
        return
    with jax.ensure_compile_time_eval():
        weight = checks.concrete(_target_weights(jnp.asarray(tokens), mask, weights, jnp.float32))
    if weight is not None and (bad := outside & (weight != 0)).any():
        label = ids[..., 1:][bad][0]
        raise ValueError(
            f"tokens must lie in [0, {shape[-1]}), the vocabulary of the logits; got {label}. "
            f"To leave such targets out, pass weights=(tokens != {label})"
        )


def _whole_rows(x: Array) -> Array:
    return layouts.place(x, layouts.spec(x)[:-1])


def _target_weights(tokens: Array, mask: Mask | None, weights: Any, dtype: Any) -> Array:
    """The weight of each token but the first."""
    mask, weight = masks.read(mask, tokens.shape), jnp.ones_like(_whole_rows(tokens)[..., 1:], dtype)
    if weights is not None:
        weight *= _whole_rows(checks.per_token("weights", jnp.asarray(weights), tokens.shape))[..., 1:].astype(dtype)
    if mask.valid is not None:
        weight = jnp.where(mask.valid[..., :-1] & mask.valid[..., 1:], weight, 0)
    if mask.segments is not None:
        weight = jnp.where(mask.segments[..., :-1] == mask.segments[..., 1:], weight, 0)
    return weight


def shifted(tokens: Array, mask: Mask | None, weights: Any, like: Array) -> tuple[Array, Array]:
    """The target that follows each token, and its weight, laid out like the tokens of `like` [*batch, length, n]."""
    weight = _target_weights(tokens, mask, weights, at_least_float32(like.dtype))
    ends = [(0, 0)] * (tokens.ndim - 1) + [(0, 1)]
    targets, weight = (
        layouts.place(jnp.pad(x, ends), layouts.spec(like)[:-1], like) for x in (_whole_rows(tokens)[..., 1:], weight)
    )
    return targets.astype(jnp.int32), weight


def summed_loss(logits: Array, targets: Array, weight: Array) -> Array:
    """Σ weight · cross-entropy. A target outside the vocabulary makes it NaN."""
    log_shares = jax.nn.log_softmax(masks.zero_padding(logits, weight != 0).astype(weight.dtype))
    is_target = targets[..., None] == layouts.like(lax.iota(jnp.int32, logits.shape[-1]), logits)
    losses = -jnp.where(is_target, log_shares, 0).sum(axis=-1)
    is_known = (targets >= 0) & (targets < logits.shape[-1])
    return (weight * jnp.where(is_known | (weight == 0), losses, jnp.nan)).sum()


@jax.jit
def _loss(logits: Any, tokens: Any, mask: Mask | None, weights: Any) -> tuple[Array, Array]:
    logits, tokens = checks.floats("logits", logits, "length", "vocab"), checks.integers("tokens", tokens)
    if tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"tokens must have the shape of logits less its last axis, {logits.shape[:-1]}; got {tokens.shape}"
        )
    targets, weight = shifted(tokens, mask, weights, logits)
    count = weight.sum()
    return summed_loss(logits, targets, weight) / jnp.where(count == 0, 1, count), count


def weight_decay_mask(params: Any) -> Any:
    """True for matrices and tables, False for biases and norms: the `mask` for `optax.adamw`.

    `params` may be plain, Linen's variables or an NNX state. A layer axis does not make a vector a matrix.
    """

    def decays(path: Any, x: Any) -> bool:
        ndim = len(jnp.shape(x))
        return ndim - parts.axes_of(path, ndim).leading >= 2

    return jax.tree.map_with_path(decays, params)
