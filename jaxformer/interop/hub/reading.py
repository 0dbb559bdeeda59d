"""`from_pretrained`: a published checkpoint as ordinary params and a Config."""

import collections
import os
import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks
from jaxformer.inputs.config import Config, period
from jaxformer.interop.hub.families import read_or_refuse, recognise_or_refuse
from jaxformer.interop.hub.family import DECODER_TABLE, ENCODER_TABLE, SHARED_TABLE, Family, Settings
from jaxformer.interop.hub.multimodal import text_settings
from jaxformer.interop.hub.plan import Plan
from jaxformer.interop.hub.repository import ADAPTER, Repository
from jaxformer.interop.hub.tensors import Tensors, listed
from jaxformer.models.transformer import TransformerParams


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    revision: str | None = None,
    task_head: bool = False,
) -> tuple[TransformerParams, Config]:
    """Load a published model from the Hugging Face Hub or from a folder.

    The result is ordinary params and a `Config`, with the layers looped and not scanned. PyTorch is not needed.
    "Other libraries' models" in the manual lists the families that can be loaded.

    Only safetensors files are read, whole or sharded, so nothing is unpickled. Large tensors are read in pieces, which
    keeps the peak memory under 1.5 times the size of the loaded weights. MXFP4 and block-scaled FP8 weights are
    dequantised to `dtype`. Tensor names may lack the model's prefix, use `gamma` and `beta`, carry a wrapper's prefix
    such as `_orig_mod.`, or be those that Transformers writes with `save_original_format=False`. Two embedding tables
    that the config ties stay separate if their values differ, as in Transformers.

    A multimodal checkpoint loads as its text model. A warning names the weights that are left out, such as a vision
    tower, or a task head without `task_head=True`. A pooler, a mask token and saved buffers are skipped silently.

    All files of one call come from the same commit. The tokenizer and the other small files are fetched too, so that
    `pretrained_info` and `save_pretrained` then work offline. A model in the Hugging Face cache needs no network.

    These settings are refused, with an error that names the field:

    | Family | Refused |
    |---|---|
    | All | Pruned heads, an `is_causal` that contradicts the family, FP8 with `activation_scheme="static"` |
    | All but Gemma 4 | `per_layer_config` |
    | All with RoPE | `dynamic` and `longrope` scaling; a `rope_scaling` that hides the base in `rope_parameters` |
    | All but GPT-NeoX, Phi-3, GLM, the Qwen hybrids, Gemma 4 | `partial_rotary_factor` |
    | Gemma 3, Gemma 4, OLMo 3, ModernBERT | One set of `rope_parameters` for all layers; YaRN with `truncate=False` |
    | BERT, RoBERTa | Relative positions, `add_cross_attention` |
    | MPNet | Other than 32 buckets of relative positions, or a maximum distance other than 128 |
    | GPT-2 | `add_cross_attention`, unscaled attention, attention scaled by the layer's index |
    | GPT-NeoX, ModernBERT | A `head_dim` other than the width divided by the number of heads |
    | OPT | A `word_embed_proj_dim` other than the width; norms without weights |
    | Phi-3 | Any RoPE scaling |
    | Gemma 1 to 4 | `use_bidirectional_attention`, except for Gemma 4's `"vision"` |
    | Gemma 3 | `attn_logit_softcapping` |
    | Gemma 4 | `rope_scaling`; a `vocab_size_per_layer_input` below `vocab_size` |
    | Gemma 4 | A `per_layer_config` that sets anything but `num_key_value_heads` and `head_dim` |
    | DeepSeek-V3, GLM | A `scoring_func`, `topk_method` or `moe_layer_freq` other than DeepSeek-V3's |
    | DeepSeek-V3 | Fewer key heads than query heads; a `head_dim` other than `qk_rope_head_dim` |
    | BART, Marian | `is_encoder_decoder=False`, `normalize_before`, `add_final_layer_norm` |
    | Whisper | `is_encoder_decoder=False`; checkpoints for audio classification, or of the decoder alone |

    Args:
        name_or_folder: A model's name on the Hub, such as `"distilbert/distilgpt2"`, or a folder that holds
            `config.json` and the weights. The folder may be in a bucket. A name needs the `hub` extra.
        dtype: The dtype of the weights, in which the model also computes. T5, Gemma 3 and gpt-oss overflow float16,
            so with float16 weights they compute in float32. A few small weights stay in float32: the decay rates of
            recurrent layers, the routers of DeepSeek-V3 and GLM, and norm scales that the file stores minus 1.
        revision: A branch, tag or commit on the Hub. The default is the main branch. It cannot be given with a folder.
        task_head: Whether to load the checkpoint's head for classification, token tagging or question answering, as a
            `TaskHead`. `transformer` then returns the logits of that head.

    Returns:
        A pair `(params, cfg)` of `TransformerParams` and `Config`. If no head is loaded, `params.head` is None, and
        `encode` gives the hidden states.

    Raises:
        ValueError: If the family or one of its settings is not implemented, or if the weights do not match
            `config.json`. Also if `task_head` is True and the model has no task head. Also if the output depends on
            something that cannot be loaded: a PEFT adapter, a class of the model's own code, or a sentence-transformers
            module other than pooling and normalisation.
        FileNotFoundError: If the model, its `config.json` or its safetensors weights do not exist. A gated or private
            model also gives this error until you log in.
        ConnectionError: If a file is not in the local cache and cannot be downloaded.
        ImportError: If a name is given and `huggingface_hub` is not installed.
    """
    dtype, task_head = checks.float_dtype("dtype", dtype), checks.flag("task_head", task_head)
    with Repository(name_or_folder, revision) as repository:
        return _import(repository, dtype, task_head)


