"""Reward a small model for counting upward, and train it on its own samples.

The loss is PPO's clipped one (Schulman et al., 2017). Each sample is judged against others from the same prompt, as in
GRPO (Shao et al., 2024).
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxformer as jf
from jaxformer import training

DIGITS, NEW, GROUP = 10, 6, 16
CFG = jf.Config(d_model=32, num_heads=4, num_layers=1, vocab_size=DIGITS, causal=True, positions="rope")
PROMPTS = jnp.broadcast_to(jnp.arange(DIGITS)[:, None, None], (DIGITS, GROUP, 1))  # A group for each first digit.


def reward(tokens):
    """The share of digits that are one more than the one before."""
    return (tokens[..., 1:] == (tokens[..., :-1] + 1) % DIGITS).mean(axis=-1)


@jax.jit
def roll_out(params, key):
    samples = jf.generate(params, PROMPTS, CFG, max_new_tokens=NEW, key=key, return_details=True)
    tokens = jnp.concatenate([PROMPTS, samples.tokens], axis=-1)
    rewards = reward(tokens)
    advantages = rewards - rewards.mean(axis=1, keepdims=True)
    return (tokens, samples.log_probs, advantages[..., None]), rewards.mean()


def loss_fn(params, batch, key):
    tokens, sampled_log_probs, advantages = batch
    log_probs = -training.model_loss(params, tokens, CFG, per_token=True)  # The prompt's one token is no target.
    ratio = jnp.exp(log_probs - sampled_log_probs)
    return -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=30)
args = parser.parse_args()

optimizer = optax.adam(1e-2)
state = training.init_state(jf.init_transformer(jax.random.key(0), CFG), optimizer, jax.random.key(1))
step = training.make_step(loss_fn, optimizer)
for index in range(args.rounds + 1):
    batch, mean_reward = roll_out(state.params, jax.random.key(100 + index))
    if index % 5 == 0:
        print(f"round {index}: reward {mean_reward:.2f}")
    for _ in range(2):  # The ratio lets one batch serve more than once.
        state, _ = step(state, batch)
