"""Train a byte-level language model on your own text files, on one device, several, or several hosts."""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from byte_corpus import START, VOCAB, Corpus, spread
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from tqdm import tqdm

import jaxformer as jf
from jaxformer import training
from train_toy import keep_earlier_results

VALIDATION_WINDOWS = 512


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("files", type=os.path.expanduser, nargs="+", help="text files in any encoding, or folders of them")
    add("--glob", default="*", help="which files to take from a folder")
    add("--out", default="runs/text", help="for checkpoints and results: a folder that all hosts share, or on gs://")
    add("--exclude", metavar="NAME", help="leave out files and folders of this name")
    add("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    sizes = {
        "steps": (1500, "optimizer steps"), "batch": (16, "windows per step, over all devices"),
        "microbatches": (1, "parts to cut each batch into"), "length": (128, "bytes per window"),
        "d-model": (128, "width"), "heads": (4, "attention heads"), "layers": (3, "blocks"),
        "every": (500, "steps between checkpoints, validations and samples"),
    }  # fmt: skip
    for name, (default, text) in sizes.items():
        add(f"--{name}", type=int, default=default, help=text)
    add("--learning-rate", type=float, default=4e-3, help="AdamW's peak")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the activations")
    add("--seed", type=int, default=0, help="for the weights and the order of the data")
    add("--mesh", metavar="DATA,TENSOR", help="devices for FSDP and for tensor parallelism; by default all for FSDP")
    add("--distributed", action="store_true", help="several hosts, found by JAX (TPU slices, Slurm, Open MPI)")
    add("--coordinator", metavar="HOST:PORT", help="several hosts, named by hand: the address of process 0")
    add("--processes", type=int, help="with --coordinator: how many")
    add("--process-id", type=int, help="with --coordinator: which this is")
    args = parser.parse_args()
    if "://" in args.out and not args.out.startswith("gs://"):
        parser.error(f"--out must be a local folder or a gs:// URL, got {args.out}")
    args.files, args.out = [Path(name) for name in args.files], epath.Path(args.out).expanduser()
    for name, least in (dict.fromkeys(sizes, 1) | {"length": 2, "seed": 0}).items():
        if getattr(args, name.replace("-", "_")) < least:
            parser.error(f"--{name} must be at least {least}")
    if not 0 < args.learning_rate < math.inf:
        parser.error("--learning-rate must be positive and finite")
    if len({value is None for value in (args.coordinator, args.processes, args.process_id)}) > 1:
        parser.error("--coordinator, --processes and --process-id go together")
    return args


def make_mesh(args: argparse.Namespace) -> jax.sharding.Mesh:
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,  # Otherwise it listens on every interface.
            cluster_detection_method="deactivate",
        )
    elif args.distributed:
        jax.distributed.initialize()
    parts = (args.mesh or f"{jax.device_count()},1").split(",")
    if len(parts) != 2 or not all(map(str.isdecimal, parts)) or math.prod(map(int, parts)) != jax.device_count():
        raise ValueError(
            f"--mesh must be two numbers whose product is the {jax.device_count()} devices, got {args.mesh}"
        )
    if args.batch % (int(parts[0]) * args.microbatches):
        raise ValueError(
            f"--batch {args.batch} must be a multiple of {parts[0]} data devices × {args.microbatches} microbatches"
        )
    return jax.make_mesh(tuple(map(int, parts)), ("data", "tensor"))


