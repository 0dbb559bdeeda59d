"""What tiling is for: skipped tiles, linear memory, and a program whose size does not grow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compile_fully, normal

import jaxformer as jf

CFG = jf.Config(d_model=256, num_heads=4, causal=True)


def gradient(params, x, cfg=CFG):
    return jax.grad(lambda p, x: (jf.block(p, x, cfg) ** 2).sum(), (0, 1))(params, x)


def lower(fn, length):
    params = jax.eval_shape(jf.init_block, jax.random.key(0), CFG)
    return jax.jit(fn).lower(params, jax.ShapeDtypeStruct((1, length, 256), jnp.float32))


def scratch(fn, length):
    return compile_fully(lower(fn, length)).memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_a_gradient_at_32768_tokens_fits_in_a_gigabyte():
    assert scratch(gradient, 32768) < min(1e9, 8.1 * scratch(gradient, 4096))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["forward over reverse", "reverse over reverse"])
def test_second_derivatives_take_linear_memory(order):
    def product(params, x):
        if order == "forward over reverse":
            return jax.jvp(gradient, (params, x), (params, x))[1]
        return jax.grad(lambda x: (gradient(params, x)[1] ** 2).sum())(x)

    assert scratch(product, 16384) < 4.2 * scratch(product, 4096)


@pytest.mark.slow
def test_the_program_does_not_grow_with_length_or_scanned_depth():
    assert len(lower(gradient, 32768).as_text().splitlines()) < 1.1 * len(lower(gradient, 2048).as_text().splitlines())

    def lines(depth):
        cfg = CFG.replace(num_layers=depth, scan_layers=True)
        params = jax.eval_shape(jf.init_stack, jax.random.key(0), cfg)
        return len(
            jax.jit(jax.grad(lambda p: jf.stack(p, jnp.ones((8, 256)), cfg).sum())).lower(params).as_text().splitlines()
        )

    assert lines(48) == lines(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"window": 100}, {"mask": jf.Mask(segments=np.array([9, 2, 7, 4]).repeat(256))}],
    ids="+".join,
)
def test_hidden_tiles_are_never_visited(options):
    """A tile that was computed and then masked would spread the NaN, since 0 · NaN is NaN."""
    q, v = normal(1024, 1, 8), normal(1024, 1, 8, seed=1)
    v[-1] = np.nan

    def of_queries(x):
        return jf.attention(x, q, v, backend="tiled", **options)

    for result in (of_queries(q), jax.grad(lambda x: of_queries(x).sum())(q), jax.jvp(of_queries, (q,), (q,))[1]):
        assert np.isfinite(result[:512]).all() and np.isnan(result[-1]).all()
