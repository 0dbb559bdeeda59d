"""A tiny task for the examples that define a part: go on counting in steps of 1, 2 or 3, modulo the vocabulary.

One token does not tell the step, so a model learns this only if it mixes tokens.
"""

import jax
import jax.numpy as jnp
import optax

import jaxformer as jf
from jaxformer import training

VOCAB = 20
PROMPT = [2, 5, 8]


def sequences(key, count):
    start, stride = (jax.random.randint(k, (count, 1), 0, 3 * VOCAB) for k in jax.random.split(key))
    return (start + (1 + stride % 3) * jnp.arange(10)) % VOCAB


def next_token_loss(params, tokens, cfg):
    return training.next_token_loss(jf.transformer(params, tokens, cfg), tokens)


def train(params, cfg, steps=300, loss=next_token_loss):
    def loss_fn(params, _, key):
        return loss(params, sequences(key, 32), cfg)

    optimizer = optax.adam(3e-3)
    state, step = training.init_state(params, optimizer, jax.random.key(1)), training.make_step(loss_fn, optimizer)
    for _ in range(steps):
        state, _ = step(state, None)
    return state.params


def demonstrate(init, cfg, loss=next_token_loss):
    """Train a model, check that it gives one answer per token, and let it count. Returns the trained params."""
    params = train(init(jax.random.key(0), cfg), cfg, loss=loss)
    print(jf.check(params, sequences(jax.random.key(2), 2), cfg))
    print(PROMPT, "goes on as", jf.generate(params, jnp.array(PROMPT), cfg, max_new_tokens=5).tolist())
    return params


def print_cache_share(params, cfg):
    ours, stock = (
        sum(x.nbytes for x in jax.tree.leaves(cache))
        for cache in (jf.init_cache(cfg, (), 1000, params=params), jf.init_cache(cfg, (), 1000))
    )
    print(f"Its cache is {ours / stock:.0%} of the stock model's")
