"""`Site`: what a part is told of the place where it runs, and what it can do there."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from jaxformer._core import checks, counting, layouts, parts
from jaxformer._core.dtypes import floats_of, with_floats
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config
from jaxformer.kernels import dispatch
from jaxformer.kernels.chunks import Tokens
from jaxformer.site import attend, by_query, foreign, recur, slots
from jaxformer.site.auto_axes import AutoAxes
from jaxformer.site.dropout import dropout
from jaxformer.site.scope import Bias, Scope
from jaxformer.site.slots import Slot


class Site:
    """Gives a part access to the mask, the positions, the cache and the other parts.

    A part receives a `Site` if its signature has an argument named `site`, as in `def __call__(self, h, *, site)`.
    You never make a `Site` yourself. Below, `[*batch, length]` is the shape of the tokens in the current call. When
    decoding from a cache, these are only the new tokens.

    The methods that mix tokens are `apply`, `attend`, `map_queries`, `previous`, `scan`, `associative_scan` and
    `linear_attention`. A part that mixes
    tokens only through them gives each token the same output, whether its sequence is alone, batched, padded, packed,
    decoded from a cache or sharded. `check` tests all of these.

    Call the methods from the part itself, and not from inside a `vmap`, `scan`, `cond`, `checkpoint` or `jit` that the
    part opens. See "Changing the block" in the manual.

    Args:
        scope: Where the part stands. It is private.

    Examples:
        This part adds the previous token to each token, and then runs the attention that it wraps.

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> class TokenShift(jf.Part):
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

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def cfg(self) -> Config:
        """The `Config` of this layer, with the layer's entry of `layer_pattern` applied.

        Outside the layers, as in the embedding or the head, it is the model's config.
        """
        return self._scope.call.reads.watching(self._scope.layer.cfg)

    @property
    def layer(self) -> Array:
        """The index of this layer, as a scalar int32 array.

        It is 0 in the embedding, and `cfg.num_layers` in the final norm and the head. It is traced, so branch on it
        with `jnp.where` and not with `if`.
        """
        return jnp.asarray(self._scope.layer.index, jnp.int32)

    @property
    def key(self) -> Array | None:
        """A random key for this part, or None if the call was given no `key=`.

        The key differs between slots, layers and calls of `apply`. Reading it twice in one call of a part gives the
        same key, so split it if you need several. By convention, None means that dropout and other noise are off.
        """
        return self._scope.keys.for_purpose("site")

    @property
    def valid(self) -> Array:
        """A boolean array `[*batch, length]` that is True at real tokens and False at padding.

        It is all True if the call's mask has no `valid`.
        """
        valid = self._scope.call.mask.valid
        return jnp.broadcast_to(True if valid is None else valid, self._scope.call.shape)

    @property
    def positions(self) -> Array:
        """The position of each token in its sequence, `[*batch, length]`.

        These are the `positions=` of the call, if it was given any. Otherwise a token's position is the number of real
        tokens before it. That count skips padding, restarts in each packed sequence and includes the tokens in a cache.
        With `cfg.rope_axes`, the shape is `[*batch, length, axes]`.
        """
        call, positions = self._scope.call, self.given("positions")
        if self._scope.layer.cfg.rope_axes is None:
            return jnp.broadcast_to(positions, call.shape)
        return jnp.broadcast_to(call.coordinates, (*call.shape, call.coordinates.shape[-1]))

    @property
    def starts(self) -> Array:
        """A boolean array `[*batch, length]` that is True at the first real token of each sequence.

        A recurrence of your own must reset its state at these tokens. They do not depend on `positions=`. When
        decoding, the starts are the very first token that a row takes, and the first after each `reset=`.
        """
        return recur.starts(self._scope)

    @property
    def cond(self) -> Any:
        """The pytree of arrays that the call was given as `cond=`, or None.

        Use it for conditioning, such as the time step of a diffusion model. Every part gets the same pytree. In an
        array `[*batch, length, ...]`, any NaN at padded tokens has become zero.
        """
        return self._scope.opened("cond").call.cond

    @property
    def context(self) -> Array | None:
        """The array `[*batch, S, d_context]` that the call was given as `context=`, or None.

        When decoding, it is the context that `cache_context` stored. Its padded tokens are zeros.

        The array does not carry `context_mask`. If you mix its tokens yourself, for example with a mean, the result
        counts padding and mixes packed sequences. Use `attend` in a block's `cross_attention` slot, which applies the
        mask.
        """
        if self._scope.call.context is None:
            return None
        return self._scope.call.needed_context().states

    @property
    def has_cache(self) -> bool:
        """Whether this call decodes from a cache, as a Python bool.

        A part may use it to choose a cheaper way to compute the same result.
        """
        return self._scope.layer.entries is not None

    def apply(self, part: Any, h: ArrayLike, *, bias: ArrayLike | None = None) -> Array:
        """Run another part with this call's mask, positions, cache, random key and `trace` requests.

        Use it for every inner part. Each call of `apply` has its own dropout and its own entry in the cache, so you can
        apply one part several times. A profile shows each call under the name of the part's field.

        Args:
            part: A built-in part, from a `Linear` up to a whole `BlockParams`, or a part of your own. With None, `h`
                is returned unchanged.
            h: The part's input, `[*batch, length, features]`. A part that mixes no tokens, such as a `Linear`, also
                takes arrays with other leading axes, such as `cond` or `context`.
            bias: Added to the scores of all the self-attention in `part`, as for `attend`. If `part` is itself a
                cross-attention, it is added to those scores. A recurrence in `part` cannot follow it, so hiding an
                earlier token from one is an error, unless the mask is `attention_only`. Under your own `jit`, that row
                becomes NaN.

        Returns:
            The part's output. The output of an attention or a block has zeros at padded tokens.

        Raises:
            TypeError: If `part` is not a part, or does not return one array.
            ValueError: If a built-in part that mixes tokens gets an `h` with other leading axes than
                `[*batch, length]`. Also if no attention in `part` reads `bias`.
        """
        if part is None:
            return h  # type: ignore[return-value]
        caller = self._scope.opened("apply")
        slot = slots.slot_of(caller.part, part)
        if bias is None:
            return _run(slot, jnp.asarray(h), caller)
        passed = Bias(jnp.asarray(bias), is_for_context=caller.is_cross or slot.is_cross)
        out = _run(slot, jnp.asarray(h), caller.replace(biases=(*caller.biases, passed)))
        if not passed.was_read:
            raise ValueError(f"{caller.who} gives bias= to a {type(part).__name__}, in which no attention reads it")
        return caller.poison_leaks(passed.value, out) if passed.meets_recurrence else out

    def dropout(self, x: ArrayLike, rate: ArrayLike) -> Array:
        """Apply dropout with this part's key. Each call draws anew.

        Args:
            x: A floating-point array of any shape.
            rate: The probability that an entry becomes zero, from 0 up to but not including 1. It may be traced.

        Returns:
            `x` with some entries zero and the others divided by `1 - rate`. If the call has no `key=`, it is `x`.

        Raises:
            ValueError: If `rate` is a number outside its range.
        """
        return dropout(checks.floats("x", x), rate, self._scope.opened("dropout").keys.draw("draw"))

    def apart(self) -> AbstractContextManager[None]:
        """Allow public functions such as `block`, for a sequence of the part's own, such as learned latents.

        Such a function opens a new call, which knows nothing of this one's mask, positions, cache, key or `trace`
        requests. So inside a part it raises `TypeError`, except in `with site.apart():`. Pass it whatever it needs,
        such as `key=site.key`. To run a part on this call's own tokens, use `apply`.

        Returns:
            A context manager.
        """
        return entry.apart()

    def given(self, name: str) -> Any:
        """Read an input of the whole call, as an embedding or a head may need to.

        Args:
            name: `"mask"` for the `Mask` of the tokens, or `"positions"`. Their arrays have size 1 on any batch axis
                along which the rows are alike. `"tokens"` for the ids that the model was given, `"token_types"`, or
                `"embedding"` for the model's embedding. `"input_valid"` for the `mask.valid` of an input that has
                several entries for each token, such as the frames of audio.

        Returns:
            That input, or None if the call has none.

        Raises:
            ValueError: If `name` is not one of those.
        """
        checks.one_of("name", name, ("mask", "positions", "tokens", "token_types", "embedding", "input_valid"))
        call = self._scope.call
        call.reads.names.add(name)
        return call.keywords.get(name) if name == "token_types" else getattr(call, name)

    def project(self, attention: Any, h: ArrayLike) -> tuple[Array, Any, Any]:
        """Compute the queries, keys and values of an `AttentionParams`, ready for `attend`.

        It applies the three projections, splits the results into heads and applies QK-norm. It does not apply RoPE,
        which `attend` does. You must apply `attention.out` yourself, and also its `score`, `gate` and `sinks` if it has
        any.

        In a block's `cross_attention` slot, the keys and values come from the context, so their length is the
        context's.

        Args:
            attention: An `AttentionParams`, or a part with its fields `query`, `key` and `value`. If `key` and `value`
                are both None, then `k` and `v` are None too, which is what `attend` takes to read shared keys.
            h: The input, `[*batch, length, d_model]`.

        Returns:
            A tuple `(q, k, v)`, where `q` is `[*batch, length, num_heads, head_dim]`, and `k` and `v` are
            `[*batch, length, kv_heads, head_dim]`. The sizes are those of `cfg`.

        Raises:
            TypeError: If `attention` lacks those fields.
            ValueError: If a projection's width does not match the heads in `cfg`, or if `attention` is a block's
                `cross_attention` and this part is not in that slot.
        """
        scope = self._scope.opened("project")
        return attend.project(scope, attention, jnp.asarray(h), apply=_apply)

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
        bias: ArrayLike | None = None,
    ) -> Any:
        r"""Run attention on your own queries, keys and values, with this layer's mask, RoPE and KV cache.

        $$
        \operatorname{softmax}(\text{scale} \cdot Q K^\top) V
        $$

        It does everything that the built-in attention does between the input projections and the output projection.
        That includes causality, the sliding window, ALiBi, the call's `bias=`, attention dropout and the choice of back
        end. `trace` sees its values as "q", "k", "v", "scores", "pattern" and "z".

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
            bias: Added to the scores, beside the `bias=` of the whole call. It is `[length, S]` or
                `[*batch, heads or 1, length, S]`, where `S` is the number of keys, and it gets gradients.
                Self-attention with a bias cannot be decoded, so use `score` and `data` for that.

        Returns:
            The heads' outputs, `[*batch, length, heads, value_dim]`. With `return_logsumexp=True`, a tuple of those and
            the logsumexp, `[*batch, length, heads]`.

        Raises:
            ValueError: If the shapes do not fit, if no score function reads `data`, or if nothing was shared under the
                name `share`. Also if the part is outside the layers, or if the cache has no entry for this call.
        """
        if share is not None:
            checks.instance("share", share, str)
        scope, backend = self._scope.opened("attend"), self._scope.layer.cfg.backend
        with_logsumexp, with_rope = checks.flag("return_logsumexp", return_logsumexp), checks.flag("rotate", rotate)
        with entry.apart():  # For the score function and a function as the back end.
            q, source, scoring = attend.prepare(
                scope, q, k, v, score=score, scale=scale, bias=bias, with_rope=with_rope, data=data, share=share
            )
            key = scope.keys.draw("site")
            are_wanted = [scope.offers("scores"), scope.offers("pattern")]
            if any(are_wanted):
                z, *rest = attend.in_full_view(q, *source.first(None, q.dtype), scoring, key, scope)
            elif scoring.cached and backend in ("auto", "dense"):
                z, *rest = attend.over_filled_slots(scope, q, source, scoring, key, with_logsumexp)
            else:
                z, *rest = dispatch.run_backend(q, *source.first(None, q.dtype), scoring, key, backend, with_logsumexp)
        return (scope.tap("z", z), *rest) if with_logsumexp else scope.tap("z", z)

    def map_queries(self, fn: Callable[[Any, Any, Array], Any], queries: Any, keys: Any, *, every: int = 1) -> Any:
        """Run any function of one query and the keys that it may see, such as attention with no softmax.

        It runs on tiles of queries, and the backward pass recomputes each tile. So memory is linear in the length. When
        decoding, the cache keeps the keys, and a step costs one query.

        The function must depend only on the visible keys and on their order. A hidden key may sit at any index. It
        holds another token's values, or ones. A token may have no visible key, as before the first that `every` keeps.

        Nothing is rotated, scaled, widened to float32 or dropped out for you, and ALiBi and `bias=` are not added. But
        a key that a bias hides from the model's attention, in every head, is hidden here too. In a block's
        `cross_attention` slot, the keys are the context's.

        Args:
            fn: A function `fn(query, keys, visible) -> y` for one token of one row. `query` is that token's `queries`.
                `keys` is a pytree of `[S, ...]` arrays, in order of arrival, from this call and the cache. `visible`
                is `[S]`, and says which of them the token may see under the mask, causality and the window. `S` is at
                least 1, and differs between calls, so `y` cannot have an axis of that size. The function may close over
                the part's weights. It may not call the site's methods.
            queries: A pytree of `[*batch, length, ...]` arrays.
            keys: A pytree of `[*batch, length, ...]` arrays, with all that a query needs of another token, such as its
                key, its value and its position. The cache keeps them in their own dtypes.
            every: Keep only the keys of each sequence's n-th, 2n-th, … token, for n up to 4,096. `S`, the cache and
                the arithmetic then shrink n times. Such a key is visible wherever its own token would be.

        Returns:
            Each token's `y`, as a pytree of `[*batch, length, ...]` arrays with zeros at padded tokens.

        Raises:
            ValueError: If an array does not start with the axes `[*batch, length]`, if `every` is out of range, or if
                the mask differs between heads. Also if `fn` calls the site, or if the part is outside the layers.

        Examples:
            In this mixer, each token takes the value of the one visible key that matches its query best.

            >>> import jax
            >>> import jax.numpy as jnp
            >>> import jaxformer as jf
            >>> def best_value(query, keys, visible):
            ...     return keys[jnp.argmax(jnp.where(visible, keys @ query, -jnp.inf))]
            >>> def hard_attention(h, *, site):
            ...     return site.map_queries(best_value, h, h)
            >>> cfg = jf.Config(d_model=16, num_heads=2, causal=True)
            >>> params = jf.init_block(jax.random.key(0), cfg).replace(attention=hard_attention)
            >>> jf.block(params, jnp.ones((2, 8, 16)), cfg).shape
            (2, 8, 16)
        """
        return by_query.map_queries(self._scope.opened("map_queries"), fn, queries, keys, every)

    def rotate(self, x: ArrayLike) -> Array:
        """Apply this layer's rotary position embedding (RoPE) to all the channels of an array.

        It uses `site.positions`, `cfg.rope_base`, `cfg.rope_scaling` and `cfg.rope_axes`. It ignores
        `cfg.rope_fraction`, so pass just the channels that you want to rotate. Then call `attend` with `rotate=False`.

        Args:
            x: Queries or keys, `[*batch, length, heads, width]`, with an even `width`.

        Returns:
            An array with the shape and dtype of `x`. If this layer's `cfg.positions` is not "rope", it is `x` itself.

        Raises:
            ValueError: If `x` has another shape, or if RoPE applies and `width` is odd or is not the sum of
                `cfg.rope_axes`.
        """
        scope, x = self._scope.opened("rotate"), checks.floats("x", x, "length", "heads", "width")
        if x.shape[:-2] != scope.call.shape:
            raise ValueError(
                f"site.rotate takes x of shape [*batch, length, heads, width] "
                f"with [*batch, length] = {scope.call.shape}, got {x.shape}"
            )
        return attend.rotate(scope, x, x.shape[-1]) if scope.layer.cfg.positions == "rope" else x

    def previous(self, x: ArrayLike, n: int) -> Array:
        """Gather the `n` tokens before each token, for a token shift or a short causal convolution.

        It skips padding, never reads another packed sequence, and continues from a cache. It cannot follow a mask's
        `pairs` or `rule`, and raises unless the mask is `attention_only`.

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
        return recur.previous(self._scope.opened("previous"), x, n)

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> Any:
        r"""Run a recurrence over the tokens from left to right, as in an RNN.

        $$
        (s_t, y_t) = \operatorname{step}(s_{t-1}, x_t)
        $$

        The state starts from `init` in each packed sequence, and padded tokens leave it unchanged. When decoding, the
        cache keeps the state from one call to the next. The scan cannot follow a mask's `pairs` or `rule`, and raises
        unless the mask is `attention_only`.

        The backward pass keeps the state once in 32 tokens, and runs the step again for the rest. So the step must be a
        pure function.

        Args:
            step: A function `step(state, x) -> (state, y)` for one token of one row, so its arrays have no batch or
                length axes. The new state must have the structure and shapes of `init`. The function may close over
                the part's weights. It may not call the site's methods, except `receive`, so call a `Linear` there
                directly.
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
        return recur.scan(self._scope.opened("scan"), step, init, xs)

    def associative_scan(self, combine: Callable[[Any, Any], Any], identity: Any, xs: Any) -> Any:
        r"""Combine each token with all the earlier tokens of its sequence, by a parallel scan of logarithmic depth.

        $$
        y_t = \operatorname{combine}(y_{t-1}, x_t), \qquad y_1 = x_1
        $$

        Use it for a linear recurrence with a small state, as in minGRU or RG-LRU. It holds the state of every token at
        once, so for a large state use `linear_attention` or `scan`. Padding is skipped, and the cache keeps the last
        `y`. It cannot follow a mask's `pairs` or `rule`, and raises unless the mask is `attention_only`.

        Args:
            combine: An associative function `combine(earlier, later)`, which need not commute. Its arguments and its
                result are each like one token of `xs`, with no batch or length axes. It may close over the part's
                weights, and may not call the site's methods.
            identity: The value that leaves any other unchanged when they are combined. It has the structure of `xs`,
                and each leaf broadcasts to that of one token, so it may be a Python number.
            xs: The inputs, as a pytree of `[*batch, length, ...]` arrays. Floats are widened to at least float32.

        Returns:
            Each token's `y`, as a pytree with the shapes of `xs`, and zeros at padded tokens. Its floats are in at
            least float32.

        Raises:
            ValueError: If `xs` does not start with the axes `[*batch, length]`, if `identity` or the result of
                `combine` does not fit one token of `xs`, or if `combine` calls the site.
        """
        return recur.associative_scan(self._scope.opened("associative_scan"), combine, identity, xs)

    def linear_attention(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, *, log_decay: Any = None, beta: Any = None, erase: Any = None
    ) -> Array:
        """Run `jaxformer.linear_attention` with this call's mask, and keep its state in the cache.

        That function gives the recurrence. The state starts at zero in each sequence. `trace` sees the arguments as
        "linear_q", "linear_k", "linear_v", "log_decay", "beta" and "erase", and the output as "linear_z".

        For several writes by each token, give `k`, `v`, `beta` and `erase` one more axis, after the length.

        Args:
            q: The queries, `[*batch, length, key_heads, key_dim]`, where `key_heads` divides `heads`. They are not
                scaled or rotated.
            k: The keys, with the shape of `q`. They are not normalised or rotated.
            v: The values, `[*batch, length, heads, value_dim]`.
            log_decay: The log of the fraction of the state that each token keeps. It is `[*batch, length, heads]`, or
                `[*batch, length, heads, key_dim]` for a decay in each channel. With None, the state does not decay.
            beta: The strength of the delta rule, `[*batch, length, heads]`. With None, there is no delta rule.
            erase: In place of `beta`, the key whose stored value each write subtracts from its own,
                `[*batch, length, heads, key_dim]`.

        Returns:
            An array `[*batch, length, heads, value_dim]` in the dtype of `v`, with zeros at padded tokens.

        Raises:
            ValueError: If the shapes do not fit, or if the mask has `pairs`, a `rule` or `bidirectional` and is
                not `attention_only`.
        """
        tokens = Tokens(q, k, v, log_decay, beta, erase)
        return recur.linear_attention(self._scope.opened("linear_attention"), tokens)

    def get_state(self, name: str, init: Any) -> Any:
        """Read the state that this part stored with `set_state` in the previous decoding call.

        Use the two methods for a recurrence with a kernel of your own. They only carry the state between calls. Your
        kernel must itself skip the tokens that are not `site.valid`, and reset its state at `site.starts`.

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
        return recur.get_state(self._scope.opened("get_state"), name, init)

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
        recur.set_state(self._scope.opened("set_state"), name, value)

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
        scope, value = self._scope.opened("send"), jax.tree.map(jnp.asarray, value)
        scope.note(scope.layer.numbered(f"send {name}"), value)
        scope.layer.sent[f"value {name}"] = value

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
        return self._scope.opened("receive").layer.sent.get(f"value {name}", default)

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
        return self._scope.opened("tap").tap(name, value)

    def is_tapped(self, name: str) -> bool:
        """Find out whether `trace` asks for an activation, so that a costly one is computed only then.

        Args:
            name: The name that the part would give to `tap`.

        Returns:
            A Python bool.
        """
        checks.instance("name", name, str)
        return self._scope.offers(name)


def run_part(slot: Slot, h: Array, scope: Scope) -> Array:
    """Run a part that has no part above it, such as a layer or the embedding."""
    with foreign.unchanging(slot.part):
        return _run(slot, h, scope.with_layer(stream=jax.typeof(h)))


def _apply(scope: Scope, part: Any, h: Array) -> Array:
    return Site(scope).apply(part, h)


def _run(slot: Slot, h: Array, caller: Scope) -> Array:
    """The one way in which every part runs, built in or not."""
    scope = caller.inside(slot, h)
    part, x = slots.with_checked_slots(foreign.as_part(slot.part, scope.path), scope.path), scope.probe("input", h)
    guards_padding = not parts.is_low_level(part) or (caller.part is None and slot.has_tokens)
    if guards_padding:
        x = scope.with_harmless_padding(x)
    if not parts.is_low_level(part):
        part, x = layouts.for_plain_jax(part, x)
    caller.note(f"into {scope.path}", x)
    scope.part = part
    with (
        entry.inside_a_part(),
        jax.named_scope(counting.scope_name(slot.name, slot.part)),
        slots.naming_errors(slot.name),
    ):
        out = _fitted(_call_on_any_mesh(scope, x), h, slot, scope)
    if slot.is_cross and parts.is_built_in(part) and not scope.has_read_context:
        raise TypeError(f"{scope.who} does not read the context, so it cannot be there. Use an AttentionParams")

    out = scope.probe("output", out)
    if guards_padding:
        out = scope.with_harmless_padding(out)
    scope.note("output", out)
    if slot.axes == ("embed",):
        return layouts.as_stream(out, h)
    if caller.part is None or parts.is_low_level(caller.part) or slot.stays_split:
        return out
    return layouts.whole_rows(out)  # Plain JAX code cannot join arrays whose features are split in different ways.


def _call_on_any_mesh(scope: Scope, x: Array) -> Any:
    """A user's code keeps the layouts of Explicit axes if JAX can derive them all. Otherwise it gets Auto axes."""
    is_explicit = parts.is_users(scope.part) and layouts.mesh_of(scope.part, x).explicit_axes
    if not is_explicit or _has_layouts_both_ways(scope, x):
        return _call(scope.part, Site(scope), x)
    axes = AutoAxes(scope, x)
    return axes.run(functools.partial(_call, axes.part, _SiteOnAutoAxes(Site(scope), axes)), x)


