"""The post-norm block as a user of Flax NNX or Equinox would write it, holding jaxformer's weights.

Each builder returns `(weights, apply)` for a plain `jax.jit`, which has less overhead than either library's own.
"""

import equinox as eqx
import jax
from flax import nnx


class FlaxBlock(nnx.Module):
    def __init__(self, cfg, dtype):
        rngs, d = nnx.Rngs(0), cfg.d_model
        self.attention = nnx.MultiHeadAttention(cfg.num_heads, d, decode=False, dtype=dtype, rngs=rngs)
        self.up, self.down = nnx.Linear(d, 4 * d, dtype=dtype, rngs=rngs), nnx.Linear(4 * d, d, dtype=dtype, rngs=rngs)
        self.norm1, self.norm2 = (nnx.LayerNorm(d, epsilon=cfg.norm_eps, dtype=dtype, rngs=rngs) for _ in range(2))

    def __call__(self, x, mask):
        h = self.norm1(x + self.attention(x, mask=mask))
        return self.norm2(h + self.down(nnx.relu(self.up(h))))


def flax_block(params, cfg):
    model = FlaxBlock(cfg, params.ffn.up.kernel.dtype)
    pairs = [
        (getattr(model.attention, name), getattr(params.attention, name)) for name in ("query", "key", "value", "out")
    ]
    pairs += [(model.up, params.ffn.up), (model.down, params.ffn.down)]
    for theirs, ours in [*pairs, (model.norm1, params.attention_norm), (model.norm2, params.ffn_norm)]:
        for name, value in vars(ours).items():
            setattr(theirs, name, nnx.Param(value.reshape(getattr(theirs, name).shape)))
    graph, state = nnx.split(model)
    leaves, tree = jax.tree.flatten(state)

    def apply(leaves, x, mask):
        return nnx.merge(graph, tree.unflatten(leaves))(x, None if mask is None else mask[None, None])

    return leaves, apply


class EquinoxBlock(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    norm1: eqx.nn.LayerNorm
    norm2: eqx.nn.LayerNorm

    def __call__(self, x, mask):
        h = jax.vmap(self.norm1)(x + self.attention(x, x, x, mask=mask))
        return jax.vmap(self.norm2)(h + jax.vmap(self.down)(jax.nn.relu(jax.vmap(self.up)(h))))


def equinox_block(params, cfg):
    key, d = jax.random.key(0), cfg.d_model

    def holding(module, weight, bias):
        return eqx.tree_at(lambda m: (m.weight, m.bias), module, (weight, bias))

    def linear(ours):
        return holding(eqx.nn.Linear(*ours.kernel.shape, key=key), ours.kernel.T, ours.bias)

    attention = eqx.tree_at(
        lambda m: (m.query_proj, m.key_proj, m.value_proj, m.output_proj),
        eqx.nn.MultiheadAttention(cfg.num_heads, d, key=key),
        tuple(linear(getattr(params.attention, name)) for name in ("query", "key", "value", "out")),
    )
    norms = [
        holding(eqx.nn.LayerNorm(d, cfg.norm_eps), n.scale, n.bias) for n in (params.attention_norm, params.ffn_norm)
    ]
    model = EquinoxBlock(attention, linear(params.ffn.up), linear(params.ffn.down), *norms)
    weights, rest = eqx.partition(model, eqx.is_array)
    leaves, tree = jax.tree.flatten(weights)

    def apply(leaves, x, mask):
        return jax.vmap(eqx.combine(tree.unflatten(leaves), rest), (0, None))(x, mask)

    return leaves, apply
