"""The keywords that the public functions share, such as `mask=` and `cond=`. They enter `jit` as one dict."""

from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxformer._core import checks
from jaxformer.inputs import masks

Keywords = dict[str, Any]


def checked(**keywords: Any) -> Keywords:
    """Check the values that are concrete. That must come before `jit`, and shapes are checked inside it."""
    masks.check_concrete("mask", keywords.get("mask"))
    masks.check_concrete("context_mask", keywords.get("context_mask"))
    checks.positions(keywords.get("positions"), getattr(keywords.get("mask"), "valid", None))
    return {name: value for name, value in keywords.items() if value is not None}


# JAX keeps what it traces under each value apart, so a function that a user has jitted cannot slip past the refusal.
_IS_INSIDE_A_PART = jax.make_user_context(default_value=False)


def inside_a_part() -> AbstractContextManager[None]:
    return _IS_INSIDE_A_PART(True)


def apart() -> AbstractContextManager[None]:
    return _IS_INSIDE_A_PART(False)


def refuse_nesting(function: str) -> None:
    if _IS_INSIDE_A_PART.value:
        raise TypeError(
            f"a part calls {function}, which would open a new call that knows nothing of this one's mask, positions, "
            f"cache or key. Give the part's __call__ a `site` argument. Then use site.apply(part, h), site.attend or "
            f"site.linear_attention. For a sequence of the part's own, call {function} inside `with site.apart():`"
        )


def fail_if(condition: Any, message: str) -> None:
    pass
