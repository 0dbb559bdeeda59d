"""All that follows the projections in attention: RoPE, the cache, the mask, dropout and the back end."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxformer.kernels import dispatch
from jaxformer.kernels.scoring import Scoring, of_keys, of_queries
from jaxformer.layers.positions import rotate
from jaxformer.layers.scope import Scope


def attend(q: Array, k: Array, v: Array, scope: Scope, score: Any = None, with_logsumexp: bool = False) -> Any:
    """Each head's output [*batch, T, heads, value_dim], or that and the logsumexp."""
    relations = scope.relations
    assert relations is not None
    scoring, rotation = relations.scoring, relations.rotation
    named = {"the stack's score": relations.shared_score, f"the score in {scope.slot!r}": score}
    if named := {name: fn for name, fn in named.items() if fn is not None}:
        scoring = scoring.with_scores(named, relations.at(q.shape[:-3], q.shape[-2]), q.dtype)
    if rotation is not None:
        q, k = rotate(q, *rotation), rotate(k, *rotation)
    q, k, v = scope.tap("q", q), scope.tap("k", k), scope.tap("v", v)
    if scope.cache is not None:
        k, v = scope.cache.extend(k, v)
    scope.taps.seen |= {"scores", "pattern"}
    if scope.taps.probe.wants("scores") or scope.taps.probe.wants("pattern"):
        z, *rest = _in_full_view(q, k, v, scoring, scope)
    else:
        z, *rest = dispatch.attend(q, k, v, scoring, scope.key, scope.cfg.backend, with_logsumexp)
    return (scope.tap("z", z), *rest) if with_logsumexp else scope.tap("z", z)


def _in_full_view(q: Array, k: Array, v: Array, scoring: Scoring, scope: Scope) -> Sequence[Array]:
    """Dense attention, whose scores and weights `trace` can see."""
    if callable(scope.cfg.backend):
        raise ValueError("'scores' and 'pattern' run dense attention, which would replace the function in cfg.backend")
    valid = scope.mask.valid

    def without_padding(x: Array, fill: float) -> Array:
        if valid is None:
            return x
        return jnp.where(of_queries(valid) if scoring.cached else of_queries(valid) & of_keys(valid), x, fill)

    def see_scores(scores: Array) -> Array:  # An edit cannot bring back a hidden key.
        hidden = scores == -jnp.inf
        return scope.tap("scores", scores, lambda new: without_padding(jnp.where(hidden, -jnp.inf, new), -jnp.inf))

    def see_pattern(weights: Array) -> Array:
        return scope.tap("pattern", weights, lambda weights: without_padding(weights, 0))

    return dispatch.attend_through(see_scores, see_pattern, q, k, v, scoring, scope.key)
