"""`site.map_queries`: what each query sees and in which order, and what that costs. See test_every_mode.py too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, compile_fully, make, mesh_of, normal, slow, slow_except, strict
from jax.sharding import AxisType
from reference import f64

import jaxformer as jf

CFG = jf.Config(d_model=4, num_heads=2, num_layers=1, causal=True, positions="none")
LENGTH = 151  # Three tiles, of which the last is not full.
KEY = np.broadcast_to(np.arange(LENGTH), (LENGTH, LENGTH))
X = normal(2, LENGTH, 4)
SEQUENCES = np.searchsorted([2, 50, 51, 103], np.arange(LENGTH), side="right")[None].repeat(2, axis=0)
SEQUENCES[1, :7], SEQUENCES[1, 60:65], SEQUENCES[1, -4:] = -1, -1, -1
PACKED = jf.Mask(SEQUENCES >= 0, SEQUENCES % 2)


class Ranked(jf.Part):
    """Weighs the i-th visible key by 1 / i, so a key that is missing, added or out of order shows."""

    every: int = jf.field(static=True, default=1)

    def __call__(self, h, *, site):
        def ranked(query, keys, visible):
            ranks = jnp.cumsum(visible, dtype=keys.dtype)
            return query * (jnp.where(visible, 1 / jnp.maximum(ranks, 1), 0) @ keys)

        return site.map_queries(ranked, h, h if site.context is None else site.context, every=self.every)


def alone(part):
    return jf.StackParams((part,))


def numbers_of(sequences):
    return (np.tril(sequences[:, :, None] == sequences[:, None], -1)).sum(axis=-1)


def weights_of(sequences, every, allowed):
    """`allowed(i, j)` takes the numbers of two tokens in their sequence, and broadcasts to [batch, T, S]."""
    numbers = numbers_of(sequences)
    seen = (sequences[:, :, None] == sequences[:, None]) & (sequences >= 0)[:, None]
    seen = seen & allowed(numbers[:, :, None], numbers[:, None]) & ((numbers + 1) % every == 0)[:, None]
    return seen / np.maximum(seen.cumsum(axis=-1), 1)


def expected(x, sequences, every, allowed=lambda i, j: j <= i):
    return x * (weights_of(sequences, every, allowed) @ f64(x))


def recent_or_third(at):
    return (at.query - at.key < 5) | (at.key == 2)


PAIRS = normal(2, 1, LENGTH, LENGTH) > 0
MARKED = (np.arange(LENGTH) >= 10) & (np.arange(LENGTH) < 40)
MASKS = {
    "causal": (CFG, PACKED, lambda i, j: j <= i),
    "window": (CFG.replace(window=7), PACKED, lambda i, j: (j <= i) & (i - j < 7)),
    "both ways": (CFG.replace(causal=False, window=9, positions="alibi"), PACKED, lambda i, j: abs(i - j) < 9),
    "rule": (CFG, PACKED.replace(rule=recent_or_third), lambda i, j: (j <= i) & ((i - j < 5) | (j == 2))),
    "pairs": (CFG, PACKED.replace(pairs=PAIRS), lambda i, j: (j <= i) & PAIRS[:, 0]),
    "runs": (CFG, PACKED.replace(bidirectional=MARKED), lambda i, j: (j <= i) | (MARKED[:, None] & MARKED)),
}


@pytest.mark.parametrize(
    ("name", "every"), slow_except([*((name, 3) for name in MASKS), ("rule", 1), ("runs", 1)], ("window", 3))
)
def test_masks(name, every):
    cfg, mask, allowed = MASKS[name]
    x = np.where(PACKED.valid[..., None], X, np.nan)
    close(jf.stack(alone(Ranked(every)), x, cfg, mask=mask), expected(X, SEQUENCES, every, allowed))


def gradient(stack, x, cfg, mask):
    return jax.grad(lambda x: jf.stack(stack, x, cfg, mask=mask).sum())(x)


def expected_gradient(sequences, every):
    weights = weights_of(sequences, every, lambda i, j: j <= i)
    return weights @ f64(X) + weights.mT @ f64(X)


@pytest.mark.slow
def test_the_gradient_under_strict_settings():
    with strict():
        close(jax.jit(gradient)(alone(Ranked(3)), X, CFG, PACKED), expected_gradient(SEQUENCES, 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_tiles_on_a_mesh_that_splits_the_length(kind):
    x, sequences = np.pad(X, ((0, 0), (0, 1), (0, 0))), np.pad(SEQUENCES, ((0, 0), (0, 1)), constant_values=-1)
    with jax.set_mesh(mesh_of((2, 2), kind=kind)):
        x = jax.device_put(x, jax.P("data", "model"))
        found = jax.jit(gradient)(alone(Ranked(3)), x, CFG, jf.Mask(sequences >= 0, sequences % 2))
    close(np.asarray(found)[:, :-1], expected_gradient(SEQUENCES, 3))


@pytest.mark.slow
def test_a_bias_that_hides_keys_from_attention_hides_them_here():
    def beside_attention(attention, h, *, site):
        return site.apply(Ranked(), h) + 0 * site.apply(attention, h)

    def with_a_bias(inner, h, *, site):
        return site.apply(inner, h, bias=np.where(KEY % 5 == 0, -2000.0, 0))

    part = jax.tree_util.Partial(beside_attention, make(jf.init_attention, CFG))
    found = jf.stack(
        alone(jax.tree_util.Partial(with_a_bias, part)), X, CFG, bias=np.where(PAIRS | (KEY == 1), 5000, -np.inf)
    )
    seen = expected(X, 0 * SEQUENCES, 1, lambda i, j: (j <= i) & (PAIRS[:, 0] | (j == 1)) & (j % 5 > 0))
    close(found[:, 1:], seen[:, 1:])  # The first token has no other key to prefer.


@pytest.mark.slow
def test_in_cross_attention_the_keys_are_the_contexts():
    context, valid = normal(2, 9, 4), np.array([[1] * 9, [0, 1, 1, 0, 1, 1, 1, 1, 0]], bool)
    block = jf.BlockParams(None, None, None, None, cross_attention=Ranked(3))
    found = jf.block(block, X, CFG.replace(norm_placement="pre"), context=context, context_mask=jf.Mask(valid))
    sums = np.stack([[1, 1 / 2, 1 / 3] @ context[0, [2, 5, 8]], [1, 1 / 2] @ context[1, [4, 7]]])
    close(found, X + X * sums[:, None])


@pytest.mark.parametrize(
    ("window", "every", "rule"),
    [(None, 3, None), slow(7, 3, None), slow(2, 5, None), slow(None, 1, recent_or_third), slow(8, 3, recent_or_third)],
)
def test_decoded_in_uneven_pieces(window, every, rule):
    cfg, stack, sequences = CFG.replace(window=window), alone(Ranked(every)), np.minimum(SEQUENCES, 0)
    cache, outputs, ends = jf.init_cache(cfg, 2, 2000, params=stack, rolling=True), [], [1, 2, 3, 76, 77, 78, LENGTH]
    for start, end in zip([0, *ends], ends, strict=False):
        mask = jf.Mask(sequences[:, start:end] >= 0, rule=rule)
        y, cache = jf.decode_stack(stack, X[:, start:end], cfg, cache, mask=mask)
        outputs.append(y)

    def allowed(i, j):
        return (j <= i) & (i - j < (window or np.inf)) & ((i - j < 5) | (j == 2) | (rule is None))

    close(np.concatenate(outputs, axis=1), expected(X, sequences, every, allowed))
    assert [x.shape for x in jax.tree.leaves(cache.layers)] == [(2, 1, -(-(window or 2000) // every), 4)]


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 4])
def test_unused_slots_are_harmless(window):
    """They are not zeros, which have no direction, and a reset leaves no NaN in them."""

    def directions(h, *, site):
        return site.map_queries(lambda q, k, seen: seen @ (k / jnp.linalg.norm(k, axis=-1)[:, None]), h, h, every=3)

    cfg, stack, x = CFG.replace(window=window), alone(directions), X[0, :8]
    empty = jf.init_cache(cfg, (), 20, params=stack, rolling=True)
    spoilt = jf.decode_stack(stack, np.full((10, 4), np.nan, np.float32), cfg, empty)[1]
    units = x / np.linalg.norm(x, axis=-1, keepdims=True)
    for cache, reset in ((empty, None), (spoilt, np.arange(7) == 0), (spoilt.reset(True), None)):
        cache = jf.decode_stack(stack, x[:7], cfg, cache, reset=reset)[1]
        close(jf.decode_stack(stack, x[7:], cfg, cache)[0][0], units[5] + (window is None) * units[2])


@pytest.mark.slow
def test_a_jitted_function_with_weights_on_a_mesh_and_inside_a_shard_map():
    def scaled(gain, h, *, site):
        return site.map_queries(jax.jit(lambda q, keys, visible: gain * (visible @ keys)), h, h)

    def run(gain, x):
        return jf.stack(alone(jax.tree_util.Partial(scaled, gain)), x, CFG)

    sums = f64(X[:, :150]).cumsum(axis=1)
    with jax.set_mesh(mesh_of((2, 2))):
        gain, x = jnp.ones(4), jax.device_put(X[:, :150], jax.P("data", "model"))
        close(jax.jit(jax.grad(lambda gain, x: run(gain, x).sum()))(gain, x), sums.sum(axis=(0, 1)))
        by_rows = jax.shard_map(run, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"), axis_names={"data"})
        close(jax.jit(by_rows)(gain, x), sums)


def test_a_full_cache_refuses_more_and_a_rewound_one_is_as_it_was():
    stack = alone(Ranked(3))
    empty = jf.init_cache(CFG, 2, 10, params=stack)
    five = jf.decode_stack(stack, X[:, :5], CFG, empty)[1]
    ten = jf.decode_stack(stack, X[:, 5:10], CFG, five)[1]
    assert ten.max_len == 10
    close(ten.rewind(5), five, 0)
    with pytest.raises(ValueError, match="overflow: the cache holds max_len=10"):
        jf.decode_stack(stack, X[:, :5], CFG, ten)
    y, after = jax.jit(jf.decode_stack)(stack, X[:, :5], CFG, ten)
    assert np.isnan(y).all()
    close(after, ten, 0)
    with pytest.raises(ValueError, match="the cache does not fit these params"):
        jf.decode_stack(stack, X[:, :5], CFG, jf.init_cache(CFG, 2, 10))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 20])
def test_the_cache_of_a_chat_grows(window):
    cfg = CFG.replace(vocab_size=13, window=window)
    params, tokens = make(jf.init_transformer, cfg), np.random.default_rng(0).integers(0, 13, 45)
    params = params.replace(stack=alone(Ranked(3)))
    first = jf.generate(params, tokens[:5], cfg, max_new_tokens=3, return_details=True)
    second = jf.generate(params, tokens[5:], cfg, max_new_tokens=9, cache=first.cache)
    whole = np.concatenate([tokens[:5], first.tokens, tokens[5:], second])
    x = f64(params.embedding.tokens)[None, whole]
    states = expected(x, np.zeros((1, len(whole))), 3, lambda i, j: (j <= i) & (i - j < (window or np.inf)))[0]
    assert (states @ f64(params.head.kernel) + f64(params.head.bias)).argmax(axis=-1)[
        -10:-1
    ].tolist() == second.tolist()


@pytest.mark.slow
def test_exported_with_a_symbolic_length():
    specs = jax.export.symbolic_args_specs((X,), "2, length, 4")
    exported = jax.export.export(jax.jit(lambda x: jf.stack(alone(Ranked(3)), x, CFG)))(*specs)
    close(exported.call(X), expected(X, 0 * SEQUENCES, 3))


@pytest.mark.slow
def test_gradients_of_16_bit_keys_and_weights_are_summed_in_float32():
    """In bfloat16, a sum of 600 tiles' equal shares would stop growing at 256 of them."""

    def first_key(gain, h, *, site):
        return site.map_queries(lambda query, keys, visible: gain * keys[0], h, h, every=4096)

    def total(gain, x):
        return jf.stack(alone(jax.tree_util.Partial(first_key, gain)), x, CFG).astype(jnp.float32).sum()

    d_gain, d_x = jax.jit(jax.grad(total, (0, 1)))(jnp.ones(4, jnp.bfloat16), jnp.ones((38_400, 4), jnp.bfloat16))
    assert f64(d_gain).tolist() == f64(d_x)[4095].tolist() == [38_400] * 4


