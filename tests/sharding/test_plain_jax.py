"""A part in plain JAX gives on a mesh's Explicit axes what it gives on one device."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, close, compile_fully, make, mesh_of, normal, slow_except, token_ids
from jax.tree_util import Partial

import jaxformer as jf

CFG = SMALL.replace(num_layers=1, positions="rope", norm_placement="pre", dropout=0.1)
MASK = jf.Mask(np.arange(8) < np.array([[8], [5], [7], [2]]))


def in_two_steps(attention, h, *, site):
    """Each token becomes two, as in DeltaProduct. The site has been used before the first line that JAX refuses."""
    h = site.dropout(site.apply(attention, h), 0.2)
    *batch, length, width = h.shape
    steps = h.reshape(*batch, 2 * length, width // 2) * jnp.repeat(site.valid, 2, axis=-1)[..., None]
    return site.apply(attention.out, steps[..., 1::2, :].repeat(2, axis=-1)) + site.apply(attention, h)


def row_by_row(attention, h, *, site):
    def mean_so_far(row, valid):
        return jnp.cumsum(row * valid[:, None], axis=0) / jnp.maximum(valid.cumsum(), 1)[:, None]

    return site.apply(attention, jax.vmap(mean_so_far)(h, site.valid))


def with_bare_arrays(attention, h, *, site):
    """Weights that FSDP and the tensor axis have split, also in the closures of a scan and of a score function."""
    h = (h @ attention.query.kernel + attention.out.bias) @ attention.out.kernel
    gain = attention.query.bias[jnp.argsort(attention.query.bias)[:4]]
    h = site.scan(lambda s, x: (jnp.tanh(s @ attention.out.kernel + x),) * 2, jnp.zeros(16), h)
    z = site.attend(*site.project(attention, h), score=lambda scores, at: scores * gain[at.head])
    return site.tap("mixed", z.reshape(h.shape))


def by_top_tokens(attention, h, *, site):
    """Gathers and scatters, as in a mixture of depths."""
    _, chosen = jax.lax.top_k(h[..., 0], 3)
    rows = jnp.arange(len(h))[:, None]
    return h.at[rows, chosen].add(jf.linear(attention.query, h[rows, chosen]))


def with_a_pair_bias(attention, h, *, site):
    bias = jnp.einsum("bihc,bjhc->bhij", *[h.reshape(*h.shape[:2], 4, 4)] * 2)
    return site.apply(attention, h, bias=jnp.tanh(bias))


def with_a_product(attention, h, *, site):
    """JAX derives the layouts of its forward pass, but not those of its gradient."""
    return site.apply(attention, h) * jnp.prod(2 * jax.nn.sigmoid(h), axis=-1, keepdims=True)


PARTS = in_two_steps, row_by_row, with_bare_arrays, by_top_tokens, with_a_pair_bias, with_a_product
BY_NAME = {fn.__name__: fn for fn in PARTS}
SPLITS = {"batch": jax.P("data"), "length": jax.P(None, "data")}


def with_part(params, path, name):
    return jf.modify(params, path, lambda attention: Partial(BY_NAME[name], attention))


def on_the_mesh(params, mesh):
    return jax.device_put(params, jf.partition_specs(params, CFG, mesh, fsdp="data", tensor="model"))


@jax.jit
@jax.value_and_grad
def loss_and_gradients(params, x):
    return jnp.sin(jf.block(params, x, CFG, mask=MASK, key=jax.random.key(0))).sum()


@pytest.mark.parametrize(
    ("name", "split"), slow_except([(name, split) for name in BY_NAME for split in SPLITS], ("in_two_steps", "batch"))
)
def test_outputs_and_gradients(name, split):
    params, x = with_part(make(jf.init_block, CFG), "attention", name), normal(4, 8, 16)
    expected = loss_and_gradients(params, x)
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        found = loss_and_gradients(on_the_mesh(params, mesh), jax.device_put(x, SPLITS[split]))
    close(found, expected, 1e-4)


@pytest.mark.slow
def test_scanned_layers_generate():
    cfg = CFG.replace(num_layers=2, scan_layers=True)
    params = with_part(make(jf.init_transformer, cfg), "stack.blocks.*.attention", "with_bare_arrays")
    params = params.replace(embedding=Partial(lambda table, ids: table[ids], params.embedding.tokens))
    expected = jf.generate(params, token_ids(4, 3), cfg, max_new_tokens=3, return_details=True)
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        prompt = jax.device_put(token_ids(4, 3), jax.P("data"))
        found = jf.generate(on_the_mesh(params, mesh), prompt, cfg, max_new_tokens=3, return_details=True)
    close(found.log_probs, expected.log_probs, 1e-4)


@pytest.mark.slow
def test_the_parts_that_it_applies_keep_their_collectives():
    def cost(params):
        compiled = compile_fully(jf_block.lower(on_the_mesh(params, mesh), x, CFG))
        names = re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)\(", compiled.as_text())
        return collections.Counter(names), compiled.cost_analysis()["flops"]

    def scaled(attention, h, *, site):
        h = jax.vmap(jnp.multiply)(h, 1 + jnp.arange(4.0))  # On Explicit axes, both would have to be split.
        assert jax.typeof(h).sharding.mesh.auto_axes
        return site.apply(attention, h)

    plain, jf_block = make(jf.init_block, CFG), jax.jit(jf.block)
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        x = jax.device_put(normal(4, 8, 16), jax.P("data"))
        ours, flops = cost(plain)
        theirs, their_flops = cost(jf.modify(plain, "attention", lambda attention: Partial(scaled, attention)))
    assert theirs == ours and their_flops < 1.1 * flops


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["mamba2", "gated_delta"])
def test_vmap_over_a_split_batch_past_one_chunk(mixer):
    cfg = SMALL.replace(num_layers=1, mixer=mixer, num_kv_heads=None)
    params, x = make(jf.init_block, cfg), normal(4, 33, 16)
    run = jax.jit(jax.vmap(jax.value_and_grad(lambda x: jnp.sin(jf.block(params, x, cfg)).sum())))
    expected = run(x)
    with jax.set_mesh(mesh_of((2, 2))):
        close(run(jax.device_put(x, jax.P("data"))), expected, 1e-4)
