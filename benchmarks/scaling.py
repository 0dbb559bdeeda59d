"""Time, scratch memory and compile time of one block's gradient against length, and compile time against depth."""

import argparse
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure
from timing import describe, race, timer

import jaxformer as jf

CFG = jf.Config(d_model=256, num_heads=4, causal=True)
LONGEST_DENSE_RUN = 4096  # Past this, dense is compiled for its memory but not run.


def gradient(fn, cfg):
    return jax.grad(lambda params, x: (fn(params, x, cfg) ** 2).sum(), (0, 1))


def build(fn, params, x):
    """The compiled program, and the seconds that tracing and compiling took from cold."""
    jax.clear_caches()
    start = time.perf_counter()
    return jax.jit(fn).lower(params, x).compile(), time.perf_counter() - start


def megabytes(program) -> float:
    return program.memory_analysis().temp_size_in_bytes / 1e6


def compile_ratio(small, large) -> str:
    pairs = [(build(*small)[1], build(*large)[1]) for _ in range(3)]
    seconds, growth = statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)
    return f"{seconds:.2f} s, then {growth:.2f} times that"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1024, 2048, 4096, 8192, 16384, 32768])
    parser.add_argument("--out", type=lambda name: Path(name).expanduser(), default="runs/scaling.png")
    args = parser.parse_args()
    params, auto = jf.init_block(jax.random.key(0), CFG), gradient(jf.block, CFG)

    def tokens(length):
        return jax.random.normal(jax.random.key(1), (1, length, CFG.d_model))

    def product(params, x):
        return jax.jvp(auto, (params, x), (params, x))[1]

    print(
        describe() + "\n\n"
        "| length | gradient, MB | Hessian-vector product, MB | dense gradient, MB |\n|---|---|---|---|"
    )
    seconds, memory = {"auto": {}, "dense": {}}, {"auto": {}, "auto, Hessian-vector product": {}, "dense": {}}
    for length in args.lengths:
        x, timers = tokens(length), {}
        for name, fn in zip(memory, (auto, product, gradient(jf.block, CFG.replace(backend="dense"))), strict=True):
            program, _ = build(fn, params, x)
            memory[name][length] = megabytes(program)
            if name == "auto" or (name == "dense" and length <= LONGEST_DENSE_RUN):
                timers[name] = timer(lambda program=program, x=x: jax.block_until_ready(program(params, x)))
        times = race(timers, 3) if length <= LONGEST_DENSE_RUN else {"auto": [timers["auto"](1)]}
        for name, rounds in times.items():
            seconds[name][length] = statistics.median(rounds)
        print(f"| {length} | {' | '.join(f'{row[length]:,.0f}' for row in memory.values())} |", flush=True)

    print("\nCompiling at length 2,048 and 32,768:", compile_ratio(*((auto, params, tokens(n)) for n in (2048, 32768))))
    stacks = [CFG.replace(num_layers=depth, scan_layers=True) for depth in (2, 48)]
    calls = [
        (gradient(jf.stack, cfg), jax.eval_shape(jf.init_stack, jax.random.key(0), cfg), jnp.ones((1, 1024, 256)))
        for cfg in stacks
    ]
    print("Compiling a scanned stack at depth 2 and 48:", compile_ratio(*calls))

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, rows, label in zip(
        figure.subplots(1, 2), (seconds, memory), ("seconds", "scratch memory, MB"), strict=True
    ):
        for name, row in rows.items():
            axes.loglog(list(row), list(row.values()), "o-", label=name, color=f"C{list(memory).index(name)}")
        axes.set(xlabel="length", ylabel=label)
        axes.set_xticks(args.lengths, map(str, args.lengths))
        axes.set_xticks([], minor=True)
        axes.legend()
    figure.suptitle("The gradient of one causal block (d_model 256, 4 heads)")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
