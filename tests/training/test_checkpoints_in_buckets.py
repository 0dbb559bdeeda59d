"""Runs on gs://, through the real clients and a mock of the service."""

import contextlib
import threading
from unittest import mock

import chex
import pytest
from checkpoint_helpers import fresh, resume, steps_in, write
from etils import epath
from gcs_service import PLACEHOLDER
from helpers import SMALL

from jaxformer import training
from jaxformer.training import folders

RUN = "gs://bucket/run"


def plant(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()


@pytest.mark.slow
def test_a_run_that_takes_over_sees_what_the_other_wrote_meanwhile(bucket, service, elsewhere):
    nearly_written, go_on = threading.Event(), threading.Event()

    def hold_up_the_last_object(method, name):
        if (method, name) == ("POST", "run/2/commit_success.txt"):
            nearly_written.set()
            go_on.wait(60)

    service.intercept = hold_up_the_last_object
    with training.Checkpoints(RUN, SMALL, resume=True, keep=1, every=1) as first:
        first.update(fresh(1))
        first.update(fresh(2))
        assert nearly_written.wait(60)
        with elsewhere():
            second = training.Checkpoints(RUN, SMALL, resume=True, keep=1)
        go_on.set()
    with elsewhere(), second:
        restored = second.restore(fresh())
    assert restored.step == 2 and steps_in(bucket / "run") == [2]
    chex.assert_trees_all_equal(restored, fresh(2))

    with elsewhere():
        second.save(fresh(5))
    with first, pytest.raises(ValueError, match="already holds step 5"):
        first.save(fresh(9))
    assert steps_in(bucket / "run") == [5]


def test_a_run_in_a_bucket(bucket, service):
    plant(bucket / "run" / PLACEHOLDER)  # What "Create folder" in the console makes.
    write(RUN, fresh(3))
    with training.Checkpoints(RUN, SMALL, resume=False, every=1, keep=1) as checkpoints:
        for step in (6, 7):
            checkpoints.update(fresh(step))
        plant(bucket / "run/2/notes.txt")
    assert [steps_in(bucket / name) for name in ("run.1", "run")] == [[3], [2, 7]]
    with pytest.raises(ValueError, match="2 is not a jaxformer checkpoint"):
        resume(RUN)
    (bucket / "run/2").rename(bucket / "notes")

    plant(bucket / "run/8/state/_METADATA")  # What a kill leaves.
    chex.assert_trees_all_equal(resume(RUN), fresh(7))
    assert steps_in(bucket / "run") == [7]

    reader = training.Checkpoints("gs://bucket/run.1", SMALL, resume=True)
    # gcsfs reads the first, and TensorStore the second.
    for refused, message in [("run.1/3/run/", "Forbidden"), ("run.1/3/state/d/", "PERMISSION_DENIED")]:
        service.intercept = lambda method, name, refused=refused: 403 if name.startswith(refused) else None
        with pytest.raises(OSError, match=message):
            reader.restore(fresh())
    service.intercept = lambda method, name: None
    with mock.patch.object(epath.backend.fsspec_backend, "isdir", return_value=False):  # As when its request fails.
        reader = training.Checkpoints("gs://bucket/run.1", SMALL, resume=True)
        with pytest.raises(ConnectionError, match="try again"):
            reader.restore(fresh())
    chex.assert_trees_all_equal(reader.restore(fresh()), fresh(3))
    (bucket / "run.1/3/state/commit_success.txt").unlink()
    with pytest.raises(ValueError, match="3: it is damaged"):
        reader.restore(fresh())


def test_a_live_run_on_another_machine_is_seen(bucket, elsewhere):
    plant(bucket / "run/.keep")
    second = training.Checkpoints(RUN, SMALL, resume=True)  # This machine lists the folder with no claim in it.
    with elsewhere():
        theirs = folders.Claim(second.directory)

    def they_renew(seconds):
        with elsewhere():
            theirs.renew()

    with contextlib.closing(theirs), mock.patch("time.sleep", they_renew):
        with pytest.raises(ValueError, match=r"in use by another run .* on elsewhere"), second:
            pass
        assert (bucket / "run" / folders.NAME).exists()


def test_a_whole_bucket_is_not_renamed(bucket):
    plant(bucket / "1/run/metadata")
    with pytest.raises(ValueError, match=r"whole bucket.*such as gs://bucket/new"):
        training.Checkpoints("gs://bucket", SMALL, resume=False)
    assert steps_in(bucket) == [1]


@pytest.mark.parametrize(
    ("url", "message"),
    [("s3://bucket/run", "not to s3://")] + [(f"{RUN}{mark}1", "special meaning") for mark in "[*?#"],
)
def test_a_url_that_orbax_cannot_use_is_refused_at_once(bucket, url, message):
    with pytest.raises(ValueError, match=message):
        resume(url)
    assert not list(bucket.iterdir())
