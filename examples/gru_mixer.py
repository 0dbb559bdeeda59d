"""A gated recurrent unit (Cho et al., 2014) in place of attention.

    rₜ = σ(W_r hₜ + U_r sₜ₋₁)                  zₜ = σ(W_z hₜ + U_z sₜ₋₁)
    cₜ = tanh(W_c hₜ + U_c (rₜ ⊙ sₜ₋₁))        sₜ = zₜ ⊙ sₜ₋₁ + (1 − zₜ) ⊙ cₜ        yₜ = W_O sₜ

The step is written for one token of one row. `site.scan` starts it from s₀ = 0 in each sequence, and keeps s in the
cache, whose size therefore does not depend on `max_len`.
"""

import counting
import jax
import jax.numpy as jnp

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="none")


class GRU(jf.Part):
    inputs: jf.Linear  # W_r, W_z and W_c, side by side.
    gates: jf.Linear  # U_r and U_z.
    candidate: jf.Linear  # U_c.
    out: jf.Linear

    def step(self, state, inputs):
        """It may not use the site, so it calls each `Linear` directly."""
        reset_in, update_in, candidate_in = jnp.split(inputs.astype(state.dtype), 3)
        reset_back, update_back = jnp.split(self.gates(state), 2)
        reset, update = jax.nn.sigmoid(reset_in + reset_back), jax.nn.sigmoid(update_in + update_back)
        candidate = jnp.tanh(candidate_in + self.candidate(reset * state))
        state = update * state + (1 - update) * candidate
        return state, state

    def __call__(self, h, *, site):
        states = site.scan(self.step, jnp.zeros(h.shape[-1], h.dtype), site.apply(self.inputs, h))
        return site.apply(self.out, states.astype(h.dtype))


def init_gru(key, cfg):
    def linear(key, count, use_bias):
        return jf.init_linear(key, cfg.d_model, count * cfg.d_model, use_bias=use_bias, dtype=cfg.param_dtype)

    keys = jax.random.split(key, 4)
    return GRU(
        inputs=linear(keys[0], 3, cfg.use_bias),
        gates=linear(keys[1], 2, use_bias=False),
        candidate=linear(keys[2], 1, use_bias=False),
        out=linear(keys[3], 1, cfg.use_bias),
    )


def init(key, cfg):
    keys = iter(jax.random.split(key, 1 + cfg.num_layers))
    params = jf.init_transformer(next(keys), cfg)
    return jf.modify(params, "stack.blocks.*.attention", lambda _: init_gru(next(keys), cfg))


if __name__ == "__main__":
    params = counting.demonstrate(init, CFG)
    for max_len in (10, 10_000):
        cache = jf.init_cache(CFG, (), max_len, params=params)
        print(f"A cache for {max_len} tokens takes {sum(x.nbytes for x in jax.tree.leaves(cache))} bytes")
