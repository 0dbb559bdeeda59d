"""Write what users may have stored with a release: `python tests/freeze.py FOLDER`, with that release installed.

The folder is committed and never written again. test_release.py holds every later version to it.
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
import optax
from flax import nnx, serialization

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import linen as jf_linen
from jaxformer.interop import nnx as jf_nnx

MODULES = ["jaxformer", "jaxformer.training", "jaxformer.plot", "jaxformer.interop.nnx", "jaxformer.interop.linen"]
CFG = jf.Config(
    d_model=8, num_heads=2, num_kv_heads=1, num_layers=2, d_ff=12, vocab_size=7, causal=True, positions="rope",
    rope_scaling=jf.RopeScaling(factor=2, original_len=8), norm_placement="pre", gated=True, qk_norm=True,
    dropout=0.1, attention_dropout=0.2, ffn_dropout=0.3,
)  # fmt: skip
SCANNED = CFG.replace(scan_layers=True, positions="learned", max_len=9, tie_embeddings=True)
TOKENS = np.array([[3, 1, 4, 1, 5, 6], [2, 6, 5, 3, 5, 0]], np.int32)
MASK = jf.Mask(valid=np.arange(6) < np.array([[6], [4]]))
OPTIMIZER = optax.adamw(1e-2, mask=training.weight_decay_mask)


def loss_fn(params, tokens, key):
    return training.next_token_loss(jf.transformer(params, tokens, CFG, key=key), tokens)


def flat(state):
    return np.concatenate([np.ravel(x).astype(np.float32) for x in jax.tree.leaves((state.params, state.opt_state))])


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


def results():
    """What keys and plain calls give. Later versions must give the same."""
    found = {}
    for name, cfg in (("looped", CFG), ("scanned", SCANNED)):
        params = jf.init_transformer(jax.random.key(0), cfg)
        for path, leaf in jax.tree.leaves_with_path(params):
            found[f"{name}{jax.tree_util.keystr(path)}"] = leaf
        found[f"{name} logits"] = jf.transformer(params, TOKENS, cfg, mask=MASK)
        found[f"{name} dropout"] = jf.transformer(params, TOKENS, cfg, mask=MASK, key=jax.random.key(1))
        found[f"{name} sampled"] = jf.generate(params, TOKENS[:, :3], cfg, max_new_tokens=6, key=jax.random.key(2))
    params, x = jf.init_block(jax.random.key(3), CFG), jax.random.normal(jax.random.key(4), (2, 140, 8))
    found["block dropout"] = jf.block(params, x, CFG, key=jax.random.key(5))[:, -4:]
    found["nnx dropout"] = jf_nnx.Transformer(CFG, rngs=nnx.Rngs(6))(TOKENS)
    module, rngs = jf_linen.Transformer(CFG, deterministic=False), {"dropout": jax.random.key(7)}
    found["linen dropout"] = module.apply(module.init(rngs | {"params": jax.random.key(8)}, TOKENS), TOKENS, rngs=rngs)
    return found


def freeze(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps this machine's paths out of the exports.
    expected = results()
    params, scanned = (jf.init_transformer(jax.random.key(0), cfg) for cfg in (CFG, SCANNED))
    cache = jf.decode(params, TOKENS[:, :4], CFG, jf.init_cache(CFG, 2, 6))[1]
    expected["decoded"] = jf.decode(params, TOKENS[:, 4:], CFG, cache)[0]

    jf.save(folder / "looped.safetensors", params, CFG)
    jf.save(folder / "scanned.safetensors", scanned, SCANNED)
    (folder / "params.msgpack").write_bytes(serialization.to_bytes(params))
    (folder / "cache.msgpack").write_bytes(serialization.to_bytes(cache))
    (folder / "linen.msgpack").write_bytes(serialization.to_bytes(jf_linen.Transformer.from_params(params)))
    weights = nnx.to_pure_dict(nnx.state(jf_nnx.Transformer(CFG, params=params), nnx.Param))
    (folder / "nnx.msgpack").write_bytes(serialization.to_bytes(weights))
    counters = training.TrainState(None, None, None, np.int32(3), np.int32(1))
    (folder / "objects.pickle").write_bytes(pickle.dumps((params, CFG, MASK, cache, counters)))
    for name, args, kwargs in (("transformer", (), {"mask": MASK}), ("decode", (cache,), {})):
        tokens = TOKENS[:, 4:] if args else TOKENS
        exported = jax.export.export(jax.jit(getattr(jf, name)))(params, tokens, CFG, *args, **kwargs)
        (folder / f"{name}.exported").write_bytes(exported.serialize())

    step = training.make_step(loss_fn, OPTIMIZER)
    state, _ = step(training.init_state(params, OPTIMIZER, jax.random.key(9)), TOKENS)
    with training.Checkpoints(folder / "checkpoints", CFG, resume=False, settings={"seed": 9}) as checkpoints:
        checkpoints.save(state)
    for path in folder.rglob("commit_success.txt"):  # They hold this machine's paths.
        path.write_text("")
    expected["state"] = flat(state)
    expected["next loss"] = step(state, TOKENS)[1]["loss"]
    np.savez_compressed(folder / "expected.npz", **expected)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(signatures().items()))
    (folder / "signatures.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
