"""All that follows the projections in attention: RoPE, the cache, the mask, dropout and the back end."""

import jax.numpy as jnp
from jax import Array

from jaxformer.kernels import dispatch
from jaxformer.kernels.scoring import of_keys, of_queries
from jaxformer.layers.positions import rotate
from jaxformer.layers.scope import Scope


def attend(q: Array, k: Array, v: Array, scope: Scope) -> Array:
    """Each head's output [*batch, T, heads, head_dim]."""
    assert scope.relations is not None
    scoring, rotation = scope.relations.scoring, scope.relations.rotation
    if rotation is not None:
        q, k = rotate(q, *rotation), rotate(k, *rotation)
    q, k, v = scope.tap("q", q), scope.tap("k", k), scope.tap("v", v)
    if scope.cache is not None:
        k, v = scope.cache.extend(k, v)
    scope.taps.seen |= {"scores", "pattern"}
    if scope.taps.probe.wants("scores") or scope.taps.probe.wants("pattern"):
        return scope.tap("z", _in_full_view(q, k, v, scope))
    return scope.tap("z", dispatch.attend(q, k, v, scoring, scope.key, scope.cfg.backend))


def _in_full_view(q: Array, k: Array, v: Array, scope: Scope) -> Array:
    """Dense attention, whose scores and weights `trace` can see."""
    assert scope.relations is not None
    if callable(scope.cfg.backend):
        raise ValueError("'scores' and 'pattern' run dense attention, which would replace the function in cfg.backend")
    scoring, valid = scope.relations.scoring, scope.mask.valid

    def without_padding(x: Array, fill: float) -> Array:
        if valid is None:
            return x
        return jnp.where(of_queries(valid) if scoring.cached else of_queries(valid) & of_keys(valid), x, fill)

    def see_scores(scores: Array) -> Array:  # An edit cannot bring back a hidden key.
        return scope.tap("scores", scores, lambda scores: without_padding(scoring.hide(scores), -jnp.inf))

    def see_pattern(weights: Array) -> Array:
        return scope.tap("pattern", weights, lambda weights: without_padding(weights, 0))

    return dispatch.attend_through(see_scores, see_pattern, q, k, v, scoring, scope.key)
