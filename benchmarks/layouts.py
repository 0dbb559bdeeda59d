"""Memory and communication per device for a 7B Llama-shaped model, computed from abstract shapes. Nothing is run.

Weights, gradients and Adam's two moments are float32; activations, and weights while gathered, are bfloat16. Layers are
scanned and rematerialised. Each data-parallel group takes one sequence of 4,096 tokens per device in it.
"""

import math

import jax
from jax.sharding import AbstractMesh, NamedSharding

import jaxformer as jf

CFG = jf.Config(
    d_model=4096, num_heads=32, num_layers=32, d_ff=11008, vocab_size=32000, norm="rms", norm_placement="pre",
    activation="silu", gated=True, use_bias=False, positions="rope", causal=True, scan_layers=True, remat=True,
)  # fmt: skip
LENGTH = 4096
PARAMS = jax.eval_shape(jf.init_transformer, jax.random.key(0), CFG)


def weights_per_device(params, mesh, **axes) -> int:
    specs = jf.partition_specs(params, CFG, mesh, **axes)
    return sum(
        jax.tree.leaves(
            jax.tree.map(lambda x, s: math.prod(NamedSharding(mesh, s).shard_shape(x.shape)), params, specs)
        )
    )


def ring(size: float, devices: int) -> float:
    """The bytes that each device sends to gather, or to reduce and scatter, `size` bytes."""
    return size * (devices - 1) / devices


def row(data: int, tensor: int) -> str:
    mesh = AbstractMesh((data, tensor), ("data", "tensor"))
    state = 4 * 4 * weights_per_device(PARAMS, mesh, fsdp="data", tensor="tensor")
    stream = 2 * tensor * LENGTH * CFG.d_model  # One layer's input, which every device of a tensor group holds.
    # A layer's weights are gathered for the forward pass and again for the backward one; its gradient is scattered.
    layers = 3 * ring(2 * weights_per_device(PARAMS.stack, mesh, tensor="tensor"), data)
    # The embedding is gathered in float32 and the head in bfloat16, once each, and their gradients scattered.
    ends = 2 * ring(4 * PARAMS.embedding.tokens.size + 2 * PARAMS.head.kernel.size, data * tensor)
    # Per block: two all-reduces forward, one more to rematerialise and two backward. Each is a scatter and a gather.
    activations = 5 * CFG.num_layers * 2 * ring(stream, tensor)
    cells = [f"{size / 1e9:.1f}" for size in (state, CFG.num_layers * stream, layers + ends, activations)]
    return f"| {data * tensor} | {data} × {tensor} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print(f"{sum(x.size for x in jax.tree.leaves(PARAMS)):,} weights\n")
    print("| devices | FSDP × tensor | state, GB | saved activations, GB | weights sent, GB | activations sent, GB |")
    print("|---" * 6 + "|")
    for devices in (8, 64, 256):
        for tensor in (1, 4):
            print(row(devices // tensor, tensor))
