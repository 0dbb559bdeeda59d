"""Time attention alone beside JAX's own: on a GPU a bare cuDNN call, and elsewhere its XLA form.

This shows what `jaxformer.attention` costs on top of the kernel. Ratios are JAX's time ÷ ours, for causal attention.
"""

import argparse
import functools
import statistics

import jax
from timing import Failures, check, describe, print_header, race, ratio, timer

import jaxformer as jf


def passes(attention, q, k, v, cotangent):
    """Calls that wait for the output, and for the output with its gradients."""

    def both_ways(q, k, v, cotangent):
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, *pull_back(cotangent)

    forward, backward = jax.jit(attention), jax.jit(both_ways)
    return lambda: forward(q, k, v).block_until_ready(), lambda: jax.block_until_ready(backward(q, k, v, cotangent))


def measure(shape: str, dtype: str, peer: str, rounds: int, failures: Failures) -> None:
    ours = functools.partial(jf.attention, causal=True)
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=peer)
    batch, length, heads, width = map(int, shape.split(","))
    arrays = list(jax.random.normal(jax.random.key(0), (4, batch, length, heads, width), dtype))
    contenders = {"jaxformer": passes(ours, *arrays), peer: passes(theirs, *arrays)}
    with failures.noted(shape):
        check(peer, contenders[peer][1](), contenders["jaxformer"][1](), 0.02)
    backend = jf.which_backend(ours, *arrays[:3])[0].split(":")[0]
    for index, label in enumerate(["forward", "forward+backward"]):
        times = race({who: timer(both[index]) for who, both in contenders.items()}, rounds)
        seconds, flops = statistics.median(times["jaxformer"]), 2 * batch * heads * length**2 * width
        cells = (
            f"{seconds * 1e3:.2f}",
            f"{ratio(times, [peer]):.2f}",
            f"{flops * (1 + 2 * index) / seconds / 1e12:.3f}",
        )
        print("|", " | ".join([shape, label, backend, *cells]), "|", flush=True)


def main() -> None:
    platform = jax.default_backend()
    shapes = ["1,1024,4,64"] if platform == "cpu" else ["8,2048,16,128", "2,8192,16,128", "32,1024,16,64"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=shapes, metavar="BATCH,LENGTH,HEADS,HEAD_DIM")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    dtype, peer = "float32" if platform == "cpu" else "bfloat16", "cudnn" if platform == "gpu" else "xla"

    print(f"{describe()}; {dtype}\n")
    print_header("shape", "pass", "back end", "ms", f"JAX's {peer}", "TFLOP/s")
    failures = Failures()
    for shape in args.shapes:
        with failures.noted(shape):
            measure(shape, dtype, peer, args.rounds, failures)
    failures.exit_if_any()


if __name__ == "__main__":
    main()
