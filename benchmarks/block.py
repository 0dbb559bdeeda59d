"""Time one post-norm block beside Flax NNX, Equinox and PyTorch, on whatever device JAX has.

All contenders hold the same weights, and their outputs and input gradients are checked against ours first. Ratios are
peer time ÷ our time. The backward pass takes the gradient in the input and in every weight. `jvp` and the
Hessian-vector product, which PyTorch's fused attention lacks, move all of those too.
"""

import argparse
import os
import statistics
import sys
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
from jax_peers import equinox_block, flax_block
from timing import Failures, check, describe, print_header, race, ratio, timer
from torch_peer import TorchPeer

import jaxformer as jf


class Shape(NamedTuple):
    batch: int
    length: int
    d_model: int
    heads: int
    causal: bool = True
    window: int | None = None
    packed: int | None = None


SHAPES = {
    "toy": Shape(64, 32, 64, 4),
    "base": Shape(8, 128, 512, 8, causal=False),
    "gpt2": Shape(1, 1024, 768, 12),
    "long": Shape(1, 4096, 256, 4),
    "window": Shape(1, 4096, 256, 4, window=256),
    "packed": Shape(1, 4096, 256, 4, packed=16),
}
CARD_SHAPES = {  # Large enough to fill a GPU or TPU.
    "card": Shape(8, 2048, 2048, 16),
    "card-long": Shape(2, 8192, 2048, 16),
    "card-packed": Shape(8, 2048, 2048, 16, packed=8),
}
PEERS = {"flax": ("Flax NNX", flax_block), "equinox": ("Equinox", equinox_block)}


def masks_for(shape: Shape) -> tuple[jf.Mask | None, np.ndarray | None]:
    """Our mask, and the dense one that says the same to the peers."""
    if not shape.causal:
        return None, None
    slots = np.arange(shape.length)
    distance = slots[:, None] - slots
    allowed = (distance >= 0) & (distance < (shape.window or shape.length))
    if not shape.packed:
        return None, allowed
    segments = slots * shape.packed // shape.length
    return jf.Mask(segments=jnp.tile(segments, (shape.batch, 1))), allowed & (segments[:, None] == segments)


def useful_flops(shape: Shape, allowed: np.ndarray | None) -> float:
    """One forward pass's matmuls, counting only the scores that the mask allows. Backward adds twice as much."""
    scores = shape.length**2 if allowed is None else int(allowed.sum())
    return shape.batch * (24.0 * shape.length * shape.d_model**2 + 4.0 * scores * shape.d_model)


# Each pass, with PyTorch's modes for it and its useful arithmetic in forward passes.
PASSES = {"forward": (["train", "eval"], 1), "forward+backward": (["backward"], 3), "jvp": ([], 3), "hvp": ([], 9)}


def compile_passes(weights, apply, x, mask, cotangent, labels):
    """Each pass as (a call that waits for its result, its scratch in MB)."""

    def backward(weights, x, mask, cotangent):
        return jax.vjp(lambda x, weights: apply(weights, x, mask), x, weights)[1](cotangent)

    def prepare(fn, *args):
        compiled = jax.jit(fn).lower(*args).compile()
        return lambda: jax.block_until_ready(compiled(*args)), compiled.memory_analysis().temp_size_in_bytes / 1e6

    def jvp(weights, x, mask, tangent):
        return jax.jvp(lambda weights, x: apply(weights, x, mask), (weights, x), (weights, tangent))[1]

    def hvp(weights, x, mask, tangent):
        return jax.jvp(lambda weights, x: backward(weights, x, mask, tangent), (weights, x), (weights, tangent))[1]

    fns = {
        "forward": lambda weights, x, mask, _: apply(weights, x, mask),
        "forward+backward": backward,
        "jvp": jvp,
        "hvp": hvp,
    }
    return {
        label: prepare(fns[label], weights, x, mask, cotangent)
        for label in PASSES
        if label in labels or "forward" in label
    }


def first_results(passes):
    """The output, and each other pass's result for the input."""
    results = [run() for run, _ in passes.values()]
    return [result[0] if isinstance(result, tuple) else result for result in results]


def matmul_timer(dtype: str):
    n = 1536 if jax.default_backend() == "cpu" else 8192
    a, matmul = jnp.ones((n, n), dtype), jax.jit(jnp.matmul)
    return timer(lambda: matmul(a, a).block_until_ready()), 2.0 * n**3


