"""Parity past the trained length needs negative eigenvalues (Grazzi et al., 2025), at matched parameters."""

import jax
import optax
from flags import parse

import jaxformer as jf
from jaxformer import plot, study

args = parse(__doc__, seeds=3, steps=2000, rates=[0.003, 0.01], lengths=[16, 64, 256])
TRAINED_LENGTH, task = 16, study.parity()
BASE = jf.Config(d_model=32, num_heads=2, num_layers=2, vocab_size=2, causal=True, norm_placement="pre", norm="rms")
MODELS = {
    "attention": BASE.replace(positions="rope"),
    "Mamba-2": BASE.replace(positions="none", mixer="mamba2"),
    "gated delta": BASE.replace(positions="none", mixer="gated_delta"),
    "beta up to 2": BASE.replace(positions="none", mixer="gated_delta"),
}


def weights(cfg):
    return jf.cost(jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg), cfg, length=1).params


def matched(cfg):
    """With the FFN that gives it as many weights as attention has."""
    of_one_unit = weights(cfg.replace(d_ff=2)) - weights(cfg.replace(d_ff=1))
    return cfg.replace(d_ff=cfg.ffn_size + round((weights(BASE) - weights(cfg)) / of_one_unit))


def last_quarter(key, batch_size, length):
    tokens, targets, weights = task(key, batch_size, length)
    return tokens, targets, weights.at[:, : 3 * length // 4].set(0)


def run(key, model, rate):
    (for_weights, for_training, for_test), cfg = jax.random.split(key, 3), matched(MODELS[model])
    params = jf.init_transformer(for_weights, cfg)
    if model == "beta up to 2":
        params = jf.modify(params, "stack.blocks.*.attention", lambda mixer: mixer.replace(max_beta=2.0))
    shape = optax.warmup_cosine_decay_schedule(0, 1, args.steps // 10, args.steps)
    optimizer = optax.adam(lambda step: rate * shape(step), b2=0.98)
    params, _ = study.fit(
        params, cfg, task, optimizer, for_training, steps=args.steps, batch_size=32, length=TRAINED_LENGTH
    )
    shares = {n: study.accuracy(params, cfg, last_quarter, for_test, length=n, count=256) for n in args.lengths}
    return {f"accuracy at {n}": share for n, share in shares.items()}


results = study.sweep(run, seeds=args.seeds, folder=args.out / "parity", model=list(MODELS), rate=args.rates)
print("Weights:", {model: weights(matched(cfg)) for model, cfg in MODELS.items()})
print(results)
by_length = [{"length": n, **row, "accuracy": row[f"accuracy at {n}"]} for row in results.rows for n in args.lengths]
plot.sweep(by_length, x="length", y="accuracy").savefig(args.out / "parity.png")
