"""Layouts of parameters over a mesh: data parallel, FSDP, tensor parallel, and their mixes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxformer._core import checks
from jaxformer._core.axes import map_with_axes, may_be_packed
from jaxformer.config import Config, axis_sizes, every_kind_of_layer

Axes = str | Sequence[str] | None


def partition_specs(params: Any, cfg: Config, mesh: Any, *, fsdp: Axes = None, tensor: Axes = None) -> Any:
    """A `PartitionSpec` for each leaf of `params`: arrays or their shapes, or an optimizer state that mirrors them.

    `params` may be plain, Linen's variables or an NNX state.

    Args:
        fsdp: the mesh axis or axes over which weights are stored in pieces, to be gathered for each use.
        tensor: the mesh axis or axes over which heads and the FFN's hidden units are split (Shoeybi et al., 2019).
            Experts are dealt out whole over them, if their number divides. A recurrent or convolutional mixer's
            projections are split too, but each device runs the whole recurrence.

    With neither, everything is replicated, which is data parallelism once the batch is sharded. A matrix that does
    not divide the mesh raises; a vector that does not, or a leaf of your own layer, is replicated. Key and value
    heads that do not divide over `tensor` are replicated over it.

    >>> import jaxformer as jf
    >>> cfg, mesh = jf.Config(d_model=8, num_heads=2), jax.sharding.AbstractMesh((4, 2), ("data", "model"))
    >>> specs = partition_specs(jf.init_block(jax.random.key(0), cfg), cfg, mesh, fsdp="data", tensor="model")
    >>> tuple(specs.ffn.up.kernel), tuple(specs.ffn.down.kernel)
    (('data', 'model'), ('model', 'data'))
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
                raise ValueError(f"{name}={size} does not divide over the {devices} devices of tensor={tensor!r}")

    # Tensor parallelism splits heads and hidden units, and FSDP takes each matrix's other axis.
    by_tensor = {
        "heads": tensor_axes,
        "per_head": tensor_axes,
        "inner": tensor_axes,
        "ffn": tensor_axes,
        "kv_heads": () if any(layer.kv_heads % devices for layer in layers) else tensor_axes,
        "routes": (),
        "unsplit": (),
    }

    def split(meanings: tuple[str, ...] | None, shape: tuple[int, ...]) -> list[tuple[str, ...]]:
        if meanings is None or "taps" in meanings:
            return [()] * len(shape)
        if len(meanings) > 1 and meanings[0] == "experts":
            split_axis = "ffn" if shape[0] % devices else "experts"
            return [{split_axis: tensor_axes, "embed": fsdp_axes}.get(meaning, ()) for meaning in meanings]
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

    def spec(path: Any, leaf: Any, known: tuple[int, tuple[str, ...] | None]) -> PartitionSpec:
        leading, meanings = known
        shape = jax.numpy.shape(leaf)[leading:]
        # Other sizes mean another part with the same names, such as Flax's own attention or a value head in a dict.
        odd = {name for name, size in zip(meanings or (), shape, strict=False) if size not in sizes.get(name, {size})}
        if ("embed" in odd and not may_be_packed(leaf)) or (odd and isinstance(path[-1], jax.tree_util.DictKey)):
            meanings = None
        axes = split(meanings, shape)
        for size, names in zip(shape, axes, strict=True):
            if size % ways(names):
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {shape}, and its axis of {size} "
                    f"does not divide over the {ways(names)} devices of mesh axes {names}"
                )
        return PartitionSpec(*[None] * leading, *(names[0] if len(names) == 1 else names or None for names in axes))

    return map_with_axes(spec, params)


def _names(argument: str, axes: Axes, mesh: Any) -> tuple[str, ...]:
    names = () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
    if any(name not in mesh.axis_names for name in names):
        raise ValueError(f"{argument}={axes!r} must name axes of the mesh, which has {mesh.axis_names}")
    return names


def init_sharded(
    init: Callable[[Array, Config], Any], key: Array, cfg: Config, mesh: Mesh, *, fsdp: Axes = None, tensor: Axes = None
) -> Any:
    """`init(key, cfg)` laid out by `partition_specs`, with each device making only its own share.

    The weights are those that one device would get from the same key. Call it outside any trace.
    """
    # Under Explicit axes each array would be made whole and then cut; under Auto the compiler splits the making.
    auto = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    words, kind = jax.device_get(jax.random.key_data(key)), jax.random.key_impl(key)

    def make(words: Array) -> Any:
        return init(jax.random.wrap_key_data(words, impl=kind), cfg)

    with jax.set_mesh(auto):
        specs = partition_specs(jax.eval_shape(make, words), cfg, mesh, fsdp=fsdp, tensor=tensor)
        params = jax.jit(make, out_shardings=specs)(words)

    def rebrand(x: Array, spec: PartitionSpec) -> Array:
        pieces = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, NamedSharding(mesh, spec), pieces)

    return jax.tree.map(rebrand, params, specs)
