"""`check` itself: which modes apply, and running each."""

import contextlib
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxformer.analysis.checking import modes
from jaxformer.analysis.checking.comparing import Reference
from jaxformer.analysis.checking.gradients import without_gradient
from jaxformer.analysis.checking.report import Report, Result
from jaxformer.analysis.checking.sample import Sample
from jaxformer.analysis.checking.subject import Subject, widen
from jaxformer.config import Config, period
from jaxformer.embedding import run_embedding
from jaxformer.model import with_context_mask_by_tokens
from jaxformer.site.keywords import Keywords, checked, has_score

KEYWORDS = ("mask", "bias", "positions", "token_types", "cond", "context", "context_mask")
MODES = {
    "alone": modes.alone,
    "batched": modes.batched,
    "padded left": modes.padded_left,
    "padded right": modes.padded_right,
    "padded middle": modes.padded_in_the_middle,
    "packed": modes.packed,
    "causal": modes.later_tokens_changed,
    "decoded": modes.decoded,
}


def check(params: Any, x: ArrayLike, cfg: Config, **keywords: Any) -> Report:
    """Test that a model gives one answer per token, and if it does not, name the first part at fault.

    Each sequence is run alone, and must give no NaN. That is compared with the same sequence in a batch; with junk as
    padding on its left, on its right and in its middle; packed between others; with its later tokens changed, if the
    model is causal; and decoded from a cache in uneven chunks. A mode that does not apply is skipped, with the reason.
    One in which a part raises an exception fails, and the others still run.

    The sequences are the 8 longest in `x`, and one that is made up, so a single row is enough. Shorter ones are
    repeated to the length of the longest. Make that longer than any window or chunk of your parts.

    All is computed in at least float32, at the highest matmul precision. A difference is a share of the token's largest
    value. It may be 2e-5, or up to 1e-2 in a model that is measured to magnify rounding.

    Args:
        params: a block, a layer of your own, a stack or a model. Of an encoder-decoder, only the decoder is checked.
        x: what `block`, `stack` or `transformer` takes with these params: activations, tokens, images or audio.
        keywords: theirs too, but for `key`, since dropout differs between calls, and `context_mask.pairs`. They move
            with the tokens. An array in `cond` is per token if its shape starts with [*batch, length], per row if it
            starts with [*batch], and otherwise shared. If a width equals the length, write [*batch, 1, width].

    Returns:
        A report that is true if no mode failed, and prints as a table. Parts are named by their paths, as for `modify`.
        It also lists, without failing, the weights that get no gradient: a gate at zero hides any fault behind it.

    >>> import jaxformer as jf
    >>> cfg = jf.Config(d_model=8, num_heads=2, causal=True)
    >>> block = jf.init_block(jax.random.key(0), cfg)
    >>> running_sum = jax.tree_util.Partial(lambda h: h.cumsum(axis=-2))
    >>> check(block.replace(ffn=running_sum), np.ones((6, 8), np.float32), cfg)  # doctest: +SKIP
    mode           result  difference
    alone          ok      0
    batched        ok      0
    padded left    ok      1e-07
    padded right   ok      1e-07
    padded middle  ok      1e-07
    packed         FAILED  4e-01       first at ffn
    causal         ok      0
    decoded        FAILED  5e-01       first at ffn
    2 sequences of 6 tokens. Tolerance: 2e-05.
    """
    subject = Subject.of(params, cfg)
    x, keywords = widen((np.asarray(x), _read_keywords(subject, keywords)))
    remarks = []
    if subject.is_model and subject.params.encoder is not None:
        keywords = checked(**with_context_mask_by_tokens(subject.params, keywords))
        remarks.append("The encoder was not run. " + _how_to_check_encoder(subject.params.encoder))
        subject = subject._replace(params=subject.params.replace(encoder=None))

    with jax.default_matmul_precision("highest"):
        shape, is_pooled = _token_shape_and_pooling(subject, x, keywords)
        sample = Sample(x, keywords, shape, subject.params.embedding if subject.is_model else None)
        try:
            reference = Reference(subject, sample, is_pooled=is_pooled)
        except Exception as error:
            return Report({"alone": Result("FAILED", reason=_described(error))}, [], remarks)

        results = {}
        for mode, lay_out in MODES.items():
            if reason := _reason_to_skip(mode, subject, sample, is_pooled):
                results[mode] = Result("skipped", reason=reason)
                continue
            results[mode] = _compare(reference, lay_out(sample.count, sample.length), is_decoded=mode == "decoded")
            if results["alone"].verdict == "FAILED":  # There is nothing to compare the others with.
                return Report(results, [], remarks)

        try:
            unreached = without_gradient(subject, *sample.inputs(modes.batched(sample.count, sample.length)[0]))
        except Exception as error:
            unreached = []
            remarks.append(f"Gradients could not be taken: that {_described(error)}")

    remarks.insert(0, f"{sample.count} sequences of {sample.length} tokens. Tolerance: {reference.tolerance:.0e}.")
    for path, leaf in jax.tree.leaves_with_path(keywords.get("cond")):
        remarks.append(f"cond{jax.tree_util.keystr(path)} was read as {sample.meaning_of_cond(leaf)}.")
    return Report(results, unreached, remarks)


