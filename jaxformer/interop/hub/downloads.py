"""The files of one model on the Hugging Face Hub: from the local cache where it knows them, and else fetched."""

import functools
from pathlib import Path


class Downloads:
    """After the first file, all others come from the same commit, since a branch might move."""

    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import huggingface_hub
            import huggingface_hub.errors
        except ImportError as error:
            raise ImportError("loading a model by name needs huggingface_hub: install jaxformer's hub extra") from error
        self.client, self.name, self.revision = huggingface_hub, name, revision
        self.has_commit = False

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file. Raises if that cannot be found out."""
        if self.has_commit and (cached := self._cached(filename)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        errors = self.client.errors
        try:
            file = Path(self.client.hf_hub_download(self.name, filename, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            if self.has_commit and _status(error.__cause__) == 404:  # A mirror's, which lacks the Hub's error code.
                return None
            raise ConnectionError(
                f"{self.name}: {filename} is not in the local cache, and the Hugging Face Hub could not be reached or "
                f"refused it. Check the name and the network, or give a local folder"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the Hugging Face Hub has no such model or revision, or you lack "
                f"access to it. For a gated or private model, log in with `hf auth login`"
            ) from error
        except Exception as error:  # Its HTTP client's errors have no common base.
            raise ConnectionError(
                f"{self.name}: could not fetch {filename} from the Hugging Face Hub: {error}"
            ) from error
        self.revision, self.has_commit = file.parents[filename.count("/")].name, True
        return file

    def is_out_of_reach(self, filename: str) -> bool:
        """Whether the cache knows nothing of the file and the Hub does not serve us. `find` would retry for long."""
        return self._cached(filename) is None and self._failure is not None

    @property
    def is_offline(self) -> bool:
        """Whether the Hub gives no answer at all, not even an error."""
        return self._failure is not None and _status(self._failure) is None

    def _cached(self, filename: str) -> object:
        """The file's path, or a mark that the model lacks it, or None if the cache knows neither."""
        return self.client.try_to_load_from_cache(self.name, filename, revision=self.revision)

    @functools.cached_property
    def _failure(self) -> Exception | None:
        """What goes wrong in one request for a file that every model has."""
        try:
            self.client.get_hf_file_metadata(self.client.hf_hub_url(self.name, "config.json", revision=self.revision))
        except Exception as error:
            return error
        return None


def _status(error: BaseException | None) -> int | None:
    """The HTTP status of an error that has one."""
    return getattr(getattr(error, "response", None), "status_code", None)
