"""benchmarks/accelerator.sh and the benchmarks that it runs go on after a failure, and still fail."""

import os
import runpy
import subprocess
import sys

import jax
import pytest
from helpers import ROOT, environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the script needs Linux's tools")]

PYTHON = """#!/bin/sh
case "$*" in
*default_backend*) echo gpu ;;
*attention.py*) echo "the output differs" >&2; exit 3 ;;
*) echo "ran $*" ;;
esac
"""


@pytest.fixture
def script(tmp_path):
    """Runs the script with a `python` that only prints its arguments, and fails in the stage `attention`."""
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    env = environment(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}", OUT="logs")

    def run(*args):
        command = [ROOT / "benchmarks/accelerator.sh", *args]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_failed_stage_leaves_a_log_and_the_next_one_runs(script, tmp_path):
    result = script("attention", "block-float32", "--no-torch")
    assert result.returncode == 1 and "FAILED: attention ended with status 3" in result.stdout
    logs = {path.stem: path.read_text() for path in (tmp_path / "logs").iterdir()}
    assert set(logs) == {"attention", "block-float32"}
    assert "the output differs" in logs["attention"] and "the output differs" in result.stdout
    assert "block.py --dtype float32 --rounds 3 --no-torch" in logs["block-float32"]


def test_stages_are_chosen_by_name(script):
    assert script("copy").returncode == 0
    result = script("copy", "blocks")
    assert result.returncode == 2 and "no stage called 'blocks'" in result.stderr and not result.stdout


def test_a_benchmark_goes_on_after_an_error_and_a_mismatch(monkeypatch, capsys):
    right = jax.nn.dot_product_attention

    def faulty(q, k, v, **options):
        if q.shape[1] == 4:
            raise MemoryError
        return 2 * right(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", faulty)
    monkeypatch.setattr(sys, "argv", ["attention.py", "--shapes", "1,4,1,8", "1,8,1,8", "--rounds", "1"])
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with pytest.raises(SystemExit, match=r"1,4,1,8: MemoryError\nFAILED: 1,8,1,8: .* output differs"):
        runpy.run_path(str(ROOT / "benchmarks/attention.py"), run_name="__main__")
    assert "| 1,8,1,8 | forward+backward |" in capsys.readouterr().out
