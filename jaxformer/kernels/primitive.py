"""Every JAX transform for a kernel that has only a forward and a backward pass.

Three primitives stand for attention, its linearisation and the transpose of that:

    attend    (q, k, v, scoring)                             -> out, logsumexp    the kernel's forward pass
    tangent   (q, k, v, scoring, out, logsumexp, dq, dk, dv) -> d_out             linear in dq, dk and dv
    pullback  (q, k, v, scoring, out, logsumexp, d_out)      -> dq, dk, dv        the kernel's backward pass

The tangents of the scoring's learned arrays, such as a bias, follow dv, and where the caller takes the logsumexp, its
tangent follows d_out. `grad` transposes `tangent` into `pullback`,
so it runs a kernel both ways. Forward mode and higher orders go through `tiled.differentiable`. `vmap` folds its axis
into the batch, so no kernel ever sees it. The kernel is chosen while lowering, when the target is known.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import layouts, unstable
from jaxformer._core.dtypes import at_least_float32, spread
from jaxformer.kernels import registry, split_sequence
from jaxformer.kernels.backends import tiled
from jaxformer.kernels.protocol import Call, Target
from jaxformer.kernels.scoring import Scoring
from jaxformer.kernels.shards import Shards


class _Static(NamedTuple):
    """What is static about a call. The two settings are kept because lowering may happen outside their context."""

    backend: str
    tree: Any  # Of (q, k, v, scoring), whose leaves are every primitive's first operands.
    precision: Any
    x64: bool
    results: int  # How many have a derivative: the output, or the logsumexp too.
    moving: tuple[int, ...] = (0, 1, 2)  # Those leaves that have a tangent.

    def split(self, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """(q, k, v, scoring), and the operands after them."""
        return self.tree.unflatten(args[: self.tree.num_leaves]), args[self.tree.num_leaves :]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with (
            jax.default_matmul_precision(self.precision),
            jax.enable_x64(self.x64),
            jax.numpy_dtype_promotion("standard"),  # JAX's own kernels are not written for its strict settings.
            jax.numpy_rank_promotion("allow"),
        ):
            yield


def attention(q: Array, k: Array, v: Array, scoring: Scoring, backend: str, with_logsumexp: bool) -> list[Array]:
    """The output, and the logsumexp if asked for, by the kernel that `backend` selects. There is one batch axis."""
    leaves, tree = jax.tree.flatten((q, k, v, scoring))
    settings = jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64  # type: ignore[attr-defined]
    static = _Static(backend, tree, *settings, results=1 + with_logsumexp)
    if backend != "auto":  # What can be refused already is refused where the user called.
        with static.settings():
            registry.choose(backend, Call(q, k, v, scoring), Target())
    return _bind("attend", *layouts.varying(leaves), static=static)[: static.results]


def _bind(name: str, *args: Any, static: _Static) -> list[Array]:
    return _primitives()[name].bind(*args, static=static)


# The three primitives in plain JAX. None reads `out` or `logsumexp`, so their tangents never matter.


def _plain_attend(*args: Array, static: _Static) -> list[Array]:
    with static.settings():
        call = split_sequence.with_all_keys(Call(*static.split(args)[0]))
        return list(tiled.differentiable(*call[:4])[: static.results])


def _as_function_of(chosen: Sequence[int], plain: Any, args: Sequence[Any], static: _Static) -> tuple[Any, list[Any]]:
    """`plain` as a function of the `chosen` operands alone, and their values."""

    def of_chosen(*values: Array) -> list[Array]:
        given = dict(zip(chosen, values, strict=True))
        return plain(*(given.get(i, arg) for i, arg in enumerate(args)), static=static)

    return of_chosen, [args[i] for i in chosen]


def _plain_tangent(*args: Array, static: _Static) -> list[Array]:
    tangents = list(args[-len(static.moving) :])
    return jax.jvp(*_as_function_of(static.moving, _plain_attend, args, static), tangents)[1]


def _plain_pullback(*args: Array, static: _Static) -> list[Array]:
    fn, values = _as_function_of(static.moving, _plain_attend, args, static)
    return list(jax.vjp(fn, *values)[1](list(args[-static.results :])))


# Derivatives


def _with_tangent(tangents: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(tangents) if not isinstance(x, unstable.ad.Zero) and x.dtype != jax.dtypes.float0]


def _plain_jvp(plain: Callable[..., list[Array]], args: Sequence[Any], tangents: Sequence[Any], static: _Static) -> Any:
    chosen = _with_tangent(tangents)
    return jax.jvp(*_as_function_of(chosen, plain, args, static), [tangents[i] for i in chosen])


def _attend_jvp(args: Sequence[Any], tangents: Sequence[Any], *, static: _Static) -> Any:
    out, logsumexp = _bind("attend", *args, static=static)
    static = static._replace(moving=tuple(sorted({0, 1, 2, *_with_tangent(tangents)})))
    moved = [unstable.ad.instantiate_zeros(tangents[i]) for i in static.moving]
    moved = _bind("tangent", *args, out, logsumexp, *moved, static=static)
    return [out, logsumexp], [*moved, unstable.ad.Zero(jax.typeof(logsumexp).to_tangent_aval())][:2]


def _transpose(into: str, cotangents: Sequence[Any], *args: Any, static: _Static) -> list[Any]:
    """`tangent` and `pullback` are linear in what follows `out` and `logsumexp`, and each other's transpose."""
    fixed = static.tree.num_leaves + 2
    results = _bind(into, *args[:fixed], *map(unstable.ad.instantiate_zeros, cotangents), static=static)
    pairs = zip(results, args[fixed:], strict=True)
    return [None] * fixed + [x if unstable.ad.is_undefined_primal(arg) else None for x, arg in pairs]


