"""Under muP the best learning rate stays put as the width grows, and without it the rate falls (Yang et al., 2022)."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flags import parse
from matplotlib.figure import Figure

import jaxformer as jf
from jaxformer import plot, study, training

args = parse(__doc__, seeds=3, steps=300, widths=[16, 32, 64, 128], rates=[2.0**power for power in range(-9, -2)])
TEXT = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)  # Python's own help pages.


def text(key, batch_size, length):
    """The task of predicting each next character."""
    starts = jax.random.randint(key, (batch_size, 1), 0, len(TEXT) - length)
    rows = jnp.asarray(TEXT)[starts + jnp.arange(length + 1)].astype(jnp.int32)
    return rows[:, :-1], rows[:, 1:], jnp.ones((batch_size, length))


def config(width):
    return jf.Config(
        d_model=width, num_heads=width // 16, head_dim=16, num_layers=2, vocab_size=128, causal=True,
        norm_placement="pre", positions="rope",
    )  # fmt: skip


def run(key, rules, width, rate):
    (for_weights, for_training), cfg = jax.random.split(key), config(width)
    params, scale = jf.init_transformer(for_weights, cfg), optax.identity()
    if rules == "muP":
        base = jax.eval_shape(jf.init_transformer, key, config(min(args.widths)))
        params, cfg, scale = training.mup(params, cfg, base)
    optimizer = optax.chain(optax.adam(optax.linear_schedule(rate, 0, args.steps), b2=0.95), scale)
    _, losses = study.fit(params, cfg, text, optimizer, for_training, steps=args.steps, batch_size=16, length=32)
    return {"loss": losses[-max(1, args.steps // 10) :].mean()}


results = study.sweep(
    run, seeds=args.seeds, folder=args.out / "mup", rules=["standard", "muP"], width=args.widths, rate=args.rates
)
print(results)
figure = Figure(figsize=(11, 4), layout="constrained")
for rules, half in zip(["standard", "muP"], figure.subfigures(1, 2), strict=True):
    plot.sweep([row for row in results.rows if row["rules"] == rules], x="rate", y="loss", figure=half)
    half.suptitle(rules)
figure.savefig(args.out / "mup.png")
