"""Time one post-norm block beside Flax NNX, Equinox and PyTorch, on whatever device JAX has.

All contenders hold the same weights, and their outputs and input gradients are checked against ours first. Ratios are
peer time ÷ our time. The backward pass takes the gradient in the input and in every weight.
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
from timing import describe, race, ratio, timer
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


def compile_both(weights, apply, x, mask, cotangent):
    """Each pass as (a call that waits for its result, its scratch in MB)."""

    def backward(weights, x, mask, cotangent):
        return jax.vjp(lambda x, weights: apply(weights, x, mask), x, weights)[1](cotangent)

    def prepare(fn, *args):
        compiled = jax.jit(fn).lower(*args).compile()
        return lambda: jax.block_until_ready(compiled(*args)), compiled.memory_analysis().temp_size_in_bytes / 1e6

    return prepare(apply, weights, x, mask), prepare(backward, weights, x, mask, cotangent)


def check(name: str, theirs, ours, dtype: str) -> None:
    # A ReLU whose input rounds to the other side of zero moves a few gradients, so compare norms.
    limit = 2e-3 if dtype == "float32" and jax.default_backend() == "cpu" else 0.1
    for what, a, b in zip(("output", "gradient"), theirs, ours, strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        if not (error := np.linalg.norm(a - b) / np.linalg.norm(b)) < limit:
            sys.exit(f"{name}'s {what} differs from ours by {error:.1e}")


def matmul_timer(dtype: str):
    n = 1536 if jax.default_backend() == "cpu" else 8192
    a, matmul = jnp.ones((n, n), dtype), jax.jit(jnp.matmul)
    return timer(lambda: matmul(a, a).block_until_ready()), 2.0 * n**3


def measure(name: str, shape: Shape, torch: TorchPeer | None, rounds: int, dtype: str) -> None:
    cfg = jf.Config(
        d_model=shape.d_model, num_heads=shape.heads, causal=shape.causal, window=shape.window, param_dtype=dtype
    )
    params = jf.init_block(jax.random.key(0), cfg)
    x, cotangent = jax.random.normal(jax.random.key(1), (2, *shape[:3]), dtype)
    mask, allowed = masks_for(shape)
    dense = None if allowed is None else jnp.asarray(allowed)
    passes = {
        "jaxformer": compile_both(params, lambda p, x, mask: jf.block(p, x, cfg, mask=mask), x, mask, cotangent),
        "flax": compile_both(*flax_block(params, cfg), x, dense, cotangent),
        "equinox": compile_both(*equinox_block(params, cfg), x, dense, cotangent),
    }
    results = {who: (forward[0](), backward[0]()[0]) for who, (forward, backward) in passes.items()}
    if torch:
        arrays = jf.to_torch_state(params, cfg) | {"x": np.float32(x), "cotangent": np.float32(cotangent)}
        results["torch"] = torch.load(
            arrays | ({} if allowed is None else {"allowed": allowed}),
            heads=shape.heads,
            causal=shape.causal and not shape.window and not shape.packed,
            device="cuda" if jax.default_backend() == "gpu" else "cpu",
            dtype=dtype,
        )
    for who, result in results.items():
        check(who, result, results["jaxformer"], dtype)

    backend = jf.which_backend(jf.block, params, x, cfg, mask=mask)[0].split(":")[0]
    matmul, matmul_flops = matmul_timer(dtype)
    for index, (label, modes) in enumerate([("forward", ["train", "eval"]), ("forward+backward", ["backward"])]):
        timers = {who: timer(both[index][0]) for who, both in passes.items()} | {"matmul": matmul}
        times = race(timers | {mode: torch.timer(mode) for mode in modes if torch}, rounds, least=2.5 * rounds)
        seconds = statistics.median(times["jaxformer"])
        flops = useful_flops(shape, allowed) * (1 + 2 * index)
        cells = [
            name, label, backend, f"{seconds * 1e3:.1f}",
            f"{ratio(times, ['flax']):.2f}", f"{ratio(times, ['equinox']):.2f}",
            f"{ratio(times, modes):.2f}" if torch else "-",
            f"{flops / seconds / 1e12:.3f}", f"{ratio(times, ['matmul']) * flops / matmul_flops:.0%}",
            " / ".join(f"{both[index][1]:.0f}" for both in passes.values()),
        ]  # fmt: skip
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5, help="at least; quick shapes get more")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32" if on_cpu else "bfloat16")
    parser.add_argument("--torch-python", default=sys.executable, help="the Python that has PyTorch")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out, as is always done on a TPU")
    args = parser.parse_args()
    torch = None if args.no_torch or jax.default_backend() == "tpu" else TorchPeer(args.torch_python)
    print(f"{describe('flax', 'equinox')}, torch {torch and torch.version}; {args.dtype}\n")
    print(
        "| shape | pass | back end | ms | Flax NNX | Equinox | PyTorch | TFLOP/s | of matmul | "
        "scratch MB: ours / Flax / Equinox |"
    )
    print("|---" * 10 + "|")
    for name in args.shapes:
        measure(name, SHAPES[name], torch, args.rounds, args.dtype)


if __name__ == "__main__":
    main()
