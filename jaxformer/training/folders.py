"""The folder of a run: which names are safe, what is in it, and what may be moved or deleted.

Orbax's own listing and cleaning are not safe in a bucket. The first takes a failed request for a missing checkpoint, so
a run would resume from an older one. The second deletes any folder that it does not know, such as the user's logs.
"""

import contextlib
import math
import os
import re
import stat
import sys

from etils import epath

from jaxformer.storage import paths
from jaxformer.training import claims

RETIRED = ".jaxformer-retired"  # One rename retires a checkpoint, so a kill cannot leave half of it in view.
COMMITTED = "commit_success.txt"  # In a bucket, this marks a checkpoint as whole.
_ORBAX_ITEMS = {"state", "run", "_CHECKPOINT_METADATA", COMMITTED}


def resolve(directory: paths.PathLike) -> epath.Path:
    """The folder, if Orbax can write checkpoints to it and read them back."""
    if paths.bucket_scheme(directory) not in (None, "gs"):
        raise ValueError(f"Orbax writes checkpoints to a local folder or to gs://, not to {directory}")
    folder = paths.resolve(directory)
    # Orbax finds its own files by a glob that starts with this path. In a bucket it also deletes by one, and parses
    # the path as a URL.
    special = r"[\[*?#\\]" if paths.is_remote(folder) else r"\[[^/]+\]|\*\*|\\"
    if found := re.search(special, os.fspath(folder).replace(os.sep, "/")):
        raise ValueError(
            f"Orbax would not find its checkpoints in {folder}, since '{found[0]}' has a special meaning in its paths: "
            f"choose a path without it, and move any checkpoints there"
        )
    return folder


def _names(folder: epath.Path) -> list[str]:
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return []
    # A bucket's folder that has a placeholder object, as Google's console makes, is listed as its own child.
    return [name for name in names if name != folder.name or (folder / name).exists()]


def _is_unfinished(path: epath.Path) -> bool:
    """In a bucket, a checkpoint has its final name from the start. A local one gets it when it is whole."""
    return paths.is_remote(path) and not (path / COMMITTED).exists()


def newest_step(folder: epath.Path, below: float = math.inf) -> int | None:
    """The newest whole checkpoint that is in the folder now."""
    steps = [int(name) for name in _names(folder) if re.fullmatch("0|[1-9][0-9]*", name)]
    for step in sorted(steps, reverse=True):
        if step < below and not _is_unfinished(folder / str(step)):
            return step
    return None


def check_is_for_checkpoints(folder: epath.Path) -> None:
    """Old checkpoints are deleted by their numbers, so nothing else in the folder may have a number for a name."""
    for path in (folder / name for name in _names(folder) if name.isdecimal()):
        is_ours = _is_folder(path / "run") or (paths.is_remote(path) and _holds_only_orbax_items(path))
        if not is_ours and path.exists():  # A live run may have just retired it.
            raise ValueError(f"{path} is not a jaxformer checkpoint: give checkpoints a folder of their own")


def _is_folder(path: epath.Path) -> bool:
    """Unlike `is_dir`, this raises if a permission or the network keeps it from knowing."""
    try:
        return path.stat().is_directory if paths.is_remote(path) else stat.S_ISDIR(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _holds_only_orbax_items(path: epath.Path) -> bool:
    return _is_folder(path) and set(_names(path)) <= _ORBAX_ITEMS


def set_aside(folder: epath.Path) -> None:
    """Rename the folder to `<name>.1`, `<name>.2`, … if it holds checkpoints."""

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{folder} holds an earlier run's checkpoints, and resume=False cannot rename it: {reason}. "
            f"Resume, or give this run a folder of its own, such as {folder / 'new'}"
        )

    if not _names(folder):
        return
    with contextlib.closing(claims.Claim(folder)) as claim:
        names = _names(folder)
        if not any(name.isdecimal() for name in names):
            return
        if foreign := [name for name in names if not (name.startswith(".") or name.partition(".")[0].isdecimal())]:
            raise refusal(f"it holds other files too ({foreign[0]})")
        if re.fullmatch("gs://[^/]+", os.fspath(folder)):
            raise refusal("it is a whole bucket")
        number = 1
        while (aside := folder.parent / f"{folder.name}.{number}").exists():
            number += 1
        try:
            folder.rename(aside)
        except OSError as error:
            if paths.is_remote(folder):  # Its objects move one at a time, so some may have.
                error.add_note(f"The earlier run's checkpoints may now be divided between {folder} and {aside}")
                raise
            raise refusal(f"renaming it failed ({error.strerror}), as it does for a mount point") from error
        claim.renew()
        (aside / claims.NAME).unlink()
    print(f"An earlier run's checkpoints were moved to {aside}", file=sys.stderr)


def sweep(folder: epath.Path) -> None:
    """Delete retired and unfinished checkpoints. Only the holder of the folder's claim may."""
    for path in (folder / name for name in _names(folder)):
        is_unfinished = path.name.isdecimal() and _is_unfinished(path) and _holds_only_orbax_items(path)
        if is_unfinished or ".orbax-checkpoint-tmp" in path.name or path.name == RETIRED:
            path.rmtree(missing_ok=True)
