"""`Site`: what a part is told of the place where it runs, and what it can do there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from jaxformer import nesting
from jaxformer._core import checks, parts
from jaxformer.config import Config
from jaxformer.kernels import dispatch
from jaxformer.sharding import layouts
from jaxformer.site import attending, projecting, recurrence
from jaxformer.site.record import Record
from jaxformer.site.slots import Slot, check_complete, check_fits, check_reads_context, with_distinct_parts


class Site:
    """Where a part is running. A part gets it by naming it: `def __call__(self, h, *, site)`.

    A part that mixes tokens only through its site gives one answer per token: alone, batched, padded, packed, decoded
    from a cache or sharded. `check` tests that.

    Call these methods from the part itself, and not from inside its own `vmap`, `scan`, `cond` or `checkpoint`.
    """

    def __init__(self, scope: Record) -> None:  # The argument's name is released.
        self._record = scope

    @property
    def cfg(self) -> Config:
        """This layer's config, with its entry of `layer_pattern` applied."""
        return self._record.cfg

    @property
    def layer(self) -> Array:
        """The layer's index. It is 0 in the embedding, and `num_layers` in the final norm and the head."""
        return jnp.asarray(self._record.layer, jnp.int32)

    @property
    def key(self) -> Array | None:
        """A key for this part, different in each slot, layer and call of `apply`. None if the call has no `key=`."""
        return self._record.key_for("site")

    @property
    def valid(self) -> Array:
        """[*batch, length]: True for the real tokens in `h`."""
        valid = self._record.mask.valid
        return jnp.broadcast_to(True if valid is None else valid, self._record.shape)

    @property
    def positions(self) -> Array:
        """[*batch, length]: the tokens' true positions, under padding, packing and a cache too."""
        return jnp.broadcast_to(self._record.positions, self._record.shape)

    @property
    def starts(self) -> Array:
        """[*batch, length]: True at each sequence's first real token, whatever `positions=` says.

        Under a cache, only a row's very first token is a start.
        """
        return recurrence.starts(self._record)

    @property
    def cond(self) -> Any:
        """The pytree that the call was given as `cond=`, or None."""
        return self._record.cond

    @property
    def context(self) -> Array | None:
        """[*batch, S, width]: what the call was given as `context=`, or None."""
        return None if self._record.context is None else self._record.needed_context().states

    @property
    def has_cache(self) -> bool:
        """Whether this call decodes from a cache. A part may then take another way to the same result."""
        return self._record.entries is not None

    def apply(self, part: Any, h: ArrayLike) -> Array:
        """Run a part on `h`, with this call's mask, positions, cache, taps and key.

        Each call has its own dropout and its own place in the cache, so one part may be applied several times.

        Args:
            part: one of ours, from a `Linear` up to a whole `BlockParams`, or one of yours. None gives `h` back.
            h: its input, [*batch, length, features]. A part that mixes no tokens, such as a `Linear`, also takes
                other arrays, such as `cond` or `context`.

        Returns:
            The part's output. That of an attention or a block has zeros at padded tokens.
        """
        if part is None:
            return h  # type: ignore[return-value]
        caller, h = self._record.opened("apply"), jnp.asarray(h)
        slot, is_from_plain = caller.slot_of(part), parts.is_plain(caller.part)
        record = caller.inside(slot)
        if is_from_plain:  # It may give anything to a part that mixes no tokens. The others give tokens.
            record = record.replace(has_tokens=getattr(part, "_mixes_tokens", False))
            if record.has_tokens and h.shape[:-1] != record.shape:
                raise ValueError(f"{record.who} mixes tokens, so it takes [{record.shape}, features], got {h.shape}")
            h = record.clear(h)
        caller.note(f"into {record.path}", h)
        if not parts.is_users(part):
            check_reads_context(slot)
            check_complete(part, record.path)
            part = with_distinct_parts(part)
        if parts.is_plain(part):
            out = _run_plain(part, slot, h, record)
        else:
            check_fits(slot, record.path)
            run = part if callable(part) else part._run
            out = run(h, site=Site(record.replace(part=part)))
        record.note("output", out)
        if slot.is_on_stream:
            if out.shape != h.shape:
                raise ValueError(f"a sublayer must return its input's shape {h.shape}, got {out.shape}")
            out = layouts.as_stream(out, h)
        if not is_from_plain:
            return out
        if not slot.stays_split:  # Plain JAX code cannot join arrays whose features are split in different ways.
            out = layouts.whole_rows(out)
        return record.clear(out)

    def project(self, attention: Any, h: ArrayLike) -> tuple[Array, Any, Any]:
        """The `q, k, v` of an `AttentionParams`, in heads and after QK-norm, ready for `attend`.

        In a block's cross-attention slot, `k` and `v` come from the context. If its `key` and `value` are both None,
        so are `k` and `v`, with which `attend` reads shared keys. Its `score`, `gate` and `sinks` are left for you to
        apply.

        Returns:
            `q` [*batch, length, heads, head_dim], and `k` and `v` [*batch, length, kv_heads, head_dim].
        """
        return projecting.project(self, attention, jnp.asarray(h))

    def attend(
        self,
        q: ArrayLike,
        k: ArrayLike | None,
        v: ArrayLike | None,
        *,
        score: Any = None,
        return_logsumexp: bool = False,
        scale: ArrayLike | None = None,
        rotate: bool = True,
        data: Any = None,
        share: str | None = None,
    ) -> Any:
        """All of attention that follows the projections: RoPE, the cache, the mask, dropout and the back end.

        Any part of a layer may call it, any number of times, with any heads and widths. In a block's cross-attention
        slot it attends to the context, and anywhere else to the layer's own tokens.

        Args:
            q: [*batch, length, heads, head_dim].
            k: [*batch, length, kv_heads, head_dim], where `kv_heads` divides `heads`. None reads shared keys.
            v: [*batch, length, kv_heads, value_dim]. With None the keys, after RoPE, are the values too, and are stored
                once.
            score: `score(scores, at) -> scores`, as for `attention`.
            return_logsumexp: also give log Σ exp(score), [*batch, length, heads].
            scale: a scalar on Q Kᵀ. It defaults to `cfg.attention_scale`, or else 1 / √head_dim.
            rotate: False leaves this layer's RoPE out, for a part that has applied `rotate` itself.
            data: a pytree of [*batch, length, heads or 1] arrays, which is cached beside the keys. `score` reads it as
                `at.query_data` and `at.key_data`, which broadcast against the scores. It gets gradients.
            share: a name for these keys, values and data. A later call with that name and `k=v=None` reads the
                latest ones, in this layer or a later one, and stores nothing. Layers that share never roll in a cache.

        Returns:
            [*batch, length, heads, value_dim], or that and the logsumexp.
        """
        if share is not None:
            checks.instance("share", share, str)
        record, backend = self._record.opened("attend"), self.cfg.backend
        with_logsumexp, with_rope = checks.flag("return_logsumexp", return_logsumexp), checks.flag("rotate", rotate)
        q, source, scoring = attending.prepare(
            record, q, k, v, score=score, scale=scale, with_rope=with_rope, data=data, share=share
        )
        key = attending.dropout_key(record)
        are_wanted = [record.offers("scores"), record.offers("pattern")]
        if any(are_wanted):
            z, *rest = attending.in_full_view(q, *source.first(None, q.dtype), scoring, key, record)
        elif scoring.cached and backend in ("auto", "dense"):
            z, *rest = attending.over_filled_slots(record, q, source, scoring, key, with_logsumexp)
        else:
            z, *rest = dispatch.run_backend(q, *source.first(None, q.dtype), scoring, key, backend, with_logsumexp)
        return (record.tap("z", z), *rest) if with_logsumexp else record.tap("z", z)

    def rotate(self, x: ArrayLike) -> Array:
        """This layer's RoPE, with its base and scaling, over all the channels of `x` [*batch, length, heads, width].

        A layer whose `cfg.positions` is not "rope" has none, and gives `x` back.
        """
        record, x = self._record.opened("rotate"), checks.floats("x", x, "length", "heads", "width")
        if x.shape[:-2] != record.shape:
            raise ValueError(f"site.rotate takes x [{record.shape}, heads, width], got {x.shape}")
        return attending.rotate(record, x, x.shape[-1]) if record.cfg.positions == "rope" else x

    def previous(self, x: ArrayLike, n: int) -> Array:
        """`x` at each token's `n` earlier real tokens, nearest first: for a token shift or a short convolution.

        Args:
            x: [*batch, length, …].
            n: how far to look back, up to 4,096. A cache keeps that many tokens of `x`.

        Returns:
            [*batch, length, n, …], with zeros before each sequence starts, and at padded tokens.
        """
        return recurrence.previous(self._record.opened("previous"), x, n)

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> Any:
        """A recurrence over the tokens. It starts from `init` in each sequence, skips padding and goes on from a cache.

        Args:
            step: `step(state, x) -> (state, y)`, written for one token of one row. It may not use the site.
            init: the state before a sequence's first token: a pytree with no batch axes. Its floats are kept in at
                least float32.
            xs: a pytree of [*batch, length, …] arrays. They reach `step` in the dtypes that they have.

        Returns:
            Each token's `y`, as a pytree of [*batch, length, …] arrays, with zeros at padded tokens.
        """
        return recurrence.scan(self._record.opened("scan"), step, init, xs)

    def linear_attention(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, *, log_decay: Any = None, beta: Any = None
    ) -> Array:
        """`jaxformer.linear_attention`, with this call's mask. Its state goes on from the cache.

        `trace` sees `q`, `k` and `v` as "linear_q", "linear_k" and "linear_v", the output as "linear_z", and
        "log_decay" and "beta" under those names.

        Args:
            q, k: [*batch, length, key_heads, key_dim], where `key_heads` divides `heads`. Nothing is scaled or rotated.
            v: [*batch, length, heads, value_dim].
            log_decay: [*batch, length, heads]: the log of the share of the state that each token keeps.
            beta: [*batch, length, heads]: the strength of the delta rule.

        Returns:
            [*batch, length, heads, value_dim], with zeros at padded tokens.
        """
        return recurrence.linear_attention(self._record.opened("linear_attention"), q, k, v, log_decay, beta)

    def get_state(self, name: str, init: Any) -> Any:
        """What this part gave to `set_state` at its last decoding call, for a recurrence with a kernel of your own.

        That kernel must itself skip the tokens that are not `valid`, and start again at `starts`.

        Args:
            name: tells several states of one part apart.
            init: a pytree of [*batch, …] arrays. It is the result without a cache, and in a row that has taken no
                token yet. Floats come back in at least float32.
        """
        checks.instance("name", name, str)
        return recurrence.get_state(self._record.opened("get_state"), name, init)

    def set_state(self, name: str, value: Any) -> None:
        """Keep `value`, a pytree like the `init` of `get_state`, until this part's next decoding call.

        Call it after `get_state`, once for each name. A row that takes no token, because it overflows the cache or
        has only padding, keeps the state that it had.
        """
        checks.instance("name", name, str)
        recurrence.set_state(self._record.opened("set_state"), name, value)

    def send(self, name: str, value: Any) -> None:
        """Leave a pytree of arrays for later parts, later layers, the final norm and the head.

        It lasts for this call of the model. Under a cache it is therefore about the new tokens only.
        """
        checks.instance("name", name, str)
        record, value = self._record.opened("send"), jax.tree.map(jnp.asarray, value)
        record.note(record.numbered(f"send {name}"), value)
        record.sent[f"value {name}"] = value

    def receive(self, name: str, default: Any) -> Any:
        """The latest value that was sent under `name` in this call of the model, or else `default`.

        It raises under `unembed`, which runs no layer.
        """
        checks.instance("name", name, str)
        return self._record.opened("receive").sent.get(f"value {name}", default)

    def tap(self, name: str, value: Any) -> Any:
        """Show `value` to `trace` under `name`, and return it, perhaps edited. Auxiliary losses leave this way."""
        checks.instance("name", name, str)
        return self._record.opened("tap").tap(name, value)


def _run_plain(part: Any, slot: Slot, h: Array, record: Record) -> Array:
    """What a part in plain JAX returns for `h`. In our slots, that gets the dtype of `h`, and zeros at padding."""
    part, h = layouts.for_plain_jax(part, h)
    record = record.replace(part=part)
    with nesting.running(record):
        out = part(h, site=Site(record)) if parts.asks_for_site(part) else part(h)
    if not (hasattr(out, "shape") and jnp.issubdtype(out.dtype, jnp.number)):
        raise TypeError(
            f"{record.who} must return one array, got {type(out).__name__}. "
            f"Anything else, such as a loss, leaves through site.tap"
        )
    if slot.kind is None:
        return out
    if out.shape[:-1] != h.shape[:-1] or (slot.keeps_width and out.shape != h.shape):
        but = "" if slot.keeps_width else " but for the last axis"
        raise ValueError(f"{record.who} must return its input's shape {h.shape}{but}, got {out.shape}")
    return record.clear(out.astype(h.dtype))


def run_alone(slot: Slot, h: Array, record: Record) -> Array:
    """Run a part that has no part above it, such as the embedding."""
    return Site(record.holding(slot, h)).apply(slot.part, h)
