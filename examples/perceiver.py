"""A Perceiver (Jaegle et al., 2021) learns the diameter of a set of points: the largest distance between two of them.

Learned latents cross-attend to the set, which is a padded `context` of width 2. Their self-attention has a pair bias
that each layer updates and passes on, in the manner of AlphaFold 2 (Jumper et al., 2021).
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxformer as jf
from jaxformer import training

LATENTS, POINTS, STEPS = 6, 12, 300
CFG = jf.Config(
    d_model=16,
    num_heads=2,
    num_layers=2,
    d_ff=32,
    vocab_size=LATENTS,
    norm_placement="pre",
    positions="none",
    cross_attention=True,
)


class PairBiased(jf.Part):
    attention: jf.AttentionParams
    pair: jf.Linear  # From d_model to num_heads

    def __call__(self, h, *, site):
        update = site.apply(self.pair, h[..., :, None, :] * h[..., None, :, :])  # [*batch, length, length, heads]
        pairs = site.receive("pairs", 0) + update
        site.send("pairs", pairs)
        return site.apply(self.attention, h, bias=jnp.moveaxis(pairs, -1, -3))


def init(key, cfg):
    keys = iter(jax.random.split(key, 3 + 2 * cfg.num_layers))

    def linear(d_in, d_out, use_bias=True):
        return jf.init_linear(next(keys), d_in, d_out, use_bias=use_bias)

    def adapt(block):
        return block.replace(
            attention=PairBiased(block.attention, linear(cfg.d_model, cfg.num_heads, use_bias=False)),
            cross_attention=jf.init_attention(next(keys), cfg, d_context=2),
        )

    return jf.TransformerParams(
        embedding=jf.init_embedding(next(keys), cfg),  # Each latent is a row of the table.
        stack=jf.modify(jf.init_stack(next(keys), cfg), "blocks.*", adapt),
        head=jf.TaskHead(linear(cfg.d_model, 1), pooling="mean"),
    )


def predict(params, points, valid):
    latents = np.tile(np.arange(LATENTS), (len(points), 1))
    return jf.transformer(params, latents, CFG, context=points, context_mask=jf.Mask(valid=valid))[:, 0]


def make_batch(seed, size):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(size, POINTS, 2)).astype(np.float32)
    valid = np.arange(POINTS) < rng.integers(2, POINTS + 1, (size, 1))
    distances = np.linalg.norm(points[:, :, None] - points[:, None], axis=-1)
    return points, valid, (distances * valid[:, :, None] * valid[:, None]).max(axis=(1, 2))


def loss_fn(params, batch, key):
    points, valid, diameters = batch
    return ((predict(params, points, valid) - diameters) ** 2).mean()


if __name__ == "__main__":
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))
    state = training.init_state(init(jax.random.key(0), CFG), optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer)
    for index in range(STEPS):
        state, _ = step(state, make_batch(index, 32))

    points, valid, diameters = make_batch(STEPS, 500)
    found = np.asarray(predict(state.params, points, valid))
    error = np.sqrt(np.mean((found - diameters) ** 2))
    print(f"The RMS error on 500 new sets is {error:.2f}, and that of the best constant is {diameters.std():.2f}")
    order, more = np.random.default_rng(0).permutation(POINTS), [(0, 0), (0, 5)]
    shuffled = predict(state.params, points[:, order], valid[:, order])
    padded = predict(state.params, np.pad(points, [*more, (0, 0)], constant_values=np.nan), np.pad(valid, more))
    print(f"Shuffling moves an output by at most {abs(found - np.asarray(shuffled)).max():.0e}")
    print(f"Padding with NaN moves an output by at most {abs(found - np.asarray(padded)).max():.0e}")
