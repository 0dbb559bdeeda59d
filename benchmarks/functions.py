"""Time attention with score and mask functions, beside plain causal attention and PyTorch's compiled FlexAttention.

The shape is (1, 4096, 4, 64), in float32. FlexAttention has no backward pass on a CPU, and its block mask is made
beforehand, while ours is found inside the timed call.
"""

import argparse
import functools
import statistics

import function_cases
import jax
import jax.numpy as jnp
import numpy as np
import torch
from function_cases import OURS
from timing import check, describe, print_header, race, ratio, timer

import jaxformer as jf

LENGTH, HEADS, WIDTH = 4096, 4, 64


def flex(case, q, k, v, table):
    """FlexAttention, as a call that gives our layout."""
    arrays = [torch.tensor(np.asarray(x)).transpose(1, 2).contiguous() for x in (q, k, v)]
    biases = function_cases.by_distance(torch.tensor(np.asarray(table)), LENGTH)
    attend = function_cases.flex(case, LENGTH, "cpu")
    return lambda: attend(*arrays, biases).transpose(1, 2)


def forward(case, q, k, v, table):
    return jf.attention(q, k, v, causal=True, **OURS[case](table))


def both_ways(case, cotangent, *arrays):
    out, pull_back = jax.vjp(functools.partial(forward, case), *arrays)
    return out, pull_back(cotangent)


def waiting(fn, case, *arrays):
    compiled = jax.jit(functools.partial(fn, case))
    return lambda: jax.block_until_ready(compiled(*arrays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    cotangent, *arrays = jax.random.normal(jax.random.key(0), (4, 1, LENGTH, HEADS, WIDTH))
    arrays.append(jax.random.normal(jax.random.key(1), (32, HEADS)))
    long = [jax.ShapeDtypeStruct((1, 16384, HEADS, WIDTH), jnp.float32)] * 4 + arrays[3:]

    print(describe("torch"), end="\n\n")
    print_header("case", "both ways, ms", "÷ plain", "forward, ms", "Flex's ÷ ours", "scratch at 16,384, MB")
    both = race({case: timer(waiting(both_ways, case, cotangent, *arrays)) for case in OURS}, args.rounds)
    for case in OURS:
        ours, theirs = waiting(forward, case, *arrays), flex(case, *arrays)
        check("FlexAttention", [theirs()], [ours()], 1e-4)
        times = race({"jaxformer": timer(ours), "flex": timer(theirs)}, args.rounds)
        memory = jax.jit(functools.partial(both_ways, case)).lower(*long).compile().memory_analysis()
        print(
            f"| {case} | {statistics.median(both[case]) * 1e3:.0f} | {ratio(both, [case], 'plain'):.2f} "
            f"| {statistics.median(times['jaxformer']) * 1e3:.0f} | {ratio(times, ['flex']):.2f} "
            f"| {memory.temp_size_in_bytes / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
