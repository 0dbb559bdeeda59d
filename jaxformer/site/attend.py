"""The steps of `Site.project` and `Site.attend`: heads, RoPE, the cache, the mask, score functions and dropout."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core import checks, cpu_tuning, layouts, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.inputs import masks, positions
from jaxformer.kernels import dispatch
from jaxformer.kernels.scoring import Scoring, of_keys, of_queries
from jaxformer.site import slots
from jaxformer.site.relations import Relations, rotation, without_unread_bias
from jaxformer.site.scope import Scope

Apply = Callable[[Scope, Any, Array], Array]  # `site.apply`, for the site of this scope.


class UndecodableError(ValueError):
    """The model is sound, but has no way to run from a cache."""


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


def kept(scope: Scope, k: Array, v: Array | None, data: Any, share: str | None) -> Source:
    """New keys, which follow those in the cache if there is one."""
    new = {name: x for name, x in (("k", k), ("v", v), ("data", data)) if x is not None}
    entries = None if scope.is_cross else scope.layer.entries
    read = _reader_of(new)
    if entries is not None:
        read = entries.add_keys(
            new, scope.layer.cfg, scope.layer.numbered("call with keys").removeprefix("call with keys"), scope.who
        )
    if share is not None:
        if entries is not None:
            entries.share_keys(scope.who)
        scope.layer.sent[_name(scope, share)] = {name: read(name, None) for name in new}, data
    return Source(read, k.shape[-2:], v is not None, data, share)


def shared(scope: Scope, share: Any) -> Source:
    """The keys that an earlier call gave under this name."""
    if _name(scope, share) not in scope.layer.sent:
        raise ValueError(f"{scope.who} reads the keys shared as {share!r}, but no earlier site.attend shared them")
    if scope.layer.entries is not None and not scope.is_cross:
        scope.layer.entries.share_keys(scope.who)
    arrays, new_data = scope.layer.sent[_name(scope, share)]
    return Source(_reader_of(arrays), arrays["k"].shape[-2:], "v" in arrays, new_data, share)


def _name(scope: Scope, share: str) -> str:
    return f"keys of the context {share}" if scope.is_cross else f"keys of the tokens {share}"


def _reader_of(arrays: dict[str, Any]) -> Callable[[str, int | None], Any]:
    def read(name: str, count: int | None) -> Any:
        return arrays[name] if count is None else jax.tree.map(lambda x: x[..., :count, :, :], arrays[name])

    return read


def prepare(
    scope: Scope, q: Any, k: Any, v: Any,
    *, score: Any, scale: Any, bias: Any, with_rope: bool, data: Any, share: str | None,
) -> tuple[Array, Source, Scoring]:  # fmt: skip
    """The queries, the keys and values that they attend to, and all that lies between Q Kᵀ and the softmax."""
    if scope.is_cross and parts.is_built_in(scope.part) and not scope.has_read_context:
        raise TypeError(
            f"{scope.who} attends to a layer's own tokens, so it cannot run inside the cross_attention. "
            f"Apply an AttentionParams there"
        )
    relations, scope.has_tokens = relations_of(scope, "site.attend"), True
    _note_what_is_read(scope, relations, score, scale)
    q, k, v, data = _checked(scope, relations, q, k, v, data, share)
    if with_rope and relations.rotation is not None:
        width = int(q.shape[-1] * scope.call.reads.watching(scope.layer.cfg).rope_fraction)
        q, k = rotate(scope, q, width), None if k is None else rotate(scope, k, width)
    q = scope.tap("q", q)
    if k is None:
        source = shared(scope, share)
    else:
        without_padding = functools.partial(masks.zero_padding, valid=relations.source_valid)
        k = scope.tap("k", k, without_padding)
        v = None if v is None else scope.tap("v", v, without_padding)
        source = kept(scope, k, v, data, share)
    _check_heads(q, source)
    scoring = _biased(scope, _scoring(scope, relations, q, source, score), q, bias)
    q, scoring = _scaled(q, scoring, scope.layer.cfg.attention_scale if scale is None else scale)
    return q, source, scoring


def rotate(scope: Scope, x: Array, width: int) -> Array:
    """RoPE on the first `width` channels of `x` [*batch, length, heads, head_dim]."""
    if width % 2 or not width:
        raise ValueError(
            f"RoPE rotates pairs of channels, so it needs a positive, even number of them, "
            f"but {scope.who} asks it to rotate {width} channels of an array of shape {x.shape}"
        )
    scope.call.reads.names.add("positions")
    cfg, relations = scope.layer.cfg, scope.layer.relations
    if cfg.rope_axes and sum(cfg.rope_axes) != width:
        raise ValueError(f"cfg.rope_axes={cfg.rope_axes} must add up to the {width} channels that {scope.who} rotates")
    scope.call.reads.note(cfg, "rope_scaling", "rope_axes")
    if relations is not None and relations.rotation is not None and (cfg.rope_axes or width == cfg.rope_size):
        return positions.rotate(x, relations.rotation)
    return positions.rotate(x, rotation(scope.call.coordinates, cfg.rope_axes or (width,), cfg, scope.layer.stream))


def _note_what_is_read(scope: Scope, relations: Relations, score: Any, scale: Any) -> None:
    reads, cfg = scope.call.reads, scope.layer.cfg
    reads.note(cfg, "causal", "score_cap", "attention_dropout", *["attention_scale"] * (scale is None))
    if not scope.is_cross:
        reads.note(cfg, "window")
        reads.names.update(["bias", "mask.pairs", "mask.rule", "mask.bidirectional"])
    readers_of_positions = score, relations.shared_score, relations.scoring.rule, relations.scoring.slopes
    if any(reader is not None for reader in readers_of_positions):
        reads.names.add("positions")


def relations_of(scope: Scope, method: str) -> Relations:
    if scope.is_cross:
        scope.call.needed_context()
    relations = scope.layer.cross_relations if scope.is_cross else scope.layer.relations
    if relations is not None:
        return relations
    if scope.layer.entries is not None and scope.layer.entries.is_of_a_layer:
        scope.layer.entries.refuse(f"{scope.who} attends, and its layer has no entry for keys")
    raise ValueError(
        f"{scope.who} calls {method}, which works only on the tokens of a layer. It cannot be called in "
        f"the embedding, the final norm or the head, or in a part that computes the context's keys or values"
    )


def _checked(scope: Scope, relations: Relations, q: Any, k: Any, v: Any, data: Any, share: Any) -> Any:
    """The arrays, with zeros at padding."""
    q = checks.floats("q", q, "length", "heads", "head_dim")
    if q.shape[:-2] != scope.call.shape:
        raise ValueError(
            f"site.attend takes q of shape [*batch, length, heads, head_dim] "
            f"with [*batch, length] = {scope.call.shape}, got {q.shape}"
        )
    if k is None:
        if share is None or v is not None or data is not None:
            raise ValueError("site.attend with k=None reads shared keys: give share=, and neither v nor data")
        return scope.call.clear(q), None, None, None

    k = checks.floats("k", k, "length", "heads", "head_dim").astype(q.dtype)
    v = None if v is None else checks.floats("v", v, "length", "heads", "head_dim").astype(q.dtype)
    if k.shape[:-2] != relations.source_shape or (v is not None and v.shape[:-1] != k.shape[:-1]):
        raise ValueError(
            f"site.attend takes k and v of shape [*batch, length, kv_heads, width] with the same kv_heads, and with "
            f"[*batch, length] = {relations.source_shape}; got k {k.shape} and v {None if v is None else v.shape}"
        )
    if data is not None:
        data = _checked_data(scope, data, q.shape[-2])
    k, v = jax.tree.map(lambda x: masks.zero_padding(x, relations.source_valid), (k, v))
    return scope.call.clear(q), k, v, data


def _checked_data(scope: Scope, data: Any, heads: int) -> Any:
    """Each array as [*batch, length, heads or 1, 1], the shape of keys that are one channel wide."""
    if scope.is_cross:
        raise ValueError("data= describes tokens that are both queries and keys, so cross-attention cannot take it")

    def checked(x: Any) -> Array:
        x = jnp.asarray(x)
        if x.shape not in ((*scope.call.shape, heads), (*scope.call.shape, 1)):
            raise ValueError(
                f"data= takes arrays [*batch, length, heads or 1] = {(*scope.call.shape, heads)}, got {x.shape}"
            )
        return scope.call.clear(widened(x))[..., None]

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


def _scoring(scope: Scope, relations: Relations, q: Array, source: Source, score: Any) -> Scoring:
    heads = q.shape[-2]
    if heads != scope.layer.cfg.num_heads:
        relations = relations.for_heads(heads, q)
    named = {"the stack's score": relations.shared_score, f"the score in {scope.path!r}": score}
    named = {name: fn for name, fn in named.items() if fn is not None}
    if not named:
        if source.new_data is not None and source.name is None:
            raise ValueError("nothing reads data=: pass a score= function that uses at.query_data or at.key_data")
        return relations.scoring
    query_data = jax.tree.map(lambda x: x.swapaxes(-2, -3), source.new_data)
    key_data = jax.tree.map(lambda x: jnp.moveaxis(x, -3, -1), source.all_data())
    scoring = relations.scoring.with_scores(named, relations.at(q.shape[:-3], heads), q.dtype, query_data, key_data)
    return scoring.replace(query_valid=None if scope.call.mask.valid is None else of_queries(scope.call.mask.valid))


def _biased(scope: Scope, scoring: Scoring, q: Array, own: Any) -> Scoring:
    """`scoring` with this call's own bias added, and those that parts above have passed down."""
    terms = [] if own is None else [own]
    for bias in scope.biases:
        if bias.is_for_context == scope.is_cross:
            terms.append(bias.value)
            bias.was_read = True
    if not terms:
        return scoring
    if scoring.cached:
        raise UndecodableError(
            f"{scope.who} attends with a bias=, which cannot be decoded, since it does not cover the tokens in the "
            f"cache. Compute the bias in a score function instead, from positions or from site.attend's data="
        )
    *rows, length, heads, _ = layouts.spec(q)
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3], scoring.key_slot.shape[-1])
    terms = [masks.per_pair("bias", checks.floats("bias", term), shape) for term in terms]
    if scoring.bias is not None:
        terms.append(scoring.bias)
    if len(terms) > 1:
        terms = [term.astype(at_least_float32(q.dtype)) for term in terms]
    total = functools.reduce(operator.add, (layouts.place(term, (*rows, heads, length), q) for term in terms))
    return without_unread_bias(scoring.replace(bias=total), scope.call.mask.valid)


