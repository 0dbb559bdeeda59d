"""Masks, and what follows from them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxformer._core import callables, checks, layouts, parts

_HIDING_BIAS = -9000  # Users write -1e4 or less, and bfloat16 rounds that to -9,984.
_RIGHT_CALL = "Mask(valid=real_tokens) for padding, Mask(segments=ids) for packing or Mask(pairs=allowed)"


@parts.grown("rule", "bidirectional")
class Mask(struct.PyTreeNode):
    """A description of padding, sequence packing and the keys that each query may see.

    Every field is optional, and `True` always means "takes part". A query sees a key only if `valid`, `segments`,
    `pairs` and `rule` all allow it. Causality and the sliding window are not part of the mask. They are set in
    `Config`.

    Below, `T` is the number of queries and `S` is the number of keys. In self-attention, both are the length. To share
    a field between the rows of a batch, leave out its batch axes or give them size 1.

    In cross-attention, `mask` describes the tokens of `x`, and `context_mask` describes those of `context`. For packed
    input, give `segments` in both. Tokens with equal ids then attend to each other, so each id may have only one run in
    the context. In a block, the `pairs` and `rule` of `mask` apply to self-attention, and those of `context_mask` apply
    to cross-attention.

    Decoding with a KV cache does not accept `segments` or `pairs`. To start a new sequence there, give `reset=`.

    Attributes:
        valid: The real tokens, `[*batch, S]`, as booleans or a tokenizer's 0/1 integers. The others are padding, which
            may be anywhere.
        segments: The sequence that each token belongs to in a packed row, `[*batch, S]`, as integers. Each run of
            equal ids is one sequence, and padding does not break a run. These are not BERT's token types, which go in
            `token_types`.
        pairs: The keys that each query may see, as booleans `[T, S]` or `[*batch, heads or 1, T, S]`.
        rule: A function `rule(at)` that returns booleans, and says the same as `pairs` without storing a `[T, S]`
            array. It must work element by element. Four arrays of `at` broadcast against each other: `at.batch`
            is the row's flat index, `at.head` is the query head, and `at.query` and `at.key` are positions. See
            "Changing the block" in the manual.
        bidirectional: Tokens that are exempt from causality, `[*batch, S]`, as booleans or 0/1 integers. The tokens in
            each contiguous run of marked tokens see each other in both directions. Use it for the prefix of a prefix
            language model, or for an image's patches. Padding does not break a run. The window and the other fields
            still apply. `GatedDelta` and `Mamba2` refuse this field unless `attention_only` is set, and a convolution
            stays causal. With a KV cache, a whole run must arrive in one call.
        attention_only: Whether `pairs`, `rule`, `bidirectional` and the call's `bias` are meant for attention alone. A
            recurrence or a convolution cannot follow them, and reads all the earlier tokens of its sequence. So by
            default a model that has one refuses `pairs`, a `rule`, and a `bias` that hides an earlier token.

    Examples:
        One row holds sequences of two and three tokens, followed by one token of padding:

        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> ids = jnp.array([[1, 1, 2, 2, 2, 0]])
        >>> mask = jf.Mask(valid=ids != 0, segments=ids)
        >>> mask.valid.tolist()
        [[True, True, True, True, True, False]]
    """

    valid: Any = None
    segments: Any = None
    pairs: Any = None
    rule: Any = None
    bidirectional: Any = None
    attention_only: bool = parts.field(static=True, default=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", callables.as_pytree(self.rule))

    __setstate__ = callables.set_state


def check_concrete(name: str, mask: Any) -> None:
    if mask is None:
        return
    if not isinstance(mask, Mask):
        raise TypeError(f"{name} must be a jaxformer.Mask, got {type(mask).__name__}. Write {name}={_RIGHT_CALL}")
    valid = None if getattr(mask.valid, "dtype", None) == bool else checks.concrete(mask.valid)  # noqa: E721
    if valid is not None and valid.dtype.kind in "iu" and ((valid != 0) & (valid != 1)).any():
        raise ValueError(
            f"{name}.valid must hold only 0 and 1, got values from {valid.min()} to {valid.max()}. "
            f"Ids of packed sequences go in Mask(segments=ids)"
        )
    marked = checks.concrete(mask.bidirectional)
    if marked is not None and marked.dtype.kind in "iu" and ((marked != 0) & (marked != 1)).any():
        raise ValueError(
            f"{name}.bidirectional must hold only 0 and 1, got values from {marked.min()} to {marked.max()}. "
            f"To separate two runs, put an unmarked token between them"
        )
    _check_segments(name, mask)


def _check_segments(name: str, mask: Mask) -> None:
    """Raise if two runs of real tokens would be taken for one sequence."""
    ids, real = checks.concrete(mask.segments), checks.concrete(True if mask.valid is None else mask.valid)
    if ids is None or real is None or not ids.ndim or not ids.size or ids.dtype.kind not in "iu":
        return
    if np.array_equal(ids.astype(jax.dtypes.canonicalize_dtype(ids.dtype)), ids):
        return
    try:
        ids, real = (x.reshape(-1, x.shape[-1]) for x in np.broadcast_arrays(ids, real != 0))
    except ValueError:  # The shape checks give the better message.
        return
    for row, is_real in zip(ids, real, strict=True):
        distinct = np.unique(row[is_real])
        if len(np.unique(distinct.astype(np.int32))) < len(distinct):
            raise ValueError(
                f"two ids in a row of {name}.segments agree in 32 bits, which is all that JAX keeps without x64. "
                f"Number the sequences 0, 1, 2, …"
            )


def _booleans(name: str, field: str, value: Any) -> Array:
    x = jnp.asarray(value)
    if x.dtype != bool and not (field != "pairs" and jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(
            f"{name}.{field} must be boolean, with True for what takes part; got dtype {x.dtype}. Write "
            f"Mask({field}=m == 1) for a 0/1 mask, or Mask({field}=m == 0) for an additive 0/-inf one"
        )
    return x.astype(bool)


def read(mask: Mask | None, shape: tuple[int, ...], name: str = "mask") -> Mask:
    """`mask` checked against tokens of `shape` = (*batch, length), with an axis for each in its per-token fields."""
    mask = Mask() if mask is None else mask
    valid, segments, pairs, marked = mask.valid, mask.segments, mask.pairs, mask.bidirectional
    if valid is not None:
        valid = checks.per_token(f"{name}.valid", _booleans(name, "valid", valid), shape)
    if segments is not None:
        segments = checks.per_token(f"{name}.segments", checks.integers(f"{name}.segments", segments), shape)
    if marked is not None:
        marked = checks.per_token(f"{name}.bidirectional", _booleans(name, "bidirectional", marked), shape)
    if pairs is not None:
        pairs = _booleans(name, "pairs", pairs)
    valid, segments, marked = jax.tree.map(layouts.whole_rows, (valid, segments, marked))
    return Mask(valid, segments, pairs, mask.rule, marked, checks.flag(f"{name}.attention_only", mask.attention_only))


def per_pair(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    """`x` with one axis for each of `shape` = (*batch, heads, T, S)."""
    if x.shape == shape[-2:]:
        return x.reshape((1,) * (len(shape) - 2) + x.shape)
    if x.shape[-2:] != shape[-2:] or not checks.broadcasts(x.shape, shape):
        raise ValueError(
            f"{name} must have shape [T, S] = {shape[-2:]} or [*batch, heads or 1, T, S] = {shape}, got {x.shape}. "
            f"Any other number of axes is ambiguous. Write {name}[:, None] for one matrix per example, or "
            f"{name}[None] for one per head"
        )
    return x


def zero_padding(x: Array, valid: Array | None) -> Array:
    """`x` [*batch, length, ...] with zeros at padded tokens, whatever was there."""
    return fill_padding(x, valid, 0)


def fill_padding(x: Array, valid: Array | None, value: float) -> Array:
    if valid is None:
        return x
    keep = layouts.like(valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)), x)
    return jnp.where(keep, x, jnp.full((), value, x.dtype))


def _slots(x: Array) -> Array:
    return jnp.zeros_like(x, jnp.int32) + layouts.like(jnp.arange(x.shape[-1], dtype=jnp.int32), x)


def _latest(is_chosen: Array) -> Array:
    """The slot of the last chosen token up to each token, or -1."""
    if not _is_short(is_chosen):
        return lax.cummax(jnp.where(is_chosen, _slots(is_chosen), -1), axis=is_chosen.ndim - 1)
    return jnp.where(_so_far(is_chosen), _slots(is_chosen)[..., None, :], -1).max(axis=-1, initial=-1)


def _count_so_far(is_chosen: Array) -> Array:
    if not _is_short(is_chosen):
        return jnp.cumsum(is_chosen, axis=-1, dtype=jnp.int32)
    return _so_far(is_chosen).sum(axis=-1, dtype=jnp.int32)


def _is_short(x: Array) -> bool:
    """In short rows, one of XLA's cumulative operations costs a CPU 5% of a block's time. Going over pairs does not."""
    return isinstance(x.shape[-1], int) and x.shape[-1] <= 64


def _so_far(is_chosen: Array) -> Array:
    """[*batch, length, length]: for each token, the chosen tokens up to it."""
    slots = _slots(is_chosen)
    return is_chosen[..., None, :] & (slots[..., None, :] <= slots[..., None])


def previous_real(valid: Array) -> Array:
    """The slot of the last real token before each token, or -1."""
    latest = _latest(valid)
    return jnp.concatenate([jnp.full_like(latest[..., :1], -1), latest[..., :-1]], axis=-1)


def next_real(valid: Array) -> Array:
    """The slot of the first real token after each token, or the length."""
    return valid.shape[-1] - 1 - previous_real(valid[..., ::-1])[..., ::-1]


def at_slots(x: Array, slots: Array) -> Array:
    """The entries of `x` [*batch, length] in each row's `slots`. One outside the row gets the nearest."""
    x, slots = x + jnp.zeros_like(slots, x.dtype), slots + jnp.zeros_like(x, slots.dtype)  # One shape and one sharding
    return layouts.take_by_row(x, slots.clip(0, x.shape[-1] - 1))


