import json
import shutil
import subprocess
import sys
import threading
import time
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import ROOT, SMALL, close, environment, make, normal
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer import training
from jaxformer.training import claims, contents

OPTIMIZER = optax.adam(1e-2)


def fresh(step=0, seed=0):
    state = training.init_state(make(jf.init_feed_forward, SMALL, seed), OPTIMIZER, jax.random.key(seed))
    return state.replace(step=state.step + step)


def steps_in(folder):
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())


def test_the_newest_are_kept_and_restored_exactly(tmp_path):
    with training.Checkpoints(tmp_path, SMALL, resume=True, every=3) as checkpoints:
        assert checkpoints.restore(state := fresh()) is state
        for step in range(1, 11):
            checkpoints.update(fresh(step, seed=step))
    assert steps_in(tmp_path) == [6, 9]
    with training.Checkpoints(tmp_path, SMALL.replace(remat=True), resume=True) as checkpoints:
        with pytest.raises(ValueError, match="call restore first"):
            checkpoints.save(fresh(12))
        with pytest.raises(ValueError, match="float16"):
            checkpoints.restore(fresh().replace(params=jax.tree.map(lambda x: x.astype("float16"), fresh().params)))
        chex.assert_trees_all_equal(checkpoints.restore(fresh()), fresh(9, seed=9))
        with pytest.raises(ValueError, match="call restore first"):
            checkpoints.save(fresh(2))


def test_a_new_run_sets_the_old_one_aside(tmp_path, capsys):
    for step in (5, 3, 4):
        with training.Checkpoints(tmp_path / "run", SMALL, resume=False) as checkpoints:
            checkpoints.save(checkpoints.restore(fresh(step)))
    assert [steps_in(tmp_path / name) for name in ("run.1", "run.2", "run")] == [[5], [3], [4]]
    assert "moved to" in capsys.readouterr().err
    (tmp_path / "run/notes.txt").touch()
    with pytest.raises(ValueError, match=r"notes\.txt"):
        training.Checkpoints(tmp_path / "run", SMALL, resume=False)


def test_numbered_folders_of_the_users_are_safe(tmp_path):
    (tmp_path / "2024").mkdir()
    with pytest.raises(ValueError, match="2024 is not a jaxformer checkpoint"):
        training.Checkpoints(tmp_path, SMALL, resume=True)


def test_other_settings_and_damage_are_named(tmp_path):
    with training.Checkpoints(tmp_path, SMALL, resume=False, settings={"seed": 1}) as checkpoints:
        checkpoints.save(fresh(1))
    with pytest.raises(ValueError, match=r"num_layers was 2 and is now 3; causal was True.*seed was 1 and is now 2"):
        training.Checkpoints(
            tmp_path, SMALL.replace(num_layers=3, causal=False), resume=True, settings={"seed": 2}
        ).restore(fresh())
    for path in (tmp_path / "1/state").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match=r"cannot resume from .*1: it is damaged"):
        training.Checkpoints(tmp_path, SMALL, resume=True, settings={"seed": 1}).restore(fresh())


def resume(folder, state=None):
    with training.Checkpoints(folder, SMALL, resume=True) as checkpoints:
        return checkpoints.restore(state or fresh())


