"""`pretrained_info`: what a published model says about its own use."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

from jaxformer.interop.hub.families import recognise_or_refuse
from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.generation import generation_keywords
from jaxformer.interop.hub.labels import label_names
from jaxformer.interop.hub.multimodal import text_settings
from jaxformer.interop.hub.repository import CONFIG, GENERATION, MODULES, Repository, read_json

LANGUAGE_CODES = {
    "afrikaans": "af", "albanian": "sq", "amharic": "am", "arabic": "ar", "armenian": "hy", "assamese": "as",
    "azerbaijani": "az", "bashkir": "ba", "basque": "eu", "belarusian": "be", "bengali": "bn", "bosnian": "bs",
    "breton": "br", "bulgarian": "bg", "burmese": "my", "cantonese": "yue", "castilian": "es", "catalan": "ca",
    "chinese": "zh", "croatian": "hr", "czech": "cs", "danish": "da", "dutch": "nl", "english": "en", "estonian": "et",
    "faroese": "fo", "finnish": "fi", "flemish": "nl", "french": "fr", "galician": "gl", "georgian": "ka",
    "german": "de", "greek": "el", "gujarati": "gu", "haitian": "ht", "haitian creole": "ht", "hausa": "ha",
    "hawaiian": "haw", "hebrew": "he", "hindi": "hi", "hungarian": "hu", "icelandic": "is", "indonesian": "id",
    "italian": "it", "japanese": "ja", "javanese": "jw", "kannada": "kn", "kazakh": "kk", "khmer": "km", "korean": "ko",
    "lao": "lo", "latin": "la", "latvian": "lv", "letzeburgesch": "lb", "lingala": "ln", "lithuanian": "lt",
    "luxembourgish": "lb", "macedonian": "mk", "malagasy": "mg", "malay": "ms", "malayalam": "ml", "maltese": "mt",
    "mandarin": "zh", "maori": "mi", "marathi": "mr", "moldavian": "ro", "moldovan": "ro", "mongolian": "mn",
    "myanmar": "my", "nepali": "ne", "norwegian": "no", "nynorsk": "nn", "occitan": "oc", "panjabi": "pa",
    "pashto": "ps", "persian": "fa", "polish": "pl", "portuguese": "pt", "punjabi": "pa", "pushto": "ps",
    "romanian": "ro", "russian": "ru", "sanskrit": "sa", "serbian": "sr", "shona": "sn", "sindhi": "sd",
    "sinhala": "si", "sinhalese": "si", "slovak": "sk", "slovenian": "sl", "somali": "so", "spanish": "es",
    "sundanese": "su", "swahili": "sw", "swedish": "sv", "tagalog": "tl", "tajik": "tg", "tamil": "ta", "tatar": "tt",
    "telugu": "te", "thai": "th", "tibetan": "bo", "turkish": "tr", "turkmen": "tk", "ukrainian": "uk", "urdu": "ur",
    "uzbek": "uz", "valencian": "ca", "vietnamese": "vi", "welsh": "cy", "yiddish": "yi", "yoruba": "yo",
}  # fmt: skip


_POOLINGS = {
    "cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean", "max": "max", "max_tokens": "max",
    "lasttoken": "last",
}  # fmt: skip


@dataclasses.dataclass
class PretrainedInfo:
    """What `pretrained_info` returns."""

    eos_ids: tuple[int, ...]
    start_ids: tuple[int, ...]
    labels: tuple[str, ...]
    pooling: str | None
    normalize: bool
    # The model's name, and its generation settings.
    _published: tuple[str, Settings] | None = dataclasses.field(default=None, repr=False, compare=False)

    def __new__(cls, *values: Any, **named: Any) -> Self:
        """A pickle from 0.1.0 gives the values here, and never calls `__init__`."""
        self = super().__new__(cls)
        vars(self).update(zip(cls.__match_args__, values, strict=False))
        return self

    @property
    def generation(self) -> dict[str, Any]:
        if self._published is None:
            raise AttributeError("this PretrainedInfo has no generation settings: call pretrained_info again")
        return generation_keywords(*self._published, self.start_ids, self.eos_ids)


def pretrained_info(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    generation_config: Mapping[str, Any] | None = None,
) -> PretrainedInfo:
    """Read a published model's special tokens, generation settings, labels and pooling.

    No weights are downloaded. The result has these attributes:

    - `eos_ids`: A tuple of the end-of-sequence (EOS) token ids. Pass it as `eos_id`. For a decoder it includes
      the tokenizer's `eos_token`, which ends a chat model's turn.
    - `start_ids`: A tuple of the token ids that the decoder starts from, including any forced first tokens. Use it as
      the prompt of an encoder-decoder. For a decoder-only model, it holds the `bos_token_id`, if there is one.
    - `labels`: A tuple with a name for each output of the task head.
    - `pooling`: How a sentence-transformers model pools its hidden states: `"first"`, `"mean"`, `"max"` or `"last"`.
      Pass it to `pool`. It is None for other models.
    - `normalize`: Whether a sentence-transformers model scales the pooled vector to length 1.
    - `generation`: The model's generation settings, as a dict of keyword arguments. They are for `beam_search` if the
      dict has the key `"beams"`, and otherwise for `generate` or `stream`. Reading this attribute raises `ValueError`
      if a setting that would change the tokens is not implemented. Sampling combined with beam search is one.

    The generation settings are translated as follows.

    | In the file | In `generation` |
    |---|---|
    | `max_new_tokens` | The same name, less 1 if there is a forced first token, which `start_ids` hold |
    | `max_length`, if there is no `max_new_tokens` | `max_new_tokens`, less the length of `start_ids` |
    | `eos_token_id` | `eos_id` |
    | `repetition_penalty` | The same name |
    | `num_beams` | `beams`, and `length_offset` if there is a forced first token |
    | `length_penalty`, `early_stopping` | The same names, if there are beams |
    | `temperature`, `top_k`, `top_p`, `min_p` | The same names, if `do_sample` is set. `top_k` defaults to 50. |
    | `no_repeat_ngram_size`, `bad_words_ids`, `suppress_tokens`, `begin_suppress_tokens` | Part of `process` |
    | `min_length`, `min_new_tokens`, `renormalize_logits` | Part of `process` |
    | `forced_bos_token_id`, `forced_eos_token_id` | Part of `process` |

    `process` takes the real tokens of your prompt into account. If you call it from a function of your own, it assumes
    that the prompt is `start_ids`. `bad_words_ids` may hold at most 1,024 sequences of more than one token. As in
    Transformers' `generate`, `task_specific_params` are not applied.

    Args:
        name_or_folder: A model's name on the Hugging Face Hub, or its folder, as for `from_pretrained`.
        revision: A branch, tag or commit on the Hub. It cannot be given with a folder.
        generation_config: Settings that take the place of those in the model's `generation_config.json`, under
            Transformers' names. A value of None removes one. For Whisper, `{"language": "fr", "task": "translate"}`
            chooses the `start_ids`.

    Returns:
        An object with those attributes.

    Raises:
        ValueError: If the family, one of its settings or its pooling is not implemented, or if a file is malformed.
        FileNotFoundError: If the model or its `config.json` does not exist.
        ConnectionError: If a file is not in the local cache and cannot be downloaded.
    """
    with Repository(name_or_folder, revision) as repository:
        config = text_settings(repository.settings())
        family, settings, cfg = recognise_or_refuse(config, repository.name)
        in_file = repository.optional_json(GENERATION) if cfg.causal or repository.has(GENERATION) else None
        overrides = dict(generation_config or {})
        generation = (in_file or {}) | overrides
        try:
            ends = _ids(generation.get("eos_token_id")) or _ids(config.get("eos_token_id"))
            if cfg.causal and cfg.encoder is None and "eos_token_id" not in overrides:
                ends += tuple(token for token in _end_of_turn(repository) if token not in ends)
            names = label_names(family, settings)
            info = PretrainedInfo(ends, _start(config, generation), names, *_pooling(repository))
        except (TypeError, AttributeError, KeyError) as error:
            raise ValueError(f"the settings of {repository.name} are not in Transformers' form: {error!r}") from error
    published = (in_file or config) | overrides  # Older models keep those settings in config.json.
    info._published = repository.name, published | {"max_target_positions": settings.get("max_target_positions")}
    return info


def _ids(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(map(int, value if isinstance(value, list) else [value]))


def _end_of_turn(repository: Repository) -> list[int]:
    """The id of the tokenizer's eos_token. Some chat models name the token that ends a turn nowhere else."""
    settings = repository.optional_json("tokenizer_config.json") or {}
    end = settings.get("eos_token")
    if (end := end["content"] if isinstance(end, dict) else end) is None:
        return []
    added = [token | {"id": index} for index, token in (settings.get("added_tokens_decoder") or {}).items()]
    added = added or (repository.optional_json("tokenizer.json") or {}).get("added_tokens", [])
    return [int(token["id"]) for token in added if token["content"] == end]


