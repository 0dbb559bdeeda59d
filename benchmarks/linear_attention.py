"""Time the gated delta rule, forward and backward, beside Transformers' chunked PyTorch version on a CPU.

Ratios are Transformers' time ÷ ours. Scratch is the memory that XLA reserves beside the inputs and the results.
"""

import argparse
import statistics

import jax
import numpy as np
import torch
from timing import check, describe, print_header, race, ratio, timer
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import jaxformer as jf

SHAPES = ["1,1000,4,64", "1,4096,4,64", "4,5000,4,64", "1,1000,4,128", "2,1024,8,128", "1,5000,8,128"]


def both_ways(arrays, cotangent):
    def attend(q, k, v, log_decay, beta):
        return jf.linear_attention(q * q.shape[-1] ** -0.5, k, v, log_decay=log_decay, beta=beta)[0]

    out, pull_back = jax.vjp(attend, *arrays)
    return out, *pull_back(cotangent)


def compare(shape, rounds):
    rng = np.random.default_rng(0)
    q, k, v, cotangent = rng.standard_normal((4, *shape), np.float32)
    log_decay, beta = -0.1 * rng.random(shape[:3], np.float32), rng.random(shape[:3], np.float32)
    arrays = q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_decay, beta
    tensors, inputs = [torch.tensor(x, requires_grad=True) for x in arrays], jax.device_put((arrays, cotangent))
    program = jax.jit(both_ways).lower(*inputs).compile()

    def ours():
        return jax.block_until_ready(program(*inputs))

    def theirs():
        out = torch_chunk_gated_delta_rule(*tensors)[0]
        return out.detach(), *torch.autograd.grad(out, tensors, torch.from_numpy(cotangent))

    check("Transformers", theirs(), ours(), 1e-4)
    times = race({"jaxformer": timer(ours), "Transformers": timer(theirs)}, rounds)
    milliseconds = [f"{1e3 * statistics.median(seconds):.0f}" for seconds in times.values()]
    scratch = program.memory_analysis().temp_size_in_bytes
    return *milliseconds, f"{ratio(times, ['Transformers']):.2f}", f"{scratch / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BATCH,LENGTH,HEADS,WIDTH")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"{describe('torch', 'transformers')}; float32\n")
    print_header("batch, length, heads, width", "ms", "Transformers' ms", "ratio", "scratch, MB")
    for text in args.shapes:
        shape = tuple(map(int, text.split(",")))
        print("|", " | ".join([text.replace(",", ", "), *compare(shape, args.rounds)]), "|", flush=True)


if __name__ == "__main__":
    main()
