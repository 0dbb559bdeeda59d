"""The one way into `jit`. It checks what is concrete, refuses nesting, finds the program, and serves `trace`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxformer._core import checks, programs, static_leaves
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.taps import Taps

F = TypeVar("F", bound=Callable[..., Any])
Keywords = dict[str, Any]  # Those that the public functions share, such as `mask=` and `cond=`.

TRACEABLE: list[Callable[..., Any]] = []


@dataclasses.dataclass
class _Running:
    """What a program that is being traced gives back besides its result."""

    taps: Taps
    faults: dict[str, Any] = dataclasses.field(default_factory=dict)


_RUNNING: ContextVar[_Running] = ContextVar("the program that is being traced")
_REQUESTED: ContextVar[Taps | None] = ContextVar("what trace was asked for", default=None)
# JAX keeps what it traces under each value apart, so a function that a user has jitted cannot slip past the refusal.
_IS_INSIDE_A_PART = jax.make_user_context(default_value=False)


def compiled(
    *, static: tuple[str, ...] = (), check: Callable[..., None] | None = None, donates: int | None = None
) -> Callable[[F], F]:
    """Makes a function open a call of its own, and run under `jit`.

    Args:
        static: The keywords that are plain values. So are the leaves of `params` that are not arrays.
        check: Takes the positional arguments and a dict of the keywords, and raises for values that are concrete.
        donates: The positional argument whose buffers the result may take.
    """

    def decorate(fn: F) -> F:
        signature, name = inspect.signature(fn), fn.__name__.strip("_")
        positional = [each.name for each in signature.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        has_params = positional[0] == "params"

        @functools.wraps(fn)
        def enter(*args: Any, **keywords: Any) -> Any:
            refuse_nesting(name)
            if len(args) != len(positional):
                bound = signature.bind(*args, **keywords)
                args, keywords = bound.args, bound.kwargs
            settings = [(each, keywords.pop(each)) for each in static if each in keywords]
            keywords = checked(**keywords) if keywords else {}
            if check is not None:
                check(*args, keywords)
            if has_params and isinstance(args[1], list):
                args = (args[0], as_array(args[1]), *args[2:])

            leaves, tree = jax.tree.flatten((args, keywords))
            if has_params and not all(map(static_leaves.is_array_type, set(map(type, leaves)))):
                leaves, tree = jax.tree.flatten(((static_leaves.hide(args[0]), *args[1:]), keywords))
            request = requested()
            program = _program(fn, tree, settings, request.capture, request.edit)
            if request.edit:  # Edits may close over anything, so their programs are not kept.
                result, captured, faults = jax.jit(program)(*leaves)
            else:
                # A treedef hashes without its static data, and a config that leaves `causal` unstated equals another.
                configs = [(hash(arg), arg.causal) for arg in args if isinstance(arg, Config)]
                key = fn, request.capture, *configs, *settings
                result, captured, faults = programs.run(program, key, tree, leaves, _leaves_of(donates, tree))
            request.captured = captured
            for message, condition in faults.items():
                if checks.concrete(condition):
                    raise ValueError(message)
            return result

        return enter  # type: ignore[return-value]

    return decorate


def _program(fn: Any, tree: Any, settings: list[tuple[str, Any]], capture: tuple[str, ...], edit: Any) -> Any:
    def program(*leaves: Any) -> Any:
        (first, *others), keywords = tree.unflatten(leaves)
        running = _Running(Taps(capture, edit))
        with _setting(_RUNNING, running), requesting(None):  # The request is not for what a part may call apart.
            result = fn(static_leaves.show(first), *others, **keywords, **dict(settings))
        running.taps.refuse_unknown_names()
        return result, running.taps.captured, running.faults

    program.__name__ = fn.__name__.strip("_")
    return program


def _leaves_of(argument: int | None, tree: Any) -> tuple[int, ...]:
    if argument is None:
        return ()
    sizes = [each.num_leaves for each in tree.children()[0].children()]
    return tuple(range(sum(sizes[:argument]), sum(sizes[: argument + 1])))


def checked(**keywords: Any) -> Keywords:
    """Those that were given. Their values are checked if they are concrete, and their shapes later, under `jit`."""
    masks.check_concrete("mask", keywords.get("mask"))
    masks.check_concrete("context_mask", keywords.get("context_mask"))
    checks.positions(keywords.get("positions"), getattr(keywords.get("mask"), "valid", None))
    return given(**keywords)


def given(**keywords: Any) -> Keywords:
    return {name: value for name, value in keywords.items() if value is not None}


def as_array(tokens: Any) -> Any:
    """Lists as one array, which `jit` would otherwise take as a pytree of scalars."""
    return jnp.asarray(tokens) if isinstance(tokens, list | tuple) else tokens


def fail_if(condition: Any, message: str) -> None:
    """Raise once the program has run, if `condition` is concrete by then. Under a user's `jit` it is not."""
    _running().faults[message] = condition


def taps() -> Taps:
    """Those of the program that is being traced."""
    return _running().taps


def _running() -> _Running:
    return _RUNNING.get(None) or _Running(Taps())  # A tool may have unwrapped the function.


def traceable(fn: F) -> F:
    """Marks a public function that `trace` can take. It must enter one compiled function."""
    TRACEABLE.append(fn)
    return fn


def requesting(request: Taps | None) -> AbstractContextManager[None]:
    """Inside this, a compiled function applies the edits of `request`, and leaves its captures there."""
    return _setting(_REQUESTED, request)


def requested() -> Taps:
    return _REQUESTED.get() or Taps()


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def inside_a_part() -> AbstractContextManager[None]:
    return _IS_INSIDE_A_PART(True)


def apart() -> AbstractContextManager[None]:
    return _IS_INSIDE_A_PART(False)


def refuse_nesting(function: str) -> None:
    if _IS_INSIDE_A_PART.value:
        raise TypeError(
            f"a part calls {function}, which would open a new call that knows nothing of this one's mask, positions, "
            f"cache or key. Give the part's __call__ a `site` argument. Then use site.apply(part, h), site.attend or "
            f"site.linear_attention. For a sequence of the part's own, call {function} inside `with site.apart():`"
        )
