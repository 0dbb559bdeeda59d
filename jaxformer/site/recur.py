"""Looking back along a sequence without attention: earlier tokens, a scan, linear attention, and a part's own state.

All skip padding, start again in each packed sequence, and go on from a cache. Floats are kept in at least
float32. On a mesh that splits the length, each device takes whole sequences.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import checks, layouts
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import as_shapes
from jaxformer.inputs import masks
from jaxformer.kernels import linear
from jaxformer.site.entries import as_kept
from jaxformer.site.record import Record

MOST_PREVIOUS = 4096


def starts(record: Record) -> Array:
    is_first = record.earlier_tokens() == 0
    return jnp.broadcast_to(is_first if record.mask.valid is None else is_first & record.mask.valid, record.shape)


def previous(record: Record, x: Any, n: int) -> Array:
    given, n = _per_token(record, "site.previous", x), checks.positive_int("n", n, MOST_PREVIOUS)
    _warn_of_pairs(record, "site.previous")
    axis, length = len(record.shape) - 1, record.shape[-1]
    x = _with_whole_rows(record, widened(given))  # Its gradient is a sum over n tokens.
    history = layouts.like(jnp.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype), x)  # Oldest first.
    name = record.numbered(f"state of previous in {record.path}")
    if record.entries is not None:
        history = record.entries.state(name, history, record.who)

    # With the real tokens moved to the front, each one's predecessors are the n entries before it.
    valid = None if record.mask.valid is None else _for_each_token(record, record.mask.valid)
    if valid is not None:
        x = layouts.take_by_row(x, jnp.argsort(~valid, axis=-1, stable=True))
    joined = jnp.concatenate([history, x], axis)
    shifted = [lax.slice_in_dim(joined, n - back, n - back + length, axis=axis) for back in range(1, n + 1)]
    out = jnp.stack(shifted, axis + 1)
    if valid is not None:
        out = layouts.take_by_row(out, jnp.cumsum(valid, axis=-1, dtype=jnp.int32) - valid.astype(jnp.int32))

    if record.entries is not None:
        placement = record.entries.placement
        last = placement.after - placement.before + _counting(n, axis + 1)
        record.entries.set_state(name, layouts.take_by_row(joined, last), record.who)
    if record.mask.segments is not None:
        earlier = _for_each_token(record, record.earlier_tokens())
        out = masks.zero_padding(out, earlier[..., None] > _counting(n, axis + 2))
    tokens, rest = layouts.spec(record.stream)[: axis + 1], layouts.spec(x)[axis + 1 :]
    return layouts.place(record.clear(out).astype(given.dtype), (*tokens, None, *rest))


def scan(record: Record, step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> Any:
    _warn_of_pairs(record, "site.scan")
    batch = record.shape[:-1]
    xs = jax.tree.map(lambda x: _per_token(record, "site.scan", x), xs)
    # Padding is given ones, since a step that divides by zeros would put NaN into the gradient.
    xs = jax.tree.map(lambda x: masks.fill_padding(x, record.mask.valid, 1), xs)
    xs = jax.tree.map(lambda x: layouts.place(x, record.row_layout, record.stream), xs)
    init = jax.tree.map(lambda x: layouts.gathered(_as_state(x), record.stream), init)
    state = jax.tree.map(lambda x: _by_rows(record, jnp.broadcast_to(x, (*batch, *x.shape))), init)
    name = record.numbered(f"state of scan in {record.path}")
    if record.entries is not None:
        state = record.entries.state(name, state, record.who)

    def take_token(state: Any, token: tuple[Any, Any, Any]) -> tuple[Any, Any]:
        x, is_real, is_first = token
        if is_first is not None:
            state = jax.tree.map(lambda fresh, old: jnp.where(is_first, fresh, old), init, state)
        with record.closed():
            new, y = _checked_result(step(state, x), state, record.who)
        if is_real is not None:
            new = jax.tree.map(lambda new, old: jnp.where(is_real, new, old), new, state)
        return new, y

    def one_row(state: Any, tokens: Any) -> tuple[Any, Any]:
        state = layouts.carry_for(lambda state: take_token(state, jax.tree.map(lambda x: x[0], tokens))[0], state)
        return lax.scan(take_token, state, tokens, length=None if jax.tree.leaves(tokens) else record.shape[-1])

    is_real = None if record.mask.valid is None else _for_each_token(record, record.mask.valid)
    is_first = None if record.mask.segments is None else _for_each_token(record, starts(record))
    every_row = one_row
    for _ in batch:
        every_row = jax.vmap(every_row)
    state, ys = every_row(state, (xs, is_real, is_first))
    if record.entries is not None:
        record.entries.set_state(name, state, record.who)
    tokens = layouts.spec(record.stream)[: len(record.shape)]
    return jax.tree.map(lambda y: masks.zero_padding(layouts.place(y, tokens, record.stream), record.mask.valid), ys)


def _warn_of_pairs(record: Record, method: str) -> None:
    if record.mask.pairs is not None or record.mask.rule is not None:
        warnings.warn(
            f"{record.who} calls {method}, which does not follow mask.pairs or mask.rule, so it sees earlier tokens "
            f"that those hide. To keep packed sequences apart, give mask.segments",
            stacklevel=2,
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


def linear_attention(record: Record, q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> Array:
    def shown(name: str, x: Any) -> Any:
        if x is None:
            return None
        return _with_whole_rows(record, record.tap(name, record.clear(_per_token(record, "site.linear_attention", x))))

    q, k, v = shown("linear_q", q), shown("linear_k", k), shown("linear_v", v)
    log_decay, beta = shown("log_decay", log_decay), shown("beta", beta)
    if jnp.ndim(v) != len(record.shape) + 2:
        raise ValueError(
            f"site.linear_attention takes v of shape [*batch, length, heads, value_dim] "
            f"with [*batch, length] = {record.shape}, got {jnp.shape(v)}"
        )
    name, state = record.numbered(f"state of linear_attention in {record.path}"), linear.empty_state(k, v)
    if record.entries is not None:
        state = record.entries.state(name, state, record.who)
    out, state = linear.run(q, k, v, log_decay, beta, record.mask, state)
    if record.entries is not None:
        record.entries.set_state(name, state, record.who)
    tokens, heads = layouts.spec(record.stream)[: len(record.shape)], layouts.spec(out)[-2]
    return record.tap("linear_z", layouts.place(out, (*tokens, heads), record.stream))


def get_state(record: Record, name: str, init: Any) -> Any:
    init = _per_row(record, "site.get_state", init)
    if record.uses[_state_name(record, name)]:
        raise ValueError(
            f"{record.who} gets the state {name!r} after it has set it. "
            f"Call get_state before set_state, and give each state its own name"
        )
    if record.entries is None:
        return init
    return record.entries.state(_state_name(record, name), init, record.who)


def set_state(record: Record, name: str, value: Any) -> None:
    value = _per_row(record, "site.set_state", value)
    if record.count(_state_name(record, name)) > 1:
        raise ValueError(f"{record.who} sets the state {name!r} twice. Give each state a name of its own")
    if record.entries is not None:
        record.entries.set_state(_state_name(record, name), value, record.who)


def _state_name(record: Record, name: str) -> str:
    return f"state {name!r} in {record.path}"


def _as_state(x: Any) -> Array:
    x = widened(jnp.asarray(x))
    return x.astype(x.dtype)  # A Python number's type would otherwise follow what it meets.


def _per_row(record: Record, method: str, tree: Any) -> Any:
    tree, batch = jax.tree.map(_as_state, tree), record.shape[:-1]
    if any(x.shape[: len(batch)] != batch for x in jax.tree.leaves(tree)):
        raise ValueError(f"{method} takes arrays whose shapes start with the batch axes {batch}, got {as_shapes(tree)}")
    return jax.tree.map(lambda x: _by_rows(record, x), tree)


def _per_token(record: Record, method: str, x: Any) -> Array:
    x = jnp.asarray(x)
    if not record.shape or x.shape[: len(record.shape)] != record.shape:
        raise ValueError(
            f"{method} takes arrays whose shapes start with [*batch, length] = {record.shape}, got {x.shape}"
        )
    return x


def _by_rows(record: Record, x: Array) -> Array:
    """`x` [*batch, …] split by rows like the tokens. Its other axes stay as they are."""
    return layouts.place(x, (*record.row_layout, *layouts.spec(x)[len(record.row_layout) :]), record.stream)


def _with_whole_rows(record: Record, x: Array) -> Array:
    return layouts.place(x, (*record.row_layout, None, *layouts.spec(x)[len(record.shape) :]), record.stream)


def _for_each_token(record: Record, x: Array) -> Array:
    return _with_whole_rows(record, jnp.broadcast_to(x, record.shape))


def _counting(n: int, ndim: int) -> Array:
    """0, 1, …, n - 1 along the last of `ndim` axes."""
    return jnp.arange(n, dtype=jnp.int32).reshape(*[1] * (ndim - 1), n)
