"""The recurrence of RWKV-7 (Peng et al., 2025): a token removes under one key, and writes under another.

    xₜ = hₜ + μ ⊙ (hₜ₋₁ − hₜ)        wₜ = exp(−σ(W_w xₜ) / √e)        aₜ = σ(W_a xₜ)
    κₜ = ξ ⊙ kₜ at unit length        k̃ₜ = kₜ ⊙ (1 + α ⊙ (aₜ − 1))
    Sₜ = Sₜ₋₁ (diag(wₜ) − κₜᵀ (aₜ ⊙ κₜ)) + vₜᵀ k̃ₜ        yₜ = W_O Norm(rₜ Sₜᵀ)

For `site.linear_attention`, whose state is Sᵀ, that is two writes. The first has the key a ⊙ κ and no value, and erases
what κ finds. The second puts v under k̃, and erases nothing. The paper's κ reads the state before its decay and `erase`
reads it after, so `erase` is κ / w. That is safe, since w is above 0.54.

The paper also has a μ for each projection, thin matrices for w and a, a value residual, a bonus for the current token
and an output gate.
"""

import counting
import jax
import jax.numpy as jnp
from jax import Array

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="none")


def unit_length(x):
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


def two_writes(first, second):
    return jnp.stack([first, second], axis=-3)


class RWKV7(jf.Part):
    shift: Array  # μ, [d_model].
    inputs: jf.Linear  # For r, k, v, w and a, side by side.
    removal: Array = jf.field(role="vector")  # ξ, [heads, head_dim].
    replacement: Array = jf.field(role="vector")  # α, [heads, head_dim].
    norm: jf.Norm  # Over each head's output.
    out: jf.Linear

    def __call__(self, h, *, site):
        x = h + self.shift.astype(h.dtype) * (site.previous(h, 1)[..., 0, :] - h)
        inputs = site.apply(self.inputs, x).astype(jnp.float32)
        r, k, v, w, a = jnp.unstack(inputs.reshape(*h.shape[:-1], 5, *self.removal.shape), axis=-3)
        log_w, a = -jnp.exp(-0.5) * jax.nn.sigmoid(w), jax.nn.sigmoid(a)
        kappa = unit_length(self.removal * k)
        keys = two_writes(a * kappa, k * (1 + self.replacement * (a - 1)))
        values = two_writes(jnp.zeros_like(v), v)
        erase = two_writes(kappa / jnp.exp(log_w), jnp.zeros_like(kappa))
        z = site.apply(self.norm, site.linear_attention(r, keys, values, log_decay=log_w, erase=erase))
        return site.apply(self.out, z.reshape(h.shape).astype(h.dtype))


def init_rwkv7(key, cfg):
    keys, head_dim = iter(jax.random.split(key)), cfg.d_model // cfg.num_heads

    def linear(width):
        return jf.init_linear(next(keys), cfg.d_model, width, use_bias=cfg.use_bias, dtype=cfg.param_dtype)

    return RWKV7(
        shift=jnp.full(cfg.d_model, 0.5, cfg.param_dtype),
        inputs=linear(5 * cfg.d_model),
        removal=jnp.ones((cfg.num_heads, head_dim), cfg.param_dtype),
        replacement=jnp.ones((cfg.num_heads, head_dim), cfg.param_dtype),
        norm=jf.init_norm(cfg, size=head_dim),
        out=linear(cfg.d_model),
    )


def init(key, cfg):
    keys = iter(jax.random.split(key, 1 + cfg.num_layers))
    params = jf.init_transformer(next(keys), cfg)
    return jf.modify(params, "stack.blocks.*.attention", lambda _: init_rwkv7(next(keys), cfg))


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
