"""Value residuals (Zhou et al., 2024): every layer attends over the mean of its own values and the first layer's.

    Vₙ = Hₙ W_V        headₙ = softmax(Qₙ Kₙᵀ / √d) (Vₙ + V₁) / 2

Only the value projection changes. The first layer finds nothing to `receive`, so it is its own values that it sends.
"""

import counting

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="rope")


class ValueResidual(jf.Part):
    value: jf.Linear

    def __call__(self, h, *, site):
        v = site.apply(self.value, h)
        first = site.receive("first value", v)
        site.send("first value", first)
        return (v + first) / 2


def init(key, cfg):
    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention.value", ValueResidual)


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
