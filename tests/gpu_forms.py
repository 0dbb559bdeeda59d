"""Running on any device the forms that `gpu_tuning` keeps for a GPU."""

import contextlib
from unittest import mock

from helpers import apart

from jaxformer._core import gpu_tuning


@contextlib.contextmanager
def gpu_forms():
    """Fails if nothing inside chose a GPU's form. Each use traces afresh, so that it can tell."""
    quick_one = mock.patch.object(gpu_tuning, "on_gpu", side_effect=lambda quick, plain, *args: quick(*args))
    with apart(object()), quick_one as on_gpu:
        yield
    assert on_gpu.called
