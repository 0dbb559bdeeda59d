"""A block that runs several times with the same weights, as in the Universal Transformer (Dehghani et al., 2019).

    X⁰ = X        Xⁱ⁺¹ = Block(Xⁱ)        Y = Xⁿ

The number of turns is fixed here, and the block is not told which turn it is in. Each call of `site.apply` has its own
dropout, and its own keys and values in the cache.
"""

import counting

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, vocab_size=counting.VOCAB, causal=True, positions="rope", norm_placement="pre")


class Looped(jf.Part):
    block: jf.BlockParams
    turns: int = jf.field(static=True)

    def __call__(self, x, *, site):
        for _ in range(self.turns):
            x = site.apply(self.block, x)
        return x


def init(key, cfg, turns=3):
    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*", lambda block: Looped(block, turns))


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
