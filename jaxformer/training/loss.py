"""The language-model loss."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Integer

from jaxformer._core import checks, gpu_tuning, layouts, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.scoring import Scoring, of_queries
from jaxformer.layers.linear import affine, is_linear
from jaxformer.models.embedding import read_tokens
from jaxformer.models.heads import HeadParams, scaled_and_capped, up_to_logits
from jaxformer.models.transformer import TransformerParams, check_tokens, hidden_states
from jaxformer.site.relations import for_self_attention
from jaxformer.site.scope import Scope

_MOST_LOGITS, _LEAST_CLASSES = 2**22, 1024  # In one slice of `model_loss`. A GPU's are in `gpu_tuning`.


def next_token_loss(
    logits: Float[ArrayLike, "*batch length vocab"],
    tokens: Integer[ArrayLike, "*batch length"],
    *,
    mask: Mask | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    r"""Compute the mean cross-entropy of each token, given the tokens before it.

    $$
    L = -\frac{\sum_t w_t \log p(x_t \mid x_{<t})}{\sum_t w_t}
    $$

    The loss is in nats. Do not shift the logits or the tokens yourself: this function compares the logits at each
    real token with the next real token. A token is a *target*, and counts in the loss, unless one of these holds:

    - It is the first token of its row, or of its packed sequence.
    - It is padding.
    - The token before it can see it through `mask.bidirectional`.

    The logits must come from a causal model.

    Args:
        logits: The model's output for these same `tokens`, `[*batch, length, vocab]`.
        tokens: The model's input, as integers `[*batch, length]`.
        mask: The `Mask` that the model was given. It must have no `pairs` and no `rule`.
        weights: The weight of each token as a target, `[*batch, length]`, or `[length]` for all rows alike. The
            default is 1. Give 0 to the tokens that should not count, such as those of a prompt.

    Returns:
        The mean loss and the sum of the targets' weights, as two scalars in at least float32. Without `weights`, the
        sum is the number of targets. If there are no targets, the loss is 0.

    Raises:
        ValueError: If the shapes do not match, if the mask has `pairs` or a `rule`, or if a target with a nonzero
            weight is outside the vocabulary, as the label -100 is. Under `jit`, and so inside a training step, such a
            target cannot raise an error. It makes the loss NaN instead.

    Examples:
        Two packed sequences of two tokens have one target each. Uniform logits over two classes give a loss of ln 2.

        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> from jaxformer import training
        >>> logits = jnp.zeros((4, 2))
        >>> tokens = jnp.array([0, 1, 1, 0])
        >>> mask = jf.Mask(segments=[0, 0, 1, 1])
        >>> loss, count = training.next_token_loss(logits, tokens, mask=mask)
        >>> round(float(loss), 3), int(count)
        (0.693, 2)
    """
    masks.check_concrete("mask", mask)
    for name in ("pairs", "rule"):
        if getattr(mask, name, None) is not None:
            raise ValueError(
                f"next_token_loss does not read mask.{name}, because it cannot tell from it which tokens are targets. "
                f"Use model_loss, which can. Or pass mask.replace({name}=None), with 0 in weights= for each token "
                f"that an earlier one can see"
            )
    _check_targets(tokens, np.shape(logits), mask, weights)
    return _loss(logits, tokens, mask, weights)


def _check_targets(tokens: Any, shape: tuple[int, ...], mask: Mask | None, weights: Any) -> None:
    ids = checks.concrete(tokens)
    if ids is None or not ids.ndim or ids.shape != shape[:-1] or not isinstance(shape[-1], int):
        return
    if ((ids >= 0) & (ids < shape[-1])).all():
        return
    with jax.ensure_compile_time_eval():
        targets, weight = map(checks.concrete, _targets(jnp.asarray(tokens), mask, weights, jnp.float32))
    if targets is None or weight is None:
        return
    if (bad := ((targets < 0) | (targets >= shape[-1])) & (weight != 0)).any():
        raise ValueError(
            f"tokens must lie in [0, {shape[-1]}), the vocabulary of the logits; got {targets[bad][0]}. "
            f"To leave such targets out, pass weights=(tokens != {targets[bad][0]})"
        )


def _targets(tokens: Array, given: Mask | None, weights: Any, dtype: Any) -> tuple[Array, Array]:
    """The next real token after each token, and its weight as that token's target."""
    mask, tokens = masks.read(given, tokens.shape), layouts.whole_rows(tokens)

    def of_next(x: Array) -> Array:
        if mask.valid is None:
            return jnp.concatenate([x[..., 1:], jnp.zeros_like(x[..., :1])], axis=-1)
        following = masks.next_real(mask.valid)
        return jnp.where(mask.valid & (following < x.shape[-1]), masks.at_slots(x, following), jnp.zeros((), x.dtype))

    weight = jnp.ones_like(tokens, dtype)
    if weights is not None:
        weight *= layouts.whole_rows(checks.per_token("weights", jnp.asarray(weights), tokens.shape)).astype(dtype)
    if mask.segments is not None:
        weight = jnp.where(masks.starts_run(mask), 0, weight)
    weight = of_next(weight)
    if mask.bidirectional is not None:  # Within a run, each token sees the next.
        weight = jnp.where(mask.bidirectional & of_next(mask.bidirectional), 0, weight)
    return of_next(tokens), masks.poison_if_faulty(weight, given, tokens.ndim - 1)


