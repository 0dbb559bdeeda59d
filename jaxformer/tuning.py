"""Putting adapters and quantized weights into a model, and taking them out again."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxformer._core import checks, parts
from jaxformer._core.dtypes import at_least_float32, is_narrow
from jaxformer._core.printing import as_shapes
from jaxformer.analysis.surgery import modify
from jaxformer.blocks import StackParams
from jaxformer.layers.experts import KERNELS, Experts
from jaxformer.layers.linear import Linear, is_linear, normal
from jaxformer.layers.lora import LoRA
from jaxformer.layers.quantized import Quantized, rounded

T = TypeVar("T")
MOST_RANK = 2**16


def add_lora(key: Array, params: T, path: str | Sequence[str], *, rank: int, scale: float = 1.0) -> T:
    """A copy of `params` with a `LoRA` round each `Linear` or `Quantized` at or below `path`.

    Each `down` is normal with variance 1 / in, and each `up` is zero, so the outputs do not change yet. Both are in at
    least float32. The other arrays are shared with `params`. To train the adapters alone, give `training.init_state`
    `trainable=LoRA`.

    Args:
        key: draws the `down` matrices.
        params: a model, or any part of one, looped or scanned.
        path: as for `modify`, or several paths.
        rank: the inner size of each adapter.
        scale: a factor on each adapter's output. The paper calls it α / rank.

    Raises:
        ValueError: if a path leads to no affine map, or to one that has an adapter already.

    >>> import jaxformer as jf
    >>> block = jf.init_block(jax.random.key(0), jf.Config(d_model=8, num_heads=2))
    >>> add_lora(jax.random.key(1), block, "attention", rank=2).attention.query.down.shape
    (8, 2)
    """
    rank, scale = checks.positive_int("rank", rank, MOST_RANK), checks.number("scale", scale, least=-math.inf)
    numbers = itertools.count()

    def adapted(part: Any) -> Any:
        if isinstance(part, LoRA):
            raise ValueError(f"{path!r} leads to a LoRA that is there already. To start afresh, call merge_lora first")
        if isinstance(part, Experts):
            warnings.warn("the kernels of Experts take no LoRA: only their router and shared FFN get one", stacklevel=1)
            return _beside_kernels(part, lambda child: _map(adapted, child, _has_kernels))
        kernel = jax.eval_shape(lambda part: part.kernel, part)
        (*layers, d_in, d_out), dtype = kernel.shape, at_least_float32(kernel.dtype)
        down = normal(jax.random.fold_in(key, next(numbers)), (*layers, d_in, rank), d_in**-0.5, dtype)
        return LoRA(part, down, jnp.zeros((*layers, rank, d_out), dtype), scale)

    params = _at_paths(adapted, params, path)
    for experts in parts.instances_in(params, Experts):
        if any(isinstance(getattr(experts, name), LoRA) for name in KERNELS):
            raise ValueError(f"{path!r} leads to the kernels of Experts, which take no LoRA")
    return params


def merge_lora(params: T, *, dtype: DTypeLike | None = None) -> T:
    """A copy of `params` with a `Linear` in place of each `LoRA`. The outputs stay the same, to rounding.

    A `Quantized` base comes back as floats, since rounding it again would lose most of a small change. Other
    `Quantized` parts stay as they are.

    Args:
        dtype: of the merged kernels. By default each has that of its base. If that has 16 bits, which can lose much of
            a small change too, there is a warning.
    """

    def merged(lora: LoRA) -> Linear:
        kernel, of_base = lora.kernel, jax.eval_shape(lambda base: base.kernel, lora.base).dtype
        if dtype is None and is_narrow(of_base):
            warnings.warn(
                f"merging into {of_base} kernels rounds away any change that is small beside a weight. "
                f"Pass dtype='float32' to keep it, or dtype='{of_base}' to accept that",
                stacklevel=1,
            )
        return Linear(kernel.astype(of_base if dtype is None else checks.float_dtype("dtype", dtype)), lora.bias)

    return _map(merged, params, lambda node: isinstance(node, LoRA))


def quantize(params: T, path: str | Sequence[str] | None = None, *, bits: int = 8) -> T:
    """A copy of `params` with a `Quantized` in place of each `Linear`, and of each kernel of `Experts`.

    Each weight is rounded to the nearest multiple of its group's scale. At 8 bits a group is all the inputs of one
    output. At 4 bits it is 32 of them, or the next larger number that divides the inputs.

    Args:
        params: a model, or any part of one, looped or scanned. Under a `LoRA`, the base is quantized.
        path: as for `modify`, or several paths. By default it is the layers, an encoder's too. The router of `Experts`
            is quantized only if a path names it.
        bits: 8 or 4.

    Raises:
        ValueError: if a path leads to no affine map, or to one that is quantized to other bits.

    >>> import jaxformer as jf
    >>> quantize(jf.Linear(jnp.array([[1.27], [-0.504]]))).values.tolist()
    [[127, -50]]
    """
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, got {bits!r}")

    def quantized(part: Any) -> Any:
        if isinstance(part, Quantized):
            if part.bits != bits:
                raise ValueError(f"a kernel is quantized to {part.bits} bits already: start from the float weights")
            return part
        if isinstance(part, LoRA):
            return part.replace(base=below(part.base))
        if isinstance(part, Experts):
            kernels = {name: below(_as_part(getattr(part, name))) for name in KERNELS}
            return _beside_kernels(part.replace(router=None), below).replace(router=part.router, **kernels)
        return rounded(checks.floats("a kernel", part.kernel, "in", "out"), bits=bits).replace(bias=part.bias)

    def below(node: Any) -> Any:
        return _map(quantized, node, _has_kernels)

    if path is not None:
        return _at_paths(quantized, params, path)
    if parts.instances_in(params, StackParams):
        return _map(below, params, lambda node: isinstance(node, StackParams))
    _check_has_kernels(params, "params")
    return below(params)


def dequantize(params: T) -> T:
    """A copy of `params` with float weights in place of each `Quantized`. The outputs stay the same, to rounding."""

    def in_floats(part: Quantized | Experts) -> Linear | Experts:
        if isinstance(part, Quantized):
            return Linear(part.kernel, part.bias)
        kernels = {name: x.kernel for name in KERNELS if isinstance(x := getattr(part, name), Quantized)}
        return _beside_kernels(part, dequantize).replace(**kernels)

    return _map(in_floats, params, lambda node: isinstance(node, Quantized | Experts))


def _has_kernels(node: Any) -> bool:
    return is_linear(node) or isinstance(node, Experts)


def _map(fn: Callable[[Any], Any], tree: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """`tree` with `fn(node)` in place of each outermost node that is wanted."""
    return jax.tree.map(lambda node: fn(node) if is_wanted(node) else node, tree, is_leaf=is_wanted)


def _at_paths(fn: Callable[[Any], Any], params: Any, paths: str | Sequence[str]) -> Any:
    """`params` with `fn(part)` in place of each affine map and each `Experts` at or below these paths."""
    paths = [paths] if isinstance(paths, str) else paths
    if not (isinstance(paths, Sequence) and paths and all(isinstance(path, str) for path in paths)):
        raise TypeError(f"path must be a path such as 'stack.blocks.*.attention', or a list of them; got {paths!r:.60}")
    found: list[Any] = []

    def below(node: Any) -> Any:
        found.append(node)
        return _map(fn, node, _has_kernels)

    for path in paths:
        found.clear()
        params = modify(params, path, below)
        _check_has_kernels(found, repr(path))
    return params


def _check_has_kernels(tree: Any, where: str) -> None:
    if not any(map(_has_kernels, jax.tree.leaves(tree, is_leaf=_has_kernels))):
        raise ValueError(f"there is no Linear in {where}, which holds {as_shapes(tree)[:200]}")


def _beside_kernels(experts: Experts, fn: Callable[[Any], Any]) -> Experts:
    """`experts` with `fn(part)` in each of its slots."""
    slots = [name for name, field in parts.declared(Experts).items() if "kind" in field]
    return experts.replace(**{name: fn(getattr(experts, name)) for name in slots})


def _as_part(kernel: Any) -> Any:
    return kernel if kernel is None or isinstance(kernel, Quantized) else Linear(kernel)
