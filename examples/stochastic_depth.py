"""Stochastic depth (Huang et al., 2016) in the post slots. Its rate is an array, so one `vmap` trains a sweep."""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(
    d_model=32, num_heads=4, num_layers=4, vocab_size=10, causal=True, norm_placement="pre", scan_layers=True
)


class DropPath(jf.Part):
    """Drops a whole row's branch. The chance rises with depth, up to `site.cond` in the last layer."""

    def __call__(self, h, *, site):
        if site.key is None:
            return h
        keep = 1 - site.cond * (site.layer + 1) / site.cfg.num_layers
        return h * jax.random.bernoulli(site.key, keep, (*h.shape[:-2], 1, 1)) / keep


def init(key, cfg):
    def with_drops(block):
        return block.replace(attention_post=DropPath(), ffn_post=DropPath())

    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*", with_drops)


def loss(params, data_key, rate, key=None):
    """The loss on the second copy of six random tokens."""
    tokens = jnp.tile(jax.random.randint(data_key, (32, 6), 0, CFG.vocab_size), 2)
    logits = jf.transformer(params, tokens, CFG, key=key, cond=rate)
    return training.next_token_loss(logits, tokens, weights=jnp.arange(12) >= 6)[0]


def train(rate, steps):
    def step(carry, key):
        params, moments = carry
        data_key, drop_key = jax.random.split(key)
        updates, moments = optimizer.update(jax.grad(loss)(params, data_key, rate, drop_key), moments)
        return (optax.apply_updates(params, updates), moments), None

    params, optimizer = init(jax.random.key(0), CFG), optax.adam(3e-3)
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(jax.random.key(1), steps))
    return loss(params, jax.random.key(2), rate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    rates, steps = jnp.array([0.0, 0.4, 0.8]), parser.parse_args().steps
    for rate, final in zip(rates, jax.jit(jax.vmap(lambda rate: train(rate, steps)))(rates), strict=True):
        print(f"rate {rate:.1f}: loss {final:.3f}")