def _shifted(tokens: Array, mask: Mask | None, weights: Any, like: Array) -> tuple[Array, Array]:
    """Those, laid out like the tokens of `like` [*batch, length, n]."""
    targets, weight = _targets(tokens, mask, weights, at_least_float32(like.dtype))
    return _like_outputs(targets.astype(jnp.int32), like), _like_outputs(weight, like)


def _like_outputs(x: Array, like: Array) -> Array:
    return layouts.place(x, layouts.spec(like)[:-1], like)


def _by_targets(losses: Array, valid: Array | None) -> Array:
    """[*batch, length - 1]: the loss of each token but the first, from that of each output."""
    losses = layouts.whole_rows(losses)
    if valid is None:
        return losses[..., :-1]
    before = masks.previous_real(valid)
    return jnp.where(valid & (before >= 0), masks.at_slots(losses, before), 0)[..., 1:]


def _weighted(losses: Array, targets: Array, weight: Array, vocab: int) -> Array:
    """Each loss times its weight. That of a target outside the vocabulary is NaN."""
    is_known = (targets >= 0) & (targets < vocab)
    # A token that is no target may be of a banned class, whose loss is infinite.
    return weight * jnp.where(weight == 0, 0, jnp.where(is_known, losses, jnp.nan))


def _mean(weighted_losses: Array, weight: Array) -> tuple[Array, Array]:
    count = weight.sum()
    return weighted_losses.sum() / jnp.where(count == 0, 1, count), count


@jax.jit
def _loss(logits: Any, tokens: Any, mask: Mask | None, weights: Any) -> tuple[Array, Array]:
    logits, tokens = checks.floats("logits", logits, "length", "vocab"), checks.integers("tokens", tokens)
    if tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"tokens must have the shape of logits without its last axis, {logits.shape[:-1]}; got {tokens.shape}"
        )
    targets, weight = _shifted(tokens, mask, weights, logits)
    log_shares = jax.nn.log_softmax(masks.zero_padding(logits, weight != 0).astype(weight.dtype))
    is_target = targets[..., None] == layouts.like(lax.iota(jnp.int32, logits.shape[-1]), logits)
    losses = -jnp.where(is_target, log_shares, 0).sum(axis=-1)
    return _mean(_weighted(losses, targets, weight, logits.shape[-1]), weight)


