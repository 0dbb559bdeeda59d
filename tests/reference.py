"""The formulas in float64 NumPy, for one sequence at a time. Shares no code with the package."""

import itertools
import math

import numpy as np


def f64(x):
    return np.asarray(x).astype(np.float64)


def sinusoids(positions, dim):
    angle = [[p / 10000 ** (2 * (i // 2) / dim) for i in range(dim)] for p in f64(positions)]
    return np.where(np.arange(dim) % 2, np.cos(angle), np.sin(angle))


def rope(x, positions, base=10000.0):
    half = x.shape[-1] // 2
    turn = np.exp(1j * f64(positions)[:, None, None] * base ** (-np.arange(half) / half))
    z = (x[..., :half] + 1j * x[..., half:]) * turn
    return np.concatenate([z.real, z.imag], -1)


def alibi_slopes(heads):
    if math.log2(heads).is_integer():
        return [2 ** (-8 * (h + 1) / heads) for h in range(heads)]
    lower = 2 ** math.floor(math.log2(heads))
    return alibi_slopes(lower) + alibi_slopes(2 * lower)[::2][: heads - lower]


def linear(p, x):
    return x @ f64(p.kernel) + (0 if p.bias is None else f64(p.bias))


def norm(p, x, kind="layer", eps=1e-5):
    if p is None:
        return x
    if not hasattr(p, "bias"):  # A plain scale.
        return x * f64(p.scale)
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    y = y if kind == "layer" else x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)
    return y * (1 if p.scale is None else f64(p.scale)) + (0 if p.bias is None else f64(p.bias))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.where(x > 0, x * x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def experts(p, x, cfg):
    act, out = ACTIVATIONS[cfg.activation], np.zeros_like(x)
    for row, token, shares in zip(out, x, np.exp(linear(p.router, x)), strict=True):
        active = np.argsort(-shares)[: cfg.active_experts]
        for e in active:
            hidden = token @ f64(p.up[e])
            hidden = act(hidden) if p.gate is None else act(token @ f64(p.gate[e])) * hidden
            row += shares[e] / (shares[active] if len(active) > 1 else shares).sum() * (hidden @ f64(p.down[e]))
    return out


def feed_forward(p, x, cfg):
    if hasattr(p, "router"):
        return experts(p, f64(x), cfg)
    act = ACTIVATIONS[cfg.activation]
    return linear(p.down, act(linear(p.up, x)) if p.gate is None else act(linear(p.gate, x)) * linear(p.up, x))


def weights(q, k, causal=False, window=None, valid=None, segments=None, pairs=None, bias=None, scale=None):
    (queries, heads, width), keys = q.shape, len(k)
    i, j = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    allowed = np.ones((heads, queries, keys), bool)
    allowed &= (j <= i) if causal else True
    real = np.arange(keys) if valid is None else np.flatnonzero(valid)
    if window is not None:  # Padding between real tokens takes no place.
        gaps = np.setdiff1d(np.arange(real.min(initial=keys), real.max(initial=0)), real)
        allowed &= abs((i - np.searchsorted(gaps, i, "right")) - (j - np.searchsorted(gaps, j, "right"))) < window
    allowed &= True if valid is None else np.asarray(valid, bool)
    allowed &= True if segments is None else np.asarray(segments)[i] == np.asarray(segments)[j]
    allowed &= True if pairs is None else np.asarray(pairs)
    k = np.repeat(f64(k), heads // k.shape[1], axis=1)
    scores = f64(q).transpose(1, 0, 2) @ k.transpose(1, 2, 0) * (scale or width**-0.5)
    scores = np.where(allowed, scores + (0 if bias is None else f64(bias)), -np.inf)
    shares = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
    return shares / np.maximum(shares.sum(-1, keepdims=True), 1e-300)


def attention(q, k, v, **options):
    v = np.repeat(f64(v), q.shape[1] // v.shape[1], axis=1)
    return (weights(q, k, **options) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


def batched_attention(q, k, v, valid=None, segments=None, pairs=None, bias=None, **options):
    def row(x, b):
        return x if x is None or np.ndim(x) == 2 else x[b % len(x)]

    return np.stack([
        attention(
            q[b], k[b], v[b], valid=None if valid is None else valid[b],
            segments=None if segments is None else segments[b],
            pairs=row(pairs, b), bias=row(bias, b), **options,
        )
        for b in range(len(q))
    ])  # fmt: skip


def multi_head(p, x, cfg, positions=None, context=None):
    source, width = x if context is None else context, cfg.head_dim or cfg.d_model // cfg.num_heads
    q, k, v = (linear(w, h).reshape(len(h), -1, width) for w, h in ((p.query, x), (p.key, source), (p.value, source)))
    q, k = norm(p.query_norm, q, cfg.norm, cfg.norm_eps), norm(p.key_norm, k, cfg.norm, cfg.norm_eps)
    options, at = {}, f64(np.arange(len(x)) if positions is None else positions)
    if context is None:
        options = {"causal": cfg.causal, "window": cfg.window}
        if cfg.positions == "rope":
            q, k = rope(q, at, cfg.rope_base), rope(k, at, cfg.rope_base)
        if cfg.positions == "alibi":
            options["bias"] = -np.array(alibi_slopes(cfg.num_heads))[:, None, None] * abs(at[:, None] - at)
    return linear(p.out, attention(q, k, v, **options).reshape(len(x), -1))


def block(p, x, cfg, positions=None, context=None):
    def normed(n, h):
        return norm(n, h, cfg.norm, cfg.norm_eps)

    def attend(h):
        return normed(p.attention_post, multi_head(p.attention, h, cfg, positions))

    def cross(h):
        return multi_head(p.cross_attention, h, cfg, context=context)

    def feed(h):
        return normed(p.ffn_post, feed_forward(p.ffn, h, cfg))

    x = f64(x)
    if cfg.norm_placement == "parallel":
        return x + attend(normed(p.attention_norm, x)) + feed(normed(p.ffn_norm or p.attention_norm, x))
    sublayers = [(p.attention, attend, p.attention_norm), (p.cross_attention, cross, p.cross_attention_norm)]
    for part, sublayer, n in [*sublayers, (p.ffn, feed, p.ffn_norm)]:
        if part is not None:
            x = normed(n, x + sublayer(x)) if cfg.norm_placement == "post" else x + sublayer(normed(n, x))
    return x


def stack(p, x, cfg, positions=None, context=None):
    for layer, overrides in zip(p.blocks, itertools.cycle(cfg.layer_pattern or [{}])):
        x = block(layer, x, cfg.replace(layer_pattern=None, **overrides), positions, context)
    return norm(p.final_norm, x, cfg.norm, cfg.norm_eps)


def transformer(p, tokens, cfg, context=None):
    table, at = f64(p.embedding.tokens), np.arange(len(tokens))
    x = table[np.asarray(tokens)]
    x = x + (sinusoids(at, cfg.d_model) if cfg.positions == "sinusoidal" else 0)
    x = x + (f64(p.embedding.positions)[at] if cfg.positions == "learned" else 0)
    kernel = table.T if p.head.kernel is None else f64(p.head.kernel)
    return stack(p.stack, x, cfg, context=context) @ kernel + (0 if p.head.bias is None else f64(p.head.bias))