def _start(config: Settings, generation: Settings) -> tuple[int, ...]:
    both = config | {name: value for name, value in generation.items() if value is not None}
    if not (start := _ids(both.get("decoder_start_token_id"))):
        return _ids(both.get("bos_token_id"))
    forced = _language_and_task(both) if both.get("lang_to_id") else {1: both.get("forced_bos_token_id")}
    if not (both.get("lang_to_id") and (both.get("language") or both.get("task"))):  # These overrule the older field.
        for source in (config, generation):
            forced |= {place: token for place, token in source.get("forced_decoder_ids") or () if token is not None}
    while forced.get(len(start)) is not None:
        start += _ids(forced[len(start)])
    no_timestamps = () if both.get("return_timestamps") else _ids(both.get("no_timestamps_token_id"))
    return start + tuple(token for token in no_timestamps if token not in start)


def _language_and_task(s: Settings) -> dict[int, int | None]:
    """Whisper's two tokens, by their places. The defaults are English and transcription."""
    language, tasks = (s.get("language") or "en").lower().strip("<|>"), s.get("task_to_id", {})
    token = f"<|{LANGUAGE_CODES.get(language, language)}|>"
    if token not in s["lang_to_id"]:
        raise ValueError(
            f"the model has no token for the language {language!r}. Call pretrained_info with one that it has, "
            f"such as generation_config={{'language': {next(iter(s['lang_to_id']))!r}}}"
        )
    if s.get("task") and s["task"] not in tasks:
        raise ValueError(f"the task must be {' or '.join(tasks)}, got {s['task']!r}")
    return {1: s["lang_to_id"][token], 2: tasks.get(s.get("task") or "transcribe")}


def _pooling(repository: Repository) -> tuple[str | None, bool]:
    folders = repository.modules()
    if "Pooling" not in folders:
        return None, "Normalize" in folders
    settings = read_json(repository.required(f"{folders['Pooling']}/{CONFIG}".lstrip("/"), named_in=MODULES))
    modes = settings.get("pooling_mode") or [
        name.removeprefix("pooling_mode_")
        for name, is_on in settings.items()
        if name.startswith("pooling_mode_") and is_on
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) > 1 or (modes and modes[0] not in _POOLINGS):
        raise ValueError(f"{repository.name} uses {' and '.join(modes)} pooling, which is not implemented")
    return _POOLINGS[modes[0]] if modes else None, "Normalize" in folders
