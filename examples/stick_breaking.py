"""Stick-breaking attention (Tan et al., 2024): from the nearest back, each earlier token takes a share of what is left.

    βₜₛ = σ(qₜ · kₛ / √d)        Aₜₛ = βₜₛ (1 − βₜ,ₛ₊₁) … (1 − βₜ,ₜ₋₁)        yₜ = Σ Aₜₛ vₛ over s < t

There is no softmax, so `site.attend` cannot compute it. `site.map_queries` takes the function for one query instead.
The product is a sum of logarithms here. It favours recent tokens, so the model needs no positions.
"""

import counting
import jax
import jax.numpy as jnp

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="none")


def break_stick(q, keys, visible):
    q, (k, v) = jax.tree.map(lambda x: x.astype(jnp.float32), (q, keys))
    k, v = (jnp.repeat(x, len(q) // x.shape[1], axis=1) for x in (k, v))
    is_earlier = visible & (visible.cumsum() < visible.sum())  # The last visible key is the token's own.
    scores = jnp.einsum("hc,shc->hs", q, k) * q.shape[-1] ** -0.5
    log_passed = jnp.where(is_earlier, jax.nn.log_sigmoid(-scores), 0)
    log_shares = scores + jax.lax.cumsum(log_passed, axis=1, reverse=True)  # As log β = score + log(1 − β).
    return jnp.einsum("hs,shc->hc", jnp.exp(jnp.where(is_earlier, log_shares, -jnp.inf)), v)


class StickBreaking(jf.Part):
    attention: jf.AttentionParams

    def __call__(self, h, *, site):
        q, k, v = site.project(self.attention, h)
        z = site.map_queries(break_stick, q, (k, v))
        return site.apply(self.attention.out, z.reshape(*h.shape[:-1], -1).astype(h.dtype))


def init(key, cfg):
    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention", StickBreaking)


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
