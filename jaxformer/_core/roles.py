"""What each array is to an optimizer."""

from typing import Any, TypeVar

import numpy as np

from jaxformer._core.axes import Axes, map_with_axes, path_names

T = TypeVar("T")

_TABLES = {"vocab", "positions", "types", "buckets", "taps"}  # Axes of arrays that are no linear maps.


def roles(params: T) -> T:
    """Say what each array is to an optimizer.

    - `"matrix"` is a linear map inside a layer.
    - `"embedding"` is a table, such as that of the tokens, a relative bias or the filters of a short convolution. So
      are the other matrices in the model's `embedding` slot.
    - `"head"` is a matrix in the model's `head` slot.
    - `"vector"` is a bias, a norm's scale, or any other array with fewer than two axes.

    An axis of layers or experts does not count, so scanned and looped models have the same roles. In a part of your
    own, an array with two or more axes is a matrix, unless its `field` declares another `role`.

    `training.weight_decay_mask`, `training.muon` and `training.mup` read these roles. The function also serves as the
    labels of `optax.partition`.

    Args:
        params: The parameters or their shapes. They may be plain params, Linen variables or an NNX state.

    Returns:
        The same pytree, with one of the four strings in place of each array.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, scan_layers=True)
        >>> roles = jf.roles(jf.init_transformer(jax.random.key(0), cfg))
        >>> roles.embedding.tokens, roles.stack.blocks.ffn.up.kernel, roles.stack.blocks.ffn.up.bias, roles.head.kernel
        ('embedding', 'matrix', 'vector', 'head')
    """
    return map_with_axes(role_of, params)


def role_of(path: Any, x: Any, axes: Axes) -> str:
    if axes.role is not None and (axes.is_role_its_own or own_axes(x, axes) >= 2):
        return axes.role
    if own_axes(x, axes) < 2:
        return "vector"
    names, meanings = path_names(path), axes.meanings or ()
    slots = [] if "blocks" in names else names
    if "head" in slots or meanings[-1:] == ("vocab",):
        return "head"
    return "embedding" if "embedding" in slots or _TABLES.intersection(meanings) else "matrix"


def own_axes(x: Any, axes: Axes) -> int:
    """How many axes `x` has for one layer and one expert."""
    is_for_each_expert = axes.meanings is not None and axes.meanings[:1] == ("experts",)
    return len(np.shape(x)) - axes.leading - is_for_each_expert
