"""What the experiments share: their flags, a small copy task, and a training run that is one pure function."""

import argparse

import jax
import jax.numpy as jnp
import optax
from etils import epath

import jaxformer as jf
from jaxformer import training

SYMBOLS, LENGTH, BATCH = 16, 6, 16
CHANCE = 2.7726  # log(SYMBOLS)
CFG = jf.Config(d_model=32, num_heads=4, causal=True, vocab_size=SYMBOLS + 1, max_len=2 * LENGTH + 1)


def parse(description: str, **defaults: int | list[int]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, default in defaults.items():
        parser.add_argument(
            f"--{name}", type=int, default=default, nargs="+" if isinstance(default, list) else None, help=name
        )
    parser.add_argument("--out", default="runs/experiments", help="the folder for the figure")
    args = parser.parse_args()
    if min(jax.tree.leaves([getattr(args, name) for name in defaults])) < 1:
        parser.error(f"--{', --'.join(defaults)} must be at least 1")
    if "://" in args.out:
        parser.error(f"--out must be a local folder, got {args.out}")
    args.out = epath.Path(args.out).expanduser()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def copy_loss(params, key, cfg, model=jf.transformer):
    """The loss on the second half of fresh rows: symbols, separator, the same symbols."""
    symbols = jax.random.randint(key, (BATCH, LENGTH), 0, SYMBOLS)
    tokens = jnp.concatenate([symbols, jnp.full((BATCH, 1), SYMBOLS), symbols], axis=1)
    return training.next_token_loss(model(params, tokens, cfg), tokens, weights=jnp.arange(2 * LENGTH + 1) > LENGTH)[0]


def train(seed, rate, warm_up, *, cfg, steps, model=jf.transformer):
    """The loss at each step of Adam. The first three arguments may be traced, and so vmapped."""
    init_key, data_key = jax.random.split(jax.random.key(seed))
    optimizer = optax.adam(lambda step: rate * jnp.minimum(1, (step + 1) / (warm_up + 1)), b2=0.98)

    def step(carry, key):
        params, opt_state = carry
        loss, grads = jax.value_and_grad(copy_loss)(params, key, cfg, model)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), loss

    params = jf.init_transformer(init_key, cfg)
    return jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(data_key, steps))[1]


train = jax.jit(train, static_argnames=("steps", "model"))


def final(losses) -> float:
    """The mean over a run's last tenth."""
    return float(losses[-max(1, len(losses) // 10) :].mean())


def listed(values, digits: int = 2) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values)
