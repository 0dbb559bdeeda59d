"""Parts that use the corners of `Site` which no example does, each beside its twin for one whole sequence."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import reference
from flax import struct
from reference import f64

import jaxformer as jf


class Shifted(struct.PyTreeNode):
    """Any part, on a mix of each token's three predecessors. Its field names are those of our own arrays."""

    inner: object
    gate: jax.Array  # [3, d_model]

    def __call__(self, h, *, site):
        return site.apply(self.inner, h + jnp.einsum("...nd,nd->...d", site.previous(h, 3), self.gate))

    def shift(self, h):
        return h + sum(np.pad(h, ((back, 0), (0, 0)))[: len(h)] * f64(self.gate[back - 1]) for back in (1, 2, 3))


class RunningMean(struct.PyTreeNode):
    """A kernel of one's own: the mean of each sequence so far, from a triangular matrix and a carried sum."""

    value: jf.Linear

    def __call__(self, h, *, site):
        x = jnp.concatenate([site.apply(self.value, h), jnp.ones_like(h[..., :1])], axis=-1) * site.valid[..., None]
        sequence, slots = jnp.cumsum(site.starts, axis=-1), jnp.arange(h.shape[-2])
        sees = (sequence[..., :, None] == sequence[..., None, :]) & (slots[:, None] >= slots)
        sums = (sees[..., None] * x[..., None, :, :]).sum(axis=-2)
        before = site.get_state("sum", jnp.zeros((*h.shape[:-2], x.shape[-1])))
        sums += jnp.where(sequence[..., None] == 0, before[..., None, :], 0)  # Only until a sequence starts.
        site.set_state("sum", sums[..., -1, :])
        return sums[..., :-1] / jnp.maximum(sums[..., -1:], 1)

    def twin(self, h):
        return reference.linear(self.value, h).cumsum(axis=0) / np.arange(1, len(h) + 1)[:, None]


class Normalised(struct.PyTreeNode):
    """A weighted mean through `scan`, with a pytree for a state and a learned start. It divides by its input."""

    key: jf.Linear
    up: jax.Array  # [d_model]

    def __call__(self, h, *, site):
        def step(state, x):
            weight = x["weight"] * jax.nn.sigmoid(jf.linear(self.key, x["h"]))
            total, mass = state[0] + weight * x["h"], state[1] + weight
            return (total, mass), total / mass

        return site.scan(step, (self.up, jnp.zeros_like(self.up)), {"h": h, "weight": jnp.exp(h / 4)})

    def twin(self, h):
        weight = np.exp(h / 4) / (1 + np.exp(-reference.linear(self.key, h)))
        return (f64(self.up) + (weight * h).cumsum(axis=0)) / weight.cumsum(axis=0)


class TwoCalls(struct.PyTreeNode):
    """Two heads of 6 with values of 2. Then one head of 8 whose keys are its values, with RoPE on half of it."""

    projection: jf.Linear  # To 12 + 6 + 2 + 8 + 8 features.
    out: jf.Linear  # From 4 + 8.
    scale: jax.Array

    def __call__(self, h, *, site):
        def half_turned(x):
            return jnp.concatenate([x[..., :4], site.rotate(x[..., 4:])], axis=-1)

        q, k, v, second_q, latent = self._split(site.apply(self.projection, h))
        first = site.attend(q, k, v, scale=0.3)
        second = site.attend(half_turned(second_q), half_turned(latent), None, rotate=False, scale=self.scale)
        return site.apply(self.out, jnp.concatenate([z.reshape(*h.shape[:-1], -1) for z in (first, second)], axis=-1))

    def _split(self, y):
        pieces = [(0, 12, 2), (12, 18, 1), (18, 20, 1), (20, 28, 1), (28, 36, 1)]
        return [y[..., start:end].reshape(*y.shape[:-1], heads, -1) for start, end, heads in pieces]

    def twin(self, h, cfg):
        at, (q, k, v, second_q, latent) = np.arange(len(h)), self._split(reference.linear(self.projection, h))

        def attend(q, k, v, scale):
            slopes = np.array(reference.alibi_slopes(q.shape[1])) * (cfg.positions == "alibi")
            bias = -slopes[:, None, None] * abs(at[:, None] - at)
            return reference.attention(q, k, v, causal=True, window=cfg.window, scale=scale, bias=bias)

        if cfg.positions == "rope":
            q, k = reference.rope(q, at), reference.rope(k, at)
            second_q, latent = (np.dstack([x[..., :4], reference.rope(x[..., 4:], at)]) for x in (second_q, latent))
        both = attend(q, k, v, 0.3), attend(second_q, latent, latent, float(self.scale))
        return reference.linear(self.out, np.hstack([z.reshape(len(h), -1) for z in both]))


def two_calls(key):
    return TwoCalls(jf.init_linear(key, 16, 36), jf.init_linear(key, 12, 16), jnp.ones(()))


class Recalling(jf.Part):
    """`map_queries` twice: over every key, and over every second. Each head weighs a key by its order of arrival."""

    query: jf.Linear
    key: jf.Linear
    gain: jax.Array  # [d_model]

    def __call__(self, h, *, site):
        def recall(query, keys, visible):
            age = visible.sum() - jnp.cumsum(visible)
            scores = keys["key"] @ (self.gain * query / jnp.linalg.norm(query)) - age / 2
            weights = jnp.exp(scores) * visible
            return weights @ keys["value"].reshape(len(visible), -1) / (weights.sum() + 0.1)

        q, keys = site.apply(self.query, h), {"key": site.apply(self.key, h), "value": h.reshape(*h.shape[:-1], 2, -1)}
        return site.map_queries(recall, q, keys) + site.map_queries(recall, q, keys, every=2)

    def twin(self, h, cfg):
        q, k, out = reference.linear(self.query, h), reference.linear(self.key, h), np.zeros(h.shape)
        for every, t in itertools.product((1, 2), range(len(h))):
            seen = [s for s in range(every - 1, t + 1, every) if t - s < (cfg.window or np.inf)]
            weights = np.exp(k[seen] @ (f64(self.gain) * q[t] / np.linalg.norm(q[t])) - np.arange(len(seen))[::-1] / 2)
            out[t] += weights @ h[seen] / (weights.sum() + 0.1)
        return out


