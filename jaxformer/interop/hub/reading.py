"""`from_pretrained`: a published checkpoint as ordinary params and a Config."""

import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks
from jaxformer.blocks import BlockParams, StackParams
from jaxformer.config import Config
from jaxformer.embedding import EmbeddingParams
from jaxformer.interop.hub.families import Family, Settings, recognise
from jaxformer.interop.hub.repository import Repository
from jaxformer.interop.hub.tensors import Tensors
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.linear import Linear
from jaxformer.layers.multi_head import AttentionParams
from jaxformer.layers.norms import Norm
from jaxformer.model import HeadParams, TransformerParams


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.float32, revision: str | None = None
) -> tuple[TransformerParams, Config]:
    """A BERT, RoBERTa, GPT-2, Llama, Mistral, Qwen2 or Qwen3 model, from a Hugging Face name or a folder.

    Only safetensors weights are read. A checkpoint with another task's head loads without it, and a warning names
    what was left out. `revision` is a branch, tag or commit on the Hub.
    """
    dtype = checks.float_dtype("dtype", dtype)
    with Repository(name_or_folder, revision) as repository:
        return _import(repository, dtype)


def _import(repository: Repository, dtype: Any) -> tuple[TransformerParams, Config]:
    published = repository.settings()
    try:
        family, settings, cfg = recognise(published)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot import {repository.name}: in config.json, {reason}") from error

    if "auto_map" in published:
        warnings.warn(
            f"{repository.name} ships code of its own (auto_map), which is ignored: "
            f"it loads as plain {settings['model_type']}",
            stacklevel=3,
        )
    checkpoint = Tensors(repository.weight_files(), family.prefix)
    if cfg.num_layers > len(checkpoint.tensors):
        raise ValueError(
            f"cannot import {repository.name}: config.json has {cfg.num_layers} layers, "
            f"but the weights hold only {len(checkpoint.tensors)} tensors"
        )
    plan = _Plan(checkpoint, family, settings, cfg)
    params, unused = plan.model(), checkpoint.unused()
    layers = family.layer.partition("{")[0]
    checkpoint.problems += [f"{unused[name]} has no place in this model" for name in unused if name.startswith(layers)]
    if checkpoint.problems:
        raise ValueError(f"cannot import {repository.name}: {_listed(checkpoint.problems, '; ')}")
    if not all(name.startswith("pooler.") for name in unused):
        warnings.warn(f"{repository.name}: left out {_listed(sorted(unused.values()), ', ')}", stacklevel=3)
    if extras := repository.extras():
        warnings.warn(f"{repository.name}: left out {' and '.join(extras)}", stacklevel=3)
    params = jax.tree.map(lambda wanted: checkpoint.read(wanted, dtype), params)
    return params, cfg.replace(param_dtype=dtype, tie_embeddings=plan.tied)


def _listed(items: list[str], separator: str, most: int = 12) -> str:
    return separator.join(items[:most]) + (f"{separator}and {len(items) - most} more" if len(items) > most else "")


class _Plan:
    """Builds the params with a `Wanted` at each leaf, so that every fault is known before anything is read."""

    def __init__(self, checkpoint: Tensors, family: Family, settings: Settings, cfg: Config) -> None:
        self.checkpoint, self.family, self.settings, self.cfg = checkpoint, family, settings, cfg
        self.want: Any = checkpoint.want
        self.table, self.unembedding = (f"{family.parts[part]}.weight" for part in ("tokens", "head"))
        self.tied = cfg.tie_embeddings and not checkpoint.differ(self.table, self.unembedding)

    def linear(self, module: str, d_in: int, d_out: int, bias: bool = True, **part: Any) -> Linear:
        shape = (d_in, d_out) if self.family.kernels_are_in_out else (d_out, d_in)
        kernel = self.want(f"{module}.weight", shape, transposed=not self.family.kernels_are_in_out, **part)
        return Linear(kernel, self.want(f"{module}.bias", (d_out,), **part) if bias else None)

    def norm(self, module: str | None, size: int | None = None) -> Norm | None:
        if module is None:
            return None
        shape = (size or self.cfg.d_model,)
        scale = self.want(f"{module}.weight", shape)
        return Norm(scale, self.want(f"{module}.bias", shape) if self.cfg.norm == "layer" else None)

    def block(self, index: int) -> BlockParams:
        cfg, d = self.cfg, self.cfg.d_model
        modules = {part: self.family.layer.format(index) + name for part, name in self.family.layer_parts.items()}

        def linear(part: str, d_in: int, d_out: int) -> Linear:
            return self.linear(modules[part], d_in, d_out, self.family.has_bias(self.settings, part))

        width, kv_width = cfg.num_heads * cfg.head_size, cfg.kv_heads * cfg.head_size
        if "query_key_value" in modules:
            query, key, value = (self.linear(modules["query_key_value"], d, 3 * d, third=i) for i in range(3))
        else:
            query, key, value = linear("query", d, width), linear("key", d, kv_width), linear("value", d, kv_width)
        query_norm, key_norm = (self.norm(modules.get(part), cfg.head_size) for part in ("query_norm", "key_norm"))
        gate = linear("gate", d, cfg.ffn_size) if cfg.gated else None
        return BlockParams(
            AttentionParams(query, key, value, linear("out", width, d), query_norm, key_norm),
            self.norm(modules["attention_norm"]),
            FeedForwardParams(linear("up", d, cfg.ffn_size), linear("down", cfg.ffn_size, d), gate),
            self.norm(modules["ffn_norm"]),
        )

    def embedding(self) -> EmbeddingParams:
        cfg, parts, skip = self.cfg, self.family.parts, self.family.unused_positions(self.settings)

        def table(part: str, rows: Any, **options: Any) -> Any:
            return self.want(f"{parts[part]}.weight", (rows, cfg.d_model), **options) if part in parts else None

        return EmbeddingParams(
            self.want([self.table, self.unembedding] if self.tied else self.table, (cfg.vocab_size, cfg.d_model)),
            table("positions", (cfg.max_len or 0) + skip, skip_rows=skip),
            table("token_types", self.settings.get("type_vocab_size")),
            self.norm(parts.get("embedding_norm")),
        )

    def head(self) -> HeadParams | None:
        cfg, parts, present = self.cfg, self.family.parts, self.checkpoint.tensors
        masked = "head_transform" in parts
        promised = any(kind in str(self.settings.get("architectures")) for kind in ("CausalLM", "LMHead"))
        if masked and not any(name.startswith(f"{parts['head_bias']}.") for name in present):
            return None
        if not (masked or self.tied or promised or self.unembedding in present):
            return None
        kernel = None if self.tied else self.want(self.unembedding, (cfg.vocab_size, cfg.d_model), transposed=True)
        if not masked:
            return HeadParams(kernel=kernel)
        bias = self.want([f"{parts['head']}.bias", f"{parts['head_bias']}.bias"], (cfg.vocab_size,))
        transform = self.linear(parts["head_transform"], cfg.d_model, cfg.d_model)
        return HeadParams(transform, self.norm(parts["head_norm"]), kernel, bias)

    def model(self) -> TransformerParams:
        blocks = tuple(self.block(index) for index in range(self.cfg.num_layers))
        stack = StackParams(blocks, self.norm(self.family.parts.get("final_norm")))
        return TransformerParams(self.embedding(), stack, self.head())
