"""Layouts of parameters over a mesh: data parallel, FSDP, tensor parallel, and their mixes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxformer._core import checks, static_leaves
from jaxformer._core.axes import Axes, Meanings, map_with_axes, may_be_packed
from jaxformer.inputs.config import Config, axis_sizes, every_kind_of_layer

MeshAxes = str | Sequence[str] | None


def partition_specs(params: Any, cfg: Config, mesh: Any, *, fsdp: MeshAxes = None, tensor: MeshAxes = None) -> Any:
    """Choose how each parameter is sharded over a mesh, for FSDP, tensor parallelism or both.

    Pass the result to `jax.device_put` under `jax.set_mesh`. With neither `fsdp` nor `tensor`, every parameter is
    replicated. That is data parallelism, once you shard the batch.

    These arrays are replicated instead of being split:

    - A vector whose size is not a multiple of the number of devices.
    - A convolution's filters.
    - An axis of a LoRA adapter or of quantization scales, if it is not a multiple of the number of devices.
    - A bare array in a part of your own. The library's parts inside your part are split as usual.
    - The key and value heads, over `tensor`, if their number is not a multiple of its devices.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`, or an optimizer state that mirrors them. They
            may be plain params, Linen variables or an NNX state.
        cfg: The model's config.
        mesh: A `jax.sharding.Mesh` or `AbstractMesh`.
        fsdp: The name of the mesh axis for fully sharded data parallelism (FSDP), or several names. Each weight is
            stored in shards over these axes, and is gathered when it is used.
        tensor: The name of the mesh axis for tensor parallelism (Shoeybi et al., 2019), or several names. Attention
            heads and the FFN's hidden units are split over these axes. Each device gets whole experts if their number
            is a multiple of the devices. Otherwise each expert's hidden units are split. The projections of a
            recurrent or convolutional mixer are split too, but each device runs the whole recurrence.

    Returns:
        A pytree with the structure of `params`, and a `PartitionSpec` for each leaf.

    Raises:
        ValueError: If `num_heads`, `d_ff` or an axis of a matrix is not a multiple of the number of devices that it is
            split over. Also if `fsdp` and `tensor` share an axis, or name one that the mesh lacks.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg)
        >>> mesh = jax.sharding.AbstractMesh((4, 2), ("data", "model"))
        >>> specs = jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model")
        >>> tuple(specs.ffn.up.kernel)
        ('data', 'model')
        >>> tuple(specs.ffn.down.kernel)
        ('model', 'data')
    """
    checks.instance("cfg", cfg, Config)
    fsdp_axes, tensor_axes = _names("fsdp", fsdp, mesh), _names("tensor", tensor, mesh)
    if shared := set(fsdp_axes) & set(tensor_axes):
        raise ValueError(f"fsdp and tensor must name different mesh axes, but both name {sorted(shared)}")

    def ways(axes: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[name] for name in axes)

    layers, sizes = every_kind_of_layer(cfg), axis_sizes(cfg)
    devices = ways(tensor_axes)
    for layer in layers:
        for name, size in (("num_heads", layer.num_heads), ("d_ff", layer.ffn_size)):
            if size % devices:
                raise ValueError(f"{name}={size} is not a multiple of the {devices} devices of tensor={tensor!r}")

    # Tensor parallelism splits heads and hidden units, and FSDP takes each matrix's other axis.
    by_tensor: dict[str | None, tuple[str, ...]] = {
        None: (),
        "heads": tensor_axes,
        "per_head": tensor_axes,
        "inner": tensor_axes,
        "ffn": tensor_axes,
        "kv_heads": () if any(layer.kv_heads % devices for layer in layers) else tensor_axes,
        "routes": (),
        "unsplit": (),
    }

    def split(meanings: Meanings | None, shape: tuple[int, ...]) -> list[tuple[str, ...]]:
        if meanings is None or "taps" in meanings:
            return [()] * len(shape)
        if len(meanings) > 1 and meanings[0] == "experts":
            split_axis = "ffn" if shape[0] % devices else "experts"
            return [{split_axis: tensor_axes, "embed": fsdp_axes}.get(str(meaning), ()) for meaning in meanings]
        if {"rank", "groups"} & set(meanings):  # An adapter, or scales. They follow their kernel's other axis.
            wanted = [
                () if meaning in ("rank", "groups") else by_tensor.get(meaning, fsdp_axes) for meaning in meanings
            ]
            return [() if size % ways(names) else names for size, names in zip(shape, wanted, strict=True)]
        if len(meanings) > 1 and by_tensor.keys() & set(meanings):
            return [by_tensor.get(meaning, fsdp_axes) for meaning in meanings]
        if "embed" not in meanings or len(meanings) == 1:  # A vector, or a matrix of which nothing more is known.
            return [() if shape[0] % ways(fsdp_axes) else fsdp_axes, ()][: len(shape)]
        # A table or the head. Its other axis is a vocabulary or a length, which seldom divides anything.
        return [tensor_axes + fsdp_axes if axis == meanings.index("embed") else () for axis in range(len(shape))]

    def spec(path: Any, leaf: Any, known: Axes) -> PartitionSpec:
        leading, meanings = known.leading, known.meanings
        shape = jax.numpy.shape(leaf)[leading:]
        # Other sizes mean another part with the same names, such as Flax's own attention or a value head in a dict.
        odd = {name for name, size in zip(meanings or (), shape, strict=False) if size not in sizes.get(name, {size})}
        if ("embed" in odd and not may_be_packed(leaf)) or (odd and isinstance(path[-1], jax.tree_util.DictKey)):
            meanings = None
        axes = _each_mesh_axis_once(meanings or (), split(meanings, shape), len(shape))
        for size, names in zip(shape, axes, strict=True):
            if size % ways(names):
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {shape}, and its axis of {size} "
                    f"is not a multiple of the {ways(names)} devices of mesh axes {names}"
                )
        return PartitionSpec(*[None] * leading, *(names[0] if len(names) == 1 else names or None for names in axes))

    return map_with_axes(spec, params)


def _each_mesh_axis_once(meanings: Meanings, wanted: list[tuple[str, ...]], ndim: int) -> list[tuple[str, ...]]:
    """A user's part may declare any axes. Of two that want the same mesh axis, the first gets it."""
    axes: list[tuple[str, ...]] = [()] * ndim
    for axis, (meaning, names) in enumerate(zip(meanings, wanted, strict=False)):
        if meaning is not None:
            axes[axis] = tuple(name for name in names if not any(name in taken for taken in axes))
    return axes


def _names(argument: str, axes: MeshAxes, mesh: Any) -> tuple[str, ...]:
    names = () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
    if any(name not in mesh.axis_names for name in names):
        raise ValueError(f"{argument}={axes!r} must name axes of the mesh, which has {mesh.axis_names}")
    return names


def init_sharded(
    init: Callable[[Array, Config], Any],
    key: Array,
    cfg: Config,
    mesh: Mesh,
    *,
    fsdp: MeshAxes = None,
    tensor: MeshAxes = None,
) -> Any:
    """Initialise parameters directly in their shards, so that no device has to hold the whole model.

    Each device creates only its own share, in the layout that `partition_specs` chooses. The weights have the values
    that `init(key, cfg)` gives on one device. Call this function outside `jit` and other JAX transforms.

    Args:
        init: A function `(key, cfg)` that returns params, such as `init_transformer`.
        key: The random key for `init`.
        cfg: The model's config.
        mesh: The `jax.sharding.Mesh` of the devices. Its axes may be Explicit or Auto.
        fsdp: The mesh axis or axes for FSDP, as for `partition_specs`.
        tensor: The mesh axis or axes for tensor parallelism, as for `partition_specs`.

    Returns:
        The params that `init` returns, sharded over `mesh`.

    Raises:
        ValueError: If `partition_specs` refuses the layout.
    """
    # Under Explicit axes each array would be made whole and then cut; under Auto the compiler splits the making.
    auto = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    words, kind = jax.device_get(jax.random.key_data(key)), jax.random.key_impl(key)

    def make(words: Array) -> Any:
        return static_leaves.hide_all_but_numbers(init(jax.random.wrap_key_data(words, impl=kind), cfg))

    with jax.set_mesh(auto):
        specs = partition_specs(jax.eval_shape(make, words), cfg, mesh, fsdp=fsdp, tensor=tensor)
        params = jax.jit(make, out_shardings=specs)(words)

    def rebrand(x: Array, spec: PartitionSpec) -> Array:
        pieces = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, NamedSharding(mesh, spec), pieces)

    return static_leaves.show(jax.tree.map(rebrand, params, specs))
