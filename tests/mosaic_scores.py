"""Score functions `(table, scores, at)` that between them use all that the `mosaic` back end can lower."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxformer as jf

TABLE_ROWS = 16  # The table is [TABLE_ROWS, heads].
HOPS = (np.arange(49).reshape(7, 7) * 5 % 11).astype(np.uint8)


def buckets_and_cap(table, s, at):
    distance = abs(at.query - at.key)
    far = 4 + (jnp.log(jnp.maximum(distance, 1) / 4.01) * 3).astype(jnp.int32)
    return 2 * jnp.tanh((s + table[jnp.where(distance < 4, distance, jnp.minimum(far, 15)), at.head]) / 2)


def fade(table, s, at):  # Not finite where the key comes after the query.
    return s * jnp.exp(table[1] / 4)[at.head] - table[0, at.head] * jnp.log1p(at.query - at.key)


def graph(table, s, at):
    is_edge = jnp.asarray(HOPS > 4)[at.query % 7, at.key % 7]
    return jnp.where(is_edge, s + table[jnp.asarray(HOPS)[at.query % 7, at.key % 7], 0], s)


def coordinates(table, s, at):
    """Rows of a table, for each token and for each pair."""
    gap = table[at.query % TABLE_ROWS] - table[at.key % TABLE_ROWS]
    first, *_ = jnp.split(table[(at.query + at.key) % TABLE_ROWS], 2, axis=-1)
    return s - jnp.square(gap).mean(axis=-1) / 4 + jnp.concatenate([first, gap], axis=-1)[..., ::2].max(axis=-1)


def out_of_bounds(table, s, at):
    column = table[:, 0]
    distance = at.query - at.key
    clipped, filled = jnp.take(column, distance - 3, mode="clip"), jnp.take(column, distance, fill_value=0.5)
    return s + column[3 * distance - 5] + clipped + filled


def floats(table, s, at):
    smooth = jnp.sin(s) * jnp.cos(s) + jax.nn.gelu(s) + jax.nn.softplus(s)
    smooth += jax.nn.sigmoid(s) + jax.nn.elu(s) + jnp.exp2(-abs(s))
    powers = (1 + s**2) ** -2 + lax.rsqrt(1 + s * s) + jnp.log2(2 + jnp.square(s)) + (1 + abs(s)) ** table[0, 0]
    steps = jnp.floor(s) + jnp.ceil(s) + jnp.round(s) + lax.round(s) + jnp.sign(s) + lax.clamp(-0.5, s, 0.5)
    return (smooth + powers + steps + jnp.sqrt(1 + s**4) + jnp.where(jnp.isfinite(s) & ~jnp.isnan(s), s, 0)) / 8


def integers(table, s, at):
    d, word = at.query - at.key - 3, (at.query * 977 + at.key).astype(jnp.uint32)
    signed = d // 3 + d % 5 - (d >> 1) + (d << 2 & 12 | 1) + (~d ^ 5) % 3 + jnp.sign(-d) + jnp.square(d) % 7 + d**3 % 2
    unsigned = jnp.minimum(jnp.maximum(word * 7 // 3 % 11 + (word >> 5), 2) - 1, 9) + (word > 50)
    flags = ((d & 2).astype(bool) ^ (d >= 0)) | ((d < 4) == (at.key <= 9)) & ((d != 1) != (at.key > 2))
    narrow = (d * 37).astype(jnp.int8) + jnp.int8(100) + (d * 41).astype(jnp.uint8).astype(jnp.int8)
    chosen = lax.select_n(abs(d) % 3 + 0 * at.head + 0 * at.batch, s, -s, 2 * s)
    return (
        chosen + jnp.sin(signed.astype(s.dtype)) + unsigned.astype(s.dtype) / 9 + flags + narrow.astype(s.dtype) / 128
    )


def halves(table, s, at):
    distance = (at.query - at.key).astype(jnp.float32) * 1.37
    return s + (distance.astype(jnp.bfloat16) - distance.astype(jnp.float16).astype(jnp.float32))


@jax.custom_vjp
def _reversed_gradient(x):
    return x


_reversed_gradient.defvjp(lambda x: (x, None), lambda _, d: (-d,))


@jax.custom_jvp
def _straight_through(x, gain):
    return jnp.round(x) * gain


_straight_through.defjvp(lambda x, dx: (_straight_through(*x), dx[0] * x[1] + 3 * x[0] * dx[1]))


def own_derivatives(table, s, at):
    return _reversed_gradient(s) / 2 + _straight_through(s, table[0, at.head]) + lax.stop_gradient(s) * jax.nn.relu(s)


def relative(table, s, at):
    near, far = jf.RelativeBias(table, max_distance=20), jf.RelativeBias(table, max_distance=5000, bidirectional=False)
    return far(near(s, at), at)


def by_token(table, s, at):
    """Operations that the kernel lacks, each on one side alone."""
    document = jnp.searchsorted(jnp.array([5, 11, 40]), at.query) - jnp.searchsorted(jnp.array([5, 11, 40]), at.key)
    gates = jax.nn.relu(table[at.key % TABLE_ROWS]).cumsum(axis=-1)[..., -1] * lax.erf(table[0, at.head])
    is_near = at.query - at.key < 10.0 ** (at.head % 2)
    return s * jnp.arctan(jax.nn.softplus(table[at.query % TABLE_ROWS, 1])) + gates + (document == 0) + is_near


def ties(table, s, at):
    zeros = table[:3, 0] - lax.stop_gradient(table[:3, 0])
    gaps = zeros * ((at.query - at.key)[..., None] % jnp.array([2, 3, 5]))
    return s + gaps.max(axis=-1) + 2 * gaps[..., ::-1].min(axis=-1)


def without_the_product(table, s, at):
    return jnp.zeros_like(s) + table[at.key % TABLE_ROWS, at.head]


SCORES = {
    f.__name__: f
    for f in (
        *(buckets_and_cap, fade, graph, coordinates, out_of_bounds),
        *(floats, integers, halves, own_derivatives, relative, by_token, ties, without_the_product),
    )
}
