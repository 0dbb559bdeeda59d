"""The rows of `check`'s table, and when each applies."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxformer._core import parts
from jaxformer.analysis.checking import calls, narrow_state
from jaxformer.analysis.checking.calls import Call
from jaxformer.analysis.checking.comparing import SEQUENCES_WITH_GRADIENTS, Comparison
from jaxformer.analysis.checking.report import Result
from jaxformer.inputs.config import period

Obstacle = Callable[[Comparison], str | None]  # Says why a mode does not apply, if it does not.


class Mode(NamedTuple):
    run: Callable[[Comparison], Result]
    obstacles: tuple[Obstacle, ...] = ()
    needs: tuple[str, ...] = ()  # If one of these modes has failed, this one would only repeat that.


def reason_to_skip(mode: Mode, comparison: Comparison) -> str | None:
    return next(filter(None, (obstacle(comparison) for obstacle in mode.obstacles)), None)


def _has_no_tokens(comparison: Comparison) -> str | None:
    return "the embedding takes each input whole" if comparison.sample.kind == "whole" else None


def _cannot_be_cut(comparison: Comparison) -> str | None:
    if comparison.sample.kind == "audio":
        return "the embedding convolves over neighbouring frames"
    return _has_no_tokens(comparison)


def _pools(comparison: Comparison) -> str | None:
    return "the head pools each row: check params.replace(head=None) too" if comparison.is_pooled else None


def _sees_later_tokens(comparison: Comparison) -> str | None:
    if not all(layer.causal for layer in period(comparison.subject.cfg)):
        return "the model is not causal"
    if getattr(comparison.sample.keywords.get("mask"), "bidirectional", None) is not None:
        return "mask.bidirectional lets tokens see later ones"
    return None


def _cannot_decode(comparison: Comparison) -> str | None:
    subject, sample = comparison.subject, comparison.sample
    keywords, mask = sample.keywords, sample.keywords.get("mask")
    if subject.is_model and sample.x.ndim != 2:
        return "decode takes only token ids"
    for name in ("bias", "token_types", "positions") if subject.is_model else ("bias",):
        if name in keywords:
            return f"decoding takes no {name}="
    if getattr(mask, "pairs", None) is not None:
        return "decoding takes no mask.pairs"
    if getattr(keywords.get("context_mask"), "rule", None) is not None:
        return "decoding takes no context_mask.rule"
    if "per pair" in map(sample.meaning_of_cond, jax.tree.leaves(keywords.get("cond"))):
        return "a cond for each pair does not cover the tokens in a cache"
    reads_positions = getattr(mask, "rule", None) is not None or _has_score(subject.params)
    if "positions" in keywords and subject.cfg.rope_axes is None and reads_positions:
        return "a rule or a score cannot be decoded with positions="
    return None


def _has_score(params: Any) -> bool:
    def holds_score(node: Any) -> bool:
        return isinstance(node, parts.Part) and getattr(node, "score", None) is not None

    return any(map(holds_score, jax.tree.leaves(params, is_leaf=holds_score)))


def _has_no_gradient(comparison: Comparison) -> str | None:
    return comparison.why_no_gradient


def _outputs(lay_out: Callable[[int, int], list[Call]]) -> Callable[[Comparison], Result]:
    return lambda comparison: comparison.outputs(lay_out(comparison.sample.count, comparison.sample.length))


def _gradient(comparison: Comparison) -> Result:
    return comparison.gradients(calls.alone(SEQUENCES_WITH_GRADIENTS, comparison.sample.length))


def _padded_calls(comparison: Comparison) -> list[Call]:
    """Where the model can be packed, these have the form of packed calls."""
    sizes = SEQUENCES_WITH_GRADIENTS, comparison.sample.length
    if _cannot_be_cut(comparison):
        return calls.padded_left(*sizes) + calls.padded_right(*sizes)
    lay_outs = calls.padded_left, calls.padded_right, calls.padded_in_the_middle
    padded = [call for lay_out in lay_outs for call in lay_out(*sizes, calls.MOST_BEFORE)]
    return padded if _pools(comparison) else calls.with_both_masks(padded)


def _packed_calls(comparison: Comparison) -> list[Call]:
    return calls.with_both_masks(calls.packed(SEQUENCES_WITH_GRADIENTS, comparison.sample.length))


def _causal_gradient(comparison: Comparison) -> Result:
    kept = comparison.sample.length // 2
    mode = calls.with_junk_from(calls.alone(SEQUENCES_WITH_GRADIENTS, comparison.sample.length), kept)
    return comparison.gradients(mode, kept)


def _sharded(comparison: Comparison, *, splits_length: bool) -> Result:
    assert comparison.sharding is not None
    sharding = comparison.sharding._replace(splits_length=splits_length)
    if _has_no_tokens(comparison):
        call = calls.batched(SEQUENCES_WITH_GRADIENTS, comparison.sample.length)[0]
    elif _cannot_be_cut(comparison) or _pools(comparison):
        call = _padded_calls(comparison)[0]
    else:
        call = _packed_calls(comparison)[0]
    mode = [calls.divisible(call, 1, sharding.ways) if splits_length else calls.divisible(call, sharding.ways, 1)]
    result = comparison.outputs(mode, sharding)
    if result.verdict == "FAILED" or comparison.why_no_gradient:
        return result
    of_gradients = comparison.gradients(mode, sharding=sharding)
    return of_gradients if of_gradients.verdict == "FAILED" else result


_PADDED = "padded left", "padded right", "padded middle"
_CAUSAL = _cannot_be_cut, _sees_later_tokens, _pools
_SHARDED_NEEDS = "batched", *_PADDED, "packed", "gradient", "padded gradient", "packed gradient"
MODES = {
    "alone": Mode(Comparison.alone),
    "batched": Mode(_outputs(calls.batched)),
    "two batch axes": Mode(_outputs(calls.with_two_batch_axes), needs=("batched",)),
    "unbatched": Mode(_outputs(calls.unbatched)),
    "vmapped": Mode(_outputs(calls.vmapped), needs=("unbatched",)),
    "padded left": Mode(_outputs(calls.padded_left), (_has_no_tokens,)),
    "padded right": Mode(_outputs(calls.padded_right), (_has_no_tokens,)),
    "padded middle": Mode(_outputs(calls.padded_in_the_middle), (_cannot_be_cut,)),
    "packed": Mode(_outputs(calls.packed), (_cannot_be_cut, _pools)),
    "causal": Mode(_outputs(calls.later_tokens_changed), _CAUSAL, ("batched",)),
    "decoded": Mode(_outputs(calls.decoded), (*_CAUSAL, _cannot_decode)),
    "reset": Mode(_outputs(calls.between_episodes), (*_CAUSAL, _cannot_decode), ("packed", "decoded")),
    "gradient": Mode(_gradient, (_has_no_gradient,)),
    "padded gradient": Mode(
        lambda comparison: comparison.gradients(_padded_calls(comparison)),
        (_has_no_tokens, _has_no_gradient),
        (*_PADDED, "packed", "gradient"),
    ),
    "packed gradient": Mode(
        lambda comparison: comparison.gradients(_packed_calls(comparison)),
        (_cannot_be_cut, _pools, _has_no_gradient),
        ("packed", "gradient"),
    ),
    "causal gradient": Mode(_causal_gradient, (*_CAUSAL, _has_no_gradient), ("causal", "gradient")),
    "bfloat16 state": Mode(narrow_state.run, (_cannot_be_cut, _pools, _cannot_decode), ("decoded",)),
}
MODES_ON_A_MESH = {
    "sharded batch": Mode(functools.partial(_sharded, splits_length=False), (), _SHARDED_NEEDS),
    "sharded length": Mode(functools.partial(_sharded, splits_length=True), (_cannot_be_cut,), _SHARDED_NEEDS),
}
