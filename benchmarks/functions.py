"""Time attention with score and mask functions, beside plain causal attention and PyTorch's compiled FlexAttention.

The shape is (1, 4096, 4, 64), in float32. FlexAttention has no backward pass on a CPU, and its block mask is made
beforehand, while ours is found inside the timed call.
"""

import argparse
import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import check, describe, print_header, race, ratio, timer
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers.models.t5.modeling_t5 import T5Attention

import jaxformer as jf

LENGTH, HEADS, WIDTH = 4096, 4, 64


def window(query, key):
    return (query - key < 256) | (key < 64)


OURS = {
    "plain": lambda table: {},
    "soft cap": lambda table: {"score": lambda scores, at: 30 * jnp.tanh(scores / 30)},
    "T5 buckets": lambda table: {"score": jf.RelativeBias(table, bidirectional=False)},
    "window and global keys": lambda table: {"mask": jf.Mask(rule=lambda at: window(at.query, at.key))},
}


def flex(case, q, k, v, table):
    """Compiled FlexAttention, as a call that gives our layout."""
    buckets = T5Attention._relative_position_bucket(-torch.arange(LENGTH), False, 32, 128)
    by_distance = torch.tensor(np.asarray(table))[buckets].T.contiguous()
    score = {
        "soft cap": lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
        "T5 buckets": lambda s, b, h, i, j: s + by_distance[h, (i - j).clamp(min=0)],
    }.get(case)

    def rule(b, h, i, j):
        return (j <= i) & window(i, j) if "window" in case else j <= i

    blocks = create_block_mask(rule, None, None, LENGTH, LENGTH, device="cpu")
    arrays = [torch.tensor(np.asarray(x)).transpose(1, 2).contiguous() for x in (q, k, v)]
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(*arrays, score_mod=score, block_mask=blocks).transpose(1, 2)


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
