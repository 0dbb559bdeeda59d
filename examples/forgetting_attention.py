"""Forgetting attention (Lin et al., 2025): each head has a gate by which a token fades all that came before it.

    fₜ = σ(w · hₜ + b)        cₜ = log f₁ + … + log fₜ        scoreᵢⱼ = qᵢ · kⱼ / √d + cᵢ − cⱼ

`site.scan` takes the running sum, which starts again in each sequence. `data=` brings it to the score function, and
caches it beside the keys. The gates tell near from far, so the model needs no other positions.
"""

import counting
import jax
import jax.numpy as jnp

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="none")


def running_sum(total, x):
    total = total + x.astype(total.dtype)
    return total, total


def fade(scores, at):
    return scores + (at.query_data - at.key_data)


class ForgettingAttention(jf.Part):
    attention: jf.AttentionParams
    forget: jf.Linear  # One output for each head.

    def __call__(self, h, *, site):
        log_gates = jax.nn.log_sigmoid(site.apply(self.forget, h))
        totals = site.scan(running_sum, jnp.zeros(site.cfg.num_heads, h.dtype), log_gates)
        z = site.attend(*site.project(self.attention, h), score=fade, data=totals)
        return site.apply(self.attention.out, z.reshape(*h.shape[:-1], -1))


def init(key, cfg):
    keys = iter(jax.random.split(key, 1 + cfg.num_layers))

    def forgetting(attention):
        forget = jf.init_linear(next(keys), cfg.d_model, cfg.num_heads, dtype=cfg.param_dtype)
        return ForgettingAttention(attention, forget)

    return jf.modify(jf.init_transformer(next(keys), cfg), "stack.blocks.*.attention", forgetting)


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
