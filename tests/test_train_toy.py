"""The script, run as a user runs it, and killed as a scheduler kills it."""

import json
import signal
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import pytest
from helpers import ROOT, environment, python

import jaxformer as jf
import train_toy

SCRIPT = ROOT / "train_toy.py"
RUNS = [*(f"--seed={seed}" for seed in range(5)), "--dtype=bfloat16", "--dtype=float16"]


def check_that_it_copies(out, printed, length, device):
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["exact_match"] >= 0.999 and 0 < metrics["steps"] < 2000 and metrics["device"] == device
    assert printed.count(" ok\n") == 4 and (out / "training.png").read_bytes().startswith(b"\x89PNG")
    params, cfg = jf.load(out / "model.safetensors")
    symbols = np.random.default_rng(0).integers(0, 16, length).tolist()
    assert jf.generate(params, [*symbols, 16], cfg, max_new_tokens=length).tolist() == symbols


@pytest.mark.slow
def test_a_run_on_two_symbols_learns_to_copy(tmp_path, capsys):
    train_toy.main(["--length", "2", "--out", str(tmp_path)])
    check_that_it_copies(tmp_path, capsys.readouterr().out, 2, jax.devices()[0].device_kind)


@pytest.mark.slow
@pytest.mark.parametrize("flag", RUNS)
def test_the_default_run_learns_to_copy(tmp_path, flag):
    check_that_it_copies(tmp_path, python(SCRIPT, flag, "--out", tmp_path).stdout, 16, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("mixers", ["latent", "mamba2", "conv gated_delta attention"])
def test_other_mixers_learn_to_copy(tmp_path, capsys, mixers):
    layers, shape = len(mixers.split()), ["--length", "2", "--norm-placement", "pre"]
    train_toy.main(["--mixer", *mixers.split(), "--layers", str(layers), *shape, "--out", str(tmp_path)])
    check_that_it_copies(tmp_path, capsys.readouterr().out, 2, jax.devices()[0].device_kind)
    cfg = jf.load(tmp_path / "model.safetensors")[1]
    assert [cfg.for_layer(index).mixer for index in range(layers)] == mixers.split()


def test_more_mixers_than_layers_are_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        train_toy.main(["--mixer", "conv", "attention"])
    assert "needs --layers 2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_does_not_learn_says_so_and_can_be_run_again(tmp_path, capsys):
    flags = ["--steps", "2", "--length", "3", "--dtype", "bfloat16", "--norm-placement", "pre", "--out", str(tmp_path)]
    train_toy.main(flags)
    assert "did not learn" in capsys.readouterr().out
    first_model = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="num_layers was 1 and is now 2"):
        train_toy.main([*flags, "--resume", "--layers", "2"])
    with pytest.raises(SystemExit, match="NaN or infinite at step"):
        train_toy.main([*flags, "--learning-rate", "1e30"])
    assert (tmp_path / "checkpoints.1/2").is_dir() and (tmp_path / "model.1.safetensors").read_bytes() == first_model
    assert (
        json.loads((tmp_path / "metrics.1.json").read_text())["steps"] == 2 and (tmp_path / "training.1.png").exists()
    )


def test_a_new_run_keeps_the_earlier_results_under_the_number_of_their_checkpoints(tmp_path):
    for folder in ("checkpoints/5", "checkpoints.1/3"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "model.safetensors").write_text("second")
    train_toy.keep_earlier_results(tmp_path, resume=True)
    assert (tmp_path / "model.safetensors").exists()
    train_toy.keep_earlier_results(tmp_path, resume=False)
    (tmp_path / "checkpoints/5").rmdir()
    (tmp_path / "model.safetensors").write_text("third")
    train_toy.keep_earlier_results(tmp_path, resume=True)  # There is nothing to resume, so the run is new.
    kept = {path.name: path.read_text() for path in tmp_path.glob("model*")}
    assert kept == {"model.2.safetensors": "second", "model.3.safetensors": "third"}


@pytest.mark.slow
def test_a_deep_run_in_a_bucket_is_told_of_pre_norm(bucket, capsys):
    train_toy.main(["--steps", "1", "--length", "2", "--layers", "5", "--out", "gs://bucket/toy"])
    assert "--norm-placement pre" in capsys.readouterr().out
    assert {path.name for path in (bucket / "toy").iterdir()} == {
        "checkpoints", "metrics.json", "model.safetensors", "training.png",
    }  # fmt: skip


def test_evaluation_takes_a_bounded_number_of_tokens_at_once(monkeypatch):
    tokens, sizes = train_toy.copy_task((0,), 1000, 1024), []

    def copy(params, prompts, cfg, max_new_tokens):
        sizes.append(len(prompts))
        return prompts[:, :-1]

    monkeypatch.setattr(jf, "generate", copy)
    assert train_toy.evaluate(None, tokens, jf.Config(d_model=4, num_heads=1), 1024) == 1 and max(sizes) <= 32


@pytest.mark.parametrize(
    "flag", ["--out=hdfs://a", "--steps=0", "--length=-1", "--layers=1000", "--positions=magic", "--learning-rate=nan"]
)
def test_a_bad_flag(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_toy.main([flag])
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_bit_identical(tmp_path):
    flags = ["--positions", "none", "--length", "6", "--steps", "1500", "--resume"]  # It cannot be solved early.
    python(SCRIPT, *flags, "--out", tmp_path / "straight")
    folder, log = tmp_path / "killed/checkpoints", tmp_path / "log"

    def latest():
        return max(int(path.name) for path in folder.iterdir() if path.name.isdecimal())

    def stop(number, ready):
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, SCRIPT, *flags, "--out", folder.parent], stderr=output, env=environment()
            )
            while not ready():
                assert process.poll() is None, log.read_text()[-2000:]
                time.sleep(0.001)
            process.send_signal(number)
            return process.wait(120)

    def training():
        return "loss=" in log.read_text()

    assert stop(signal.SIGKILL, training) == -signal.SIGKILL  # Before any checkpoint.
    assert stop(signal.SIGKILL, lambda: any(folder.glob("1000.*tmp*/state*"))) == -signal.SIGKILL
    assert latest() == 500 and any(folder.glob("1000.*tmp*")), "the kill should have come in the middle of a save"
    for number in (signal.SIGINT, signal.SIGTERM):
        before = latest()
        assert stop(number, training) == 128 + number
        assert latest() > before and f"step {latest()} is saved" in log.read_text()
    python(SCRIPT, *flags, "--out", folder.parent)
    ours, expected = (jf.load(tmp_path / name / "model.safetensors")[0] for name in ("killed", "straight"))
    chex.assert_trees_all_equal(ours, expected)
