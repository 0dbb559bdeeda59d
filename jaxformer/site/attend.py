"""The steps of `Site.project` and `Site.attend`: heads, RoPE, the cache, the mask, score functions and dropout."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks, cpu_tuning, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.inputs import masks, positions
from jaxformer.kernels import dispatch
from jaxformer.kernels.scoring import Scoring, of_keys, of_queries
from jaxformer.site.entries import ROLLING, SHARES, Entries, ring_size
from jaxformer.site.record import Record
from jaxformer.site.relations import Relations, rotation


class Source(NamedTuple):
    """Keys, values and data, each [*batch, S, heads, width]."""

    read: Callable[[str, int | None], Any]  # The first `count` of "k", "v" or "data", or all of them.
    key_shape: tuple[int, ...]  # (heads, width)
    has_values: bool  # Otherwise the keys are the values too.
    new_data: Any  # That of this call's tokens.
    name: str | None  # Under which they are shared.

    def first(self, count: int | None, dtype: Any) -> tuple[Array, Array]:
        k = self.read("k", count).astype(dtype)
        return k, self.read("v", count).astype(dtype) if self.has_values else k

    def all_data(self) -> Any:
        return None if self.new_data is None else self.read("data", None)


def kept(record: Record, k: Array, v: Array | None, data: Any, share: str | None) -> Source:
    """New keys, which follow those in the cache if there is one."""
    new = {name: x for name, x in (("k", k), ("v", v), ("data", data)) if x is not None}
    entries = None if record.is_cross else record.entries
    read = _reader_of(new) if entries is None else _stored(new, entries, record)
    if share is not None:
        _keep_every_token(entries, record)
        record.sent[_name(record, share)] = {name: read(name, None) for name in new}, data
    return Source(read, k.shape[-2:], v is not None, data, share)


def shared(record: Record, share: Any) -> Source:
    """The keys that an earlier call gave under this name."""
    if _name(record, share) not in record.sent:
        raise ValueError(f"{record.who} reads the keys shared as {share!r}, but no earlier site.attend shared them")
    _keep_every_token(None if record.is_cross else record.entries, record)
    arrays, new_data = record.sent[_name(record, share)]
    return Source(_reader_of(arrays), arrays["k"].shape[-2:], "v" in arrays, new_data, share)


def _name(record: Record, share: str) -> str:
    return f"keys of the context {share}" if record.is_cross else f"keys of the tokens {share}"


def _reader_of(arrays: dict[str, Any]) -> Callable[[str, int | None], Any]:
    def read(name: str, count: int | None) -> Any:
        return arrays[name] if count is None else jax.tree.map(lambda x: x[..., :count, :, :], arrays[name])

    return read


def _stored(new: dict[str, Any], entries: Entries, record: Record) -> Callable[[str, int | None], Any]:
    size, window = ring_size(entries.stores), record.cfg.window
    if size is not None and (window is None or window > size or record.cfg.positions == "alibi"):
        entries.refuse(f"it is a rolling cache that keeps only the last {size} tokens of a layer that needs more")
    calls = record.count("attend with a cache")
    suffix = "" if calls == 1 else f"#{calls}"
    for name, x in new.items():
        entries.extend(name + suffix, x, record.who)

    def read(name: str, count: int | None) -> Any:
        return entries.read(name + suffix, entries.placement.keys if count is None else count)

    return read


def _keep_every_token(entries: Entries | None, record: Record) -> None:
    """Layers that share keys may differ in their windows, so none of them rolls."""
    if entries is not None and entries.is_dry_run:
        entries.stores[SHARES] = None
    elif entries is not None and ROLLING in entries.stores:
        entries.refuse(f"{record.who} shares keys, which a layer with a rolling cache cannot do")


def prepare(
    record: Record, q: Any, k: Any, v: Any, *, score: Any, scale: Any, with_rope: bool, data: Any, share: str | None
) -> tuple[Array, Source, Scoring]:
    """The queries, the keys and values that they attend to, and all that lies between Q Kᵀ and the softmax."""
    is_our_mixer = parts.is_plain(record.part) and not parts.is_users(record.part)
    if record.is_cross and is_our_mixer:  # It would take its own tokens for the context's.
        raise TypeError(
            f"{record.who} attends to a layer's own tokens, so it cannot run inside the cross_attention. "
            f"Apply an AttentionParams there"
        )
    relations = _relations(record)
    q, k, v, data = _checked(record, relations, q, k, v, data, share)
    if with_rope and relations.rotation is not None:
        width = int(q.shape[-1] * record.cfg.rope_fraction)
        q, k = rotate(record, q, width), None if k is None else rotate(record, k, width)
    q = record.tap("q", q)
    if k is None:
        source = shared(record, share)
    else:
        without_padding = functools.partial(masks.zero_padding, valid=relations.source_valid)
        k = record.tap("k", k, without_padding)
        v = None if v is None else record.tap("v", v, without_padding)
        source = kept(record, k, v, data, share)
    _check_heads(q, source)
    scoring = _scoring(record, relations, q, source, score)
    q, scoring = _scaled(q, scoring, record.cfg.attention_scale if scale is None else scale)
    return q, source, scoring


def rotate(record: Record, x: Array, width: int) -> Array:
    """RoPE on the first `width` channels of `x` [*batch, length, heads, head_dim]."""
    if width % 2 or not width:
        raise ValueError(
            f"RoPE rotates pairs of channels, so it needs a positive, even number of them, "
            f"but {record.who} asks it to rotate {width} channels of an array of shape {x.shape}"
        )
    waves = None if record.relations is None else record.relations.rotation
    if waves is None or 2 * waves[0].shape[-1] != width:
        waves = rotation(record.positions, width, record.cfg, record.stream)
    return positions.rotate(x, *waves)


def _relations(record: Record) -> Relations:
    relations = record.needed_context().relations if record.is_cross else record.relations
    if relations is not None:
        return relations
    if record.entries is not None and record.is_in_a_layer:
        record.entries.refuse(f"{record.who} attends, and its layer has no entry for keys")
    raise ValueError(
        f"{record.who} calls site.attend, which works only on the tokens of a layer. It cannot be called in "
        f"the embedding, the final norm or the head, or in a part that computes the context's keys or values"
    )


def _checked(record: Record, relations: Relations, q: Any, k: Any, v: Any, data: Any, share: Any) -> Any:
    """The arrays, with zeros at padding. Those of our own parts are finite there already."""
    q = checks.floats("q", q, "length", "heads", "head_dim")
    if q.shape[:-2] != record.shape:
        raise ValueError(
            f"site.attend takes q of shape [*batch, length, heads, head_dim] "
            f"with [*batch, length] = {record.shape}, got {q.shape}"
        )
    if k is None:
        if share is None or v is not None or data is not None:
            raise ValueError("site.attend with k=None reads shared keys: give share=, and neither v nor data")
        return record.clear(q), None, None, None

    k = checks.floats("k", k, "length", "heads", "head_dim").astype(q.dtype)
    v = None if v is None else checks.floats("v", v, "length", "heads", "head_dim").astype(q.dtype)
    if k.shape[:-2] != relations.source_shape or (v is not None and v.shape[:-1] != k.shape[:-1]):
        raise ValueError(
            f"site.attend takes k and v of shape [*batch, length, kv_heads, width] with the same kv_heads, and with "
            f"[*batch, length] = {relations.source_shape}; got k {k.shape} and v {None if v is None else v.shape}"
        )
    if data is not None:
        data = _checked_data(record, data, q.shape[-2])
    if not parts.is_plain(record.part):
        return q, k, v, data
    k, v = jax.tree.map(lambda x: masks.zero_padding(x, relations.source_valid), (k, v))
    return record.clear(q), k, v, data


def _checked_data(record: Record, data: Any, heads: int) -> Any:
    """Each array as [*batch, length, heads or 1, 1], the shape of keys that are one channel wide."""
    if record.is_cross:
        raise ValueError("data= describes tokens that are both queries and keys, so cross-attention cannot take it")

    def checked(x: Any) -> Array:
        x = jnp.asarray(x)
        if x.shape not in ((*record.shape, heads), (*record.shape, 1)):
            raise ValueError(
                f"data= takes arrays [*batch, length, heads or 1] = {(*record.shape, heads)}, got {x.shape}"
            )
        return record.clear(widened(x))[..., None]

    return jax.tree.map(checked, data)


def _check_heads(q: Array, source: Source) -> None:
    heads, width = source.key_shape
    if q.shape[-1] != width or q.shape[-2] % heads:
        raise ValueError(
            f"k must have the head_dim of q, and a number of heads that divides the number in q; "
            f"got q of shape {q.shape}, and k with {heads} heads of width {width}"
        )
    if any(x.shape[-2] not in (1, q.shape[-2]) for x in jax.tree.leaves(source.new_data)):
        raise ValueError(
            f"q has {q.shape[-2]} heads, but the data= that was shared with the keys has another number. "
            f"Give that data one head, or as many as q has"
        )


def _scoring(record: Record, relations: Relations, q: Array, source: Source, score: Any) -> Scoring:
    heads = q.shape[-2]
    if heads != record.cfg.num_heads:
        relations = relations.for_heads(heads, q)
    named = {"the stack's score": relations.shared_score, f"the score in {record.path!r}": score}
    named = {name: fn for name, fn in named.items() if fn is not None}
    if not named:
        if source.new_data is not None and source.name is None:
            raise ValueError("nothing reads data=: pass a score= function that uses at.query_data or at.key_data")
        return relations.scoring
    query_data = jax.tree.map(lambda x: x.swapaxes(-2, -3), source.new_data)
    key_data = jax.tree.map(lambda x: jnp.moveaxis(x, -3, -1), source.all_data())
    scoring = relations.scoring.with_scores(named, relations.at(q.shape[:-3], heads), q.dtype, query_data, key_data)
    return scoring.replace(query_valid=None if record.mask.valid is None else of_queries(record.mask.valid))


def _scaled(q: Array, scoring: Scoring, scale: Any) -> tuple[Array, Scoring]:
    if scale is None:
        return q, scoring.replace(scale=q.shape[-1] ** -0.5)
    if isinstance(scale, numbers.Real):
        return q, scoring.replace(scale=checks.number("scale", scale, least=-math.inf))
    if jnp.ndim(scale):
        raise ValueError(f"scale must be a scalar, got shape {jnp.shape(scale)}")
    gain = jnp.asarray(scale).astype(at_least_float32(q.dtype))  # It may be learned, and kernels want a static scale.
    return (widened(q) * gain).astype(q.dtype), scoring.replace(scale=1.0)


def dropout_key(record: Record) -> Array | None:
    """Each call drops weights of its own."""
    earlier_calls = record.count(f"attend in {record.path}") - 1
    if record.key is None or not earlier_calls:
        return record.dropout_key
    return jax.random.fold_in(record.key_for("site"), earlier_calls)  # type: ignore[arg-type]


def over_filled_slots(
    record: Record, q: Array, source: Source, scoring: Scoring, key: Array | None, with_logsumexp: bool
) -> Sequence[Array]:
    def over_first(count: int) -> Sequence[Array]:
        def cut(x: Array) -> Array:
            return x if x.shape[q.ndim - 1] == 1 else jax.lax.slice_in_dim(x, 0, count, axis=q.ndim - 1)

        k, v = source.first(count, q.dtype)
        return dispatch.run_backend(q, k, v, jax.tree.map(cut, scoring), key, record.cfg.backend, with_logsumexp)

    assert record.entries is not None
    return cpu_tuning.over_filled_slots(over_first, record.entries.placement.keys, record.entries.placement.filled)


def in_full_view(q: Array, k: Array, v: Array, scoring: Scoring, key: Any, record: Record) -> Sequence[Array]:
    """Dense attention, whose scores and weights `trace` can see."""
    if callable(record.cfg.backend):
        raise ValueError(
            "tracing 'scores' or 'pattern' runs dense attention, which would replace the function in cfg.backend. "
            "To trace them, use cfg.replace(backend='dense')"
        )
    valid, is_square = record.mask.valid, not (scoring.cached or record.is_cross)

    def without_padding(x: Array, fill: float) -> Array:
        if valid is None:
            return x
        return jnp.where(of_queries(valid) & of_keys(valid) if is_square else of_queries(valid), x, fill)

    def see_scores(scores: Array) -> Array:  # An edit cannot bring back a hidden key.
        hidden = scores == -jnp.inf
        return record.tap("scores", scores, lambda new: without_padding(jnp.where(hidden, -jnp.inf, new), -jnp.inf))

    def see_pattern(weights: Array) -> Array:
        return record.tap("pattern", weights, lambda weights: without_padding(weights, 0))

    return dispatch.run_dense_through(see_scores, see_pattern, q, k, v, scoring, key)


def project(site: Any, attention: Any, h: Array) -> tuple[Array, Any, Any]:
    if not (parts.is_part(attention) and hasattr(attention, "query_norm")):
        raise TypeError(f"site.project takes an AttentionParams, got {type(attention).__name__}")
    record = site._record
    if record.slot_of(attention).is_cross and not record.is_cross:
        raise ValueError(
            f"{record.who} projects a block's cross_attention from outside that slot, where site.attend is "
            f"self-attention. Run it with site.apply, or put your part in the slot"
        )
    q = _in_heads(site, "query", attention.query, attention.query_norm, h, record.cfg.num_heads)
    if attention.key is None and attention.value is None and parts.is_users(record.part):
        return q, None, None
    if not record.is_cross:
        return q, *keys_and_values(site, attention, h)

    context, entries = record.needed_context(), record.entries
    is_in_the_slot = record.path == "cross_attention" and record.part is attention and not parts.is_users(attention)
    if is_in_the_slot and entries is not None and "context_k" in entries.stores:  # `cache_context` has made them.
        return q, entries.read("context_k").astype(h.dtype), entries.read("context_v").astype(h.dtype)
    return q, *keys_and_values(type(site)(record.over_context()), attention, context.states)


def keys_and_values(site: Any, attention: Any, h: Array) -> tuple[Array, Array]:
    k = _in_heads(site, "key", attention.key, attention.key_norm, h, site.cfg.kv_heads)
    v = _in_heads(site, "value", attention.value, None, h, site.cfg.kv_heads)
    return k, v


def _in_heads(site: Any, name: str, projection: Any, norm: Any, h: Array, heads: int) -> Array:
    """[*batch, length, heads, head_dim]"""
    if projection is None:
        raise TypeError(f"the {name} projection in {site._record.path!r} must be a Linear, got None")
    y, width = site.apply(projection, h), site.cfg.head_size
    if y.shape[-1] != heads * width:
        raise ValueError(
            f"the {name} projection gives {y.shape[-1]} features, "
            f"but cfg expects {heads} heads of {width} features each"
        )
    shape = (*y.shape[:-1], heads, width)
    scale = None if parts.is_users(norm) else getattr(norm, "scale", None)
    if scale is not None and jnp.shape(scale) == y.shape[-1:]:  # The norm spans all the heads.
        return site.apply(norm, y).reshape(shape)
    return site.apply(norm, y.reshape(shape))