def printable(ids: np.ndarray) -> str:
    """A sample as text that cannot steer the terminal."""
    text = bytes(i for i in ids.tolist() if 0 <= i < START).decode("utf-8", "backslashreplace")
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def train(args: argparse.Namespace, corpus: Corpus, mesh: jax.sharding.Mesh) -> None:
    cfg = jf.Config(
        d_model=args.d_model, num_heads=args.heads, num_layers=args.layers, vocab_size=VOCAB, dtype=args.dtype,
        causal=True, positions="rope", norm_placement="pre", norm="rms", use_bias=False, activation="gelu_tanh",
    )  # fmt: skip
    leader, held_out = jax.process_index() == 0, spread(corpus.validation, VALIDATION_WINDOWS)
    say = tqdm.write if leader else lambda text: None

    def load(windows: np.ndarray) -> jax.Array:
        """Each host reads only the rows that its devices hold."""
        sharding = NamedSharding(mesh, PartitionSpec("data"))
        return jax.make_array_from_callback(
            (len(windows), args.length), sharding, lambda at: corpus.read(windows[at[0]])
        )

    @jax.jit
    def loss_fn(params, tokens, key, rows=None):
        mask = jf.Mask(segments=jnp.cumsum(tokens == START, axis=1))  # Files are packed, and do not see each other.
        weights = None if rows is None else jnp.broadcast_to(jnp.arange(len(tokens))[:, None] < rows, tokens.shape)
        logits = jf.transformer(params, tokens, cfg, mask=mask, key=key)
        return training.next_token_loss(logits, tokens, mask=mask, weights=weights)

    def report(state: training.TrainState) -> float:
        """Print the validation loss and a sample, and return the first in bits per byte."""
        parts = np.split(held_out, range(args.batch, len(held_out), args.batch))
        results = []
        for part in parts:  # One at a time: on CPUs, the collectives of programs that overlap can deadlock.
            result = loss_fn(state.params, load(np.resize(part, args.batch)), None, len(part))
            results.append(jax.block_until_ready(result))
        losses, counts = np.array(jax.device_get(results)).T
        bits = float(losses @ counts / max(counts.sum(), 1) / math.log(2))
        options = {
            "max_new_tokens": min(args.length - 1, 256),
            "key": jax.random.key(int(state.step)),
            "temperature": 0.8,
        }
        sample = np.asarray(jf.generate(state.params, np.array([START]), cfg, **options))
        say(f"--- step {state.step}: validation {bits:.3f} bits per byte. A sample:\n{printable(sample)}")
        return bits

    schedule = optax.warmup_cosine_decay_schedule(
        0, args.learning_rate, args.steps // 20, args.steps, args.learning_rate / 20
    )
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask=training.weight_decay_mask)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    init_key, train_key = jax.random.split(jax.random.key(args.seed))
    params = jf.init_sharded(jf.init_transformer, init_key, cfg, mesh, fsdp="data", tensor="tensor")
    state = training.init_state(params, optimizer, train_key)
    step = training.make_step(loss_fn, optimizer, microbatches=args.microbatches)
    say(f"{corpus.size:,} bytes in {len(corpus.files)} files; {sum(x.size for x in jax.tree.leaves(params)):,} weights")
    del params  # The state has its own copy.
    if leader:
        keep_earlier_results(args.out, args.resume)

    settings = {name: getattr(args, name) for name in ("seed", "batch", "length", "learning_rate")} | {
        "text": corpus.fingerprint
    }
    seconds = []
    with training.Checkpoints(
        args.out / "checkpoints", cfg, resume=args.resume, every=args.every, settings=settings
    ) as saved:
        state = saved.restore(state)
        with tqdm(
            range(int(state.step), args.steps), initial=int(state.step), total=args.steps, disable=not leader
        ) as bar:
            for index in bar:
                start = time.perf_counter()
                state, metrics = step(state, load(corpus.training_windows(args.seed, index, args.batch)))
                if not metrics["finite"]:
                    say(f"step {index} was skipped: its gradient was not finite")
                seconds.append(time.perf_counter() - start)
                rate = args.batch * args.length / seconds[-1]
                bar.set_postfix_str(
                    f"{float(metrics['loss']) / math.log(2):.3f} bits/byte, {rate:,.0f} tokens/s", refresh=False
                )
                saved.update(state)
                if (index + 1) % args.every == 0 and index + 1 < args.steps:
                    report(state)

    results = {"bits_per_byte": report(state), "steps": int(state.step), "skipped": int(state.skipped)}
    params = multihost_utils.process_allgather(state.params, tiled=True)
    if leader:
        results["bigram_bits_per_byte"] = corpus.bigram_bits(held_out)
        results["tokens_per_second"] = args.batch * args.length / float(np.median(seconds)) if seconds else None
        jf.save(args.out / "model.safetensors", params, cfg)
        (args.out / "metrics.json").write_text(json.dumps(results, indent=2) + "\n")
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    args = parse()
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        corpus, mesh = Corpus(args.files, args.glob, args.length, args.exclude, Path(args.out)), make_mesh(args)
        with jax.set_mesh(mesh):
            train(args, corpus, mesh)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
