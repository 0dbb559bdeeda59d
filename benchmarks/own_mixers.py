"""What the examples' mixers cost beside attention, in one layer of width 128 with two heads and no FFN.

It times the gradient for one sequence, and one decoding step at the end of that sequence. Scratch is the memory that
XLA reserves for the gradient, beside its inputs and results.
"""

import argparse
import importlib
import statistics
import sys
from pathlib import Path

import jax
import numpy as np
from timing import describe, print_header, race, timer

import jaxformer as jf

EXAMPLES = ["sparse_attention", "stick_breaking", "compressed_keys", "rg_lru", "gru_mixer", "delta_product", "rwkv7"]
CFG = jf.Config(
    d_model=128, num_heads=2, num_layers=1, vocab_size=2, causal=True, positions="none", norm_placement="pre"
)


def costs(init, length):
    """What runs the gradient, what runs a step, and the bytes of scratch and of the cache."""
    stack = jf.modify(init(jax.random.key(0), CFG).stack, "blocks.0.ffn", lambda _: None)
    x = jax.device_put(np.random.default_rng(0).standard_normal((1, length, CFG.d_model), np.float32))
    gradient = jax.jit(jax.grad(lambda stack, x: jax.numpy.sin(jf.stack(stack, x, CFG)).sum(), (0, 1)))
    gradient = gradient.lower(stack, x).compile()

    cache = jf.init_cache(CFG, 1, length, params=stack)
    cache_bytes, last, nearly_full = (
        sum(x.nbytes for x in jax.tree.leaves(cache.layers)),
        x[:, -1:],
        np.int32([length - 1]),
    )

    def step(stack, x, cache):  # A step's time does not depend on what the cache holds.
        return jf.decode_stack(stack, x, CFG, cache.replace(length=nearly_full))

    step = jax.jit(step, donate_argnums=2)

    def run_step():
        nonlocal cache
        _, cache = jax.block_until_ready(step(stack, last, cache))

    scratch = gradient.memory_analysis().temp_size_in_bytes
    return lambda: jax.block_until_ready(gradient(stack, x)), run_step, scratch, cache_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[2048, 16_384])
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    inits = {"attention": jf.init_transformer} | {name: importlib.import_module(name).init for name in args.examples}

    print(f"{describe()}; float32\n")
    print_header("mixer", "length", "gradient, ms", "÷ attention's", "scratch, MB", "step, ms", "cache, kB")
    for length in args.lengths:
        found = {name: costs(init, length) for name, init in inits.items()}
        gradients, steps = (race({name: timer(x[i]) for name, x in found.items()}, args.rounds) for i in (0, 1))
        for name, (_, _, scratch, cache_bytes) in found.items():
            share = statistics.median(np.divide(gradients[name], gradients["attention"]))
            gradient, step = (1e3 * statistics.median(times[name]) for times in (gradients, steps))
            cells = f"{gradient:.0f} | {share:.2f} | {scratch / 1e6:.0f} | {step:.2f} | {cache_bytes / 1e3:.1f}"
            print(f"| {name} | {length} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
