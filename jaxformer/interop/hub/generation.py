"""A generation_config.json as keywords for `generate` or `beam_search`, with its bans and forced tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer._core import checks, layouts, parts
from jaxformer.decoding.sampler import NO_TOKEN, Prompt, is_among
from jaxformer.interop.hub.family import Settings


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

    @property
    def reads_earlier_ids(self) -> bool:
        return bool(self.no_repeat_ngram or self.banned_sequences)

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
    return jnp.roll(jnp.concatenate([prompt, tokens]), len(tokens) - step)


def _completing_a_repeat(history: Array, size: int) -> Array:
    """The tokens that have followed the last `size` - 1 before, among -1s."""
    count = len(history) - size + 1
    starts, offsets = jnp.arange(count, dtype=jnp.int32), jnp.arange(size, dtype=jnp.int32)
    runs = history[starts[:, None] + offsets[None]]
    begins_alike = (runs[:, :-1] == history[None, count:]).all(axis=-1) & (runs[:, 0] != NO_TOKEN)
    return jnp.where(begins_alike, runs[:, -1], NO_TOKEN)


# Settings that change Transformers' tokens and are not implemented, each with the value at which it does nothing.
_REFUSED: dict[str, Any] = {
    "constraints": None, "diversity_penalty": 0, "dola_layers": None, "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "exponential_decay_length_penalty": None, "force_words_ids": None,
    "guidance_scale": 1, "max_time": None, "num_beam_groups": 1, "num_return_sequences": 1, "penalty_alpha": 0,
    "remove_invalid_values": False, "return_timestamps": False, "sequence_bias": None, "stop_strings": None,
    "token_healing": False, "watermarking_config": None,
}  # fmt: skip
_REFUSED_OF_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_MOST_BANNED_SEQUENCES = 1024  # Each adds steps to the compiled program.


def generation_keywords(
    name: str, published: Settings, start_ids: tuple[int, ...], eos_ids: tuple[int, ...]
) -> dict[str, Any]:
    s = {setting: value for setting, value in published.items() if value is not None}
    try:
        keywords = _keywords(s, start_ids, eos_ids)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the generation settings of {name} are not in Transformers' form: {error}") from error
    idle = dict(_REFUSED)
    if s.get("do_sample"):
        idle |= {"do_sample": False} if "beams" in keywords else _REFUSED_OF_SAMPLING
    if unknown := [setting for setting in idle if s.get(setting) not in (None, idle[setting])]:
        raise ValueError(
            f"{name} has generation settings that are not implemented, so the tokens would differ from Transformers': "
            f"{', '.join(f'{setting}={s[setting]!r:.60}' for setting in unknown)}. To generate without them, call "
            f"pretrained_info with generation_config={dict.fromkeys(unknown)}"
        )
    return keywords


def _keywords(s: Settings, start_ids: tuple[int, ...], eos_ids: tuple[int, ...]) -> dict[str, Any]:
    # `start_ids` hold a forced first token, which Transformers counts among the new ones.
    forced = int("forced_bos_token_id" in s and start_ids[1:2] == _ids(s, "forced_bos_token_id"))
    keywords: dict[str, Any] = {"eos_id": eos_ids or None, "process": _rules(s, start_ids, eos_ids, forced)}
    if "max_new_tokens" in s:
        keywords["max_new_tokens"] = _count(s, "max_new_tokens") - forced
    elif "max_length" in s and "max_target_positions" in s:  # Whisper's does not count its prompt.
        keywords["max_new_tokens"] = min(_count(s, "max_length"), _count(s, "max_target_positions") - len(start_ids))
    elif "max_length" in s:
        keywords["max_new_tokens"] = _count(s, "max_length") - max(len(start_ids), 1)
    if s.get("repetition_penalty", 1) != 1:
        keywords["repetition_penalty"] = checks.number("repetition_penalty", s["repetition_penalty"])
    if _count(s, "num_beams") > 1:
        keywords["beams"] = s["num_beams"]
        keywords |= {name: s[name] for name in ("length_penalty", "early_stopping") if name in s}
        if forced:
            keywords["length_offset"] = forced
    elif s.get("do_sample"):
        keywords["temperature"] = s.get("temperature", 1.0)
        keywords["top_k"] = s.get("top_k", 50) or None  # Transformers' default is 50, and its 0 is no limit.
        keywords |= {name: s[name] for name in ("top_p", "min_p") if name in s}
    return keywords


def _rules(s: Settings, start_ids: tuple[int, ...], eos_ids: tuple[int, ...], forced: int) -> PublishedRules | None:
    sequences = [_ids({"bad_words_ids": ids}, "bad_words_ids") for ids in s.get("bad_words_ids", ())]
    single = tuple(ids[0] for ids in sequences if len(ids) == 1 and ids[0] not in eos_ids)
    longer = tuple(ids for ids in sequences if len(ids) > 1)
    if len(longer) > _MOST_BANNED_SEQUENCES:
        raise ValueError(
            f"jaxformer allows at most {_MOST_BANNED_SEQUENCES} sequences of several tokens in bad_words_ids, "
            f"got {len(longer)}"
        )
    rules = PublishedRules(
        no_repeat_ngram=_count(s, "no_repeat_ngram_size"),
        banned_sequences=longer,
        min_length=0 if "min_new_tokens" in s else _count(s, "min_length"),
        min_new_tokens=max(_count(s, "min_new_tokens") - forced, 0),
        forced_second=_ids(s, "forced_bos_token_id"),
        forced_last=_ids(s, "forced_eos_token_id"),
        banned=single + _ids(s, "suppress_tokens"),
        banned_first=_ids(s, "begin_suppress_tokens"),
        renormalize=bool(s.get("renormalize_logits")),
    )
    return None if rules == PublishedRules() else rules.replace(start_ids=start_ids, eos_ids=eos_ids)


def _count(s: Settings, name: str) -> int:
    return 0 if s.get(name, 0) == 0 else checks.positive_int(name, s[name], 2**31 - 1)


def _ids(s: Settings, name: str) -> tuple[int, ...]:
    value = s.get(name, [])
    ids = tuple(value) if isinstance(value, list) else (value,)
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise ValueError(f"{name} must hold token ids, got {value!r:.60}")
    return ids
