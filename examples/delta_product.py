"""DeltaProduct (Siems et al., 2025): each token takes several steps of the delta rule, and then reads the state.

    for j = 1 … n:  S ← (I − βₜⱼ kₜⱼ kₜⱼᵀ) S + βₜⱼ kₜⱼ vₜⱼᵀ        βₜⱼ = 2 σ(wⱼ · hₜ)        yₜ = W_O Norm(Sᵀ qₜ)

The keys have unit length, so a step with β = 2 reflects the state, and two such steps rotate it. `k`, `v` and `beta`
have an axis of writes after the length, and `site.linear_attention` does the rest. The paper's short convolutions are
left out. For its gated form, pass a `log_decay` too.
"""

import counting
import jax
import jax.numpy as jnp

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="none")


def unit_length(x):
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


class DeltaProduct(jf.Part):
    query: jf.Linear
    key: jf.Linear  # This and the next two have outputs for each write.
    value: jf.Linear
    beta: jf.Linear
    norm: jf.Norm  # Over each head's output.
    out: jf.Linear
    writes: int = jf.field(static=True)

    def __call__(self, h, *, site):
        def project(linear, *shape):
            return site.apply(linear, h).astype(jnp.float32).reshape(*h.shape[:-1], *shape)

        heads = site.cfg.num_heads
        q = unit_length(jax.nn.silu(project(self.query, heads, -1)))
        k = unit_length(jax.nn.silu(project(self.key, self.writes, heads, -1)))
        v = jax.nn.silu(project(self.value, self.writes, heads, -1))
        beta = 2 * jax.nn.sigmoid(project(self.beta, self.writes, heads))
        z = site.apply(self.norm, site.linear_attention(q, k, v, beta=beta))
        return site.apply(self.out, z.reshape(h.shape).astype(h.dtype))


def init_delta_product(key, cfg, writes=2):
    keys = iter(jax.random.split(key, 5))

    def linear(width):
        return jf.init_linear(next(keys), cfg.d_model, width, use_bias=cfg.use_bias, dtype=cfg.param_dtype)

    return DeltaProduct(
        query=linear(cfg.d_model),
        key=linear(writes * cfg.d_model),
        value=linear(writes * cfg.d_model),
        beta=linear(writes * cfg.num_heads),
        norm=jf.init_norm(cfg, size=cfg.d_model // cfg.num_heads),
        out=linear(cfg.d_model),
        writes=writes,
    )


def init(key, cfg):
    keys = iter(jax.random.split(key, 1 + cfg.num_layers))
    params = jf.init_transformer(next(keys), cfg)
    return jf.modify(params, "stack.blocks.*.attention", lambda _: init_delta_product(next(keys), cfg))


if __name__ == "__main__":
    counting.demonstrate(init, CFG)
