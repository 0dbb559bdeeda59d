"""`sweep`, its table, its folder and its plot."""

import io
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import python

import jaxformer as jf
from jaxformer import plot, study


def bowl(key, size, rate):
    """Its least is at a rate of 0.1 · size, and it diverges above 1."""
    loss = jnp.where(rate > 1, jnp.nan, (rate - 0.1 * size) ** 2)
    return {"loss": loss, "draw": jax.random.key_data(key)[1:] * jnp.ones((2, size), "uint32")}


def test_rows_and_the_table(capsys):
    traced = []

    def run(key, size, rate):
        traced.append(size)
        return bowl(key, size, rate)

    results = study.sweep(run, seeds=2, size=range(1, 3), rate=np.array([0.1, 0.2, 0.4, 2.0]))
    assert traced == [1, 2] and "16/16" in capsys.readouterr().err
    assert [list(row) for row in results.rows] == [["size", "rate", "seed", "loss", "draw"]] * 16
    assert all(np.array_equal(row["draw"], np.full((2, row["size"]), row["seed"])) for row in results.rows)
    assert [row["loss"] for row in results.rows[2:6]] == pytest.approx([0.01, 0.01, 0.09, 0.09])
    lines = str(results).splitlines()
    assert lines[2].split() == ["1", "0.2", "0.01,", "0.01"] and lines[4].endswith("diverged, diverged")
    assert lines[9:] == [
        "The best loss lies at the edge of the grid, at rate=0.1, for size=1.",
        "The rows also hold draw.",
    ]


@pytest.mark.parametrize(
    ("name", "values", "edge"),
    [("accuracy", [1, 2, 3], "3"), ("accuracy", [1, 3, 3], None), ("loss", [2, 3, 1], "3"), ("x", [1, 2, 3], "1 or 3"),
     ("x", [1, 3, 2], None), ("loss", [1, 1, 1], None)],
)  # fmt: skip
def test_the_edge_of_the_grid(name, values, edge):
    results = study.sweep(
        lambda key, rate: {name: jnp.array(values)[jnp.int32(rate) - 1]}, seeds=1, rate=[1.0, 2.0, 3.0]
    )
    assert str(results).splitlines()[4:] == [f"The best {name} lies at the edge of the grid, at rate={edge}."] * bool(
        edge
    )


def test_values_that_look_alike_and_results_that_are_no_arrays():
    def run(key, fn, b):
        return {"loss": fn(b), "bytes": 2**40, "steps": jnp.inf * b, "note": "text"}

    results = study.sweep(run, seeds=1, fn=[lambda x: x, lambda x: 10 * x], b=[0.99999, 0.999999])
    assert str(results).splitlines()[4].split() == ["<lambda>", "(2)", "0.999999", "10", str(2**40), "inf", "text"]
    (panel,) = plot.sweep(results, x="b", y="loss").axes
    np.testing.assert_allclose([line.get_ydata() for line in panel.lines], [[1, 1], [10, 10]], rtol=1e-4)


def test_floats_that_cannot_be_traced_get_their_own_programs(capsys):
    results = study.sweep(lambda key, p: {"x": jf.Config(d_model=2, num_heads=1, dropout=p).dropout}, p=[0.25, 0.5])
    assert [row["x"] for row in results.rows] == [0.25] * 3 + [0.5] * 3
    assert "Each value of p is compiled apart" in capsys.readouterr().err


