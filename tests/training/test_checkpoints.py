"""What is saved and restored, and when."""

import shutil
import sys
import threading
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from checkpoint_helpers import OPTIMIZER, fresh, resume, steps_in, write
from helpers import ROOT, SMALL, close, make, mesh_of, normal
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer import training
from jaxformer.training import contents, records

STEP = training.make_step(lambda params, x, _: (params["w"] ** 2 * x).sum() / 2, OPTIMIZER)


@pytest.fixture(scope="module")
def adam_run(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("run"), fresh(1, optimizer=optax.adam(1e-2)), settings={"seed": 1})
    return folder


def test_the_newest_are_kept_and_restored_exactly(tmp_path):
    with training.Checkpoints(tmp_path, SMALL, resume=True, every=3) as checkpoints:
        assert checkpoints.restore(state := fresh()) is state
        for step in range(1, 11):
            checkpoints.update(fresh(step))
    assert steps_in(tmp_path) == [9, 10]
    with training.Checkpoints(tmp_path, SMALL.replace(remat=True), resume=True) as checkpoints:
        with pytest.raises(ValueError, match="call restore first"):
            checkpoints.save(fresh(12))
        with pytest.raises(ValueError, match=r"params\.w was float32\[4\] and is now float16\[4\]"):
            checkpoints.restore(fresh().replace(params={"w": normal(4, dtype=np.float16)}))
        chex.assert_trees_all_equal(checkpoints.restore(fresh()), fresh(10))
        with pytest.raises(ValueError, match="call restore first"):
            checkpoints.save(fresh(2))


def test_the_end_of_the_block_saves_the_last_step_unless_it_failed(tmp_path):
    def run(steps, then=lambda state: None):
        with training.Checkpoints(tmp_path, SMALL, resume=True) as checkpoints:
            state = checkpoints.restore(fresh())
            for _ in range(int(state.step), steps):
                checkpoints.update(state := STEP(state, abs(normal(4)) / 100)[0])
            then(state)
        return state

    chex.assert_trees_all_equal(run(999), resume(tmp_path))
    assert steps_in(tmp_path) == [500, 999]
    with pytest.raises(ZeroDivisionError):
        run(1001, then=lambda state: 1 / 0)
    with pytest.raises(ValueError, match="a step was taken after the last call of update"):
        run(1002, then=lambda state: STEP(state, normal(4)))
    assert steps_in(tmp_path) == [999, 1000]
    with pytest.raises(SystemExit):
        run(1003, then=lambda state: sys.exit())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1000", "1003"]


def test_another_state_for_a_saved_step_is_refused(tmp_path):
    changed = fresh(3).replace(params=fresh(4).params)
    with pytest.raises(ValueError, match="already holds another state for step 3"):
        write(tmp_path, fresh(3), fresh(3), changed)
    with training.Checkpoints(tmp_path, SMALL, resume=True) as checkpoints:
        checkpoints.save(restored := checkpoints.restore(fresh()))
        with pytest.raises(ValueError, match="already holds another state for step 3"):
            checkpoints.save(changed)
    chex.assert_trees_all_equal(restored, fresh(3))


def test_a_reader_of_a_folder_without_checkpoints_gets_an_error(tmp_path):
    for folder in (tmp_path / "rnus/demo", tmp_path):
        with pytest.raises(FileNotFoundError, match="there is no checkpoint in"):
            training.Checkpoints(folder, SMALL, resume=True).restore(fresh())
    assert training.Checkpoints(tmp_path / "new", SMALL, resume=False).restore(state := fresh()) is state
    assert not list(tmp_path.iterdir())


def test_other_settings_of_a_part_are_named(tmp_path):
    def state(**changes):
        params = {"lora": jf.LoRA(None, normal(4, 1), None, 2), "routing": jf.Routing(), "f": Partial(jax.nn.relu)}
        return fresh(1, params | changes)

    write(tmp_path, state())
    assert resume(tmp_path, state(lora=jf.LoRA(None, normal(4, 1), None, 2.0))).step == 1
    for changes, message in [
        ({"lora": jf.LoRA(None, normal(4, 1), None, 0.5)}, r"params\.lora\.scale was 2 and is now 0\.5"),
        ({"routing": jf.Routing(scoring="sigmoid")}, r"params\.routing\.scoring was 'softmax' and is now 'sigmoid'"),
        ({"routing": None}, r"params\.routing was .*Routing.* and is now None"),
        ({"f": Partial(jnp.tanh)}, r"params\.f\.func was 'relu' and is now 'tanh'"),
    ]:
        with pytest.raises(ValueError, match=message):
            resume(tmp_path, state(**changes))


