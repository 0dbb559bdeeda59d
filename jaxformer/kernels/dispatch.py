"""`attention`: check a call, give each device its share, and hand it to a back end."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import callables, checks, counting, layouts
from jaxformer._core.dtypes import at_least_float32, spread, widened
from jaxformer._core.static_leaves import Static
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import BACKENDS, Backend
from jaxformer.inputs.masks import Mask
from jaxformer.kernels import primitive, registry
from jaxformer.kernels.backends import dense
from jaxformer.kernels.backends.custom import call_users
from jaxformer.kernels.scoring import Scoring, locate, make_scoring
from jaxformer.kernels.shards import Shards


def attention(
    q: Float[ArrayLike, "*batch T heads head_dim"],
    k: Float[ArrayLike, "*batch S kv_heads head_dim"],
    v: Float[ArrayLike, "*batch S kv_heads value_dim"],
    *,
    causal: bool | None = False,
    window: int | None = None,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    backend: Backend = "auto",
    score: Callable[..., Array] | None = None,
    return_logsumexp: bool = False,
) -> Any:
    r"""Compute scaled dot-product attention for each head (Vaswani et al., 2017).

    $$
    \operatorname{softmax}(\text{scale} \cdot Q K^\top + \text{bias}) V
    $$

    This function has no parameters. `multi_head_attention` adds the projections. With fewer key heads than query
    heads, it is grouped-query attention: each run of `heads / kv_heads` query heads shares one key and value head.

    When `T` and `S` differ, the queries are taken to be the last `T` of the `S` tokens, as they are with a KV cache.
    A query that may see no key gives zeros. The softmax is computed in at least float32.

    The arguments `causal`, `window`, `dropout`, `backend` and `return_logsumexp` are static. Under your own `jax.jit`,
    close over them.

    Args:
        q: The queries, `[*batch, T, heads, head_dim]`.
        k: The keys, `[*batch, S, kv_heads, head_dim]`, in the dtype of `q`. `kv_heads` must divide `heads`.
        v: The values, `[*batch, S, kv_heads, value_dim]`, in the dtype of `q`.
        causal: Whether to hide from each query the keys that come after it. `None` is `False`, as in `Config`.
        window: The size of a sliding window. A query sees only keys that are fewer than this many tokens away.
            Padding between real tokens does not count.
        mask: A `Mask`. Its `valid`, `segments` and `bidirectional` describe the keys, so each is `[*batch, S]`.
        bias: Added to the scores, `[T, S]` or `[*batch, heads or 1, T, S]`.
        scale: The factor on the products of queries and keys. The default is `1 / sqrt(head_dim)`. It may be a number,
            or a scalar array that you learn.
        dropout: The rate of dropout on the attention weights, at least 0 and below 1. It acts only if `key` is given.
        key: A random key for dropout.
        backend: The implementation: `"auto"`, `"dense"`, `"tiled"`, `"cudnn"`, `"mosaic"` or `"splash"`. `"auto"`
            chooses for the device, and `which_backend` reports its choice. You may also pass a function
            `backend(q, k, v, *, causal, window, mask, bias, scale, dropout, key)` that returns the output. See "Speed
            and hardware" in the manual.
        score: A function `score(scores, at)` that returns new scores, element by element. It runs after the bias and
            before the mask. `at` has four integer arrays that broadcast against the scores. `at.batch` is the index of
            the row in the flattened batch, and `at.head` is the query head. `at.query` and `at.key` are the positions
            of the two tokens, which skip padding and restart in each packed sequence. See "Changing the block"
            in the manual.
        return_logsumexp: Whether to also return, for each query, the log of the sum of `exp(score)` over the keys
            that it sees.

    Returns:
        The output, `[*batch, T, heads, value_dim]`, in the dtype of `q`. With `return_logsumexp=True`, a tuple of the
        output and the logsumexp, `[*batch, T, heads]`. The logsumexp is differentiable and in at least float32. It is
        `-inf` for a query that sees no key.

    Raises:
        ValueError: If the shapes do not agree, a length is 0, or a back end that you named cannot take the call.
        TypeError: If `q`, `k` and `v` do not share one floating-point dtype, or `mask` is not a `Mask`.

    Examples:
        When all the scores are equal, causal attention gives the running mean of the values.

        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> q = k = jnp.zeros((3, 1, 1))  # Three tokens, and one head of width 1
        >>> v = jnp.array([2.0, 4.0, 6.0]).reshape(3, 1, 1)
        >>> jf.attention(q, k, v, causal=True).ravel().tolist()
        [2.0, 3.0, 4.0]
    """
    masks.check_concrete("mask", mask)
    if not callable(backend):
        checks.one_of("backend", backend, BACKENDS)
    gain = None
    if isinstance(scale, numbers.Real):
        scale = checks.number("scale", scale, least=-math.inf)
    elif scale is not None:  # An array, perhaps learned: kernels want a static scale.
        gain, scale = scale, 1.0
    window = None if window is None else checks.positive_int("window", window)
    causal = causal is not None and checks.flag("causal", causal)
    dropout = checks.number("dropout", dropout, below=1.0)
    results = _attention(
        q, k, v, mask, bias, gain, key, callables.as_pytree(score), Static(backend), causal=causal, window=window,
        scale=scale, dropout=dropout, with_logsumexp=checks.flag("return_logsumexp", return_logsumexp),
    )  # fmt: skip
    return tuple(results) if return_logsumexp else results[0]


@entry.compiled(static=("causal", "window", "scale", "dropout", "with_logsumexp"))
def _attention(
    q: Any, k: Any, v: Any, mask: Mask | None, bias: Any, gain: Any, key: Array | None, score: Any, backend: Static,
    *, causal: bool, window: int | None, scale: float | None, dropout: float, with_logsumexp: bool,
) -> Sequence[Array]:  # fmt: skip
    q = checks.floats("q", q, "T", "heads", "head_dim")
    k = checks.floats("k", k, "S", "kv_heads", "head_dim", last=q.shape[-1])
    v = checks.floats("v", v, "S", "kv_heads", "value_dim")
    *batch, queries, heads, width = q.shape
    if k.shape[:-1] != v.shape[:-1] or k.shape[:-3] != q.shape[:-3] or heads % k.shape[-2]:
        raise ValueError(
            f"k and v must both have shape [*batch, S, kv_heads, width], with q's batch axes and kv_heads "
            f"dividing q's heads; got q {q.shape}, k {k.shape} and v {v.shape}"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if gain is not None:
        if jnp.ndim(gain):
            raise ValueError(f"scale must be a scalar, got shape {jnp.shape(gain)}")
        q = (widened(q) * jnp.asarray(gain).astype(at_least_float32(q.dtype))).astype(q.dtype)
    q, mask = masks.poison_if_faulty(q, mask, len(batch)), masks.read(mask, k.shape[:-2])
    scale = width**-0.5 if scale is None else scale
    shape = (*batch, heads, queries, k.shape[-3])
    scoring = make_scoring(shape, mask, bias, causal=causal, window=window, scale=scale, dropout=dropout)
    if score is not None or mask.rule is not None:
        at = locate(tuple(batch), heads, *_positions(mask, queries, k.shape[:-2]))
        scoring = scoring.with_rule(mask.rule, at, q).with_scores(
            {} if score is None else {"score": score}, at, q.dtype
        )
    k, v = (masks.zero_padding(x, mask.valid) for x in (k, v))
    return run_backend(q, k, v, scoring, key, backend.value, with_logsumexp)


def _positions(mask: Mask, queries: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Of the queries and of the keys. The queries are the last T, and any before the first key count up to -1."""
    of_keys = masks.count_positions(mask, shape)
    extra = queries - shape[-1]
    if not isinstance(extra, int) or extra <= 0:
        return of_keys[..., -extra:], of_keys
    early = jnp.zeros_like(of_keys[..., :1]) + layouts.like(jnp.arange(-extra, 0, dtype=jnp.int32), of_keys)
    return jnp.concatenate([early, of_keys], axis=-1), of_keys


