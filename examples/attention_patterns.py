"""Sparse patterns of attention as mask rules, and a bias from a graph. It draws each one for 64 tokens.

Rows are queries and columns are keys. Hidden pairs are white.
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxformer as jf


def prefix(at):
    """The first 16 tokens see each other, and the rest are causal."""
    return (at.key <= at.query) | (at.key < 16)


def every_third(at):
    return (at.query - at.key) % 3 == 0


def local_or_global(at):
    """Each token sees its neighbours. The first four see, and are seen by, all the others (Beltagy et al., 2020)."""
    return (abs(at.query - at.key) < 6) | (at.key < 4) | (at.query < 4)


def near(at):
    """In an image that is 8 patches wide, each patch sees the 3 × 3 patches around it."""
    rows_apart = abs(at.query // 8 - at.key // 8)
    columns_apart = abs(at.query % 8 - at.key % 8)
    return (rows_apart <= 1) & (columns_apart <= 1)


def block_diffusion(at):
    """A noised copy of 32 tokens, followed by the clean copy, each in blocks of 8 (Arriola et al., 2025).

    A noised block sees itself and the clean blocks before it. A clean block sees itself and earlier clean blocks.
    """
    query_block, key_block = at.query % 32 // 8, at.key % 32 // 8
    key_is_clean = at.key >= 32
    same, earlier = key_block == query_block, key_block < query_block
    if_noised = jnp.where(key_is_clean, earlier, same)
    if_clean = key_is_clean & (earlier | same)
    return jnp.where(at.query < 32, if_noised, if_clean)


# The hops between the corners of a cube in six dimensions. Graphormer (Ying et al., 2021) learns a bias for each count.
HOPS = np.array([[(i ^ j).bit_count() for j in range(64)] for i in range(64)])

PATTERNS = {
    "prefix": {"mask": jf.Mask(rule=prefix)},
    "dilated": {"mask": jf.Mask(rule=every_third), "causal": True, "window": 24},
    "global": {"mask": jf.Mask(rule=local_or_global)},
    "neighbourhood": {"mask": jf.Mask(rule=near)},
    "block_diffusion": {"mask": jf.Mask(rule=block_diffusion)},
    "graph": {"bias": -0.5 * HOPS},
}


def draw(path, options):
    zeros, identity = jnp.zeros((64, 1, 1)), jnp.eye(64)[:, None]  # With these values, the output is the weights.
    weights = np.asarray(jf.attention(zeros, zeros, identity, **options))[:, 0]
    shades = np.where(weights > 0, 0.25 + 0.75 * weights / weights.max(axis=1, keepdims=True), np.nan)
    plt.imsave(path, shades.repeat(3, 0).repeat(3, 1), cmap="Blues", vmin=0, vmax=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/attention_patterns"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    for name, options in PATTERNS.items():
        draw(out / f"{name}.png", options)
    print(f"The pictures are in {out}")
