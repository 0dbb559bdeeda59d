"""The examples' models from their papers' equations, in float64 NumPy. Shares no code with the package or the examples.

`TWINS[name](stack_params, x, cfg)` is the output of that example's looped stack for one whole, unpadded sequence
x [length, d_model]. It knows RoPE or no positions, and pre- and post-norm. It does not know `layer_pattern`.
"""

import numpy as np
import reference
from reference import f64, linear


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normed(p, x, cfg):
    return reference.norm(p, x, cfg.norm, cfg.norm_eps)


def in_heads(projection, h, cfg):
    return linear(projection, h).reshape(len(h), -1, cfg.head_dim or cfg.d_model // cfg.num_heads)


def queries_or_keys(projection, norm, h, cfg):
    x = normed(norm, in_heads(projection, h, cfg), cfg)
    return reference.rope(x, np.arange(len(h)), cfg.rope_base) if cfg.positions == "rope" else x


def queries(p, h, cfg):
    return queries_or_keys(p.query, p.query_norm, h, cfg)


def keys_and_values(p, h, cfg):
    return queries_or_keys(p.key, p.key_norm, h, cfg), in_heads(p.value, h, cfg)


def joined_heads(q, k, v, cfg, bias=None):
    return reference.attention(q, k, v, causal=cfg.causal, window=cfg.window, bias=bias).reshape(len(q), -1)


def stack_with(mix, p, x, cfg):
    """The stock stack, with `mix(block.attention, h)` in place of attention. It is called once a layer, in order."""

    def feed(ffn, h):
        return reference.feed_forward(ffn, h, cfg)

    x = f64(x)
    for block in p.blocks:
        for sublayer, part, norm in ((mix, block.attention, block.attention_norm), (feed, block.ffn, block.ffn_norm)):
            if cfg.norm_placement == "post":
                x = normed(norm, x + sublayer(part, x), cfg)
            else:
                x = x + sublayer(part, normed(norm, x, cfg))
    return normed(p.final_norm, x, cfg)


def gated_attention(p, x, cfg):
    def mix(part, h):
        z = joined_heads(queries(part.attention, h, cfg), *keys_and_values(part.attention, h, cfg), cfg)
        return linear(part.attention.out, z * sigmoid(linear(part.gate, h)))

    return stack_with(mix, p, x, cfg)


def short_convolution(p, x, cfg):
    def mix(part, h):
        convolved = [np.convolve(channel, w)[: len(h)] for channel, w in zip(h.T, f64(part.weights).T, strict=True)]
        return reference.multi_head(part.attention, h + np.transpose(convolved), cfg)

    return stack_with(mix, p, x, cfg)


def gru_mixer(p, x, cfg):
    def mix(part, h):
        u_r, u_z = np.split(f64(part.gates.kernel), 2, axis=1)
        states = [np.zeros(cfg.d_model)]
        for w_r, w_z, w_c in linear(part.inputs, h).reshape(len(h), 3, -1):
            s = states[-1]
            r, z = sigmoid(w_r + s @ u_r), sigmoid(w_z + s @ u_z)
            states.append(z * s + (1 - z) * np.tanh(w_c + (r * s) @ f64(part.candidate.kernel)))
        return linear(part.out, np.array(states[1:]))

    return stack_with(mix, p, x, cfg)


def forgetting_attention(p, x, cfg):
    def mix(part, h):
        f, at = sigmoid(linear(part.forget, h)), range(len(h))
        kept = np.array([[f[j + 1 : i + 1].prod(axis=0) for j in at] for i in at])  # Of key j, by the time of query i.
        q, (k, v) = queries(part.attention, h, cfg), keys_and_values(part.attention, h, cfg)
        return linear(part.attention.out, joined_heads(q, k, v, cfg, bias=np.log(kept).transpose(2, 0, 1)))

    return stack_with(mix, p, x, cfg)


def value_residual(p, x, cfg):
    values = []

    def mix(part, h):
        values.append(in_heads(part.value.value, h, cfg))
        q, k = queries(part, h, cfg), queries_or_keys(part.key, part.key_norm, h, cfg)
        return linear(part.out, joined_heads(q, k, (values[0] + values[-1]) / 2, cfg))

    return stack_with(mix, p, x, cfg)


def looped_block(p, x, cfg):
    for layer in p.blocks:
        for _ in range(layer.turns):
            x = reference.block(layer.block, x, cfg)
    return normed(p.final_norm, x, cfg)


def hyper_connections(p, x, cfg):
    def connect(part, sublayer, streams):
        n, (s_alpha, s_beta) = len(part.static), f64(part.gains)
        gains = np.array([s_alpha] * (n + 1) + [s_beta])
        coefficients = f64(part.static) + gains * np.tanh(linear(part.dynamic, normed(part.norm, streams, cfg)))
        a_m, a_r, b = np.split(coefficients, [1, n + 1], axis=-1)
        y = sublayer(part.sublayer, normed(part.pre_norm, (a_m * streams).sum(axis=1), cfg), cfg)
        return np.array([np.outer(b[t], y[t]) + a_r[t].T @ streams[t] for t in range(len(y))])

    streams = np.repeat(f64(x)[:, None], len(p.blocks[0].attention.static), axis=1)
    for block in p.blocks:
        streams = connect(block.ffn, reference.feed_forward, connect(block.attention, reference.multi_head, streams))
    return streams[:, 0] if p.final_norm is None else normed(p.final_norm.norm, streams.sum(axis=1), cfg)


def shared_keys(p, x, cfg):
    made = []

    def mix(part, h):
        if part.attention.key is not None:
            made.append(keys_and_values(part.attention, h, cfg))
        return linear(part.attention.out, joined_heads(queries(part.attention, h, cfg), *made[-1], cfg))

    return stack_with(mix, p, x, cfg)


def diffusion(p, x, cfg):
    """Each token's condition is the cosine of its input."""
    cond = np.cos(x)

    def modulated(part, h):
        scale, shift = np.split(linear(part.modulation, cond), 2, axis=-1)
        return (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + cfg.norm_eps) * (1 + scale) + shift

    for block in p.blocks:
        mixed = reference.multi_head(block.attention, modulated(block.attention_norm, x), cfg)
        x = x + mixed * linear(block.attention_post.modulation, cond)
        fed = reference.feed_forward(block.ffn, modulated(block.ffn_norm, x), cfg)
        x = x + fed * linear(block.ffn_post.modulation, cond)
    return x


def logit_lens(p, x, cfg):
    for block in p.blocks:
        x = x + reference.multi_head(block.attention, normed(block.attention_norm, x, cfg), cfg)
    return normed(p.final_norm, x, cfg)


def stochastic_depth(p, x, cfg):
    """Without a key, it drops nothing."""
    return stack_with(lambda attention, h: reference.multi_head(attention, h, cfg), p, x, cfg)


def users_lora(p, x, cfg):
    def mix(attention, h):
        base, a, b = attention.value.base, attention.value.a, attention.value.b
        merged = base.replace(kernel=f64(base.kernel) + f64(a) @ f64(b))
        return reference.multi_head(attention.replace(value=merged), h, cfg)

    return stack_with(mix, p, x, cfg)


TWINS = {
    "forgetting_attention": forgetting_attention,
    "gated_attention": gated_attention,
    "gru_mixer": gru_mixer,
    "hyper_connections": hyper_connections,
    "looped_block": looped_block,
    "shared_keys": shared_keys,
    "short_convolution": short_convolution,
    "value_residual": value_residual,
}
