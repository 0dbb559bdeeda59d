"""The files of one commit of a model on the Hugging Face Hub, in the local cache."""

import contextlib
from pathlib import Path
from typing import Any

import tqdm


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
