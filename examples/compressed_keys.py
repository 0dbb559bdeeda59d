"""Attention over compressed keys, as in Native Sparse Attention (Yuan et al., 2025), beside a short local window.

    k̃ᵢ = φ_K(kᵢₙ, kᵢₙ₋₁, … kᵢₙ₋ₙ₊₁)        ṽᵢ = φ_V(vᵢₙ, vᵢₙ₋₁, … vᵢₙ₋ₙ₊₁)        (gₜ, g′ₜ) = σ(W_G hₜ)
    yₜ = gₜ Attention(qₜ, the k̃ᵢ and ṽᵢ with i n ≤ t) + g′ₜ Attention(qₜ, the keys and values of the latest n tokens)

`site.previous` gathers each token's latest n keys, which are both its local window and the input of φ. With `every=n`,
`site.map_queries` keeps only the result at the end of each block. So the cache holds one key for every n tokens, and
the n − 1 latest. The paper's φ is an MLP over blocks that overlap, and it has a third branch that selects blocks.
"""

import counting
import jax
import jax.numpy as jnp

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="rope")


def attend(q, keys, visible):
    """For one token, or for any leading axes. It gives zeros if no key is visible, as before the first block ends."""
    q, (k, v) = jax.tree.map(lambda x: x.astype(jnp.float32), (q, keys))
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))
    scores = jnp.einsum("...hc,...shc->...hs", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("...hs,...shc->...hc", jax.nn.softmax(scores, where=visible[..., None, :]), v)


class CompressedKeys(jf.Part):
    attention: jf.AttentionParams
    compress_key: jf.Linear  # From one head's n keys, side by side, to one key.
    compress_value: jf.Linear
    gates: jf.Linear  # Two outputs for each head.
    block: int = jf.field(static=True)

    def __call__(self, h, *, site):
        def latest(x):
            axis = h.ndim - 1
            return jnp.concatenate([jnp.expand_dims(x, axis), site.previous(x, self.block - 1)], axis)

        def compress(linear, window):
            by_head = window.swapaxes(-3, -2)
            return site.apply(linear, by_head.reshape(*by_head.shape[:-2], -1))

        q, k, v = site.project(self.attention, h)
        q, k, v = site.rotate(q), latest(site.rotate(k)), latest(v)
        compressed = compress(self.compress_key, k), compress(self.compress_value, v)
        far = site.map_queries(attend, q, compressed, every=self.block)
        near = attend(q, (k, v), latest(jnp.ones(h.shape[:-1], bool)))  # False before the sequence starts.
        gates = jax.nn.sigmoid(site.apply(self.gates, h).astype(jnp.float32)).reshape(*q.shape[:-1], 2)
        z = gates[..., :1] * far + gates[..., 1:] * near
        return site.apply(self.attention.out, z.reshape(*h.shape[:-1], -1).astype(h.dtype))


def init(key, cfg, block=3):
    keys = iter(jax.random.split(key, 1 + 3 * cfg.num_layers))

    def linear(d_in, d_out):
        return jf.init_linear(next(keys), d_in, d_out, use_bias=False, dtype=cfg.param_dtype)

    def compressed(attention):
        return CompressedKeys(
            attention,
            compress_key=linear(block * cfg.head_size, cfg.head_size),
            compress_value=linear(block * cfg.head_size, cfg.head_size),
            gates=linear(cfg.d_model, 2 * cfg.num_heads),
            block=block,
        )

    return jf.modify(jf.init_transformer(next(keys), cfg), "stack.blocks.*.attention", compressed)


if __name__ == "__main__":
    counting.print_cache_share(counting.demonstrate(init, CFG), CFG)
