"""Dynamic hyper-connections (Zhu et al., 2024): n residual streams, which each sublayer learns to read, mix and write.

For one token, H is [n, d_model], and starts as n copies of the embedding. With T a sublayer and its pre-norm:

    [A_m A_r] = A + s_α tanh(norm(H) W_α)        B = b + s_β tanh(norm(H) w_β)
    H ← B T(A_mᵀ H) + A_rᵀ H

A_m and B are columns of n, and A_r is [n, n]. The final norm takes the sum of the streams. The first stream is the
model's own, and the others go from layer to layer through `site.send` and `site.receive`.
"""

import itertools

import counting
import jax.numpy as jnp
from jax import Array

import jaxformer as jf

CFG = jf.Config(
    d_model=32,
    num_heads=4,
    num_layers=2,
    vocab_size=counting.VOCAB,
    causal=True,
    positions="rope",
    norm_placement="pre",
)


class Connection(jf.Part):
    """One sublayer. Its coefficients are side by side, [n, n + 2]: a column for A_m, n for A_r and one for B."""

    sublayer: jf.AttentionParams | jf.FeedForwardParams
    pre_norm: jf.Norm
    norm: jf.Norm
    static: Array = jf.field(role="vector")  # [n, n + 2]
    dynamic: jf.Linear  # From d_model to n + 2.
    gains: Array  # s_α and s_β.

    def __call__(self, x, *, site):
        n = len(self.static)
        others = site.receive("other streams", jnp.stack([x] * (n - 1), axis=-2))
        streams = jnp.concatenate([x[..., None, :], others], axis=-2)

        dynamic = jnp.tanh(site.apply(self.dynamic, site.apply(self.norm, streams)))
        static = jnp.broadcast_to(self.static.astype(x.dtype), dynamic.shape)
        s_alpha, s_beta = self.gains.astype(x.dtype)
        mix = static[..., :-1] + s_alpha * dynamic[..., :-1]
        write = static[..., -1:] + s_beta * dynamic[..., -1:]

        mixed = jnp.einsum("...nm,...nd->...md", mix, streams)
        h, streams = mixed[..., 0, :], mixed[..., 1:, :]
        streams += write * site.apply(self.sublayer, site.apply(self.pre_norm, h))[..., None, :]
        site.send("other streams", streams[..., 1:, :])
        return streams[..., 0, :]


class HyperBlock(jf.Part):
    attention: Connection
    ffn: Connection

    def __call__(self, x, *, site):
        return site.apply(self.ffn, site.apply(self.attention, x))


class NormOfSum(jf.Part):
    norm: jf.Norm

    def __call__(self, x, *, site):
        return site.apply(self.norm, x + site.receive("other streams", None).sum(axis=-2))


def init(key, cfg, n=4):
    """It starts as the pre-norm model: the sublayers read the streams in turn, and write to them all."""
    if cfg.norm_placement != "pre" or cfg.dropout:
        raise ValueError(f"these hyper-connections need norm_placement='pre' and dropout=0, got {cfg}")
    turns, identity = itertools.cycle(range(n)), jnp.eye(n, dtype=cfg.param_dtype)

    def connected(sublayer, pre_norm):
        static = jnp.column_stack([identity[next(turns)], identity, jnp.ones(n, cfg.param_dtype)])
        dynamic = jf.Linear(jnp.zeros((cfg.d_model, n + 2), cfg.param_dtype))
        return Connection(sublayer, pre_norm, jf.init_norm(cfg), static, dynamic, jnp.full(2, 0.01, cfg.param_dtype))

    def hyper(block):
        return HyperBlock(connected(block.attention, block.attention_norm), connected(block.ffn, block.ffn_norm))

    params = jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*", hyper)
    return jf.modify(params, "stack.final_norm", NormOfSum)


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
