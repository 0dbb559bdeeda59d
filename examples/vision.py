"""A small Vision Transformer learns from scratch which way a bar in a noisy image points."""

import argparse

import jax
import numpy as np
import optax

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, norm_placement="pre", activation="gelu", positions="none")
DIRECTIONS = np.array([(0, 1), (1, 1), (1, 0), (1, -1)])


def make_batch(seed, size):
    rng = np.random.default_rng(seed)
    images, labels = rng.normal(0, 0.2, (size, 16, 16, 1)).astype(np.float32), rng.integers(0, 4, size)
    for image, label in zip(images, labels, strict=True):
        rows, columns = (rng.integers(4, 12, 2) + np.arange(-4, 5)[:, None] * DIRECTIONS[label]).T
        image[rows, columns] += 1
    return images, labels


def init(key):
    keys = jax.random.split(key, 3)
    return jf.TransformerParams(
        embedding=jf.init_patches(keys[0], CFG, image_size=16, patch_size=4, channels=1),
        stack=jf.init_stack(keys[1], CFG),
        head=jf.TaskHead(jf.init_linear(keys[2], CFG.d_model, 4), pooling="first"),  # The class token
    )


def loss_fn(params, batch, key):
    images, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(jf.transformer(params, images, CFG), labels).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    state, step = (
        training.init_state(init(jax.random.key(0)), optimizer, jax.random.key(1)),
        training.make_step(loss_fn, optimizer),
    )
    for index in range(steps):
        state, _ = step(state, make_batch(index, 32))
    images, labels = make_batch(steps, 500)
    is_right = jf.transformer(state.params, images, CFG).argmax(axis=-1) == labels
    print(f"{is_right.mean():.0%} of 500 new images are right")
