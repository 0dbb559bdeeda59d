"""The files of a published model, in a folder, in a bucket or on the Hugging Face Hub. Nothing is ever unpickled."""

import contextlib
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import tqdm

from jaxformer.storage import paths


class _NoBar(tqdm.tqdm):
    """The client would draw its bars in every call, even with every file in the cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class Snapshot:
    """It starts with the small files that match `patterns`, so that later calls need no network for them."""

    def __init__(self, name: str, revision: str | None, patterns: list[str]) -> None:
        try:
            import huggingface_hub
            import huggingface_hub.errors
        except ImportError as error:
            raise ImportError("loading a model by name needs huggingface_hub: install jaxformer's hub extra") from error
        self.client, self.name = huggingface_hub, name
        self.folder = self._download(revision, patterns, tqdm_class=_NoBar)
        self.commit = self.folder.name
        self.listing: set[str] | None = None  # A cache that was filled file by file has none until we are online.
        with contextlib.suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            self.listing = {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=self.commit)}

    def has(self, filename: str) -> bool:
        """Whether the model is known to have the file."""
        return filename in (self.listing or ()) or (self.folder / filename).is_file()

    def lacks(self, filename: str) -> bool:
        """Whether the model is known not to have the file. Offline, neither may be known."""
        if self.listing is not None:
            return filename not in self.listing
        cached = self.client.try_to_load_from_cache(self.name, filename, revision=self.commit)
        return cached is self.client._CACHED_NO_EXIST

    def fetch(self, filenames: list[str]) -> None:
        """Bring those of the files that the model has into `folder`, or raise."""

        def missing() -> list[str]:
            return [name for name in filenames if not (self.folder / name).is_file() and not self.lacks(name)]

        if missing() and self.listing is not None:
            self._download(self.commit, missing())
        if missing():
            raise ConnectionError(
                f"{self.name}: {missing()[0]} is not in the local cache, and the Hugging Face Hub could not be "
                f"reached. Go online, or to use only the files that are cached, pass the folder {self.folder}"
            )

    def _download(self, revision: str | None, patterns: list[str], **options: Any) -> Path:
        errors = self.client.errors
        try:
            return Path(self.client.snapshot_download(self.name, revision=revision, allow_patterns=patterns, **options))
        except errors.IncompleteSnapshotError as error:  # `fetch` raises if a file that is needed is among those.
            return Path(error.snapshot_path)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the Hugging Face Hub has no such model or revision, or you lack "
                f"access to it. For a gated or private model, log in with `hf auth login`"
            ) from error
        except Exception as error:  # Its HTTP client's errors have no common base.
            raise ConnectionError(
                f"{self.name} is not in the local cache, or not all of it, and could not be fetched from the Hugging "
                f"Face Hub. Check the name and the network, or give a local folder. {error}"
            ) from error


CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "vocab.txt", "merges.txt", "bpe.codes", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
    "sentencepiece.model", "spm.model", "tekken.json", "source.spm", "target.spm", "target_vocab.json",
    "normalizer.json",
)  # fmt: skip
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
PREPROCESSOR = ("preprocessor_config.json", "processor_config.json")
MODULES = "modules.json"
SENTENCE_SETTINGS = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
_SMALL = [CONFIG, f"*/{CONFIG}", GENERATION, *TOKENIZER, *CHAT_TEMPLATES, *PREPROCESSOR, *SENTENCE_SETTINGS]


class Repository(contextlib.ExitStack):
    """A context manager, since files from a bucket are kept on disk only while it is open."""

    def __init__(self, name_or_folder: paths.PathLike, revision: str | None) -> None:
        super().__init__()
        self.name, self.revision = os.fspath(name_or_folder), revision
        self.folder = paths.resolve(self.name)
        self.hub: Snapshot | None = None
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"revision={revision!r} applies to a Hub name, but {self.name} is a folder")
        elif self.folder.exists():
            raise ValueError(f"{self.name} is a file: pass the folder that holds config.json, or use jaxformer.load")
        elif isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            self.hub = Snapshot(self.name, revision, _SMALL)
            self.folder = paths.resolve(self.hub.folder)
        else:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hugging Face model name")

    def has(self, filename: str) -> bool:
        """Whether the file is known to exist. This fetches nothing."""
        return (self.folder / filename).is_file() if self.hub is None else self.hub.has(filename)

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if there is no such file. It raises if that cannot be found out."""
        if self.hub is not None:
            self.hub.fetch([filename])
        path = self.folder / filename
        return self.enter_context(paths.readable(path)) if path.is_file() else None

    def required(self, filename: str, *, named_in: str) -> Path:
        """A file that must be there, since another one names it."""
        if (path := self.find(filename)) is None:
            raise FileNotFoundError(f"{self.name} lacks {filename}, which {named_in} lists")
        return path

    def optional_json(self, filename: str, kind: type = dict) -> Any:
        path = self.find(filename)
        return None if path is None else read_json(path, kind)

    def settings(self) -> dict[str, Any]:
        if (path := self.find(CONFIG)) is None:
            adapter = ". It holds a PEFT adapter: merge that into its base model" if self.has(ADAPTER) else ""
            raise FileNotFoundError(f"{self.name} has no config.json{adapter}")
        return read_json(path)

    def modules(self) -> dict[str, str]:
        """The class of each sentence-transformers module, with its folder. Raises for any that is not implemented."""
        listed = self.optional_json(MODULES, list) if self.has(MODULES) else []
        folders = {}
        for module in listed:
            module = module if isinstance(module, dict) else {"type": module}
            kind, folder = str(module.get("type")).rpartition(".")[2], str(module.get("path", ""))
            if kind not in ("Transformer", "Pooling", "Normalize", "LogitScore"):  # The last only reads logits.
                raise ValueError(
                    f"{self.name} has the sentence-transformers module {kind}, which is not implemented, and its "
                    f"embeddings would be wrong without it. To load only the Transformer and apply the rest yourself, "
                    f"use a copy of the model's folder without {MODULES}"
                )
            if not re.fullmatch(r"\w*", folder):
                raise ValueError(f"in the {MODULES} of {self.name}, {folder!r} is not a folder's name")
            folders[kind] = folder
        return folders

    def weight_files(self) -> list[Path]:
        name = self.name_of_weights()
        if not name.endswith(".index.json"):
            return [self.required(name, named_in=CONFIG)]
        weight_map = read_json(self.required(name, named_in=CONFIG)).get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(_is_inside, weight_map.values())):
            raise ValueError(f"{self.name}: {name} must have a weight_map from tensor names to files in its own folder")
        shards = sorted(set(weight_map.values()))
        if self.hub is not None:
            self.hub.fetch(shards)  # Side by side.
        return [self.required(shard, named_in=name) for shard in shards]

    def name_of_weights(self) -> str:
        """The file that Transformers would open."""
        if (name := (self.optional_json(CONFIG) or {}).get("transformers_weights")) is not None:
            if not _is_inside(name) or not name.endswith((".safetensors", ".safetensors.index.json")):
                raise ValueError(
                    f"cannot load {self.name}: in config.json, transformers_weights must name a safetensors file or "
                    f"index in the model's folder, got {name!r:.80}"
                )
            return name
        if self.has(INDEX) and not self.has(WEIGHTS):
            return INDEX
        if self.has(WEIGHTS) or self.find(WEIGHTS):
            return WEIGHTS
        raise FileNotFoundError(
            f"{self.name} has neither {WEIGHTS} nor {INDEX}. Weights that exist only as a pickle "
            f"(pytorch_model.bin) are never loaded, since a pickle can run code: convert them to safetensors"
        )


def _is_inside(name: Any) -> bool:
    """Whether a name that some file gives stays within the model's folder."""
    return isinstance(name, str) and not re.search(r"^/|[\\:]", name) and ".." not in PurePosixPath(name).parts


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())  # From bytes, json finds the encoding and skips a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}, got {type(value).__name__}")
    return value
