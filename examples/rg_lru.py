"""Griffin's real-gated linear recurrent unit, RG-LRU (De et al., 2024), in place of attention.

    rₜ = σ(W_a xₜ + b_a)        iₜ = σ(W_x xₜ + b_x)        aₜ = σ(Λ)^(8 rₜ)
    sₜ = aₜ ⊙ sₜ₋₁ + √(1 − aₜ²) ⊙ iₜ ⊙ xₜ        x = Conv(W_in h)        yₜ = W_O (sₜ ⊙ GELU(W_G hₜ))

Each token is a map s ↦ a s + b, and two such maps make a third. So `site.associative_scan` finds every state in
logarithmic depth. The gates' matrices are full here, and block-diagonal in the paper.
"""

import counting
import jax
import jax.numpy as jnp
from jax import Array

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="none")


def compose(earlier, later):
    (a1, b1), (a2, b2) = earlier, later
    return a2 * a1, a2 * b1 + b2


class RGLRU(jf.Part):
    recurrence_gate: jf.Linear
    input_gate: jf.Linear
    decay_logit: Array  # Λ, [width].

    def __call__(self, x, *, site):
        r = jax.nn.sigmoid(site.apply(self.recurrence_gate, x).astype(jnp.float32))
        i = jax.nn.sigmoid(site.apply(self.input_gate, x).astype(jnp.float32))
        log_a = 8 * r * jax.nn.log_sigmoid(self.decay_logit.astype(jnp.float32))
        scale = jnp.sqrt(1e-12 - jnp.expm1(2 * log_a))  # The root has no finite slope at 0.
        _, states = site.associative_scan(compose, (1.0, 0.0), (jnp.exp(log_a), scale * i * x))
        return states.astype(x.dtype)


class RecurrentBlock(jf.Part):
    inputs: jf.Linear  # W_in and W_G, side by side.
    conv: jf.Convolution
    unit: RGLRU
    out: jf.Linear

    def __call__(self, h, *, site):
        x, gate = jnp.split(site.apply(self.inputs, h), 2, axis=-1)
        states = site.apply(self.unit, site.apply(self.conv, x))
        return site.apply(self.out, states * jax.nn.gelu(gate))


def init_recurrent_block(key, cfg, taps=4):
    keys, width = iter(jax.random.split(key, 6)), cfg.d_model

    def linear(count):
        return jf.init_linear(next(keys), width, count * width, use_bias=cfg.use_bias, dtype=cfg.param_dtype)

    a = jax.random.uniform(next(keys), (width,), minval=0.9, maxval=0.999) ** (1 / 8)
    unit = RGLRU(linear(1), linear(1), jax.scipy.special.logit(a).astype(cfg.param_dtype))
    filters = jax.random.normal(next(keys), (taps, width), cfg.param_dtype) * taps**-0.5
    return RecurrentBlock(linear(2), jf.Convolution(filters), unit, linear(1))


def init(key, cfg):
    keys = iter(jax.random.split(key, 1 + cfg.num_layers))
    params = jf.init_transformer(next(keys), cfg)
    return jf.modify(params, "stack.blocks.*.attention", lambda _: init_recurrent_block(next(keys), cfg))


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
