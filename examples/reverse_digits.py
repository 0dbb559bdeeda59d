"""The encoder-decoder of Vaswani et al. (2017) learns to reverse strings of up to 8 digits."""

import argparse

import jax
import numpy as np
import optax

import jaxformer as jf
from jaxformer import training

START, END, LONGEST = 10, 11, 8
ENCODER = jf.Config(d_model=32, num_heads=4, num_layers=1)  # With no vocab_size, it shares the decoder's table.
CFG = ENCODER.replace(encoder=ENCODER, num_layers=2, causal=True, vocab_size=12)


def make_batch(seed, size):
    """Digits with an end token, and their reverse between a start and an end token. Both are padded with END."""
    rng = np.random.default_rng(seed)
    source, target = np.full((size, LONGEST + 1), END), np.full((size, LONGEST + 2), END)
    for row, length in enumerate(rng.integers(1, LONGEST + 1, size)):
        digits = rng.integers(0, 10, length)
        source[row, :length], target[row, : length + 1] = digits, [START, *digits[::-1]]
    return source, target


def up_to_the_end(tokens):
    return jf.Mask(valid=(tokens == END).cumsum(axis=-1) <= 1)


def loss_fn(params, batch, key):
    source, target = batch
    context = jf.encode_source(params, source, CFG, mask=up_to_the_end(source))
    return training.model_loss(
        params, target, CFG, mask=up_to_the_end(target), context=context, context_mask=up_to_the_end(source)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 10, steps))
    state = training.init_state(jf.init_transformer(jax.random.key(0), CFG), optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer)
    for index in range(steps):
        state, _ = step(state, make_batch(index, 32))

    source, target = make_batch(steps, 200)
    mask = up_to_the_end(source)
    context = jf.encode_source(state.params, source, CFG, mask=mask)
    new = jf.generate(
        state.params, target[:, :1], CFG, max_new_tokens=LONGEST + 1, eos_id=END, context=context, context_mask=mask
    )
    print(f"{source[0][source[0] < 10]} became {new[0][new[0] < 10]}")
    print(f"{(new == target[:, 1:]).all(axis=-1).mean():.0%} of 200 new strings are reversed exactly")
