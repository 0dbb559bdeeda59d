"""`attention`: check a call, give each device its share, and hand it to a back end."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer import masks
from jaxformer._core import checks
from jaxformer._core.dtypes import at_least_float32, spread, widened
from jaxformer.config import BACKENDS, Backend
from jaxformer.kernels import primitive, registry
from jaxformer.kernels.backends import dense
from jaxformer.kernels.scoring import Scoring, make_scoring
from jaxformer.kernels.shards import Shards
from jaxformer.masks import Mask
from jaxformer.sharding import layouts


def attention(
    q: Float[ArrayLike, "*batch T heads head_dim"],
    k: Float[ArrayLike, "*batch S kv_heads head_dim"],
    v: Float[ArrayLike, "*batch S kv_heads head_dim"],
    *,
    causal: bool = False,
    window: int | None = None,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    backend: Backend = "auto",
) -> Float[Array, "*batch T heads head_dim"]:
    """softmax(scale · Q Kᵀ + bias) V for each head (Vaswani et al., 2017). A query that may see nothing gives zeros.

    Args:
        q, k, v: `heads` is a multiple of `kv_heads`. When T ≠ S the queries are the last T positions.
        causal: a query sees no later key.
        window: a query sees keys less than this many slots away.
        mask: padding, packing and pairs. `valid` and `segments` describe the keys.
        bias: added to the scores; [T, S] or [*batch, heads or 1, T, S].
        scale: a scalar, by default 1 / √head_dim.
        dropout: the share of attention weights dropped when `key` is given.
        backend: "auto", "dense", "tiled", "cudnn", "splash", or a function with this signature less `backend`.

    >>> zeros, v = jnp.zeros((3, 1, 1)), jnp.array([2.0, 4.0, 6.0]).reshape(3, 1, 1)
    >>> attention(zeros, zeros, v, causal=True).ravel().tolist()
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
    causal, dropout = checks.flag("causal", causal), checks.number("dropout", dropout, below=1.0)
    return _attention(q, k, v, mask, bias, gain, key, causal, window, scale, dropout, backend)


