import json
import operator
import signal
from pathlib import Path
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import safetensors.numpy
from etils import epath
from helpers import ROOT, SMALL, close, make, python

import jaxformer as jf
from jaxformer.storage import paths


@pytest.fixture(scope="module")
def model():
    return make(jf.init_transformer, SMALL)


@pytest.fixture
def saved(tmp_path, model):
    jf.save(path := tmp_path / "model.safetensors", model, SMALL)
    return path


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.float64, jnp.float8_e4m3fn])
def test_a_round_trip_is_exact(tmp_path, dtype, scan):
    cfg = SMALL.replace(param_dtype=dtype, scan_layers=scan, rope_scaling=jf.RopeScaling(factor=8, original_len=16))
    with jax.enable_x64():
        params = jax.device_get(make(jf.init_transformer, cfg))
    params = params.replace(head=params.head.replace(norm=jf.Norm(None, None), kernel=params.embedding.tokens.T))
    jf.save(path := tmp_path / "new folder" / "é.safetensors", params, cfg)
    loaded, loaded_cfg = jf.load(path)
    assert loaded_cfg == cfg and jax.tree.structure(loaded) == jax.tree.structure(params)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(params), strict=True):
        assert (ours.dtype, ours.shape, np.asarray(ours).tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


@pytest.mark.parametrize(
    "dtype", ["int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float8_e4m3fnuz", "float8_e8m0fnu", "float8_e3m4"]
)
def test_every_value_of_a_narrow_dtype_is_saved(tmp_path, dtype):
    bits = (jnp.iinfo if "int" in dtype else jnp.finfo)(dtype).bits
    x = np.arange(2**bits, dtype=np.uint8).view(dtype).reshape(2, -1).T
    jf.save(path := tmp_path / "file", {"x": x}, SMALL)
    loaded = jf.load(path)[0]["x"]
    assert loaded.dtype == dtype
    # A reader that knows nothing of the header's `dtypes` finds the same numbers.
    for found in (np.asarray(loaded), safetensors.numpy.load_file(path)["x"]):
        np.testing.assert_array_equal(found.astype(np.float64), x.astype(np.float64))


@pytest.mark.parametrize(("old", "new"), [(b"int4", b"int2"), (b'"dtypes"', b'"dtypeS"')])
def test_damage_to_the_true_dtypes_is_noticed(tmp_path, old, new):
    jf.save(path := tmp_path / "file", np.array([-8, 7], jnp.int4), SMALL)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="file is damaged"):
        jf.load(path)


def test_a_version_1_file_opens():
    path = ROOT / "tests/data/format_1.safetensors"
    params, cfg = jf.load(path)
    assert (cfg.d_model, cfg.num_layers, cfg.positions, cfg.norm_placement) == (4, 2, "rope", "pre")
    np.testing.assert_array_equal(
        params.stack.blocks[1].ffn.up.kernel, safetensors.numpy.load_file(path)["stack.blocks.1.ffn.up.kernel"]
    )
    close(jf.transformer(params, [0, 4, 2], cfg), reference.transformer(params, [0, 4, 2], cfg))


def test_a_save_that_fails_at_the_last_moment_has_not_touched_the_old_file(saved):
    before, meanwhile = saved.read_bytes(), []

    def fail(descriptor):
        meanwhile.append(saved.read_bytes())
        raise OSError("disk full")

    with mock.patch("os.fsync", fail), pytest.raises(OSError, match=r"unchanged.*disk full"):
        jf.save(saved, make(jf.init_transformer, SMALL, seed=1), SMALL)
    assert list(saved.parent.iterdir()) == [saved]
    assert meanwhile == [before] and saved.read_bytes() == before


def test_a_killed_writer_leaves_the_old_file(saved):
    before = saved.read_bytes()
    code = f"""
import os, runpy
paths = runpy.run_path({paths.__file__!r})  # On its own, since importing JAX takes seconds.
os.fsync = lambda _: os.kill(os.getpid(), 9)
with paths["replacing"](paths["resolve"]({str(saved)!r})) as draft:
    draft.write_text("new")
"""
    assert python("-c", code, check=False).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_a_failed_upload_leaves_the_old_object(bucket, service):
    jf.save("gs://bucket/m", np.ones(2), SMALL)
    service.intercept = lambda method, name: 403 if method == "POST" else None
    with pytest.raises(OSError, match=r"unchanged.*Forbidden"):
        jf.save("gs://bucket/m", np.zeros(2), SMALL)
    assert jf.load(bucket / "m")[0].tolist() == [1, 1] and list(bucket.iterdir()) == [bucket / "m"]


