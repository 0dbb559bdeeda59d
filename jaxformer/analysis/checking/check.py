"""`check` itself: which modes apply, the weights that get no gradient, and the report."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxformer._core import parts, static_leaves
from jaxformer.analysis.checking import modes
from jaxformer.analysis.checking.comparing import Reference
from jaxformer.analysis.checking.modes import Sample
from jaxformer.analysis.checking.subject import Subject, widen
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.models.embedding import run_embedding
from jaxformer.models.transformer import with_context_mask_by_tokens


class Result(NamedTuple):
    """One row of the table."""

    verdict: str  # "ok", "FAILED" or "skipped"
    difference: float | None = None
    part: str | None = None
    reason: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True if no mode failed. It prints as a table."""

    results: dict[str, Result]
    without_gradient: list[str]
    remarks: list[str]

    def __bool__(self) -> bool:
        return all(result.verdict != "FAILED" for result in self.results.values())

    def __repr__(self) -> str:
        cells = [("mode", "result", "difference", "")]
        for mode, result in self.results.items():
            difference = "" if result.difference is None else f"{result.difference:.0e}".replace("0e+00", "0")
            details = [result.reason, None if result.part is None else f"first at {result.part}"]
            cells.append((mode, result.verdict, difference, ", ".join(filter(None, details))))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        lines += self.remarks
        if self.without_gradient:
            lines.append("These weights get no gradient, so a fault in their parts may be hidden:")
            lines += [f"  {path}" for path in self.without_gradient]
        return "\n".join(lines)


def without_gradient(subject: Subject, x: Any, keywords: Keywords) -> list[str]:
    """The paths of the largest parts, or else arrays, whose gradient is zero throughout."""
    is_reached = jax.device_get(_is_reached(subject.params, x, subject.cfg, keywords))
    by_pattern = collections.defaultdict(list)
    for names in _unreached(is_reached, []):
        # Softmax ignores a shift of all keys, so this gradient is only rounding, and now and then exactly zero.
        if names[-2:] not in (["key", "bias"], ["key_norm", "bias"]):
            by_pattern[tuple(_for_any_layer(names))].append(names)
    paths = []
    for pattern, found in by_pattern.items():
        is_in_every_layer = len(found) == subject.cfg.num_layers > 1
        paths += [list(pattern)] if is_in_every_layer else found
    return [subject.public_path(names) for names in paths]


@entry.compiled()
def _is_reached(params: Any, x: Any, cfg: Config, keywords: Keywords) -> Any:
    """The params with looped layers, and a boolean for each float array. Other arrays become None."""

    def loss(params: Any) -> jax.Array:
        out = Subject(static_leaves.show(params), cfg, False).run(x, keywords)
        return (out * jax.random.normal(jax.random.key(0), out.shape, out.dtype)).sum()  # A norm's plain sum is fixed.

    gradients = jax.grad(loss, allow_int=True)(static_leaves.hide(params))
    gradients = static_leaves.hide(Subject(gradients, cfg, False).looped().params)
    return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else jnp.any(x != 0), gradients)


def _unreached(node: Any, names: list[str]) -> Iterator[list[str]]:
    leaves = jax.tree.leaves(node)
    if all(leaves):
        return
    is_above_the_layers = names in ([], ["stack"], ["stack", "blocks"], ["blocks"])
    if not any(leaves) and not is_above_the_layers:
        yield names
        return
    for name, child in zip(*parts.one_level(node)[:2], strict=True):
        yield from _unreached(child, [*names, name])


