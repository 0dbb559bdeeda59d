"""The coordinate check on every built-in mixer, with and without muP, as the heads grow in number or in width."""

import functools

import jax
import optax
from flags import parse
from matplotlib.figure import Figure

import jaxformer as jf
from jaxformer import plot, study, training

args, key = parse(__doc__, widths=[64, 512]), jax.random.key(0)
tokens = jax.random.randint(key, (8, 32), 0, 64)


def build(width, mixer, grows, with_mup):
    def config(width):
        heads = {"num_heads": width // 16, "head_dim": 16} if grows == "more heads" else {"num_heads": 4}
        return jf.Config(d_model=width, **heads, mixer=mixer, vocab_size=64, causal=True, norm_placement="pre")

    params, cfg, scale = jf.init_transformer(key, config(width)), config(width), optax.identity()
    if with_mup:
        small = config(min(args.widths))
        params, cfg, scale = training.mup(params, cfg, jax.eval_shape(jf.init_transformer, key, small), base_cfg=small)
    return params, cfg, optax.chain(optax.adam(3e-3), scale)


CASES = {"standard": ("more heads", False), "muP": ("more heads", True), "muP, wider heads": ("wider heads", True)}
figure, reports = Figure(figsize=(11, 3.5), layout="constrained"), {}
print("The steepest slope, and the first activation at fault\n\n| mixer |", " | ".join(CASES), "|\n|---|---|---|---|")
for mixer in ("attention", "latent", "gated_delta", "mamba2", "conv"):
    cells = []
    for name, (grows, with_mup) in CASES.items():
        of_width = functools.partial(build, mixer=mixer, grows=grows, with_mup=with_mup)
        reports[mixer, name] = report = study.coordinate_check(of_width, tokens, args.widths)
        steepest = max((growth.slope for growth in report.results.values()), key=abs)
        cells.append(f"{steepest:+.2f}, {report.first_fault or 'ok'}")
    print("|", " | ".join([mixer, *cells]), "|", flush=True)
for name, half in zip(["standard", "muP"], figure.subfigures(1, 2), strict=True):
    plot.sweep(reports["attention", name], x="size", y="change", figure=half)
    half.suptitle(name)
figure.savefig(args.out / "coordinates.png")
