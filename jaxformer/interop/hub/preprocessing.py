"""The files that turn text, images or audio into a model's inputs. Only these names are copied: no code, no pickle."""

import warnings

from etils import epath

from jaxformer.interop.hub.family import Family
from jaxformer.interop.hub.repository import Repository

_VOCABULARIES = (
    "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
    "sentencepiece.model", "spm.model", "tekken.json",
)  # fmt: skip
TOKENIZER = (
    *_VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes",
    "source.spm", "target.spm", "target_vocab.json", "normalizer.json",
)  # fmt: skip
_CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_PREPROCESSOR = ("preprocessor_config.json", "processor_config.json")
# Transformers asks for these whatever the tokenizer, so a cache that knows them all has been filled by it.
_USUAL = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "preprocessor_config.json")


def files_to_copy(like: Repository, target: epath.Path, family: Family) -> dict[str, bytes]:
    """Those of `like` that suit the family's inputs. What `target` holds is never replaced or added to."""

    def target_holds(names: tuple[str, ...]) -> bool:
        return any((target / name).exists() for name in names)

    parts = {*family.names, *(family.encoder_names or ())}
    names: tuple[str, ...] = ()
    if "tokens" in parts and not target_holds(TOKENIZER):
        names += TOKENIZER if target_holds(_CHAT_TEMPLATES) else TOKENIZER + _CHAT_TEMPLATES
    if parts & {"patches", "frames"} and not target_holds(_PREPROCESSOR):
        names += _PREPROCESSOR
    files, missed = _read(like, names)
    if missed:
        warnings.warn(
            f"{like.name}: could not fetch {', '.join(missed)}, so the tokenizer or preprocessor in {target} may be "
            f"missing or incomplete. Save it there with Transformers once the Hugging Face Hub can be reached",
            stacklevel=3,
        )
    if missed and not files.keys() & _VOCABULARIES:  # Its settings alone would pass for a tokenizer.
        return {name: content for name, content in files.items() if name in _PREPROCESSOR}
    return files


def _read(like: Repository, names: tuple[str, ...]) -> tuple[dict[str, bytes], list[str]]:
    """The files that can be had, and the names of others that may well exist."""
    files, missed = {}, []
    for name in names:
        if like.is_out_of_reach(name):
            if name in _USUAL:
                missed.append(name)
            continue
        try:
            if path := like.find(name):
                files[name] = path.read_bytes()
        except ConnectionError:
            missed.append(name)
    return files, missed
