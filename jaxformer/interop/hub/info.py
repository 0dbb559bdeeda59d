"""`pretrained_info`: what a published model says about its own use."""

import os
import warnings
from typing import Any, NamedTuple

from jaxformer.interop.hub.families import recognise_or_refuse
from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.generation import generation_keywords
from jaxformer.interop.hub.labels import label_names
from jaxformer.interop.hub.multimodal import text_settings
from jaxformer.interop.hub.repository import GENERATION, MODULES, Repository

_POOLINGS = {
    "cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean", "max": "max", "max_tokens": "max",
    "lasttoken": "last",
}  # fmt: skip


class _Facts(NamedTuple):
    eos_ids: tuple[int, ...]
    start_ids: tuple[int, ...]
    labels: tuple[str, ...]
    pooling: str | None
    normalize: bool


class PretrainedInfo(_Facts):
    """What `pretrained_info` returns. It unpacks into five values, and `generation` is an attribute only."""

    _published: tuple[str, Settings] | None = None  # The model's name, and its generation settings.

    @property
    def generation(self) -> dict[str, Any]:
        if self._published is None:
            raise AttributeError("this PretrainedInfo has no generation settings: call pretrained_info again")
        return generation_keywords(*self._published, self.start_ids, self.eos_ids)


def pretrained_info(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> PretrainedInfo:
    """Read a published model's special tokens, generation settings, labels and pooling.

    No weights are downloaded. The result has these attributes:

    - `eos_ids`: A tuple of the end-of-sequence (EOS) token ids. Pass it as `eos_id`.
    - `start_ids`: A tuple of the token ids that the decoder starts from, including any forced first tokens. Use it as
      the prompt of an encoder-decoder. For a decoder-only model, it holds the `bos_token_id`, if there is one.
    - `labels`: A tuple with a name for each output of the task head.
    - `pooling`: How a sentence-transformers model pools its hidden states: `"first"`, `"mean"`, `"max"` or `"last"`.
      Pass it to `pool`. It is None for other models.
    - `normalize`: Whether a sentence-transformers model scales the pooled vector to length 1.
    - `generation`: The model's generation settings, as a dict of keyword arguments. They are for `beam_search` if the
      dict has the key `"beams"`, and otherwise for `generate` or `stream`. Reading this attribute warns of any
      setting that is not implemented. See "Published models" in the manual.

    Args:
        name_or_folder: A model's name on the Hugging Face Hub, or its folder, as for `from_pretrained`.
        revision: A branch, tag or commit on the Hub. It cannot be given with a folder.

    Returns:
        A named tuple `(eos_ids, start_ids, labels, pooling, normalize)`. `generation` is an attribute only, and is not
        one of the tuple's items.

    Raises:
        ValueError: If the family, one of its settings or its pooling is not implemented, or if a file is malformed.
        FileNotFoundError: If the model or its `config.json` does not exist.
        ConnectionError: If a file is not in the local cache and cannot be downloaded.
    """
    with Repository(name_or_folder, revision) as repository:
        config = text_settings(repository.settings())
        family, settings, _ = recognise_or_refuse(config, repository.name)
        generation = repository.optional_json(GENERATION) or {}
        try:
            ends = _ids(generation.get("eos_token_id")) or _ids(config.get("eos_token_id"))
            names = label_names(family, settings)
            info = PretrainedInfo(ends, _start(config, generation), names, *_pooling(repository))
        except (TypeError, AttributeError, KeyError) as error:
            raise ValueError(f"the settings of {repository.name} are not in Transformers' form: {error!r}") from error
    published = generation or config  # Older models keep those settings in config.json.
    info._published = repository.name, published | {"max_target_positions": settings.get("max_target_positions")}
    return info


def _ids(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(map(int, value if isinstance(value, list) else [value]))


def _start(config: Settings, generation: Settings) -> tuple[int, ...]:
    both = config | {name: value for name, value in generation.items() if value is not None}
    if not (start := _ids(both.get("decoder_start_token_id"))):
        return _ids(both.get("bos_token_id"))
    forced = {1: both.get("forced_bos_token_id")}
    if languages := both.get("lang_to_id"):  # Whisper's language and task. The defaults are English and transcription.
        forced = {1: languages.get("<|en|>"), 2: both.get("task_to_id", {}).get("transcribe")}
    for source in (config, generation):
        forced |= {place: token for place, token in source.get("forced_decoder_ids") or () if token is not None}
    if languages and both.get("task"):
        forced[2] = both["task_to_id"][both["task"]]
    if languages and (language := both.get("language")):
        forced[1] = languages.get(f"<|{language.lower().replace('english', 'en').strip('<|>')}|>")
        if forced[1] is None:
            warnings.warn(
                f"the model's language={language!r} is not a code such as 'en', so start_ids hold only the start "
                f"token. Get the language and task tokens from the tokenizer",
                stacklevel=3,
            )
            return start
    while forced.get(len(start)) is not None:
        start += _ids(forced[len(start)])
    return start + tuple(token for token in _ids(both.get("no_timestamps_token_id")) if token not in start)


def _pooling(repository: Repository) -> tuple[str | None, bool]:
    folders = repository.modules()
    if "Pooling" not in folders:
        return None, "Normalize" in folders
    if not folders["Pooling"].replace("_", "").isalnum():
        raise ValueError(f"in the modules.json of {repository.name}, {folders['Pooling']!r} is not a folder's name")
    settings = repository.required_json(f"{folders['Pooling']}/config.json", named_in=MODULES)
    modes = settings.get("pooling_mode") or [
        name.removeprefix("pooling_mode_")
        for name, is_on in settings.items()
        if name.startswith("pooling_mode_") and is_on
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) > 1 or (modes and modes[0] not in _POOLINGS):
        raise ValueError(f"{repository.name} uses {' and '.join(modes)} pooling, which is not implemented")
    return _POOLINGS[modes[0]] if modes else None, "Normalize" in folders
