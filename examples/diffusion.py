"""A diffusion model with adaLN-Zero (Peebles and Xie, 2023), trained as MeanFlow (Geng et al., 2025) on packed images.

Its loss takes a `jvp` of the model inside `grad`. Images of several sizes share a row of the batch. Each has its own
time step, and RoPE reads each patch's two coordinates.

The images are random plaids: half of the channels are constant along each row of patches, and half along each column.
The model learns to make one from noise in a single step. A patch's index would not do, since three of the sizes have 12
patches.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(
    d_model=16, num_heads=2, d_ff=16, norm_placement="pre", positions="rope", rope_axes=(4, 4), rope_base=4.0
)
SIZES, LENGTH, BATCH, STEPS = [(3, 4), (4, 3), (2, 6), (3, 3)], 48, 8, 600
PATCHES = [(image, *at) for image, size in enumerate(SIZES) for at in np.ndindex(size)]
IMAGE, ROW, COLUMN = np.pad(PATCHES, [(0, LENGTH - len(PATCHES)), (0, 0)]).T  # Each is [LENGTH].
MASK = jf.Mask(segments=IMAGE, valid=np.arange(LENGTH) < len(PATCHES))


class AdaptiveNorm(jf.Part):
    modulation: jf.Linear

    def __call__(self, h, *, site):
        scale, shift = jnp.split(site.apply(self.modulation, site.cond), 2, axis=-1)
        return site.apply(jf.Norm(None), h) * (1 + scale) + shift


class Gate(jf.Part):
    modulation: jf.Linear

    def __call__(self, h, *, site):
        return h * site.apply(self.modulation, site.cond)


def init(key, cfg):
    """A stack that starts as the identity, since every modulation starts at zero."""

    def zeros(width):
        return jf.Linear(jnp.zeros((cfg.d_model, width)), jnp.zeros(width))

    def adapt(block):
        norm, gate = AdaptiveNorm(zeros(2 * cfg.d_model)), Gate(zeros(cfg.d_model))
        return block.replace(attention_norm=norm, attention_post=gate, ffn_norm=norm, ffn_post=gate)

    return jf.modify(jf.init_stack(key, cfg), "blocks.*", adapt).replace(final_norm=None)


def velocity(params, z, r, t):
    """The mean velocity between the times r and t, which are [batch, length, 1]. The layers predict the image."""
    times = [jf.sinusoidal_encoding(3 * time[..., 0], CFG.d_model // 2, base=10.0) for time in (t, t - r)]
    cond, positions = jnp.concatenate(times, axis=-1), np.stack([ROW, COLUMN], axis=-1)
    image = jf.stack(params, z, CFG, mask=MASK, positions=positions, cond=cond) - z  # What the layers have added
    return (z - image) / t


def make_batch(seed):
    """Images, noise and times. To keep this short, every row of the batch has the same layout."""
    rng = np.random.default_rng(seed)
    rows, columns = rng.normal(size=(2, BATCH, len(SIZES), np.max(SIZES), CFG.d_model // 2))
    x = np.concatenate([rows[:, IMAGE, ROW], columns[:, IMAGE, COLUMN]], axis=-1)
    r, t = np.sort(rng.uniform(size=(2, BATCH, len(SIZES), 1)), axis=0)[:, :, IMAGE]
    r[::2] = t[::2]  # Where r = t, this is plain flow matching.
    return x, rng.normal(size=x.shape), r, t


def loss_fn(params, batch, key):
    x, noise, r, t = batch
    z, v = (1 - t) * x + t * noise, noise - x
    u, du_dt = jax.jvp(lambda z, t: velocity(params, z, r, t), (z, t), (v, jnp.ones_like(t)))
    error = t * (u - jax.lax.stop_gradient(v - (t - r) * du_dt))  # The factor t makes it an error in the image.
    return (error**2).mean(where=MASK.valid[:, None])


def correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


if __name__ == "__main__":
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, STEPS))
    params = init(jax.random.key(0), CFG)
    for name in ("query", "key"):  # With RoPE, equal biases make each head start by attending to nearby patches.
        params = jf.modify(params, f"blocks.*.attention.{name}.bias", lambda bias: bias + 1)
    state = training.init_state(params, optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer)
    for index in range(STEPS):
        state, _ = step(state, make_batch(index))

    noise, one = np.random.default_rng(STEPS).normal(size=(64, LENGTH, CFG.d_model)), np.ones((64, LENGTH, 1))
    x = noise - np.asarray(velocity(state.params, noise, 0 * one, one))
    print("In the data, neighbours correlate by 1 along the stripes and by 0 across them, and the deviation is 1")
    for image, (height, width) in enumerate(SIZES):
        rows, columns = np.split(x[:, MASK.valid & (image == IMAGE)].reshape(64, height, width, -1), 2, axis=-1)
        left, right, up, down = np.s_[:, :, :-1], np.s_[:, :, 1:], np.s_[:, :-1], np.s_[:, 1:]
        along = (correlation(rows[left], rows[right]) + correlation(columns[up], columns[down])) / 2
        across = (correlation(rows[up], rows[down]) + correlation(columns[left], columns[right])) / 2
        print(f"{height} × {width}: {along:.2f} along, {across:.2f} across, deviation {np.std([rows, columns]):.2f}")