def _for_any_layer(names: list[str]) -> list[str]:
    if "blocks" not in names[:2]:
        return names
    layer = names.index("blocks") + 1
    return [*names[:layer], "*", *names[layer + 1 :]]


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
    """Test that batching, padding, packing and cached decoding do not change a model's outputs.

    Use it after you put a part of your own into a model. It runs each sequence alone, and compares that output with the
    output in each other mode. If they differ, it names the first part at which they do.

    | Mode | How the sequence is run |
    |---|---|
    | `"alone"` | By itself. The output must have no NaN. |
    | `"batched"` | In a batch with the other sequences |
    | `"padded left"`, `"padded right"`, `"padded middle"` | With random values as padding in that place |
    | `"packed"` | Packed into one row between two other sequences |
    | `"causal"` | With its later tokens changed, which must not affect earlier ones |
    | `"decoded"` | From a cache, in chunks of uneven size |

    A mode that does not apply, such as `"causal"` for a model that is not causal, is skipped with a reason. If a part
    raises an exception, that mode fails and the others still run. If `"alone"` fails, no other mode runs.

    The test uses the 8 longest sequences in `x` and one random sequence, so a single row is enough. Shorter sequences
    are repeated up to the length of the longest. Make that length greater than any window or chunk size in your parts.

    Everything is computed in at least float32, at the highest matmul precision. The `"cudnn"` and `"splash"` back ends
    multiply in 16 bits, so `"auto"` runs in their place. Each token's difference is measured relative to its largest
    output value. The tolerance is 2e-5. It rises to at most 1e-2 for a model that is measured to amplify rounding.

    `check` does not test sharding, and cannot be called under `jit`.

    Args:
        params: A block, a layer of your own, a stack or a whole model. For an encoder-decoder, only the decoder is
            checked, and the report gives the call that checks the encoder.
        x: The input that `block`, `stack` or `transformer` takes with these parameters. It may be activations
            `[*batch, length, d_model]`, token ids `[*batch, length]`, images or audio features.
        cfg: The model's `Config`.
        **keywords: Any of `mask`, `bias`, `positions`, `token_types`, `cond`, `context` and `context_mask`, as in your
            own call. They are rearranged along with the tokens. An array in `cond` is read as per token if its shape
            starts with `[*batch, length]`, as per row if it starts with `[*batch]`, and otherwise as shared. If a
            per-row array's width equals the length, give it the shape `[*batch, 1, width]`.

    Returns:
        A report that prints as a table. It is true if no mode failed, so you can write `assert check(...)`. Its field
        `results` is a dict from each mode's name to a named tuple of four fields. These are the `verdict` (`"ok"`,
        `"FAILED"` or `"skipped"`), the largest `difference`, the path of the first `part` that differs, and the
        `reason` for a skip, an exception or a NaN. The last three are `None` where they do not apply. The report's
        `remarks` are the notes under the table, as a list of strings. Its `without_gradient` lists the paths of
        parameters whose gradient is zero. Those are not failures, but a gate at zero hides any fault behind it, so
        check again after some training.

    Raises:
        TypeError: If `params` is not a block, a layer, a stack or a model, or if a keyword is not among those above.
        ValueError: If no sequence has 2 real tokens, if `context_mask` has `pairs`, or if you pass a `key`. Dropout
            differs between calls of different shapes, so it cannot be checked.

    Examples:
        A running sum over the tokens ignores the boundaries of packed sequences, and keeps nothing in the cache:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=8, num_heads=2, causal=True)
        >>> block = jf.init_block(jax.random.key(0), cfg)
        >>> running_sum = jax.tree_util.Partial(lambda h: h.cumsum(axis=-2))
        >>> faulty = block.replace(ffn=running_sum)
        >>> jf.check(faulty, jnp.ones((6, 8)), cfg)  # doctest: +SKIP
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
        raise ValueError("check supports only valid, segments and rule in context_mask, but got pairs")
    return keywords


def _how_to_check_encoder(encoder: Any) -> str:
    if getattr(encoder.embedding, "tokens", True) is None:  # It has no table without its decoder.
        return "Call check(params.encoder.stack, activations, cfg.encoder) too."
    return "Call check(params.encoder, source, cfg.encoder) too."


def _token_shape_and_pooling(subject: Subject, x: np.ndarray, keywords: Keywords) -> tuple[tuple[int, ...], bool]:
    """(*batch, length), and whether the head pools. This raises if the user's own call would."""
    out = jax.eval_shape(lambda: subject.run(x, keywords))
    if not subject.is_model:
        return x.shape[:-1], False
    embedding = subject.params.embedding
    embedded = jax.eval_shape(lambda: run_embedding(embedding, x, subject.cfg, keywords, None)[0])
    return embedded.shape[:-1], out.shape[:-1] != embedded.shape[:-1]


def _reason_to_skip(mode: str, subject: Subject, sample: Sample, is_pooled: bool) -> str | None:
    if mode in ("alone", "batched"):
        return None
    if sample.kind == "whole":
        return "the embedding takes each input whole"
    if mode in ("padded left", "padded right"):
        return None
    if sample.kind == "audio":
        return "the embedding convolves over neighbouring frames"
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
    if "positions" in keywords and (getattr(mask, "rule", None) is not None or _has_score(subject.params)):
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


def _has_score(params: Any) -> bool:
    def holds_score(node: Any) -> bool:
        return isinstance(node, parts.Part) and getattr(node, "score", None) is not None

    return any(map(holds_score, jax.tree.leaves(params, is_leaf=holds_score)))