# vmap


def _fold_into_batch(name: str, _: Any, args: Sequence[Array], axes: Sequence[Any], *, static: _Static) -> Any:
    if all(axis is None for axis in axes):
        results = _bind(name, *args, static=static)
        return results, [None] * len(results)
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    args = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)]
    batch, parts = args[0].shape[1], layouts.spec(args[0])[:2]

    def fold(index: int, x: Array) -> Array:
        if x.shape[:2] == (1, 1) and index < static.tree.num_leaves and index not in static.moving:
            return x[0]  # All rows share it.
        return layouts.merge_leading(spread(x, (size, batch, *x.shape[2:])), 2)

    results = _bind(name, *map(fold, range(len(args)), args), static=static)
    results = [layouts.split_leading(x, (size, batch), parts) for x in results]
    if name == "pullback":  # An array that the batch shared gets the sum of its rows' cotangents.
        pairs = zip(results, static.moving, strict=True)
        results = [x if args[i].shape[1] == batch else x.sum(axis=1, keepdims=True) for x, i in pairs]
    return results, [0] * len(results)


# Lowering


def _target(platform: str, ctx: Any, q: Any, k: Any) -> Target:
    found = unstable.read_lowering(ctx)
    on_platform = getattr(found.device, "platform", None) == {"cuda": "gpu"}.get(platform, platform)
    capability = getattr(found.device, "compute_capability", None) if on_platform and platform == "cuda" else None
    mesh, devices = layouts.mesh_of(q, k), found.devices or 2
    has_mesh = bool(mesh.auto_axes or mesh.explicit_axes)
    if has_mesh:
        ways = layouts.ways(Shards.over_every_axis(q, k).scores, q, k)
    else:
        ways = math.gcd(devices, k.shape[2] * (q.shape[0] if isinstance(q.shape[0], int) else 1))
    return Target(
        platform=platform,
        device_kind=found.device.device_kind if on_platform else "",
        compute_capability=None if capability is None else float(capability),
        devices=devices,
        ways=ways,
        has_mesh=has_mesh,
        exported=found.exported,
        several_platforms=found.several_platforms,
    )


def _lower(name: str, platform: str, ctx: Any, *operands: Any, static: _Static) -> Any:
    def emit(fn: Callable[..., Sequence[Array]], ctx: Any) -> Any:
        return unstable.mlir.lower_fun(functools.partial(_pruned, fn))(ctx, *operands)

    def emit_untyped(fn: Callable[..., Sequence[Array]], ctx: Any) -> Any:
        """On plain arrays. What a collective gives would be typed by its mesh axes, and not fit them."""
        is_split = static.split(operands)[0][3].split_over is not None
        with unstable.check_vma(False) if is_split else contextlib.nullcontext():
            return emit(fn, unstable.without_mesh_types(ctx))

    def call_of(args: Sequence[Any]) -> Call:
        q, k, v, scoring = static.split(args)[0]
        learned, backward = tuple(i - 3 for i in static.moving[3:]), name == "pullback"
        return Call(q, k, v, scoring, backward, learned, through_logsumexp=backward and static.results == 2)

    def run_kernel(*args: Array) -> Sequence[Array]:
        with registry.labelled(kernel.name, reason):
            run = kernel.backward if name == "pullback" else kernel.forward
            return run(call_of(args), target, *static.split(args)[1])

    def on_whole_length(*args: Array) -> Sequence[Array]:
        def again(call: Call, *saved: Array) -> list[Array]:
            leaves, tree = jax.tree.flatten(call[:4])
            return _bind(name, *layouts.varying([*leaves, *saved]), static=static._replace(tree=tree))

        return split_sequence.by_heads(again, call_of(args), *static.split(args)[1])

    def nothing(*args: Array) -> Sequence[Array]:
        return [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out]

    with static.settings():
        if ctx.avals_in[0].size == 0:  # A vmap of size 0.
            return emit(nothing, ctx)
        if name == "tangent":
            return emit_untyped(functools.partial(_plain_tangent, static=static), ctx)
        target = _target(platform, ctx, *ctx.avals_in[:2])
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in ctx.avals_in]
        kernel, reason, by_heads = registry.choose(static.backend, call_of(shapes), target)
        if by_heads:
            return emit(on_whole_length, ctx)
        if kernel.platform is not None and target.has_mesh:
            return emit(functools.partial(_on_each_device, name, static), ctx)
        return emit_untyped(run_kernel, unstable.on_one_device(ctx) if kernel.platform == "cuda" else ctx)


