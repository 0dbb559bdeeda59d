"""`save_pretrained`: params as a folder that Transformers loads."""

import dataclasses
import functools
import json
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from jaxformer._core import checks, parts
from jaxformer._core.parts import as_shapes
from jaxformer.inputs.config import Config
from jaxformer.interop.hub.amending import amended, has_more_tokens
from jaxformer.interop.hub.families import recognise_or_refuse
from jaxformer.interop.hub.family import ENCODER_TABLE, SHARED_TABLE, Family, Settings
from jaxformer.interop.hub.labels import relabelled, with_pad_token
from jaxformer.interop.hub.multimodal import text_settings
from jaxformer.interop.hub.overwriting import ORIGIN, origin_for
from jaxformer.interop.hub.places import Place, Stacked
from jaxformer.interop.hub.plan import Plan
from jaxformer.interop.hub.repository import (
    CHAT_TEMPLATES,
    CONFIG,
    GENERATION,
    PREPROCESSOR,
    SENTENCE_SETTINGS,
    TOKENIZER,
    WEIGHTS,
    Repository,
)
from jaxformer.interop.hub.tensors import Tensors
from jaxformer.layers.linear import Linear
from jaxformer.layers.lora import LoRA
from jaxformer.layers.quantized import Quantized
from jaxformer.models.embedding import token_table
from jaxformer.models.gemma4 import PerLayerEmbedding
from jaxformer.models.heads import TaskHead
from jaxformer.models.stacked_layers import unstack_layers
from jaxformer.models.transformer import TransformerParams
from jaxformer.storage import paths


def files_to_copy(like: Repository, target: epath.Path, plan: Plan) -> dict[str, bytes]:
    """Those of `like` that suit the model. A tokenizer, template or preprocessor in `target` is left as it is."""

    def target_holds(names: tuple[str, ...]) -> bool:
        return any((target / name).exists() for name in names)

    parts = {*plan.family.names, *(plan.family.encoder_names or ())}
    names: list[str] = []
    if "tokens" in parts and not target_holds(TOKENIZER):
        names += TOKENIZER if target_holds(CHAT_TEMPLATES) else TOKENIZER + CHAT_TEMPLATES
    if parts & {"patches", "frames"} and not target_holds(PREPROCESSOR):
        names += PREPROCESSOR
    if plan.task == plan.family.task_of(plan.settings) and (modules := like.modules()):
        names += [*SENTENCE_SETTINGS, *(f"{folder}/{CONFIG}" for folder in modules.values() if folder)]
    return {name: path.read_bytes() for name in names if (path := like.find(name))}