def measure(
    name: str, peers: list[str], torch: TorchPeer | None, rounds: int, dtype: str, labels: list[str], failures: Failures
) -> None:
    shape = (SHAPES | CARD_SHAPES)[name]
    cfg = jf.Config(
        d_model=shape.d_model, num_heads=shape.heads, causal=shape.causal, window=shape.window, param_dtype=dtype
    )
    params = jf.init_block(jax.random.key(0), cfg)
    x, cotangent = jax.random.normal(jax.random.key(1), (2, *shape[:3]), dtype)
    mask, allowed = masks_for(shape)
    dense = None if allowed is None else jnp.asarray(allowed)
    passes = {
        "jaxformer": compile_passes(
            params, lambda p, x, mask: jf.block(p, x, cfg, mask=mask), x, mask, cotangent, labels
        )
    }
    results = {"jaxformer": first_results(passes["jaxformer"])}
    for peer in peers:
        try:
            both = compile_passes(*PEERS[peer][1](params, cfg), x, dense, cotangent, labels)
            results[peer], passes[peer] = first_results(both), both
        except jax.errors.JaxRuntimeError as error:  # A peer's scores may not fit the device.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
    if torch:
        arrays = jf.to_torch_state(params, cfg) | {"x": np.float32(x), "cotangent": np.float32(cotangent)}
        results["torch"] = torch.load(
            arrays | ({} if allowed is None else {"allowed": allowed}),
            heads=shape.heads,
            causal=shape.causal and not shape.window and not shape.packed,
            device="cuda" if jax.default_backend() == "gpu" else "cpu",
            dtype=dtype,
        )
    limit = 2e-3 if dtype == "float32" and jax.default_backend() == "cpu" else 0.1
    for who, result in results.items():
        with failures.noted(name):
            check(who, result, results["jaxformer"][: len(result)], limit)

    backend = jf.which_backend(jf.block, params, x, cfg, mask=mask)[0].split(":")[0]
    matmul, matmul_flops = matmul_timer(dtype)
    for label in labels:
        modes, work = PASSES[label]
        timers = {who: timer(both[label][0]) for who, both in passes.items()} | {"matmul": matmul}
        least = 1.5 * rounds if jax.default_backend() == "cpu" else 0  # An accelerator's timings are steady.
        times = race(timers | {mode: torch.timer(mode) for mode in modes if torch}, rounds, least=least)
        seconds = statistics.median(times["jaxformer"])
        flops = useful_flops(shape, allowed) * work
        cells = [
            name, label, backend, f"{seconds * 1e3:.1f}",
            *(f"{ratio(times, [peer]):.2f}" if peer in passes else "out of memory" for peer in peers),
            f"{ratio(times, modes):.2f}" if torch and modes else "-",
            f"{flops / seconds / 1e12:.3f}", f"{ratio(times, ['matmul']) * flops / matmul_flops:.0%}",
            " / ".join(f"{both[label][1]:.0f}" for both in passes.values()),
        ]  # fmt: skip
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES | CARD_SHAPES, default=list(SHAPES if on_cpu else CARD_SHAPES)
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS) if on_cpu else ["flax"])
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=["forward", "forward+backward"])
    parser.add_argument("--rounds", type=int, default=5, help="at least; quick shapes get more")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32" if on_cpu else "bfloat16")
    parser.add_argument("--torch-python", default=sys.executable, help="the Python that has PyTorch")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out, as is always done on a TPU")
    args = parser.parse_args()
    torch = None if args.no_torch or jax.default_backend() == "tpu" else TorchPeer(args.torch_python)
    print(f"{describe(*args.peers)}, torch {torch and torch.version}; {args.dtype}\n")
    peers = [PEERS[peer][0] for peer in args.peers]
    scratch = f"scratch MB: {' / '.join(['ours', *peers])}"
    print_header("shape", "pass", "back end", "ms", *peers, "PyTorch", "TFLOP/s", "of matmul", scratch)
    failures = Failures()
    for name in args.shapes:
        with failures.noted(name):
            measure(name, args.peers, torch, args.rounds, args.dtype, args.passes, failures)
    failures.exit_if_any()


if __name__ == "__main__":
    main()
