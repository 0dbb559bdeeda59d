"""What all the parts of one call share: its inputs, and what each layer collects."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks, parts
from jaxformer._core.dtypes import is_float
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.positions import by_axis, read_positions
from jaxformer.inputs.taps import Taps
from jaxformer.inputs.unread import OF_LAYERS, Reads
from jaxformer.site.entries import Entries
from jaxformer.site.relations import Relations


class Context(NamedTuple):
    """What cross-attention attends to."""

    states: Array  # [*batch, S, width], with zeros at padding.
    mask: Mask

    @classmethod
    def read(cls, keywords: Keywords, batch: tuple[int, ...]) -> Self | None:
        if "context" not in keywords:
            if "context_mask" in keywords:
                raise ValueError("context_mask was given without context")
            return None
        states = checks.floats("context", keywords["context"], "S", "d_context")
        if states.shape[:-2] != batch:
            raise ValueError(f"context must have the batch axes of x, {batch}; got shape {states.shape}")
        mask = masks.read(keywords.get("context_mask"), states.shape[:-1], "context_mask")
        states = masks.poison_if_faulty(states, keywords.get("context_mask"), len(batch))
        if mask.segments is not None:
            is_ambiguous = masks.has_split_sequence(mask)
            entry.fail_if(
                is_ambiguous.any(),
                "an id comes back after a different one in context_mask.segments, so a token with that id would attend "
                "to two sequences. Number the sequences 0, 1, 2, …",
            )
            states = masks.poison(states, is_ambiguous)
        return cls(masks.zero_padding(states, mask.valid), mask)


def finite_at_padding(x: Any, valid: Array | None, shape: tuple[int, ...]) -> Any:
    """`x` with zeros for NaN and infinity at padding, if it looks like [*batch, length, …] for tokens of `shape`."""
    if valid is None or not is_float(x) or x.shape[: len(shape)] != shape:
        return x
    is_harmless = ~jnp.isnan(x) if x.shape == shape else jnp.isfinite(x)  # It may be a vector for each row, with -inf.
    return jnp.where(is_harmless, x, masks.zero_padding(x, valid))


@dataclasses.dataclass(frozen=True)
class Call:
    """The inputs of a public function's call, checked once."""

    shape: tuple[int, ...]  # Of the tokens: (*batch, length).
    mask: Mask  # As `masks.read` gives it.
    positions: Any  # [*batch, length]
    coordinates: Any  # [*batch, length, axes], for RoPE. Without `cfg.rope_axes`, the one axis is `positions`.
    positions_are_counted: bool  # Whether each is the number of earlier real tokens in its sequence.
    cond: Any
    keywords: Keywords  # As they were given.
    context: Context | None
    reads: Reads
    tokens: Any = None  # The ids, if the model's input was ids.
    embedding: Any = None  # The model's, since a head may be tied to its table.
    input_valid: Any = None  # The `valid` that was given, if it describes the embedding's input and not its tokens.

    @classmethod
    def read(cls, cfg: Config, shape: tuple[int, ...], keywords: Keywords, entries: Entries | None = None) -> Self:
        mask, given, axes = masks.read(keywords.get("mask"), shape), keywords.get("positions"), cfg.rope_axes
        are_counted = given is None or axes is not None
        positions = (None if entries is None else entries.placement.numbers) if are_counted else given
        positions = read_positions(positions, mask, shape) if shape else jnp.int32(0)
        on_each_axis = [positions] * len(axes or [None])
        if given is not None and axes is not None:
            on_each_axis = [read_positions(x, mask, shape) for x in by_axis(given, shape, len(axes))]
        cond = jax.tree.map(lambda x: finite_at_padding(x, mask.valid, shape), keywords.get("cond"))
        context = Context.read(keywords, shape[:-1])
        return cls(shape, mask, positions, jnp.stack(on_each_axis, -1), are_counted, cond, keywords, context, Reads())

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def needed_context(self) -> Context:
        if self.context is None:
            raise ValueError(
                "these params have cross_attention, so the call needs context=, such as what encode_source gives. "
                "To decode, put it in the cache with cache_context"
            )
        self.reads.names.add("context")
        return self.context

    def refuse_unread(self, params: Any, layers: Sequence[Config] = ()) -> None:
        """Once `params` have run, raise for a keyword, or a setting of these layers, that nothing has read."""
        if parts.any_users_part_asks_for_site(params):
            self.reads.names.update(["cond", "positions"])
        if not layers and "recurrence" in self.reads.names:  # One layer of a hybrid, whose others may attend.
            self.reads.names.update(["positions", "bias", "mask.pairs", "mask.rule", "mask.bidirectional"])
        of_mask = [name for name in ("pairs", "rule", "bidirectional") if getattr(self.mask, name) is not None]
        given = [name for name, value in self.keywords.items() if value is not None]
        self.reads.refuse_keywords([*given, *(f"mask.{name}" for name in of_mask), *["context"] * bool(self.context)])
        if "recurrence" not in self.reads.names:  # Then causal=False is true of the model, even with no attention.
            self.reads.names.add("causal")
        if not parts.users_parts(params):
            self.reads.refuse_settings(layers, OF_LAYERS)

    def poison_faulty_rows(self, y: Array) -> Array:
        """The output, with NaN in each row whose mask is wrong, or where a recurrence has read what the bias hides."""
        for mask in (self.keywords.get("mask"), Mask(self.input_valid)):
            y = masks.poison_if_faulty(y, mask, len(self.shape) - 1)
        if "bias" not in self.keywords or "recurrence" not in self.reads.names or self.mask.attention_only:
            return y
        leaks = masks.hides_earlier_tokens(jnp.asarray(self.keywords["bias"]), self.mask, y)
        entry.fail_if(
            leaks.any(),
            "bias hides earlier tokens, but this model has a recurrence or a convolution, which reads them anyway. "
            "To keep packed sequences apart, give Mask(segments=ids), and for padding Mask(valid=real). If the bias is "
            "meant for attention alone, say so with Mask(attention_only=True)",
        )
        return masks.poison(y, leaks)

    def is_per_token(self, x: Array) -> bool:
        """Whether `x` has the shape [*batch, length, features…]."""
        return x.ndim > len(self.shape) and x.shape[: len(self.shape)] == self.shape

    def clear(self, x: Array) -> Array:
        """`x` [*batch, length, …] with zeros at padded tokens."""
        return masks.zero_padding(x, self.mask.valid)


@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer during one call, or all that lies outside the layers. Its last five fields fill up as its parts run.

    A layer's are made and drained inside the function that is checkpointed or scanned, so that no tracer leaks.
    """

    cfg: Config
    index: Any = 0
    stream: Any = None  # The type of its input, which says how the tokens lie on a mesh.
    relations: Relations | None = None  # For self-attention.
    cross_relations: Relations | None = None
    taps: Taps = dataclasses.field(default_factory=Taps)
    entries: Entries | None = None  # Under a cache.
    sent: dict[str, Any] = dataclasses.field(default_factory=dict)
    uses: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    open_loops: list[str] = dataclasses.field(default_factory=list)  # The methods whose function is running.

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def count(self, name: str) -> int:
        """Note a use of `name` in this layer, and return how many there have been."""
        self.uses[name] += 1
        return self.uses[name]

    def numbered(self, name: str) -> str:
        """`name` at its first use in this layer, and then `name#2`, `name#3` and so on."""
        count = self.count(name)
        return name if count == 1 else f"{name}#{count}"
