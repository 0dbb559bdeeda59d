"""A diffusion block with adaLN-Zero (Peebles and Xie, 2023), trained as MeanFlow (Geng et al., 2025).

Its loss takes a `jvp` of the model inside `grad`. The data are sequences of 8 tokens of normal numbers with mean 1 and
deviation 0.2, and the model learns to make one from noise in a single step.
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(d_model=16, num_heads=2, num_layers=2, d_ff=128, norm_placement="pre", positions="none")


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
    """The mean velocity between the times r and t, which are [batch, 1, 1]."""
    times = [jf.sinusoidal_encoding(3 * time[..., 0], CFG.d_model // 2, base=10.0) for time in (t, t - r)]
    return jf.stack(params, z, CFG, cond=jnp.concatenate(times, axis=-1))


def loss_fn(params, _, key):
    keys = jax.random.split(key, 3)
    x, noise = (jax.random.normal(key, (32, 8, CFG.d_model)) for key in keys[:2])
    x = 1 + 0.2 * x
    r, t = jnp.sort(jax.random.uniform(keys[2], (2, 32, 1, 1)), axis=0)
    r = r.at[:16].set(t[:16])  # Where r = t, this is plain flow matching.
    z, v = (1 - t) * x + t * noise, noise - x
    u, du_dt = jax.jvp(lambda z, t: velocity(params, z, r, t), (z, t), (v, jnp.ones_like(t)))
    return ((u - jax.lax.stop_gradient(v - (t - r) * du_dt)) ** 2).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    optimizer = optax.adam(3e-3)
    state = training.init_state(init(jax.random.key(0), CFG), optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer)
    for _ in range(parser.parse_args().steps):
        state, metrics = step(state, None)
    noise, one = jax.random.normal(jax.random.key(2), (64, 8, CFG.d_model)), jnp.ones((64, 1, 1))
    x = noise - velocity(state.params, noise, 0 * one, one)
    print(f"Samples are {x.mean():.1f} ± {x.std():.2f}, and the data 1.0 ± 0.20")
