"""Every JAX transform for a kernel that has only a forward and a backward pass.

Three primitives stand for attention, its linearisation and the transpose of that:

    attend    (q, k, v, facts)                          -> out, stats    the kernel's forward pass
    tangent   (q, k, v, facts, out, stats, dq, dk, dv)  -> d_out         linear in dq, dk and dv
    pullback  (q, k, v, facts, out, stats, d_out)       -> dq, dk, dv    the kernel's backward pass

`grad` transposes `tangent` into `pullback`, so it runs the kernel both ways. Forward mode, higher orders and
derivatives in the facts (a learned bias) go through `tiled.differentiable`. `vmap` folds its axis into the batch, so
no kernel ever sees it. The kernel is chosen while lowering, when the platform and the partitioning are known.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxformer import placement
from jaxformer.checks import wide
from jaxformer.kernels import tiled
from jaxformer.kernels.choice import Target, select
from jaxformer.kernels.facts import Facts


class _Call(NamedTuple):
    """What is static about a call. The two settings are kept because lowering may happen outside their context."""

    backend: str
    tree: Any
    precision: Any
    x64: bool

    def split(self, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """(q, k, v, facts), and the arguments after them."""
        return self.tree.unflatten(args[: self.tree.num_leaves]), args[self.tree.num_leaves :]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with jax.default_matmul_precision(self.precision), jax.enable_x64(self.x64):
            yield


def attention(q: Array, k: Array, v: Array, facts: Facts, backend: str) -> Array:
    """Attention by the kernel that `backend` selects, for arrays with exactly one batch axis."""
    leaves, tree = jax.tree.flatten(placement.varying((q, k, v, facts)))
    call = _Call(backend, tree, jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64)  # type: ignore
    return attend_p.bind(*leaves, call=call)[0]


# The three primitives in plain JAX. None reads `out` or `stats`, so their tangents never matter.


def _plain_attend(*args: Array, call: _Call) -> list[Array]:
    with call.settings():
        return [tiled.differentiable(*call.split(args)[0])]


def _of_qkv(args: Sequence[Array], call: _Call) -> Callable[..., list[Array]]:
    return lambda *qkv: _plain_attend(*qkv, *args[3:], call=call)


def _plain_tangent(*args: Array, call: _Call) -> list[Array]:
    return jax.jvp(_of_qkv(args, call), args[:3], args[-3:])[1]


def _plain_pullback(*args: Array, call: _Call) -> list[Array]:
    return list(jax.vjp(_of_qkv(args, call), *args[:3])[1]([args[-1]]))


def _plain_jvp(plain: Callable[..., list[Array]], args: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    """The jvp of `plain` in just those arguments that have a tangent."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        return plain(*(given.get(i, arg) for i, arg in enumerate(args)), call=call)

    return jax.jvp(of_moving, [args[i] for i in moving], [tangents[i] for i in moving])


def _attend_jvp(args: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    out, stats = attend_p.bind(*args, call=call)
    if all(isinstance(tangent, ad.Zero) for tangent in tangents[3:]):
        (d_out,) = tangent_p.bind(*args, out, stats, *map(ad.instantiate_zeros, tangents[:3]), call=call)
    else:
        (d_out,) = _plain_jvp(_plain_attend, args, tangents, call=call)[1]
    return [out, stats], [d_out, ad.Zero(jax.typeof(stats).to_tangent_aval())]


def _transpose(into: Primitive, linear: int, cotangents: Sequence[Any], *args: Any, call: _Call) -> list[Any]:
    """`tangent` and `pullback` are linear in their last arguments, and each other's transpose."""
    results = into.bind(*args[:-linear], *map(ad.instantiate_zeros, cotangents), call=call)
    wanted = [x if ad.is_undefined_primal(arg) else None for x, arg in zip(results, args[-linear:], strict=True)]
    return [None] * (len(args) - linear) + wanted


def _fold_into_batch(primitive: Primitive, args: Sequence[Array], axes: Sequence[Any], *, call: _Call) -> Any:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    batch = args[0].shape[1 if axes[0] == 0 else 0]

    def fold(index: int, x: Array, axis: int | None) -> Array:
        if axis is None and x.shape[0] == 1 and 3 <= index < call.tree.num_leaves:
            return x  # A fact that all rows share.
        x = x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

    results = primitive.bind(*map(fold, range(len(args)), args, axes), call=call)
    return [x.reshape(size, batch, *x.shape[1:]) for x in results], [0] * len(results)


def _run_kernel(direction: str, target: Target, *args: Array, call: _Call) -> Sequence[Array]:
    inputs, rest = call.split(args)
    choice = select(call.backend, target, *inputs)
    with choice.scope():
        return getattr(choice, direction)(*inputs, *rest)


def _lower(run: Callable[..., Sequence[Array]], ctx: Any, *operands: Any, call: _Call) -> Any:
    target = Target.of(ctx)

    def pruned(*args: Array) -> Sequence[Array]:
        # A fused backward pass is traced behind a forward pass that it does not use.
        traced = jax.make_jaxpr(functools.partial(run, target, call=call))(*args)
        jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
        return jax.core.eval_jaxpr(jaxpr, traced.consts, *args)

    # A kernel sees one device's arrays: shard_map's types mean nothing to it.
    avals = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
    module = ctx.module_context
    if isinstance(module.axis_context, mlir.ShardingContext) and (call.backend == "cudnn" or not target.partitioned):
        # cuDNN's wrapper asks for the devices, to see whether it should split the call. It never should, and JAX
        # lists them only for programs in which it saw that wrapper before lowering began.
        module = module.replace(axis_context=mlir.ShardingContext(1, tuple(jax.local_devices()[:1])))
    with call.settings(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return mlir.lower_fun(pruned)(ctx.replace(avals_in=avals, module_context=module), *operands)


def _primitive(name: str, result_types: Callable[..., list[Any]], run: Callable[..., Sequence[Array]]) -> Primitive:
    primitive = Primitive(f"jaxformer_{name}")
    primitive.multiple_results = True
    compiled = jax.jit(lambda *args, call: primitive.bind(*args, call=call), static_argnames="call")

    def eager(*args: Array, call: _Call) -> Any:
        with jax.disable_jit(False):
            return compiled(*args, call=call)

    primitive.def_impl(eager)
    primitive.def_abstract_eval(lambda *args, call: result_types(*(x.update(weak_type=False) for x in args[:3])))
    mlir.register_lowering(primitive, functools.partial(_lower, run))
    batching.primitive_batchers[primitive] = functools.partial(_fold_into_batch, primitive)
    return primitive


def _out_and_stats(q: Any, k: Any, v: Any) -> list[Any]:
    batch, length, heads, _ = q.shape
    return [q, q.update(shape=(batch, heads, length, 2), dtype=wide(q.dtype))]


attend_p = _primitive("attend", _out_and_stats, functools.partial(_run_kernel, "forward"))
tangent_p = _primitive("tangent", lambda q, k, v: [q], lambda _, *args, call: _plain_tangent(*args, call=call))
pullback_p = _primitive("pullback", lambda q, k, v: [q, k, v], functools.partial(_run_kernel, "backward"))

ad.primitive_jvps[attend_p] = _attend_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_plain_jvp, _plain_tangent)
ad.primitive_jvps[pullback_p] = functools.partial(_plain_jvp, _plain_pullback)
ad.primitive_transposes[tangent_p] = functools.partial(_transpose, pullback_p, 3)
ad.primitive_transposes[pullback_p] = functools.partial(_transpose, tangent_p, 1)