def top_k_attention(h, *, site):
    def attend(q, keys, visible):
        scores, chosen = jax.lax.top_k(jnp.where(visible, keys @ q, -jnp.inf), min(256, len(keys)))
        return jax.nn.softmax(scores) @ keys[chosen]

    return site.map_queries(attend, h, h)


@pytest.mark.slow
def test_the_gradient_of_top_k_attention_takes_linear_memory():
    def scratch(length):
        x, cfg = jax.ShapeDtypeStruct((1, length, 128), jnp.float32), CFG.replace(d_model=128)
        lowered = jax.jit(functools.partial(gradient, alone(top_k_attention))).lower(x, cfg, None)
        return compile_fully(lowered).memory_analysis().temp_size_in_bytes

    short, long = scratch(4096), scratch(16_384)
    assert long < 500e6 and long < 4.2 * short


@pytest.mark.slow
def test_arithmetic_shrinks_with_every_and_a_step_costs_one_query():
    """XLA counts one turn of a loop, which here is one tile."""

    def flops(fn, every, length, *cache):
        x = jax.ShapeDtypeStruct((length, 128), jnp.float32)
        return compile_fully(jax.jit(fn).lower(alone(Ranked(every)), x, cfg, *cache)).cost_analysis()["flops"]

    cfg = CFG.replace(d_model=128)
    steps = [flops(jf.decode_stack, n, 1, jf.init_cache(cfg, (), 512, params=alone(Ranked(n)))) for n in (1, 8)]
    assert steps[0] < 2 * (2 * 512 * 128) and steps[1] < steps[0] / 6
    assert flops(jf.stack, 8, 4096) < flops(jf.stack, 1, 4096) / 5