def _scaled(q: Array, scoring: Scoring, scale: Any) -> tuple[Array, Scoring]:
    if scale is None:
        return q, scoring.replace(scale=q.shape[-1] ** -0.5)
    if isinstance(scale, numbers.Real):
        return q, scoring.replace(scale=checks.number("scale", scale, least=-math.inf))
    if jnp.ndim(scale):
        raise ValueError(f"scale must be a scalar, got shape {jnp.shape(scale)}")
    gain = jnp.asarray(scale).astype(at_least_float32(q.dtype))  # It may be learned, and kernels want a static scale.
    return (widened(q) * gain).astype(q.dtype), scoring.replace(scale=1.0)


def over_filled_slots(
    scope: Scope, q: Array, source: Source, scoring: Scoring, key: Array | None, with_logsumexp: bool
) -> Sequence[Array]:
    def over_first(count: int) -> Sequence[Array]:
        def cut(x: Array) -> Array:
            return x if x.shape[q.ndim - 1] == 1 else jax.lax.slice_in_dim(x, 0, count, axis=q.ndim - 1)

        k, v = source.first(count, q.dtype)
        return dispatch.run_backend(q, k, v, jax.tree.map(cut, scoring), key, scope.layer.cfg.backend, with_logsumexp)

    assert scope.layer.entries is not None
    return cpu_tuning.over_filled_slots(
        over_first, scope.layer.entries.placement.keys, scope.layer.entries.placement.filled
    )


