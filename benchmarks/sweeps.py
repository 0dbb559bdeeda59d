"""Time a sweep's training steps beside a Python loop of `make_step`, and beside PyTorch, eager and compiled.

All train the same model of two post-norm layers with Adam, on the copy task. Ratios are the other's time ÷ the sweep's.
The loops get their batches ready-made, while the sweep's time includes making its own, and its weights.
"""

import argparse
import contextlib
import io
import os
import statistics
import tempfile
import time

import jax
import numpy as np
import optax
from timing import check, describe, print_header, ratio

import jaxformer as jf
from jaxformer import study, training

TASK, RATE, KEY = study.copy(), 1e-3, jax.random.key(0)
COMPILED_AT = []


def note_compilation(event, seconds, **_):
    if event.endswith("backend_compile_duration"):
        COMPILED_AT.append(time.perf_counter())


def time_sweep(cfg, batch_size, length, steps):
    """The seconds for each step of one run, from when the program is compiled, and the seconds until then."""

    def run(key, rate):
        params = jf.init_transformer(key, cfg)
        _, losses = study.fit(
            params, cfg, TASK, optax.adam(rate), key, steps=steps, batch_size=batch_size, length=length
        )
        return {"loss": losses}

    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        rows = study.sweep(run, seeds=os.cpu_count(), rate=[RATE, 2 * RATE]).rows
    assert all(np.isfinite(row["loss"]).all() for row in rows)
    return (time.perf_counter() - COMPILED_AT[-1]) / (len(rows) * steps), COMPILED_AT[-1] - start


def jax_step(params, cfg, batch):
    def loss_fn(params, batch, key):
        tokens, targets, weights = batch
        losses = optax.softmax_cross_entropy_with_integer_labels(jf.transformer(params, tokens, cfg), targets)
        return (losses * weights).sum() / weights.sum()

    optimizer = optax.adam(RATE)
    step, state = training.make_step(loss_fn, optimizer), training.init_state(params, optimizer, KEY)

    def one_step():
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return one_step


def torch_step(params, cfg, batch, is_compiled):
    import torch

    def tensor(x):
        return torch.tensor(np.asarray(x))

    width, (tokens, targets, weights) = cfg.d_model, map(tensor, batch)
    layers = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in params.stack.blocks]
    for layer, block in zip(layers, params.stack.blocks, strict=True):
        layer.load_state_dict({name: tensor(x) for name, x in jf.to_torch_state(block, cfg).items()})
    ends = [params.embedding.tokens, params.head.kernel, params.head.bias]
    table, kernel, bias = ends = [tensor(x).requires_grad_() for x in ends]
    positions = tensor(jf.sinusoidal_encoding(np.arange(tokens.shape[1]), width))
    mask, targets = torch.nn.Transformer.generate_square_subsequent_mask(tokens.shape[1]), targets.long().ravel()
    optimizer = torch.optim.Adam([*ends, *torch.nn.ModuleList(layers).parameters()], RATE, fused=True)

    def loss_fn():
        x = torch.nn.functional.embedding(tokens, table) + positions
        for layer in layers:
            x = layer(x, mask, is_causal=True)
        losses = torch.nn.functional.cross_entropy((x @ kernel + bias).flatten(0, 1), targets, reduction="none")
        return (losses * weights.ravel()).sum() / weights.sum()

    forward = torch.compile(loss_fn, dynamic=False) if is_compiled else loss_fn

    def one_step():
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step()
        return loss.detach()

    return one_step


def time_loop(step, steps):
    time.sleep(0.05)  # Lets the last contender's threads stop spinning.
    start = time.perf_counter()
    float([step() for _ in range(steps)][-1])
    return (time.perf_counter() - start) / steps


def measure(shape, args):
    batch_size, length, width = map(int, shape.split(","))
    cfg = jf.Config(d_model=width, num_heads=4, num_layers=2, vocab_size=TASK.vocab_size, causal=True)
    model = jf.init_transformer(KEY, cfg), cfg, TASK(KEY, batch_size, length)
    loops = {"loop": jax_step(*model)} | {kind: torch_step(*model, kind == "compiled") for kind in args.torch}
    first_losses, compile_seconds = {}, {}
    for name, step in loops.items():
        start = time.perf_counter()
        first_losses[name] = [[float(step()) for _ in range(3)]]
        compile_seconds[name] = time.perf_counter() - start
        check(name, first_losses[name], first_losses["loop"], 1e-3)

    steps, times = max(2, round(args.seconds / time_loop(loops["loop"], 5))), {name: [] for name in ["sweep", *loops]}
    for _ in range(args.rounds):
        seconds, waited = time_sweep(cfg, batch_size, length, steps)
        times["sweep"].append(seconds)
        compile_seconds.setdefault("sweep", waited)  # Later rounds find the program in the compilation cache.
        for name, step in loops.items():
            times[name].append(time_loop(step, steps))
    ratios = [f"{ratio(times, [name], 'sweep'):.2f}" for name in loops]
    waits = " / ".join(f"{compile_seconds[name]:.0f}" for name in times)
    print("|", " | ".join([shape, f"{statistics.median(times['sweep']) * 1e3:.1f}", *ratios, waits]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", default=["32,32,32", "64,64,64", "64,64,128"], metavar="BATCH,LENGTH,WIDTH"
    )
    parser.add_argument("--torch", nargs="*", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="that a loop takes in each round")
    args = parser.parse_args()
    jax.monitoring.register_event_duration_secs_listener(note_compilation)
    print(describe(*["torch"] * bool(args.torch)), "\n")
    print_header("shape", "ms a step", "make_step", *(f"PyTorch, {kind}" for kind in args.torch), "compile, s")
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", folder)
        for shape in args.shapes:
            measure(shape, args)


if __name__ == "__main__":
    main()
