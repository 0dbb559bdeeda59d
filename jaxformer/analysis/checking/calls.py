"""The ways in which `check` lays sequences out. Each function takes their number and their length."""

import itertools
from typing import NamedTuple

import numpy as np

JUNK = -1
EXTRA = 3  # How many tokens of junk a padded row has.
MOST_BEFORE = 20  # Packed sequences before the one under test.


class Call(NamedTuple):
    """One call of the model. Each row holds tokens of one sequence, and perhaps junk, which must not affect them."""

    sequences: np.ndarray  # [rows]: each row's sequence.
    tokens: np.ndarray  # [rows, length]: each token's index in that sequence, or JUNK.
    valid: np.ndarray | None = None
    segments: np.ndarray | None = None
    reset: np.ndarray | None = None
    batch: str = "one axis"  # Or "no axis", "two axes" or "vmap".
    cache: str | None = None  # "empty", or "kept" from the call before.


def alone(count: int, length: int) -> list[Call]:
    return [Call(np.array([sequence]), np.arange(length)[None]) for sequence in range(count)]


def unbatched(count: int, length: int) -> list[Call]:
    return [call._replace(batch="no axis") for call in alone(count, length)]


def batched(count: int, length: int) -> list[Call]:
    return [Call(np.arange(count), np.tile(np.arange(length), (count, 1)))]


def vmapped(count: int, length: int) -> list[Call]:
    return [call._replace(batch="vmap") for call in batched(count, length)]


def with_two_batch_axes(count: int, length: int) -> list[Call]:
    sequences = np.concatenate([np.arange(count), np.roll(np.arange(count), 1)])
    return [Call(sequences, np.tile(np.arange(length), (2 * count, 1)), batch="two axes")]


def padded_left(count: int, length: int, extra: int = EXTRA) -> list[Call]:
    return _padded_at([0] * count, length, extra)


def padded_right(count: int, length: int, extra: int = EXTRA) -> list[Call]:
    return _padded_at([length] * count, length, extra)


def padded_in_the_middle(count: int, length: int, extra: int = EXTRA) -> list[Call]:
    return _padded_at([1 + (length // 2 + row) % (length - 1) for row in range(count)], length, extra)


def _padded_at(places: list[int], length: int, extra: int) -> list[Call]:
    tokens = np.stack([np.insert(np.arange(length), place, [JUNK] * extra) for place in places])
    return [Call(np.arange(len(places)), tokens, valid=tokens != JUNK)]


def packed(count: int, length: int) -> list[Call]:
    """Each sequence among short ones of junk: few or many, before it and after it."""

    def row(before: int, size: int) -> tuple[list[int], list[int]]:
        after = MOST_BEFORE - before
        is_start = [slot % size == 0 for slot in range(before)] + [True] + [False] * (length - 1)
        is_start += [slot % size == 0 for slot in range(after)]
        return [JUNK] * before + list(range(length)) + [JUNK] * after, list(np.cumsum(is_start) - 1)

    kinds = [(2, 2), (MOST_BEFORE, 1), (0, min(length, 7)), (7, min(length, 7)), (11, 2), (1, 1)]
    calls = []
    for first in range(0, len(kinds), count):
        tokens, segments = zip(*(row(*kinds[(first + index) % len(kinds)]) for index in range(count)), strict=True)
        calls.append(Call(np.arange(count), np.array(tokens), segments=np.array(segments)))
    return calls


def with_junk_from(calls: list[Call], token: int) -> list[Call]:
    return [call._replace(tokens=np.where(call.tokens < token, call.tokens, JUNK)) for call in calls]


def later_tokens_changed(count: int, length: int) -> list[Call]:
    """Junk follows each number of tokens, or some 32 numbers in a long sequence."""
    kept = np.unique(np.linspace(1, length - 1, 32).astype(int))
    return [call for token in kept for call in with_junk_from(batched(count, length), token)]


def decoding_widths(length: int) -> list[int]:
    return [1, 2, 3, max(4, length // 2)]


def decoded(count: int, length: int) -> list[Call]:
    """The widths in turn, with each as the first. Then a prompt followed by single tokens."""
    widths = decoding_widths(length)
    plans = [widths[first:] + widths[:first] for first in range(len(widths))] + [[widths[-1]] + [1] * length]
    return [
        call for number, plan in enumerate(plans) for call in _in_chunks(count, length, plan, pads_left=number % 2 == 0)
    ]


def _in_chunks(count: int, length: int, widths: list[int], *, pads_left: bool) -> list[Call]:
    """Odd rows take fewer tokens of each chunk, and none of the second."""
    done, is_odd = np.zeros((count, 1), int), np.arange(count)[:, None] % 2
    calls: list[Call] = []
    for width in itertools.cycle(widths):
        if (done == length).all():
            break
        padding, slots = is_odd * (width if len(calls) == 1 else width // 2), np.arange(width)
        tokens = done + slots - padding * pads_left
        valid = (done <= tokens) & (tokens < np.minimum(done + width - padding, length))
        calls.append(Call(np.arange(count), np.where(valid, tokens, JUNK), valid, cache="kept" if calls else "empty"))
        done = done + valid.sum(axis=1, keepdims=True)
    return calls


def between_episodes(count: int, length: int) -> list[Call]:
    """Each sequence follows junk and a reset. That comes in the first call, as the second starts, or inside it."""
    width, calls = decoding_widths(length)[-1], []
    slots = np.arange(width * -(-(length + 2 * width) // width))
    for shift in range(2):
        starts = np.array([width + 1, width, 1, 2 * width - 1])[(np.arange(count) + 2 * shift) % 4, None]
        tokens = slots - starts
        is_junk = (tokens < 0) | (tokens >= length)
        reset = (tokens == 0) | (tokens == length) | (is_junk & (slots % length == 0) & (slots > 0))
        for first in range(0, len(slots), width):
            chunk, cache = slice(first, first + width), "kept" if first else "empty"
            calls.append(
                Call(np.arange(count), np.where(is_junk, JUNK, tokens)[:, chunk], reset=reset[:, chunk], cache=cache)
            )
    return calls


def with_both_masks(calls: list[Call]) -> list[Call]:
    """Padded and packed calls in one form, so that they share a program."""
    return [
        call._replace(
            valid=np.ones(call.tokens.shape, bool) if call.valid is None else call.valid,
            segments=np.zeros(call.tokens.shape, int) if call.segments is None else call.segments,
        )
        for call in calls
    ]


def divisible(call: Call, rows: int, length: int) -> Call:
    """`call`, repeated to a multiple of `rows` rows, and padded to a multiple of `length` tokens."""
    again = np.arange(np.lcm(len(call.sequences), rows)) % len(call.sequences)

    def longer(x: np.ndarray | None, fill: int) -> np.ndarray | None:
        return None if x is None else np.pad(x[again], [(0, 0), (0, -x.shape[1] % length)], constant_values=fill)

    return Call(call.sequences[again], longer(call.tokens, JUNK), longer(call.valid, False), longer(call.segments, 0))  # type: ignore[arg-type]