def test_other_frozen_weights_are_named_under_an_optimizer_with_no_state(tmp_path):
    def state(trainable):
        return training.init_state(
            {"a": normal(4), "b": normal(4)}, optax.sgd(0.1), jax.random.key(0), trainable=trainable
        )

    write(tmp_path, state("a"))
    assert resume(tmp_path, state(["a"])).trainable == (True, False)
    for trainable, message in [(None, "b was frozen and is now trained"), ("b", "a was trained and is now frozen")]:
        with pytest.raises(ValueError, match=f"{message}.*trainable="):
            resume(tmp_path, state(trainable))


def test_a_function_as_backend_is_not_dropped(tmp_path):
    write(tmp_path, fresh(1), cfg=SMALL.replace(backend=print))
    assert resume(tmp_path, cfg=SMALL.replace(backend=print)).step == 1
    with pytest.raises(ValueError, match="backend was the function print"):
        resume(tmp_path)


def test_params_with_functions_and_unusual_arrays(tmp_path):
    def fade(rates, scores, at):
        return scores * rates

    def params(seed):
        return {
            "learned score": Partial(fade, normal(4, seed=seed)),
            "stack": jf.StackParams(blocks=(), score=fade),
            "function": fade,
            "empty": jnp.zeros((0, 4)),
            "number": seed + 0.5,
            "int4": jax.device_put(np.array([-8, 7, 0, seed], jnp.int4)),
            "uint4": jax.device_put(np.array([15, 8, 0, seed], jnp.uint4)),
        }

    write(tmp_path, state := fresh(1).replace(params=params(1)))
    restored = resume(tmp_path, fresh().replace(params=params(2)))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    for ours, expected in zip(jax.tree.leaves(restored.params), jax.tree.leaves(params(1)), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)
    for name, other in [("uint4", np.zeros(4, np.uint8)), ("empty", normal(1, 4)), ("learned score", Partial(fade))]:
        with pytest.raises(ValueError, match=f"it holds another model: params.{name}"):
            resume(tmp_path, fresh().replace(params=params(2) | {name: other}))


def test_two_arrays_are_not_saved_under_one_name(tmp_path):
    with pytest.raises(ValueError, match=r"both be saved as params\.a\.b"):
        write(tmp_path, fresh(1).replace(params={"a.b": normal(4), "a": {"b": normal(4, seed=1)}}))


def test_other_settings_are_named(adam_run):
    with pytest.raises(ValueError, match=r"num_layers was 2 and is now 3; causal was True.*seed was 1 and is now 2"):
        resume(adam_run, cfg=SMALL.replace(num_layers=3, causal=False), settings={"seed": 2})
    with pytest.raises(TypeError, match=r"settings must hold only JSON values.*Path"):
        resume(adam_run, settings={"data": adam_run})


def test_backend_and_remat_may_change_wherever_they_are_set(tmp_path):
    def translator(**changes):
        return SMALL.replace(encoder=SMALL.replace(**changes), layer_pattern=({"window": 4},))

    write(tmp_path, fresh(1), cfg=translator(), settings={"limit": float("nan")})
    pattern = ({"window": 4, "backend": "tiled"}, {"window": 4, "backend": print})
    cfg = translator(remat=True, layer_pattern=({"backend": "dense"}, {})).replace(layer_pattern=pattern, backend=print)
    chex.assert_trees_all_equal(resume(tmp_path, cfg=cfg, settings={"limit": float("nan")}), fresh(1))
    with pytest.raises(ValueError, match=r"other settings: encoder\.gated was False and is now True; limit was nan"):
        resume(tmp_path, cfg=translator(gated=True))
    with pytest.raises(ValueError, match="other settings: layer_pattern was"):
        resume(tmp_path, cfg=cfg.replace(layer_pattern=({"window": 4}, {"backend": "tiled"})))


def test_an_older_record_may_name_a_backend_and_remat():
    config = '{"d_model": 8, "num_heads": 2, "layer_pattern": [{"backend": "tiled"}], "remat": true}'
    own = records.describe(jf.Config(d_model=8, num_heads=4), {})
    assert records.changes({"config": config, "settings": {}}, own) == ["num_heads was 2 and is now 4"]


@pytest.mark.parametrize("other", [optax.adabelief(1e-2), optax.adamw(1e-2), optax.sgd(1e-2, 0.9)])
def test_another_optimizer_is_refused_as_such(adam_run, other):
    with pytest.raises(ValueError, match="it holds another optimizer"):
        resume(adam_run, fresh(optimizer=other), settings={"seed": 1})