def _read_keywords(subject: Subject, keywords: Keywords) -> Keywords:
    for name, value in keywords.items():
        if name == "key":
            if value is not None:
                raise ValueError("check takes no key=, since dropout differs between calls of different shapes")
        elif name not in KEYWORDS:
            raise TypeError(f"check got the keyword {name!r}, but takes only {', '.join(KEYWORDS)}")
    keywords = checked(**keywords)
    if "token_types" in keywords and not subject.is_model:
        raise TypeError("token_types= is for a whole model, but check got a block or a stack")
    if "context_mask" in keywords and keywords["context_mask"].pairs is not None:
        raise ValueError("check reads valid, segments and rule of context_mask, but got pairs")
    return keywords


def _how_to_check_encoder(encoder: Any) -> str:
    if getattr(encoder.embedding, "tokens", True) is None:  # It has no table without its decoder.
        return "Call check(params.encoder.stack, activations, cfg.encoder) too."
    return "Call check(params.encoder, source, cfg.encoder) too."


def _token_shape_and_pooling(subject: Subject, x: np.ndarray, keywords: Keywords) -> tuple[tuple[int, ...], bool]:
    """(*batch, length), and whether the head pools. This raises if the user's own call would."""
    out = jax.eval_shape(lambda params: subject._replace(params=params).run(x, keywords), subject.params)
    if not subject.is_model:
        return x.shape[:-1], False
    embedding = subject.params.embedding
    embedded = jax.eval_shape(lambda params: run_embedding(params, x, subject.cfg, keywords, None)[0], embedding)
    return embedded.shape[:-1], out.shape[:-1] != embedded.shape[:-1]


def _reason_to_skip(mode: str, subject: Subject, sample: Sample, is_pooled: bool) -> str | None:
    if mode in ("alone", "batched"):
        return None
    if sample.kind == "whole":
        return "the embedding takes each input whole"
    if mode in ("padded left", "padded right"):
        return None
    if sample.kind == "audio":
        return "Frames convolves over neighbouring frames"
    if mode == "padded middle":
        windows = [layer.window for layer in period(subject.cfg) if layer.window is not None]
        is_cut = any(window < sample.length + modes.EXTRA for window in windows)
        return "a window counts padding too" if is_cut else None
    if mode != "packed" and not all(layer.causal for layer in period(subject.cfg)):
        return "the model is not causal"
    if mode != "packed" and getattr(sample.keywords.get("mask"), "bidirectional", None) is not None:
        return "mask.bidirectional lets tokens see later ones"
    if is_pooled:
        return "the head pools each row: check params.replace(head=None) too"
    return _reason_not_to_decode(subject, sample) if mode == "decoded" else None


def _reason_not_to_decode(subject: Subject, sample: Sample) -> str | None:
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
    if "positions" in keywords and (getattr(mask, "rule", None) is not None or has_score(subject.params)):
        return "a rule or a score cannot be decoded with positions="
    return None


def _compare(reference: Reference, calls: list[modes.Call], *, is_decoded: bool) -> Result:
    try:
        difference = reference.difference(calls, is_decoded=is_decoded)
    except Exception as error:
        return Result("FAILED", reason=_described(error))
    if difference <= reference.tolerance:
        return Result("ok", difference)
    part = None
    with contextlib.suppress(Exception):  # The failure stands, even if these layers cannot be looped and traced.
        part = reference.first_part_that_differs(calls, is_decoded=is_decoded)
    if difference == np.inf:
        return Result("FAILED", part=part, reason="NaN or infinity")
    return Result("FAILED", difference, part)


def _described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"raised {type(error).__name__}: {first_line}"
