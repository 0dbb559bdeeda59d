"""An attention-only model (Elhage et al., 2021) learns to copy, and the logit lens shows in which layer it does."""

import jax
import jax.numpy as jnp
import optax

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=10, causal=True, norm_placement="pre")


def init(key, cfg):
    def without_ffn(block):
        return block.replace(ffn=None, ffn_norm=None)

    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*", without_ffn)


def sample(key):
    """Six random tokens, twice."""
    return jnp.tile(jax.random.randint(key, (64, 6), 0, CFG.vocab_size), 2)


def loss_fn(params, _, key):
    tokens = sample(key)
    return training.next_token_loss(jf.transformer(params, tokens, CFG), tokens, weights=jnp.arange(12) >= 6)


if __name__ == "__main__":
    optimizer = optax.adam(1e-2)
    state = training.init_state(init(jax.random.key(0), CFG), optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer)
    for _ in range(300):
        state, _ = step(state, None)
    print(jf.summary(state.params))

    tokens = sample(jax.random.key(2))
    _, seen = jf.trace(jf.transformer, state.params, tokens, CFG, capture=["resid_pre", "resid_post"])
    stream = jnp.concatenate([seen["resid_pre"][:1], seen["resid_post"]])
    guesses = jf.unembed(state.params, stream, CFG).argmax(axis=-1)
    for depth, guess in enumerate(guesses):
        print(f"After {depth} layers, {(guess[:, 5:-1] == tokens[:, 6:]).mean():.0%} of the copy is right")
