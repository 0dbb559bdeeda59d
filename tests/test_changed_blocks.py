"""Examples, and a LoRA of a user's own, keep both promises: looped, scanned, from a cache, on a mesh and in a file."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, LoRA, close, compile_fully, example, make, mesh_of, normal, pieces
from jax.sharding import AxisType

import jaxformer as jf

CFG = SMALL.replace(positions="rope", norm_placement="pre")
NAMES = ["diffusion", "stochastic_depth", "logit_lens", "lora"]
MODULES = {name: example(name) for name in NAMES if name != "lora"}


def stack_of(name, cfg=CFG):
    def init(key, cfg):
        if name != "lora":
            return MODULES[name].init(key, cfg)
        down, up = jnp.zeros((16, 4), cfg.param_dtype), jnp.zeros((4, 8), cfg.param_dtype)
        return jf.modify(jf.init_stack(key, cfg), "blocks.*.attention.value", lambda base: LoRA(base, down, up))

    params = make(init, cfg)
    return getattr(params, "stack", params)


def options(name, x):
    """A condition for each token, where the example has one."""
    return {"diffusion": {"cond": jnp.cos(jnp.nan_to_num(x))}, "stochastic_depth": {"cond": 0.5}}.get(name, {})


def run(name, params, x, cfg=CFG, **more):
    return jf.stack(params, x, cfg, **options(name, x), **more)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_one_answer_per_token(name):
    params, a, b = stack_of(name), normal(4, 16), normal(4, 16, seed=1)
    alone = np.concatenate([run(name, params, a), run(name, params, b)])
    x = np.concatenate([np.full((1, 16), np.nan, "f"), a, b])
    mask = jf.Mask(valid=np.arange(9) > 0, segments=np.arange(9) // 5)
    scanned, cfg = params.replace(blocks=jf.stack_layers(params.blocks)), CFG.replace(scan_layers=True, remat=True)
    close(run(name, scanned, x, cfg, mask=mask), np.concatenate([0 * a[:1], alone]))

    cache, outputs = jf.init_cache(cfg, (), 6), []
    for piece in (a[:2], a[2:]):
        y, cache = jf.decode_stack(scanned, piece, cfg, cache, **options(name, piece))
        outputs.append(y)
    close(np.concatenate(outputs), alone[:4])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_transforms_agree_with_differences(name):
    cfg = CFG.replace(scan_layers=True, activation="gelu", param_dtype="float64")
    with jax.enable_x64():
        params, x, d = stack_of(name, cfg), normal(3, 16, dtype="d"), normal(3, 16, seed=1, dtype="d")

        @jax.jit
        def orders(step):
            def f(step):
                return jnp.sin(run(name, params, x + step * d, cfg, key=jax.random.key(0))).sum()

            return f(step), *jax.value_and_grad(lambda step: jax.jvp(f, (step,), (1.0,))[1])(step)

        values, slopes, curves = jax.vmap(orders)(jnp.array([-1e-5, 0, 1e-5]))
        close([slopes[1], curves[1]], [(values[2] - values[0]) / 2e-5, (slopes[2] - slopes[0]) / 2e-5])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_mesh(name, kind):
    cfg = CFG.replace(scan_layers=True)
    params, x = stack_of(name, cfg), normal(2, 4, 16)
    step = jax.jit(jax.value_and_grad(lambda p, x: jnp.sin(run(name, p, x, cfg, key=jax.random.key(0))).sum()))
    on_one = compile_fully(step.lower(params, x))
    expected = on_one(params, x)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        x = jax.device_put(x, jax.P("data"))
        on_four = compile_fully(step.lower(params, x))
        found = on_four(params, x)
    close(found, expected, 1e-4)
    assert max(map(pieces, jax.tree.leaves(params))) == 4
    assert on_four.cost_analysis()["flops"] < 0.5 * on_one.cost_analysis()["flops"]  # For each device.
    if kind == AxisType.Explicit:  # On Auto axes, the compiler chooses the layout of a result.
        assert max(map(pieces, jax.tree.leaves(found))) == 4


@pytest.mark.parametrize("name", NAMES)
def test_saved_and_loaded(name, tmp_path):
    jf.save(path := tmp_path / "model.safetensors", params := stack_of(name), CFG)
    chex.assert_trees_all_equal(jf.load(path, like=jax.eval_shape(lambda: params))[0], params)


def test_stochastic_depth_sweeps_its_rate_under_vmap():
    params, x, key = stack_of("stochastic_depth"), np.tile(normal(3, 16), (400, 1, 1)), jax.random.key(0)
    _, seen = jax.vmap(
        lambda rate: jf.trace(jf.stack, params, x, CFG, key=key, cond=rate, capture=["resid_pre", "resid_mid"])
    )(jnp.array([0.0, 0.8]))
    dropped = (seen["resid_pre"] == seen["resid_mid"]).all(axis=(-1, -2)).mean(axis=-1)
    np.testing.assert_allclose(dropped, [[0, 0], [0.4, 0.8]], atol=0.08)
