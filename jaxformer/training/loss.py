"""The language-model loss, and which weights to decay."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Integer

from jaxformer import checks, masks, placement
from jaxformer._core.dtypes import at_least_float32
from jaxformer.depth import is_stacked
from jaxformer.masks import Mask


@masks.jit_with_masks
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
    token as a target: 0 for a prompt. With no target the loss is 0, and with an id outside the vocabulary NaN.

    >>> loss, count = next_token_loss(jnp.zeros((4, 2)), jnp.array([0, 1, 1, 0]), mask=Mask(segments=[0, 0, 1, 1]))
    >>> round(float(loss), 3), int(count)
    (0.693, 2)
    """
    logits, tokens = checks.floats("logits", logits, "length", "vocab"), checks.integers("tokens", tokens)
    if tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"tokens must have the shape of logits less its last axis, {logits.shape[:-1]}; got {tokens.shape}"
        )
    mask, dtype = masks.read(mask, tokens.shape), at_least_float32(logits.dtype)
    weight = jnp.ones_like(tokens[..., 1:], dtype)
    if weights is not None:
        weight *= checks.per_token("weights", jnp.asarray(weights), tokens.shape)[..., 1:].astype(dtype)
    if mask.valid is not None:
        weight = jnp.where(mask.valid[..., :-1] & mask.valid[..., 1:], weight, 0)
    if mask.segments is not None:
        weight = jnp.where(mask.segments[..., :-1] == mask.segments[..., 1:], weight, 0)

    log_shares = jax.nn.log_softmax(masks.zero_padding(logits[..., :-1, :], weight != 0).astype(dtype))
    ids = placement.like(lax.iota(jnp.int32, logits.shape[-1]), logits)
    is_target = tokens[..., 1:, None].astype(jnp.int32) == ids
    losses = -jnp.where(is_target, log_shares, 0).sum(axis=-1)
    losses = jnp.where(is_target.any(axis=-1) | (weight == 0), losses, jnp.nan)
    count = weight.sum()
    return (weight * losses).sum() / jnp.where(count == 0, 1, count), count


def weight_decay_mask(params: Any) -> Any:
    """True for matrices and tables, False for biases and norms: the `mask` for `optax.adamw`.

    Counting axes alone would go wrong under `scan_layers`, where a layer axis makes every vector a matrix.
    """
    return jax.tree.map_with_path(
        lambda path, x: len(jnp.shape(x)) - is_stacked(path) >= 2 and not _is_vector(path), params
    )


def _is_vector(path: Any) -> bool:
    """By name too, for stacked blocks that are not inside a `StackParams`."""
    return bool(path) and getattr(path[-1], "name", None) in ("bias", "scale")
