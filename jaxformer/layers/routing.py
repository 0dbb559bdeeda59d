"""From a router's logits to each token's experts and their shares."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import checks
from jaxformer._core.parts import Part, field
from jaxformer.layers.linear import feature_vector


class Routing(Part):
    """The options for how a mixture of experts chooses and weights each token's experts.

    Put it in the `routing` field of an `Experts`. The defaults give plain top-k routing with a softmax. Sigmoid scores,
    groups and the bias follow DeepSeek-AI (2024), "DeepSeek-V3 Technical Report". Each token is routed in these steps:

    1. The router's output is multiplied by `logit_scale`, which gives the logits.
    2. The scores are the softmax or the sigmoid of the logits.
    3. With groups, the token keeps only its `active_groups` best groups. A group is ranked by the sum of its two
       highest values of `score + bias`.
    4. The token chooses the `cfg.active_experts` experts with the highest `score + bias`.
    5. The chosen experts' scores, without the bias, are their weights. `Experts.renormalize` makes these sum to 1.
    6. The weights are multiplied by `expert_scale` and `scale`.

    Attributes:
        bias: A bias for load balancing, `[experts]`, or None. It affects only which experts are chosen, so it gets no
            gradient. Update it yourself from the load, which `trace` captures as `"chosen_experts"`.
        expert_scale: A learned factor on each expert's weight, `[experts]`, or None.
        scoring: `"softmax"` or `"sigmoid"`.
        groups: The number of equal groups of consecutive experts. It must divide the number of experts.
        active_groups: How many groups each token may use. It is required if `groups` is more than 1. That many groups
            must hold at least `cfg.active_experts` experts.
        scale: A constant factor on all the weights.
        logit_scale: A constant factor on the router's output.
    """

    bias: Array | None = field("routes", default=None)
    expert_scale: Array | None = field("routes", default=None)
    scoring: str = field(static=True, default="softmax")
    groups: int = field(static=True, default=1)
    active_groups: int | None = field(static=True, default=None)
    scale: float = field(static=True, default=1.0)
    logit_scale: float = field(static=True, default=1.0)


def chosen_experts(routing: Routing, logits: Array, active: int) -> Array:
    """Each token's experts, [..., active]."""
    merit = lax.stop_gradient(_scores(routing, logits))
    if routing.bias is not None:
        merit += feature_vector("Routing.bias", lax.stop_gradient(routing.bias), merit)
    return lax.top_k(_within_best_groups(routing, merit, active), active)[1]


def shares_of(chosen: Array, routing: Routing, logits: Array, renormalize: bool) -> Array:
    """The factor on the output of each of the `chosen` experts, [..., active]."""
    scores = _scores(routing, logits)
    shares = _of_chosen(scores, chosen)
    if renormalize:  # Sigmoids can all round to zero.
        shares = shares / jnp.maximum(shares.sum(axis=-1, keepdims=True), 1e-18)
    if routing.expert_scale is not None:
        shares *= _of_chosen(feature_vector("Routing.expert_scale", routing.expert_scale, scores), chosen)
    return shares * routing.scale


def _scores(routing: Routing, logits: Array) -> Array:
    checks.one_of("Routing.scoring", routing.scoring, ("softmax", "sigmoid"))
    return jax.nn.softmax(logits) if routing.scoring == "softmax" else jax.nn.sigmoid(logits)


def _of_chosen(by_expert: Array, chosen: Array) -> Array:
    return (jax.nn.one_hot(chosen, by_expert.shape[-1], dtype=by_expert.dtype) * by_expert[..., None, :]).sum(axis=-1)


def _within_best_groups(routing: Routing, merit: Array, active: int) -> Array:
    """`merit` [..., experts], with -inf outside each token's best groups."""
    experts, groups, kept = merit.shape[-1], routing.groups, routing.active_groups
    if kept is None and groups == 1:
        return merit
    if kept is None:
        raise ValueError(f"Routing.groups={groups} needs active_groups, the number of groups that a token may use")
    size = experts // checks.positive_int("Routing.groups", groups)
    if experts % groups or checks.positive_int("Routing.active_groups", kept, groups) * size < active:
        raise ValueError(
            f"{experts} experts must divide into groups={groups}, and active_groups={kept} of those groups must hold "
            f"the {active} active experts"
        )
    by_group = merit.reshape(*merit.shape[:-1], groups, size)
    best = lax.top_k(lax.top_k(by_group, min(2, size))[0].sum(axis=-1), kept)[1]
    is_kept = jax.nn.one_hot(best, groups, dtype=bool).any(axis=-2)
    return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(merit.shape)
