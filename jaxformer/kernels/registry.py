"""The kernels, and the one place that chooses among them. docs/speed.md gives the rules in words.

A prompt into an empty cache runs as the plain causal attention that fused kernels are quickest at.
The cache's first T slots then hold the prompt's real tokens in order, and causality hides the rest. `generate`
knows that its cache starts empty. Otherwise that is known only at run time, so the program holds both ways.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import checks, static_leaves, unstable
from jaxformer.kernels import split_sequence
from jaxformer.kernels.backends import cudnn, dense, mosaic, splash, tiled
from jaxformer.kernels.protocol import Call, Kernel, Target


def may_be(call: Call) -> bool:
    is_plain = call.scoring.at is None and call.scoring.split_over is None
    return call.scoring.cached and is_plain and not call.backward and call.q.shape[1] <= call.k.shape[1]


def _take(x: Array, order: Array, axis: int) -> Array:
    """Each row of `x` in its own `order` [batch, T] along `axis`."""
    order = jnp.expand_dims(order, [other for other in range(1, x.ndim) if other != axis])
    return jnp.take_along_axis(x, order, axis, mode="promise_in_bounds")


def _if_empty(call: Call) -> Call:
    """The call with its queries moved to their slots, beside the first T keys."""
    length, slots = call.q.shape[1], call.scoring.query_slot[:, 0, :, 0]
    index = jnp.arange(length, dtype=jnp.int32)
    # Padding shares its slot with the next real token, so the real one is the last query to have it.
    order = jax.vmap(lambda slots: jnp.zeros_like(index).at[slots].max(index, mode="drop"))(slots)

    def arrange(x: Array) -> Array:
        return x[..., :length] if x.shape[2] == 1 else _take(x[..., :length], order, axis=2)

    scoring = jax.tree.map(arrange, call.scoring)
    scoring = scoring.replace(query_slot=index[None, None, :, None], filled=None, starts_empty=False)
    return Call(_take(call.q, order, axis=1), call.k[:, :length], call.v[:, :length], scoring)


def shapes_if_empty(call: Call) -> Call:
    return Call(*jax.eval_shape(lambda *arrays: _if_empty(Call(*arrays))[:4], *call[:4]))


def kernel(fused: Kernel, otherwise: Kernel) -> Kernel:
    """`fused` while the cache is empty, and `otherwise` once it holds tokens."""

    def forward(call: Call, target: Target) -> tuple[Array, Array]:
        def into_empty() -> tuple[Array, Array]:
            out, logsumexp = fused.forward(_if_empty(call), target)
            slots = call.scoring.query_slot[:, 0, :, 0]
            return _take(out, slots, axis=1), _take(logsumexp, slots, axis=1)

        if call.scoring.starts_empty:
            return into_empty()
        return lax.cond(jnp.all(call.scoring.filled == 0), into_empty, lambda: otherwise.forward(call, target))

    return fused._replace(forward=forward)


KERNELS = {kernel.name: kernel for kernel in (dense.KERNEL, tiled.KERNEL, cudnn.KERNEL, mosaic.KERNEL, splash.KERNEL)}
# The fused kernels that `auto` tries, in order. "mosaic" is to follow "cudnn" once it has been measured on a GPU.
PREFERRED = {"cuda": ["cudnn"], "tpu": ["splash"]}
_NAMED = "asked for by name"


class Choice(NamedTuple):
    kernel: Kernel
    reason: str
    by_heads: bool = False  # The devices that split the length must first trade heads for the whole of it.


def labelled(name: str, reason: str) -> Any:
    """A scope that names the operations in it, for profilers and for `which_backend`."""
    reason = re.sub(r"[^\w ,.()=-]", " ", reason, flags=re.ASCII)
    return jax.named_scope(f"attention[{name}; {reason}]")


def reason_for_definition(backend: str, q: Any, k: Any) -> str | None:
    """Why a call runs as the plain definition, which JAX differentiates by itself, if it does.

    This depends on shapes alone, so it is settled while tracing. Every other call waits for its target.
    """
    queries, keys = q.shape[-3], k.shape[-3]
    if backend == "dense":
        return _NAMED
    if q.size == 0:
        return "the batch is empty"
    if not (isinstance(queries, int) and isinstance(keys, int)):
        if backend != "auto":
            raise ValueError(f"backend={backend!r} cannot take a symbolic length. Use backend='auto' or 'dense'")
        return "the length is symbolic"
    if backend == "auto" and (queries * keys < 128 * 128 or min(queries, keys) <= 8):
        return f"{queries} x {keys} scores are too few or too narrow to tile"
    return None


def refusal(kernel: Kernel, call: Call, target: Target) -> str | None:
    """Why `kernel` cannot take this call, if it cannot."""
    if kernel.supports is not None and (unsupported := call.features() - kernel.supports):
        return f"it does not support {' or '.join(sorted(unsupported))}"
    return unstable.missing(kernel.needs) or kernel.refusal(call, target)


def choose(backend: str, call: Call, target: Target) -> Choice:
    """The kernel for one pass. A kernel that was asked for by name raises if it cannot take the forward pass."""
    if split_sequence.keys_are_split(call):
        return _across_devices(backend, call, target)
    if backend == "auto":
        return _automatic(call, target)
    reason = refusal(KERNELS[backend], call, target)
    if reason is None:
        return Choice(KERNELS[backend], _NAMED)
    if call.backward:
        return _portable(call, target, f"not {backend} for the backward pass, because {reason}")
    raise ValueError(f"backend={backend!r} cannot take this call: {reason}. Use backend='auto' to get one that can")


def _across_devices(backend: str, call: Call, target: Target) -> Choice:
    """For a sequence that is split between devices: a fused kernel if the heads can be shared out, or else tiles."""
    reason = "ring attention runs on the split sequence"
    if (traded := split_sequence.shapes_by_heads(call)) is not None:
        kernel, why, _ = choose(backend, traded, target)
        if kernel.platform is not None:
            return Choice(kernel, why, by_heads=True)
        reason = f"{why}. So {reason}"
    elif backend != "auto" and KERNELS[backend].platform is not None and not call.backward:
        raise ValueError(
            f"backend={backend!r} takes a sequence that is split between devices only if the key heads divide between "
            f"them, each has several queries, and there is no mask.pairs, mask.rule, bias, ALiBi, attention dropout or "
            f"score function. Use backend='auto' to fall back to ring attention"
        )
    return Choice(split_sequence.IN_TURNS, reason)


def _automatic(call: Call, target: Target) -> Choice:
    preferred = [KERNELS[name] for name in PREFERRED.get(target.platform, [])]
    if not preferred:
        return _portable(call, target, f"there is no fused kernel for {target.platform}")
    choice = _first_that_takes(preferred, call, target)
    if not may_be(call):
        return choice
    if_empty = _first_that_takes(preferred, shapes_if_empty(call), target).kernel
    if if_empty not in preferred:
        return choice
    reason = "a prompt into an empty cache needs no mask"
    if not call.scoring.starts_empty:
        reason += f". A cache that holds tokens gets {choice.kernel.name}"
    return Choice(kernel(if_empty, otherwise=choice.kernel), reason)


def _first_that_takes(preferred: Sequence[Kernel], call: Call, target: Target) -> Choice:
    passed_over: list[str] = []
    for fused in preferred:
        objection = _objection(fused, call, target)
        if objection is None:
            reason = ", and ".join(passed_over) or f"the fused kernel for {target.platform} takes this call"
            return Choice(fused, reason)
        passed_over.append(f"not {fused.name}, because {objection}")
    return _portable(call, target, ", and ".join(passed_over))


def _objection(fused: Kernel, call: Call, target: Target) -> str | None:
    """Why `auto` does not give this call to a fused kernel, if it does not."""
    if target.several_platforms:
        return "the program is lowered for several platforms"
    if not isinstance(call.q.shape[0], int):
        return "the batch size is symbolic"
    if target.devices > 1 and not target.has_mesh:
        return "this call is split over a mesh that jaxformer cannot see (use jax.set_mesh)"
    return refusal(fused, call, target) or fused.caution(call, target)


def _portable(call: Call, target: Target, reason: str) -> Choice:
    """A CPU is quickest on tiles that stay in its cache, and an accelerator on all the scores at once."""
    return Choice(dense.KERNEL if target.platform != "cpu" and call.fits_budget(target) else tiled.KERNEL, reason)


def which_backend(fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any) -> list[str]:
    """Report which attention back ends a function would use, and why.

    The function is traced and lowered, but nothing is compiled or run. So you can ask about a GPU or TPU that you do
    not have. The exception is cuDNN, because JAX looks for it on this machine. Where it is missing, that is the reason
    given for a call that cuDNN would otherwise take.

    Args:
        fn: Any function that uses jaxformer, from `attention` to a whole training step. Pass its `jax.grad` to include
            the backward pass, which may get a different back end.
        *args: The positional arguments of `fn`, which are traced. A `jax.ShapeDtypeStruct` may stand for an array.
        platform: `"cpu"`, `"cuda"` (or `"gpu"`), `"rocm"` or `"tpu"`. The default is the platform of the devices that
            hold `args`.
        **kwargs: The keyword arguments of `fn`. They are not traced, so static arguments such as `causal` go here.

    Returns:
        A sorted list of strings of the form `"name: reason"`, one for each distinct choice. It is empty if `fn` uses
        no softmax attention. A function that you gave as the back end is named `custom`.

    Raises:
        ValueError: If `platform` is unknown, or `fn` names a back end that cannot take its call on that platform.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> q = jnp.ones((1, 1024, 4, 64))
        >>> jf.which_backend(jf.attention, q, q, q, causal=True, platform="cuda")
        ['dense: not cudnn, because it takes bfloat16 or float16, not float32']
    """
    if platform is not None:
        platform = "cuda" if platform == "gpu" else platform
        checks.one_of("platform", platform, ("cpu", "cuda", "rocm", "tpu"))
    traced = jax.jit(lambda args: fn(*static_leaves.show(args), **kwargs)).trace(static_leaves.hide(args))
    text = traced.lower(lowering_platforms=platform and (platform,)).as_text(debug_info=True)  # type: ignore[arg-type]
    return sorted({f"{name}: {reason}" for name, reason in re.findall(r"attention\[(\w+); ([^\]]*)\]", text)})
