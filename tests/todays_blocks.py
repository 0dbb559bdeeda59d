"""Models made of the mixers and the richer experts, and their twins from the papers' equations in float64 NumPy.

`twin(stack_params, x, cfg)` is the output of a looped pre-norm stack for one whole, unpadded sequence.
"""

import jax
import jax.numpy as jnp
import numpy as np
import reference
from harness import CFG
from reference import f64, linear
from twins import keys_and_values, normed, queries, sigmoid

import jaxformer as jf

silu = reference.ACTIVATIONS["silu"]
HYBRID = CFG.replace(
    layer_pattern=({"mixer": "gated_delta"}, {"mixer": "mamba2"}, {"mixer": "conv"}, {}),
    activation="relu2",
    residual_scale=0.7,
)
LATENT = CFG.replace(mixer="latent", num_layers=2, num_experts=8, active_experts=3, gated=True, d_ff=6)
LATENT = LATENT.replace(qk_norm=False, num_kv_heads=None)


def with_blocks(params, change):
    return jf.modify(params, "stack.blocks", lambda blocks: tuple(map(change, blocks, range(len(blocks)))))


def init_hybrid(key, cfg):
    mixers = [
        jf.init_gated_delta(key, cfg.for_layer(0), heads=6, key_heads=3, key_dim=2, value_dim=5, taps=3),
        jf.init_mamba2(key, cfg.for_layer(1), heads=6, groups=3, state_dim=5, value_dim=2),
        jf.init_short_conv(key, cfg.for_layer(2)),
        jf.init_attention(key, cfg.for_layer(3), gate=True, sinks=True),
    ]
    return with_blocks(jf.init_transformer(key, cfg), lambda block, index: block.replace(attention=mixers[index]))


def init_kda(key, cfg):
    mixer = jf.init_gated_delta(key, cfg, heads=4, key_heads=2, key_dim=3, max_beta=2.0, channel_decay=True)
    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention", lambda _: mixer)


def init_latent(key, cfg):
    """Each layer has every field of `Experts` that the other lacks."""
    count, d, norm = cfg.num_experts, cfg.d_model, jf.init_norm(cfg)
    shared = jf.init_feed_forward(key, cfg.replace(num_experts=None, d_ff=10))
    routing = jf.Routing(jnp.zeros(count), scoring="sigmoid", groups=4, active_groups=2, scale=1.5)
    biases = {"up_bias": jnp.zeros((count, 6)), "gate_bias": jnp.zeros((count, 6)), "down_bias": jnp.zeros((count, d))}
    norms = dict.fromkeys(["router_norm", "routed_norm", "routed_post", "shared_norm", "shared_post"], norm)
    fields = [
        {"routing": routing, "shared_gate": jf.init_linear(key, d, 1), "clamp": 1.1, "up_offset": 0.5} | biases,
        {"routing": jf.Routing(expert_scale=jnp.ones(count), logit_scale=0.6), "swish_beta": 1.7} | norms,
    ]
    sizes = [{}, {"latent_dim": 7, "query_latent_dim": 6, "rotary_dim": 6, "value_dim": 3}]

    def change(block, index):
        attention = jf.init_latent_attention(key, cfg, **sizes[index])
        return block.replace(attention=attention, ffn=block.ffn.replace(shared=shared, **fields[index]))

    return with_blocks(jf.init_transformer(key, cfg), change)


def convolved(p, x):
    columns = [np.convolve(channel, w[::-1])[: len(x)] for channel, w in zip(x.T, f64(p.filters).T, strict=True)]
    return np.transpose(columns) + (0 if p.bias is None else f64(p.bias))


def short_conv(p, h, cfg):
    return linear(p.out, linear(p.gate, h) * convolved(p.conv, linear(p.input_gate, h) * linear(p.value, h)))


