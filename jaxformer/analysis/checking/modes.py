"""The sequences that `check` takes from a call, and the ways in which it lays them out."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxformer._core import checks
from jaxformer.inputs.entry import Keywords
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.functions import At
from jaxformer.models.embedding import EmbeddingParams, Signal, our_embedding

JUNK = -1
EXTRA = 3  # How many tokens of junk a padded or packed row has.


class Call(NamedTuple):
    """One call of the model. Each row holds tokens of one sequence, and perhaps junk, which must not affect them."""

    sequences: np.ndarray  # [rows]: each row's sequence.
    tokens: np.ndarray  # [rows, length]: each token's index in that sequence, or JUNK.
    valid: np.ndarray | None = None
    segments: np.ndarray | None = None  # The sequence is segment 1.


def alone(count: int, length: int) -> list[Call]:
    return [Call(np.array([sequence]), np.arange(length)[None]) for sequence in range(count)]


def batched(count: int, length: int) -> list[Call]:
    return [Call(np.arange(count), np.tile(np.arange(length), (count, 1)))]


def padded_left(count: int, length: int) -> list[Call]:
    return _padded_at([0] * count, length)


def padded_right(count: int, length: int) -> list[Call]:
    return _padded_at([length] * count, length)


def padded_in_the_middle(count: int, length: int) -> list[Call]:
    return _padded_at([1 + (length // 2 + row) % (length - 1) for row in range(count)], length)


def _padded_at(places: list[int], length: int) -> list[Call]:
    tokens = np.stack([np.insert(np.arange(length), place, [JUNK] * EXTRA) for place in places])
    return [Call(np.arange(len(places)), tokens, valid=tokens != JUNK)]


def packed(count: int, length: int) -> list[Call]:
    """Each sequence between two short ones of junk. Its start differs from row to row."""
    tokens, segments = [], []
    for row in range(count):
        before = 1 + (row + 1) % EXTRA
        after = EXTRA - before
        tokens.append([JUNK] * before + list(range(length)) + [JUNK] * after)
        segments.append([0] * before + [1] * length + [2] * after)
    return [Call(np.arange(count), np.array(tokens), segments=np.array(segments))]


def later_tokens_changed(count: int, length: int) -> list[Call]:
    """Each sequence alone, with junk from its second token on, from its middle on, and in its last token."""
    calls = []
    for call in alone(count, length):
        for kept in sorted({1, length // 2, length - 1}):
            calls.append(call._replace(tokens=np.where(call.tokens < kept, call.tokens, JUNK)))
    return calls


def decoded(count: int, length: int) -> list[Call]:
    """A prompt, two single tokens, and then chunks. Odd rows take fewer tokens of a chunk, after padding."""
    chunk = max(2, length // 3)
    done = np.zeros((count, 1), int)
    calls: list[Call] = []
    while (done < length).any():
        width = 1 if len(calls) in (1, 2) else chunk
        padding = np.arange(count)[:, None] % 2 * (width // 2)
        tokens = done + np.arange(width) - padding
        valid = (done <= tokens) & (tokens < length)
        calls.append(Call(np.arange(count), np.where(valid, tokens, JUNK), valid))
        done = done + valid.sum(axis=1, keepdims=True)
    return calls


MOST_SEQUENCES = 8


class Sample:
    """The longest sequences of a call on tokens of `shape` = (*batch, length), and one more that is made up.

    Shorter ones are repeated to the length of the longest, so that all share one compiled program.

    Attributes:
        kind: "tokens" if `x` has an entry for each token, "audio" if it has two frames for each, and else "whole".
        rows: [count]: the row of the call, counted over all its batch axes, that each sequence comes from.
        slots: [count, length]: where in that row its tokens lie.
    """

    def __init__(self, x: np.ndarray, keywords: Keywords, shape: tuple[int, ...], embedding: Any) -> None:
        self.keywords, self.shape = keywords, shape
        ours, mask = our_embedding(embedding), keywords.get("mask", Mask())
        self.kind = _kind(x, shape, ours)
        x = x.reshape(-1, *x.shape[len(shape) - 1 :])
        if self.kind == "audio":
            x, mask = _by_frames_of_tokens(x, mask, shape[-1], ours)
        valid = self._by_row(True if mask.valid is None else mask.valid) != 0
        segments = self._by_row(0 if mask.segments is None else mask.segments)

        if self.kind == "whole":
            found = [(row, np.arange(shape[-1])) for row in range(len(x))]
        else:
            found = _longest_first(valid, segments)
        found = found[:MOST_SEQUENCES]
        self.length = len(found[0][1]) if found else 0
        if self.length < 2:
            raise ValueError(f"check needs a sequence of at least 2 real tokens, but the longest has {self.length}")
        if self.kind == "audio" and ours.positions is not None:  # Padding, too, must fit its table.
            self.length = min(self.length, max(2, len(ours.positions) - EXTRA))
        found.append(found[0])  # The one that is made up takes the first one's keywords.
        self.count = len(found)
        self.rows = np.array([row for row, _ in found])
        self.slots = np.stack([np.resize(slots, self.length) for _, slots in found])

        self.x = x[self.rows] if self.kind == "whole" else x[self.rows[:, None], self.slots]
        rng = np.random.default_rng(0)
        self.x[-1] = _other_values(self.x, ours, rng)[0]
        self.junk = _other_values(self.x, ours, rng)

    def inputs(self, call: Call) -> tuple[np.ndarray, Keywords]:
        """`x` and the keywords for one call. Junk gets the keywords of some real token."""
        is_junk = call.tokens == JUNK
        tokens = np.where(is_junk, np.arange(is_junk.shape[1]) % self.length, call.tokens)
        in_sample = call.sequences[:, None], tokens
        rows, slots = self.rows[call.sequences], self.slots[in_sample]

        def per_token(value: Any) -> Any:
            return None if value is None else self._by_row(value)[rows[:, None], slots]

        given = self.keywords.get("mask", Mask())
        if self.kind == "whole":
            x, valid, segments = self.x[call.sequences], per_token(given.valid), per_token(given.segments)
        else:
            x, valid, segments = self.x[in_sample], call.valid, call.segments
            x[is_junk] = self.junk[in_sample][is_junk]
        if self.kind == "audio":
            x = x.reshape(len(x), -1, x.shape[-1])

        pairs, rule = self._per_pair(given.pairs, rows, slots), _for_rows(given.rule, rows)
        keywords = {
            "mask": Mask(valid, segments, pairs, rule, per_token(given.bidirectional), given.attention_only),
            "bias": self._per_pair(self.keywords.get("bias"), rows, slots),
            "positions": per_token(self.keywords.get("positions")),
            "token_types": per_token(self.keywords.get("token_types")),
            "cond": jax.tree.map(lambda leaf: self._cond(leaf, rows, slots), self.keywords.get("cond")),
        }
        if "context" in self.keywords:
            keywords["context"], keywords["context_mask"] = self._context(rows, slots, is_packed=segments is not None)
        return x, {name: value for name, value in keywords.items() if value is not None}

    def meaning_of_cond(self, leaf: Any) -> str:
        """How an array in `cond` is read, by its leading axes. A batch axis may be 1."""
        *batch, length = self.shape
        shape = np.shape(leaf)
        if not checks.broadcasts(shape[: len(batch)], tuple(batch)):
            return "shared"
        if shape[len(batch) : len(batch) + 1] == (length,):
            return "per token"
        return "per row" if batch else "shared"

    def _by_row(self, value: Any, *last: int) -> np.ndarray:
        """`value`, which rows may share, with one batch axis and then `last`: by default, the length."""
        batch, last = self.shape[:-1], last or self.shape[-1:]
        return np.broadcast_to(value, (*batch, *last)).reshape(-1, *last)

    def _per_pair(self, value: Any, rows: np.ndarray, slots: np.ndarray) -> np.ndarray | None:
        if value is None:
            return None
        heads = np.shape(value)[-3] if np.ndim(value) > 2 else 1
        value = self._by_row(value, heads, self.shape[-1], self.shape[-1])
        return np.stack([value[row][:, at[:, None], at] for row, at in zip(rows, slots, strict=True)])

    def _cond(self, leaf: Any, rows: np.ndarray, slots: np.ndarray) -> Any:
        meaning, batch = self.meaning_of_cond(leaf), self.shape[:-1]
        if meaning == "shared":
            return leaf
        rest = leaf.shape[len(batch) :]
        leaf = jnp.broadcast_to(leaf, (*batch, *rest)).reshape(math.prod(batch), *rest)
        return leaf[rows] if meaning == "per row" else leaf[rows[:, None], slots]

    def _context(self, rows: np.ndarray, slots: np.ndarray, *, is_packed: bool) -> tuple[np.ndarray, Mask]:
        """Each sequence's own context. When packed, it follows one token of junk for each of the other segments."""
        context, given = np.asarray(self.keywords["context"]), self.keywords.get("context_mask", Mask())
        size = context.shape[-2]
        context = self._by_row(context, *context.shape[-2:])[rows]
        valid = None if given.valid is None else self._by_row(given.valid, size)[rows] != 0
        rule = _for_rows(given.rule, rows)
        if self.kind == "whole" and is_packed:
            return context, Mask(valid, self._by_row(given.segments, size)[rows], rule=rule)
        if given.segments is not None:
            segment = self._by_row(self.keywords["mask"].segments)[rows, slots[:, 0]]
            is_in_segment = self._by_row(given.segments, size)[rows] == segment[:, None]
            valid = is_in_segment if valid is None else valid & is_in_segment
        if not is_packed:
            return context, Mask(valid, rule=rule)
        junk = np.random.default_rng(0).normal(size=(len(rows), 2, context.shape[-1])).astype(context.dtype)
        valid = None if valid is None else np.pad(valid, ((0, 0), (2, 0)), constant_values=True)
        return np.concatenate([junk, context], axis=1), Mask(valid, np.array([0, 2] + [1] * size), rule=rule)


