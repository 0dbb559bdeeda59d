"""Why LayerNorm: with BatchNorm, a sequence's output depends on the rest of its batch and on the padding."""

import jax
import jax.numpy as jnp
import numpy as np
from flags import parse
from matplotlib.figure import Figure

import jaxformer as jf

CFG = jf.Config(d_model=32, num_heads=4, causal=True)
LENGTH = 12


def batch_norm(params, x, valid=None):
    """Training-mode BatchNorm: each feature is normalised over all tokens of the batch, or over the `valid` ones."""
    where = None if valid is None else valid[..., None]
    mean, var = x.mean((0, 1), where=where), x.var((0, 1), where=where)
    return (x - mean) / jnp.sqrt(var + 1e-5) * params.scale + params.bias


NORMS = {
    "LayerNorm": lambda params, x, valid: jf.layer_norm(params, x),
    "BatchNorm": lambda params, x, valid: batch_norm(params, x),
    "BatchNorm over real tokens": batch_norm,
}


def custom_block(params, x, valid, norm):
    """A post-norm block from the public parts. `residual` with no norm of its own just adds."""
    mask = jf.Mask(valid=valid)
    h = jf.residual(None, x, lambda h: jf.multi_head_attention(params.attention, h, CFG, mask=mask), CFG, mask=mask)
    h = norm(params.attention_norm, h, valid)
    return norm(
        params.ffn_norm, jf.residual(None, h, lambda h: jf.feed_forward(params.ffn, h, CFG), CFG, mask=mask), valid
    )


def changes(key, norm):
    """How far the first sequence's output moves, relative to its size, when something else changes."""
    params, (x, others) = (
        jf.init_block(key, CFG),
        jax.random.normal(jax.random.fold_in(key, 1), (2, 4, LENGTH, CFG.d_model)),
    )

    def first(x):
        return custom_block(params, x, jnp.tile(jnp.arange(x.shape[1]) < LENGTH, (4, 1)), norm)[0, :LENGTH]

    moved = [first(others.at[0].set(x[0])), first(jnp.pad(x, ((0, 0), (0, LENGTH), (0, 0))))]
    return jnp.array([jnp.linalg.norm(y - first(x)) / jnp.linalg.norm(first(x)) for y in moved])


args = parse(__doc__, seeds=5)
figure = Figure(figsize=(9, 2.6), layout="constrained")
panels, titles = (
    figure.subplots(1, 2, sharex=True, sharey=True),
    ["other sequences replaced", "padded to twice the length"],
)
print(f"| norm | {' | '.join(titles)} |\n|---|---|---|")
for name, norm in NORMS.items():
    results = np.array([jax.jit(changes, static_argnums=1)(jax.random.key(seed), norm) for seed in range(args.seeds)]).T
    print(f"| {name} | {' | '.join(f'{row.min():.2g} to {row.max():.2g}' for row in results)} |")
    for panel, title, row in zip(panels, titles, results, strict=True):
        panel.plot(row, [name] * len(row), "o", alpha=0.6)
        panel.set(title=title, xlabel="relative change of the first sequence's output")
figure.savefig(args.out / "batch_norm.png")
