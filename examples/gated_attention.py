"""Gated attention (Qiu et al., 2025) as a part of your own. It learns to count, and generates from a cache.

Y = (Concat(head₁ … headₙ) ⊙ σ(X W_G)) W_O
"""

import counting
import jax
import jax.numpy as jnp

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="rope")


class GatedAttention(jf.Part):
    """Each head's output is multiplied by a sigmoid of the input, before the output projection."""

    attention: jf.AttentionParams
    gate: jf.Linear

    def __call__(self, h, *, site):
        z = site.attend(*site.project(self.attention, h), score=self.attention.score)
        gate = site.tap("gate", jax.nn.sigmoid(site.apply(self.gate, h)).reshape(z.shape))
        return site.apply(self.attention.out, (z * gate).reshape(*h.shape[:-1], -1))


def init(key, cfg):
    def gated(attention):
        return GatedAttention(attention, jax.tree.map(jnp.zeros_like, attention.query))

    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention", gated)


if __name__ == "__main__":
    params = counting.demonstrate(init, CFG)
    _, seen = jf.trace(jf.transformer, params, jnp.array(counting.PROMPT), CFG, capture="gate")
    print("The mean gate of each layer:", seen["gate"].mean(axis=(1, 2, 3)))
