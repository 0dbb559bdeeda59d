"""The check of a size or a count."""

import numbers
from typing import Any


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must lie between {least} and {most:,}, got {value}")
    return int(value)