# Fields that leave the outputs as they are, or that only say which parts to make and how many tokens they hold.
_FREE = (
    "dropout", "attention_dropout", "ffn_dropout", "embedding_dropout", "dtype", "param_dtype", "scan_layers", "remat",
    "backend", "use_bias", "tie_embeddings", "encoder", "layer_pattern", "vocab_size",
)  # fmt: skip
# Fields that a layer pattern can set, and that also act outside the layers: in the embedding, final norm or head.
_OUTSIDE_LAYERS = ("norm", "norm_eps", "activation", "positions")
# Fields of a config.json that describe the original's files, and would mislead Transformers about ours.
_OF_THE_FILES = ("auto_map", "torch_dtype", "transformers_weights", "quantization_config")
# Fields that count the layers for multi-token prediction, which are never loaded.
_EXTRA_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def save_pretrained(
    folder: paths.PathLike, params: TransformerParams, cfg: Config, *, like: paths.PathLike, revision: str | None = None
) -> None:
    """Save a model as a folder that Hugging Face Transformers can load.

    The folder gets `config.json` and one `model.safetensors`. Each weight keeps its dtype, and the config names one
    that holds them all, so Transformers rounds none. Of a multimodal checkpoint, only the text model is written.

    These files of `like` are copied: the tokenizer and chat template, or the preprocessor config; a language model's
    `generation_config.json`; and the pooling of a sentence-transformers model, unless you gave it a task head. A
    tokenizer, template or preprocessor that the folder already holds is kept. Code, pickles and the folder
    `additional_chat_templates` are never copied.

    A folder that holds a model is overwritten only if it is `like` itself, or was saved with the same `like`. Nothing
    changes until every new file is complete. A new local folder appears atomically. In one that exists, the files are
    replaced one after another and keep their permissions. Other files stay, and so do old shards, which are not read.

    Besides the values of the weights, you may have changed these things, as long as `cfg` describes the result:

    - The head may be any that Transformers has for the family, with any number of labels. The labels keep their names
      if the task and their number are unchanged. Otherwise they become `LABEL_0`, `LABEL_1` and so on.
    - The vocabulary may have grown. If the tokenizer of `like` is copied, a warning reminds you to save your own.
    - Layers may have been dropped.
    - RoPE may have another base, scaling or maximum length. It is written under the keys that `like` uses. Gemma 3,
      Gemma 4, OLMo 3 and ModernBERT may have one RoPE for full attention and another for sliding windows. Theirs is
      written as `rope_parameters`, which needs Transformers 5. In other families all layers must have the same.

    The new `config.json` is read back and compared with `cfg` before anything is written. These changes fail that test:

    | Family | Cannot be saved |
    |---|---|
    | Gemma 3, Gemma 4, OLMo 3, ModernBERT | YaRN with `truncate=False`, which Transformers ignores there |
    | Phi-3 | Any `rope_scaling` |
    | ModernBERT | Dropping the first layer, the only one with no norm before its attention |
    | DeepSeek-V3 | `rope_scaling=None` while `attention_scale` still includes YaRN's factor |
    | Gemma 4 | A last layer with a sliding window |
    | Gemma 4 | A layer that reuses keys and values that no layer shares |
    | Gemma 4 | A layer that shares keys and values that no layer reuses. Set its `share` to `None`. |

    Args:
        folder: The folder to write, which may be in a bucket. It is created if it does not exist.
        params: The model's `TransformerParams`, with the layers looped or scanned.
        cfg: The `Config` that goes with `params`.
        like: The Hub name or the folder of the model that `params` came from. It supplies the rest of `config.json`,
            the tokenizer, and any tensors that were never loaded, such as a pooler.
        revision: The revision of `like`. Pass the value that you gave to `from_pretrained`.

    Raises:
        ValueError: If `params` or `cfg` has a change that the family cannot express. The message gives its path. Also
            if `params` hold LoRA adapters or quantized weights: call `merge_lora` and `dequantize` first.
        FileExistsError: If the folder holds another model, an adapter, or weights that `params` lack, such as a head or
            a vision tower that was not loaded. The folder is left as it was.
        OSError: If `like` cannot be read, or the folder cannot be written.
    """
    checks.instance("params", params, TransformerParams)
    checks.instance("cfg", cfg, Config)
    _check_has_plain_weights(params)
    target, params = paths.resolve(folder), _looped(params, cfg)
    _check_sizes(params, cfg, "")
    with Repository(like, revision) as repository:
        published = text_settings(repository.settings())
        original = recognise_or_refuse(published, repository.name)[2]
        config = amended(published, params, cfg, original)
        family, settings, readable = recognise_or_refuse(config, repository.name)
        plan = Plan(family, settings, readable, None)
        if family.shares_table and _has_encoder_table(params):
            plan = plan.with_encoder_table(ENCODER_TABLE)
        _check_config(cfg, plan.cfg, "cfg", repository.name)
        ending, plan = _plan_for(params, plan.family, settings, plan.cfg)
        if isinstance(head := params.head, TaskHead):
            config = with_pad_token(config, plan, head)
            plan = plan.replace(settings=plan.settings | {"pad_token_id": head.pad_id})
        tensors = _tensors(params, plan, _never_loaded(repository, plan, original))
        if plan.head and plan.head.kernel and plan.cfg.tie_embeddings and not original.tie_embeddings:
            # Its config asks for a head.
            tensors[f"{plan.head.kernel}.weight"] = np.array(token_table(params.embedding), order="C")
        files = files_to_copy(repository, target, plan)
        needs_generation = plan.head and plan.head.kernel and not (target / GENERATION).exists()
        if needs_generation and (generation := repository.optional_json(GENERATION)):
            files[GENERATION] = json.dumps(generation, indent=2).encode()
        origin = origin_for(target, repository, plan, {*tensors, *files})
    if has_more_tokens(cfg, original) and files.keys() & TOKENIZER:
        warnings.warn(
            f"the vocabulary has grown, but the tokenizer that is copied is that of {like}. If you added tokens, save "
            f"your own tokenizer to {folder}",
            stacklevel=2,
        )
    config = _config_json(config, plan, ending, _common_dtype(params, plan))
    try:
        with paths.replacing_files(target, (*files, WEIGHTS, CONFIG)) as draft:
            safetensors.numpy.save_file(tensors, draft / WEIGHTS, metadata={"format": "pt", ORIGIN: origin})
            (draft / CONFIG).write_text(json.dumps(config, indent=2))
            for name, data in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_bytes(data)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"could not save {folder}: {error}") from error


