"""Write what users may have stored with a release: `python tests/freeze.py FOLDER`, with that release installed.

frozen.py lists what is written. The folder is committed and never written again, and test_release.py holds every later
version to it.
"""

import dataclasses
import importlib
import inspect
import json
import pickle
import re
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx, serialization
from frozen import MASK, ROWS, TOKENS, by_path, flat, logits_of

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import linen as jf_linen
from jaxformer.interop import nnx as jf_nnx

MODULES = ["jaxformer", "jaxformer.training", "jaxformer.plot", "jaxformer.interop.nnx", "jaxformer.interop.linen"]


def signature(fn):
    """Each argument's name, kind and default."""

    def spell(default):
        return re.sub(r" at 0x\w+", "", getattr(default, "__name__", repr(default)))

    arguments = inspect.signature(fn).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else spell(p.default)] for p in arguments]


def signatures():
    """Every public function and class, and the methods and properties that jaxformer gives those classes."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = signature(value)
            for kind in getattr(value, "__mro__", ()):
                fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
                for member in vars(kind) if kind.__module__.startswith("jaxformer") else ():
                    if member not in fields and (member == "__call__" or not member.startswith("_")):
                        method = getattr(value, member)
                        found[f"{module.__name__}:{name}.{member}"] = signature(method) if callable(method) else []
    return found


def freeze(row, folder):
    folder.mkdir(parents=True)
    trees = {name: row.build(name) for name in row.trees}
    params, cfg = trees[row.model], row.cfg
    cache = row.cache_after_four_tokens(params)
    expected = row.results()
    expected[row.logits] = logits_of(params, cfg)
    expected["decoded"] = jf.decode(params, TOKENS[:, 4:], cfg, cache)[0]
    for name, tree in trees.items():
        expected |= by_path(name, tree)
        jf.save(folder / f"{name}.safetensors", tree, row.trees[name][1])

    msgpacks = {file: trees[name] for file, name in row.msgpacks.items()} | {"cache": cache}
    if "linen" in row.modules:
        msgpacks["linen"] = jf_linen.Transformer.from_params(params)
    if "nnx" in row.modules:
        msgpacks["nnx"] = nnx.to_pure_dict(nnx.state(jf_nnx.Transformer(cfg, params=params), nnx.Param))
    for file, tree in msgpacks.items():
        (folder / f"{file}.msgpack").write_bytes(serialization.to_bytes(tree))
    (folder / "objects.pickle").write_bytes(pickle.dumps(jax.device_get(row.objects(trees, cache))))

    if row.exported:
        exported = jax.export.export(jax.jit(jf.transformer))(params, TOKENS, cfg, mask=MASK)
        (folder / "transformer.exported").write_bytes(exported.serialize())
        exported = jax.export.export(jax.jit(jf.decode))(params, TOKENS[:, 4:], cfg, cache)
        (folder / "decode.exported").write_bytes(exported.serialize())

    step = training.make_step(row.loss_fn, row.optimizer)
    state, _ = step(row.init_state(row.build(row.model), seed=9), TOKENS)
    with training.Checkpoints(folder / "checkpoints", cfg, resume=False, settings=row.settings) as checkpoints:
        checkpoints.save(state)
    for path in folder.rglob("commit_success.txt"):  # They hold this machine's paths.
        path.write_text("")
    without_key = jax.device_get(state.replace(key=jax.random.key_data(state.key)))
    (folder / "state.msgpack").write_bytes(serialization.to_bytes(without_key))
    expected["state"] = flat(state)
    expected["next loss"] = step(state, TOKENS)[1]["loss"]
    in_numpys_dtypes = {name: x.astype(np.float32) if x.dtype == "bfloat16" else x for name, x in expected.items()}
    np.savez_compressed(folder / "expected.npz", **in_numpys_dtypes)


def main(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps this machine's paths out of the exports.
    for row in ROWS:
        freeze(row, folder / row.folder)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(signatures().items()))
    (folder / "signatures.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
