"""Programs built by the TPU's own compiler, with no TPU. `.ci/compile tpu` runs these. Nothing is executed."""

import re

import jax
import jax.numpy as jnp
import pytest
from helpers import ROOT, python
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from targets import DECODER, TOY, attention, build, generation, mesh_on, shaped, sharded_step, training_step

pytestmark = pytest.mark.compile
CHIPS = ["v4", "v5e", "v6e"]
MOSAIC = r'custom_call_target="tpu_custom_call"'
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto


@pytest.fixture(autouse=True)
def users_precision():
    with jax.default_matmul_precision(None):
        yield


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("dtype", "precision", "width", "features"),
    [
        (BF16, "highest", 128, "causal packed padded"),
        (BF16, None, 256, "grouped"),
        (F16, None, 64, "causal window"),
        (F32, "highest", 80, "causal"),
    ],
)
def test_splash_both_ways(chip, dtype, precision, width, features):
    with jax.default_matmul_precision(precision):
        program = build(*attention((1, 4096, 4, width), dtype, features), chip=chip)
    assert program.kernels == {"splash"} and program.count(MOSAIC) == 3
    assert program.scratch < 100  # The scores alone would take 268 MB.


@pytest.mark.parametrize(
    ("chip", "shape", "features", "kernel", "scratch"),
    [
        ("v2", (1, 512, 4, 128), "causal", "dense", 50),
        ("v3", (1, 512, 4, 128), "causal", "dense", 50),
        ("v4", (1, 1024, 4, 64), "pairs", "dense", 100),
        ("v5e", (1, 16384, 16, 64), "causal packed dropout", "tiled", 1000),  # Against 17,180 MB of scores.
        ("v6e", (1, 1024, 4, 64), "bias", "dense", 100),
        ("v5e", (1, 16384, 4, 64), "causal rule score", "tiled", 600),  # Against 4,295 MB.
    ],
)
def test_where_splash_does_not_apply(chip, shape, features, kernel, scratch):
    program = build(*attention(shape, BF16, features), chip=chip)
    assert program.kernels == {kernel} and not program.count(MOSAIC) and program.scratch < scratch


def test_experts_that_are_sharded():
    cfg = DECODER.replace(d_model=256, head_dim=128, num_experts=8, active_experts=2, gated=True)
    program = sharded_step(cfg, mesh_on("v5e", (2, 4), EXPLICIT), 4, 512)
    assert program.count(r"\[2,256,1024\]") and not program.count(r"\[8,256,1024\]") and program.scratch < 200


def test_splash_takes_a_soft_cap():
    program = build(*training_step(DECODER.replace(d_model=256, head_dim=128, score_cap=50.0), 1, 1024), chip="v5e")
    assert program.kernels == {"splash"}


@pytest.mark.parametrize(("kv_heads", "kernel"), [(8, "splash"), (2, "tiled")])
def test_a_length_that_is_split_over_four_chips(kv_heads, kernel):
    cfg = DECODER.replace(d_model=256, head_dim=128, num_kv_heads=kv_heads)
    program = sharded_step(cfg, mesh_on("v5e", (4, 2), EXPLICIT), 1, 8192, split=(None, "data"))
    assert program.kernels == {kernel} and program.scratch < 500


@pytest.mark.parametrize(("chip", "dtype"), [("v4", F32), ("v5e", BF16), ("v6e", F16)])
def test_the_copy_task_trains_and_decodes(chip, dtype):
    cfg = TOY.replace(dtype=dtype)
    for program in (build(*training_step(cfg, 32, 33), chip=chip), build(*generation(cfg, 32, 17, 16), chip=chip)):
        assert program.kernels == {"dense"} and program.scratch < 20


@pytest.mark.parametrize("chip", CHIPS)
def test_generate_fuses_its_prompt(chip):
    program = build(*generation(DECODER, 2, 2048, 128), chip=chip)
    assert program.kernels == {"splash", "dense"} and program.count(MOSAIC) == 1
    assert program.scratch < 150  # The prompt's scores alone would take 285 MB.


@pytest.mark.parametrize(("chip", "kind"), [("v4", EXPLICIT), ("v5e", AUTO), ("v6e", EXPLICIT)])
def test_fsdp_with_tensor_parallelism_on_eight_chips(chip, kind, capfd):
    program = sharded_step(DECODER.replace(d_model=256, head_dim=128), mesh_on(chip, (4, 2), kind), 4, 512)
    assert program.kernels == {"splash"} and program.count(MOSAIC) == 4  # Forward, again for remat, and two backward.
    assert program.scratch < 50 and not program.count(r" all-to-all\(")
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("shape", "kinds", "manual"),
    [((4, 1), (EXPLICIT, AUTO), False), ((4, 1), (AUTO,), True), ((2, 2), (EXPLICIT,), True)],
)
def test_meshes_that_are_partly_manual(shape, kinds, manual):
    fn, *args = attention((4, 512, 2, 128), BF16)
    with jax.set_mesh(mesh := mesh_on("v5e", shape, *kinds)):
        fn = jax.shard_map(fn, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}) if manual else fn
        program = build(fn, *shaped(args, mesh, P("data")))
    assert program.kernels == {"splash"} and not program.count(r" all-gather(-start)?\(")


@pytest.mark.parametrize(("chips", "d_ff", "fits"), [("v4:2x2x1", 128, True), ("v5e:2x2", 2**23, False)])
def test_the_script_tells_whether_a_model_fits(chips, d_ff, fits):
    config = f'{{"d_model": 128, "num_heads": 2, "vocab_size": 128, "d_ff": {d_ff}}}'
    flags = ["--config", config, "--slice", chips, "--mesh", "4,1", "--batch", 4, "--length", 512]
    result = python(ROOT / "examples/will_it_fit.py", *flags, check=False)
    assert result.returncode == (not fits), result.stderr[-2000:]
    assert re.search("It fits" if fits else r"does not fit.*\n.*hbm", result.stdout, re.IGNORECASE)
