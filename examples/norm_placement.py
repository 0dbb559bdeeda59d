"""Post-norm, pre-norm and no residual at several depths: first gradients, and the loss with and without warm-up."""

import jax
import jax.numpy as jnp
import numpy as np
from experiment import CFG, CHANCE, copy_loss, final, listed, parse, train
from matplotlib.figure import Figure

import jaxformer as jf

RATE = 5e-3


def without_residual(params, tokens, cfg):
    """The post-norm model with each x + sublayer(x) cut down to sublayer(x)."""

    def layer(x, p):
        h = jf.layer_norm(p.attention_norm, jf.multi_head_attention(p.attention, x, cfg))
        return jf.layer_norm(p.ffn_norm, jf.feed_forward(p.ffn, h, cfg)), None

    x, _ = jax.lax.scan(layer, jf.embed(params.embedding, tokens, cfg), params.stack.blocks)
    return x @ params.head.kernel + params.head.bias


def first_gradients(seed, cfg, model):
    """The size of the gradient of each layer's last matrix, before any training."""
    init_key, data_key = jax.random.split(jax.random.key(seed))
    grads = jax.grad(copy_loss)(jf.init_transformer(init_key, cfg), data_key, cfg, model)
    return jnp.linalg.norm(grads.stack.blocks.ffn.down.kernel, axis=(1, 2))


first_gradients = jax.jit(first_gradients, static_argnames="model")
args = parse(__doc__, seeds=3, steps=300, depths=[2, 6, 12, 24])
figure = Figure(figsize=(11, 4), layout="constrained")
left, right = figure.subplots(1, 2)
stacks = {
    "post-norm": ("post", jf.transformer),
    "pre-norm": ("pre", jf.transformer),
    "no residual": ("post", without_residual),
}

print(
    "| stack | depth | gradient: first, last layer | final loss, no warm-up | final loss, warm-up |\n"
    "|---|---|---|---|---|"
)
for colour, (name, (placement, model)) in enumerate(stacks.items()):
    results = []
    for depth in args.depths:
        cfg = CFG.replace(norm_placement=placement, num_layers=depth, scan_layers=True)
        sizes = np.mean([first_gradients(seed, cfg, model) for seed in range(args.seeds)], axis=0)
        left.semilogy(np.arange(1, depth + 1), sizes, ".-", color=f"C{colour}", label=None if results else name)
        cold, warm = (
            [final(train(seed, RATE, warm_up, cfg=cfg, steps=args.steps, model=model)) for seed in range(args.seeds)]
            for warm_up in (0, args.steps // 2)
        )
        results.append((cold, warm))
        print(f"| {name} | {depth} | {sizes[0]:.2g}, {sizes[-1]:.2g} | {listed(cold)} | {listed(warm)} |", flush=True)
    for losses, style, label in zip(np.swapaxes(results, 0, 1), ("o-", "x--"), (name, f"{name}, warm-up"), strict=True):
        right.plot(args.depths, losses, style[0], color=f"C{colour}", alpha=0.5)
        right.plot(args.depths, np.median(losses, axis=1), style[1:], color=f"C{colour}", label=label)
left.set(xlabel="layer", ylabel="gradient norm of the FFN's output matrix", title="At the start, one line per depth")
left.legend()
right.axhline(CHANCE, color="grey", linestyle=":", label="chance")
right.set(xlabel="depth", xticks=args.depths, ylabel="final loss", title="Seeds, and a line through their median")
right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
figure.savefig(args.out / "norm_placement.png")