def run_backend(
    q: Array, k: Array, v: Array, scoring: Scoring, key: Array | None, backend: Backend, with_logsumexp: bool = False
) -> Sequence[Array]:
    """The output, and the logsumexp if asked for, from checked arrays whose padded keys and values are finite."""
    if counting.IS_ON.value:
        return _stand_in(q, k, v, scoring)[: 1 + with_logsumexp]
    if callable(backend):
        if with_logsumexp:
            raise ValueError("a function given as backend does not support return_logsumexp=True. Use backend='auto'")
        with registry.labelled("custom", "a function was given as backend"):
            return [call_users(backend, q, k, v, scoring, key)]
    k, v = _for_each_device(k, q), _for_each_device(v, q)
    scoring, shards = scoring.seeded(key, q), Shards(q, k)
    if reason := registry.reason_for_definition(backend, q, k):
        with registry.labelled("dense", reason):
            if layouts.mesh_of(q, k, v, scoring).empty:
                return dense.attention(q, k, v, scoring)[: 1 + with_logsumexp]
            return shards.run(dense.attention, (q, k, v), scoring, whole=2)[: 1 + with_logsumexp]
    scoring = scoring.replace(split_over=layouts.names(shards.length) or None)
    # A cache's keys, or a context's, may be whole while the queries are split.
    keys_are_split = layouts.spec(k)[-3] == shards.length and not scoring.cached
    run = functools.partial(_by_kernel, backend, with_logsumexp)
    return shards.run(run, (q, k, v), scoring, whole=0 if keys_are_split else 2)


