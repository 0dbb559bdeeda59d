"""Every path that jaxformer is given, local or in a bucket, goes through `etils.epath`."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

PathLike = str | os.PathLike[str]

_SCHEMES = ("gs", "s3", "az", "hf")


def resolve(path: PathLike) -> epath.Path:
    """A bucket's URL, or else an absolute local path with `~` and links followed."""
    text = os.fspath(path)
    if url := re.match(r"([A-Za-z][\w+.-]+):(/+)(.*)", text):
        scheme, slashes, rest = url.groups()
        if scheme in _SCHEMES:  # With one slash too, which is what pathlib leaves of a URL.
            return epath.Path(f"{scheme}://{rest}")
        if len(slashes) > 1:
            raise ValueError(f"{text} must be a local path or start with one of {'://, '.join(_SCHEMES)}://")
    local = os.path.realpath(os.path.expanduser(text))
    # epath takes the folder /hf/x for hf://x. A second slash names the same folder and prevents that.
    return epath.Path(f"/{local}" if is_remote(epath.Path(local)) else local)


def is_remote(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


@contextlib.contextmanager
def readable(path: epath.Path) -> Iterator[Path]:
    """The file on a local disk. One in a bucket is copied to a temporary folder."""
    if not path.is_file():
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
    draft = path.parent / f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.tmp"  # A name has at most 255 bytes.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(b"")
    try:
        if is_remote(path):
            with tempfile.TemporaryDirectory() as folder:
                yield (local := Path(folder, "draft"))
                epath.Path(local).copy(draft, overwrite=True)
        else:
            mode = os.stat(path if path.exists() else draft).st_mode  # The writer may make the file anew, as private.
            yield (local := Path(os.fspath(draft)))
            with local.open("rb+") as file:
                os.fsync(file.fileno())
            local.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_files(folder: epath.Path, names: tuple[str, ...]) -> Iterator[Path]:
    """A local folder in which to write some of the files `names`, which then take their places in `folder`.

    Nothing changes until all are whole, and other files there are kept. A new local folder appears in one step.
    Otherwise each file is renamed, in the order of `names`.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file")
    is_new = not is_remote(folder) and not folder.exists()
    home = None if is_remote(folder) else Path(os.fspath(folder.parent if is_new else folder))
    if home is not None:
        home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".tmp", dir=home) as private:
        (draft := Path(private, "draft")).mkdir()
        yield draft
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # A writer may have made it private.
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        if is_new:
            draft.rename(folder)
            return
        folder.mkdir(parents=True, exist_ok=True)
        for file in (draft / name for name in names if (draft / name).exists()):
            if is_remote(folder):
                epath.Path(file).copy(folder / file.name, overwrite=True)
            else:
                file.replace(folder / file.name)