@functools.partial(jax.jit, static_argnames=("causal", "window", "scale", "dropout", "backend"))
def _attention(
    q: Any, k: Any, v: Any, mask: Mask | None, bias: Any, gain: Any, key: Array | None,
    causal: bool, window: int | None, scale: float | None, dropout: float, backend: Backend,
) -> Array:  # fmt: skip
    q = checks.floats("q", q, "T", "heads", "head_dim")
    k, v = (checks.floats(name, x, "S", "kv_heads", "head_dim", last=q.shape[-1]) for name, x in (("k", k), ("v", v)))
    *batch, queries, heads, width = q.shape
    if k.shape != v.shape or k.shape[:-3] != q.shape[:-3] or heads % k.shape[-2]:
        raise ValueError(
            f"k and v must both have shape [*batch, S, kv_heads, head_dim], with q's batch axes and kv_heads "
            f"dividing q's heads; got q {q.shape}, k {k.shape} and v {v.shape}"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if gain is not None:
        if jnp.ndim(gain):
            raise ValueError(f"scale must be a scalar, got shape {jnp.shape(gain)}")
        q = (widened(q) * jnp.asarray(gain).astype(at_least_float32(q.dtype))).astype(q.dtype)
    mask = masks.read(mask, k.shape[:-2])
    scale = width**-0.5 if scale is None else scale
    shape = (*batch, heads, queries, k.shape[-3])
    scoring = make_scoring(shape, mask, bias, causal=causal, window=window, scale=scale, dropout=dropout)
    return attend(q, masks.zero_padding(k, mask.valid), masks.zero_padding(v, mask.valid), scoring, key, backend)


def attend(q: Array, k: Array, v: Array, scoring: Scoring, key: Array | None, backend: Backend) -> Array:
    """Attention on checked arrays whose padded keys and values are finite."""
    if callable(backend):
        with registry.labelled("custom", "a function was given"):
            return _call_users(backend, q, k, v, scoring, key)
    k, v = _for_each_device(k, q), _for_each_device(v, q)
    scoring, shards = scoring.seeded(key, q), Shards(q, k)
    if reason := registry.reason_for_definition(backend, q, k):
        with registry.labelled("dense", reason):
            return shards.run(dense.attention, (q, k, v), scoring)
    return shards.run(functools.partial(_by_kernel, backend), (q, k, v), scoring)


def attend_through(
    see_scores: Callable[[Array], Array], see_pattern: Callable[[Array], Array],
    q: Array, k: Array, v: Array, scoring: Scoring, key: Array | None,
) -> Array:  # fmt: skip
    """Dense attention that passes its masked scores, and then its weights before dropout, through two functions."""
    scoring, shards = scoring.seeded(key, q), Shards(q, k)
    with registry.labelled("dense", "the pattern is traced"):
        scores = see_scores(shards.run(dense.scores, (q, k), scoring, out=shards.scores))
        weights = see_pattern(dense.softmax(scores))
        return shards.run(lambda v, both: dense.apply_pattern(both[0], v, both[1]), (v,), (weights, scoring))


def _for_each_device(x: Array, q: Array) -> Array:
    """Key or value heads repeated until they divide between the devices that share the query heads."""
    *rest, heads, width = x.shape
    copies = math.lcm(heads, layouts.ways(layouts.spec(q)[-2], q)) // heads
    if copies == 1:
        return x
    x = layouts.place(x, layouts.spec(x)[:-2])
    return spread(x[..., None, :], (*rest, heads, copies, width)).reshape(*rest, heads * copies, width)


def _by_kernel(backend: str, q: Array, k: Array, v: Array, scoring: Scoring) -> Array:
    batch = q.shape[:-3]

    def flatten(x: Array) -> Array:
        shared = all(size == 1 for size in x.shape[:-3])
        x = x if shared else spread(x, batch + x.shape[-3:])
        return layouts.merge_leading(x, len(batch))

    flat = jax.tree.map(flatten, (q, k, v, scoring))
    out = primitive.attention(*flat, backend=backend)  # type: ignore[misc]
    return layouts.split_leading(out, batch, layouts.spec(q)[:-3])


# The features that can be put into `attention`'s own words.
_USERS_SUPPORT = {"causality", "window", "padding", "packing", "pairs", "cache", "bias", "ALiBi"}


def _call_users(
    backend: Callable[..., Array], q: Array, k: Array, v: Array, scoring: Scoring, key: Array | None
) -> Array:
    if unsupported := scoring.features() - _USERS_SUPPORT:
        raise ValueError(f"a function as backend cannot be given {' or '.join(sorted(unsupported))}")
    *batch, queries, _, _ = q.shape
    keys = k.shape[-3]

    def per_key(x: Array | None) -> Array | None:
        return None if x is None else jnp.broadcast_to(x[..., 0, 0, :], (*batch, keys))

    def per_pair(x: Array | None) -> Array | None:
        if x is None or all(size == 1 for size in x.shape[:-2]):
            return None if x is None else jnp.broadcast_to(x.reshape(x.shape[-2:]), (queries, keys))
        return spread(x, (*batch, x.shape[-3], queries, keys))

    if scoring.cached or scoring.cross_segments:
        mask, causal, window = Mask(pairs=per_pair(scoring.allowed())), False, None
    else:
        mask = Mask(per_key(scoring.valid), per_key(scoring.key_segment), per_pair(scoring.pairs))
        causal, window = scoring.causal, scoring.window
    bias = per_pair(scoring.offsets(at_least_float32(q.dtype)))
    out = backend(
        q, k, v, causal=causal, window=window, mask=mask if jax.tree.leaves(mask) else None,
        bias=bias, scale=scoring.scale, dropout=scoring.dropout, key=key,
    )  # fmt: skip
    if jnp.shape(out) != q.shape:
        raise ValueError(f"backend must return an array of q's shape {q.shape}, got {jnp.shape(out)}")
    return out.astype(q.dtype)
