"""The search for the threshold of `top_p`."""

import jax
import numpy as np
import pytest
from helpers import mesh_of, normal, strict
from jax.sharding import PartitionSpec as P

from jaxformer.decoding.sampler import Sampler, _nucleus

pytestmark = pytest.mark.slow


def test_it_keeps_the_fewest_likeliest_tokens():
    """The shares are whole multiples of 2⁻²⁴, so no sum is rounded. Many are tied, and some are 0."""
    rng = np.random.default_rng(0)
    counts = [rng.multinomial(2**24, rng.dirichlet([spread] * 300)) for spread in (0.001, 0.05, 1, 1e4) * 5]
    shares = np.array([*counts, np.eye(300)[7] * 2**24, (np.arange(300) < 256) * 2**16]) / 2**24
    order = np.argsort(-shares, axis=-1, kind="stable")
    in_order = np.take_along_axis(shares, order, axis=-1)
    before = np.take_along_axis(in_order.cumsum(axis=-1) - in_order, np.argsort(order, axis=-1), axis=-1)
    nucleus = jax.jit(_nucleus)
    for mass in np.float32([1e-6, 0.25, 0.5, 0.9, 0.999]):
        np.testing.assert_array_equal(nucleus(np.float32(shares), mass), before < mass)


def test_a_key_gives_the_same_samples_on_a_mesh():
    args = Sampler(top_p=np.float32(0.9)), 3 * normal(500, 2000), jax.random.key(0)
    with strict():
        expected = jax.jit(Sampler.choose)(*args)
    with jax.set_mesh(mesh_of((2, 2))):
        on_a_mesh = jax.jit(Sampler.choose)(args[0], jax.device_put(args[1], P("data")), args[2])
    np.testing.assert_array_equal(on_a_mesh, expected)
