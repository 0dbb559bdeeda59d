"""Layers from other libraries as parts."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer._core.axes import path_names


class _PerToken(struct.PyTreeNode):
    module: Any

    def __call__(self, h: Array) -> Array:
        def of_one_token(vector: Array) -> Array:
            return self.module(vector)

        of_all: Callable[[Array], Array] = of_one_token
        are_ids = jnp.issubdtype(h.dtype, jnp.integer)
        for _ in h.shape if are_ids else h.shape[:-1]:
            of_all = jax.vmap(of_all)
        return of_all(h)


def per_token(module: Any) -> Any:
    """Make a part from a callable that takes one token's vector, such as an Equinox layer.

    Args:
        module: A function, or a callable pytree, from `[features]` to `[new_features]`. Its arrays are parameters of
            the model. As an embedding of integer ids, it takes one id.

    Returns:
        A part that applies `module` to each token. It holds it in the field `module`.

    Raises:
        TypeError: If `module` cannot be called.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> unit_length = jf.per_token(lambda vector: vector / jnp.sqrt(vector @ vector + 1e-6))
        >>> unit_length(jnp.ones((2, 8, 16))).shape
        (2, 8, 16)
    """
    if not callable(module):
        raise TypeError(f"per_token takes a function or a callable pytree, got {type(module).__name__}")
    return _PerToken(module)


def as_part(part: Any, path: str) -> Any:
    """`part` in a form that takes `[*batch, length, features]`, or else an error that gives the wrapper to use."""
    name, linen = type(part).__name__, sys.modules.get("flax.linen")
    if not callable(part):
        raise TypeError(f"site.apply takes a part, such as a Linear or a callable pytree, but {path!r} is a {name}")
    if linen is not None and isinstance(part, linen.Module):
        raise TypeError(
            f"the Linen {name} in {path!r} holds no weights. "
            f"Use jax.tree_util.Partial(module.apply, variables) as the part"
        )
    owner = next(kind for kind in type(part).__mro__ if "__call__" in vars(kind))
    return _PerToken(part) if owner.__module__.startswith("equinox.nn.") else part


@contextlib.contextmanager
def unchanging(part: Any) -> Iterator[None]:
    """Round a call of `part`, which is a copy. What it changed in itself would be lost with that copy."""
    before = dict(jax.tree.leaves_with_path(part))
    made_anew = {path for path, value in jax.tree.leaves_with_path(part) if before[path] is not value}  # By flattening.
    yield
    for path, value in jax.tree.leaves_with_path(part):
        if before.get(path) is not value and path not in made_anew:
            raise ValueError(
                f"the {type(part).__name__} changed its {'.'.join(path_names(path))} while it ran, and that change "
                f"would be lost. A part must be pure: put it in eval mode, or apply it outside the model. "
                f"For dropout, use site.dropout"
            )
