"""Every part that goes through the site gives one answer per token, however it is run."""

import functools

import changed_parts
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small_parts
import todays_blocks
import twins
from harness import CFG, MODES, PACKED, PADDED, Case, inputs, packing
from helpers import LoRA, example, make, normal, run_jitted, slow_except
from reference import f64

import jaxformer as jf

WINDOWS = CFG.replace(layer_pattern=({"window": 3}, {"positions": "alibi"}))
TWO_LAYERS = CFG.replace(num_layers=2)


def init_diffusion(key, cfg):
    return jf.init_transformer(key, cfg).replace(stack=example("diffusion").init(key, cfg))


def init_users_lora(key, cfg):
    def adapted(base):
        return LoRA(base, jnp.zeros((16, 4)), jnp.zeros((4, 8)))

    return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.attention.value", adapted)


# What each case is made from, if it is not the example of that name with a twin in `TWINS`.
OTHERS = {
    "remembering": (changed_parts.init_remembering, changed_parts.twin, CFG),
    "attending": (changed_parts.init_attending, changed_parts.twin, WINDOWS),
    "mixing": (changed_parts.init_mixing, changed_parts.twin, CFG),
    "mixing in windows": (changed_parts.init_mixing, changed_parts.twin, TWO_LAYERS.replace(window=3)),
    "hybrid": (todays_blocks.init_hybrid, todays_blocks.twin, todays_blocks.HYBRID),
    "kda": (
        todays_blocks.init_kda,
        todays_blocks.twin,
        TWO_LAYERS.replace(mixer="gated_delta", qk_norm=False, num_kv_heads=None),
    ),
    "value_residual": (small_parts.init_value_residual, twins.value_residual, CFG),
    "looped_block": (small_parts.init_looped_block, twins.looped_block, CFG),
    "latent": (todays_blocks.init_latent, todays_blocks.twin, todays_blocks.LATENT),
    "diffusion": (init_diffusion, twins.diffusion, TWO_LAYERS, lambda x: jnp.cos(jnp.nan_to_num(x))),
    "stochastic_depth": (example("stochastic_depth").init, twins.stochastic_depth, TWO_LAYERS, lambda x: 0.5),
    "logit_lens": (example("logit_lens").init, twins.logit_lens, TWO_LAYERS),
    "users_lora": (init_users_lora, twins.users_lora, TWO_LAYERS),
}


@functools.cache
def case(name):
    init, twin, cfg, *cond = OTHERS.get(name) or (example(name).init, twins.TWINS[name], CFG)
    return Case(make(init, cfg), twin, cfg, *cond)


# A mode on a mesh is scanned with remat too, and "Explicit batch" also runs beams.
MESHES = ["Explicit batch", "Auto length", "Explicit length", "Auto batch"]
# The first two cases use every method of the site, and the next two every built-in mixer.
CASES = [
    (name, mode)
    for name in ("remembering", "attending", "hybrid", "latent")
    for mode in ("alone", "batched", "padded", "packed", "decoded", "in_beams", "scanned_with_remat", "saved", *MESHES)
]
CASES += [(name, "with_resets") for name in ("remembering", "attending", "hybrid", "latent")]
CASES += [("mixing", mode) for mode in MODES if "work" not in mode]
CASES += [("mixing in windows", mode) for mode in ("packed", "decoded", "with_resets", "in_beams", "Explicit batch")]
# Each example of a mixer also runs `check` on itself, in tests/test_examples.py.
SMALL_CASES = [*twins.TWINS, "kda", "value_residual", "looped_block"]
CASES += [(name, mode) for name in SMALL_CASES for mode in ("packed", "decoded", "saved", "Explicit batch")]
CASES += [(name, MESHES[1 + index % 3]) for index, name in enumerate(SMALL_CASES)]
CASES += [(name, "with_resets") for name in ("kda", "compressed_keys", "rg_lru")]
# Parts that mix no tokens, and a block that lacks a part.
CASES += [
    (name, mode)
    for name in ("diffusion", "stochastic_depth", "logit_lens", "users_lora")
    for mode in ("packed", "decoded", "saved", "twice_differentiated", "Explicit work", "Auto work")
]


@pytest.mark.parametrize(("name", "mode"), slow_except(CASES, ("remembering", "decoded"), ("hybrid", "packed")))
def test_against_a_twin(name, mode):
    MODES[mode](case(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixing", "kda", *twins.TWINS])
def test_in_bfloat16(name):
    """Packed with gradients, and decoded. It takes the median error, since rounding can change a choice of keys."""
    params, half = case(name).params, case(name).cfg.replace(dtype=jnp.bfloat16)

    def loss(stack):
        y = jf.stack(stack, inputs(PACKED), half, mask=packing(PACKED))
        return y.astype(jnp.float32).sum(), y

    gradients, whole = run_jitted(jax.grad(loss, has_aux=True), params.stack)
    cache = jf.init_cache(half, 4, 8, params=params.stack)
    decoded, cache = jf.decode_stack(params.stack, inputs(PADDED), half, cache, mask=jf.Mask(PADDED >= 0))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    for found, sequences in ((whole, PACKED), (decoded, PADDED)):
        expected = case(name).expected(inputs(sequences), sequences)
        assert found.dtype == jnp.bfloat16
        assert np.median(abs(f64(found) - expected)[sequences >= 0]) < 0.02 * abs(expected).max()


@pytest.mark.slow
def test_stochastic_depth_sweeps_its_rate_under_vmap():
    stack, x, key = case("stochastic_depth").params.stack, np.tile(normal(3, 16), (400, 1, 1)), jax.random.key(0)
    _, seen = jax.vmap(
        lambda rate: jf.trace(jf.stack, stack, x, TWO_LAYERS, key=key, cond=rate, capture=["resid_pre", "resid_mid"])
    )(jnp.array([0.0, 0.8]))
    dropped = (seen["resid_pre"] == seen["resid_mid"]).all(axis=(-1, -2)).mean(axis=-1)
    np.testing.assert_allclose(dropped, [[0, 0], [0.4, 0.8]], atol=0.08)
