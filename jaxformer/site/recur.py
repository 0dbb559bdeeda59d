"""Looking back along a sequence without attention: earlier tokens, two scans, linear attention, and a part's state.

All skip padding, start again in each packed sequence, and go on from a cache. Floats are kept in at least
float32. On a mesh that splits the length, each device takes whole sequences.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import checks, layouts
from jaxformer._core.callables import Closure
from jaxformer._core.dtypes import floats_of, is_narrow, widened
from jaxformer._core.parts import as_shapes
from jaxformer.inputs import masks
from jaxformer.inputs.masks import Mask
from jaxformer.kernels import linear
from jaxformer.kernels.chunks import Tokens
from jaxformer.site.entries import as_kept
from jaxformer.site.scope import Scope

MOST_PREVIOUS = 4096
_STRETCH = 32  # The backward pass of a scan keeps the state once in this many tokens, and recomputes the rest.


def starts(scope: Scope) -> Array:
    is_first = scope.earlier_tokens() == 0
    return jnp.broadcast_to(
        is_first if scope.call.mask.valid is None else is_first & scope.call.mask.valid, scope.call.shape
    )


def previous(scope: Scope, x: Any, n: int) -> Array:
    given, n = scope.per_token("site.previous", x), checks.positive_int("n", n, MOST_PREVIOUS)
    _begin(scope, "site.previous")
    axis, length = len(scope.call.shape) - 1, scope.call.shape[-1]
    x = _with_whole_rows(scope, widened(given))  # Its gradient is a sum over n tokens.
    history = layouts.like(jnp.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype), x)  # Oldest first.
    name = scope.layer.numbered(f"state of previous in {scope.path}")
    if scope.layer.entries is not None:
        history = scope.layer.entries.state(name, history, scope.who)

    # With the real tokens moved to the front, each one's predecessors are the n entries before it.
    valid = None if scope.call.mask.valid is None else _for_each_token(scope, scope.call.mask.valid)
    if valid is not None:
        x = layouts.take_by_row(x, jnp.argsort(~valid, axis=-1, stable=True))
    joined = jnp.concatenate([history, x], axis)
    shifted = [lax.slice_in_dim(joined, n - back, n - back + length, axis=axis) for back in range(1, n + 1)]
    out = jnp.stack(shifted, axis + 1)
    if valid is not None:
        out = layouts.take_by_row(out, jnp.cumsum(valid, axis=-1, dtype=jnp.int32) - valid.astype(jnp.int32))

    if scope.layer.entries is not None:
        placement = scope.layer.entries.placement
        last = layouts.take_by_row(joined, placement.count + numbered_axis(n, axis + 1))
        if placement.starts is not None:
            last = masks.zero_padding(last, placement.after + numbered_axis(n, axis + 1) >= n)
        scope.layer.entries.set_state(name, last, scope.who)
    if scope.call.mask.segments is not None:
        earlier = _for_each_token(scope, scope.earlier_tokens())
        out = masks.zero_padding(out, earlier[..., None] > numbered_axis(n, axis + 2))
    tokens, rest = layouts.spec(scope.layer.stream)[: axis + 1], layouts.spec(x)[axis + 1 :]
    return layouts.place(scope.call.clear(out).astype(given.dtype), (*tokens, None, *rest))


def scan(scope: Scope, step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> Any:
    _begin(scope, "site.scan")
    batch = scope.call.shape[:-1]
    if any(is_narrow(x.dtype) for x in floats_of(scope.part)):  # Their gradients are sums over the tokens.
        step = Closure.of(step)
    xs = jax.tree.map(lambda x: scope.per_token("site.scan", x), xs)
    # Padding is given ones, since a step that divides by zeros would put NaN into the gradient.
    xs = jax.tree.map(lambda x: masks.fill_padding(x, scope.call.mask.valid, 1), xs)
    xs = jax.tree.map(lambda x: layouts.place(x, scope.row_layout, scope.layer.stream), xs)
    init = jax.tree.map(lambda x: layouts.gathered(_as_state(x), scope.layer.stream), init)
    state = jax.tree.map(lambda x: _by_rows(scope, jnp.broadcast_to(x, (*batch, *x.shape))), init)
    name = scope.layer.numbered(f"state of scan in {scope.path}")
    if scope.layer.entries is not None:
        state = scope.layer.entries.state(name, state, scope.who)

    def take_token(state: Any, token: tuple[Any, Any, Any]) -> tuple[Any, Any]:
        x, is_real, is_first = token
        if is_first is not None:
            state = jax.tree.map(lambda fresh, old: jnp.where(is_first, fresh, old), init, state)
        with scope.closed("site.scan"):
            new, y = _checked_result(step(state, x), state, scope.who)
        if is_real is not None:
            new = jax.tree.map(lambda new, old: jnp.where(is_real, new, old), new, state)
        return new, y

    def one_row(state: Any, tokens: Any) -> tuple[Any, Any]:
        state = layouts.carry_for(lambda state: take_token(state, jax.tree.map(lambda x: x[0], tokens))[0], state)
        return _scan_in_stretches(take_token, state, tokens, scope.call.shape[-1])

    is_real = None if scope.call.mask.valid is None else _for_each_token(scope, scope.call.mask.valid)
    is_first = None if scope.call.mask.segments is None else _for_each_token(scope, starts(scope))
    state, ys = over_rows(one_row, len(batch))(state, (xs, is_real, is_first))
    if scope.layer.entries is not None:
        scope.layer.entries.set_state(name, state, scope.who)
    return as_output(scope, ys)


def _scan_in_stretches(step: Any, state: Any, tokens: Any, length: int) -> tuple[Any, Any]:
    """`lax.scan`, with a checkpoint for each whole stretch of tokens."""
    if not isinstance(length, int) or length < 2 * _STRETCH:
        return lax.scan(step, state, tokens, length)
    count, rest = divmod(length, _STRETCH)
    end = length - rest
    stretches = jax.tree.map(lambda x: x[:end].reshape(count, _STRETCH, *x.shape[1:]), tokens)
    one_stretch = jax.checkpoint(lambda state, tokens: lax.scan(step, state, tokens, _STRETCH), prevent_cse=False)
    state, ys = lax.scan(one_stretch, state, stretches, count)
    ys = jax.tree.map(lambda y: y.reshape(end, *y.shape[2:]), ys)
    if not rest:
        return state, ys
    state, last = lax.scan(step, state, jax.tree.map(lambda x: x[end:], tokens), rest)
    return state, jax.tree.map(lambda *both: jnp.concatenate(both), ys, last)


class _Span(NamedTuple):
    """Consecutive tokens of one row, combined."""

    value: Any
    has_real: Any  # Whether any of them is real. It is None if all tokens are.
    has_start: Any  # Whether a sequence starts among them. It is None if none can.


def associative_scan(scope: Scope, combine: Callable[[Any, Any], Any], identity: Any, xs: Any) -> Any:
    method, batch = "site.associative_scan", scope.call.shape[:-1]
    _begin(scope, method)
    axis, mask, entries = len(batch), scope.call.mask, scope.layer.entries
    xs = jax.tree.map(lambda x: _as_state(scope.per_token(method, x)), xs)
    xs = jax.tree.map(lambda x: layouts.place(x, scope.row_layout, scope.layer.stream), xs)
    identity = _checked_identity(scope, identity, xs)
    is_real = None if mask.valid is None else _for_each_token(scope, mask.valid)
    is_first = None if mask.segments is None and entries is None else _for_each_token(scope, starts(scope))
    state, name = None, scope.layer.numbered(f"state of associative_scan in {scope.path}")
    if entries is not None:
        state = jax.tree.map(lambda x: _by_rows(scope, jnp.broadcast_to(x, (*batch, *x.shape))), identity)
        state = entries.state(name, state, scope.who)

    def join(combine: Closure, earlier: _Span, later: _Span) -> _Span:
        with scope.closed(method):
            value = _checked_combination(combine(earlier.value, later.value), later.value, scope.who)
        has_real = has_start = None
        if is_real is not None:  # Padding is passed over, since the identity combined with itself may be NaN.
            value = _either(earlier.has_real, _either(later.has_real, value, earlier.value), later.value)
            has_real = earlier.has_real | later.has_real
        if is_first is not None:
            value, has_start = _either(later.has_start, later.value, value), earlier.has_start | later.has_start
        return _Span(value, has_real, has_start)

    def one_row(combine: Closure, identity: Any, tokens: _Span, state: Any) -> Any:
        if is_real is not None:
            tokens = tokens._replace(value=jax.vmap(_either, (0, 0, None))(tokens.has_real, tokens.value, identity))
        if state is not None:  # It stands for all the tokens in the cache.
            carried = _Span(state, None if is_real is None else True, False)
            tokens = jax.tree.map(lambda old, new: jnp.concatenate([jnp.asarray(old)[None], new]), carried, tokens)
        return lax.associative_scan(jax.vmap(functools.partial(join, combine)), tokens).value

    def on_device(combine: Closure, identity: Any, *rows: Any) -> Any:
        return over_rows(functools.partial(one_row, combine, identity), axis)(*rows)

    arguments, rows = (Closure.of(combine), identity, _Span(xs, is_real, is_first), state), scope.row_layout
    ys = layouts.per_device(on_device, arguments, ((), (), rows, rows), rows, is_plain_jax=True)
    if entries is not None:
        entries.set_state(name, jax.tree.map(lambda y: lax.index_in_dim(y, -1, axis, keepdims=False), ys), scope.who)
        ys = jax.tree.map(lambda y: lax.slice_in_dim(y, 1, None, axis=axis), ys)
    return as_output(scope, ys)


def _either(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, other)


def _checked_identity(scope: Scope, identity: Any, xs: Any) -> Any:
    """`identity` with the shapes and dtypes of one token of `xs`."""
    token = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(scope.call.shape) :], x.dtype), xs)
    try:
        identity = jax.tree.map(lambda x, to: jnp.broadcast_to(jnp.asarray(x, to.dtype), to.shape), identity, token)
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"the identity of site.associative_scan must broadcast to one token of xs, {as_shapes(token)}, "
            f"got {as_shapes(identity)}"
        ) from error
    return jax.tree.map(lambda x: layouts.gathered(x, scope.layer.stream), identity)


def _checked_combination(result: Any, token: Any, who: str) -> Any:
    if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, token):
        raise ValueError(
            f"the combine of site.associative_scan must return a pytree like each of its arguments, "
            f"{as_shapes(token)}, got {as_shapes(result)}"
        )
    return jax.tree.map(lambda new, old: as_kept(jnp.asarray(new), old.dtype, who), result, token)


def over_rows(one_row: Callable[..., Any], batch_axes: int) -> Callable[..., Any]:
    for _ in range(batch_axes):
        one_row = jax.vmap(one_row)
    return one_row


def as_output(scope: Scope, ys: Any) -> Any:
    """A pytree of [*batch, length, …], laid out like the tokens, with zeros at padding."""
    return jax.tree.map(lambda y: scope.call.clear(layouts.place(y, scope.token_layout, scope.layer.stream)), ys)


def _begin(scope: Scope, method: str, cannot_follow: tuple[str, ...] = ("pairs", "rule")) -> None:
    """Raise if the mask keeps tokens apart in a way that only attention can."""
    scope.call.reads.names.add("recurrence")
    scope.has_tokens, mask = True, scope.call.mask
    for bias in scope.biases:
        bias.meets_recurrence = not (bias.is_for_context or mask.attention_only)
    for name in () if mask.attention_only else cannot_follow:
        if getattr(mask, name) is not None:
            raise ValueError(
                f"{scope.who} calls {method}, which cannot follow mask.{name}, and reads all earlier tokens. To keep "
                f"packed sequences apart, give Mask(segments=ids). If the mask is meant for attention alone, say so "
                f"with Mask(attention_only=True)"
            )


def _checked_result(result: Any, state: Any, who: str) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"the step of site.scan must return (state, y), got {as_shapes(result)}")
    new, y = jax.tree.map(jnp.asarray, result)
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, state):
        raise ValueError(
            f"the step of site.scan must return a state like init, {as_shapes(state)}, got {as_shapes(new)}. "
            f"Both are for one token of one row, with no batch axes"
        )
    return jax.tree.map(lambda new, old: layouts.like(as_kept(new, old.dtype, who), old), new, state), y


def linear_attention(scope: Scope, tokens: Tokens) -> Array:
    def shown(name: str, x: Any) -> Any:
        if x is None:
            return None
        return _with_whole_rows(scope, scope.tap(name, scope.call.clear(scope.per_token("site.linear_attention", x))))

    _begin(scope, "site.linear_attention", ("pairs", "rule", "bidirectional"))
    names = ("linear_q", "linear_k", "linear_v", "log_decay", "beta", "erase")
    tokens = Tokens(*map(shown, names, tokens))
    if tokens.q.ndim != len(scope.call.shape) + 2:
        raise ValueError(
            f"site.linear_attention takes q of shape [*batch, length, key_heads, key_dim] "
            f"with [*batch, length] = {scope.call.shape}, got {tokens.q.shape}"
        )
    name = scope.layer.numbered(f"state of linear_attention in {scope.path}")
    state = linear.empty_state(linear.checked(tokens))
    if scope.layer.entries is not None:
        state = scope.layer.entries.state(name, state, scope.who)
    out, state = linear.run(tokens, Mask(scope.call.mask.valid, scope.call.mask.segments), state)
    if scope.layer.entries is not None:
        scope.layer.entries.set_state(name, state, scope.who)
    return scope.tap("linear_z", layouts.place(out, (*scope.token_layout, layouts.spec(out)[-2]), scope.layer.stream))


def get_state(scope: Scope, name: str, init: Any) -> Any:
    _begin(scope, "site.get_state")
    init = _per_row(scope, "site.get_state", init)
    if scope.layer.uses[_state_name(scope, name)]:
        raise ValueError(
            f"{scope.who} gets the state {name!r} after it has set it. "
            f"Call get_state before set_state, and give each state its own name"
        )
    if scope.layer.entries is None:
        return init
    return scope.layer.entries.state(_state_name(scope, name), init, scope.who)


def set_state(scope: Scope, name: str, value: Any) -> None:
    value = _per_row(scope, "site.set_state", value)
    if scope.layer.count(_state_name(scope, name)) > 1:
        raise ValueError(f"{scope.who} sets the state {name!r} twice. Give each state a name of its own")
    if scope.layer.entries is not None:
        scope.layer.entries.set_state(_state_name(scope, name), value, scope.who)


def _state_name(scope: Scope, name: str) -> str:
    return f"state {name!r} in {scope.path}"


def _as_state(x: Any) -> Array:
    x = widened(jnp.asarray(x))
    return x.astype(x.dtype)  # A Python number's type would otherwise follow what it meets.


def _per_row(scope: Scope, method: str, tree: Any) -> Any:
    tree, batch = jax.tree.map(_as_state, tree), scope.call.shape[:-1]
    if any(x.shape[: len(batch)] != batch for x in jax.tree.leaves(tree)):
        raise ValueError(f"{method} takes arrays whose shapes start with the batch axes {batch}, got {as_shapes(tree)}")
    return jax.tree.map(lambda x: _by_rows(scope, x), tree)


def _by_rows(scope: Scope, x: Array) -> Array:
    """`x` [*batch, …] split by rows like the tokens. Its other axes stay as they are."""
    return layouts.place(x, (*scope.row_layout, *layouts.spec(x)[len(scope.row_layout) :]), scope.layer.stream)


def _with_whole_rows(scope: Scope, x: Array) -> Array:
    return layouts.place(x, (*scope.row_layout, None, *layouts.spec(x)[len(scope.call.shape) :]), scope.layer.stream)


def _for_each_token(scope: Scope, x: Array) -> Array:
    return _with_whole_rows(scope, jnp.broadcast_to(x, scope.call.shape))


def numbered_axis(n: int, ndim: int) -> Array:
    """0, 1, …, n - 1 along the last of `ndim` axes."""
    return jnp.arange(n, dtype=jnp.int32).reshape(*[1] * (ndim - 1), n)