@entry.traceable
def model_loss(
    params: TransformerParams,
    tokens: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    weights: ArrayLike | None = None,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
    cond: Any = None,
    context: ArrayLike | None = None,
    context_mask: Mask | None = None,
    per_token: bool = False,
    z_loss: ArrayLike = 0.0,
    label_smoothing: ArrayLike = 0.0,
) -> Any:
    """Run a language model and compute its next-token loss, without holding all the logits in memory.

    The result is that of `next_token_loss` on the output of `transformer`. The head runs on one slice of the vocabulary
    at a time, and runs again in the backward pass. This is also known as chunked cross-entropy, and it saves memory
    when the vocabulary is large.

    A model that is not causal can read the token that it should predict. So it needs a `bias`, or a mask with a `rule`
    or `pairs`, that hides later tokens. A token is then a target only if no earlier token sees it or anything after it.
    A bias hides a key where it lies 1000 or more below the highest in its row. So a row that is -1e9 throughout sees
    every key: mark padding in the mask, and not in the bias.

    You can pass this function to `trace`, for example to capture `"router_logits"`.

    Args:
        params: The model, from `init_transformer`. Its head must be a `HeadParams` or a `Linear`.
        tokens: The token ids, `[*batch, length]`. They are both the input and the targets.
        cfg: The model's config.
        weights: The weight of each token as a target, `[*batch, length]`. The default is 1.
        mask: The padding and packing, as a `Mask`. It may also have `pairs` or a `rule`.
        bias: An array that is added to the attention scores, as for `block`.
        positions: The position of each token, `[*batch, length]`.
        token_types: The type of each token, `[*batch, length]`, for a model that embeds token types.
        key: The random key for dropout. Without it there is no dropout.
        cond: Conditioning for parts that read it, as for `block`.
        context: The sequence that cross-attention reads, `[*batch, S, d_context]`.
        context_mask: The `Mask` of `context`.
        per_token: Whether to return the loss of each target instead of the mean.
        z_loss: The coefficient of the z-loss, which keeps the logits from drifting (Chowdhery et al., 2022). This
            value times `logsumexp(logits) ** 2` is added to each target's loss. A usual value is 1e-4.
        label_smoothing: The share of each target's probability that is spread evenly over the vocabulary (Szegedy et
            al., 2016). It lies between 0 and 1.

    Returns:
        The mean loss and the sum of the targets' weights, as two scalars. With `per_token=True`, the result is instead
        one array `[*batch, length - 1]` that holds each target's loss times its weight. Entry `t` is for token `t + 1`,
        and is 0 if that token is not a target. Without `weights`, `z_loss` or smoothing, it is the negative
        log-probability of that token.

    Raises:
        TypeError: If the head is a part of another type. Use `next_token_loss` for such a model.
        ValueError: If `z_loss` or `label_smoothing` is not a scalar, or is out of range. Also if the model is not
            causal and can see all of its targets. Under `jit`, a `bias` or mask that shows them all makes the loss NaN.
    """
    keywords = checked(
        mask=mask, bias=bias, positions=positions, token_types=token_types, key=key, cond=cond, context=context,
        context_mask=context_mask,
    )  # fmt: skip
    check_tokens(params, tokens, cfg, keywords)
    if not (is_linear(params.head) or (isinstance(params.head, HeadParams) and parts.is_built_in(params.head))):
        raise TypeError(
            f"model_loss needs params.head to be jaxformer's own HeadParams or Linear, "
            f"but it is a {type(params.head).__name__}. Use next_token_loss on the logits of transformer instead"
        )
    terms = _term("z_loss", z_loss, math.inf), _term("label_smoothing", label_smoothing, 1.0)
    return _model_loss(params, tokens, cfg, keywords, weights, *terms, per_token=checks.flag("per_token", per_token))


def _term(name: str, value: Any, most: float) -> Any:
    """A scalar, which may be traced. None if it is known to be 0, so that the term is not computed."""
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}")
    if (known := checks.concrete(value)) is None:
        return value
    if checks.number(name, known.item()) > most:
        raise ValueError(f"{name} must lie in [0, {most:g}], got {value}")
    return float(known) or None


@entry.compiled(static=("per_token",))
def _model_loss(
    params: Any, tokens: Any, cfg: Config, keywords: Keywords, weights: Any, z_loss: Any, smoothing: Any,
    *, per_token: bool,
) -> Any:  # fmt: skip
    x, scope = hidden_states(params, read_tokens(tokens), cfg, keywords)
    is_leaked = leaked_targets(x, scope)
    x, last = up_to_logits(params, x, scope)
    targets, weight = _shifted(tokens, keywords.get("mask"), weights, x)
    sees_every_target = None
    if is_leaked is not None:
        honest = jnp.where(_like_outputs(is_leaked, x), 0, weight)
        sees_every_target, weight = (weight != 0).any() & (honest == 0).all(), honest
    dtype, vocab = x.dtype, last.kernel.shape[1]
    x = widened(masks.zero_padding(x, weight != 0))  # Its gradient is a sum over the slices.
    on_one_device = math.prod(x.shape[:-1]) // layouts.ways(layouts.spec(x)[:-1], x)
    size = _slice_size(vocab, on_one_device, _MOST_LOGITS, _LEAST_CLASSES)
    gpu_size = _slice_size(vocab, on_one_device, gpu_tuning.MOST_LOGITS, gpu_tuning.LEAST_CLASSES)
    gpu_size = min(gpu_tuning.aligned(gpu_size), vocab)
    in_slices = functools.partial(_in_slices, cfg=cfg, dtype=dtype, size=size)
    arrays = last, x, targets, smoothing
    if gpu_size == size:
        logsumexp, of_target = in_slices(*arrays)
    else:
        logsumexp, of_target = gpu_tuning.on_gpu(functools.partial(in_slices, size=gpu_size), in_slices, *arrays)
    losses = logsumexp - of_target
    if z_loss is not None:
        losses += z_loss * logsumexp**2
    losses = _weighted(losses, targets, weight, vocab)
    if sees_every_target is not None:
        entry.fail_if(
            sees_every_target,
            "model_loss has no target left, because this model is not causal and can see them all. Set causal=True in "
            "the config, or hide later tokens with the mask or with a bias of -inf",
        )
        losses = jnp.where(sees_every_target, jnp.nan, losses)
    return _by_targets(losses, scope.call.mask.valid) if per_token else _mean(losses, weight)


