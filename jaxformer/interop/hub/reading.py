"""`from_pretrained`: a published checkpoint as ordinary params and a Config."""

import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks
from jaxformer.config import Config
from jaxformer.interop.hub.families import recognise_or_refuse
from jaxformer.interop.hub.plan import Plan
from jaxformer.interop.hub.repository import Repository
from jaxformer.interop.hub.tensors import Tensors
from jaxformer.model import TransformerParams


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    revision: str | None = None,
    task_head: bool = False,
) -> tuple[TransformerParams, Config]:
    """A model of one of the families in docs/pretrained.md, from a Hugging Face name or a folder.

    Only safetensors weights are read. With `task_head`, a classifier, tagger or span head is kept, and `transformer`
    gives its logits. Otherwise a warning names what was left out. `revision` is a branch, tag or commit on the Hub.
    """
    dtype, task_head = checks.float_dtype("dtype", dtype), checks.flag("task_head", task_head)
    with Repository(name_or_folder, revision) as repository:
        return _import(repository, dtype, task_head)


def _import(repository: Repository, dtype: Any, task_head: bool) -> tuple[TransformerParams, Config]:
    name, published = repository.name, repository.settings()
    family, settings, cfg = recognise_or_refuse(published, name)
    if "auto_map" in published:
        warnings.warn(
            f"{name} ships code of its own (auto_map), which is ignored: it loads as plain {settings['model_type']}",
            stacklevel=3,
        )
    checkpoint = Tensors(repository.weight_files(), family.prefix)
    for what, count in (("layers", cfg.num_layers), ("experts", cfg.for_layer(cfg.num_layers - 1).num_experts or 0)):
        if count > len(checkpoint.tensors):
            raise ValueError(
                f"cannot import {name}: config.json has {count} {what}, "
                f"but the weights hold only {len(checkpoint.tensors)} tensors"
            )
    plan = (_with_task_head if task_head else _with_vocabulary_head)(Plan(family, settings, cfg, None), checkpoint)
    places = plan.model()
    jax.tree.map(checkpoint.check, places)

    unused = {plain: stored for plain, stored in checkpoint.unused().items() if not plain.startswith(family.unused)}
    layers = tuple(names["layer"].partition("{")[0] for names in (family.names, family.encoder_names) if names)
    checkpoint.problems += [
        f"{unused[plain]} has no place in this model" for plain in unused if plain.startswith(layers)
    ]
    if checkpoint.problems:
        raise ValueError(f"cannot import {name}: {_listed(checkpoint.problems, '; ')}")
    if unused:
        hint = ". Pass task_head=True to keep its head" if not task_head and family.task_of(settings) else ""
        warnings.warn(f"{name}: left out {_listed(sorted(unused.values()), ', ')}{hint}", stacklevel=3)
    if extras := repository.extras():
        warnings.warn(f"{name}: left out {' and '.join(extras)}", stacklevel=3)
    encoder = cfg.encoder and cfg.encoder.replace(param_dtype=dtype)
    params = jax.tree.map(lambda place: checkpoint.read(place, dtype), places)
    return params, plan.cfg.replace(param_dtype=dtype, encoder=encoder)


def _listed(items: list[str], separator: str, most: int = 12) -> str:
    return separator.join(items[:most]) + (f"{separator}and {len(items) - most} more" if len(items) > most else "")


def _with_task_head(plan: Plan, checkpoint: Tensors) -> Plan:
    family, settings = plan.family, plan.settings
    if (head := family.task_of(settings)) is None:
        tasks = [family.name + ending for ending, head in family.heads.items() if head.classifier is not None]
        raise ValueError(
            f"task_head=True, but config.json has architectures={settings.get('architectures')}. "
            f"The task heads of this family are {', '.join(tasks) or 'none'}"
        )
    stored = checkpoint.find(f"{head.classifier}.weight")
    return Plan(family, settings, plan.cfg, head, labels=stored.shape[0] if stored and stored.shape else 0)


def _with_vocabulary_head(plan: Plan, checkpoint: Tensors) -> Plan:
    """The head over the vocabulary, if the checkpoint has one, and whether it really is tied."""
    family, settings, cfg = plan.family, plan.settings, plan.cfg
    if family.vocabulary_head is None:
        return plan
    head, tables = family.heads[family.vocabulary_head], family.names["tokens"]
    table = checkpoint.find(*(f"{name}.weight" for name in ([tables] if isinstance(tables, str) else tables)))
    kernel = checkpoint.find(f"{head.kernel}.weight")
    cfg = cfg.replace(tie_embeddings=cfg.tie_embeddings and not checkpoint.differ(table, kernel))
    if head.transform is not None:
        is_there = checkpoint.find(f"{head.transform}.weight", *head.bias) is not None
    else:
        is_promised = family.vocabulary_head.removeprefix("For") in str(settings.get("architectures"))
        is_there = cfg.tie_embeddings or is_promised or kernel is not None
    return Plan(family, settings, cfg, head if is_there else None)
