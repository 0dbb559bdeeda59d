"""The private side of a `Site`: where one call of a part stands, in which layer of which call."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import layouts
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.taps import EVERY_PART, NAMES, Taps
from jaxformer.site import slots
from jaxformer.site.call import Call, Context, Layer, finite_at_padding
from jaxformer.site.dropout import Keys
from jaxformer.site.entries import Entries
from jaxformer.site.relations import Relations, for_cross_attention, with_rope
from jaxformer.site.slots import Slot

_WITHOUT_TOKENS = dict.fromkeys(
    ["previous", "scan", "associative_scan", "linear_attention", "map_queries", "get_state", "set_state"],
    "its input has no axis for the tokens, as after a head has pooled them",
)
_LEAKS = "leaks past a bias"  # Among what is sent, which is the one way out of a layer.


@dataclasses.dataclass
class Bias:
    """A `bias=` on its way from `site.apply` to the attention that reads it."""

    value: Array
    is_for_context: bool
    was_read: bool = False
    meets_recurrence: bool = False  # One that cannot follow it, and for which it is meant too.


@dataclasses.dataclass
class Scope:
    """With no part, it is that of the public function, from which a layer, the embedding or the head is run."""

    call: Call
    layer: Layer
    keys: Keys
    part: Any = None
    path: str = ""  # From the layer or the model down to the part. No two calls in one layer have the same.
    is_cross: bool = False  # In a block's cross-attention.
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Why it may not call these methods.
    has_tokens: bool = False  # Its input is known to be the call's tokens, or it has mixed them.
    has_read_context: bool = False
    biases: tuple[Bias, ...] = ()  # Those that the parts above it gave to `site.apply`.

    @classmethod
    def open(
        cls, cfg: Config, shape: tuple[int, ...], keywords: Keywords, taps: Taps | None = None,
        entries: Entries | None = None,
    ) -> Self:  # fmt: skip
        """For a public function's call on tokens of `shape`."""
        layer = Layer(cfg, taps=taps or Taps(), entries=entries)
        return cls(Call.read(cfg, shape, keywords, entries), layer, Keys(keywords.get("key")))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_call(self, **changes: Any) -> Self:
        return self.replace(call=self.call.replace(**changes))

    def with_key(self, key: Array | None) -> Self:
        return self.replace(keys=Keys(key))

    def with_layer(self, **changes: Any) -> Self:
        return self.replace(layer=self.layer.replace(**changes))

    def inside(self, slot: Slot, h: Array) -> "Scope":
        """The scope of one call, on `h`, of the part in one of this part's slots."""
        path = self.layer.numbered(f"{self.path}.{slot.name}".strip("."))
        keys, refusals = Keys(self.keys.inherited, path, is_own=self.part is None), self.refusals
        has_tokens = slot.has_tokens or slots.is_block(slot.part)
        if slots.is_block(self.part):
            keys = self.keys.for_slot_of_block(slot.name, path)
            has_tokens |= slot.axes == ("embed",) and slot.name.startswith(("attention", "cross_attention", "ffn"))
        if jnp.issubdtype(h.dtype, jnp.floating) and h.ndim <= len(self.call.shape):
            refusals = {**refusals, **_WITHOUT_TOKENS}
        is_cross = self.is_cross or slot.is_cross
        scope = Scope(self.call, self.layer, keys, slot.part, path, is_cross, refusals, has_tokens, biases=self.biases)
        if has_tokens and h.shape[:-1] != self.call.shape:
            raise ValueError(
                f"{scope.who} runs on this call's tokens, so its input must be [*batch, length, features] "
                f"with [*batch, length] = {self.call.shape}, got {h.shape}"
            )
        return scope

    def for_layers(self, x: Array, cfg: Config, relations: Relations | None) -> Self:
        """The scope that the layers of one kind share."""
        call, to_context = self.call, None
        if call.context is not None:
            states, mask = call.context
            # Its pairs and rule are for self-attention. A cached context serves every sequence of its row.
            queries = Mask(call.mask.valid, call.mask.segments if self.layer.entries is None else None)
            to_context = for_cross_attention(x, queries, call.positions, states.shape[:-1], mask, None, cfg)
            call = call.replace(context=Context(states.astype(x.dtype), mask))
        relations = None if relations is None else with_rope(relations, cfg, x, call.coordinates)
        return self.replace(call=call).with_layer(cfg=cfg, relations=relations, cross_relations=to_context)

    def over_context(self) -> Self:
        """This scope for the context's tokens, from which cross-attention makes its keys and values."""
        states, mask = self.call.needed_context()
        keywords = {"mask": Mask(mask.valid, mask.segments)}
        own = Call.read(self.layer.cfg, states.shape[:-1], keywords)
        call = self.call.replace(
            shape=own.shape, mask=mask, positions=own.positions, coordinates=own.coordinates,
            positions_are_counted=True, keywords={},
        )  # fmt: skip
        taps = dataclasses.replace(self.layer.taps, capture=tuple(set(self.layer.taps.capture) - {EVERY_PART}))
        layer = self.layer.replace(stream=jax.typeof(states), relations=None, entries=None, taps=taps)
        why = "it computes the context's keys or values, which are cached only once"
        return self.replace(call=call, layer=layer, is_cross=False, refusals={"send": why, "receive": why})

    @property
    def who(self) -> str:
        """The running part, for an error."""
        return f"the {type(self.part).__name__} in {self.path or 'blocks'!r}"

    @contextlib.contextmanager
    def closed(self, method: str) -> Iterator[None]:
        """Round a function that was given to this method. It sees one token of one row, and no value may leak out."""
        self.layer.open_loops.append(method)
        try:
            with entry.apart():
                yield
        finally:
            self.layer.open_loops.pop()

    def for_a_trial(self, part: Any, sent: dict[str, Any]) -> Self:
        """A copy in which to trace `part` and throw the result away. Make it inside that trace."""
        layer, entries = self.layer, self.layer.entries
        if entries is not None:
            entries = Entries(
                entries.stores, entries.placement, entries.row,
                is_dry_run=entries.is_dry_run, is_of_a_layer=entries.is_of_a_layer,
            )  # fmt: skip
        layer = layer.replace(taps=layer.taps.for_layer(), entries=entries, sent=dict(sent), uses=layer.uses.copy())
        return self.replace(part=part, layer=layer, keys=dataclasses.replace(self.keys))

    def opened(self, method: str) -> Self:
        """This scope for a method of the site, if the running part may call it."""
        if method in self.refusals:
            raise ValueError(f"{self.who} cannot call site.{method}: {self.refusals[method]}")
        # The others run in a `shard_map`, which must be given every array that they read.
        may_read = method in ("receive", "cond") and self.layer.open_loops[-1:] == ["site.scan"]
        if self.layer.open_loops and not may_read:
            raise ValueError(
                f"{self.who} uses site.{method} inside the function that it gave to {self.layer.open_loops[-1]}, "
                f"which sees one token of one row. Use it before or after. In that function, call a Linear directly"
            )
        return self

    @property
    def row_layout(self) -> tuple[Any, ...]:
        """The mesh axes that each batch axis is split over."""
        return layouts.spec(self.layer.stream)[: len(self.call.shape) - 1]

    @property
    def token_layout(self) -> tuple[Any, ...]:
        """The same for [*batch, length]."""
        return layouts.spec(self.layer.stream)[: len(self.call.shape)]

    def per_token(self, method: str, x: Any) -> Array:
        """An argument of this method of the site, which must be [*batch, length, …]."""
        x, shape = jnp.asarray(x), self.call.shape
        if not shape or x.shape[: len(shape)] != shape:
            raise ValueError(f"{method} takes arrays whose shapes start with [*batch, length] = {shape}, got {x.shape}")
        return x

    def earlier_tokens(self) -> Array:
        """How many real tokens come before each one in its sequence, those in the cache too."""
        call, entries = self.call, self.layer.entries
        if call.positions_are_counted:
            return call.positions
        return masks.count_positions(call.mask, call.shape) if entries is None else entries.placement.numbers

    def poison_leaks(self, bias: Array, out: Array) -> Array:
        """`out` with NaN in each row where a recurrence has read what a part's `bias` hides. See `refuse_leaks`."""
        leaks = masks.hides_earlier_tokens(bias, self.call.mask, out)
        self.layer.sent[_LEAKS] = leaks.any() | self.layer.sent.get(_LEAKS, False)
        return masks.poison(out, leaks)

    def refuse_leaks(self) -> None:
        """Call it once the layers have run, outside them."""
        if _LEAKS in self.layer.sent:
            entry.fail_if(
                self.layer.sent[_LEAKS],
                "a part gives site.apply a bias that hides earlier tokens, but what it applies has a recurrence or a "
                "convolution, which reads them anyway. Give the bias only to the attention, or say that it is meant "
                "for attention alone with Mask(attention_only=True)",
            )

    def with_harmless_padding(self, x: Array) -> Array:
        """Zeros at padding. Where `x` may only look like the tokens, finite numbers are left as they are."""
        if self.call.mask.valid is None or not self.call.is_per_token(x):
            return x
        if self.has_tokens:
            return self.call.clear(x)
        return finite_at_padding(x, self.call.mask.valid, self.call.shape)

    def note(self, moment: str, value: Any) -> None:
        """Show `check` a value that the running part has computed."""
        if EVERY_PART in self.layer.taps.capture and self.part is not None:
            for index, x in enumerate(jax.tree.leaves(value)):
                if x.shape[: len(self.call.shape)] == self.call.shape:
                    self.layer.taps.note(self.path, f"{moment} {index}", x)

    def probe(self, side: str, x: Array) -> Array:
        """Let `check` see the gradient of the running part's "input" or "output"."""
        taps = self.layer.taps
        if EVERY_PART not in taps.edit or not self.call.is_per_token(x) or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        taps.offered.add(EVERY_PART)
        return taps.edit[EVERY_PART]((self.path, side, x), jnp.asarray(self.layer.index, jnp.int32))

    def _tap_name(self, name: str) -> str:
        return f"cross_{name}" if self.is_cross and name in NAMES else name

    def offers(self, name: str) -> bool:
        """Tell `trace` of a value that could be shown here. Returns whether it is wanted."""
        self.layer.taps.offered.add(self._tap_name(name))
        return self.layer.taps.wants(self._tap_name(name))

    def tap(self, name: str, value: Any, tidy: Any = None) -> Any:
        """Show `value` to `trace`, and go on with what it returns. Our own names get zeros at padding, or `tidy`."""
        if not self.offers(name):
            return value
        taps, name, value = self.layer.taps, self._tap_name(name), jax.tree.map(jnp.asarray, value)
        names = name, f"{name}#{self.layer.count(f'tap {name}')}"
        taps.offered.update(names)
        for asked in names:
            value = taps.edited(asked, value, jnp.asarray(self.layer.index, jnp.int32))
        if name in NAMES and tidy is not None:
            value = tidy(value)
        elif name in NAMES and value.shape[: len(self.call.shape)] == self.call.shape:
            value = self.call.clear(value)
        for asked in names:
            taps.keep(asked, value)
        return value
