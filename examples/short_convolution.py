"""A short causal convolution before attention: a Canon layer (Allen-Zhu, 2025, "Physics of Language Models", 4.1).

    uₜ = hₜ + w₀ ⊙ hₜ + w₁ ⊙ hₜ₋₁ + w₂ ⊙ hₜ₋₂ + w₃ ⊙ hₜ₋₃        Y = MultiHead(U)

`site.previous` finds the earlier tokens across padding and in a cache, and never in another packed sequence.
`site.apply` runs the library's attention as if it were not wrapped.
"""

import counting
import jax.numpy as jnp
from jax import Array

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="rope")


class ConvolvedAttention(jf.Part):
    attention: jf.AttentionParams
    weights: Array  # [width, d_model]: for the token itself, and then for those before it.

    def __call__(self, h, *, site):
        window = jnp.concatenate([h[..., None, :], site.previous(h, len(self.weights) - 1)], axis=-2)
        return site.apply(self.attention, h + jnp.einsum("...wd,wd->...d", window, self.weights.astype(h.dtype)))


def init(key, cfg, width=4):
    """The weights start at zero, where this is the stock model."""

    def convolved(attention):
        return ConvolvedAttention(attention, jnp.zeros((width, cfg.d_model), cfg.param_dtype))

    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention", convolved)


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
