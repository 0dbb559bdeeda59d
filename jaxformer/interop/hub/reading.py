"""`from_pretrained`: a published checkpoint as ordinary params and a Config."""

import collections
import dataclasses
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks
from jaxformer.config import Config, period
from jaxformer.interop.hub.families import recognise_or_refuse
from jaxformer.interop.hub.family import DECODER_TABLE, ENCODER_TABLE, SHARED_TABLE
from jaxformer.interop.hub.labels import warn_of_pooling
from jaxformer.interop.hub.multimodal import is_multimodal, text_settings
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
    """Load a published model from the Hugging Face Hub or from a folder.

    The result is ordinary params and a `Config`, with the layers looped and not scanned. PyTorch is not needed, and
    only safetensors files are read. "Supported model families" in the manual lists the models that can be loaded.

    A multimodal checkpoint loads as its text model. MXFP4 and block-scaled FP8 weights are dequantised. A warning names
    any weights that are left out, unless the output does not depend on them, as with a pooler.

    Args:
        name_or_folder: A model's name on the Hub, such as `"distilbert/distilgpt2"`, or a folder that holds
            `config.json` and the weights. The folder may be in a bucket. A name needs the `hub` extra.
        dtype: The dtype of the weights, in which the model also computes. T5 and Gemma 3 overflow float16, so with
            float16 weights they compute in float32.
        revision: A branch, tag or commit on the Hub. The default is the main branch. It cannot be given with a folder.
        task_head: Whether to load the checkpoint's head for classification, token tagging or question answering, as a
            `TaskHead`. `transformer` then returns the logits of that head.

    Returns:
        A pair `(params, cfg)` of `TransformerParams` and `Config`. If no head is loaded, `params.head` is None, and
        `encode` gives the hidden states.

    Raises:
        ValueError: If the family or one of its settings is not implemented, or if the weights do not match
            `config.json`. Also if `task_head` is True and the model has no task head.
        FileNotFoundError: If the model, its `config.json` or its safetensors weights do not exist. A gated or private
            model also gives this error until you log in.
        ConnectionError: If a file is not in the local cache and cannot be downloaded.
        ImportError: If a name is given and `huggingface_hub` is not installed.
    """
    dtype, task_head = checks.float_dtype("dtype", dtype), checks.flag("task_head", task_head)
    with Repository(name_or_folder, revision) as repository:
        return _import(repository, dtype, task_head)


def _import(repository: Repository, dtype: Any, task_head: bool) -> tuple[TransformerParams, Config]:
    name, whole = repository.name, repository.settings()
    published = text_settings(whole)
    family, settings, cfg = recognise_or_refuse(published, name)
    if "auto_map" in published:
        warnings.warn(
            f"{name} has custom code (auto_map), which is ignored: it loads as a plain {settings['model_type']}",
            stacklevel=3,
        )
    checkpoint = Tensors(repository.weight_files(), family.prefix, settings)
    if family.renaming is not None and any(family.renaming.sign in tensor for tensor in checkpoint.tensors):
        family = family.renamed(family.renaming)
    has_a_module_each = "expert" in family.names and "all_downs" not in family.names
    experts = max(layer.num_experts or 0 for layer in period(cfg)) if has_a_module_each else 0
    for what, count in (("layers", cfg.num_layers), ("experts", experts)):
        if count > len(checkpoint.tensors):
            raise ValueError(
                f"cannot load {name}: config.json has {count} {what}, "
                f"but the weights hold only {len(checkpoint.tensors)} tensors"
            )
    plan = _with_untied_tables(Plan(family, settings, cfg, None), checkpoint)
    plan = _with_task_head(plan, checkpoint) if task_head else _with_vocabulary_head(plan, checkpoint)
    places = plan.model()
    jax.tree.map(checkpoint.check, places)

    unused = {plain: stored for plain, stored in checkpoint.unused().items() if not plain.startswith(family.unused)}
    layers = tuple(names["layer"].partition("{")[0] for names in (family.names, family.encoder_names) if names)
    checkpoint.problems += [
        f"{unused[plain]} has no place in this model"
        for plain in unused
        if plain.startswith(layers) and not plain.startswith(family.extra_layers)
    ]
    if checkpoint.problems:
        problems = list(dict.fromkeys(checkpoint.problems))  # Several places may lie in one tensor.
        raise ValueError(f"cannot load {name}: {_listed(problems, '; ')}")
    if unused and is_multimodal(whole):
        counts = collections.Counter(plain.partition(".")[0] for plain in unused)
        modules = [f"{module} ({count} tensors)" for module, count in sorted(counts.items())]
        warnings.warn(f"{name}: loaded the text model only, and left out {_listed(modules, ', ')}", stacklevel=3)
    elif unused:
        hint = ". Pass task_head=True to keep its head" if not task_head and family.task_of(settings) else ""
        warnings.warn(f"{name}: left out {_listed(sorted(unused.values()), ', ')}{hint}", stacklevel=3)
    if extras := repository.extras():
        warnings.warn(f"{name}: left out {' and '.join(extras)}", stacklevel=3)
    warn_of_pooling(plan, name, stacklevel=4)
    params = jax.tree.map(lambda place: checkpoint.read(place, dtype), places)
    dtypes = {"param_dtype": dtype}
    if family.overflows_float16 and dtype == jnp.float16:
        dtypes["dtype"] = jnp.float32
    encoder = None if plan.cfg.encoder is None else plan.cfg.encoder.replace(**dtypes)
    return params, plan.cfg.replace(**dtypes, encoder=encoder)


def _listed(items: list[str], separator: str, most: int = 12) -> str:
    return separator.join(items[:most]) + (f"{separator}and {len(items) - most} more" if len(items) > most else "")


def _with_untied_tables(plan: Plan, checkpoint: Tensors) -> Plan:
    """Where the file gives one side a table that differs from the shared one, Transformers does not tie the two."""
    family = plan.family
    tables = family.names.get("tokens")
    if family.encoder_names is None and isinstance(tables, tuple) and ENCODER_TABLE in tables:  # An encoder alone.
        own_first = {**family.names, "tokens": (ENCODER_TABLE, SHARED_TABLE, DECODER_TABLE)}
        return dataclasses.replace(plan, family=family.replace(names=own_first))
    if not family.shares_table:
        return plan
    shared = checkpoint.find(*(f"{module}.weight" for module in family.names["tokens"]))
    if not any(
        checkpoint.differ(shared, checkpoint.find(f"{table}.weight")) for table in (ENCODER_TABLE, DECODER_TABLE)
    ):
        return plan
    family = family.replace(names={**family.names, "tokens": (DECODER_TABLE, SHARED_TABLE)})
    return dataclasses.replace(plan, family=family).with_encoder_table(ENCODER_TABLE, SHARED_TABLE)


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
    kernel, shared = checkpoint.find(f"{head.kernel}.weight"), checkpoint.find(f"{SHARED_TABLE}.weight")
    if kernel is None and cfg.tie_embeddings and checkpoint.differ(table, shared) and SHARED_TABLE in tables:
        # The head stays tied to the shared table, though the decoder is not.
        head, kernel = head._replace(kernel=SHARED_TABLE), shared
    cfg = cfg.replace(tie_embeddings=cfg.tie_embeddings and not checkpoint.differ(table, kernel))
    if head.transform is not None:
        is_there = checkpoint.find(f"{head.transform}.weight", *head.bias) is not None
    else:
        is_promised = family.vocabulary_head.removeprefix("For") in str(settings.get("architectures"))
        is_there = cfg.tie_embeddings or is_promised or kernel is not None
    return Plan(family, settings, cfg, head if is_there else None)
