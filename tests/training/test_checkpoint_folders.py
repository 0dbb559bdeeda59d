"""Whose a folder is, and what a new run does with an old one."""

import errno
import json
import os
import subprocess
import sys
import time
from unittest import mock

import chex
import pytest
from checkpoint_helpers import fresh, resume, steps_in, write
from etils import epath
from helpers import SMALL

from jaxformer import training
from jaxformer.training import folders


def test_a_new_run_sets_the_old_one_aside(tmp_path, capsys):
    for step in (5, 3, 4):
        with training.Checkpoints(tmp_path / "run", SMALL, resume=False) as checkpoints:
            checkpoints.save(checkpoints.restore(fresh(step)))
    assert [steps_in(tmp_path / name) for name in ("run.1", "run.2", "run")] == [[5], [3], [4]]
    assert "moved to" in capsys.readouterr().err

    busy = OSError(errno.EBUSY, "Device or resource busy")  # What Linux says of a mount point.
    with mock.patch("os.rename", side_effect=busy), pytest.raises(ValueError, match=r"busy.*mount point") as refusal:
        write(tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["4"]
    assert str(refusal.value).endswith(f"such as {tmp_path}/run/new")

    (tmp_path / "run/notes.txt").touch()
    with pytest.raises(ValueError, match=r"notes\.txt"):
        write(tmp_path / "run")


def test_numbered_folders_of_the_users_are_safe(tmp_path):
    made_earlier = training.Checkpoints(tmp_path, SMALL, resume=True)
    (tmp_path / "2024").mkdir()
    with pytest.raises(ValueError, match="2024 is not a jaxformer checkpoint"):
        training.Checkpoints(tmp_path, SMALL, resume=True)
    with pytest.raises(ValueError, match="2024 is not a jaxformer checkpoint"):
        made_earlier.save(fresh(3000))
    assert [path.name for path in tmp_path.iterdir()] == ["2024"]


@pytest.mark.parametrize("name", ["run[1]", "[old] runs/a", "run**", "runs\\a"])
def test_a_name_that_orbax_would_take_for_a_pattern_is_refused_at_once(tmp_path, name):
    with pytest.raises(ValueError, match=r"special meaning.*choose a path without it"):
        training.Checkpoints(tmp_path / name, SMALL, resume=True)
    assert not list(tmp_path.iterdir())


def test_other_odd_names_resume(tmp_path):
    write(folder := tmp_path / "a[/é b]? #1 {x}*%20", fresh(1))
    chex.assert_trees_all_equal(resume(folder), fresh(1))


def test_a_second_live_run_is_refused_and_a_killed_ones_claim_lapses(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as other:
        with mock.patch("os.getpid", lambda: other.pid):  # It would take that process seconds to import jaxformer.
            folders.Claim(epath.Path(tmp_path))
        for start in (resume, write):
            with pytest.raises(ValueError, match=f"in use by another run .process {other.pid}"):
                start(tmp_path)
        other.kill()
    with training.Checkpoints(tmp_path, SMALL, resume=True), pytest.raises(ValueError, match="in use by another run"):
        resume(tmp_path)
    assert not list(tmp_path.iterdir())


def test_entering_twice_is_refused_and_keeps_the_claim(tmp_path):
    with training.Checkpoints(tmp_path, SMALL, resume=True) as checkpoints:
        with pytest.raises(ValueError, match="already open"), checkpoints:
            pass
        assert (tmp_path / folders.NAME).exists()


def test_a_claim_from_another_machine_holds_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "LAPSE", 6)
    holder = {"token": "theirs", "host": "elsewhere", "pid": 1, "started": 0}

    def renew(age=0):
        (tmp_path / folders.NAME).write_text(json.dumps(holder | {"renewed": time.time() - age}))

    renew()
    with mock.patch("time.sleep", lambda _: renew()), pytest.raises(ValueError, match="process 1 on elsewhere"):
        resume(tmp_path)
    renew(age=5.9)
    monkeypatch.setattr(folders, "_keep_renewing", lambda *args: None)  # It would race with the writes below.
    with training.Checkpoints(tmp_path, SMALL, resume=True) as checkpoints:
        checkpoints.save(fresh(1))
        renew()  # They had only been suspended.
        with pytest.raises(ValueError, match="process 1 on elsewhere"):
            checkpoints.save(fresh(2))
        (tmp_path / folders.NAME).unlink()
    assert steps_in(tmp_path) == [1]


def test_a_run_that_wakes_after_another_came_and_went_overwrites_nothing(tmp_path):
    with training.Checkpoints(tmp_path, SMALL, resume=True) as sleeper:
        (tmp_path / folders.NAME).unlink()  # It lapses.
        training.Checkpoints(tmp_path, SMALL, resume=True).save(fresh(2))
        for step in (2, 3):
            with pytest.raises(ValueError, match="already holds step 2"):
                sleeper.save(fresh(9).replace(step=step))
    assert steps_in(tmp_path) == [2]


def test_a_damaged_claim_is_void(tmp_path):
    file = tmp_path / folders.NAME
    with training.Checkpoints(tmp_path, SMALL, resume=True):
        holder = json.loads(file.read_text()) | {"pid": os.getppid(), "started": -1}
    texts = ["", "[1]", "7", "null", "{}", json.dumps(holder | {"pid": -5})]
    texts += [json.dumps(holder).replace(f'"{name}"', f'"{name}x"') for name in holder]
    texts += [json.dumps(holder | {"host": "elsewhere", name: None}) for name in holder]
    for text in texts:
        file.write_text(text)
        with training.Checkpoints(tmp_path, SMALL, resume=True):
            assert json.loads(file.read_text())["pid"] == os.getpid(), text