def _slice_size(vocab: int, tokens: int, most_logits: int, least_classes: int) -> int:
    slices = math.ceil(vocab / max(least_classes, most_logits // max(tokens, 1)))
    return math.ceil(vocab / slices)


def _in_slices(
    last: Any, x: Array, targets: Array, smoothing: Any, *, cfg: Config, dtype: Any, size: int
) -> tuple[Array, Array]:
    """Each token's log Σ exp(logit) and Σ target's share · logit. The map `last` runs in `dtype`, on `size` classes."""
    vocab = last.kernel.shape[1]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_slice(first: Array) -> tuple[Array, Array, Array]:
        """These classes' greatest logit, their Σ exp(logit - greatest), and their Σ target's share · logit."""
        start = jnp.minimum(first, vocab - size)  # The last slice may reach back into the one before.
        head = jax.tree.map(lambda w: lax.dynamic_slice_in_dim(layouts.gathered(w), start, size, w.ndim - 1), last)
        logits = scaled_and_capped(affine(head, x.astype(dtype)), cfg).astype(x.dtype)
        classes = layouts.like(start + lax.iota(jnp.int32, size), logits)
        is_new = classes >= first
        of_target = jnp.where(is_new & (classes == targets[..., None]), logits, 0).sum(axis=-1)
        if smoothing is not None:
            of_all = jnp.where(is_new, logits, 0).sum(axis=-1) / vocab
            of_target = (1 - smoothing) * of_target + smoothing * of_all
        logits = jnp.where(is_new, logits, -jnp.inf)
        # It stays finite, even where a bias of -inf bans every class of the slice.
        peak = lax.stop_gradient(logits).max(axis=-1, initial=jnp.finfo(logits.dtype).min)
        return peak, jnp.exp(logits - peak[..., None]).sum(axis=-1), of_target

    peaks, sums, of_targets = lax.map(of_slice, size * jnp.arange(math.ceil(vocab / size), dtype=jnp.int32))
    peak = peaks.max(axis=0)
    logsumexp = peak + jnp.log((sums * jnp.exp(peaks - peak[None])).sum(axis=0))
    return logsumexp, of_targets.sum(axis=0)


_QUERIES_AT_ONCE = 128


def leaked_targets(x: Array, scope: Scope) -> Array | None:
    """For each of the tokens `x`, whether its output may depend on a later token. None for a causal model.

    Over several layers, what one token sees reaches those that see it. So a target is safe only if no earlier token
    sees the target or anything after it.
    """
    layers = [layer for layer in period(scope.layer.cfg) if not layer.causal]
    if not layers:
        return None
    if scope.call.mask.rule is None and scope.call.mask.pairs is None and scope.call.keywords.get("bias") is None:
        raise ValueError(
            "model_loss predicts each next token, but this model is not causal, so it can read the answer. "
            "Set causal=True in the config, or hide later tokens with Mask(rule=)"
        )
    relations = [
        for_self_attention(x, scope.call.mask, scope.call.keywords.get("bias"), scope.call.positions, layer)
        for layer in layers
    ]
    furthest = functools.reduce(jnp.maximum, (_furthest_key(each.scoring) for each in relations))
    reach = lax.cummax(furthest, axis=furthest.ndim - 1)
    return reach > layouts.like(lax.iota(jnp.int32, reach.shape[-1]), reach)


def _furthest_key(scoring: Scoring) -> Array:
    """The last key that each real query sees in any head, [*batch, T]. It takes memory linear in the length."""
    axis, length = scoring.query_slot.ndim - 2, scoring.query_slot.shape[-2]
    scoring = scoring.replace(rule_sparsity=None)
    if scoring.valid is not None:
        scoring = scoring.replace(query_valid=of_queries(scoring.valid[..., 0, 0, :]))
    scoring = jax.tree.map(lambda x: layouts.place(x, layouts.spec(x)[:axis]), scoring)
    size = min(_QUERIES_AT_ONCE, length)

    def of_tile(start: Array) -> Array:
        queries = jnp.minimum(start + lax.iota(jnp.int32, size), length - 1)
        tile = jax.tree.map(lambda x: x if x.shape[axis] == 1 else layouts.take(x, queries, axis), scoring)
        return jnp.where(tile.seen(), tile.key_slot, 0).max(axis=(-3, -1))

    tiles = jnp.moveaxis(lax.map(of_tile, size * lax.iota(jnp.int32, math.ceil(length / size))), 0, -2)
    return tiles.reshape(*tiles.shape[:-2], tiles.shape[-2] * size)[..., :length]