def in_full_view(q: Array, k: Array, v: Array, scoring: Scoring, key: Any, scope: Scope) -> Sequence[Array]:
    """Dense attention, whose scores and weights `trace` can see."""
    if callable(scope.layer.cfg.backend):
        raise ValueError(
            "tracing 'scores' or 'pattern' runs dense attention, which would replace the function in cfg.backend. "
            "To trace them, use cfg.replace(backend='dense')"
        )
    valid, is_square = scope.call.mask.valid, not (scoring.cached or scope.is_cross)

    def without_padding(x: Array, fill: float) -> Array:
        if valid is None:
            return x
        return jnp.where(of_queries(valid) & of_keys(valid) if is_square else of_queries(valid), x, fill)

    def see_scores(scores: Array) -> Array:  # An edit cannot bring back a hidden key.
        hidden = scores == -jnp.inf
        return scope.tap("scores", scores, lambda new: without_padding(jnp.where(hidden, -jnp.inf, new), -jnp.inf))

    def see_pattern(weights: Array) -> Array:
        return scope.tap("pattern", weights, lambda weights: without_padding(weights, 0))

    return dispatch.run_dense_through(see_scores, see_pattern, q, k, v, scoring, key)


def project(scope: Scope, attention: Any, h: Array, apply: Apply) -> tuple[Array, Any, Any]:
    if not all(hasattr(attention, name) for name in ("query", "key", "value")):
        raise TypeError(f"site.project takes an AttentionParams, got {type(attention).__name__}")
    if slots.slot_of(scope.part, attention).is_cross and not scope.is_cross:
        raise ValueError(
            f"{scope.who} projects a block's cross_attention from outside that slot, where site.attend is "
            f"self-attention. Run it with site.apply, or put your part in the slot"
        )
    scope.call.reads.note(scope.layer.cfg, "num_kv_heads")
    q = _in_heads(scope, attention, "query", h, scope.layer.cfg.num_heads, apply)
    if attention.key is None and attention.value is None:
        return q, None, None
    if not scope.is_cross:
        return q, *keys_and_values(scope, attention, h, apply)

    context, entries, scope.has_read_context = scope.call.needed_context(), scope.layer.entries, True
    is_in_the_slot = scope.path == "cross_attention" and scope.part is attention and parts.is_built_in(attention)
    if is_in_the_slot and entries is not None and (stored := entries.context_keys(h.dtype)):
        return q, *stored
    return q, *keys_and_values(scope.over_context(), attention, context.states, apply)


