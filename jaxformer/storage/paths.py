"""Every path that jaxformer is given, local or in a bucket, goes through `etils.epath`."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

PathLike = str | os.PathLike[str]

_SCHEMES = ("gs", "s3", "az", "hf")


def bucket_scheme(path: PathLike) -> str | None:
    """Such as "gs", or None for a local path."""
    text = os.fspath(path)
    if url := re.match(r"([A-Za-z][\w+.-]+):(/+)", text):
        scheme, slashes = url.groups()
        if scheme in _SCHEMES:  # With one slash too, which is what pathlib leaves of a URL.
            return scheme
        if len(slashes) > 1:
            raise ValueError(f"{text} must be a local path or start with one of {'://, '.join(_SCHEMES)}://")
    return None


def resolve(path: PathLike) -> epath.Path:
    """A bucket's URL, or else an absolute local path with `~` and links followed."""
    text = os.fspath(path)
    if scheme := bucket_scheme(text):
        url = epath.Path(f"{scheme}://{text.partition(':')[2].lstrip('/')}")
        if client := _client(url):
            # A client keeps its listings for ever, so it would miss what other machines write. Orbax lists gs://
            # through the same client, at times that we do not choose, so there the cache is turned off.
            client.invalidate_cache()
            if scheme == "gs":
                client.dircache.use_listings_cache = False
        return url
    local = os.path.realpath(os.path.expanduser(text))
    # epath takes the folder /hf/x for hf://x. A second slash names the same folder and prevents that.
    return epath.Path(f"/{local}" if is_remote(epath.Path(local)) else local)


def is_remote(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def _client(url: Any) -> Any:
    """The fsspec file system behind a bucket's path. None where TensorFlow is installed, since epath then uses that."""
    return url._backend.fs(url) if url._backend is epath.backend.fsspec_backend else None


def _upload(file: Path, url: epath.Path) -> None:
    """The object changes only once the whole file has arrived. With fsspec, epath's copy would commit part of one."""
    if url.is_dir():
        raise IsADirectoryError(f"{url} is a folder")
    if client := _client(url):
        client.put_file(os.fspath(file), os.fspath(url))
    else:
        epath.Path(file).copy(url, overwrite=True)


@contextlib.contextmanager
def readable(path: epath.Path) -> Iterator[Path]:
    """The file on a local disk. One in a bucket is copied to a temporary folder."""
    if not path.is_file():
        if not is_remote(path):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.stat(path)  # This raises if the trouble is a folder that we may not enter.
        raise FileNotFoundError(f"{path} is not a file")
    if not is_remote(path):
        yield Path(os.fspath(path))
        return
    with tempfile.TemporaryDirectory() as folder:
        path.copy(local := Path(folder, path.name))
        yield local


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[Path]:
    """A local file to write, which then takes the place of `path` in one step. On failure `path` is unchanged."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, "draft"))
            _upload(draft, path)
        return
    target = Path(os.fspath(path))
    draft = target.parent / f".{target.name[:40]}.{uuid.uuid4().hex[:8]}.tmp"  # A name has at most 255 bytes.
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.touch()
    try:
        usual_mode = draft.stat().st_mode
        draft.chmod(0o600)  # The file that it replaces may be private.
        yield draft
        _finish(draft, target, usual_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _finish(draft: Path, target: Path, usual_mode: int) -> None:
    """Flush `draft` to disk, and give it the mode of the file that it will replace. Its writer may have set another."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.chmod(target.stat().st_mode if target.exists() else usual_mode)


@contextlib.contextmanager
def replacing_files(folder: epath.Path, names: tuple[str, ...]) -> Iterator[Path]:
    """A local folder in which to write some of the files `names`, which then take their places in `folder`.

    Nothing changes until all are whole, and other files there are kept. A new local folder appears in one step.
    Otherwise each file is replaced, in the order of `names`, and keeps its mode. A name may be in a subfolder.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file")
    if is_remote(folder):
        with tempfile.TemporaryDirectory() as private:
            yield (draft := Path(private))
            for name in names:
                if (draft / name).exists():
                    _upload(draft / name, folder / name)
        return
    target = Path(os.fspath(folder))
    is_new = not target.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".tmp", dir=target.parent if is_new else target) as private:
        (draft := Path(private, "draft")).mkdir()
        yield draft
        written = [name for name in names if (draft / name).exists()]
        for name in written:
            _finish(draft / name, target / name, usual_mode=draft.stat().st_mode & 0o666)
        if is_new:
            draft.rename(target)
            return
        for name in written:
            (target / name).parent.mkdir(exist_ok=True)
            (draft / name).replace(target / name)
