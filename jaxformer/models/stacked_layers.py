"""The layouts of a stack's blocks: a tuple, one block with a leading layer axis, or one such block for each kind."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxformer._core import callables, static_leaves
from jaxformer._core.axes import axes_of, is_looped
from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config
from jaxformer.models.block import BlockParams


class UnlikeLayers(Part):
    """Scanned layers that differ from each other, or that hold no array by which to count them.

    Attributes:
        kinds: One stacked part for each kind of layer, in order of first appearance. It holds all the layers of that
            kind along a leading axis.
        order: Each layer's index into `kinds`. It is static.
    """

    kinds: Annotated[tuple[Any, ...], BlockParams] = field("kinds", "layers")
    order: tuple[int, ...] = field(static=True, default=())


def stack_layers(blocks: Sequence[Any]) -> Any:
    """Convert a tuple of blocks to the stacked layout that `scan_layers=True` needs.

    Layers are alike if they have the same classes, pytree structure and shapes. Such layers become one part, in which
    every array has a leading layer axis. If their dtypes differ, the arrays are promoted to a common dtype.

    Layers that are not all alike become an `UnlikeLayers`, and so do layers that hold no arrays. It has two fields:

    - `kinds` is a tuple with one stacked part for each combination of structure, shapes and dtypes, in order of first
      appearance.
    - `order` is a static tuple that gives each layer's index into `kinds`.

    Args:
        blocks: A tuple with one entry for each layer: a `BlockParams`, or a layer of your own. The leaves may be
            arrays, or the shapes that `jax.eval_shape` returns.

    Returns:
        One part whose arrays are `[num_layers, ...]`, or an `UnlikeLayers`. Put it in `StackParams.blocks`.

    Raises:
        TypeError: If `blocks` is empty or is not a tuple of layers, for example because it is stacked already.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, num_layers=2)
        >>> blocks = jf.init_stack(jax.random.key(0), cfg).blocks
        >>> stacked = jf.stack_layers(blocks)
        >>> stacked.ffn.up.kernel.shape
        (2, 16, 64)
        >>> len(jf.unstack_layers(stacked))
        2
    """
    if not is_looped(blocks) or not blocks:
        raise TypeError(f"blocks must be a non-empty tuple of BlockParams, got {type(blocks).__name__}")
    layers = [static_leaves.hide_all_but_numbers(callables.as_pytree(block)) for block in blocks]
    forms = [_form(layer) for layer in layers]
    if jax.tree.leaves(layers[0]) and all(form == forms[0] for form in forms):
        return jax.tree.map(_stacked, *layers)

    signatures: list[Any] = []  # Not a dict, since the static fields of a user's part may have no hash.
    groups: list[list[Any]] = []
    order = []
    for layer, form in zip(layers, forms, strict=True):
        signature = form, [jnp.result_type(x) for x in jax.tree.leaves(layer)]
        if signature not in signatures:
            signatures.append(signature)
            groups.append([])
        order.append(signatures.index(signature))
        groups[order[-1]].append(layer)
    return UnlikeLayers(tuple(jax.tree.map(_stacked, *group) for group in groups), tuple(order))


def unstack_layers(blocks: Any) -> tuple[Any, ...]:
    """Convert stacked blocks back to the tuple that `scan_layers=False` needs.

    This is the inverse of `stack_layers`.

    Args:
        blocks: Blocks in the layout that `stack_layers` returns. The leaves may be arrays, or the shapes that
            `jax.eval_shape` returns.

    Returns:
        A tuple with one entry for each layer.

    Raises:
        TypeError: If `blocks` is a tuple already.
        ValueError: If the arrays do not share a leading layer axis, as in a single block.
    """
    kinds, order = _scanned(static_leaves.hide(blocks))
    layers = tuple(_layer_at(kinds[kind], order[:layer].count(kind)) for layer, kind in enumerate(order))
    return static_leaves.show(layers)


class Layers(NamedTuple):
    """The one layout that the library works with. Static leaves are hidden."""

    kinds: tuple[Any, ...]  # Scanned, a stacked part for each kind of layer. Looped, each layer is a kind of its own.
    order: tuple[int, ...]  # Each layer's index into `kinds`.

    @property
    def groups(self) -> list[list[int]]:
        """The layers of each kind."""
        return [[layer for layer, its in enumerate(self.order) if its == kind] for kind in range(len(self.kinds))]


def read_layers(blocks: Any, cfg: Config) -> Layers:
    """`blocks` in any layout, checked against `cfg`."""
    if not cfg.scan_layers and not is_looped(blocks):
        raise TypeError(
            f"blocks must be a tuple when scan_layers=False, got {type(blocks).__name__}: "
            f"use unstack_layers, or set scan_layers=True"
        )
    blocks = static_leaves.hide(blocks)
    layers = _scanned(blocks) if cfg.scan_layers else Layers(tuple(blocks), tuple(range(len(blocks))))
    if len(layers.order) != cfg.num_layers:
        raise ValueError(f"params hold {len(layers.order)} layers, but cfg.num_layers is {cfg.num_layers}")
    return layers


def _form(layer: Any) -> Any:
    return callables.classes_in(layer), jax.tree.structure(layer), [jnp.shape(x) for x in jax.tree.leaves(layer)]


def _stacked(*leaves: Any) -> Any:
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        return jax.eval_shape(jnp.stack, leaves)
    return jnp.stack(leaves)


def _layer_at(stacked: Any, index: int) -> Any:
    def take(x: Any) -> Any:
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x[index]
        sharding = x.sharding
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
        return x.update(shape=x.shape[1:], sharding=sharding)

    return jax.tree.map(take, stacked)


def _scanned(blocks: Any) -> Layers:
    """It raises if `blocks` is in neither of the scanned layouts."""
    if is_looped(blocks):
        raise TypeError("expected blocks with a leading layer axis (scan_layers=True), got a tuple: use stack_layers")
    if not isinstance(blocks, UnlikeLayers):
        return Layers((blocks,), (0,) * _layer_axis_size(blocks))
    if set(blocks.order) != set(range(len(blocks.kinds))):
        raise ValueError(
            f"blocks.order must hold the indices of each of the {len(blocks.kinds)} kinds in blocks.kinds and no "
            f"others, got {blocks.order}"
        )
    for index, kind in enumerate(blocks.kinds):
        expected = blocks.order.count(index)
        if jax.tree.leaves(kind) and (found := _layer_axis_size(kind)) != expected:
            raise ValueError(f"blocks.kinds.{index} holds {found} layers, but blocks.order has {expected} of that kind")
    return Layers(blocks.kinds, blocks.order)


def _layer_axis_size(stacked: Any) -> int:
    shapes = [jnp.shape(x) for x in jax.tree.leaves(stacked)]
    if not shapes:
        raise ValueError(
            "blocks hold no array with a layer axis: give stack_layers a tuple with an entry for each layer"
        )
    leading = [axes.leading for axes in axes_of(stacked, by_name=False) if axes.meanings]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes or (leading and not any(leading)):
        raise ValueError(
            f"every array of stacked blocks must have the same leading layer axis, got shapes {sorted(set(shapes))}"
        )
    return shapes[0][0]