class Turning(jf.Part):
    """`associative_scan` of products of 2 × 2 matrices, which do not commute, and of a running logsumexp."""

    matrices: jf.Linear

    def __call__(self, h, *, site):
        def combine(earlier, later):
            peak = jnp.maximum(earlier[1], later[1])  # Of two identities, the next line makes NaN.
            total = peak + jnp.log(jnp.exp(earlier[1] - peak) + jnp.exp(later[1] - peak))
            return later[0] @ earlier[0], total

        matrices = jnp.tanh(site.apply(self.matrices, h)).reshape(*h.shape[:-1], -1, 2, 2) / 2
        products, totals = site.associative_scan(combine, (jnp.eye(2), -jnp.inf), (matrices, h))
        return products.reshape(h.shape) + totals

    def twin(self, h, cfg):
        matrices = np.tanh(reference.linear(self.matrices, h)).reshape(len(h), -1, 2, 2) / 2
        products = list(itertools.accumulate(matrices, lambda so_far, new: new @ so_far))
        return np.reshape(products, h.shape) + np.logaddexp.accumulate(h)


class Erasing(jf.Part):
    """`linear_attention` with two writes, `erase` and a decay for each channel. One key head serves two value heads."""

    projection: jf.Linear  # To 4 + 8 + 32 + 16 + 8 features.

    def _inputs(self, y, xp):
        shapes = [(1, 4), (2, 1, 4), (2, 2, 8), (2, 2, 4), (2, 4)]
        pieces = xp.split(xp.tanh(y) / 2, [4, 12, 44, 60], axis=-1)
        return [x.reshape(*y.shape[:-1], *shape) for x, shape in zip(pieces, shapes, strict=True)]

    def __call__(self, h, *, site):
        q, k, v, erase, decay = self._inputs(site.apply(self.projection, h), jnp)
        return site.linear_attention(q, k, v, erase=erase, log_decay=decay - 0.5).reshape(h.shape)

    def twin(self, h, cfg):
        state, out = np.zeros((2, 4, 8)), []
        for q, keys, values, erased, decay in zip(*self._inputs(reference.linear(self.projection, h), np), strict=True):
            state = np.exp(decay - 0.5)[..., None] * state
            for k, v, erase in zip(keys, values, erased, strict=True):
                state = state + k[..., None] * (v[:, None] - erase[:, None] @ state)
            out.append((q @ state).ravel())
        return np.array(out)


def init_mixing(key, cfg):
    """In even layers `Recalling` has the cache to itself. In odd ones it shares it with attention."""
    params = jf.init_transformer(key, cfg)

    def changed(layer, block):
        square = block.attention.out
        recalling = Recalling(square, square, jnp.ones(16))
        if layer % 2:
            return block.replace(ffn=recalling, attention_post=Erasing(jf.init_linear(key, 16, 68)))
        return block.replace(attention=recalling, ffn=Turning(square))

    return jf.modify(params, "stack.blocks", lambda blocks: tuple(changed(*pair) for pair in enumerate(blocks)))


def init_remembering(key, cfg):
    """Two kinds of layer in turn. The final norm keeps state too."""
    params = jf.init_transformer(key, cfg)

    def changed(layer, block):
        if layer % 2:
            return block.replace(
                attention=RunningMean(block.attention.query), ffn=Shifted(block.ffn, jnp.ones((3, 16)))
            )
        return block.replace(
            attention=Shifted(block.attention, jnp.ones((3, 16))), ffn=Normalised(block.attention.out, jnp.ones(16))
        )

    blocks = tuple(changed(*pair) for pair in enumerate(params.stack.blocks))
    return params.replace(stack=jf.StackParams(blocks, Shifted(params.stack.final_norm, jnp.ones((3, 16)))))


def init_attending(key, cfg):
    """In odd layers it is the FFN that attends twice, after our own attention has."""
    params = jf.init_transformer(key, cfg)
    slots = ["attention", "ffn"] * cfg.num_layers
    blocks = [block.replace(**{slot: two_calls(key)}) for block, slot in zip(params.stack.blocks, slots, strict=False)]
    return jf.modify(params, "stack.blocks", lambda _: tuple(blocks))


def twin_of_part(part, h, cfg):
    if part is None:
        return h
    if isinstance(part, Shifted):
        return twin_of_part(part.inner, part.shift(h), cfg)
    if isinstance(part, RunningMean | Normalised):
        return part.twin(h)
    if isinstance(part, TwoCalls | Recalling | Turning | Erasing):
        return part.twin(h, cfg)
    if isinstance(part, jf.Norm):
        return reference.norm(part, h)
    return (reference.multi_head if isinstance(part, jf.AttentionParams) else reference.feed_forward)(part, h, cfg)


def twin(stack, x, cfg):
    for index, block in enumerate(stack.blocks):
        mixed = twin_of_part(block.attention, reference.norm(block.attention_norm, x), cfg.for_layer(index))
        x = x + twin_of_part(block.attention_post, mixed, cfg.for_layer(index))
        x = x + twin_of_part(block.ffn, reference.norm(block.ffn_norm, x), cfg.for_layer(index))
    return twin_of_part(stack.final_norm, x, cfg)
