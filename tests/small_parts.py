"""A part that uses `send` and `receive`, and one that applies a block several times. Their twins are in twins.py."""

import jaxformer as jf


class ValueResidual(jf.Part):
    """The mean of a layer's values and the first layer's. That layer finds nothing to receive, and sends its own."""

    value: jf.Linear

    def __call__(self, h, *, site):
        v = site.apply(self.value, h)
        first = site.receive("first value", v)
        site.send("first value", first)
        return (v + first) / 2


def init_value_residual(key, cfg):
    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention.value", ValueResidual)


class Looped(jf.Part):
    """Each turn has the same weights, but its own dropout, and its own keys and values in the cache."""

    block: jf.BlockParams
    turns: int = jf.field(static=True)

    def __call__(self, x, *, site):
        for _ in range(self.turns):
            x = site.apply(self.block, x)
        return x


def init_looped_block(key, cfg, turns=3):
    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*", lambda block: Looped(block, turns))
