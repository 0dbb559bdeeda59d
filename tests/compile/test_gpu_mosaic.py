"""The `mosaic` back end, built for an H100 down to machine code. `.ci/compile gpu` runs these. Nothing is executed."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.tree_util import Partial
from mosaic_scores import SCORES, TABLE_ROWS
from targets import DECODER, attention, build, generation, mesh_on, params_of, shaped

import jaxformer as jf

pytestmark = pytest.mark.compile
LAUNCHES = r'custom_call_target="mosaic_gpu'
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def check_fused(program, launches, loops=0):
    assert program.kernels == {"mosaic"} and program.count(LAUNCHES) == launches
    assert program.count(r" while\(") == loops and not program.count(r" conditional\(")


@pytest.mark.parametrize("width", [32, 64, 96, 128])  # Any other is padded to one of these.
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_each_dtype_and_width_both_ways(dtype, width):
    with jax.default_matmul_precision(None):
        program = build(*attention((2, 1000, 8, width), dtype, "causal grouped", "mosaic"), chip="h100")
    check_fused(program, launches=3)


def test_the_highest_precision_fits_at_the_greatest_width():
    with jax.default_matmul_precision("highest"):
        program = build(*attention((2, 1000, 8, 128), F32, "causal grouped", "mosaic"), chip="h100")
    check_fused(program, launches=3)


@pytest.mark.parametrize(
    ("features", "launches", "loops"),
    [("causal", 3, 0), ("causal window padded packed dropout rule score", 4, 1), ("pairs bias", 4, 0)],
)
def test_the_scratch_of_a_training_batch(features, launches, loops):
    """A bias or a score takes a fourth launch, which makes the forward pass's sums again. A loop asks the rule."""
    program = build(*attention((8, 2048, 16, 64), BF16, features, "mosaic"), chip="h100")
    check_fused(program, launches, loops)
    assert program.scratch < 300  # The scores alone would take 2,147 MB.


@pytest.mark.parametrize("name", SCORES)
def test_every_operation_that_it_accepts(name):
    def gradients(q, table):
        def total(q, table):
            return jf.attention(q, q, q, score=Partial(SCORES[name], table), backend="mosaic").astype(F32).sum()

        return jax.value_and_grad(total, (0, 1))(q, table)

    shapes = jax.ShapeDtypeStruct((2, 128, 2, 32), BF16), jax.ShapeDtypeStruct((TABLE_ROWS, 2), F32)
    loops = 1 if name == "by_token" else 0  # searchsorted's, before the kernel.
    check_fused(build(gradients, *shapes, chip="h100"), launches=4, loops=loops)


def test_under_x64():
    with jax.enable_x64():
        program = build(*attention((1, 100, 4, 16), BF16, "causal padded dropout score", "mosaic"), chip="h100")
    check_fused(program, launches=4)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_scanned_layers_with_a_learned_score_on_eight_cards(kind):
    cfg, mesh = DECODER.replace(backend="mosaic"), mesh_on("h100", (4, 2), kind)
    params = params_of(cfg)
    params = params.replace(stack=params.stack.replace(score=jf.RelativeBias(jax.ShapeDtypeStruct((32, 8), F32))))
    specs = jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model")
    gradient = jax.grad(lambda params, tokens: jf.transformer(params, tokens, cfg).astype(F32).mean())
    with jax.set_mesh(mesh):
        tokens = shaped(jax.ShapeDtypeStruct((8, 1024), jnp.int32), mesh, jax.P("data"))
        program = build(gradient, shaped(params, mesh, specs), tokens)
    assert program.kernels == {"mosaic"} and program.count(LAUNCHES) == 5  # One more for remat.
    assert program.scratch < 400 and not program.count(r" all-to-all(-start)?\(")


def test_a_prompt_and_a_decoding_step():
    program = build(*generation(DECODER.replace(backend="mosaic"), 2, 100, 28), chip="h100")
    assert program.kernels == {"mosaic"} and program.count(LAUNCHES) == 2


def test_blackwell_is_refused_before_its_compiler_can_abort():
    attend = functools.partial(jf.attention, backend="mosaic")
    with pytest.raises(ValueError, match=r"needs compute capability 9, and NVIDIA .* has 10\.0"):
        build(attend, *[jax.ShapeDtypeStruct((1, 128, 2, 64), BF16)] * 3, chip="blackwell")