def first_visible(query, keys, visible):
    return keys[visible.argmax()]


@pytest.mark.parametrize(
    ("call", "mask", "message"),
    [
        (lambda site, h: site.map_queries(first_visible, h, h, every=4097), None, "every must be .*4,?096"),
        (lambda site, h: site.map_queries(first_visible, h, h, every=0), None, "every must be"),
        (lambda site, h: site.map_queries(h, h, h), None, r"takes a function fn\(query, keys, visible\)"),
        (lambda site, h: site.map_queries(first_visible, h[0], h), None, r"start with \[\*batch, length\] = \(2, 5\)"),
        (lambda site, h: site.map_queries(first_visible, h, h[:, 1:]), None, "takes keys whose shapes start with"),
        (lambda site, h: site.map_queries(lambda q, *_: site.tap("q", q), h, h), None, "gave to site.map_queries"),
        (lambda site, h: site.map_queries(lambda q, *_: site.cond, h, h), None, "uses site.cond inside the function"),
        (lambda site, h: site.map_queries(first_visible, h, h), jf.Mask(rule=lambda at: at.head > 0), "is by head"),
        (lambda site, h: site.map_queries(first_visible, h, h), jf.Mask(pairs=np.ones((1, 2, 5, 5), bool)), "by head"),
    ],
)
def test_refusals(call, mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.stack(alone(lambda h, *, site: call(site, h)), X[:, :5], CFG, mask=mask)
