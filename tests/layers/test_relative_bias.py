"""A `max_distance` far beyond the input's length."""

import math
import re
import tracemalloc

import jax
import numpy as np
import pytest
from helpers import compile_fully, normal

import jaxformer as jf
from jaxformer._core import cpu_tuning
from jaxformer.kernels.functions import At


def bucket(distance, buckets, reach, bidirectional):
    """Raffel et al.'s rule, for one distance from a query to a key."""
    half = buckets // 2 if bidirectional else buckets
    size, exact = abs(distance) if bidirectional else max(-distance, 0), half // 2
    if size >= exact:
        size = min(exact + int(math.log(size / exact) / math.log(reach / exact) * (half - exact)), half - 1)
    return size + half * (bidirectional and distance > 0)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize("reach", [4093, 4099, 2**26 - 5])  # No bucket of theirs starts on a whole number.
def test_the_bucket_of_each_distance(reach, bidirectional):
    sizes = np.concatenate([np.arange(5000), np.geomspace(5000, 2**30, 200).astype(int)])
    distances = np.concatenate([-sizes, sizes])
    bias = jf.RelativeBias(np.arange(32.0)[:, None], reach, bidirectional)
    found = jax.jit(lambda keys: bias.replace(table=bias.table + 0 * keys[0])(0.0 * keys, At(0, 0, 0, keys)))(distances)
    assert found.tolist() == [bucket(distance, 32, reach, bidirectional) for distance in distances.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("reach", [127, 4099])
def test_the_form_that_an_accelerator_gets(reach, monkeypatch):
    distances = np.arange(-5000, 5000)

    def biased(table):
        return jf.RelativeBias(table, reach)(np.zeros(10000, np.float32), At(0, 0, 0, distances))

    table = np.arange(32, dtype=np.float32)[:, None]
    text = jax.jit(biased).trace(table).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.gather" in text and not re.search(r"stablehlo\.(minimum|maximum) across", text)
    monkeypatch.setattr(cpu_tuning, "on_cpu", lambda quick, plain, *args: plain(*args))
    found = jax.jit(lambda table: biased(table))(table)
    assert found.tolist() == [bucket(distance, 32, reach, True) for distance in distances.tolist()]


@pytest.mark.slow
def test_the_cost_follows_the_input():
    q, table = normal(8, 4, 4), normal(32, 4)
    gradient = jax.grad(lambda table: jf.attention(q, q, q, score=jf.RelativeBias(table, 2**26)).sum())
    tracemalloc.start()
    try:
        traced = jax.jit(gradient).trace(table)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert compile_fully(traced.lower()).memory_analysis().temp_size_in_bytes < 1e6
