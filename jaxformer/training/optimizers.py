"""Which weights an optimizer treats as matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxformer._core.axes import Axes, map_with_axes, path_names
from jaxformer.sharding import layouts

_TABLES = {"vocab", "positions", "types", "buckets", "taps"}  # Axes of arrays that are no linear maps.
_OUTSIDE_LAYERS = {"embedding", "head"}


def weight_decay_mask(params: Any) -> Any:
    """True for matrices and tables, False for biases and norms: the `mask` for `optax.adamw`.

    `params` may be plain, Linen's variables or an NNX state. An axis of layers or experts does not make a vector a
    matrix. A recurrent mixer's rates are vectors, and its convolutions' filters are matrices.
    """
    return map_with_axes(lambda path, x, axes: _own_axes(x, axes) >= 2, params)


def muon(learning_rate: optax.ScalarOrSchedule, **options: Any) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for all other weights. It is Optax's.

    Optax alone would pick the arrays that have two axes, which in a scanned stack are the biases. Here each layer's
    and each expert's matrix is orthogonalised by itself, so scanned and looped models take the same steps. The
    embedding, the head, vectors, tables and convolutions' filters get AdamW. An array of your own in a layer gets Muon
    if it has two axes there.

    Args:
        learning_rate: a number or a schedule. It is AdamW's too, unless `adam_learning_rate` is given.
        options: the other keywords of `optax.contrib.muon`, such as `weight_decay` and `consistent_rms`.
    """

    def matrix_axes(path: Any, x: Any, axes: Axes) -> optax.contrib.MuonDimensionNumbers | None:
        names = path_names(path)
        is_outside = "blocks" not in names and _OUTSIDE_LAYERS.intersection(names)
        if is_outside or _own_axes(x, axes) != 2 or _TABLES.intersection(axes.meanings or ()):
            return None
        return optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)

    optimizer = optax.contrib.muon(
        learning_rate, muon_weight_dimension_numbers=lambda params: map_with_axes(matrix_axes, params), **options
    )

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        """Under Explicit mesh axes, the compiler is left to lay out the products of split matrices."""
        if not layouts.mesh_of(grads).explicit_axes:
            return optimizer.update(grads, state, params)
        as_they_are = jax.tree.map(lambda x: layouts.sharding(layouts.spec(x), grads), (grads, state))
        return jax.sharding.auto_axes(optimizer.update, out_sharding=as_they_are)(grads, state, params)

    return optax.GradientTransformation(optimizer.init, update)


def _own_axes(x: Any, axes: Axes) -> int:
    """How many axes `x` has for one layer and one expert."""
    is_for_each_expert = axes.meanings is not None and axes.meanings[:1] == ("experts",)
    return len(jnp.shape(x)) - axes.leading - is_for_each_expert
