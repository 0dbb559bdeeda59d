"""Gated attention (Qiu et al., 2025) as a part of your own. It learns to count, and generates from a cache."""

import jax
import jax.numpy as jnp
import optax
from flax import struct

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=20, causal=True, positions="rope")


class GatedAttention(struct.PyTreeNode):
    """Each head's output is multiplied by a sigmoid of the input, before the output projection."""

    attention: jf.AttentionParams
    gate: jf.Linear

    def __call__(self, h, *, site):
        def heads(projection):
            return jf.linear(projection, h).reshape(*h.shape[:-1], -1, site.cfg.head_size)

        z = site.attend(heads(self.attention.query), heads(self.attention.key), heads(self.attention.value))
        gate = site.tap("gate", jax.nn.sigmoid(heads(self.gate)))
        return jf.linear(self.attention.out, (z * gate).reshape(*h.shape[:-1], -1))


def init(key, cfg):
    def gated(attention):
        return GatedAttention(attention, jax.tree.map(jnp.zeros_like, attention.query))

    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention", gated)


def loss_fn(params, _, key):
    """Sequences that count in steps of 1, 2 or 3, modulo the vocabulary."""
    start, stride = (jax.random.randint(k, (64, 1), 0, 60) for k in jax.random.split(key))
    tokens = (start + (1 + stride % 3) * jnp.arange(10)) % CFG.vocab_size
    return training.next_token_loss(jf.transformer(params, tokens, CFG), tokens)


if __name__ == "__main__":
    optimizer = optax.adam(3e-3)
    state = training.init_state(init(jax.random.key(0), CFG), optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer)
    for _ in range(400):
        state, _ = step(state, None)
    prompt = jnp.array([2, 5, 8])
    print("2, 5, 8 go on as", jf.generate(state.params, prompt, CFG, max_new_tokens=5).tolist())
    _, seen = jf.trace(jf.transformer, state.params, prompt, CFG, capture="gate")
    print("The mean gate of each layer:", seen["gate"].mean(axis=(1, 2, 3)))