def features_and_steps(p, h, key_heads):
    def by_head(projection, conv, count):
        x = silu(convolved(conv, linear(projection, h))).reshape(len(h), count, -1)
        return np.repeat(x, heads // count, axis=1)

    heads = len(p.log_rate)
    q, k = by_head(p.query, p.query_conv, key_heads), by_head(p.key, p.key_conv, key_heads)
    return q, k, by_head(p.value, p.value_conv, heads), np.log1p(np.exp(linear(p.step, h) + f64(p.step_bias)))


def gated_delta(p, h, cfg):
    """The paper's form: S ← α S (I − β k kᵀ) + β v kᵀ."""
    q, k, v, step = features_and_steps(p, h, p.key_heads or len(p.log_rate))
    q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    alpha = np.exp(-np.exp(f64(p.log_rate))[:, None] * step.reshape(*v.shape[:2], -1))  # For a head, or its channels
    beta, z = p.max_beta * sigmoid(linear(p.beta, h)), np.zeros(v.shape)
    for head in range(v.shape[1]):
        state = np.zeros((v.shape[2], k.shape[2]))
        for t in range(len(h)):
            erase = np.eye(k.shape[2]) - beta[t, head] * np.outer(k[t, head], k[t, head])
            state = (alpha[t, head] * state) @ erase + beta[t, head] * np.outer(v[t, head], k[t, head])
            z[t, head] = state @ q[t, head] / np.sqrt(k.shape[2])
    return linear(p.out, normed(p.norm, z, cfg).reshape(len(h), -1) * silu(linear(p.gate, h)))


def mamba2(p, h, cfg):
    """The paper's dual form: masked attention with the weights L ⊙ C Bᵀ."""
    c, b, x, step = features_and_steps(p, h, p.groups)
    total = np.cumsum(-np.exp(f64(p.log_rate)) * step, axis=0)
    decays = np.exp(np.where(np.tri(len(h), dtype=bool)[..., None], total[:, None] - total[None], -np.inf))
    y = np.einsum("tsh,thn,shn,sh,shp->thp", decays, c, b, step, x) + f64(p.skip)[:, None] * x
    y = (y.reshape(len(h), -1) * silu(linear(p.gate, h))).reshape(len(h), p.groups, -1)
    y /= np.sqrt((y**2).mean(-1, keepdims=True) + cfg.norm_eps)
    return linear(p.out, y.reshape(len(h), -1) * f64(p.norm_scale))


def latent_attention(p, h, cfg):
    def by_head(x):
        return x.reshape(len(h), cfg.num_heads, -1)

    def turned(x):
        return reference.rope(by_head(x), np.arange(len(h)), cfg.rope_base)

    c = normed(p.latent_norm, linear(p.latent, h), cfg)
    u = h if p.query_latent is None else normed(p.query_norm, linear(p.query_latent, h), cfg)
    q = np.concatenate([by_head(linear(p.query, u)), turned(linear(p.rotary_query, u))], -1)
    k = np.concatenate([by_head(c @ f64(p.key_up)), turned(np.tile(linear(p.rotary_key, h), cfg.num_heads))], -1)
    return linear(p.out, reference.attention(q, k, by_head(c @ f64(p.value_up)), causal=True).reshape(len(h), -1))


def attention(p, h, cfg):
    """A sink is a first key of zeros, with a value of zeros, whose score is a bias."""
    k, v = (np.concatenate([0 * x[:1], x]) for x in keys_and_values(p, h, cfg))
    bias = np.zeros((cfg.num_heads, len(h), len(k)))
    bias[..., 0] = f64(p.sinks)[:, None]
    z = reference.attention(queries(p, h, cfg), k, v, causal=True, bias=bias).reshape(len(h), -1)
    return linear(p.out, z * sigmoid(linear(p.gate, h)))


def route(p, logits, active):
    scores = sigmoid(logits) if p.scoring == "sigmoid" else np.exp(logits) / np.exp(logits).sum()
    merit, groups = scores + (0 if p.bias is None else f64(p.bias)), np.split(np.arange(len(logits)), p.groups)
    groups.sort(key=lambda group: -np.sort(merit[group])[-2:].sum())
    chosen = sorted(np.concatenate(groups[: p.active_groups]), key=lambda e: -merit[e])[:active]
    gains = p.scale * (1 if p.expert_scale is None else f64(p.expert_scale)[chosen])
    return zip(chosen, gains * scores[chosen] / scores[chosen].sum(), strict=True)


def experts(p, h, cfg):
    def affine(x, kernels, biases, e):
        return x @ f64(kernels)[e] + (0 if biases is None else f64(biases)[e])

    out, limit, beta = np.zeros_like(h), p.clamp or np.inf, p.swish_beta or 1
    logits = linear(p.router, normed(p.router_norm, h, cfg)) * p.routing.logit_scale
    for t, x in enumerate(normed(p.routed_norm, h, cfg)):
        for e, share in route(p.routing, logits[t], cfg.active_experts):
            gate = (
                reference.ACTIVATIONS[cfg.activation](beta * affine(x, p.gate, p.gate_bias, e).clip(max=limit)) / beta
            )
            up = affine(x, p.up, p.up_bias, e).clip(-limit, limit) + (p.up_offset or 0)
            out[t] += share * affine(gate * up, p.down, p.down_bias, e)
    shared = normed(p.shared_post, reference.feed_forward(p.shared, normed(p.shared_norm, h, cfg), cfg), cfg)
    return normed(p.routed_post, out, cfg) + shared * (
        1 if p.shared_gate is None else sigmoid(linear(p.shared_gate, h))
    )


MIXERS = {
    "attention": attention, "latent": latent_attention, "gated_delta": gated_delta, "mamba2": mamba2, "conv": short_conv
}  # fmt: skip


def twin(p, x, cfg):
    x, scale = f64(x), cfg.residual_scale or 1
    for index, block in enumerate(jax.device_get(p.blocks)):
        feed = experts if cfg.num_experts else reference.feed_forward
        x = x + scale * MIXERS[cfg.for_layer(index).mixer](block.attention, normed(block.attention_norm, x, cfg), cfg)
        x = x + scale * feed(block.ffn, normed(block.ffn_norm, x, cfg), cfg)
    return normed(p.final_norm, x, cfg)
