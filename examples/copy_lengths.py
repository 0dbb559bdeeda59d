"""How long a sequence each mixer learns to copy: attention, the gated delta rule and a hybrid, all of one size.

Attention keeps every token, while a recurrent layer has a state of fixed size (Jelassi et al., 2024).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from experiment import BATCH, CFG, SYMBOLS, listed, parse
from matplotlib.figure import Figure

import jaxformer as jf
from jaxformer import training

TEST_SEQUENCES = 500
BASE = CFG.replace(num_layers=2, norm_placement="pre", max_len=None)
ATTENTION = {}
RECURRENT = {"mixer": "gated_delta", "d_ff": 102}  # Its mixer has more weights, so its FFN has fewer than the 128.
MODELS = {"attention": (ATTENTION,), "gated delta": (RECURRENT,), "hybrid": (RECURRENT, ATTENTION)}


def rows(key, count, length):
    symbols = jax.random.randint(key, (count, length), 0, SYMBOLS)
    return jnp.concatenate([symbols, jnp.full((count, 1), SYMBOLS), symbols], axis=1)


@functools.partial(jax.jit, static_argnames=("length", "steps"))
def accuracy(seed, cfg, length, steps):
    """Train on one length. Then the share of fresh symbols that greedy decoding copies, and that of whole sequences."""
    init_key, data_key, test_key = jax.random.split(jax.random.key(seed), 3)
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 10, steps), b2=0.98)

    def loss(params, key):
        tokens, is_copy = rows(key, BATCH, length), jnp.arange(2 * length + 1) > length
        return training.next_token_loss(jf.transformer(params, tokens, cfg), tokens, weights=is_copy)[0]

    def step(carry, key):
        params, opt_state = carry
        updates, opt_state = optimizer.update(jax.grad(loss)(params, key), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    params = jf.init_transformer(init_key, cfg)
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(data_key, steps))
    prompts = rows(test_key, TEST_SEQUENCES, length)[:, : length + 1]
    is_right = jf.generate(params, prompts, cfg, max_new_tokens=length) == prompts[:, :length]
    return jnp.stack([is_right.mean(), is_right.all(axis=1).mean()])


args = parse(__doc__, seeds=3, steps=1000, lengths=[4, 8, 16, 32, 64])
figure = Figure(figsize=(11, 4), layout="constrained")
panels = figure.subplots(1, 2, sharey=True)
print("| model | weights | length | symbols right, by seed | sequences right, by seed |\n|---|---|---|---|---|")
for colour, (name, pattern) in enumerate(MODELS.items()):
    cfg, results = BASE.replace(layer_pattern=pattern), []
    weights = sum(x.size for x in jax.tree.leaves(jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg)))
    for length in args.lengths:
        results.append(np.array([accuracy(seed, cfg, length, args.steps) for seed in range(args.seeds)]).T)
        print(f"| {name} | {weights:,} | {length} | {' | '.join(map(listed, results[-1]))} |", flush=True)
    for panel, shares in zip(panels, np.swapaxes(results, 0, 1), strict=True):
        panel.plot(args.lengths, np.median(shares, axis=1), ["-", "--", ":"][colour], color=f"C{colour}", label=name)
        panel.plot(args.lengths, shares, "ox+"[colour], color=f"C{colour}", fillstyle="none")

panels[0].axhline(1 / SYMBOLS, color="grey", linewidth=1, label="chance")
for panel, what in zip(panels, ["Symbols", "Whole sequences"], strict=True):
    panel.set_xscale("log", base=2)
    panel.set_xticks(args.lengths, map(str, args.lengths))
    panel.set(xlabel="symbols to copy", title=f"{what} copied right: each seed, and the median")
panels[0].set(ylabel="accuracy")
panels[0].legend()
figure.savefig(args.out / "copy_lengths.png")
