"""Time the `mosaic` back end beside `tiled`, `cudnn` and PyTorch's compiled FlexAttention. It needs a Hopper GPU.

Each call is causal attention with all its gradients. Ratios are the other's time ÷ mosaic's. The targets are 5 for
`tiled`, 1 for FlexAttention and 0.77 for `cudnn`. FlexAttention has no dropout. Its block mask is made beforehand,
while ours is found inside the timed call.
"""

import argparse
import statistics

import function_cases
import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import Failures, check, describe, print_header, race, ratio, timer

import jaxformer as jf

OPTIONS = {**function_cases.OURS, "dropout": lambda table: {"dropout": 0.1, "key": jax.random.key(0)}}
CASES = [*((case, "bfloat16") for case in OPTIONS), ("plain", "float32")]
PEERS = ("tiled", "cudnn", "FlexAttention")


def ours(backend, case, *arrays):
    """A call that waits for the output and the gradients of q, k, v and the table."""

    def attend(q, k, v, table):
        return jf.attention(q, k, v, causal=True, backend=backend, **OPTIONS[case](table))

    @jax.jit
    def both_ways(cotangent, *inputs):
        out, pull_back = jax.vjp(attend, *inputs)
        return out, *pull_back(cotangent)[: 4 if case == "T5 buckets" else 3]

    return lambda: jax.block_until_ready(both_ways(*arrays))


def flex(case, *arrays):
    """The same in PyTorch. The arrays are first put in its layout, and the results are views in ours."""
    *tokens, table = (torch.tensor(np.asarray(x, np.float32)).to("cuda", getattr(torch, x.dtype.name)) for x in arrays)
    cotangent, *inputs = (x.transpose(1, 2).contiguous() for x in tokens)
    learned = [x.requires_grad_() for x in ([*inputs, table] if case == "T5 buckets" else inputs)]
    length = cotangent.shape[2]
    attend = function_cases.flex(case, length, "cuda")

    def both_ways():
        out = attend(*inputs, function_cases.by_distance(table, length) if case == "T5 buckets" else None)
        results = out.detach(), *torch.autograd.grad(out, learned, cotangent)
        torch.cuda.synchronize()
        return [x.transpose(1, 2) if x.ndim == 4 else x for x in results]

    return both_ways


def measure(case: str, dtype: str, shape: tuple[int, ...], rounds: int, failures: Failures) -> None:
    tokens = jax.random.normal(jax.random.key(0), (4, *shape), dtype)
    arrays = *tokens, jax.random.normal(jax.random.key(1), (32, shape[2]))
    backends = ["mosaic", "tiled", "cudnn"] if (case, dtype) == ("plain", "bfloat16") else ["mosaic", "tiled"]
    contenders = {backend: ours(backend, case, *arrays) for backend in backends}
    expected = contenders["mosaic"]()
    for backend in backends[1:]:
        with failures.noted(f"{case} in {dtype}"):
            check(backend, contenders[backend](), expected, 0.02)
    if case != "dropout" and torch.cuda.is_available():
        contenders["FlexAttention"] = flex(case, *arrays)
        with failures.noted(f"{case} in {dtype}"):
            check("FlexAttention", [x.float().cpu() for x in contenders["FlexAttention"]()], expected, 0.02)
    times = race({name: timer(call) for name, call in contenders.items()}, rounds)
    ratios = [f"{ratio(times, [peer], 'mosaic'):.2f}" if peer in times else "" for peer in PEERS]
    milliseconds = f"{statistics.median(times['mosaic']) * 1e3:.2f}"
    print("|", " | ".join([case, dtype, milliseconds, *ratios]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="8,2048,16,64", metavar="BATCH,LENGTH,HEADS,HEAD_DIM")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    shape = tuple(map(int, args.shape.split(",")))
    try:
        jf.which_backend(jf.attention, *[jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3, backend="mosaic")
    except ValueError as error:
        print(f"Nothing to time: {error}")
        return
    torch.set_float32_matmul_precision("high")  # TF32, as JAX has by default.

    print(f"{describe('torch')}; {args.shape}\n")
    print_header("case", "dtype", "ms", *PEERS)
    failures = Failures()
    for case, dtype in CASES:
        with failures.noted(f"{case} in {dtype}"):
            measure(case, dtype, shape, args.rounds, failures)
    failures.exit_if_any()


if __name__ == "__main__":
    main()
