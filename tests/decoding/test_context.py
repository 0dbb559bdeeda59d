"""A context in the cache, beside `cond=` and on a mesh."""

import jax
import numpy as np
import pytest
from flax import struct
from helpers import SMALL, close, make, mesh_of, normal, token_ids
from jax.sharding import PartitionSpec as P

import jaxformer as jf

CFG = SMALL.replace(num_layers=1, cross_attention=True)
TOKENS, CONTEXT = token_ids(2, 3), normal(2, 6, 16)


class Modulated(struct.PyTreeNode):
    inner: jf.Linear

    def __call__(self, h, *, site):
        return jf.linear(self.inner, h) * (1 if site.cond is None else 1 + site.cond)


class ZeroAtPadding(struct.PyTreeNode):
    inner: jf.Linear

    def __call__(self, h, *, site):
        return jf.linear(self.inner, h) * site.valid[..., None]


def with_part(params, slot, kind):
    return jf.modify(params, f"stack.blocks.*.cross_attention.{slot}", kind)


def decoded(params, **options):
    cache = jf.cache_context(params, CONTEXT, CFG, jf.init_cache(CFG, 2, 4), **options)
    return jf.decode(params, TOKENS, CFG, cache, cond=2.0)[0]


@pytest.mark.slow
def test_values_that_depend_on_cond():
    params = with_part(make(jf.init_transformer, CFG), "value", Modulated)
    close(decoded(params, cond=2.0), jf.transformer(params, TOKENS, CFG, context=CONTEXT, cond=2.0))
    with pytest.raises(ValueError, match="pass the same cond= to cache_context"):
        decoded(params)
    cache = jf.cache_context(params, CONTEXT, CFG, jf.init_cache(CFG, 2, 4), cond=2.0)
    with pytest.raises(ValueError, match="were made from cond="):
        jf.decode(params, TOKENS, CFG, cache)


@pytest.mark.slow
def test_the_cache_needs_no_cond_when_only_other_parts_read_it():
    params = with_part(with_part(make(jf.init_transformer, CFG), "query", Modulated), "value", ZeroAtPadding)
    close(decoded(params), jf.transformer(params, TOKENS, CFG, context=CONTEXT, cond=2.0))


def test_a_cond_that_nothing_reads_is_refused():
    with pytest.raises(ValueError, match="nothing here reads cond="):
        decoded(make(jf.init_transformer, CFG), cond=2.0)


@pytest.mark.slow
def test_generating_from_a_context_and_a_mask_that_are_split_by_length():
    params, valid = make(jf.init_transformer, CFG), np.arange(6) < np.array([[6], [2]])

    def generated(context, valid):
        return jf.generate(params, TOKENS, CFG, max_new_tokens=4, context=context, context_mask=jf.Mask(valid)).tolist()

    expected = generated(CONTEXT, valid)
    with jax.set_mesh(mesh := mesh_of((2,), ("length",))):
        params = jax.device_put(params, jax.NamedSharding(mesh, P()))
        assert generated(*jax.device_put((CONTEXT, valid), P(None, "length"))) == expected
