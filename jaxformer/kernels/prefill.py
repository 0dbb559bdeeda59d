"""A prompt into an empty cache, as the plain causal attention that fused kernels are quickest at.

The cache's first T slots then hold the prompt's real tokens in order, and causality hides the rest. `generate`
knows that its cache starts empty. Otherwise that is known only at run time, so the program holds both ways.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer.kernels.protocol import Call, Kernel, Target


def may_be(call: Call) -> bool:
    is_plain = call.scoring.at is None and call.scoring.split_over is None
    return call.scoring.cached and is_plain and not call.backward and call.q.shape[1] <= call.k.shape[1]


def _take(x: Array, order: Array, axis: int) -> Array:
    """Each row of `x` in its own `order` [batch, T] along `axis`."""
    order = jnp.expand_dims(order, [other for other in range(1, x.ndim) if other != axis])
    return jnp.take_along_axis(x, order, axis, mode="promise_in_bounds")


def _if_empty(call: Call) -> Call:
    """The call with its queries moved to their slots, beside the first T keys."""
    length, slots = call.q.shape[1], call.scoring.query_slot[:, 0, :, 0]
    index = jnp.arange(length, dtype=jnp.int32)
    # Padding shares its slot with the next real token, so the real one is the last query to have it.
    order = jax.vmap(lambda slots: jnp.zeros_like(index).at[slots].max(index, mode="drop"))(slots)

    def arrange(x: Array) -> Array:
        return x[..., :length] if x.shape[2] == 1 else _take(x[..., :length], order, axis=2)

    scoring = jax.tree.map(arrange, call.scoring)
    scoring = scoring.replace(query_slot=index[None, None, :, None], filled=None, starts_empty=False)
    return Call(_take(call.q, order, axis=1), call.k[:, :length], call.v[:, :length], scoring)


def shapes_if_empty(call: Call) -> Call:
    return Call(*jax.eval_shape(lambda *arrays: _if_empty(Call(*arrays))[:4], *call[:4]))


def kernel(fused: Kernel, otherwise: Kernel) -> Kernel:
    """`fused` while the cache is empty, and `otherwise` once it holds tokens."""

    def forward(call: Call, target: Target) -> tuple[Array, Array]:
        def into_empty() -> tuple[Array, Array]:
            out, logsumexp = fused.forward(_if_empty(call), target)
            slots = call.scoring.query_slot[:, 0, :, 0]
            return _take(out, slots, axis=1), _take(logsumexp, slots, axis=1)

        if call.scoring.starts_empty:
            return into_empty()
        return lax.cond(jnp.all(call.scoring.filled == 0), into_empty, lambda: otherwise.forward(call, target))

    return fused._replace(forward=forward)
