import chex
import jax
import optax
import pytest
from helpers import SMALL, close, make, normal
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer import training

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
