"""A grid of seeds and learning rates trained as one program with `vmap`, timed against a loop over one compiled run."""

import functools
import time

import jax
import numpy as np
from experiment import CFG, final, listed, parse, train
from matplotlib.figure import Figure

RATES = np.float32([1e-3, 3e-3, 1e-2, 3e-2])

args = parse(__doc__, seeds=4, steps=400, rounds=3)
seeds, rates = (x.ravel() for x in np.meshgrid(np.arange(args.seeds), RATES))
run = functools.partial(train, warm_up=0, cfg=CFG, steps=args.steps)
one = jax.jit(run).lower(seeds[0], rates[0]).compile()
grid = jax.jit(jax.vmap(run)).lower(seeds, rates).compile()
ways = {"vmap": lambda: grid(seeds, rates), "loop": lambda: [one(*pair) for pair in zip(seeds, rates, strict=True)]}

curves, seconds = {}, {name: [] for name in ways}
for _ in range(args.rounds):
    for name, way in ways.items():
        start = time.perf_counter()
        curves[name] = np.asarray(way())
        seconds[name].append(time.perf_counter() - start)
for name in ways:
    print(f"{name}: {listed(seconds[name], 1)} s for {len(seeds)} runs, without compiling")
print(f"The first 10 losses differ by at most {np.abs(curves['vmap'] - curves['loop'])[:, :10].max():.1e}")

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss", "title": "One program, one line per run"})
print("\n| learning rate | final loss, by seed |\n|---|---|")
for colour, rate in enumerate(RATES):
    print(f"| {rate:g} | {listed(map(final, curves['vmap'][rates == rate]), 3)} |")
    axes.plot(curves["vmap"][rates == rate].T, color=f"C{colour}", linewidth=0.6)[0].set_label(f"{rate:g}")
axes.legend(title="learning rate")
figure.savefig(args.out / "vmap_grid.png")
