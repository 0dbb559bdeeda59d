"""Damage is found and called damage. Other failures are not."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import chex
import jax
import orbax.checkpoint as ocp
import pytest
from checkpoint_helpers import fresh, resume, steps_in, write
from helpers import SMALL, normal

import jaxformer as jf
from jaxformer import training


def at(step):
    """Orbax keeps arrays under 1 kB inside its index, and larger ones outside."""
    return fresh(step).replace(params={"w": normal(1024, seed=step)})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("run"), at(3), at(7))
    return folder


@pytest.fixture
def run(original):
    with tempfile.TemporaryDirectory() as folder:  # Unlike tmp_path, another user can reach it.
        os.chmod(folder, 0o755)
        yield shutil.copytree(original, Path(folder, "run"))


@pytest.mark.slow
def test_a_flipped_bit_is_refused_or_harmless(run):
    messages = []
    for path in sorted(path for path in (run / "7").rglob("*") if path.is_file() and path.stat().st_size):
        data = path.read_bytes()
        middle = len(data) // 2
        path.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        try:
            chex.assert_trees_all_equal(resume(run, at(0)), at(7))
        except ValueError as error:
            messages.append(str(error))
        path.write_bytes(data)
    assert all("7: it is damaged" in text and "go back to step 3" in text for text in messages), messages
    assert any("does not match its checksum" in text for text in messages), messages
    shutil.rmtree(run / "7")
    chex.assert_trees_all_equal(resume(run, at(0)), at(3))


def test_a_run_goes_on_once_its_damaged_checkpoint_is_moved_away(run):
    for path in list((run / "7/state").rglob("d/*")):
        path.unlink()
    with training.Checkpoints(run, SMALL, resume=True) as checkpoints:
        with pytest.raises(ValueError, match="Move that folder away to go back to step 3"):
            checkpoints.restore(at(0))
        (run / "7").rename(run.parent / "damaged")
        chex.assert_trees_all_equal(checkpoints.restore(at(0)), at(3))
        checkpoints.save(at(5))
        assert steps_in(run) == [3, 5]
        checkpoints.save(at(7))
    assert steps_in(run) == [5, 7]


def test_wrong_numbers_in_sound_files_are_noticed(run):
    shutil.rmtree(run / "7/state")
    (run / "3/state").rename(run / "7/state")
    with pytest.raises(ValueError, match=r"7: it is damaged \(key does not match its checksum"):
        resume(run, at(0))


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), Path.unlink], ids=["emptied", "missing"])
def test_lost_data_is_damage(run, damage):
    shutil.rmtree(run / "3")
    for path in list((run / "7/state").rglob("d/*")):
        damage(path)
    with pytest.raises(ValueError, match=r"(?s)cannot resume from .*7: it is damaged.*start afresh"):
        resume(run, at(0))


@contextlib.contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)  # No permission stops root.
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("pattern", ["7", "7/run", "7/run/metadata", "7/state", "7/state/d/*", "7/state/ocdbt*/d/*"])
def test_a_permission_error_is_not_damage(run, pattern):
    for path in run.glob(pattern):
        path.chmod(0)
    with without_privileges(), pytest.raises(PermissionError):
        training.Checkpoints(run, SMALL, resume=True).restore(at(0))


def test_a_model_in_a_closed_folder_is_not_called_missing(run):
    jf.save(run / "closed/model", normal(4), SMALL)
    with pytest.raises(FileNotFoundError, match="other is not a file"):
        jf.load(run / "closed/other")
    (run / "closed").chmod(0)
    with without_privileges(), pytest.raises(PermissionError):
        jf.load(run / "closed/model")


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (MemoryError("Unable to allocate 4 GiB"), MemoryError),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), jax.errors.JaxRuntimeError),
        (ConnectionResetError("Connection reset by peer"), ConnectionResetError),
        (ValueError("UNAVAILABLE: CURL error Couldn't connect to server"), ConnectionError),
        (ValueError("ABORTED: All 32 retry attempts failed"), ConnectionError),
        (ValueError("Bad Request: b/bucket/o"), OSError),
    ],
)
def test_a_failure_of_memory_or_of_the_network_is_not_damage(run, cause, expected):
    reader = training.Checkpoints(run, SMALL, resume=True)
    with mock.patch.object(ocp.Checkpointer, "restore", side_effect=cause), pytest.raises(expected) as caught:
        reader.restore(at(0))
    assert str(caught.value) == str(cause) and f"while reading {run}/7" in caught.value.__notes__[0]