def test_a_file_that_another_machine_wrote_since_is_read_whole(elsewhere):
    jf.save("gs://bucket/models/a", np.ones(2), SMALL)
    assert len(list(epath.Path("gs://bucket/models").iterdir())) == 1
    with elsewhere():
        for name in "ab":
            jf.save(f"gs://bucket/models/{name}", np.arange(99), SMALL)
    assert [jf.load(f"gs://bucket/models/{name}")[0].tolist() for name in "ab"] == [list(range(99))] * 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("~/m.safetensors", "home/m.safetensors"),
        ("~/" + "模" * 80 + ".safetensors", "home/" + "模" * 80 + ".safetensors"),
        ("~/a [1]/b:c", "home/a [1]/b:c"),
        ("gs://bucket/run/m.safetensors", "gs/bucket/run/m.safetensors"),
        ("gs://bucket/a [1]/m*", "gs/bucket/a [1]/m*"),
        (Path("gs://bucket/m.safetensors"), "gs/bucket/m.safetensors"),
    ],
    ids=["home", "80 characters", "brackets", "bucket", "brackets in a bucket", "bucket through pathlib"],
)
def test_a_file_lands_where_its_path_says(tmp_path, bucket, monkeypatch, given, expected):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for seed in range(2):
        jf.save(given, params := make(jf.init_block, SMALL, seed), SMALL)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / expected]
    chex.assert_trees_all_equal(jf.load(given)[0], jf.load(tmp_path / expected)[0], params)


def test_paths_that_are_not_what_they_seem(bucket):
    with pytest.raises(ValueError, match="hdfs://a/m must be a local path or start with one of gs://"):
        jf.save("hdfs://a/m", make(jf.init_block, SMALL), SMALL)
    assert Path(paths.resolve("/hf/models")).resolve() == Path("/hf/models").resolve()
    (bucket / "m").write_bytes(b"half")
    with pytest.raises(ValueError, match="gs://bucket/m is cut off"):
        jf.load("gs://bucket/m")


def test_saving_again_keeps_links_and_permissions(saved):
    saved.chmod(0o640)
    (link := saved.with_name("link")).symlink_to(saved)
    jf.save(link, params := make(jf.init_block, SMALL), SMALL)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    chex.assert_trees_all_equal(jf.load(saved)[0], params)


def with_header(change):
    def damage(data):
        size = int.from_bytes(data[:8], "little")
        change(header := json.loads(data[8 : 8 + size]))
        return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + data[8 + size :]

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cut off"),
        (lambda data: data[:-5], "cut off"),
        (lambda data: b"\x80\x04 a pickle", "not a safetensors file"),
        (lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:], "checksum"),
        (lambda data: data.replace(b"relu", b"silu"), "checksum"),
        (lambda data: (2**62).to_bytes(8, "little") + data[8:], "damaged"),
        (with_header(lambda h: h["head.kernel"].update(shape=[2**20, 2**20], data_offsets=[0, 2**42])), "damaged"),
        (with_header(lambda h: h.pop("__metadata__")), "not written by jaxformer"),
        (with_header(lambda h: h["__metadata__"].pop("tree")), "damaged"),
        (with_header(lambda h: h["__metadata__"].update(format_version="5")), "version 5, newer"),
    ],
)
def test_a_bad_file_is_named(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        jf.load(saved)


def test_what_cannot_be_saved(saved):
    params = make(jf.init_feed_forward, SMALL)
    with pytest.raises(TypeError, match="params has dtype complex128"):
        jf.save(saved, np.ones(2, np.complex128), SMALL)
    with pytest.raises(ValueError, match=r"put the function back with cfg.replace\(backend="):
        jf.save(saved, params, SMALL.replace(backend=print))
    with pytest.raises(TypeError, match=r"params\.up is a itemgetter"):  # An object may hold what would be lost.
        jf.save(saved, params.replace(up=operator.itemgetter(0)), SMALL)