def _import(repository: Repository, dtype: Any, task_head: bool) -> tuple[TransformerParams, Config]:
    name, published = repository.name, text_settings(repository.settings())
    family, settings, cfg = recognise_or_refuse(published, name)
    _refuse_additions(repository, published, family)
    checkpoint = Tensors(repository.weight_files(), family.prefix, settings)
    family = checkpoint.naming_of(family)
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
    places = read_or_refuse(lambda s: plan.replace(settings=family.defaults | s).model(), settings, name)
    jax.tree.map(checkpoint.check, places)

    unused = {plain: stored for plain, stored in checkpoint.unused().items() if not plain.startswith(family.unused)}
    checkpoint.problems += [
        f"{stored} has no place in this model" for plain, stored in unused.items() if family.is_in_a_layer(plain)
    ]
    if checkpoint.problems:
        problems = list(dict.fromkeys(checkpoint.problems))  # Several places may lie in one tensor.
        raise ValueError(f"cannot load {name}: {listed(problems, '; ')}")
    if unused:
        hint = ". Pass task_head=True to keep its head" if not task_head and family.task_of(settings) else ""
        warnings.warn(f"{name}: left out {_summary(unused)}{hint}", stacklevel=3)
    params = jax.tree.map(lambda place: checkpoint.read(place, dtype), places)
    dtypes = {"param_dtype": dtype}
    if family.overflows_float16 and dtype == jnp.float16:
        dtypes["dtype"] = jnp.float32
    encoder = None if plan.cfg.encoder is None else plan.cfg.encoder.replace(**dtypes)
    return params, plan.cfg.replace(**dtypes, encoder=encoder)


def _refuse_additions(repository: Repository, published: Settings, family: Family) -> None:
    """Raise for whatever else the repository holds that would change the model's output."""
    repository.modules()
    if repository.has(ADAPTER):
        raise ValueError(
            f"{repository.name} holds a PEFT adapter beside its base model, and adapters cannot be loaded. Merge it "
            f"with PEFT's merge_and_unload, or for the base alone, use a copy of the folder without {ADAPTER}"
        )
    # Many models ship the code from which Transformers' class was made, under that class's name.
    endings = "|".join([family.base_class, *family.heads, r"For[A-Z]\w+"])
    classes = published.get("auto_map")
    for auto, code in classes.items() if isinstance(classes, dict) else ():
        if auto.startswith("AutoModel") and not re.search(rf"\.{family.name}({endings})$", str(code)):
            raise ValueError(
                f"{repository.name} runs its own code, {code!r:.80}, which cannot be loaded. If it computes the same "
                f"as Transformers' {family.name}, use a copy of the folder with no auto_map in its config.json"
            )


def _summary(tensors: dict[str, str]) -> str:
    """A few tensors by name, or many by module."""
    if len(tensors) <= 8:
        return ", ".join(sorted(tensors.values()))
    counts = collections.Counter(re.sub(r"(?<!layers)\..*", "", plain) for plain in tensors)
    return listed([f"{module} ({count} tensors)" for module, count in sorted(counts.items())], ", ")


def _with_untied_tables(plan: Plan, checkpoint: Tensors) -> Plan:
    """Where the file gives one side a table that differs from the shared one, Transformers does not tie the two."""
    family = plan.family
    tables = family.names.get("tokens")
    if family.encoder_names is None and isinstance(tables, tuple) and ENCODER_TABLE in tables:  # An encoder alone.
        own_first = {**family.names, "tokens": (ENCODER_TABLE, SHARED_TABLE, DECODER_TABLE)}
        return plan.replace(family=family.replace(names=own_first))
    if not family.shares_table:
        return plan
    shared = checkpoint.find(*(f"{module}.weight" for module in family.names["tokens"]))
    if not any(
        checkpoint.differ(shared, checkpoint.find(f"{table}.weight")) for table in (ENCODER_TABLE, DECODER_TABLE)
    ):
        return plan
    family = family.replace(names={**family.names, "tokens": (DECODER_TABLE, SHARED_TABLE)})
    return plan.replace(family=family).with_encoder_table(ENCODER_TABLE, SHARED_TABLE)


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