def test_a_flipped_bit_is_refused_or_harmless(tmp_path):
    with training.Checkpoints(tmp_path, SMALL, resume=False) as checkpoints:
        checkpoints.save(fresh(3))
        checkpoints.save(state := fresh(7, seed=1))
    messages = {}
    for path in sorted(path for path in (tmp_path / "7").rglob("*") if path.is_file() and path.stat().st_size):
        data = path.read_bytes()
        middle = len(data) // 2
        path.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        try:
            chex.assert_trees_all_equal(resume(tmp_path), state)
        except ValueError as error:
            messages[len(data)] = str(error)
        path.write_bytes(data)
    assert all("7: it is damaged" in text and "go back to step 3" in text for text in messages.values()), messages
    assert sum("does not match its checksum" in text for text in messages.values()) >= 1
    shutil.rmtree(tmp_path / "7")
    chex.assert_trees_all_equal(resume(tmp_path), fresh(3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8", "int64", "bool", "complex64"])
def test_a_checksum_sees_values_and_their_places_but_not_the_devices(dtype):
    x = (np.arange(48).reshape(8, 6) % 5 * 3).astype(jnp.dtype(dtype))
    changed, swapped = x.copy(), x.copy()
    changed[7, 3], swapped[0, :2] = 1, x[0, 1::-1]
    mesh = jax.make_mesh((4, 2), ("a", "b"), devices=jax.devices("cpu"))
    with jax.enable_x64():
        sums = contents.checksums([x, jax.device_put(x, jax.NamedSharding(mesh, P("a", "b"))), changed, swapped])
    assert sums["0"] == sums["1"] and len(set(sums.values())) == 3


def test_no_collective_starts_beside_a_running_program(tmp_path, monkeypatch):
    """Between CPU processes, that can deadlock."""
    started, idle = [], []

    def long_program():
        started.append(jax.jit(lambda x: (x @ x @ x).sum())(jnp.ones((1500, 1500))))
        return started[-1]

    def collective(x):
        idle.append(all(result.is_ready() for result in started))
        return long_program() * 0

    monkeypatch.setattr(contents, "_checksum", collective)
    contents.checksums([1, 2, 3])
    checkpoints = training.Checkpoints(tmp_path, SMALL, resume=True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(multihost_utils, "process_allgather", collective)
    checkpoints.update(fresh(10).replace(params=long_program()))
    assert idle == [True] * 4


@pytest.mark.parametrize("other", [optax.adabelief(1e-2), optax.adamw(1e-2), optax.sgd(1e-2, 0.9)])
def test_another_optimizer_is_refused_as_such(tmp_path, other):
    with training.Checkpoints(tmp_path, SMALL, resume=False) as checkpoints:
        checkpoints.save(fresh(1))
    with pytest.raises(ValueError, match="it holds another optimizer"):
        resume(tmp_path, training.init_state(fresh().params, other, jax.random.key(0)))


def test_format_1_tells_adamw_from_adam_by_its_chain(tmp_path):
    from freeze import CFG

    shutil.copytree(ROOT / "tests/data/2afab19/checkpoints", tmp_path / "run")
    state = training.init_state(make(jf.init_transformer, CFG), OPTIMIZER, jax.random.key(0))
    checkpoints = training.Checkpoints(tmp_path / "run", CFG, resume=True, settings={"seed": 9})
    with checkpoints, pytest.raises(ValueError, match="it holds another optimizer"):
        checkpoints.restore(state)


def test_a_second_live_run_is_refused_and_a_killed_ones_claim_lapses(tmp_path):
    code = f"""
from etils import epath
from jaxformer.training import claims
claim = claims.Claim(epath.Path({str(tmp_path)!r}))
print(flush=True), input()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe, env=environment()) as other:
        other.stdout.readline()
        for resuming in (True, False):
            with pytest.raises(ValueError, match=f"in use by another run .process {other.pid}"):
                training.Checkpoints(tmp_path, SMALL, resume=resuming).__enter__()
        other.kill()
    with training.Checkpoints(tmp_path, SMALL, resume=True), pytest.raises(ValueError, match="in use by another run"):
        resume(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_claim_from_another_machine_holds_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "LAPSE", 30)
    holder = {"token": "theirs", "host": "elsewhere", "pid": 1}

    def renew(age=0):
        (tmp_path / claims.NAME).write_text(json.dumps(holder | {"renewed": time.time() - age}))

    renew()
    with mock.patch("time.sleep", lambda _: renew()), pytest.raises(ValueError, match="process 1 on elsewhere"):
        resume(tmp_path)
    renew(age=29.5)
    with training.Checkpoints(tmp_path, SMALL, resume=True) as checkpoints:
        checkpoints.save(fresh(1))
        renew()  # They had only been suspended.
        with pytest.raises(ValueError, match="process 1 on elsewhere"):
            checkpoints.save(fresh(2))
        (tmp_path / claims.NAME).unlink()
    assert steps_in(tmp_path) == [1]


def test_a_run_in_a_bucket(bucket):
    for start in (0, 4):
        with training.Checkpoints("gs://bucket/run", SMALL, resume=False, every=1) as checkpoints:
            for step in range(start + 1, start + 4):
                checkpoints.update(fresh(step, seed=step))
    assert [steps_in(bucket / name) for name in ("run.1", "run")] == [[2, 3], [6, 7]]
    (bucket / "run/8/state").mkdir(parents=True)  # What a kill leaves.
    chex.assert_trees_all_equal(resume("gs://bucket/run"), fresh(7, seed=7))
    assert steps_in(bucket / "run") == [6, 7]
    with pytest.raises(ValueError, match="not to s3://"):
        resume("s3://bucket/run")


def test_a_live_run_can_be_read_and_update_alone_leaves_a_whole_checkpoint(tmp_path):
    training.Checkpoints(tmp_path, SMALL, resume=True, every=2).update(fresh(2))
    assert [path.name for path in tmp_path.iterdir()] == ["2"]
    with training.Checkpoints(tmp_path, SMALL, resume=True):
        chex.assert_trees_all_equal(training.Checkpoints(tmp_path, SMALL, resume=True).restore(fresh()), fresh(2))


def test_entering_again_sees_what_another_run_wrote(bucket):
    with (first := training.Checkpoints("gs://bucket/run", SMALL, resume=True)):
        first.save(fresh(1))
    with training.Checkpoints("gs://bucket/run", SMALL, resume=True) as second:
        second.save(second.restore(fresh()).replace(step=jnp.int32(5)))
    with first, pytest.raises(ValueError, match="already holds step 5"):
        first.save(fresh(9))
    assert steps_in(bucket / "run") == [1, 5]


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path):
    step = training.make_step(lambda p, x, _: (jf.feed_forward(p, x, SMALL) ** 2).mean(), OPTIMIZER)
    go_on, write = threading.Event(), ocp.JsonCheckpointHandler._save_fn

    async def held_up(*args):
        assert go_on.wait(60)
        await write(*args)

    with training.Checkpoints(tmp_path, SMALL, resume=False, every=5) as checkpoints:
        with mock.patch.object(ocp.JsonCheckpointHandler, "_save_fn", held_up):
            checkpoints.update(state := fresh(5))
        for _ in range(3):  # These donate the buffers that are being saved.
            checkpoints.update(state := step(state, normal(4, 16))[0])
        assert steps_in(tmp_path) == []
        go_on.set()
    chex.assert_trees_all_equal(resume(tmp_path), fresh(5))


def test_between_saves_the_device_is_asked_once(tmp_path):
    step, kind = training.make_step(lambda w, x, _: w.up.bias.sum(), OPTIMIZER), type(jnp.ones(1))
    with training.Checkpoints(tmp_path, SMALL, resume=False, every=7) as checkpoints:
        state = fresh()
        with mock.patch.object(kind, "__int__", autospec=True, side_effect=kind.__int__) as asked:
            for _ in range(6):
                checkpoints.update(state := step(state, None)[0])
        checkpoints.update(step(state, None)[0])
    assert asked.call_count == 1 and steps_in(tmp_path) == [7]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs several CPU devices as the default")
def test_four_devices_resume_on_two(tmp_path):
    def run(devices, folder, until):
        mesh = jax.make_mesh((devices,), ("data",), devices=jax.devices()[:devices])
        step = training.make_step(lambda p, x, _: (jf.feed_forward(p, x, SMALL) ** 2).mean(), OPTIMIZER)
        with jax.set_mesh(mesh), training.Checkpoints(folder, SMALL, resume=True) as checkpoints:
            params = jf.init_sharded(jf.init_feed_forward, jax.random.key(0), SMALL, mesh, fsdp="data")
            state = checkpoints.restore(training.init_state(params, OPTIMIZER, jax.random.key(0)))
            taken = until - int(state.step)
            for _ in range(taken):
                state, _ = step(state, jax.device_put(normal(4, 16), P("data")))
            checkpoints.save(state)
        return state.params, taken

    run(4, tmp_path / "a", 2)
    (resumed, taken), (straight, _) = run(2, tmp_path / "a", 5), run(1, tmp_path / "b", 5)
    assert taken == 3 and resumed.up.kernel.addressable_shards[1].data.shape == (8, 64)
    close(resumed, straight)
