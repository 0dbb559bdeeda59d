"""What ends a row: an end token, or a stop sequence."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import checks, layouts
from jaxformer.inputs.entry import as_array
from jaxformer.models.embedding import EmbeddingParams

NO_TOKEN = -1
MOST_STOPS = 1024  # Sequences, and ids in each.


class Endings(NamedTuple):
    eos_ids: Any  # Of any shape, or None.
    sequences: Any  # [n, longest], each with -1 before it. Or None.

    @classmethod
    def checked(cls, params: Any, eos_id: Any, stop: Any = None) -> Self:
        eos_ids = None if eos_id is None or not np.size(eos_id := as_array(eos_id)) else eos_id
        sequences = [] if stop is None else _checked_sequences(stop)
        if isinstance(params.embedding, EmbeddingParams):
            for name, ids in (("eos_id", eos_ids), *(("stop", ids) for ids in sequences)):
                checks.indices(name, ids, len(params.embedding.tokens), None, "token")
        if not sequences:
            return cls(eos_ids, None)
        longest = max(map(len, sequences))
        return cls(eos_ids, np.array([[NO_TOKEN] * (longest - len(ids)) + ids for ids in sequences], np.int32))

    @property
    def end_tokens(self) -> Array:
        """[n]: the ids that end a row by themselves."""
        if self.eos_ids is None:
            return jnp.zeros(0, jnp.int32)
        return checks.integers("eos_id", self.eos_ids).astype(jnp.int32).ravel()

    @property
    def filler(self) -> Array | int:
        """What follows a row's end."""
        if self.eos_ids is not None:
            return self.end_tokens[0]
        return NO_TOKEN if self.sequences is None else self.sequences[0, -1]

    def is_end_token(self, tokens: Array) -> Array:
        if self.eos_ids is None:
            return jnp.zeros_like(tokens, bool)
        return (tokens[..., None] == self.end_tokens.reshape(*[1] * tokens.ndim, -1)).any(axis=-1)

    def ends_with_sequence(self, tokens: Array, made: Array) -> Array:
        """[*batch]: whether the first `made` of `tokens` [*batch, count] end with a stop sequence."""
        if self.sequences is None:
            return jnp.zeros_like(tokens[..., 0], bool)
        longest, batch_axes = self.sequences.shape[-1], tokens.ndim - 1
        tokens = jnp.pad(tokens, [(0, 0)] * batch_axes + [(longest, 0)], constant_values=NO_TOKEN)
        latest = lax.dynamic_slice_in_dim(tokens, made, longest, axis=batch_axes)[..., None, :]
        sequences = layouts.like(self.sequences, latest)
        return ((latest == sequences) | (sequences == NO_TOKEN)).all(axis=-1).any(axis=-1)


def _checked_sequences(stop: Any) -> list[list[int]]:
    form = "stop must be a list of sequences of token ids, such as [[13, 13], [25]]"
    if not hasattr(stop, "__len__") or isinstance(stop, str):
        raise TypeError(f"{form}; got {stop!r:.60}")
    if len(stop) > MOST_STOPS:
        raise ValueError(f"stop may have at most {MOST_STOPS} sequences, which is jaxformer's limit; got {len(stop)}")
    sequences = []
    for sequence in stop:
        ids = checks.concrete(sequence)
        if ids is None or ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise TypeError(f"{form}, none of them empty or traced. Got the item {sequence!r:.60}")
        if len(ids) > MOST_STOPS or ids.min() < 0:
            raise ValueError(
                f"a sequence in stop may have at most {MOST_STOPS} ids, none below 0; got {sequence!r:.60}"
            )
        sequences.append(ids.tolist())
    return sequences
