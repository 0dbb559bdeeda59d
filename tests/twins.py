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


def for_each_query_head(x, cfg):
    return np.repeat(x, cfg.num_heads // x.shape[1], axis=1)


def unit_length(x):
    return x / np.sqrt((x**2).sum(axis=-1, keepdims=True) + 1e-6)


def sparse_attention(p, x, cfg):
    def mix(part, h):
        q, (k, v) = queries(part.attention, h, cfg), keys_and_values(part.attention, h, cfg)
        w = linear(part.index_weights, h)
        index_q = linear(part.index_query, h).reshape(*w.shape, -1)
        index_k = normed(part.index_norm, linear(part.index_key, h), cfg)[:, None]
        if cfg.positions == "rope":
            index_q, index_k = (reference.rope(y, np.arange(len(h)), cfg.rope_base) for y in (index_q, index_k))
        z = []
        for t in range(len(h)):
            index = [w[t] @ np.maximum(index_q[t] @ index_k[s, 0], 0) for s in range(t + 1)]
            chosen = np.argsort(-np.array(index), kind="stable")[: part.top_k]  # The earlier token wins a tie.
            z.append(reference.attention(q[t : t + 1], k[chosen], v[chosen]).ravel())
        return linear(part.attention.out, np.array(z))

    return stack_with(mix, p, x, cfg)


def stick_breaking(p, x, cfg):
    """It has no positions, whatever `cfg` says."""

    def mix(part, h):
        unrotated = cfg.replace(positions="none")
        q, z = queries(part.attention, h, unrotated), []
        k, v = (for_each_query_head(y, cfg) for y in keys_and_values(part.attention, h, unrotated))
        for t in range(len(h)):
            stick, total = 1.0, np.zeros_like(v[t])
            for s in reversed(range(t)):
                beta = sigmoid((q[t] * k[s]).sum(axis=-1, keepdims=True) / np.sqrt(q.shape[-1]))
                stick, total = stick * (1 - beta), total + stick * beta * v[s]
            z.append(total.ravel())
        return linear(part.attention.out, np.array(z))

    return stack_with(mix, p, x, cfg)


def compressed_keys(p, x, cfg):
    def mix(part, h):
        q, (k, v) = queries(part.attention, h, cfg), keys_and_values(part.attention, h, cfg)
        gates, block_keys, block_values, z = sigmoid(linear(part.gates, h)).reshape(len(h), -1, 2), [], [], []
        for t in range(len(h)):
            latest = list(range(t, -1, -1))[: part.block]
            if (t + 1) % part.block == 0:
                block_keys.append(linear(part.compress_key, np.hstack(k[latest])))
                block_values.append(linear(part.compress_value, np.hstack(v[latest])))
            y = gates[t, :, 1:] * reference.attention(q[t : t + 1], k[latest], v[latest])
            if block_keys:
                y += gates[t, :, :1] * reference.attention(q[t : t + 1], np.array(block_keys), np.array(block_values))
            z.append(y.ravel())
        return linear(part.attention.out, np.array(z))

    return stack_with(mix, p, x, cfg)


def rg_lru(p, x, cfg):
    def mix(part, h):
        (inputs, gate), unit = np.split(linear(part.inputs, h), 2, axis=-1), part.unit
        filters, states = f64(part.conv.filters)[::-1], [0.0]
        for t in range(len(h)):
            u = sum(w * inputs[t - back] for back, w in enumerate(filters[: t + 1]))
            r, i = sigmoid(linear(unit.recurrence_gate, u)), sigmoid(linear(unit.input_gate, u))
            a = sigmoid(f64(unit.decay_logit)) ** (8 * r)
            states.append(a * states[-1] + np.sqrt(1 - a**2) * i * u)
        return linear(part.out, np.array(states[1:]) * reference.ACTIVATIONS["gelu_tanh"](gate))

    return stack_with(mix, p, x, cfg)


def delta_product(p, x, cfg):
    def mix(part, h):
        silu, by_write = reference.ACTIVATIONS["silu"], (len(h), part.writes, cfg.num_heads, -1)
        q = unit_length(silu(linear(part.query, h)).reshape(len(h), cfg.num_heads, -1))
        k, v = unit_length(silu(linear(part.key, h)).reshape(by_write)), silu(linear(part.value, h)).reshape(by_write)
        beta, z, identity = 2 * sigmoid(linear(part.beta, h)).reshape(by_write), np.zeros(q.shape), np.eye(q.shape[-1])
        for head in range(cfg.num_heads):
            state = 0 * identity
            for t in range(len(h)):
                product, added = identity, 0 * identity
                for key, value, b in zip(k[t, :, head], v[t, :, head], beta[t, :, head], strict=True):
                    householder = identity - b * np.outer(key, key)
                    product, added = householder @ product, householder @ added + b * np.outer(key, value)
                state = product @ state + added
                z[t, head] = state.T @ q[t, head]
        return linear(part.out, normed(part.norm, z, cfg).reshape(h.shape))

    return stack_with(mix, p, x, cfg)


def rwkv7(p, x, cfg):
    def mix(part, h):
        mu, before = f64(part.shift), np.vstack([np.zeros_like(h[:1]), h[:-1]])
        inputs = np.split(linear(part.inputs, (1 - mu) * h + mu * before), 5, axis=-1)
        r, k, v, d, a = (y.reshape(len(h), cfg.num_heads, -1) for y in inputs)
        w, a, alpha = np.exp(-sigmoid(d) / np.sqrt(np.e)), sigmoid(a), f64(part.replacement)
        kappa, k, z = unit_length(k * f64(part.removal)), k * (1 - alpha + alpha * a), np.zeros(v.shape)
        for head in range(cfg.num_heads):
            state = np.zeros((v.shape[-1], k.shape[-1]))
            for at in ((t, head) for t in range(len(h))):
                state = state @ (np.diag(w[at]) - np.outer(kappa[at], a[at] * kappa[at])) + np.outer(v[at], k[at])
                z[at] = r[at] @ state.T
        return linear(part.out, normed(part.norm, z, cfg).reshape(h.shape))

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
    "compressed_keys": compressed_keys,
    "delta_product": delta_product,
    "forgetting_attention": forgetting_attention,
    "gru_mixer": gru_mixer,
    "hyper_connections": hyper_connections,
    "rg_lru": rg_lru,
    "rwkv7": rwkv7,
    "shared_keys": shared_keys,
    "sparse_attention": sparse_attention,
    "stick_breaking": stick_breaking,
}
