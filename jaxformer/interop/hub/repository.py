"""The files of a published model, in a folder, in a bucket or on the Hugging Face Hub. Nothing is ever unpickled."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from etils import epath

from jaxformer._core import paths

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"


class Repository(contextlib.ExitStack):
    """A context manager, since files from a bucket are kept on disk only while it is open."""

    def __init__(self, name_or_folder: paths.PathLike, revision: str | None) -> None:
        super().__init__()
        self.name, self.revision = os.fspath(name_or_folder), revision
        self.folder: epath.Path | None = paths.resolve(self.name)
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"revision={revision!r} applies to a Hub name, but {self.name} is a folder")
        elif self.folder.exists():
            raise ValueError(f"{self.name} is a file: give the folder that holds config.json, or use jaxformer.load")
        elif isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            self.folder = None
        else:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hugging Face model name")

    def find(self, filename: str) -> Path | None:
        """The file's local path, after fetching it if need be; None if the repository has no such file."""
        if self.folder is not None:
            path = self.folder / filename
            return self.enter_context(paths.readable(path)) if path.is_file() else None
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError as error:
            raise ImportError("loading a model by name needs huggingface_hub: install jaxformer's hub extra") from error
        try:
            file = Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision))
            # The commit. A branch might move before the next file is fetched.
            self.revision = file.parents[filename.count("/")].name
            return file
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
            adapter = ". It holds a PEFT adapter: merge that into its base model" if self._optional(_ADAPTER) else ""
            raise FileNotFoundError(f"{self.name} has no config.json{adapter}")
        return _read_json(path)

    def _optional(self, filename: str) -> Path | None:
        with contextlib.suppress(ConnectionError):  # Offline, a file that was never fetched is taken to be absent.
            return self.find(filename)
        return None

    def optional_json(self, filename: str, kind: type = dict) -> Any:
        path = self._optional(filename)
        return path and _read_json(path, kind)

    def modules(self) -> dict[str, str]:
        """The class of each sentence-transformers module, with its folder."""
        listed = [x if isinstance(x, dict) else {"type": x} for x in self.optional_json("modules.json", list) or []]
        return {str(module.get("type")).rpartition(".")[2]: str(module.get("path", "")) for module in listed}

    def extras(self) -> list[str]:
        """What else the repository holds that changes the model's output."""
        found = [f"its PEFT adapter ({_ADAPTER})"] if self._optional(_ADAPTER) else []
        others = [kind for kind in self.modules() if kind not in ("Transformer", "Pooling", "Normalize")]
        return found + [f"the sentence-transformers module {kind} (in modules.json)" for kind in others]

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


def _read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())  # From bytes, json finds the encoding and skips a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}, got {type(value).__name__}")
    return value
