"""The files of a published model, in a folder, in a bucket or on the Hugging Face Hub. Nothing is ever unpickled."""

import contextlib
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from jaxformer._core import paths
from jaxformer.interop.hub.downloads import Downloads

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, MODULES, GENERATION = "adapter_config.json", "modules.json", "generation_config.json"


class Repository(contextlib.ExitStack):
    """A context manager, since files from a bucket are kept on disk only while it is open."""

    def __init__(self, name_or_folder: paths.PathLike, revision: str | None) -> None:
        super().__init__()
        self.name = os.fspath(name_or_folder)
        self.folder = paths.resolve(self.name)
        self.hub: Downloads | None = None
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"revision={revision!r} applies to a Hub name, but {self.name} is a folder")
        elif self.folder.exists():
            raise ValueError(f"{self.name} is a file: pass the folder that holds config.json, or use jaxformer.load")
        elif isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            self.hub = Downloads(self.name, revision)
        else:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hugging Face model name")

    def find(self, filename: str) -> Path | None:
        """The file's local path, after fetching it if need be; None if the repository has no such file."""
        if self.hub is not None:
            return self.hub.find(filename)
        path = self.folder / filename
        return self.enter_context(paths.readable(path)) if path.is_file() else None

    def is_out_of_reach(self, filename: str) -> bool:
        return self.hub is not None and self.hub.is_out_of_reach(filename)

    def is_at_hand(self, filename: str) -> bool:
        """Whether the file can be had now. This neither waits for the Hub nor raises, so it suits a warning."""
        try:
            return not self.is_out_of_reach(filename) and self.find(filename) is not None
        except ConnectionError:
            return False

    def settings(self) -> dict[str, Any]:
        if (path := self.find("config.json")) is None:
            adapter = ". It holds a PEFT adapter: merge that into its base model" if self.find(ADAPTER) else ""
            raise FileNotFoundError(f"{self.name} has no config.json{adapter}")
        return _read_json(path)

    def required_json(self, filename: str, *, named_in: str) -> dict[str, Any]:
        """A file that must be there, since another one names it."""
        if (path := self.find(filename)) is None:
            raise FileNotFoundError(f"{self.name} lacks {filename}, which {named_in} lists")
        return _read_json(path)

    def optional_json(self, filename: str, kind: type = dict) -> Any:
        """None if the model lacks the file. With no network the cache may not know that, so this warns."""
        if self.hub is not None and self.hub.is_out_of_reach(filename) and self.hub.is_offline:
            warnings.warn(
                f"{self.name}: {filename} is not in the local cache and the Hugging Face Hub cannot be reached, so "
                f"the model is assumed to have no such file",
                stacklevel=3,
            )
            return None
        path = self.find(filename)
        return None if path is None else _read_json(path, kind)

    def modules(self) -> dict[str, str]:
        """The class of each sentence-transformers module, with its folder."""
        listed = [x if isinstance(x, dict) else {"type": x} for x in self.optional_json(MODULES, list) or []]
        return {str(module.get("type")).rpartition(".")[2]: str(module.get("path", "")) for module in listed}

    def extras(self) -> list[str]:
        """What else the repository holds that changes the model's output, as far as that can be found out."""
        found = []
        if self.is_at_hand(ADAPTER):
            found.append(f"its PEFT adapter ({ADAPTER})")
        if self.is_at_hand(MODULES):
            others = [kind for kind in self.modules() if kind not in ("Transformer", "Pooling", "Normalize")]
            found += [f"the sentence-transformers module {kind} (in {MODULES})" for kind in others]
        return found

    def weight_files(self) -> list[Path]:
        has_only_shards_at_hand = self.is_out_of_reach(_WEIGHTS) and self.is_at_hand(_INDEX)
        if not has_only_shards_at_hand and (single := self.find(_WEIGHTS)):
            return [single]
        if (index := self.find(_INDEX)) is None:
            raise FileNotFoundError(
                f"{self.name} has neither {_WEIGHTS} nor {_INDEX}. Weights that exist only as a pickle "
                f"(pytorch_model.bin) are never loaded, since a pickle can run code: convert them to safetensors"
            )
        weight_map = _read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(
            isinstance(x, str) and Path(x).name == x for x in weight_map.values()
        ):
            raise ValueError(f"{index} must have a weight_map from tensor names to files in its own folder")
        shards = {name: self.find(name) for name in sorted(set(weight_map.values()))}
        if missing := [name for name, path in shards.items() if path is None]:
            raise FileNotFoundError(f"{self.name} lacks {', '.join(missing)}, which {_INDEX} lists")
        return [path for path in shards.values() if path is not None]


def _read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())  # From bytes, json finds the encoding and skips a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}, got {type(value).__name__}")
    return value
