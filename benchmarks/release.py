"""Time the stock block, decoding and training beside another checkout of jaxformer, such as the last release.

Each checkout runs in a process of its own, and the two take turns. Ratios are our time ÷ the other's.
"""

import argparse
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from timing import describe, print_header, race, ratio, timer


def cases():
    """For each name, a function and its arguments."""
    import jax

    import jaxformer as jf

    key, found = jax.random.key(0), {}
    for name, (batch, length, width, heads) in {"toy": (64, 32, 64, 4), "gpt2": (1, 1024, 768, 12)}.items():
        cfg = jf.Config(d_model=width, num_heads=heads, causal=True)
        arguments = jf.init_block(key, cfg), jax.random.normal(key, (batch, length, width)), cfg
        found[f"block, {name}, forward"] = jf.block, arguments
        found[f"block, {name}, gradient"] = jax.grad(lambda *args: (jf.block(*args) ** 2).sum(), (0, 1)), arguments
        if name == "toy":
            mask = jf.Mask(jax.numpy.arange(length) < jax.random.randint(key, (batch, 1), 1, length))

            def padded(params, x, cfg, mask):
                return (jf.block(params, x, cfg, mask=mask) ** 2).sum()

            found["block, toy, padded, gradient"] = jax.grad(padded, (0, 1)), (*arguments, mask)
            windowed = *arguments[:2], cfg.replace(window=8), mask
            found["block, toy, padded, window, gradient"] = jax.grad(padded, (0, 1)), windowed
            long = jax.random.normal(key, (4, 2048, width))
            mask = jf.Mask(jax.numpy.arange(2048) < jax.numpy.array([[2048], [1700], [1500], [900]]))
            windowed = arguments[0], long, cfg.replace(window=128), mask
            found["block, long, padded, window, gradient"] = jax.grad(padded, (0, 1)), windowed
            packed = *arguments, jf.Mask(segments=jax.numpy.sort(jax.random.randint(key, (batch, length), 0, 3)))
            found["block, toy, packed, gradient"] = jax.grad(padded, (0, 1)), packed
    for layout in ("looped", "scanned"):
        cfg = jf.Config(
            d_model=256, num_heads=4, num_layers=6, vocab_size=2000, causal=True, positions="rope",
            scan_layers=layout == "scanned",
        )  # fmt: skip
        params, tokens = jf.init_transformer(key, cfg), jax.random.randint(key, (2, 32), 0, 2000)
        found[f"decode, {layout}"] = jf.decode, (params, tokens[:, :1], cfg, jf.init_cache(cfg, 2, 256))
        found[f"generate, {layout}"] = lambda *args: jf.generate(*args, max_new_tokens=32), (params, tokens, cfg)
    return found


def eager_cases():
    """As `training_cases`, for calls outside `jit` that are so small that their cost is that of finding the program."""
    import jax
    from flax import struct

    import jaxformer as jf

    class Wrapper(struct.PyTreeNode):
        inner: jf.AttentionParams

        def __call__(self, h, *, site):
            return site.apply(self.inner, h)

    key, cfg = jax.random.key(0), jf.Config(d_model=16, num_heads=2, num_layers=4, vocab_size=10, causal=True)
    model, x, tokens = jf.init_transformer(key, cfg), jax.random.normal(key, (4, 16)), jax.numpy.arange(4)
    block, cache, q = model.stack.blocks[0], jf.init_cache(cfg, (), 8), x.reshape(4, 2, 8)
    wrapped = jf.modify(block, "attention", Wrapper)
    calls = {
        "block": lambda: jf.block(block, x, cfg),
        "block with a user's part": lambda: jf.block(wrapped, x, cfg),
        "transformer": lambda: jf.transformer(model, tokens, cfg),
        "decode": lambda: jf.decode(model, tokens, cfg, cache),
        "attention": lambda: jf.attention(q, q, q, causal=True),
    }
    return {f"eager {name}": (call, lambda call=call: jax.jit(call).trace()) for name, call in calls.items()}


def training_cases():
    """For each name, a function that takes one step as a user's loop does, and one that traces that step."""
    import jax
    import optax

    import jaxformer as jf
    from jaxformer import training

    def case(cfg, batch, length):
        key, optimizer = jax.random.key(0), optax.adamw(1e-4)
        tokens = jax.random.randint(key, (batch, length), 0, cfg.vocab_size)
        state = training.init_state(jf.init_transformer(key, cfg), optimizer, key)
        step = training.make_step(lambda params, tokens, key: training.model_loss(params, tokens, cfg), optimizer)

        def run():
            nonlocal state
            state, metrics = step(state, tokens)
            return metrics

        return run, lambda: jax.jit(step).trace(state, tokens)

    found = {}
    for name, (batch, length, width) in {"tiny": (2, 8, 16), "small": (8, 128, 128)}.items():
        for dtype in ("float32", "bfloat16"):
            cfg = jf.Config(d_model=width, num_heads=4, num_layers=2, vocab_size=256, causal=True, dtype=dtype)
            found[f"training step, {name}, {dtype}"] = case(cfg, batch, length)
    return found


def serve() -> None:
    """Answer each line [case, "run" or "trace", calls] with the seconds per call."""
    import jax

    def compiled_case(fn, args):
        program = jax.jit(fn).lower(*args).compile()
        return lambda: program(*args), lambda: jax.jit(fn).trace(*args)

    known = {name: compiled_case(*case) for name, case in cases().items()} | training_cases() | eager_cases()
    for run, _ in known.values():
        jax.block_until_ready(run())
    print(json.dumps(list(known)), flush=True)
    for line in sys.stdin:
        name, what, calls = json.loads(line)
        run, trace = known[name]
        if what == "run":
            seconds = timer(lambda run=run: jax.block_until_ready(run()))(calls)
        else:
            jax.clear_caches()
            gc.collect()  # Otherwise what was just dropped is collected while tracing.
            start = time.perf_counter()
            trace()
            seconds = time.perf_counter() - start
        print(json.dumps(seconds), flush=True)


class Checkout:
    def __init__(self, folder: Path) -> None:
        if not (folder / "jaxformer").is_dir():
            sys.exit(f"{folder} is not a checkout of jaxformer")
        command, env = [sys.executable, __file__, "--serve"], os.environ | {"PYTHONPATH": str(folder.resolve())}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.cases = json.loads(self.process.stdout.readline())

    def timer(self, name: str, what: str):
        def run(calls: int) -> float:
            print(json.dumps([name, what, calls]), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("--only", default="", help="time only the cases whose names match this pattern")
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()
    checkouts = {"jaxformer": Checkout(Path(__file__).parent.parent), "other": Checkout(args.other)}
    print(describe(), end="\n\n")
    print_header("case", "run, ms", "÷ other", "trace, ms", "÷ other")
    rows = {name: [name] for name in checkouts["other"].cases if re.search(args.only, name)}
    for what in ("run", "trace"):  # Tracing clears JAX's caches, so every run comes first.
        for name, cells in rows.items():
            times = race({who: checkout.timer(name, what) for who, checkout in checkouts.items()}, args.rounds)
            cells += [f"{statistics.median(times['jaxformer']) * 1e3:.3f}", f"{1 / ratio(times, ['other']):.3f}"]
    for cells in rows.values():
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