def test_errors_in_tracing_and_in_running_lose_no_other_run():
    def refuse_one(seed):
        if seed == 1:
            raise RuntimeError("out of luck")
        return seed

    def run(key, size):
        seed = jax.random.key_data(key)[1]
        return {"x": jax.pure_callback(refuse_one, seed, seed) * (6 // size)}

    results = study.sweep(run, size=[0, 2])
    assert [row.get("x") for row in results.rows] == [None, None, None, 0, None, 6]
    assert "0, failed, 6" in str(results) and "size=0, seed=0 and 2 more failed: ZeroDivisionError" in str(results)
    with pytest.raises(ZeroDivisionError):
        study.sweep(run, size=[0])


def test_runs_go_side_by_side_on_every_device():
    meeting = threading.Barrier(2, timeout=60)

    def run(key):
        return {"x": jax.experimental.io_callback(lambda: np.int32(meeting.wait()), jnp.int32(0))}

    assert sorted(row["x"] for row in study.sweep(run, seeds=2).rows) == [0, 1]


def test_the_settings_of_the_calling_thread_hold():
    with jax.enable_x64():
        (row,) = study.sweep(lambda key, x: {"y": x + 1}, seeds=1, x=[1e-12]).rows
    assert row["y"] == 1 + 1e-12
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        results = study.sweep(lambda key, x: {"y": (x * jnp.ones(8, out_sharding=jax.P("data"))).sum()}, x=[0.5])
    assert [row["y"] for row in results.rows] == [4] * 3


def test_a_stored_result_is_used_only_for_the_same_code_and_inputs(tmp_path):
    data, scale = np.zeros(100_000, np.float32), 1

    def files_after(run, rates=(0.5, 1.5)):
        rows = study.sweep(run, seeds=1, folder=tmp_path / "runs", rate=rates).rows
        return {file: file.stat().st_ino for file in (tmp_path / "runs").iterdir()}, [row["y"]["z"] for row in rows]

    def run(key, rate):
        return {"y": {"z": jax.jit(lambda: (rate * scale + data).max())().astype(jnp.bfloat16)}}

    first = files_after(run)
    assert first == files_after(run) and first[1] == [0.5, 1.5]
    files, found = files_after(run, [1.5, 2.5])
    assert first[0].items() < files.items() and len(files) == 3 and found == [1.5, 2.5]
    for file in files:
        file.write_bytes(file.read_bytes()[:20])
    assert files_after(run)[1] == [0.5, 1.5]
    data = data.copy()
    data[54_321] = 2
    assert files_after(run)[1] == [2.5, 3.5]
    scale = 2
    assert files_after(run)[1] == [3, 5]


def test_reading_another_float_is_a_change_of_code(tmp_path):
    runs = [lambda key, a, b: {"y": 2 * a}, lambda key, a, b: {"y": 2 * b}]
    assert [study.sweep(run, folder=tmp_path, a=[1.0], b=[5.0]).rows[0]["y"] for run in runs] == [2, 10]


def test_a_callback_cannot_be_stored(tmp_path):
    with pytest.raises(ValueError, match="calls back into Python"):
        study.sweep(lambda key: {"x": jax.pure_callback(lambda: np.float32(0), jnp.float32(0))}, folder=tmp_path)


KILLED = """
import os, signal, sys
import jax
import jaxformer as jf
from jaxformer import study

def started(seed):
    print("started", seed, flush=True)
    if seed == 2 and sys.argv[2] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)

def run(key):
    jax.debug.callback(started, jax.random.key_data(key)[1])
    cfg = jf.Config(d_model=4, num_heads=1)
    return {"x": jf.block(jf.init_block(key, cfg), jax.numpy.eye(4), cfg)[0, 0]}

with jax.default_device(jax.devices()[0]):
    print(len(study.sweep(run, seeds=4, folder=sys.argv[1]).rows))
"""


@pytest.mark.slow
def test_a_killed_sweep_goes_on(tmp_path):
    assert python("-c", KILLED, tmp_path, "kill", check=False).returncode == -signal.SIGKILL
    assert python("-c", KILLED, tmp_path, "finish").stdout == "started 2\nstarted 3\n4\n"


@pytest.mark.slow
def test_a_run_does_not_depend_on_those_beside_it():
    cfg = jf.Config(d_model=32, num_heads=2, vocab_size=17, causal=True, dropout=0.1)

    def run(key, rate):
        params = jf.init_transformer(key, cfg)
        return {
            "loss": study.fit(params, cfg, study.copy(), optax.adam(rate), key, steps=4, batch_size=32, length=32)[1]
        }

    alone, among = study.sweep(run, seeds=1, rate=[0.01]), study.sweep(run, rate=[0.03, 0.01])
    assert np.array_equal(alone.rows[0]["loss"], among.rows[3]["loss"])
    assert len({row["loss"][-1] for row in among.rows}) == 6


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": "abc"}, TypeError, "size must be a list"),
        ({"size": []}, ValueError, "at least one value"),
        ({"seed": [1]}, ValueError, "give seeds="),
        ({"size": range(10**9)}, ValueError, "the number of runs"),
        ({"loss": [1]}, ValueError, "run returns 'loss'"),
        ({"folder": "ftp://host/runs"}, ValueError, "local folder"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        study.sweep(lambda key, **_: {"loss": 0}, **arguments)


def test_the_plot():
    results = study.sweep(lambda key, name, rate: bowl(key, 1, rate), name=["_$a^$", "b"], rate=[0.2, 0.4, 2.0])
    (panel,) = (figure := plot.sweep(results, x="rate", y="loss")).axes
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["_$a^$", "b"]
    np.testing.assert_allclose(panel.lines[0].get_xydata(), [[0.2, 0.01], [0.4, 0.09], [2, np.nan]], rtol=1e-5)
    figure.savefig(io.BytesIO())
    plot.sweep(results, x="name", y="loss").savefig(io.BytesIO())
    with pytest.raises(ValueError, match="differ in 'name' would share a point"):
        plot.sweep(results, x="rate", y="loss", by=[])
    with pytest.raises(ValueError, match="the results have no 'los'"):
        plot.sweep(results, x="rate", y="los")