def keys_and_values(scope: Scope, attention: Any, h: Array, apply: Apply) -> tuple[Array, Array]:
    heads = scope.layer.cfg.kv_heads
    return _in_heads(scope, attention, "key", h, heads, apply), _in_heads(scope, attention, "value", h, heads, apply)


def _in_heads(scope: Scope, attention: Any, name: str, h: Array, heads: int, apply: Apply) -> Array:
    """[*batch, length, heads, head_dim], from the projection of this name. Queries and keys may have a norm."""
    projection = getattr(attention, name)
    if projection is None:
        raise TypeError(f"the {name} projection in {scope.path!r} must be a Linear, got None")
    y, width = apply(scope, projection, h), scope.layer.cfg.head_size
    if y.shape[-1] != heads * width:
        raise ValueError(
            f"the {name} projection gives {y.shape[-1]} features, "
            f"but cfg expects {heads} heads of {width} features each"
        )
    shape = (*y.shape[:-1], heads, width)
    norm = None if name == "value" else getattr(attention, f"{name}_norm", None)
    scale = getattr(norm, "scale", None) if parts.is_built_in(norm) else None
    if scale is not None and jnp.shape(scale) == y.shape[-1:]:  # The norm spans all the heads.
        return apply(scope, norm, y).reshape(shape)
    return apply(scope, norm, y.reshape(shape))
