"""A GPT-2 checkpoint that is made without PyTorch."""

import json

import numpy as np
from helpers import normal
from safetensors.numpy import save_file

GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 6, "vocab_size": 10}
MODULES = {"ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,), "h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8)}
MODULES |= {"h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}
SHAPES = {"wte.weight": (10, 8), "wpe.weight": (6, 8)} | {f"{name}.weight": shape for name, shape in MODULES.items()}
SHAPES |= {f"{name}.bias": shape[-1:] for name, shape in MODULES.items()}
# Eighths, which every float dtype holds exactly.
TENSORS = {name: np.round(8 * normal(*shape, seed=i)) / 8 for i, (name, shape) in enumerate(SHAPES.items())}


def publish(folder, tensors=TENSORS, config=GPT2, shards=1, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding)
    files = {
        name: "model.safetensors" if shards == 1 else f"{i % shards}.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def publish_embedder(folder):
    (publish(folder) / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