def _on_each_device(name: str, static: _Static, *args: Array) -> Sequence[Array]:
    """The same primitive on each device's share, where it is lowered again with nothing left to split."""
    (q, k, v, scoring), saved = static.split(args)
    shards = Shards.over_every_axis(q, k)
    like_tokens, learned = (3, [args[i] for i in static.moving[3:]]) if name == "pullback" else (2, [])

    def on_share(*arrays: Any) -> list[Array]:
        q, k, v, *saved, scoring = layouts.varying(arrays)
        results = _bind(name, *jax.tree.leaves((q, k, v, scoring)), *saved, static=static)
        d_learned = zip(results[like_tokens:], learned, strict=True)
        return [*results[:like_tokens], *(jax.lax.psum(d, shards.sharing(x)) for d, x in d_learned)]

    out = [*[shards.tokens] * like_tokens, *map(shards.like_scores, learned)]
    return shards.run(on_share, (q, k, v, *saved), scoring, out=out)


def _pruned(fn: Callable[..., Sequence[Array]], *args: Array) -> Sequence[Array]:
    """`fn` without its dead code: a fused backward pass is traced behind a forward pass that it does not use."""
    traced = jax.make_jaxpr(fn)(*args)
    jaxpr, _ = unstable.partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return unstable.eval_jaxpr(jaxpr, traced.consts, *args)


# The primitives


def _result_types(name: str, *args: Any, static: _Static) -> list[Any]:
    types = [x.update(weak_type=False) for x in args]
    if name == "pullback":
        return [types[i] for i in static.moving]
    q = types[0]
    sharding = q.sharding.update(spec=jax.P(*layouts.spec(q)[:3]))
    logsumexp = q.update(shape=q.shape[:3], dtype=at_least_float32(q.dtype), sharding=sharding)
    results = [q.update(shape=(*q.shape[:3], types[2].shape[3])), logsumexp]
    return results if name == "attend" else results[: static.results]


def _define(name: str) -> Any:
    primitive = unstable.Primitive(f"jaxformer_{name}")
    primitive.multiple_results = True
    compiled = jax.jit(lambda *args, static: primitive.bind(*args, static=static), static_argnames="static")

    def eager(*args: Array, static: _Static) -> Any:
        with jax.disable_jit(False):
            return compiled(*args, static=static)

    primitive.def_impl(eager)
    primitive.def_abstract_eval(functools.partial(_result_types, name))
    unstable.mlir.register_lowering(primitive, functools.partial(_lower, name, "this platform"))
    for platform in ("cpu", "cuda", "tpu"):
        unstable.mlir.register_lowering(primitive, functools.partial(_lower, name, platform), platform=platform)
    unstable.batching.fancy_primitive_batchers[primitive] = functools.partial(_fold_into_batch, name)
    return primitive


@functools.cache
def _primitives() -> dict[str, Any]:
    """They are made at their first use."""
    attend, tangent, pullback = map(_define, ("attend", "tangent", "pullback"))
    unstable.ad.primitive_jvps[attend] = _attend_jvp
    unstable.ad.primitive_jvps[tangent] = functools.partial(_plain_jvp, _plain_tangent)
    unstable.ad.primitive_jvps[pullback] = functools.partial(_plain_jvp, _plain_pullback)
    unstable.ad.primitive_transposes[tangent] = functools.partial(_transpose, "pullback")
    unstable.ad.primitive_transposes[pullback] = functools.partial(_transpose, "tangent")
    return {"attend": attend, "tangent": tangent, "pullback": pullback}