def _kind(x: np.ndarray, shape: tuple[int, ...], our_embedding: Any) -> str:
    if x.shape == shape:
        return "tokens"
    if isinstance(our_embedding, Signal):
        return "audio" if our_embedding.frames_per_token else "whole"
    return "tokens" if x.shape[:-1] == shape else "whole"


def _by_frames_of_tokens(x: np.ndarray, mask: Mask, tokens: int, embedding: Any) -> tuple[np.ndarray, Mask]:
    """Features as [rows, tokens, frames, mels]. A token is real if all of its frames are."""
    frames = np.minimum(np.arange(embedding.frames_per_token * tokens), x.shape[1] - 1).reshape(tokens, -1)
    if embedding.token_mask(mask, tokens) is not mask:
        mask = Mask(np.asarray(mask.valid)[..., frames].all(axis=-1))
    return x[:, frames], mask


def _longest_first(valid: np.ndarray, segments: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """The row and the slots of each sequence."""
    found = []
    for row in range(len(valid)):
        for segment in np.unique(segments[row, valid[row]]):
            found.append((row, np.flatnonzero(valid[row] & (segments[row] == segment))))
    return sorted(found, key=lambda sequence: -len(sequence[1]))


def _other_values(x: np.ndarray, our_embedding: Any, rng: np.random.Generator) -> np.ndarray:
    """Random inputs like `x`. Each channel draws from its own values, since a part may be defined only for those."""
    if not np.issubdtype(x.dtype, np.floating):
        if isinstance(our_embedding, EmbeddingParams):
            most = min(len(our_embedding.tokens) - 1, np.iinfo(x.dtype).max)
            return rng.integers(0, most, x.shape, x.dtype, endpoint=True)
        return rng.choice(x.ravel(), x.shape)
    values = x.reshape(-1, x.shape[-1])
    if (values == values[0]).all():
        return x + rng.normal(size=x.shape).astype(x.dtype)
    return np.take_along_axis(values, rng.integers(0, len(values), values.shape), axis=0).reshape(x.shape)


def _for_rows(rule: Any, rows: np.ndarray) -> Any:
    """`rule`, for a call whose rows come from these rows of the user's call."""
    return None if rule is None else Partial(_in_users_rows, rule, rows)


def _in_users_rows(rule: Any, rows: Any, at: At) -> Any:
    return rule(at._replace(batch=jnp.asarray(rows)[at.batch]))