def _stand_in(q: Array, k: Array, v: Array, scoring: Scoring) -> tuple[Array, Array]:
    """For `cost`. Each visible pair of each head has one product for its score, and one for its value."""
    pairs = math.prod(q.shape[:-3]) * q.shape[-2] * int(scoring.count_visible().sum())
    out = counting.stand_in(pairs * (q.shape[-1] + v.shape[-1]), (q, k, v), (*q.shape[:-1], v.shape[-1]), v.dtype)
    return out, out[..., 0].astype(at_least_float32(q.dtype))


def run_dense_through(
    see_scores: Callable[[Array], Array], see_pattern: Callable[[Array], Array],
    q: Array, k: Array, v: Array, scoring: Scoring, key: Array | None,
) -> Sequence[Array]:  # fmt: skip
    """Dense attention that passes its masked scores, and then its weights before dropout, through two functions."""
    scoring, shards = scoring.seeded(key, q), Shards(q, k)
    with registry.labelled("dense", "trace needs all the attention scores or weights"):
        weights, logsumexp = dense.softmax(
            see_scores(shards.run(dense.scores, (q, k), scoring, whole=1, out=shards.scores))
        )
        both = see_pattern(weights), scoring
        return shards.run(lambda v, both: dense.apply_pattern(both[0], v, both[1]), (v,), both, whole=1), logsumexp


def _for_each_device(x: Array, q: Array) -> Array:
    """Key or value heads repeated until they divide between the devices that share the query heads."""
    *rest, heads, width = x.shape
    copies = math.lcm(heads, layouts.ways(layouts.spec(q)[-2], q)) // heads
    if copies == 1:
        return x
    x = layouts.place(x, layouts.spec(x)[:-2])
    return spread(x[..., None, :], (*rest, heads, copies, width)).reshape(*rest, heads * copies, width)


def _by_kernel(backend: str, with_logsumexp: bool, q: Array, k: Array, v: Array, scoring: Scoring) -> list[Array]:
    batch = q.shape[:-3]

    def flatten(x: Array) -> Array:
        shared = all(size == 1 for size in x.shape[: len(batch)])
        x = x if shared else spread(x, batch + x.shape[len(batch) :])
        return layouts.merge_leading(x, len(batch))

    q_rows, k, v, scoring = jax.tree.map(flatten, (q, k, v, scoring))
    results = primitive.attention(q_rows, k, v, scoring, backend, with_logsumexp)
    return [layouts.split_leading(x, batch, layouts.spec(q)[:-3]) for x in results]
