"""The files of a published model, in a local folder or on the Hugging Face Hub. Nothing is ever unpickled."""

import json
import os
import re
from pathlib import Path
from typing import Any

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Repository:
    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision = os.fspath(name_or_folder), revision
        self.folder: Path | None = Path(self.name).expanduser()
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"revision={revision!r} applies to a Hub name, but {self.name} is a local folder")
        elif self.folder.exists():
            raise ValueError(f"{self.name} is a file: give the folder that holds config.json, or use jaxformer.load")
        elif isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            self.folder = None
        else:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hugging Face model name")

    def find(self, filename: str) -> Path | None:
        """The file's local path, after fetching it if need be; None if the repository has no such file."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError as error:
            raise ImportError("loading a model by name needs huggingface_hub: install jaxformer's hub extra") from error
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            cached = huggingface_hub.try_to_load_from_cache(self.name, _INDEX, revision=self.revision)
            if filename == _WEIGHTS and isinstance(cached, str):
                return None
            raise ConnectionError(
                f"{self.name}: {filename} is not in the local cache, and the Hugging Face Hub could not be reached or "
                f"refused it. Check the name and the network, or give a local folder"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the Hugging Face Hub has no such model or revision that you may "
                f"read. For a gated or private model, log in with `hf auth login`"
            ) from error
        except Exception as error:  # Its HTTP client's errors have no common base.
            raise ConnectionError(
                f"{self.name}: could not fetch {filename} from the Hugging Face Hub: {error}"
            ) from error

    def settings(self) -> dict[str, Any]:
        if (path := self.find("config.json")) is None:
            raise FileNotFoundError(f"{self.name} has no config.json")
        return _read_json(path)

    def weight_files(self) -> list[Path]:
        if single := self.find(_WEIGHTS):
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


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # From bytes, json finds the encoding and skips a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value
