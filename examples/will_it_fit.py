"""Ask the TPU's compiler whether a model's training step fits a slice, before renting it. No TPU is needed.

Install `jax[tpu]` first. The step is AdamW on the next-token loss, sharded by FSDP and tensor parallelism, and if
asked along the length. The exit status is 0 if it fits and 1 if it does not.
"""

import argparse
import json
import math
import os
import sys

# The compiler is loaded without a TPU, and must not ask a cloud metadata server where it is.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")

import jax
import jax.numpy as jnp
import optax
from etils import epath
from jax.experimental import mesh_utils, topologies
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxformer as jf
from jaxformer import training

LLAMA_2_7B = jf.Config(
    d_model=4096, num_heads=32, num_layers=32, d_ff=11008, vocab_size=32000, norm="rms", norm_placement="pre",
    activation="silu", gated=True, use_bias=False, positions="rope", causal=True, dtype="bfloat16", scan_layers=True,
    remat=True,
)  # fmt: skip


def lower_step(cfg: jf.Config, mesh: jax.sharding.Mesh, batch: int, length: int) -> jax.stages.Lowered:
    """The training step for arrays that exist only as shapes. Change the loss and the optimizer to match yours."""

    def loss_fn(params, tokens, key):
        return training.next_token_loss(jf.transformer(params, tokens, cfg, key=key), tokens)

    def start(key):
        return training.init_state(jf.init_transformer(key, cfg), optimizer, key)

    def placed(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    optimizer = optax.adamw(1e-4, mask=training.weight_decay_mask)
    state = jax.eval_shape(start, jax.random.key(0))
    specs = jf.partition_specs(state, cfg, mesh, fsdp=("data", "length"), tensor="model")
    tokens = placed(jax.ShapeDtypeStruct((batch, length), jnp.int32), PartitionSpec("data", "length"))
    with jax.set_mesh(mesh):
        step = jax.jit(training.make_step(loss_fn, optimizer), donate_argnums=0, out_shardings=(specs, None))
        return step.lower(jax.tree.map(placed, state, specs), tokens)


def read_config(text: str | None) -> jf.Config:
    if text is None:
        return LLAMA_2_7B
    fields = json.loads(text if text.lstrip().startswith("{") else epath.Path(text).expanduser().read_bytes())
    if fields.get("rope_scaling"):
        fields["rope_scaling"] = jf.RopeScaling(**fields["rope_scaling"])
    return jf.Config(**fields)


def make_mesh(name: str, ways: str | None) -> jax.sharding.Mesh:
    # A rented v4 shows each chip's two cores as one device, but the compiler's default is one for each core.
    options = {"chip_config_name": "megacore"} if name.startswith("v4") else {}
    topology = topologies.get_topology_desc(name, "tpu", **options)
    chips = len(topology.devices)
    shape = tuple(int(n) for n in (ways or f"{chips},1").split(","))
    if len(shape) not in (2, 3) or math.prod(shape) != chips:
        raise ValueError(
            f"--mesh must be two or three numbers whose product is the {chips} chips of {name}, got {ways}"
        )
    devices = mesh_utils.create_device_mesh((*shape, 1)[:3], topology.devices, allow_split_physical_axes=True)
    return jax.sharding.Mesh(devices, ("data", "model", "length"), axis_types=(AxisType.Explicit,) * 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--config", help="a Config's fields as a JSON object, or a file that holds one; by default Llama 2 7B's")
    add("--slice", default="v5e:4x4", help="the chip and its topology, such as v4:2x2x2, v5e:4x4 or v6e:8x8")
    add("--mesh", metavar="DATA,TENSOR[,LENGTH]", help="chips that split the batch (by default all), heads and length")
    add(
        "--batch",
        type=int,
        help="sequences in a step, over all chips; by default one for each chip that does not split the length",
    )
    add("--length", type=int, default=4096, help="tokens in a sequence")
    args = parser.parse_args()
    try:
        cfg, mesh = read_config(args.config), make_mesh(args.slice, args.mesh)
        batch = args.batch or mesh.size // mesh.shape["length"]
        lowered = lower_step(cfg, mesh, batch, args.length)
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        parser.error(str(error))

    print(f"{args.slice}, mesh {dict(mesh.shape)}, {batch} × {args.length} tokens")
    try:
        memory = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(f"It does not fit. The compiler says:\n{str(error).splitlines()[0]}")
        sys.exit(1)
    state, peak = memory.argument_size_in_bytes / 2**30, memory.peak_memory_in_bytes / 2**30
    print(f"It fits. Each chip holds {state:.2f} GiB of weights and optimizer state, and {peak:.2f} GiB at the peak.")


if __name__ == "__main__":
    main()
