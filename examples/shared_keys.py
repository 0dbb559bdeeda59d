"""Cross-layer attention (Brandon et al., 2024): every second layer reads the keys and values of the layer before.

    even n:  headₙ = softmax(Qₙ Kₙᵀ / √d) Vₙ        odd n:  headₙ = softmax(Qₙ Kₙ₋₁ᵀ / √d) Vₙ₋₁

A layer that reads has no key or value weights, and stores nothing, so the cache is half the size.
"""

import itertools

import counting

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="rope")


class SharingAttention(jf.Part):
    """With key and value weights it shares what they give. Without, `k` and `v` are None, and it reads the latest."""

    attention: jf.AttentionParams

    def __call__(self, h, *, site):
        q, k, v = site.project(self.attention, h)
        z = site.attend(q, k, v, score=self.attention.score, share="keys")
        return site.apply(self.attention.out, z.reshape(*h.shape[:-1], -1))


def init(key, cfg, group=2):
    """The first of each `group` layers makes the keys and values for them all."""
    layers = itertools.count()

    def sharing(attention):
        reads = next(layers) % group > 0
        return SharingAttention(attention.replace(key=None, value=None, key_norm=None) if reads else attention)

    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention", sharing)


if __name__ == "__main__":
    counting.print_cache_share(counting.demonstrate(init, CFG), CFG)
