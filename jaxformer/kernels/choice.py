"""Which back end a call gets, and why."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxformer.kernels import cudnn, splash, tiled
from jaxformer.kernels.facts import Facts

FUSED: dict[str, Any] = {"cudnn": cudnn, "splash": splash}
_FUSED_ON = {"cuda": "cudnn", "tpu": "splash"}


class Target(NamedTuple):
    """What a call is being lowered for."""

    platforms: tuple[str, ...]
    partitioned: bool  # The compiler may split the call between devices.

    @classmethod
    def of(cls, ctx: Any) -> "Target":
        axes = ctx.module_context.axis_context
        if hasattr(axes, "manual_axes"):
            partitioned = any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
        else:
            partitioned = axes.num_devices > 1
        return cls(tuple(ctx.platforms or ctx.module_context.platforms), partitioned)


class Choice(NamedTuple):
    name: str
    reason: str
    forward: Any = None
    backward: Any = None

    def scope(self) -> Any:
        """Names the operations, for profilers and for `which_backend`."""
        reason = re.sub(r"[^\w ,.()=-]", " ", self.reason, flags=re.ASCII)
        return jax.named_scope(f"attention[{self.name}; {reason}]")


def dense_choice(backend: str, q: Any, k: Any) -> Choice | None:
    """Whether to run dense, which depends on shapes alone."""
    queries, keys = q.shape[-3], k.shape[-3]
    if backend == "dense":
        return Choice("dense", "asked for by name")
    if not (isinstance(queries, int) and isinstance(keys, int)):
        if backend != "auto":
            raise ValueError(f"backend={backend!r} cannot take a symbolic length. backend='auto' falls back to dense")
        return Choice("dense", "the length is symbolic")
    if backend == "auto" and (queries * keys < 128 * 128 or min(queries, keys) <= 8):
        return Choice("dense", f"{queries} x {keys} scores are too few or too narrow to tile")
    return None


def require(backend: str, q: Any, k: Any, v: Any, facts: Facts) -> None:
    """Raise if a back end that was asked for by name cannot take this call."""
    if backend in FUSED and (reason := FUSED[backend].refusal(q, k, v, facts)):
        raise ValueError(f"backend={backend!r} cannot take this call: {reason}. backend='auto' falls back to tiled")


def select(backend: str, target: Target, q: Any, k: Any, v: Any, facts: Facts) -> Choice:
    reason = "asked for by name"
    if backend == "auto":
        backend, reason = _automatic(target, q, k, v, facts)
    module, options = {
        "tiled": (tiled, {"fit_cache": target.platforms == ("cpu",) and not target.partitioned}),
        "cudnn": (cudnn, {}),
        "splash": (splash, {"interpret": target.platforms != ("tpu",)}),
    }[backend]
    return Choice(backend, reason, *(functools.partial(fn, **options) for fn in (module.forward, module.backward)))


def _automatic(target: Target, *call: Any) -> tuple[str, str]:
    if len(target.platforms) > 1:
        return "tiled", "the program is lowered for several platforms"
    (platform,) = target.platforms
    if (name := _FUSED_ON.get(platform)) is None:
        return "tiled", f"there is no fused kernel for {platform}"
    if target.partitioned:
        return "tiled", f"{name} is not used where the compiler partitions the call (use Explicit mesh axes)"
    if not isinstance(call[0].shape[0], int):
        return "tiled", f"{name} is not used with a symbolic batch size"
    if reason := FUSED[name].refusal(*call) or FUSED[name].caution(*call):
        return "tiled", f"not {name}, because {reason}"
    return name, f"the fused kernel for {platform} takes this call"


def which_backend(fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any) -> list[str]:
    """The back ends that `fn(*args, **kwargs)` gets, each as "name: reason". Nothing is compiled or run.

    `fn` is any function that uses jaxformer, from `attention` to a whole training step. `args` are traced and
    `kwargs` are closed over. `platform` is "cpu", "cuda" or "tpu"; by default it is this machine's.

    >>> import jax.numpy as jnp, jaxformer as jf
    >>> q = jnp.ones((1, 1024, 4, 64))
    >>> jf.which_backend(jf.attention, q, q, q, causal=True, platform="cuda")
    ['tiled: not cudnn, because it takes bfloat16 or float16, not float32']
    """
    traced = jax.jit(lambda *args: fn(*args, **kwargs)).trace(*args)
    text = traced.lower(lowering_platforms=platform and (platform,)).as_text(debug_info=True)  # type: ignore[arg-type]
    return sorted({f"{name}: {reason}" for name, reason in re.findall(r"attention\[(\w+); ([^\]]*)\]", text)})
