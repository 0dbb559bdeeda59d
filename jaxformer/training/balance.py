"""The experts' balance loss."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks
from jaxformer._core.dtypes import widened
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.masks import Mask


def balance_loss(
    router_logits: Float[ArrayLike, "layers *batch length experts"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    chosen: Array | None = None,
) -> Array:
    r"""Compute the auxiliary load-balancing loss of a mixture of experts (Fedus et al., 2022).

    $$
    L = E \sum_{e=1}^{E} f_e \, p_e
    $$

    There are $E$ experts. $f_e$ is the share of the routing choices that go to expert $e$, and $p_e$ is the mean
    probability that the router gives it. Both are taken over the real tokens. The probabilities are always the softmax
    of the logits, whatever scoring the layer's `Routing` uses.

    The loss is averaged over the layers that have experts. A layer with no router captures zeros, so a layer whose
    logits are all zero is left out, unless that is true of every layer.

    The shares are those of the tokens in this one call. So with gradient accumulation, each microbatch is balanced
    separately, and the gradient differs from that of the whole batch.

    Args:
        router_logits: What `trace` captures as `"router_logits"`, `[layers, *batch, length, experts]`.
        cfg: The model's config, which must set `active_experts`.
        mask: The `Mask` that the model was given. Its padding is left out of the loss.
        chosen: What `trace` captures as `"chosen_experts"`, `[layers, *batch, length, active_experts]`. It is
            required, because a `Routing` with a bias or groups can send a token past its highest logits.

    Returns:
        A scalar, which is 1 when the load is even. Add a small multiple of it to the main loss.

    Raises:
        ValueError: If no layer of `cfg` has `active_experts`, if the first axis of `router_logits` is not
            `cfg.num_layers` long, or if `chosen` is missing or its shape does not match.
    """
    masks.check_concrete("mask", mask)
    logits = widened(checks.floats("router_logits", router_logits, "layers", "length", "experts"))
    if len(logits) != cfg.num_layers or all(layer.active_experts is None for layer in period(cfg)):
        raise ValueError(
            f"balance_loss needs cfg.active_experts to be set, and router_logits with a first axis of "
            f"{cfg.num_layers} layers; got router_logits of shape {logits.shape}"
        )
    if chosen is None:
        raise ValueError(
            "balance_loss needs chosen=, because the logits alone do not say where each token went. Trace with "
            "capture=('router_logits', 'chosen_experts'), and pass chosen=captured['chosen_experts']"
        )
    if checks.integers("chosen", chosen).shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"chosen must have the leading axes of router_logits, {logits.shape[:-1]}, and then one for the active "
            f"experts; got shape {jnp.shape(chosen)}"
        )
    valid, experts = masks.read(mask, logits.shape[1:-1]).valid, logits.shape[-1]
    logits = jnp.moveaxis(masks.poison_if_faulty(jnp.moveaxis(logits, 0, -1), mask, logits.ndim - 3), -1, 0)

    def mean_over_tokens(x: Array) -> Array:
        axes = tuple(range(x.ndim - 1))
        count = masks.zero_padding(jnp.ones_like(x), valid).sum(axis=axes)
        return masks.zero_padding(x, valid).sum(axis=axes) / jnp.maximum(count, 1)

    losses, has_router = [], []
    for index, layer in enumerate(map(cfg.for_layer, range(cfg.num_layers))):
        if layer.active_experts is not None:
            of_layer = masks.zero_padding(logits[index], valid)
            shares = jax.nn.softmax(of_layer)
            is_chosen = jax.nn.one_hot(chosen[index], experts, dtype=shares.dtype)
            losses.append(experts * (mean_over_tokens(is_chosen.mean(axis=-2)) * mean_over_tokens(shares)).sum())
            has_router.append((of_layer != 0).any())
    counts = jnp.stack(has_router)
    return jnp.stack(losses).mean(where=counts | ~counts.any())
