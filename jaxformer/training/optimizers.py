"""Which weights an optimizer treats as matrices."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxformer._core import layouts
from jaxformer._core.axes import Axes, map_with_axes
from jaxformer._core.roles import own_axes, role_of, roles


def weight_decay_mask(params: Any) -> Any:
    """Mark the parameters that should get weight decay: matrices and embedding tables, but not biases or norms.

    Pass this function as the `mask` of `optax.adamw`. It marks every array to which `roles` gives another role than
    `"vector"`. So the biases of a scanned stack are not decayed. Nor are the rates of a recurrent mixer, though its
    convolution filters are.

    Args:
        params: The parameters. They may be plain params, Linen variables or an NNX state.

    Returns:
        A pytree of booleans with the structure of `params`. A leaf is True if that array should be decayed.

    Examples:
        >>> import jax
        >>> import optax
        >>> import jaxformer as jf
        >>> from jaxformer import training
        >>> optimizer = optax.adamw(1e-3, weight_decay=0.1, mask=training.weight_decay_mask)
        >>> params = jf.init_block(jax.random.key(0), jf.Config(d_model=16, num_heads=2))
        >>> decayed = training.weight_decay_mask(params)
        >>> decayed.ffn.up.kernel, decayed.ffn.up.bias
        (True, False)
    """
    return jax.tree.map(lambda role: role != "vector", roles(params))


def muon(learning_rate: optax.ScalarOrSchedule, **options: Any) -> optax.GradientTransformation:
    """Build an optimizer that uses Muon (Jordan et al., 2024) for the layers' matrices and AdamW for the rest.

    This is `optax.contrib.muon`, told which arrays are matrices. By itself, Optax picks the arrays that have two axes,
    and in a scanned stack those are the biases. Here the matrix of each layer and each expert is orthogonalised
    separately, so scanned and looped models take the same steps.

    Muon takes the arrays to which `roles` gives the role `"matrix"`. An array of your own with more than two axes for
    one layer must declare that role, since its last two axes are then taken for the inputs and the outputs. Otherwise
    it gets AdamW. The optimizer works on both Explicit and Auto mesh axes.

    Args:
        learning_rate: A number or an Optax schedule. AdamW uses it too, unless you pass `adam_learning_rate`.
        **options: The other keywords of `optax.contrib.muon`, such as `adam_learning_rate`, `weight_decay` and
            `consistent_rms`. A `weight_decay_mask` applies to `adam_weight_decay` too.

    Returns:
        An Optax optimizer.

    Raises:
        ValueError: From the optimizer, with `adaptive=True` and scanned layers or experts. Optax would scale the steps
            of all the matrices in one array by one number.
    """

    def matrix_axes(path: Any, x: Any, axes: Axes) -> optax.contrib.MuonDimensionNumbers | None:
        if not gets_muon(path, x, axes):
            return None
        if options.get("adaptive") and jnp.ndim(x) > 2:
            raise ValueError(
                f"with adaptive=True, Optax scales all the matrices in an array by one number, and "
                f"params{jax.tree_util.keystr(path)} holds one for each layer or expert. Use adaptive=False, or a "
                f"model with scan_layers=False and no experts"
            )
        return optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)

    optimizer = optax.contrib.muon(
        learning_rate, muon_weight_dimension_numbers=lambda params: map_with_axes(matrix_axes, params), **options
    )

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        """Under Explicit mesh axes, the compiler is left to lay out the products of split matrices."""
        params = _only_decayed(params, options.get("weight_decay_mask"))
        if not layouts.mesh_of(grads).explicit_axes:
            return optimizer.update(grads, state, params)
        as_they_are = jax.tree.map(lambda x: layouts.sharding(layouts.spec(x), grads), (grads, state))
        return jax.sharding.auto_axes(optimizer.update, out_sharding=as_they_are)(grads, state, params)

    return optax.GradientTransformation(optimizer.init, update)


def _signature_with_options() -> inspect.Signature:
    """`optax.inject_hyperparams` reads the names of a function's arguments, and cannot pass `**options`."""
    learning_rate, *others = inspect.signature(optax.contrib.muon).parameters.values()
    options = [x.replace(kind=x.KEYWORD_ONLY) for x in others if x.name != "muon_weight_dimension_numbers"]
    return inspect.Signature([learning_rate, *options])


muon.__signature__ = _signature_with_options()  # type: ignore[attr-defined]


def _only_decayed(params: Any, mask: Any) -> Any:
    """Zeros for the params that `mask` leaves out. Optax reads params only to decay them, and masks only Muon's."""
    if params is None or mask is None:
        return params

    def of_branch(is_decayed: bool, branch: Any) -> Any:
        return branch if is_decayed else jax.tree.map(jnp.zeros_like, branch)

    # A mask may itself be a callable pytree, as a LoRA is.
    return jax.tree.map(of_branch, mask(params) if all(map(callable, jax.tree.leaves(mask))) else mask, params)


def gets_muon(path: Any, x: Any, axes: Axes) -> bool:
    count = own_axes(x, axes)
    return role_of(path, x, axes) == "matrix" and (count == 2 or (count > 2 and axes.role is not None))
