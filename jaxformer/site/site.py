"""`Site`: what a part is told of the place where it runs, and what it can do there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from jaxformer._core import checks, layouts, parts
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config
from jaxformer.kernels import dispatch
from jaxformer.site import attend, recur
from jaxformer.site.record import Record
from jaxformer.site.slots import Slot, check_complete, check_fits, check_reads_context, with_distinct_parts


class Site:
    """Gives a part of your own access to the mask, the positions, the cache and the other parts.

    A part receives a `Site` if its signature has an argument named `site`, as in `def __call__(self, h, *, site)`.
    You never make a `Site` yourself. Below, `[*batch, length]` is the shape of the tokens in the current call. When
    decoding from a cache, these are only the new tokens.

    The methods that mix tokens are `apply`, `attend`, `previous`, `scan` and `linear_attention`. A part that mixes
    tokens only through them gives each token the same output, whether its sequence is alone, batched, padded, packed,
    decoded from a cache or sharded. `check` tests all of these except sharding.

    Call the methods from the part itself, and not from inside a `vmap`, `scan`, `cond`, `checkpoint` or `jit` that the
    part opens. See "Changing the block" in the manual.

    Args:
        record: The library's private record of the call.

    Examples:
        This part adds the previous token to each token, and then runs the attention that it wraps.

        >>> import jax
        >>> import jax.numpy as jnp
        >>> from flax import struct
        >>> import jaxformer as jf
        >>> class TokenShift(struct.PyTreeNode):
        ...     attention: jf.AttentionParams
        ...
        ...     def __call__(self, h, *, site):
        ...         shifted = site.previous(h, 1)[..., 0, :]
        ...         return site.apply(self.attention, h + shifted)
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg)
        >>> params = jf.modify(params, "attention", TokenShift)
        >>> jf.block(params, jnp.ones((2, 8, 16)), cfg).shape
        (2, 8, 16)
    """

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def cfg(self) -> Config:
        """The `Config` of this layer, with the layer's entry of `layer_pattern` applied.

        Outside the layers, as in the embedding or the head, it is the model's config.
        """
        return self._record.cfg

    @property
    def layer(self) -> Array:
        """The index of this layer, as a scalar int32 array.

        It is 0 in the embedding, and `cfg.num_layers` in the final norm and the head. It is traced, so branch on it
        with `jnp.where` and not with `if`.
        """
        return jnp.asarray(self._record.layer, jnp.int32)

    @property
    def key(self) -> Array | None:
        """A random key for this part, or None if the call was given no `key=`.

        The key differs between slots, layers and calls of `apply`. Reading it twice in one call of a part gives the
        same key, so split it if you need several. By convention, None means that dropout and other noise are off.
        """
        return self._record.key_for("site")

    @property
    def valid(self) -> Array:
        """A boolean array `[*batch, length]` that is True at real tokens and False at padding.

        It is all True if the call's mask has no `valid`.
        """
        valid = self._record.mask.valid
        return jnp.broadcast_to(True if valid is None else valid, self._record.shape)

    @property
    def positions(self) -> Array:
        """The position of each token in its sequence, `[*batch, length]`.

        These are the `positions=` of the call, if it was given any. Otherwise a token's position is the number of real
        tokens before it. That count skips padding, restarts in each packed sequence and includes the tokens in a cache.
        """
        return jnp.broadcast_to(self._record.positions, self._record.shape)

    @property
    def starts(self) -> Array:
        """A boolean array `[*batch, length]` that is True at the first real token of each sequence.

        A recurrence of your own must reset its state at these tokens. They do not depend on `positions=`. When
        decoding, only the very first token that a row of the cache takes is a start.
        """
        return recur.starts(self._record)

    @property
    def cond(self) -> Any:
        """The pytree of arrays that the call was given as `cond=`, or None.

        Use it for conditioning, such as the time step of a diffusion model. Every part gets the same pytree, unchanged.
        """
        return self._record.cond

    @property
    def context(self) -> Array | None:
        """The array `[*batch, S, d_context]` that the call was given as `context=`, or None.

        When decoding, it is the context that `cache_context` stored. Its padded tokens are zeros.

        The array does not carry `context_mask`. If you mix its tokens yourself, for example with a mean, the result
        counts padding and mixes packed sequences. Use `attend` in a block's `cross_attention` slot, which applies the
        mask.
        """
        return None if self._record.context is None else self._record.needed_context().states

    @property
    def has_cache(self) -> bool:
        """Whether this call decodes from a cache, as a Python bool.

        A part may use it to choose a cheaper way to compute the same result.
        """
        return self._record.entries is not None

    def apply(self, part: Any, h: ArrayLike) -> Array:
        """Run another part with this call's mask, positions, cache, random key and `trace` requests.

        Use it for every inner part. A public function such as `multi_head_attention` receives none of those. Each call
        of `apply` has its own dropout and its own entry in the cache, so you can apply one part several times.

        Args:
            part: A built-in part, from a `Linear` up to a whole `BlockParams`, or a part of your own. With None, `h`
                is returned unchanged.
            h: The part's input, `[*batch, length, features]`. A part that mixes no tokens, such as a `Linear`, also
                takes arrays with other leading axes, such as `cond` or `context`.

        Returns:
            The part's output. The output of an attention or a block has zeros at padded tokens.

        Raises:
            TypeError: If `part` is not a part, or does not return one array.
            ValueError: If a built-in part that mixes tokens gets an `h` with other leading axes than
                `[*batch, length]`.
        """
        if part is None:
            return h  # type: ignore[return-value]
        caller, h = self._record.opened("apply"), jnp.asarray(h)
        slot, is_from_plain = caller.slot_of(part), parts.is_plain(caller.part)
        record = caller.inside(slot)
        if is_from_plain:  # It may give anything to a part that mixes no tokens. The others give tokens.
            record = record.replace(has_tokens=getattr(part, "_mixes_tokens", False))
            if record.has_tokens and h.shape[:-1] != record.shape:
                raise ValueError(
                    f"{record.who} mixes tokens, so its input must be [*batch, length, features] "
                    f"with [*batch, length] = {record.shape}, got {h.shape}"
                )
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
        """Compute the queries, keys and values of an `AttentionParams`, ready for `attend`.

        It applies the three projections, splits the results into heads and applies QK-norm. It does not apply RoPE,
        which `attend` does. You must apply `attention.out` yourself, and also its `score`, `gate` and `sinks` if it has
        any.

        In a block's `cross_attention` slot, the keys and values come from the context, so their length is the
        context's.

        Args:
            attention: An `AttentionParams`. If its `key` and `value` are both None, then `k` and `v` are None too,
                which is what `attend` takes to read shared keys.
            h: The input, `[*batch, length, d_model]`.

        Returns:
            A tuple `(q, k, v)`, where `q` is `[*batch, length, num_heads, head_dim]`, and `k` and `v` are
            `[*batch, length, kv_heads, head_dim]`. The sizes are those of `cfg`.

        Raises:
            TypeError: If `attention` is not an `AttentionParams`.
            ValueError: If a projection's width does not match the heads in `cfg`, or if `attention` is a block's
                `cross_attention` and this part is not in that slot.
        """
        return attend.project(self, attention, jnp.asarray(h))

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
        r"""Run attention on your own queries, keys and values, with this layer's mask, RoPE and KV cache.

        $$
        \operatorname{softmax}(\text{scale} \cdot Q K^\top) V
        $$

        It does everything that the built-in attention does between the input projections and the output projection.
        That includes causality, the sliding window, ALiBi, `bias=`, attention dropout and the choice of back end.
        `trace` sees its values as "q", "k", "v", "scores", "pattern" and "z".

        Any part inside a layer may call it, any number of times, with any number of heads and any widths. It normally
        attends to the layer's own tokens. In a block's `cross_attention` slot it attends to the context, so `k` and `v`
        must have the context's length. Causality, the window, RoPE and ALiBi do not apply there.

        Args:
            q: The queries, `[*batch, length, heads, head_dim]`.
            k: The keys, `[*batch, length, kv_heads, head_dim]`, where `kv_heads` divides `heads`. With None, the call
                reads the keys and values that were shared under the name `share`.
            v: The values, `[*batch, length, kv_heads, value_dim]`. With None, the keys after RoPE are the values too,
                and the cache stores them only once.
            score: A function `score(scores, at) -> scores` that changes the scores before the softmax, as for
                `attention`.
            return_logsumexp: Whether to also return the log of each softmax's denominator.
            scale: The scalar that multiplies the dot products. It may be a learned array. The default is
                `cfg.attention_scale` if that is set, and otherwise `1 / sqrt(head_dim)`.
            rotate: Whether to apply this layer's RoPE to `q` and `k`. Pass False to leave RoPE out, or if you have
                applied it yourself with `site.rotate`.
            data: Numbers for each token that `score` reads, as a pytree of `[*batch, length, heads or 1]` arrays.
                `score` gets them as `at.query_data` and `at.key_data`, which broadcast against the scores. They are
                cached beside the keys, and they get gradients. Cross-attention does not take `data`.
            share: A name under which to share these keys, values and data. A later call with the same name and
                `k=None, v=None` reads the latest ones and stores nothing. It may be in this layer or a later one. A
                layer that shares keys keeps every token, even in a rolling cache.

        Returns:
            The heads' outputs, `[*batch, length, heads, value_dim]`. With `return_logsumexp=True`, a tuple of those and
            the logsumexp, `[*batch, length, heads]`.

        Raises:
            ValueError: If the shapes do not fit, if no score function reads `data`, or if nothing was shared under the
                name `share`. Also if the part is outside the layers, or if the cache has no entry for this call.
        """
        if share is not None:
            checks.instance("share", share, str)
        record, backend = self._record.opened("attend"), self.cfg.backend
        with_logsumexp, with_rope = checks.flag("return_logsumexp", return_logsumexp), checks.flag("rotate", rotate)
        q, source, scoring = attend.prepare(
            record, q, k, v, score=score, scale=scale, with_rope=with_rope, data=data, share=share
        )
        key = attend.dropout_key(record)
        are_wanted = [record.offers("scores"), record.offers("pattern")]
        if any(are_wanted):
            z, *rest = attend.in_full_view(q, *source.first(None, q.dtype), scoring, key, record)
        elif scoring.cached and backend in ("auto", "dense"):
            z, *rest = attend.over_filled_slots(record, q, source, scoring, key, with_logsumexp)
        else:
            z, *rest = dispatch.run_backend(q, *source.first(None, q.dtype), scoring, key, backend, with_logsumexp)
        return (record.tap("z", z), *rest) if with_logsumexp else record.tap("z", z)

    def rotate(self, x: ArrayLike) -> Array:
        """Apply this layer's rotary position embedding (RoPE) to all the channels of an array.

        It uses `site.positions`, `cfg.rope_base` and `cfg.rope_scaling`. It ignores `cfg.rope_fraction`, so pass just
        the channels that you want to rotate. Then call `attend` with `rotate=False`.

        Args:
            x: Queries or keys, `[*batch, length, heads, width]`, with an even `width`.

        Returns:
            An array with the shape and dtype of `x`. If this layer's `cfg.positions` is not "rope", it is `x` itself.

        Raises:
            ValueError: If `x` has another shape, or if RoPE applies and `width` is odd.
        """
        record, x = self._record.opened("rotate"), checks.floats("x", x, "length", "heads", "width")
        if x.shape[:-2] != record.shape:
            raise ValueError(
                f"site.rotate takes x of shape [*batch, length, heads, width] "
                f"with [*batch, length] = {record.shape}, got {x.shape}"
            )
        return attend.rotate(record, x, x.shape[-1]) if record.cfg.positions == "rope" else x

    def previous(self, x: ArrayLike, n: int) -> Array:
        """Gather the `n` tokens before each token, for a token shift or a short causal convolution.

        It skips padding, never reads another packed sequence, and continues from a cache. It does not follow a mask's
        `pairs` or `rule`, and warns if the mask has one.

        Args:
            x: A value for each token, `[*batch, length, ...]`.
            n: How many tokens to look back, from 1 to 4,096. A cache keeps that many tokens of `x`.

        Returns:
            An array `[*batch, length, n, ...]` in the dtype of `x`. Index 0 on the new axis is the nearest earlier
            token, and the token itself is not included. It has zeros before the start of a sequence and at padded
            tokens.

        Raises:
            ValueError: If `x` does not start with the axes `[*batch, length]`, or if `n` is out of range.
        """
        return recur.previous(self._record.opened("previous"), x, n)

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> Any:
        r"""Run a recurrence over the tokens from left to right, as in an RNN.

        $$
        (s_t, y_t) = \operatorname{step}(s_{t-1}, x_t)
        $$

        The state starts from `init` in each packed sequence, and padded tokens leave it unchanged. When decoding, the
        cache keeps the state from one call to the next. The scan does not follow a mask's `pairs` or `rule`, and warns
        if the mask has one.

        Args:
            step: A function `step(state, x) -> (state, y)` for one token of one row, so its arrays have no batch or
                length axes. The new state must have the structure and shapes of `init`. The function may close over
                the part's weights. It may not call the site's methods, except `receive`, so apply a `Linear` there
                with `jaxformer.linear`.
            init: The state before the first token of a sequence, as a pytree of arrays with no batch axes. Its floats
                are kept in at least float32.
            xs: The inputs, as a pytree of `[*batch, length, ...]` arrays. `step` gets them in their own dtypes.

        Returns:
            Each token's `y`, as a pytree of `[*batch, length, ...]` arrays with zeros at padded tokens. The final state
            is not returned.

        Raises:
            TypeError: If `step` does not return a pair, or returns a float state where `init` has integers.
            ValueError: If `xs` does not start with the axes `[*batch, length]`, if the new state's shapes are not those
                of `init`, or if `step` calls the site.
        """
        return recur.scan(self._record.opened("scan"), step, init, xs)

    def linear_attention(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, *, log_decay: Any = None, beta: Any = None
    ) -> Array:
        r"""Run causal linear attention with this call's mask, and keep its state in the cache.

        Each head keeps a matrix S, which starts at zero in each sequence. With α = exp(`log_decay`), each token
        computes:

        $$
        S_t = \alpha_t S_{t-1} + k_t u_t^\top
        $$

        Here u is the token's value v. With `beta`, it follows the delta rule:

        $$
        u_t = \beta_t (v_t - \alpha_t S_{t-1}^\top k_t)
        $$

        The token's output is $S_t^\top q_t$. The work is done in chunks, by `jaxformer.linear_attention`. `trace` sees
        the arguments as "linear_q", "linear_k", "linear_v", "log_decay" and "beta", and the output as "linear_z".

        Args:
            q: The queries, `[*batch, length, key_heads, key_dim]`, where `key_heads` divides `heads`. They are not
                scaled or rotated.
            k: The keys, with the shape of `q`. They are not normalised or rotated.
            v: The values, `[*batch, length, heads, value_dim]`.
            log_decay: The log of the fraction of the state that each token keeps, `[*batch, length, heads]`. With None,
                the state does not decay.
            beta: The strength of the delta rule, `[*batch, length, heads]`. With None, there is no delta rule.

        Returns:
            An array with the shape and dtype of `v`, with zeros at padded tokens.

        Raises:
            ValueError: If the shapes do not fit, or if the mask has `pairs`, a `rule` or `bidirectional`.
        """
        return recur.linear_attention(self._record.opened("linear_attention"), q, k, v, log_decay, beta)

    def get_state(self, name: str, init: Any) -> Any:
        """Read the state that this part stored with `set_state` in the previous decoding call.

        Use the two methods for a recurrence with your own kernel, such as a parallel scan. They only carry the state
        between calls. Your kernel must itself skip the tokens that are not `site.valid`, and reset its state at
        `site.starts`.

        Args:
            name: The name of the state. It needs to be unique only within this part.
            init: The initial state, as a pytree of `[*batch, ...]` arrays. Unlike the `init` of `scan`, it has the
                batch axes.

        Returns:
            A pytree with the shapes of `init`, whose floats are in at least float32. It holds `init` if there is no
            cache, and in each row that has taken no token yet.

        Raises:
            ValueError: If `init` does not start with the batch axes, if this call has already set the state, or if the
                cache has no entry for it.
        """
        checks.instance("name", name, str)
        return recur.get_state(self._record.opened("get_state"), name, init)

    def set_state(self, name: str, value: Any) -> None:
        """Store a state in the cache, for `get_state` to read in the next decoding call.

        Call it after `get_state`, once for each name. Without a cache it stores nothing. A row that takes no token,
        because it has only padding or would overflow the cache, keeps its old state.

        Args:
            name: The name that was given to `get_state`.
            value: The state after the last real token of each row. It is a pytree of `[*batch, ...]` arrays, with the
                structure and shapes of the `init` of `get_state`.

        Raises:
            TypeError: If there is a cache, and `value` has floats where `init` has integers.
            ValueError: If `value` does not start with the batch axes or does not fit the cache, or if this call has
                already set the state.
        """
        checks.instance("name", name, str)
        recur.set_state(self._record.opened("set_state"), name, value)

    def send(self, name: str, value: Any) -> None:
        """Pass a value to later parts, later layers, the final norm and the head, which read it with `receive`.

        The value lasts for one call of the model, and is not cached. When decoding, it therefore covers only the new
        tokens.

        Args:
            name: The name of the value, which the whole model shares. A later `send` with this name replaces the value.
            value: Any pytree of arrays. Gradients flow through it.

        Raises:
            ValueError: If this part computes the keys or values of cross-attention.
        """
        checks.instance("name", name, str)
        record, value = self._record.opened("send"), jax.tree.map(jnp.asarray, value)
        record.note(record.numbered(f"send {name}"), value)
        record.sent[f"value {name}"] = value

    def receive(self, name: str, default: Any) -> Any:
        """Read the value that an earlier part passed on with `send`.

        Args:
            name: The name that was given to `send`.
            default: What to return if nothing has been sent under that name, as in the first layer.

        Returns:
            The latest value that was sent under `name` in this call of the model, or else `default`.

        Raises:
            ValueError: Under `unembed`, which runs no layer, or if this part computes the keys or values of
                cross-attention.
        """
        checks.instance("name", name, str)
        return self._record.opened("receive").sent.get(f"value {name}", default)

    def tap(self, name: str, value: Any) -> Any:
        """Name an activation, so that `trace` can capture or edit it.

        This is also how a part outputs an auxiliary loss. Tap the loss, and capture it with `trace` inside your loss
        function. Gradients flow through a captured value.

        Args:
            name: The name to give to `trace` in `capture=` or `edit=`. If one layer taps a name several times, capture
                them as "name#1", "name#2" and so on.
            value: An array, or a pytree of arrays.

        Returns:
            `value`, or its replacement if `trace` edits it. Compute with the result, or edits will have no effect.
        """
        checks.instance("name", name, str)
        return self._record.opened("tap").tap(name, value)


def _run_plain(part: Any, slot: Slot, h: Array, record: Record) -> Array:
    """What a part in plain JAX returns for `h`. In our slots, that gets the dtype of `h`, and zeros at padding."""
    part, h = layouts.for_plain_jax(part, h)
    record = record.replace(part=part)
    with entry.running(record):
        out = part(h, site=Site(record)) if parts.asks_for_site(part) else part(h)
    if not (hasattr(out, "shape") and jnp.issubdtype(out.dtype, jnp.number)):
        raise TypeError(
            f"{record.who} must return one array, got {type(out).__name__}. "
            f"To output anything else, such as an auxiliary loss, use site.tap"
        )
    if slot.kind is None:
        return out
    if out.shape[:-1] != h.shape[:-1] or (slot.keeps_width and out.shape != h.shape):
        but = "" if slot.keeps_width else " (only the last axis may differ)"
        raise ValueError(f"{record.who} must return its input's shape {h.shape}{but}, got {out.shape}")
    return record.clear(out.astype(h.dtype))


def run_alone(slot: Slot, h: Array, record: Record) -> Array:
    """Run a part that has no part above it, such as the embedding."""
    return Site(record.holding(slot, h)).apply(slot.part, h)
