"""What travels down with the activations: a call's keywords, checked once, and the place that they have reached."""

import collections
import contextlib
import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks, layouts
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.positions import read_positions
from jaxformer.inputs.taps import EVERY_PART, NAMES, Taps
from jaxformer.site.entries import Entries
from jaxformer.site.relations import Relations, for_cross_attention
from jaxformer.site.slots import Slot, slots_of

NOTHING_READS_CONTEXT = "nothing here reads context=: make the params with cfg.cross_attention=True or cfg.encoder"


class Context(NamedTuple):
    """What cross-attention attends to."""

    states: Array  # [*batch, S, width], with zeros at padding.
    mask: Mask
    relations: Relations | None = None  # Inside a layer.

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
        return cls(masks.zero_padding(states, mask.valid), mask)


@dataclasses.dataclass(frozen=True)
class Record:
    """The private side of a `Site`."""

    # The call.
    cfg: Config  # Inside a layer, that layer's.
    shape: tuple[int, ...]  # Of the tokens: (*batch, length).
    mask: Mask  # As `masks.read` gives it.
    positions: Any
    positions_are_counted: bool  # Each is the number of earlier real tokens in its sequence.
    bias: Any = None
    cond: Any = None
    context: Context | None = None
    token_types: Any = None
    token_ids: Any = None  # If the model's input was ids.
    real_frames: Any = None  # The mask of audio features, where it has an entry for each frame.
    embedding: Any = None  # The model's, since a head may be tied to its table.
    context_readers: set[str] = dataclasses.field(default_factory=set)  # Their paths, in any layer.

    # The layer, or all that lies outside the layers. The last five fill up as its parts run.
    layer: Any = 0
    is_in_a_layer: bool = False
    stream: Any = None  # The type of its input, which says how the tokens lie on a mesh.
    relations: Relations | None = None  # For self-attention.
    taps: Taps = dataclasses.field(default_factory=Taps)
    entries: Entries | None = None  # Under a cache.
    sent: dict[str, Any] = dataclasses.field(default_factory=dict)
    uses: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # See `count`.
    open_scans: list[str] = dataclasses.field(default_factory=list)  # The paths of parts whose step is running.

    # The part.
    part: Any = None
    path: str = ""  # From the layer or the model down to the part. No two calls in one layer have the same.
    has_tokens: bool = True  # Its input is known to be the call's tokens.
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Why it may not call these methods.
    is_cross: bool = False  # In a block's cross-attention.
    is_over_context: bool = False  # It makes cross-attention's keys or values, so its tokens are the context's.
    key: Array | None = None  # Parts inherit it, and tell their keys apart by their paths.
    owns_key: bool = False  # It was made for this part, whose dropout may use it as it is.
    slot_keys: Mapping[str, Array | None] | None = None  # A block makes one for each of its slots.

    @classmethod
    def open(
        cls, cfg: Config, shape: tuple[int, ...], keywords: Keywords, taps: Taps | None = None,
        entries: Entries | None = None,
    ) -> Self:  # fmt: skip
        """The record of a public function's call on tokens of `shape`."""
        mask = masks.read(keywords.get("mask"), shape)
        positions = keywords.get("positions", None if entries is None else entries.placement.numbers)
        return cls(
            cfg,
            shape,
            mask,
            positions=read_positions(positions, mask, shape) if shape else jnp.int32(0),
            positions_are_counted="positions" not in keywords,
            bias=keywords.get("bias"),
            entries=entries,
            cond=keywords.get("cond"),
            context=Context.read(keywords, shape[:-1]),
            token_types=keywords.get("token_types"),
            taps=taps or Taps(),
            key=keywords.get("key"),
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def for_layers(self, x: Array, cfg: Config, relations: Relations | None) -> Self:
        """The record that the layers of one kind share."""
        context = self.context
        if context is not None:
            queries = Mask(self.mask.valid, self.mask.segments)  # Its pairs and rule are for self-attention.
            shape = context.states.shape[:-1]
            to_context = for_cross_attention(x, queries, self.positions, shape, context.mask, None, cfg)
            context = Context(context.states.astype(x.dtype), context.mask, to_context)
        return self.replace(cfg=cfg, relations=relations, context=context)

    def for_one_layer(self, sent: dict[str, Any]) -> Self:
        return self.replace(is_in_a_layer=True, taps=self.taps.for_layer(), sent=dict(sent), uses=collections.Counter())

    def needed_context(self) -> Context:
        if self.context is None:
            raise ValueError(
                "these params have cross_attention, so the call needs context=, such as what encode_source gives. "
                "To decode, put it in the cache with cache_context"
            )
        self.context_readers.add(self.path)
        return self.context

    def refuse_unread_context(self) -> None:
        """Call it once the layers have run."""
        is_dry_run = self.entries is not None and self.entries.is_dry_run
        if self.context is not None and not (self.context_readers or is_dry_run):
            raise ValueError(NOTHING_READS_CONTEXT)

    def over_context(self) -> Self:
        """This record for the context's tokens, from which cross-attention makes its keys and values."""
        states, mask, _ = self.needed_context()
        shape = states.shape[:-1]
        return self.replace(
            shape=shape,
            mask=mask,
            positions=masks.count_positions(mask, shape),
            positions_are_counted=True,
            stream=jax.typeof(states),
            is_in_a_layer=False,
            is_over_context=True,
            has_tokens=True,
            refusals=dict.fromkeys(
                ["send", "receive"], "it computes the context's keys or values, which are cached only once"
            ),
            relations=None,
            entries=None,
            is_cross=False,
        )

    def holding(self, slot: Slot, h: Array) -> Self:
        """A record from which to run a part that has no part above it, such as a layer or the embedding, on `h`."""
        return self.replace(part=slot, path="", slot_keys={slot.name: self.key}, stream=jax.typeof(h))

    def inside(self, slot: Slot) -> Self:
        """The record of one call of the part in one of this part's slots."""
        return self.replace(
            part=slot.part,
            path=self.numbered(f"{self.path}.{slot.name}".strip(".")),
            is_cross=self.is_cross or slot.is_cross,
            key=self.key if self.slot_keys is None else self.slot_keys[slot.name],
            owns_key=self.slot_keys is not None,
            slot_keys=None,
        )

    def slot_of(self, part: Any) -> Slot:
        """Where the running part holds `part`. One that it has made on the spot goes by the name of its class."""
        if isinstance(self.part, Slot):
            return self.part
        held = (slot for slot in slots_of(self.part) if slot.part is part)
        return next(held, Slot(type(part).__name__, part))

    @property
    def who(self) -> str:
        """The running part, for an error."""
        return f"the {type(self.part).__name__} in {self.path or 'blocks'!r}"

    def count(self, name: str) -> int:
        """Note a use of `name` in this layer, and return how many there have been."""
        self.uses[name] += 1
        return self.uses[name]

    def numbered(self, name: str) -> str:
        """`name` at its first use in this layer, and then `name#2`, `name#3` and so on."""
        count = self.count(name)
        return name if count == 1 else f"{name}#{count}"

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Round the step of a scan, which sees one token of one row, and out of which no value may leak."""
        self.open_scans.append(self.path)
        try:
            yield
        finally:
            self.open_scans.pop()

    def opened(self, method: str) -> Self:
        """The record for a method of the site, if the running part may call it. All but `apply` take tokens."""
        if method in self.refusals:
            raise ValueError(f"{self.who} cannot call site.{method}: {self.refusals[method]}")
        if self.open_scans and method != "receive":
            raise ValueError(
                f"{self.who} calls site.{method} inside the step of site.scan, which sees one token of one row. "
                f"Call it before or after the scan. In the step, apply a Linear with jaxformer.linear"
            )
        return self if self.has_tokens or method == "apply" else self.replace(has_tokens=True)

    def key_for(self, purpose: str) -> Array | None:
        if self.key is None:
            return None
        return jax.random.fold_in(self.key, zlib.crc32(f"{purpose} {self.path}".encode()) >> 1)

    @property
    def dropout_key(self) -> Array | None:
        return self.key if self.owns_key else self.key_for("dropout")

    @property
    def row_layout(self) -> tuple[Any, ...]:
        """The mesh axes that each batch axis is split over."""
        return layouts.spec(self.stream)[: len(self.shape) - 1]

    def earlier_tokens(self) -> Array:
        """How many real tokens come before each one in its sequence, those in the cache too."""
        if self.positions_are_counted:
            return self.positions
        return masks.count_positions(self.mask, self.shape) if self.entries is None else self.entries.placement.numbers

    def clear(self, x: Array) -> Array:
        """`x` [*batch, length, …] with zeros at padded tokens, if it is known to be of the call's tokens."""
        return masks.zero_padding(x, self.mask.valid) if self.has_tokens else x

    def note(self, moment: str, value: Any) -> None:
        """Show `check` a value that the running part has computed."""
        if EVERY_PART in self.taps.capture and not (self.is_over_context or isinstance(self.part, Slot)):
            for index, x in enumerate(jax.tree.leaves(value)):
                if x.shape[: len(self.shape)] == self.shape:
                    self.taps.note(self.path, f"{moment} {index}", x)

    def _tap_name(self, name: str) -> str:
        return f"cross_{name}" if self.is_cross and name in NAMES else name

    def offers(self, name: str) -> bool:
        """Tell `trace` of a value that could be shown here. Returns whether it is wanted."""
        self.taps.offered.add(self._tap_name(name))
        return self.taps.wants(self._tap_name(name))

    def tap(self, name: str, value: Any, tidy: Any = None) -> Any:
        """Show `value` to `trace`, and go on with what it returns. Our own names get zeros at padding, or `tidy`."""
        if not self.offers(name):
            return value
        name, value = self._tap_name(name), jax.tree.map(jnp.asarray, value)
        names = name, f"{name}#{self.count(f'tap {name}')}"
        self.taps.offered.update(names)
        for asked in names:
            value = self.taps.edited(asked, value, jnp.asarray(self.layer, jnp.int32))
        if name in NAMES and tidy is not None:
            value = tidy(value)
        elif name in NAMES and value.shape[: len(self.shape)] == self.shape:
            value = masks.zero_padding(value, self.mask.valid)
        for asked in names:
            self.taps.keep(asked, value)
        return value
