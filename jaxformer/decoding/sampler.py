"""From logits to a token, and whether that token ends its row."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxformer._core import callables, checks, layouts
from jaxformer.inputs.entry import as_array
from jaxformer.models.embedding import EmbeddingParams
from jaxformer.site.cache import NO_TOKEN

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


class Prompt(NamedTuple):
    """What came before the new tokens."""

    ids: Array  # [*batch, n], with -1 before them.
    length: Array  # [*batch]: how many real tokens, with those that were in the cache already.


class Sampler(struct.PyTreeNode):
    """The settings of `generate`, in the order in which they act."""

    repetition_penalty: Any = None
    process: Any = None
    temperature: Any = None
    top_k: int | None = struct.field(pytree_node=False, default=None)
    top_p: Any = None
    min_p: Any = None

    def checked(self, key: Array | None) -> "Sampler":
        values = {}
        for name in ("repetition_penalty", "temperature", "top_p", "min_p"):
            if np.ndim(value := getattr(self, name)):
                raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}. For one per row, use vmap")
            if (value := checks.concrete(value)) is not None:
                values[name] = checks.number(name, value.item())
        if not 0 < values.get("top_p", 1) <= 1:
            raise ValueError(f"top_p must lie in (0, 1], got {self.top_p}")
        if values.get("min_p", 1) > 1:
            raise ValueError(f"min_p must lie in [0, 1], got {self.min_p}")
        if values.get("repetition_penalty") == 0:
            raise ValueError("repetition_penalty must be above 0, where 1 is no penalty; got 0")
        if not (self.process is None or callable(self.process)):
            raise TypeError(f"process must be a function (logits, tokens, step), got {type(self.process).__name__}")
        top_k = None if self.top_k is None else checks.positive_int("top_k", self.top_k)
        names = ["top_k", "top_p", "min_p"]
        if values.get("temperature") != 0:
            names.insert(0, "temperature")
        if key is None and (given := [name for name in names if getattr(self, name) is not None]):
            raise ValueError(
                f"got {' and '.join(given)} without key=. Pass a random key to sample, "
                f"or leave out the sampling settings for greedy decoding"
            )
        return self.replace(top_k=top_k, process=callables.as_pytree(self.process))

    @property
    def reads_prompt(self) -> bool:
        return self.repetition_penalty is not None or hasattr(self.process, "after_prompt")

    @property
    def reads_earlier_ids(self) -> bool:
        return self.repetition_penalty is not None or getattr(self.process, "reads_earlier_ids", False)

    def adjust(self, logits: Array, prompt: Prompt | None, tokens: Array, step: Array) -> Array:
        """The logits after the penalty (Keskar et al., 2019) and the user's function. `tokens` are the new ones."""
        if self.repetition_penalty is not None:
            assert prompt is not None
            has_occurred = _occurrences(prompt.ids, logits) | _occurrences(tokens, logits)
            penalty = jnp.asarray(self.repetition_penalty).astype(logits.dtype)
            logits = jnp.where(has_occurred, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
            logits = jnp.where(penalty > 0, logits, jnp.inf)
        if self.process is None:
            return logits
        if hasattr(self.process, "after_prompt"):
            return self.process.after_prompt(prompt, logits, tokens, step)
        with checks.traced("process", "logits, tokens and step", "jnp.where(step < 5, changed, logits)"):
            out = self.process(logits, tokens, step)
        if getattr(out, "shape", None) != logits.shape or not jnp.issubdtype(out.dtype, jnp.floating):
            found = jax.typeof(out).str_short() if hasattr(out, "shape") else type(out).__name__
            raise ValueError(f"process must return floating-point logits of shape {logits.shape}, got {found}")
        return layouts.like(jnp.asarray(out).astype(logits.dtype), logits)

    def choose(self, logits: Array, key: Array | None) -> Array:
        """One token for each row of logits [*batch, vocab]."""
        peak = logits.max(axis=-1, keepdims=True)
        best, sound = lax.argmax(logits, logits.ndim - 1, jnp.int32), jnp.isfinite(peak[..., 0])
        if key is None:
            return jnp.where(sound, best, NO_TOKEN)

        temperature = jnp.asarray(1 if self.temperature is None else self.temperature).astype(logits.dtype)
        sound &= (temperature >= 0) & (temperature < math.inf)
        scaled = (logits - peak) / jnp.where(temperature > 0, temperature, 1)
        if self.top_k is not None:
            scaled, ids = lax.top_k(scaled, min(self.top_k, scaled.shape[-1]))
        if self.top_p is not None:
            top_p = jnp.asarray(self.top_p).astype(logits.dtype)
            sound &= (top_p > 0) & (top_p <= 1)
            scaled = jnp.where(_nucleus(jax.nn.softmax(scaled), top_p) | (top_p == 1), scaled, -jnp.inf)
        if self.min_p is not None:
            min_p = jnp.asarray(self.min_p).astype(logits.dtype)
            sound &= (min_p >= 0) & (min_p <= 1)
            scaled = jnp.where(jnp.exp(scaled) >= min_p, scaled, -jnp.inf)
        drawn = lax.argmax(scaled + jax.random.gumbel(key, scaled.shape, scaled.dtype), scaled.ndim - 1, jnp.int32)
        if self.top_k is not None:
            drawn = jnp.take_along_axis(ids, drawn[..., None], axis=-1)[..., 0]
        return jnp.where(sound, jnp.where(temperature > 0, drawn, best), NO_TOKEN)


def _occurrences(ids: Array, logits: Array) -> Array:
    """[*batch, vocab]: whether each token is among `ids` [*batch, n]."""
    in_each_row = jnp.vectorize(lambda ids: is_among(ids, logits.shape[-1]), signature="(n)->(v)")
    rows = layouts.spec(logits)[:-1]
    return layouts.per_device(in_each_row, (ids,), (rows,), rows)


def _nucleus(shares: Array, mass: Array) -> Array:
    """The fewest likeliest tokens whose shares reach `mass`.

    Sorting a large vocabulary would take longer than the model does. Positive floats are ordered like their bits, so
    the least share that is kept is found from its highest bit down. That of a share up to 1 has 30 bits.
    """
    shares, mass = shares.astype(jnp.float32), mass.astype(jnp.float32)
    bits = lax.bitcast_convert_type(shares, jnp.int32)
    least = _least_bit_by_bit(shares, bits, mass)
    is_tied = bits == least  # Of these, the first that are needed.
    earlier = (jnp.cumsum(is_tied, axis=-1, dtype=jnp.int32) - 1).astype(jnp.float32) * shares
    return (bits > least) | (is_tied & (_sum_from(least + 1, shares, bits) + earlier < mass))


def _sum_from(least: Array, shares: Array, bits: Array) -> Array:
    return jnp.where(bits >= least, shares, 0).sum(axis=-1, keepdims=True)


def _least_bit_by_bit(shares: Array, bits: Array, mass: Array) -> Array:
    """[*batch, 1]: the bits of the greatest share from which on the shares reach `mass`."""

    def refine(turn: Array, least: Array) -> Array:
        trial = least | (jnp.int32(2**29) >> turn)
        return jnp.where(_sum_from(trial, shares, bits) >= mass, trial, least)

    return lax.fori_loop(jnp.int32(0), jnp.int32(30), refine, 0 * bits[..., :1])


def is_among(ids: Array | tuple[int, ...], vocab: int) -> Array:
    """[vocab]: whether each token is one of `ids` [n]. A -1 among them marks none."""
    places = jnp.zeros(vocab, bool).at[jnp.asarray(ids, jnp.int32)]
    return places.set(True, mode="drop", wrap_negative_indices=False)
