"""Find distilgpt2's induction heads (Olsson et al., 2022) by their pattern, and confirm them by ablation.

On random tokens that are then repeated, such a head attends from each token to the one that followed it last time.
Needs the `hub` and `plot` extras.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flags import parse
from matplotlib.figure import Figure

import jaxformer as jf
from jaxformer import training

THRESHOLD = 0.4

args = parse(__doc__, seeds=3, length=32, batch=4, controls=5)
params, cfg = jf.from_pretrained("distilbert/distilgpt2")
repeats = np.arange(args.length + 1, 2 * args.length + 1)


def repeated(seed):
    first = np.random.default_rng(seed).integers(1000, 20_000, (args.batch, args.length))
    return np.concatenate([np.full((args.batch, 1), 50256), first, first], axis=1)  # 50256 starts a text.


@jax.jit
def loss_on_repeat(params, tokens, ablated):
    """The loss on the repeated half, with the heads in `ablated` [layers, heads] set to zero."""
    edit = {"z": lambda z, layer: jnp.where(ablated[layer][:, None], 0, z)}
    logits, _ = jf.trace(jf.transformer, params, tokens, cfg, edit=edit)
    return training.next_token_loss(logits, tokens, weights=jnp.arange(tokens.shape[1]) > args.length + 1)[0]


pattern = jf.trace(jf.encode, params, repeated(0), cfg, capture=["pattern"])[1]["pattern"]
scores = np.asarray(pattern)[..., repeats, repeats - args.length + 1].mean(axis=(1, 3))
found = scores > THRESHOLD
print(
    "Induction heads:", ", ".join(f"{layer}.{head} ({scores[layer, head]:.2f})" for layer, head in np.argwhere(found))
)

losses = {"none": [], "the induction heads": [], "as many other heads, in the same layers": []}
for seed in range(1, args.seeds + 1):  # Fresh tokens, not those that the heads were chosen on.
    rng = np.random.default_rng(seed)
    ranks = np.where(found, np.inf, rng.random((args.controls, *found.shape))).argsort().argsort()
    for runs, choices in zip(losses.values(), ([0 * found], [found], ranks < found.sum(1, keepdims=True)), strict=True):
        runs.append(np.mean([loss_on_repeat(params, repeated(seed), choice.astype(bool)) for choice in choices]))
print("\n| ablated | loss on the repeat, by seed |\n|---|---|")
for name, runs in losses.items():
    print(f"| {name} | {', '.join(f'{loss:.2f}' for loss in runs)} |")

figure = Figure(figsize=(11, 3.6), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=[3, 2])
figure.colorbar(left.imshow(scores, cmap="Blues", vmin=0, vmax=1), label="weight on the token that came next")
left.set(xlabel="head", ylabel="layer", title="Induction score")
layer, head = np.unravel_index(scores.argmax(), scores.shape)
right.imshow(pattern[layer, 0, head], cmap="Blues", vmin=0, vmax=1)
right.set(xlabel="key", ylabel="query", title=f"Head {layer}.{head} on one sequence")
figure.savefig(args.out / "induction_heads.png")
