"""Time the gradient of a small block beside its dense layers' products alone, and short attention beside PyTorch's."""

import argparse
import statistics

import jax
import numpy as np
from timing import check, describe, print_header, race, ratio, timer

import jaxformer as jf

ATTENTION = (8, 128, 8, 64)


def both_ways(fn, *arrays, cotangent):
    def run(arrays, cotangent):
        out, pull_back = jax.vjp(fn, *arrays)
        return out, *pull_back(cotangent)

    compiled = jax.jit(run)
    return lambda: jax.block_until_ready(compiled(arrays, cotangent))


def products_alone(params, x):
    attention, rows = params.attention, x.reshape(-1, x.shape[-1])
    h = sum(rows @ part.kernel for part in (attention.query, attention.key, attention.value)) @ attention.out.kernel
    return (h @ params.ffn.up.kernel @ params.ffn.down.kernel).reshape(x.shape)


def measure_block(shape, rounds):
    *tokens, width = map(int, shape.split(","))
    cfg = jf.Config(d_model=width, num_heads=4, causal=True)
    params, (x, cotangent) = (
        jf.init_block(jax.random.key(0), cfg),
        jax.random.normal(jax.random.key(1), (2, *tokens, width)),
    )
    contenders = {"block": lambda params, x: jf.block(params, x, cfg), "products": products_alone}
    times = race(
        {name: timer(both_ways(fn, params, x, cotangent=cotangent)) for name, fn in contenders.items()}, rounds
    )
    print(f"| {shape} | {statistics.median(times['block']) * 1e3:.1f} | {ratio(times, ['block'], 'products'):.2f} |")


def measure_attention(rounds, with_torch):
    *arrays, cotangent = jax.random.normal(jax.random.key(0), (4, *ATTENTION))
    timers = {"jaxformer": timer(ours := both_ways(jf.attention, *arrays, cotangent=cotangent))}
    if with_torch:
        import torch

        *inputs, d_out = (torch.tensor(np.asarray(x)).requires_grad_() for x in (*arrays, cotangent))

        def theirs():
            out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)
            return out.detach(), *torch.autograd.grad(out, inputs, d_out)

        check("PyTorch", theirs(), ours(), 1e-4)
        timers["PyTorch"] = timer(theirs)
    times = race(timers, rounds)
    print(f"\nAttention at {ATTENTION}, with gradients: {statistics.median(times['jaxformer']) * 1e3:.1f} ms")
    if with_torch:
        print(f"PyTorch's time ÷ ours: {ratio(times, ['PyTorch']):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", default=["32,32,32", "64,64,64", "64,64,128"], metavar="BATCH,LENGTH,WIDTH"
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-torch", action="store_true")
    args = parser.parse_args()
    print(describe(), "\n")
    print_header("shape", "ms", "÷ the products alone")
    for shape in args.shapes:
        measure_block(shape, args.rounds)
    measure_attention(args.rounds, not args.no_torch)


if __name__ == "__main__":
    main()
