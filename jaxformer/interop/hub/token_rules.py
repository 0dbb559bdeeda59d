"""The bans and forced tokens of a published model's generation settings, as a `process` function."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxformer._core import layouts, parts
from jaxformer.decoding.endings import NO_TOKEN
from jaxformer.decoding.sampler import Prompt, is_among


class PublishedRules(struct.PyTreeNode):
    """The `process` of `pretrained_info(…).generation`. The fields are in the order in which they act.

    `generate` and `beam_search` tell it their prompt. Called from a function of yours, it takes `start_ids` for that.
    """

    start_ids: tuple[int, ...] = parts.field(static=True, default=())
    eos_ids: tuple[int, ...] = parts.field(static=True, default=())
    no_repeat_ngram: int = parts.field(static=True, default=0)  # No run of this many tokens occurs twice.
    banned_sequences: tuple[tuple[int, ...], ...] = parts.field(static=True, default=())
    min_length: int = parts.field(
        static=True, default=0
    )  # Of the prompt and the new tokens together, before an end token.
    min_new_tokens: int = parts.field(static=True, default=0)
    forced_second: tuple[int, ...] = parts.field(static=True, default=())  # After a prompt of one token.
    forced_last: tuple[int, ...] = parts.field(static=True, default=())
    banned: tuple[int, ...] = parts.field(static=True, default=())
    banned_first: tuple[int, ...] = parts.field(static=True, default=())
    renormalize: bool = parts.field(static=True, default=False)

    def __call__(self, logits: Array, tokens: Array, step: Array) -> Array:
        batch, ids = logits.shape[:-1], jnp.array((NO_TOKEN, *self.start_ids), jnp.int32)
        prompt = Prompt(jnp.broadcast_to(ids, (*batch, len(ids))), jnp.full(batch, len(self.start_ids), jnp.int32))
        return self.after_prompt(prompt, logits, tokens, step)

    def after_prompt(self, prompt: Prompt, logits: Array, tokens: Array, step: Array) -> Array:
        in_each_row = self._in_one_row
        for _ in logits.shape[:-1]:
            in_each_row = jax.vmap(in_each_row, (0, 0, None, 0))
        rows = layouts.spec(logits)[:-1]
        return layouts.per_device(in_each_row, (logits, tokens, jnp.int32(step), prompt), (rows, rows, (), rows), rows)

    def _in_one_row(self, logits: Array, tokens: Array, step: Array, prompt: Prompt) -> Array:
        def ban(logits: Array, ids: Array | tuple[int, ...], when: Array | bool = True) -> Array:
            return jnp.where(is_among(ids, len(logits)) & when, -jnp.inf, logits) if len(ids) else logits

        def force(logits: Array, ids: tuple[int, ...], when: Array) -> Array:
            if not ids:
                return logits
            only_those = jnp.where(is_among(ids, len(logits)), jnp.zeros_like(logits), -jnp.inf)
            return jnp.where(when, only_those, logits)

        history, length = _history(prompt.ids, tokens, step), prompt.length + step
        if 0 < self.no_repeat_ngram <= len(history):
            logits = ban(logits, _completing_a_repeat(history, self.no_repeat_ngram))
        for *start, last in self.banned_sequences:
            if len(start) <= len(history):
                has_started = (history[len(history) - len(start) :] == jnp.array(start, jnp.int32)).all()
                logits = ban(logits, (last,), has_started)
        logits = ban(logits, self.eos_ids, (length < self.min_length) | (step < self.min_new_tokens))
        logits = force(logits, self.forced_second, length == 1)
        logits = force(logits, self.forced_last, step == len(tokens) - 1)
        logits = ban(logits, self.banned)
        first_free_step = (prompt.length == 1).astype(jnp.int32) if self.forced_second else 0
        logits = ban(logits, self.banned_first, step == first_free_step)
        return jax.nn.log_softmax(logits) if self.renormalize else logits


def _history(prompt: Array, tokens: Array, step: Array) -> Array:
    """One row's real tokens so far, which end at the array's end, with -1 before them."""
    padding_first = lax.sort((prompt != NO_TOKEN, prompt), num_keys=1)[1]
    return jnp.roll(jnp.concatenate([padding_first, tokens]), len(tokens) - step)


def _completing_a_repeat(history: Array, size: int) -> Array:
    """The tokens that have followed the last `size` - 1 before, among -1s."""
    count = len(history) - size + 1
    starts, offsets = jnp.arange(count, dtype=jnp.int32), jnp.arange(size, dtype=jnp.int32)
    runs = history[starts[:, None] + offsets[None]]
    begins_alike = (runs[:, :-1] == history[None, count:]).all(axis=-1) & (runs[:, 0] != NO_TOKEN)
    return jnp.where(begins_alike, runs[:, -1], NO_TOKEN)
