"""`fit` and `accuracy`: a whole training run, and its test, as pure functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxformer as jf
from jaxformer import training
from jaxformer.study.arguments import whole_number
from jaxformer.study.tasks import Batch

Score = Callable[[Array, Array], Array]  # Each token's, from the logits and the targets.

_PIECE_TOKENS = 256  # So many keep a small model's activations in a CPU's cache.
_TEST_TOKENS = 2048
_LARGE_HEAD = 8  # From so many classes for each channel on, a head costs about as much as a layer.
_HEAD_SHARES = (1 / 16, 1 / 4, 1)  # Of the tokens, for which it can have room. Each share adds to the compile time.


def fit(
    params: jf.TransformerParams,
    cfg: jf.Config,
    task: Callable[[Array, int, int], Batch],
    optimizer: optax.GradientTransformation,
    key: Array,
    *,
    steps: int,
    batch_size: int,
    length: int,
) -> tuple[jf.TransformerParams, Array]:
    """Train a model on fresh batches from a task, in one compiled loop.

    The loss is the cross-entropy of the targets, averaged by their weights. Each step is that of `training.make_step`.
    This is a pure function, so it works under `jit` and `vmap`, and the learning rate may be traced.

    A head with at least 8 classes for each channel of `d_model` is applied only where there is a target, in a
    block of a sixteenth, a quarter or all of the tokens. With a smaller
    head, a CPU takes each batch in microbatches of about 256 tokens. Neither changes the gradient, except that dropout
    draws for each microbatch. A model with a part of your own always gets the whole batch.

    Args:
        params: The model's starting parameters. They stay usable.
        cfg: The model's settings. Its dropout rates apply.
        task: A pure JAX function `task(key, batch_size, length)` that returns `tokens`, `targets` and `weights`, each
            `[batch_size, length]`. `targets[:, t]` is what the output at `t` should be.
        optimizer: An Optax optimizer.
        key: The random key for the batches and for dropout.
        steps: The number of optimizer steps.
        batch_size: The number of rows in a batch.
        length: The number of tokens in a row.

    Returns:
        The trained parameters, and the loss before each step, `[steps]`. If a step is not finite, the run has diverged.
        The losses are NaN from that step on, and so are the parameters. A target outside the vocabulary does the same.

    Raises:
        ValueError: If the task has more tokens than the model, is not pure, or returns other shapes. Also if a model
            that is not causal could read the targets of `copy`.

    Examples:
        >>> import jax
        >>> import optax
        >>> import jaxformer as jf
        >>> from jaxformer import study
        >>> task, key = study.copy(symbols=4), jax.random.key(0)
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=task.vocab_size, causal=True)
        >>> params = jf.init_transformer(key, cfg)
        >>> params, losses = study.fit(params, cfg, task, optax.adam(0.01), key, steps=200, batch_size=16, length=4)
        >>> bool(losses[-1] < 0.1)
        True
    """
    steps, batch_size, length = map(whole_number, ("steps", "batch_size", "length"), (steps, batch_size, length))
    _check_model(params, cfg, task)
    _check_is_pure(task, key, batch_size, length)
    for_batches, for_dropout = jax.random.split(key)

    def loss_fn(params: Any, batch: Batch, key: Array) -> tuple[Array, Array]:
        total, weight = _weighted_sum(_cross_entropy, params, cfg, batch, key), batch[2].sum()
        return total / jnp.where(weight == 0, 1, weight), weight

    is_cut = jax.default_backend() == "cpu" and not _has_users_part(params) and not _has_large_head(params, cfg)
    pieces = batch_size // _rows_for(_PIECE_TOKENS, batch_size, length) if is_cut else 1
    step = training.make_step(loss_fn, optimizer, microbatches=pieces)

    def one_step(state: training.TrainState, key: Array) -> tuple[training.TrainState, Array]:
        state, metrics = step(state, _batch(task, key, batch_size, length))
        return state, jnp.where(state.skipped == 0, metrics["loss"], jnp.nan)

    start = training.init_state(params, optimizer, for_dropout)
    end, losses = lax.scan(one_step, start, jax.random.split(for_batches, steps))

    def nan_if_diverged(x: Array) -> Array:
        return jnp.where(end.skipped == 0, x, jnp.nan) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(nan_if_diverged, end.params), losses


def accuracy(
    params: jf.TransformerParams,
    cfg: jf.Config,
    task: Callable[[Array, int, int], Batch],
    key: Array,
    *,
    length: int,
    count: int = 1024,
) -> Array:
    """Measure the share of a task's targets that have the model's highest logit, on fresh rows.

    The targets count by their weights. The model reads the task's own tokens, and not its earlier answers. There is no
    dropout. This is a pure function, like `fit`.

    Args:
        params: The model's parameters.
        cfg: The model's settings.
        task: A task, as for `fit`.
        key: The random key for the rows. They are those of `task(key, count, length)`.
        length: The number of tokens in a row. It need not be the length that the model was trained on.
        count: The number of rows. They go through the model a few at a time.

    Returns:
        A scalar from 0 to 1. It is NaN if the model has diverged, or if there is no target.

    Raises:
        ValueError: As for `fit`.
    """
    count, length = whole_number("count", count), whole_number("length", length)
    _check_model(params, cfg, task)
    rows, batch = _rows_for(_TEST_TOKENS, count, length), _batch(task, key, count, length)
    pieces = jax.tree.map(lambda x: x.reshape(count // rows, rows, *x.shape[1:]), batch)
    return lax.map(lambda piece: _weighted_sum(_is_right, params, cfg, piece, None), pieces).sum() / batch[2].sum()


def _check_model(params: Any, cfg: jf.Config, task: Any) -> None:
    if not (isinstance(params, jf.TransformerParams) and isinstance(cfg, jf.Config)):
        raise TypeError(f"expected a TransformerParams and a Config, got {type(params).__name__}, {type(cfg).__name__}")
    if cfg.vocab_size is not None and getattr(task, "vocab_size", 0) > cfg.vocab_size:
        raise ValueError(f"{task} needs vocab_size={task.vocab_size}, but cfg.vocab_size is {cfg.vocab_size}")
    if getattr(task, "needs_causal", False) and not all(cfg.for_layer(i).causal for i in range(cfg.num_layers)):
        raise ValueError(f"each target of {task} is the next token, which this model could read. Set causal=True")


def _check_is_pure(task: Any, key: Array, batch_size: int, length: int) -> None:
    """A task is traced once. One that draws with NumPy, or reads from an iterator, would repeat its first batch."""
    first, second = (jax.make_jaxpr(lambda key: _batch(task, key, batch_size, length))(key) for _ in range(2))
    pairs = zip(first.consts, second.consts, strict=False)
    are_same = all(a is b or isinstance(a, jax.core.Tracer) or np.array_equal(a, b, equal_nan=True) for a, b in pairs)
    if not are_same or str(first) != str(second):
        raise ValueError(
            "the task gives another batch for the same key. Draw with jax.random, from the key that it gets"
        )


def _batch(task: Any, key: Array, batch_size: int, length: int) -> Batch:
    tokens, targets, weights = map(jnp.asarray, task(key, batch_size, length))
    if not tokens.shape[:2] == targets.shape == weights.shape == (batch_size, length):
        raise ValueError(
            f"a task must return tokens, targets and weights of shape [batch_size, length] = {(batch_size, length)}, "
            f"got {tokens.shape}, {targets.shape} and {weights.shape}"
        )
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise TypeError(f"a task's targets must be integers, got {targets.dtype}")
    return tokens, targets.astype(jnp.int32), weights.astype(jnp.float32)


def _rows_for(tokens: int, batch_size: int, length: int) -> int:
    """The divisor of `batch_size` that comes nearest to making a piece of so many tokens."""
    divisors = [rows for rows in range(1, min(batch_size, 16 * tokens) + 1) if batch_size % rows == 0]
    return min(divisors, key=lambda rows: abs(math.log(rows * length / tokens)))


def _has_users_part(params: Any) -> bool:
    """Such a part may mix the tokens or the rows that it is given, as BatchNorm does."""

    def is_users(node: Any) -> bool:
        return callable(node) and not type(node).__module__.startswith("jaxformer.")

    return any(map(is_users, jax.tree.leaves(params, is_leaf=is_users)))


def _has_large_head(params: Any, cfg: jf.Config) -> bool:
    is_per_token = isinstance(params.head, jf.HeadParams) and not _has_users_part(params.head)
    return is_per_token and (cfg.vocab_size or 0) >= _LARGE_HEAD * cfg.d_model


def _weighted_sum(score: Score, params: Any, cfg: jf.Config, batch: Batch, key: Array | None) -> Array:
    """The sum of each target's weight times its score."""
    tokens, targets, weights = batch
    if not _has_large_head(params, cfg):
        return _total(score, jf.transformer(params, tokens, cfg, key=key), targets, weights)

    states = jf.encode(params, tokens, cfg, key=key).reshape(targets.size, cfg.d_model)
    places = jnp.flatnonzero(weights, size=targets.size, fill_value=targets.size)
    head_alone = params.replace(stack=jf.StackParams(blocks=(), final_norm=None))

    def with_room_for(size: int, head_alone: Any, states: Array) -> Array:
        arrays = states, targets.ravel(), weights.ravel()
        chosen = [x.at[places[:size]].get(mode="fill", fill_value=0) for x in arrays]
        return _total(score, jf.unembed(head_alone, chosen[0], cfg), *chosen[1:])

    # Shapes are fixed when compiling, so there is a branch for each size. Without the checkpoints, each branch would
    # also fill the logits that the larger ones keep for the backward pass.
    sizes = [math.ceil(targets.size * share) for share in _HEAD_SHARES]
    branches = [jax.checkpoint(functools.partial(with_room_for, size), prevent_cse=False) for size in sizes]
    return lax.switch((jnp.count_nonzero(weights) > jnp.array(sizes)).sum(), branches, head_alone, states)


def _total(score: Score, logits: Array, targets: Array, weights: Array) -> Array:
    if logits.shape[:-1] != targets.shape:
        raise ValueError(f"the model must give logits for each token, {targets.shape}, but they are {logits.shape}")
    scores = score(logits.astype(jnp.float64 if logits.dtype == jnp.float64 else jnp.float32), targets)
    scores = jnp.where((targets >= 0) & (targets < logits.shape[-1]), scores, jnp.nan)
    return (jnp.where(weights == 0, 0, scores) * weights.astype(scores.dtype)).sum()


def _cross_entropy(logits: Array, targets: Array) -> Array:
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=bool)
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)


def _is_right(logits: Array, targets: Array) -> Array:
    is_right = (logits.argmax(axis=-1).astype(targets.dtype) == targets).astype(jnp.float32)
    return jnp.where(jnp.isnan(logits).any(axis=-1), jnp.nan, is_right)