def starts_run(mask: Mask) -> Array:
    """True at the first real token of each packed sequence."""
    if mask.valid is None:
        before = jnp.concatenate([mask.segments[..., :1], mask.segments[..., :-1]], axis=-1)
        return (mask.segments != before) | (_slots(before) == 0)
    before = previous_real(mask.valid)
    return mask.valid & ((before < 0) | (mask.segments != at_slots(mask.segments, before)))


def run_numbers(mask: Mask, *, for_padding_too: bool = False) -> Array:
    """A number for each packed sequence. They rise along the row, which lets whole tiles be skipped.

    With `for_padding_too`, padding joins the run on either side that has its id. If neither has, it gets an odd number.
    """
    runs = 2 * _count_so_far(starts_run(mask))
    if mask.valid is None or not for_padding_too:
        return runs
    joins_earlier = (runs > 0) & (mask.segments == at_slots(mask.segments, _latest(mask.valid)))
    joins_later = mask.segments == at_slots(mask.segments, next_real(mask.valid))
    return runs + jnp.where(joins_earlier, 0, jnp.where(joins_later, 2, 1)).astype(jnp.int32)


def first_with_same_id(ids: Array) -> Array:
    """For each token, the first slot in its row that has its id."""
    ids, slots = lax.sort((ids, _slots(ids)))
    first = at_slots(slots, _latest(starts_run(Mask(segments=ids))))
    return lax.sort((slots, first))[1]


