"""Building programs for TPUs and GPUs that are not there, with their real compilers."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer import training

SLICES = {"v2": "v2:2x2", "v3": "v3:2x2", "v4": "v4:2x2x2", "v5e": "v5e:2x4", "v6e": "v6e:2x4"}
CAPABILITIES = {"a100": 8, "h100": 9, "blackwell": 10}
TOY = jf.Config(d_model=64, num_heads=4, causal=True, vocab_size=17, max_len=33)  # train_toy.py's
DECODER = jf.Config(
    d_model=1024, num_heads=8, num_kv_heads=4, num_layers=2, vocab_size=4096, causal=True, positions="rope",
    norm_placement="pre", dtype=jnp.bfloat16, scan_layers=True, remat=True,
)  # fmt: skip


@functools.cache
def devices(chip):
    if chip in SLICES:
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Otherwise the compiler asks a cloud metadata server where it is.
        os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        options = {"chip_config_name": "megacore"} if chip == "v4" else {}  # One device for each chip, as rented.
        return topologies.get_topology_desc(SLICES[chip], "tpu", **options).devices
    card = Path(__file__).with_name("data").joinpath("h100.txtpb").read_text()
    card = card.replace("major: 9 ", f"major: {CAPABILITIES[chip]} ")
    return topologies.get_topology_desc(platform="cuda", topology="1x1x8", target_config=card).devices


def mesh_on(chip, shape, *kinds):
    chosen = np.array(devices(chip)[: np.prod(shape)]).reshape(shape)
    return Mesh(chosen, ("data", "model"), axis_types=(kinds * 2)[:2] or (AxisType.Auto,) * 2)


def shaped(tree, mesh, specs=None):
    """The shapes in `tree`, laid out on `mesh` by one spec or by a tree of them."""
    specs = jax.tree.map(lambda _: specs or P(), tree) if specs is None or isinstance(specs, P) else specs
    return jax.tree.map(
        lambda x, spec: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), tree, specs
    )


class Program(NamedTuple):
    text: str  # The compiler's final HLO.
    scratch: float  # In MB per device.
    choices: list[str]  # As `which_backend` gives them.

    @property
    def kernels(self):
        return {choice.partition(":")[0] for choice in self.choices}

    def count(self, pattern):
        return len(re.findall(pattern, self.text))


def build(fn, *args, chip=None):
    """`fn` compiled for where its arguments are, or with `chip` for one such device."""
    if chip:
        one = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=one(devices(chip)[0])), args)
    compiled = jax.jit(fn).lower(*args).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes / 1e6
    return Program(compiled.as_text(), scratch, jf.which_backend(fn, *args))


def attention(shape, dtype, features="causal", backend="auto"):
    """Attention's output and gradients as a function, followed by its arguments. `features` names the options."""
    (batch, length, heads, width), features = shape, features.split()
    q = jax.ShapeDtypeStruct(shape, dtype)
    k = q.update(shape=(batch, length, heads // 4, width)) if "grouped" in features else q
    extras = {
        "padded": jax.ShapeDtypeStruct((batch, length), bool),
        "packed": jax.ShapeDtypeStruct((batch, length), jnp.int32),
        "pairs": jax.ShapeDtypeStruct((length, length), bool),
        "bias": jax.ShapeDtypeStruct((length, length), dtype),
        "score": jax.ShapeDtypeStruct((32, heads), jnp.float32),
        "dropout": jax.eval_shape(jax.random.key, 0),
    }

    def both_ways(q, k, v, d_out, given):
        mask = jf.Mask(given.get("padded"), given.get("packed"), given.get("pairs"))
        mask = mask.replace(rule=lambda at: (at.query - at.key < 256) | (at.key < 64)) if "rule" in features else mask
        options = {"causal": "causal" in features, "window": 256 if "window" in features else None}
        options |= {"mask": mask, "bias": given.get("bias"), "dropout": 0.1, "key": given.get("dropout")}
        options |= {"backend": backend}

        def attend(q, k, v, table):
            if table is None:
                return jf.attention(q, k, v, **options)
            out, logsumexp = jf.attention(q, k, v, score=jf.RelativeBias(table), return_logsumexp=True, **options)
            return out * jax.nn.sigmoid(logsumexp)[..., None].astype(dtype)

        out, pull_back = jax.vjp(attend, q, k, v, given.get("score"))
        return out, pull_back(d_out)

    return both_ways, q, k, k, q, {name: extras[name] for name in features if name in extras}


def params_of(cfg):
    return jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg)


def training_step(cfg, batch, length):
    """Adam's step on the next-token loss, followed by its state and its batch."""

    def loss_fn(params, tokens, key):
        return training.next_token_loss(jf.transformer(params, tokens, cfg, key=key), tokens)

    optimizer = optax.adam(1e-3)
    state = jax.eval_shape(lambda params: training.init_state(params, optimizer, jax.random.key(0)), params_of(cfg))
    return training.make_step(loss_fn, optimizer), state, jax.ShapeDtypeStruct((batch, length), jnp.int32)


def sharded_step(cfg, mesh, batch, length, split=("data",)):
    step, state, tokens = training_step(cfg, batch, length)
    specs = jf.partition_specs(state, cfg, mesh, fsdp="data", tensor="model")
    with jax.set_mesh(mesh):
        return build(step, shaped(state, mesh, specs), shaped(tokens, mesh, P(*split)))


def generation(cfg, batch, length, new):
    def run(params, prompt, valid, key):
        return jf.generate(params, prompt, cfg, max_new_tokens=new, mask=jf.Mask(valid), key=key, top_k=8, eos_id=1)

    prompt = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    return run, params_of(cfg), prompt, prompt.update(dtype=bool), jax.eval_shape(jax.random.key, 0)
