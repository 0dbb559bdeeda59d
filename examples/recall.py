"""Multi-query associative recall against the size of the state (Arora et al., 2023 and 2024)."""

import jax
import optax
from flags import parse

import jaxformer as jf
from jaxformer import plot, study, training

args = parse(__doc__, seeds=3, steps=3000, rates=[0.01], sizes=[2, 4, 8, 16])
LENGTH, task = 32, study.recall(vocab_size=64, pairs=8)
BASE = jf.Config(
    d_model=32, num_heads=2, vocab_size=task.vocab_size, causal=True, norm_placement="pre", norm="rms",
    positions="none", use_bias=False,
)  # fmt: skip
RECURRENT = {
    "gated delta": lambda key, size: jf.init_gated_delta(key, BASE, key_dim=size, taps=2),
    "Mamba-2": lambda key, size: jf.init_mamba2(key, BASE, heads=2, state_dim=size, taps=2),
}


def build(key, mixer, size):
    """One mixer and no FFN. A short convolution joins each value to its key. A recurrent mixer has its own."""
    for_model, for_mixer = jax.random.split(key)
    cfg = (
        BASE if mixer in RECURRENT else BASE.replace(num_layers=2, layer_pattern=({"mixer": "conv"}, {"window": size}))
    )
    params = jf.init_transformer(for_model, cfg)
    if mixer in RECURRENT:
        params = jf.modify(params, "stack.blocks.0.attention", lambda _: RECURRENT[mixer](for_mixer, size))
    return jf.modify(params, "stack.blocks.*", lambda block: block.replace(ffn=None, ffn_norm=None)), cfg


def run(key, mixer, size, rate):
    for_weights, for_training, for_test = jax.random.split(key, 3)
    params, cfg = build(for_weights, mixer, size)
    shape = optax.warmup_cosine_decay_schedule(0, 1, args.steps // 10, args.steps)
    optimizer = optax.adamw(lambda step: rate * shape(step), b2=0.98, weight_decay=0.1, mask=training.weight_decay_mask)
    params, _ = study.fit(params, cfg, task, optimizer, for_training, steps=args.steps, batch_size=32, length=LENGTH)
    return {
        "state_bytes": jf.cost(params, cfg, length=LENGTH).state_bytes,
        "accuracy": study.accuracy(params, cfg, task, for_test, length=LENGTH),
    }


rows = []
for mixers, sizes in [(["attention"], [LENGTH]), (["gated delta", "Mamba-2", "window"], args.sizes)]:
    results = study.sweep(run, seeds=args.seeds, folder=args.out / "recall", mixer=mixers, size=sizes, rate=args.rates)
    print(results)
    rows += results.rows
plot.sweep(rows, x="state_bytes", y="accuracy", by=["mixer", "rate"]).savefig(args.out / "recall.png")
