"""Train a Transformer to copy: it reads random symbols and a separator, and must then repeat the symbols.

The residual path alone cannot do this. Each output has to attend to the symbol a fixed distance back, which takes
both attention and positions. With --mixer, another part takes attention's place.
"""

import argparse
import importlib.util
import itertools
import json
import math
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from jax import Array
from tqdm import tqdm

import jaxformer as jf
from jaxformer import training

SYMBOLS = 16  # Ids 0 to 15. The separator is id 16.
MIXERS = ["attention", "latent", "gated_delta", "mamba2", "conv"]
TRAINING, VALIDATION, TEST = range(3)  # Separate streams of data.
BATCH, WARM_UP, TEST_SEQUENCES, SOLVED_LOSS = 32, 30, 1000, 4e-4
TOKENS_AT_ONCE, LAYERS_DRAWN = 2**16, 4  # They bound the memory that evaluation and the picture take.


def copy_task(seed: tuple[int, ...], count: int, length: int) -> np.ndarray:
    """Rows of symbols, the separator and the same symbols. A resumed run gets the same rows from the same `seed`."""
    symbols = np.random.default_rng(seed).integers(0, SYMBOLS, (count, length))
    return np.concatenate([symbols, np.full((count, 1), SYMBOLS), symbols], axis=1)


def keep_earlier_results(out: epath.Path, resume: bool) -> None:
    """A new run renames `model.safetensors` to `model.1.safetensors`, as `checkpoints` becomes `checkpoints.1`."""
    if resume and any(out.glob("checkpoints/[0-9]*")):
        return
    results = [out / name for name in ("model.safetensors", "metrics.json", "training.png") if (out / name).exists()]
    for number in itertools.count(1):
        renamed = [out / f"{path.stem}.{number}{path.suffix}" for path in results]
        if not any(path.exists() for path in (*renamed, out / f"checkpoints.{number}")):
            break
    for path, new in zip(results, renamed, strict=True):
        path.rename(new)


def train(args: argparse.Namespace, cfg: jf.Config) -> tuple[training.TrainState, dict[int, float]]:
    """The final state, and the loss at each step that this call took."""

    def loss_fn(params: jf.TransformerParams, tokens: Array, _key: Array | None = None) -> tuple[Array, Array]:
        is_copy = jnp.arange(tokens.shape[1]) > args.length
        return training.next_token_loss(jf.transformer(params, tokens, cfg), tokens, weights=is_copy)

    def schedule(step: Any) -> Array:
        return args.learning_rate * jnp.minimum((step + 1) / WARM_UP, (WARM_UP / (step + 1)) ** 0.5)

    optimizer, key = optax.adam(schedule), jax.random.key(args.seed)
    state = training.init_state(jf.init_transformer(key, cfg), optimizer, key)
    step, losses = training.make_step(loss_fn, optimizer), {}

    def solved(params: jf.TransformerParams) -> bool:
        held_out = (copy_task((args.seed, VALIDATION, i), BATCH, args.length) for i in range(16))
        return bool(np.mean([jax.jit(loss_fn)(params, tokens)[0] for tokens in held_out]) < SOLVED_LOSS)

    settings = {name: getattr(args, name) for name in ("seed", "length", "learning_rate")}
    with training.Checkpoints(args.out / "checkpoints", cfg, resume=args.resume, settings=settings) as checkpoints:
        state = checkpoints.restore(state)
        with tqdm(range(int(state.step), args.steps), initial=int(state.step), total=args.steps, unit="step") as bar:
            for index in bar:
                if index and index % 50 == 0 and solved(state.params):
                    break
                state, metrics = step(state, copy_task((args.seed, TRAINING, index), BATCH, args.length))
                if not metrics["finite"]:
                    raise ValueError(
                        f"the loss or its gradient is NaN or infinite at step {index}: lower --learning-rate"
                    )
                losses[index] = float(metrics["loss"])
                bar.set_postfix(loss=f"{losses[index]:.4f}", refresh=False)
                checkpoints.update(state)
    return state, losses


def evaluate(params: jf.TransformerParams, tokens: np.ndarray, cfg: jf.Config, length: int) -> float:
    """The share of sequences that greedy decoding copies without a mistake."""
    batches = np.array_split(tokens[:, : length + 1], math.ceil(tokens.size * cfg.num_layers / TOKENS_AT_ONCE))
    copies = [row for batch in batches for row in jf.generate(params, batch, cfg, max_new_tokens=length).tolist()]
    inputs = tokens[:, :length].tolist()
    for symbols, copy in zip(inputs[:4], copies, strict=False):
        print(f"{''.join(spell(symbols))} -> {''.join(spell(copy))}  {'ok' if copy == symbols else 'wrong'}")
    return sum(copy == symbols for symbols, copy in zip(inputs, copies, strict=True)) / len(inputs)


