"""The sequences that `check` takes from the user's call, and their inputs in each of its own calls."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxformer._core import checks
from jaxformer.analysis.checking.calls import EXTRA, JUNK, Call
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords, given
from jaxformer.inputs.masks import Mask
from jaxformer.kernels.functions import At
from jaxformer.models.embedding import EmbeddingParams, Signal, our_embedding

Rows = dict[str, Any]  # The inputs of one call that differ by row. Each array leads with the batch axes.
MOST_SEQUENCES = 8


class Sample:
    """The longest sequences of a call on tokens of `shape` = (*batch, length), and a second one that is made up.

    Shorter ones are repeated to the length of the longest, so that all share one compiled program.

    Attributes:
        kind: "tokens" if `x` has an entry for each token, "audio" if it has two frames for each, and else "whole".
        rows: [count]: the row of the call, counted over all its batch axes, that each sequence comes from.
        slots: [count, length]: where in that row its tokens lie.
    """

    def __init__(self, x: np.ndarray, keywords: Keywords, shape: tuple[int, ...], embedding: Any, cfg: Config) -> None:
        self.keywords, self.shape = keywords, shape
        self.position_shape = () if cfg.rope_axes is None else (len(cfg.rope_axes),)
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
        found.insert(1, found[0])  # The one that is made up takes the first one's keywords.
        self.count = len(found)
        self.rows = np.array([row for row, _ in found])
        self.slots = np.stack([np.resize(slots, self.length) for _, slots in found])

        self.x = x[self.rows] if self.kind == "whole" else x[self.rows[:, None], self.slots]
        rng = np.random.default_rng(0)
        self.x[1] = _other_values(self.x, ours, rng)[0]
        self.junk = _other_values(self.x, ours, rng)

    def rows_of(self, call: Call) -> Rows:
        """Junk gets the keywords of some real token."""
        is_junk = call.tokens == JUNK
        tokens = np.where(is_junk, np.arange(is_junk.shape[1]) % self.length, call.tokens)
        in_sample = call.sequences[:, None], tokens
        rows, slots = self.rows[call.sequences], self.slots[in_sample]

        def per_token(value: Any, *each: int) -> Any:
            return None if value is None else self._by_row(value, self.shape[-1], *each)[rows[:, None], slots]

        mask = self.keywords.get("mask", Mask())
        if self.kind == "whole":
            x, valid, segments = self.x[call.sequences], per_token(mask.valid), per_token(mask.segments)
        else:
            x, valid, segments = self.x[in_sample], call.valid, call.segments
            x[is_junk] = self.junk[in_sample][is_junk]
        if self.kind == "audio":
            x = x.reshape(len(x), -1, x.shape[-1])

        pairs, positions = self._per_pair(mask.pairs, rows, slots), self.keywords.get("positions")
        found = given(
            x=x,
            users_rows=rows,
            mask=Mask(valid, segments, pairs, None, per_token(mask.bidirectional), mask.attention_only),
            bias=self._per_pair(self.keywords.get("bias"), rows, slots),
            positions=per_token(positions, *self.position_shape),
            token_types=per_token(self.keywords.get("token_types")),
            cond=[self._cond(leaf, rows, slots) for leaf in jax.tree.leaves(self.keywords.get("cond"))],
            reset=call.reset,
        )
        if "context" in self.keywords:
            found["context"], found["context_mask"] = self._context(call, rows, slots, is_packed=segments is not None)
        return found

    def arguments(self, rows: Rows) -> tuple[Any, Keywords]:
        """`x` and the keywords for `rows`, which may have any batch axes, with what all rows share."""
        keywords = dict(rows)
        x, users_rows = keywords.pop("x"), keywords.pop("users_rows")
        for name in ("mask", "context_mask"):
            if (rule := self.keywords.get(name, Mask()).rule) is not None and name in keywords:
                keywords[name] = keywords[name].replace(rule=Partial(_in_users_rows, rule, users_rows))
        shared, tree = jax.tree.flatten(self.keywords.get("cond"))
        leaves = [whole if own is None else own for whole, own in zip(shared, keywords["cond"], strict=True)]
        return x, given(**keywords | {"cond": jax.tree.unflatten(tree, leaves)})

    def meaning_of_cond(self, leaf: Any) -> str:
        """How an array in `cond` is read, by its leading axes. A batch axis may be 1."""
        *batch, length = self.shape
        if not checks.broadcasts(np.shape(leaf)[: len(batch)], tuple(batch)):
            return "shared"
        rest = np.shape(leaf)[len(batch) :]
        if len(rest) > 2 and rest[:2] == (length, length):
            return "per pair"
        if rest[:1] == (length,):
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
            return None
        rest = leaf.shape[len(batch) :]
        leaf = jnp.broadcast_to(leaf, (*batch, *rest)) if leaf.shape[: len(batch)] != batch else leaf
        leaf = leaf.reshape(math.prod(batch), *rest)
        if meaning == "per pair":
            return leaf[rows[:, None, None], slots[:, :, None], slots[:, None, :]]
        return leaf[rows] if meaning == "per row" else leaf[rows[:, None], slots]

    def _context(self, call: Call, rows: np.ndarray, slots: np.ndarray, *, is_packed: bool) -> tuple[np.ndarray, Mask]:
        """Each sequence's own context. When packed, it follows a token of junk for the sequence on either side."""
        context, mask = np.asarray(self.keywords["context"]), self.keywords.get("context_mask", Mask())
        size = context.shape[-2]
        context = self._by_row(context, *context.shape[-2:])[rows]
        valid = None if mask.valid is None else self._by_row(mask.valid, size)[rows] != 0
        if self.kind == "whole" and is_packed:
            return context, Mask(valid, self._by_row(mask.segments, size)[rows])
        if mask.segments is not None:
            segment = self._by_row(self.keywords["mask"].segments)[rows, slots[:, 0]]
            is_in_segment = self._by_row(mask.segments, size)[rows] == segment[:, None]
            valid = is_in_segment if valid is None else valid & is_in_segment
        if call.segments is None:
            return context, Mask(valid)
        junk = np.random.default_rng(0).normal(size=(len(rows), 2, context.shape[-1])).astype(context.dtype)
        valid = None if valid is None else np.pad(valid, ((0, 0), (2, 0)), constant_values=True)
        own = np.where(call.tokens == JUNK, 0, call.segments).max(axis=1, keepdims=True)
        return np.concatenate([junk, context], axis=1), Mask(valid, own + np.array([-1, 1] + [0] * size))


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
        real = np.flatnonzero(valid[row])
        found += [(row, run) for run in np.split(real, 1 + np.flatnonzero(np.diff(segments[row, real]))) if len(run)]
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


def _in_users_rows(rule: Any, rows: Any, at: At) -> Any:
    """`rule`, for a call whose rows come from these rows of the user's call."""
    return rule(at._replace(batch=jnp.ravel(rows)[at.batch]))
