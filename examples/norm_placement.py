"""Post-norm, pre-norm and no residual at several depths: first gradients, and the loss with and without warm-up."""

import jax
import jax.numpy as jnp
import optax
from flags import parse

import jaxformer as jf
from jaxformer import plot, study

args, task = parse(__doc__, seeds=3, steps=300, depths=[2, 6, 24]), study.copy(symbols=16)
BASE = jf.Config(d_model=32, num_heads=4, causal=True, vocab_size=task.vocab_size, scan_layers=True)


class WithoutResidual(jf.Part):
    """A post-norm block with each x + sublayer(x) cut down to sublayer(x)."""

    block: jf.BlockParams

    def __call__(self, x, *, site):
        h = site.apply(self.block.attention_norm, site.apply(self.block.attention, x))
        return site.apply(self.block.ffn_norm, site.apply(self.block.ffn, h))


def first_gradients(params, cfg, key):
    """The size of the gradient of each layer's last matrix. One step of SGD at a rate of 1 moves it by just that."""
    moved, _ = study.fit(params, cfg, task, optax.sgd(1.0), key, steps=1, batch_size=16, length=12)
    blocks = jax.tree.map(jnp.subtract, params.stack.blocks, moved.stack.blocks)
    return jnp.linalg.norm(getattr(blocks, "block", blocks).ffn.down.kernel, axis=(1, 2))


def run(key, stack, depth, warm_up):
    for_weights, for_training = jax.random.split(key)
    cfg = BASE.replace(num_layers=depth, norm_placement="pre" if stack == "pre-norm" else "post")
    params = jf.init_transformer(for_weights, cfg)
    if stack == "no residual":
        params = jf.modify(params, "stack.blocks", WithoutResidual)
    optimizer = optax.adam(lambda step: 5e-3 * jnp.minimum(1, (step + 1) / (warm_up * args.steps + 1)), b2=0.98)
    _, losses = study.fit(params, cfg, task, optimizer, for_training, steps=args.steps, batch_size=16, length=12)
    sizes = first_gradients(params, cfg, for_training)
    return {"loss": losses[-max(1, args.steps // 10) :].mean(), "first gradient": sizes[0], "last gradient": sizes[-1]}


stacks, folder = ["post-norm", "pre-norm", "no residual"], args.out / "norm_placement"
results = study.sweep(run, seeds=args.seeds, folder=folder, stack=stacks, depth=args.depths, warm_up=[0.0, 0.5])
print(results)
plot.sweep(results, x="depth", y="loss").savefig(args.out / "norm_placement.png")