def spell(ids: list[int]) -> list[str]:
    return ["0123456789abcdef|"[i] for i in ids]


def draw(
    path: epath.Path, params: jf.TransformerParams, tokens: np.ndarray, cfg: jf.Config, losses: dict[int, float]
) -> None:
    """The loss, above each head's attention on one sequence in those of the first layers that attend."""
    from matplotlib.figure import Figure

    from jaxformer import plot

    cfg = cfg.replace(num_layers=min(cfg.num_layers, LAYERS_DRAWN))
    params = params.replace(stack=params.stack.replace(blocks=params.stack.blocks[: cfg.num_layers]))
    layers = [layer for layer in range(cfg.num_layers) if cfg.for_layer(layer).mixer in ("attention", "latent")]
    patterns = jf.trace(jf.transformer, params, tokens, cfg, capture="pattern")[1]["pattern"] if layers else []
    figure = Figure(figsize=(15, 4 + 4 * len(layers)), layout="constrained")
    top, *rows = figure.subfigures(1 + len(layers), squeeze=False).flat
    top.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"}).semilogy(list(losses), list(losses.values()))
    for layer, row in zip(layers, rows, strict=True):
        plot.attention(patterns[layer], spell(tokens.tolist()), title=f"layer {layer}", figure=row)
    with path.open("wb") as file:
        figure.savefig(file, format="png")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="the random seed for the weights and the data")
    add("--steps", type=int, default=2000, help="the most steps to take; training stops once the task is solved")
    add("--length", type=int, default=16, help="the number of symbols to copy, up to 1024")
    add("--layers", type=int, default=1, help="the number of Transformer blocks, up to 96")
    add("--mixer", nargs="+", choices=MIXERS, default=["attention"], help="the sequence mixer, or several to alternate")
    add("--norm-placement", choices=["post", "pre"], default="post", help="normalise after or before each sublayer")
    add(
        "--positions",
        choices=["sinusoidal", "learned", "rope", "alibi", "none"],
        default="sinusoidal",
        help="the positional encoding",
    )
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="the activations' dtype")
    add("--learning-rate", type=float, default=1e-2, help="Adam's peak learning rate")
    add("--out", default="runs/toy", metavar="DIR", help="a folder or gs:// URL, for the results and checkpoints")
    add("--resume", action="store_true", help="continue from the last checkpoint in --out, if there is one")
    args = parser.parse_args(argv)
    if "://" in args.out and not args.out.startswith("gs://"):
        parser.error(f"--out must be a local folder or a gs:// URL, got {args.out}")
    args.out = epath.Path(args.out).expanduser()
    for name, least, most in [("seed", 0, 2**32 - 1), ("steps", 1, 10**9), ("length", 1, 1024), ("layers", 1, 96)]:
        if not least <= getattr(args, name) <= most:
            parser.error(f"--{name} must be from {least} to {most}, got {getattr(args, name)}")
    if len(args.mixer) > args.layers:
        parser.error(f"--mixer names {len(args.mixer)} mixers, so it needs --layers {len(args.mixer)} or more")
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive and finite, got {args.learning_rate}")
    return args


def main(argv: list[str] | None = None) -> None:
    # A run this short spends more time compiling than computing. Drop this line for a long one.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
    args = parse(argv)
    cfg = jf.Config(
        d_model=64,
        num_heads=4,
        num_layers=args.layers,
        norm_placement=args.norm_placement,
        positions=args.positions,
        mixer=args.mixer[0],
        layer_pattern=[{"mixer": mixer} for mixer in args.mixer] if len(args.mixer) > 1 else None,
        dtype=args.dtype,
        causal=True,
        vocab_size=SYMBOLS + 1,
        max_len=2 * args.length + 1,
    )
    try:
        keep_earlier_results(args.out, args.resume)
        state, losses = train(args, cfg)
        jf.save(args.out / "model.safetensors", state.params, cfg)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    tokens = copy_task((args.seed, TEST), TEST_SEQUENCES, args.length)
    exact_match = evaluate(state.params, tokens, cfg, args.length)
    metrics = {"exact_match": exact_match, "steps": int(state.step), "device": jax.devices()[0].device_kind}
    (args.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    if importlib.util.find_spec("matplotlib"):
        draw(args.out / "training.png", state.params, tokens[0], cfg, losses)
    print(f"Exact match {exact_match:.1%} on {TEST_SEQUENCES} fresh sequences after {state.step} steps. See {args.out}")
    if exact_match < 0.99:
        print("The model did not learn the task. Try more --steps, other --positions or a lower --learning-rate.")
        if not {"attention", "latent"} & set(args.mixer):
            print("Without attention, all the symbols must fit in a state of fixed size: try a shorter --length.")
        if args.layers > 1 and args.norm_placement == "post":
            print("A deep post-norm stack is hard to train at this rate: try pre-norm, with --norm-placement pre.")


if __name__ == "__main__":
    main()
