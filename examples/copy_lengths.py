"""How long a sequence each mixer learns to copy: attention, the gated delta rule and a hybrid, all of one size.

Attention keeps every token, while a recurrent layer has a state of fixed size (Jelassi et al., 2024).
"""

import jax
import optax
from flags import parse

import jaxformer as jf
from jaxformer import plot, study

args, task = parse(__doc__, seeds=3, steps=1000, symbols=[8, 16, 32]), study.copy(symbols=16)
BASE = jf.Config(d_model=32, num_heads=4, num_layers=2, causal=True, vocab_size=task.vocab_size, norm_placement="pre")
ATTENTION = {}
RECURRENT = {"mixer": "gated_delta", "d_ff": 102}  # Its mixer has more weights, so its FFN has fewer than the 128.
MODELS = {"attention": (ATTENTION,), "gated delta": (RECURRENT,), "hybrid": (RECURRENT, ATTENTION)}


def run(key, model, symbols):
    (for_weights, for_training, for_test), length = jax.random.split(key, 3), 2 * symbols
    cfg = BASE.replace(layer_pattern=MODELS[model])
    params = jf.init_transformer(for_weights, cfg)
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, args.steps // 10, args.steps), b2=0.98)
    params, _ = study.fit(params, cfg, task, optimizer, for_training, steps=args.steps, batch_size=16, length=length)
    accuracy = study.accuracy(params, cfg, task, for_test, length=length, count=512)
    return {"weights": jf.cost(params, cfg, length=length).params, "accuracy": accuracy}


results = study.sweep(run, seeds=args.seeds, folder=args.out / "copy_lengths", model=list(MODELS), symbols=args.symbols)
print(results)
plot.sweep(results, x="symbols", y="accuracy").savefig(args.out / "copy_lengths.png")