def _check_has_plain_weights(params: TransformerParams) -> None:
    """Raise for adapters and quantized weights, with the call that gives plain ones."""
    found, call = [], "params"
    if parts.instances_in(params, LoRA):
        found.append("a LoRA that is not merged")
        call = f"merge_lora({call})"
    outermost = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, LoRA | Quantized))
    if any(isinstance(node, Quantized) for node in outermost):  # Merging makes floats of the others.
        found.append("quantized weights")
        call = f"dequantize({call})"
    if found:
        raise ValueError(f"params hold {' and '.join(found)}, which Transformers cannot read: save {call} instead")


def _has_encoder_table(params: TransformerParams) -> bool:
    embedding = getattr(params.encoder, "embedding", None)
    return getattr(embedding, "tokens", None) is not None


def _looped(params: TransformerParams, cfg: Config) -> TransformerParams:
    if cfg.scan_layers:
        params = params.replace(stack=params.stack.replace(blocks=unstack_layers(params.stack.blocks)))
    params = params.replace(stack=params.stack.replace(blocks=tuple(params.stack.blocks)))
    return params.replace(encoder=_looped(params.encoder, cfg.encoder)) if params.encoder and cfg.encoder else params


def _check_sizes(params: TransformerParams, cfg: Config, side: str) -> None:
    """Refuse a `cfg` that was left behind when the params changed."""
    embedding = params.embedding.inner if isinstance(params.embedding, PerLayerEmbedding) else params.embedding
    table, depth = getattr(embedding, "tokens", None), len(params.stack.blocks)
    shape = getattr(table, "shape", None)
    if shape and cfg.vocab_size not in (None, shape[0]):
        raise ValueError(
            f"params{side}.embedding.tokens is {as_shapes(table)}, but cfg{side}.vocab_size is {cfg.vocab_size}: "
            f"use cfg{side}.replace(vocab_size={shape[0]})"
        )
    if depth != cfg.num_layers:
        raise ValueError(
            f"params{side} hold {depth} layers, but cfg{side}.num_layers is {cfg.num_layers}: "
            f"use cfg{side}.replace(num_layers={depth}). If the layers differ, also give a layer_pattern for them"
        )
    if params.encoder and cfg.encoder:
        _check_sizes(params.encoder, cfg.encoder, ".encoder")


def _check_config(cfg: Config | None, original: Config | None, path: str, like: str) -> None:
    if cfg is None or original is None:
        if cfg is not original:
            raise ValueError(f"{path} is {cfg}, but in {like} it is {original}")
        return
    for index in range(min(cfg.num_layers, original.num_layers)):
        layers = cfg.for_layer(index), original.for_layer(index)
        ours, theirs = (vars(layer) | {"head_dim": layer.head_size} for layer in layers)
        for name in ours:
            if name not in _FREE and not _is_same(ours[name], theirs[name]):
                where = f" in layer {index}" if cfg.layer_pattern or original.layer_pattern else ""
                raise ValueError(
                    f"{path}.{name} is {ours[name]!r}{where}, but the config.json of {like} cannot express that "
                    f"change: it would be read back as {theirs[name]!r}"
                )
    for name in _OUTSIDE_LAYERS:
        values = {getattr(cfg, name), getattr(original, name)}
        if len(values) > 1 and values != {"rope", "none"}:  # Neither adds positions to the embedding.
            raise ValueError(
                f"{path}.{name} is {getattr(cfg, name)!r} outside the layers, "
                f"but in {like} it is {getattr(original, name)!r}"
            )
    _check_config(cfg.encoder, original.encoder, f"{path}.encoder", like)


def _is_same(ours: Any, theirs: Any) -> bool:
    """Up to rounding, since a reader computes some numbers from others."""
    return math.isclose(ours, theirs) if isinstance(ours, float) and isinstance(theirs, float) else ours == theirs


def _plan_for(params: TransformerParams, family: Family, settings: Settings, cfg: Config) -> tuple[str, Plan]:
    """The end of the class name that suits the head, and its plan."""
    head, classes = params.head, str(settings.get("architectures"))
    if head is None:
        return family.base_class, Plan(family, settings, cfg, None)
    is_task = isinstance(head, TaskHead)
    if not is_task and family.vocabulary_head is not None:
        cfg = cfg.replace(tie_embeddings=getattr(head, "kernel", None) is None)
    labels = head.classifier.kernel.shape[-1] if is_task and isinstance(head.classifier, Linear) else 0
    heads = {ending: form for ending, form in family.heads.items() if form.is_in_transformers}
    endings = [
        ending
        for ending, form in heads.items()
        if (form.classifier is not None) == is_task and form.pooling == getattr(head, "pooling", None)
        and (ending != "ForQuestionAnswering" or labels == 2)
    ]  # fmt: skip
    if not endings:
        forms = ", ".join(f"{ending} (pooling={form.pooling!r})" for ending, form in heads.items())
        raise ValueError(f"params.head is a {as_shapes(head)}, but the heads of {family.name} are {forms}")
    ending = next((ending for ending in endings if ending in classes), endings[0])
    return ending, Plan(family, settings, cfg, family.heads[ending], labels)