def gaps_so_far(valid: Array) -> Array:
    """How much padding that lies between two real tokens has come up to each token."""
    slots = _slots(valid)
    first = jnp.where(valid, slots, valid.shape[-1]).min(axis=-1, keepdims=True)
    last = jnp.where(valid, slots, -1).max(axis=-1, keepdims=True)
    spanned = jnp.maximum(jnp.minimum(slots, last) + 1 - first, 0)
    return spanned - _count_so_far(valid)


def last_seen(mask: Mask, slots: Array, end: Array | int) -> Array:
    """The last slot that each token sees under causality: its own, or the last of its bidirectional run.

    `slots` [*batch, length] are those of the tokens, and `end` is the slot that follows them all.
    """
    is_real = True if mask.valid is None else mask.valid
    slots = layouts.whole_rows(slots)
    breaks = jnp.where(is_real & ~mask.bidirectional, slots, end)
    next_break = lax.cummin(breaks, axis=breaks.ndim - 1, reverse=True)
    return jnp.where(is_real & mask.bidirectional, next_break - 1, slots)


def count_positions(mask: Mask, shape: tuple[int, ...]) -> Array:
    """Default positions: the number of earlier real tokens in the same segment."""
    one_row = (1,) * (len(shape) - 1) + shape[-1:]
    if mask.valid is None and mask.segments is None:
        return lax.broadcasted_iota(jnp.int32, one_row, len(one_row) - 1)
    real = jnp.ones(one_row, jnp.int32) if mask.valid is None else mask.valid.astype(jnp.int32)
    earlier = jnp.cumsum(real, axis=-1, dtype=jnp.int32) - real
    if mask.segments is None:
        return earlier
    return earlier - lax.cummax(jnp.where(starts_run(mask), earlier, 0), axis=earlier.ndim - 1)


