"""What positions are for: attention alone is blind to order, and five schemes try to mend that on the copy task."""

import jax
import numpy as np
from experiment import CFG, CHANCE, final, listed, parse, train
from matplotlib.figure import Figure

import jaxformer as jf

args = parse(__doc__, seeds=3, steps=2000)
figure = Figure(figsize=(11, 4), layout="constrained")
left, right = figure.subplots(1, 2)

cfg = CFG.replace(causal=False)
params, x = jf.init_block(jax.random.key(0), cfg), np.random.default_rng(0).normal(size=(10, cfg.d_model))
order, sinusoids = (
    np.random.default_rng(1).permutation(10),
    np.asarray(jf.sinusoidal_encoding(np.arange(10), cfg.d_model)),
)
for name, added in [("without positions", 0), ("with sinusoids", sinusoids)]:
    change = np.abs(jf.block(params, x[order] + added, cfg) - jf.block(params, x + added, cfg)[order]).max()
    print(f"Shuffling the tokens changes a token's output by up to {change:.1e} {name}")

encoding = np.asarray(jf.sinusoidal_encoding(np.arange(512), 64))
products = encoding @ encoding.T
print(f"Inner products at one distance differ by at most {max(np.ptp(products.diagonal(d)) for d in range(512)):.1e}")
for start, width in [(0, 6), (100, 3), (300, 1)]:
    left.plot(products[start, start : start + 128], linewidth=width, label=f"p = {start}")
left.set(xlabel="distance d", ylabel="PE(p) · PE(p + d)", title="The inner product depends on distance alone")
left.legend()

print("\n| positions | blocks | final loss, by seed |\n|---|---|---|")
runs = [(scheme, 1) for scheme in ("sinusoidal", "learned", "rope", "alibi", "none")] + [("none", 4)]
for colour, (scheme, layers) in enumerate(runs):
    cfg = CFG.replace(positions=scheme, num_layers=layers, scan_layers=layers > 1)
    curves = [np.asarray(train(seed, 3e-3, 100, cfg=cfg, steps=args.steps)) for seed in range(args.seeds)]
    print(f"| {scheme} | {layers} | {listed(map(final, curves), 3)} |", flush=True)
    window = max(1, args.steps // 40)
    for seed, curve in enumerate(curves):
        smooth = np.convolve(curve, np.ones(window) / window, "valid")
        right.plot(smooth, color=f"C{colour}", linewidth=1, label=None if seed else f"{scheme} × {layers}")
right.axhline(CHANCE, color="grey", linestyle=":", label="chance")
right.set(xlabel="step", ylabel="loss", title="The copy task, one line per seed")
right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
figure.savefig(args.out / "positions.png")
