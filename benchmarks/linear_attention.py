"""Time the gated delta rule on a CPU, forward and backward, with a decay for each head and for each channel.

The peers are Transformers' chunked PyTorch versions, and the plain JAX form in jax-linear-attention. One that is not
installed is left out. Their columns are their time ÷ ours. Scratch is the memory that XLA reserves beside the inputs
and the results.
"""

import argparse
import functools
import statistics
from importlib.util import find_spec

import jax
import numpy as np
from timing import check, describe, print_header, race, ratio, timer

import jaxformer as jf

SHAPES = ["2,700,3,64", "1,1000,4,64", "1,1000,4,128", "2,1024,8,128", "1,4096,4,64"]
DECAYS = ("head", "channel")


def jaxformer(q, k, v, log_decay, beta):
    return jf.linear_attention(q * q.shape[-1] ** -0.5, k, v, log_decay=log_decay, beta=beta)[0]


def compiled(attend, arrays, cotangent):
    """What runs both passes, and its scratch."""

    def both_ways(arrays, cotangent):
        out, pull_back = jax.vjp(attend, *arrays)
        return out, *pull_back(cotangent)

    inputs = jax.device_put((arrays, cotangent))
    program = jax.jit(both_ways).lower(*inputs).compile()
    return lambda: jax.block_until_ready(program(*inputs)), program.memory_analysis().temp_size_in_bytes


def transformers(decay, arrays, cotangent):
    import torch
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    attend = torch_chunk_gated_delta_rule if decay == "head" else chunk_kimi_delta_attention
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]

    def run():
        out = attend(*tensors)[0]
        return out.detach(), *torch.autograd.grad(out, tensors, torch.from_numpy(cotangent))

    return run


def jax_linear_attention(decay, arrays, cotangent):
    from jla.ops import chunked

    attend = chunked.gated_delta_rule if decay == "head" else chunked.kda
    return compiled(lambda *arrays: attend(*arrays)[0], arrays, cotangent)[0]


PEERS = {
    "Transformers": (transformers, "transformers", ["torch", "transformers"]),
    "jax-linear-attention": (jax_linear_attention, "jla", ["jax-linear-attention"]),
}


def compare(shape, peers, rounds):
    """A row of the table for each kind of decay."""
    rng = np.random.default_rng(0)
    q, k, v, cotangent = rng.standard_normal((4, *shape), np.float32)
    log_decay, beta = -0.1 * rng.random(shape, np.float32), rng.random(shape[:3], np.float32)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    runs, scratch = {}, {}
    for decay in DECAYS:
        arrays = q, k, v, log_decay[..., 0].copy() if decay == "head" else log_decay, beta
        runs[decay], scratch[decay] = compiled(jaxformer, arrays, cotangent)
        for name in peers:
            runs[name + decay] = PEERS[name][0](decay, arrays, cotangent)
            check(name, runs[name + decay](), runs[decay](), 1e-4)

    times = race({name: timer(run) for name, run in runs.items()}, rounds)
    for decay in DECAYS:
        against = functools.partial(ratio, times, ours=decay)
        ours = f"{1e3 * statistics.median(times[decay]):.0f}", f"{1 / against(['head']):.2f}"
        yield decay, *ours, *(f"{against([name + decay]):.2f}" for name in peers), f"{scratch[decay] / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BATCH,LENGTH,HEADS,WIDTH")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    peers = [name for name, (_, module, _) in PEERS.items() if find_spec(module)]
    print(f"{describe(*(package for name in peers for package in PEERS[name][2]))}; float32\n")
    print_header("batch, length, heads, width", "a decay for each", "ms", "÷ by head", *peers, "scratch, MB")
    for text in args.shapes:
        for row in compare(tuple(map(int, text.split(","))), peers, args.rounds):
            print("|", " | ".join([text.replace(",", ", "), *row]), "|", flush=True)


if __name__ == "__main__":
    main()
