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
from jaxformer._core.dtypes import at_least_float32, is_narrow, widened
from jaxformer._core.parts import as_shapes
from jaxformer.layers.experts import KERNELS, Experts
from jaxformer.layers.linear import Linear, is_linear, normal
from jaxformer.layers.lora import LoRA
from jaxformer.layers.quantized import Quantized, rounded
from jaxformer.models.modify import modify
from jaxformer.models.stack import StackParams

T = TypeVar("T")
MOST_RANK = 2**16


def add_lora(key: Array, params: T, path: str | Sequence[str], *, rank: int, scale: float = 1.0) -> T:
    r"""Add a LoRA adapter (Hu et al., 2021) to each linear layer at or below a path.

    $$
    y = \operatorname{base}(x) + s \, x A B
    $$

    Each `Linear` or `Quantized` becomes the `base` of a `LoRA`. The matrix $A$ is its `down`, `[in, rank]`, and starts
    normal with variance 1 / in. The matrix $B$ is its `up`, `[rank, out]`, and starts at zero, so the model's outputs
    do not change yet. Both are in at least float32.

    This function freezes nothing. To train only the adapters, pass `trainable=LoRA` to `training.init_state`.

    Weights that are not in a `Linear` get no adapter. These are the token table, the kernel of a `HeadParams`, the two
    up-projections of `LatentAttention`, and the kernels of `Experts`. In `Experts`, the router and the shared expert do
    get adapters, and a warning says that the other experts do not.

    Args:
        key: The random key for the `down` matrices.
        params: A model, or any part of one. Its layers may be looped or scanned.
        path: Where to add adapters, such as `"stack"` or `"stack.blocks.*.attention"`. It is a path as for `modify`, or
            a list of paths that do not overlap.
        rank: The rank of each adapter, from 1 to 65,536.
        scale: The factor $s$ on each adapter's output. The paper calls it α / rank, so PEFT's `lora_alpha` is
            `scale * rank`.

    Returns:
        A copy of `params` with the adapters in it. It shares all its other arrays with `params`.

    Raises:
        ValueError: If a path matches nothing, leads to no linear layer, leads to one that already has an adapter, or
            names a quantized kernel of `Experts`.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> block = jf.init_block(jax.random.key(0), jf.Config(d_model=16, num_heads=2))
        >>> adapted = jf.add_lora(jax.random.key(1), block, "attention", rank=2)
        >>> adapted.attention.query.down.shape, adapted.attention.query.up.shape
        ((16, 2), (2, 16))
    """
    rank, scale = checks.positive_int("rank", rank, MOST_RANK), checks.number("scale", scale, least=-math.inf)
    numbers = itertools.count()

    def adapted(part: Any) -> Any:
        if isinstance(part, LoRA):
            raise ValueError(
                f"path {path!r} leads to a layer that already has a LoRA. Use paths that do not overlap, or call "
                f"merge_lora before you add new adapters"
            )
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
    r"""Merge each LoRA adapter into the weights of its base layer.

    $$
    W_{\text{merged}} = W + s \, A B
    $$

    The model's outputs stay the same, up to rounding. A `Quantized` base is dequantized and stays in floats, because
    quantizing it again would lose most of a small update. A `Quantized` layer that has no adapter is left as it is.
    Use `dequantize` for those.

    Rounding to bfloat16 or float16 loses much of a small update. So if a base is stored in one of those, the whole
    model comes back in float32, and computes in float32 unless its config sets `dtype`. A layer rounds its kernel to
    the dtype of its input, so merge the whole model in one call, and run it in float32.

    Args:
        params: A model, or any part of one.
        dtype: The dtype of the merged kernels. By default it is that of the base, but at least float32. Pass a
            16-bit dtype to accept the rounding, and to leave the model's other arrays as they are.

    Returns:
        A copy of `params` with a `Linear` in place of each `LoRA`.

    Raises:
        TypeError: If the base of an adapter is a part of your own, which has no kernel to merge into.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> one = jnp.ones((1, 1))
        >>> lora = jf.LoRA(base=jf.Linear(one), down=one, up=one, scale=0.5)
        >>> jf.merge_lora(lora).kernel.tolist()
        [[1.5]]
    """

    def dtype_of_base(lora: LoRA) -> Any:
        return jax.eval_shape(lambda base: base.kernel, lora.base).dtype

    def merged(lora: LoRA) -> Linear:
        return Linear(lora.kernel if dtype is None else lora.kernel.astype(dtype), lora.bias)

    dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
    result = _map(merged, params, lambda node: isinstance(node, LoRA) and is_linear(node))
    has_narrow_base = any(is_narrow(dtype_of_base(lora)) for lora in parts.instances_in(params, LoRA))
    if has_narrow_base and (dtype is None or not is_narrow(dtype)):
        # A kernel is rounded to the dtype of its input, which comes from the embedding.
        return jax.tree.map(lambda x: widened(x) if hasattr(x, "dtype") else x, result)
    return result


def quantize(params: T, path: str | Sequence[str] | None = None, *, bits: int = 8) -> T:
    r"""Store the weights of the linear layers as 8-bit or 4-bit integers.

    $$
    q = \operatorname{round}(w / s)
    $$

    This is symmetric, weight-only, post-training quantization. It needs no calibration data, and activations are never
    quantized. A group of weights shares one scale $s$, which is their largest magnitude divided by 127 at 8 bits, or by
    7 at 4 bits.

    - At 8 bits, a group is all the weights of one output channel.
    - At 4 bits, a group is 32 consecutive weights of one output channel. If 32 does not divide the number of inputs,
      the group size is the next larger number that does. With fewer than 32 inputs, they are all one group.

    The kernels of `Experts` are quantized too, but their router only if a path names it. In a `LoRA`, the base is
    quantized and the adapter is not. The token table, the kernel of a `HeadParams`, norms and biases stay in floats.

    Args:
        params: A model, or any part of one. Its layers may be looped or scanned.
        path: What to quantize, as a path for `modify` or a list of paths. The default is every stack of layers,
            including an encoder's. If `params` holds no stack, the default is all of it.
        bits: 8 or 4.

    Returns:
        A copy of `params` with a `Quantized` in place of each chosen `Linear` and each chosen kernel of `Experts`.

    Raises:
        ValueError: If a path leads to no linear layer, or to one that is already quantized to a different number of
            bits. Also if `bits` is 4 and a kernel has an odd number of inputs.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> layer = jf.Linear(jnp.array([[1.27], [-0.504]]))
        >>> jf.quantize(layer).values.tolist()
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
    """Convert quantized weights back to floats.

    The outputs stay those of the quantized model, up to rounding. The precision that `quantize` lost does not come
    back. Each kernel gets the dtype that it had before it was quantized.

    Args:
        params: A model, or any part of one.

    Returns:
        A copy of `params` with a `Linear` in place of each `Quantized`, and with float kernels in `Experts`.
    """

    def in_floats(part: Quantized | Experts) -> Linear | Experts:
        if isinstance(part, Quantized):
            return Linear(part.kernel, part.bias)
        kernels = {name: x.kernel for name in KERNELS if isinstance(x := getattr(part, name), Quantized)}
        return _beside_kernels(part, dequantize).replace(**kernels)

    return _map(in_floats, params, lambda node: isinstance(node, Quantized | Experts) and _has_kernels(node))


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
    slots = [name for name, field in parts.declared(Experts).items() if field.kind]
    return experts.replace(**{name: fn(getattr(experts, name)) for name in slots})


def _as_part(kernel: Any) -> Any:
    return kernel if kernel is None or isinstance(kernel, Quantized) else Linear(kernel)