def _tensors(params: TransformerParams, plan: Plan, originals: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The tensors to write: `originals`, with the params laid over them."""
    tensors, dtypes = dict(originals), dict[str, np.dtype]()

    def put(x: np.ndarray, place: Place) -> None:
        whole = tensors.get(name := place.names[0])
        if whole is None or whole.shape != place.stored_shape:
            whole = np.zeros(place.stored_shape, x.dtype)
        dtypes[name] = _wider(dtypes.get(name, x.dtype), x.dtype)  # Several leaves may share the tensor.
        whole = tensors[name] = whole.astype(dtypes[name], copy=False)
        view = place.view(whole) if place.view else whole
        view[...] = (x - place.offset if place.offset else x).reshape(view.shape)
        if name.endswith("decoder.bias"):  # Transformers keeps this bias under both its names.
            tensors.update(dict.fromkeys(place.names, whole))

    def visit(ours: Any, expected: Any, path: str) -> None:
        if isinstance(expected, Place | Stacked):
            if getattr(ours, "shape", None) != expected.shape:
                refuse(ours, f"an array of shape {expected.shape}", path)
            if not getattr(ours, "is_fully_addressable", True):
                raise ValueError(f"{path} is sharded across several processes: gather it first with process_allgather")
            x = np.asarray(ours)
            pairs = zip(x, expected.places, strict=True) if isinstance(expected, Stacked) else [(x, expected)]
            for entry, place in pairs:
                put(entry, place)
        elif type(ours) is not type(expected):
            refuse(ours, "nothing" if expected is None else f"a {type(expected).__name__}", path)
        elif isinstance(expected, tuple):
            if len(ours) != len(expected):
                refuse(ours, f"{len(expected)} layers", path)
            for index, pair in enumerate(zip(ours, expected, strict=True)):
                visit(*pair, f"{path}.{index}")
        elif isinstance(expected, parts.Part):
            for field in dataclasses.fields(expected):
                visit(getattr(ours, field.name), getattr(expected, field.name), f"{path}.{field.name}")
        elif ours != expected:
            refuse(ours, repr(expected), path)

    def refuse(ours: Any, expected: str, path: str) -> None:
        raise ValueError(f"{path} is {as_shapes(ours)[:200]}, but {plan.family.name} has {expected} there")

    visit(params, plan.model(), "params")
    return tensors


def _never_loaded(repository: Repository, plan: Plan, original: Config) -> dict[str, np.ndarray]:
    """The original's tensors that the params hold nothing of, such as a pooler, or not all, such as its positions."""
    starts = tuple(start for start in plan.family.unused if start != "pooler." or plan.head is None)
    if plan.cfg.num_layers != original.num_layers:  # The layers' numbers are no longer the original's.
        starts = tuple(start for start in starts if not plan.family.is_in_a_layer(start))
    if plan.family.unused_positions:
        starts += tuple(f"{names['positions']}." for names in (plan.family.names, plan.family.encoder_names) if names)
    if not starts:
        return {}
    try:
        checkpoint = Tensors(repository.weight_files(), plan.family.prefix, plan.settings)
    except FileNotFoundError:
        return {}
    tensors = {plan.prefix + name: x.whole() for name, x in checkpoint.tensors.items() if name.startswith(starts)}
    if (shared := f"{plan.prefix}{SHARED_TABLE}.weight") in tensors:  # No side reads it, but its shape must fit.
        tensors[shared] = np.resize(tensors[shared], (plan.settings["vocab_size"], plan.cfg.d_model))
    return tensors


def _common_dtype(params: TransformerParams, plan: Plan) -> np.dtype:
    """One that holds all the weights, apart from the few that are in float32 whatever dtype was asked for."""
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(plan.model()), strict=True)
    dtypes = {x.dtype for x, place in pairs if isinstance(place, Stacked) or not place.stays_wide}
    return functools.reduce(_wider, dtypes)


def _wider(a: np.dtype, b: np.dtype) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return a if a == b else jnp.promote_types(a, b)


def _config_json(published: Settings, plan: Plan, ending: str, dtype: np.dtype) -> Settings:
    config = {name: value for name, value in published.items() if name not in _OF_THE_FILES}
    config |= {"model_type": plan.settings["model_type"], "architectures": [plan.family.name + ending]}
    config |= {name: 0 for name in _EXTRA_LAYERS if name in plan.settings} | {"dtype": dtype.name}
    if plan.head is not None and plan.head.kernel is not None and not plan.cfg.tie_embeddings and not plan.cfg.encoder:
        config["tie_word_embeddings"] = False
    return relabelled(config, plan)
