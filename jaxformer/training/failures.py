"""Why a checkpoint could not be read: is it damaged, or did the machine, the network or a permission fail?"""

import errno
import os
import re

from etils import epath

from jaxformer.storage import paths
from jaxformer.training import folders

# What parsers raise on wrong bytes, and file systems on a missing file.
_SIGNS_OF_DAMAGE = (
    ValueError, LookupError, TypeError, AttributeError, AssertionError, ArithmeticError, RecursionError,
    FileNotFoundError, NotADirectoryError, IsADirectoryError,
)  # fmt: skip
# TensorStore raises ValueError for everything, with a status in the text. These say nothing against the files.
_STATUSES: dict[str, type[Exception]] = {
    "PERMISSION_DENIED": PermissionError,
    "UNAUTHENTICATED": PermissionError,
    "UNAVAILABLE": ConnectionError,
    "ABORTED": ConnectionError,  # Its retries have run out.
    "DEADLINE_EXCEEDED": TimeoutError,
    "RESOURCE_EXHAUSTED": OSError,
    "Bad Request": OSError,  # This one is gcsfs's.
}


def root_cause(error: BaseException) -> BaseException:
    """Orbax wraps what its storage layers raise."""
    return error if error.__cause__ is None else root_cause(error.__cause__)


def outside_cause(error: BaseException, checkpoint: epath.Path) -> BaseException | None:
    """The error to report if `error` is not the checkpoint's fault, or None if it is."""
    cause = root_cause(error)
    if not isinstance(cause, _SIGNS_OF_DAMAGE):
        return cause
    code = re.search(r"os_error_code='(\d+)'", str(cause))
    if code and int(code[1]) not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
        return OSError(int(code[1]), str(cause))
    for status, kind in _STATUSES.items():
        if f"{status}: " in str(cause):
            return kind(str(cause))
    if paths.is_remote(checkpoint):
        return _failed_request(cause, checkpoint)
    return _closed_folder(checkpoint)


def _failed_request(cause: BaseException, checkpoint: epath.Path) -> OSError | None:
    """If the request fails when Orbax asks whether a folder in a bucket exists, it calls the checkpoint incomplete."""
    if "incomplete checkpoint" in str(cause) and (checkpoint / "state" / folders.COMMITTED).exists():
        return ConnectionError("a request to the bucket failed: try again")
    return None


def _closed_folder(checkpoint: epath.Path) -> OSError | None:
    """To Orbax, the files in a local folder that it may not enter are missing."""
    refusals: list[OSError] = []
    list(os.walk(checkpoint, onerror=refusals.append))
    return next((refusal for refusal in refusals if not isinstance(refusal, _SIGNS_OF_DAMAGE)), None)