def poison(x: Array, rows: Array) -> Array:
    """x [*batch, …] with NaN in the batch `rows` that were given a bad value."""
    good = layouts.like(~rows.reshape(rows.shape + (1,) * (x.ndim - rows.ndim)), x).astype(x.dtype)
    return x * (good / good)  # A NaN constant would trip debug_nans on good input.


def poison_if_faulty(x: Array, mask: Mask | None, batch_axes: int) -> Array:
    """x [*batch, …] with NaN in each row that `check_concrete` would refuse, for a mask as the user gave it."""
    for flags in () if mask is None else (mask.valid, mask.bidirectional):
        if flags is not None and (flags := jnp.asarray(flags)).dtype != bool:
            rows = ((flags != 0) & (flags != 1)).any(axis=-1)
            x = poison(x, rows.reshape((1,) * (batch_axes - rows.ndim) + rows.shape))
    return x


def has_split_sequence(mask: Mask) -> Array:
    """[*batch]: whether two runs of real tokens have one id."""
    starts = starts_run(mask)
    is_other, ids = lax.sort((~starts, mask.segments + jnp.zeros_like(starts, mask.segments.dtype)), num_keys=2)
    return (~is_other[..., 1:] & (ids[..., 1:] == ids[..., :-1])).any(axis=-1)


def hides_earlier_tokens(bias: Array, mask: Mask, x: Array) -> Array:
    """[*batch]: whether a checked bias hides, in every head, an earlier token of some token's own sequence."""
    is_hidden = bias < _HIDING_BIAS
    is_hidden = is_hidden if is_hidden.ndim == 2 else is_hidden.all(axis=-3)
    is_hidden = is_hidden.reshape((1,) * (x.ndim - is_hidden.ndim) + is_hidden.shape)
    rows, slots = layouts.spec(x)[:-2], jnp.arange(x.shape[-2]).reshape(*[1] * (x.ndim - 2), -1)
    conditions = [is_hidden, slots[..., :, None] > slots[..., None, :]]
    if mask.valid is not None:
        conditions.append(mask.valid[..., :, None] & mask.valid[..., None, :])
    if mask.segments is not None:
        runs = run_numbers(mask)
        conditions.append(runs[..., :, None] == runs[..., None, :])
    return functools.reduce(jnp.logical_and, (layouts.place(each, rows, x) for each in conditions)).any(axis=(-2, -1))