def _has_layouts_both_ways(scope: Scope, x: Array) -> bool:
    """Whether the part and its backward pass can be traced. Some operations, like `prod`, fail only in the second."""
    inputs = scope.part, scope.layer.sent, x

    def forward(floats: list[Array]) -> Any:
        part, sent, x = with_floats(inputs, floats)
        return _call(part, Site(scope.for_a_trial(part, sent)), x)

    def both_ways(floats: list[Array]) -> Any:
        out, pull_back = jax.vjp(forward, floats)
        return pull_back(out)

    try:
        jax.eval_shape(lambda: both_ways(floats_of(inputs)))
    except Exception:  # JAX's errors for this are of many types. Any other error will come again.
        return False
    return True


def _call(part: Any, site: Site, x: Array) -> Any:
    return part(x, site=site) if parts.asks_for_site(part) else part(x)


class _SiteOnAutoAxes(Site):
    def __init__(self, site: Site, axes: AutoAxes) -> None:
        self._site, self._axes = site, axes

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattribute__(name)
        return self._axes.member(lambda: getattr(self._site, name))


def _fitted(out: Any, h: Array, slot: Slot, scope: Scope) -> Array:
    """A part's output, held to the shape and the dtype that its slot asks for."""
    if not (hasattr(out, "shape") and jnp.issubdtype(out.dtype, jnp.number)):
        raise TypeError(
            f"{scope.who} must return one array, got {type(out).__name__}. "
            f"To output anything else, such as an auxiliary loss, use site.tap"
        )
    if not slot.axes or not jnp.issubdtype(h.dtype, jnp.floating):
        return out
    keeps_width = len(slot.axes) == 1
    if out.shape[:-1] != h.shape[:-1] or (keeps_width and out.shape != h.shape):
        but = "" if keeps_width else " (only the last axis may differ)"
        raise ValueError(f"{scope.who} must return its input's shape {h.shape}{but}, got {out.shape}")
    return jnp.asarray(out, h.dtype)


def keys_and_values_of_context(slot: Slot, scope: Scope) -> tuple[Array, Array]:
    """What the `AttentionParams` in a block's cross-attention would compute from the context."""
    scope = scope.over_context()
    states = scope.call.needed_context().states
    return attend.keys_and_values(scope.inside(slot, states), slot.part, states, _apply)