def test_format_1_tells_adamw_from_adam_by_its_chain(tmp_path):
    from frozen import LOOPED as CFG

    shutil.copytree(ROOT / "tests/data/2afab19/checkpoints", tmp_path / "run")
    params = make(jf.init_transformer, CFG)
    state = fresh().replace(params=params, opt_state=jax.eval_shape(optax.adam(1e-2).init, params))
    with pytest.raises(ValueError, match="it holds another optimizer"):
        resume(tmp_path / "run", state, CFG, settings={"seed": 9})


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
    running, beside = set(), []

    class Result:
        """Of a program that runs until it is waited for."""

        def __init__(self):
            running.add(self)

        def block_until_ready(self):
            running.discard(self)
            return 0

    def checksum(x):
        beside.append(len(running))
        return Result()

    def allgather(x):
        beside.append(len(running))
        return np.stack([x, x])

    monkeypatch.setattr(contents, "_checksum", checksum)
    contents.checksums([1, 2, 3])
    checkpoints = training.Checkpoints(tmp_path, SMALL, resume=True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(multihost_utils, "process_allgather", allgather)
    checkpoints.update(fresh(10).replace(params=Result()))
    with pytest.raises(FileNotFoundError):
        checkpoints.restore(fresh().replace(params=Result()))
    assert beside == [0] * 5


def test_one_reader_follows_a_live_run(tmp_path):
    reader = training.Checkpoints(tmp_path, SMALL, resume=True)
    training.Checkpoints(tmp_path, SMALL, resume=True, every=2).update(fresh(2))  # With no `with`, it waits.
    assert [path.name for path in tmp_path.iterdir()] == ["2"]
    with training.Checkpoints(tmp_path, SMALL, resume=True, keep=1) as run:
        chex.assert_trees_all_equal(reader.restore(fresh()), run.restore(fresh()), fresh(2))
        run.save(fresh(3))
        chex.assert_trees_all_equal(reader.restore(fresh()), fresh(3))

        read = ocp.Checkpointer.restore

        def after_the_next_save(*args, **kwargs):
            run.save(fresh(4))  # This deletes step 3.
            return read(*args, **kwargs)

        with mock.patch.object(ocp.Checkpointer, "restore", after_the_next_save):
            chex.assert_trees_all_equal(reader.restore(fresh()), fresh(4))


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path):
    go_on, write_record = threading.Event(), ocp.JsonCheckpointHandler._save_fn

    async def held_up(*args):
        assert go_on.wait(60)
        await write_record(*args)

    with training.Checkpoints(tmp_path, SMALL, resume=False, every=5) as checkpoints:
        with mock.patch.object(ocp.JsonCheckpointHandler, "_save_fn", held_up):
            checkpoints.update(state := fresh(5))
        for _ in range(3):  # These donate the buffers that are being saved.
            checkpoints.update(state := STEP(state, normal(4))[0])
        assert steps_in(tmp_path) == []
        go_on.set()
        chex.assert_trees_all_equal(checkpoints.restore(fresh()), fresh(5))


def test_between_saves_the_device_is_asked_once(tmp_path):
    state = fresh()
    kind = type(state.step)
    with training.Checkpoints(tmp_path, SMALL, resume=False, every=7) as checkpoints:
        with mock.patch.object(kind, "__int__", autospec=True, side_effect=kind.__int__) as asked:
            for _ in range(6):
                checkpoints.update(state := STEP(state, normal(4))[0])
        checkpoints.update(STEP(state, normal(4))[0])
    assert asked.call_count == 1 and steps_in(tmp_path) == [7]


def test_four_devices_resume_on_two(tmp_path):
    def run(devices, until):
        mesh = mesh_of((devices,), ("data",))
        split, whole = jax.NamedSharding(mesh, P("data")), jax.NamedSharding(mesh, P())
        state = jax.tree.map(lambda x: jax.device_put(x, split if x.ndim else whole), fresh())
        with jax.set_mesh(mesh), training.Checkpoints(tmp_path, SMALL, resume=True) as checkpoints:
            state = checkpoints.restore(state)
            taken = until - int(state.step)
            for _ in range(taken):
                state, _ = STEP(state, jax.device_put(x, split))
            checkpoints.save(state)
        return state.params["w"], taken

    x = normal(4, seed=7)
    run(4, until=2)
    resumed, taken = run(2, until=5)
    assert taken == 3 and [shard.data.shape for shard in resumed.addressable_shards] == [(2,), (2,)]
    w, momentum = (np.float64(leaf) for leaf in jax.tree.leaves((fresh().params, fresh().opt_state)))
    for _ in range(5):
        momentum = 0.9 * momentum + w * x
        w = w - 1e-2 * momentum
    close(resumed, w)
