"""What positions are for: attention alone is blind to order, and five schemes try to mend that on the copy task."""

import jax
import numpy as np
import optax
from flags import parse
from matplotlib.figure import Figure

import jaxformer as jf
from jaxformer import plot, study

args, task = parse(__doc__, seeds=3, steps=2000), study.copy(symbols=16)
BASE = jf.Config(d_model=32, num_heads=4, causal=True, vocab_size=task.vocab_size, max_len=12)
MODELS = {scheme: BASE.replace(positions=scheme) for scheme in ("sinusoidal", "learned", "rope", "alibi", "none")}
MODELS["none × 4"] = BASE.replace(positions="none", num_layers=4, scan_layers=True)

cfg = BASE.replace(causal=False)
params, x = jf.init_block(jax.random.key(0), cfg), np.random.default_rng(0).normal(size=(10, cfg.d_model))
order, sinusoids = np.random.default_rng(1).permutation(10), jf.sinusoidal_encoding(np.arange(10), cfg.d_model)
for name, added in [("without positions", 0), ("with sinusoids", sinusoids)]:
    change = np.abs(jf.block(params, x[order] + added, cfg) - jf.block(params, x + added, cfg)[order]).max()
    print(f"Shuffling the tokens changes a token's output by up to {change:.1e} {name}")

encoding = np.asarray(jf.sinusoidal_encoding(np.arange(512), 64))
products = encoding @ encoding.T
print(f"Inner products at one distance differ by at most {max(np.ptp(products.diagonal(d)) for d in range(512)):.1e}")


def run(key, positions):
    (for_weights, for_training), cfg = jax.random.split(key), MODELS[positions]
    params, optimizer = jf.init_transformer(for_weights, cfg), optax.adam(optax.linear_schedule(0, 3e-3, 100), b2=0.98)
    _, losses = study.fit(params, cfg, task, optimizer, for_training, steps=args.steps, batch_size=16, length=12)
    return {"loss": losses[-max(1, args.steps // 10) :].mean()}


results = study.sweep(run, seeds=args.seeds, folder=args.out / "positions", positions=list(MODELS))
print(results)

figure = Figure(figsize=(11, 4), layout="constrained")
left, right = figure.subfigures(1, 2)
panel = left.subplots(subplot_kw={"xlabel": "distance d", "ylabel": "PE(p) · PE(p + d)"})
for start, width in [(0, 6), (100, 3), (300, 1)]:
    panel.plot(products[start, start : start + 128], linewidth=width, label=f"p = {start}")
panel.legend()
plot.sweep(results, x="positions", y="loss", figure=right)
figure.savefig(args.out / "positions.png")
