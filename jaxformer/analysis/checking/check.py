"""`check` itself: it reads the call, goes through the modes, and says what it did not try."""

from typing import Any

import jax
import numpy as np
import tqdm
from jaxtyping import ArrayLike

from jaxformer._core.dtypes import is_float
from jaxformer.analysis.checking import calls, modes
from jaxformer.analysis.checking.comparing import Comparison
from jaxformer.analysis.checking.report import Report, Result
from jaxformer.analysis.checking.running import Sharding
from jaxformer.analysis.checking.sample import Sample
from jaxformer.analysis.checking.subject import Subject, widen
from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.models.embedding import run_embedding
from jaxformer.models.transformer import with_context_mask_by_tokens

KEYWORDS = ("mask", "bias", "positions", "token_types", "cond", "context", "context_mask")
SECONDS_BEFORE_PROGRESS = 10


def check(
    params: Any, x: ArrayLike, cfg: Config, *, mesh: Any = None, fsdp: Any = None, tensor: Any = None, **keywords: Any
) -> Report:
    """Test that a model gives each token the same output and gradient, however its sequence is run.

    Use it after you put a part of your own into a model. It runs each sequence alone, and compares the result with that
    in each other mode. If they differ, it names the first part at which they do.

    | Mode | How the sequence is run |
    |---|---|
    | `"alone"` | By itself, as a batch of one. The output must have no NaN. |
    | `"batched"`, `"two batch axes"` | In a batch with the other sequences |
    | `"unbatched"`, `"vmapped"` | With no batch axis, by itself and under `vmap` |
    | `"padded left"`, `"padded right"`, `"padded middle"` | With random values as padding in that place |
    | `"packed"` | In one row with other sequences, up to 20 of which come before it |
    | `"causal"` | With its later tokens changed, which must not affect earlier ones |
    | `"decoded"` | From a cache, cut in several ways into calls of 1, 2, 3 and more tokens |
    | `"reset"` | From a cache, between other episodes, with `reset=` |
    | `"gradient"` | Alone. The gradients of the weights and the input must have no NaN. |
    | `"padded gradient"`, `"packed gradient"`, `"causal gradient"` | As above, comparing those gradients |
    | `"bfloat16 state"` | Traced in bfloat16. A state that sums over tokens must stay in float32. |
    | `"sharded batch"`, `"sharded length"` | On `mesh`, comparing outputs and gradients |

    A mode is skipped, with a reason, if it does not apply or if one that it builds on has failed. If a part raises an
    exception, that mode fails and the others still run.

    Each mode runs with your weights, and with a perturbed copy that has no zeros. So a gate that starts at zero hides
    nothing. The test uses the 8 longest sequences in `x` and one random sequence, so a single row is enough. Shorter
    sequences are repeated up to the length of the longest. Make that length greater than any window or chunk size in
    your parts.

    Everything is computed in at least float32, at the highest matmul precision. The `"cudnn"` and `"splash"` back ends
    multiply in 16 bits, so `"auto"` runs in their place. Each token's difference is measured relative to the size of
    its outputs, leaving out extremes such as a banned logit. The tolerance is 2e-5. Each gradient's difference is
    measured relative to its norm, with a tolerance of 2e-4. Both rise, to at most 1e-2 and 5e-2, for a model that is
    measured to amplify rounding.

    After 10 seconds it shows a progress bar. It cannot be called under `jit`.

    Args:
        params: A block, a layer of your own, a stack or a whole model. For an encoder-decoder, only the decoder is
            checked, and the report gives the call that checks the encoder.
        x: The input that `block`, `stack` or `transformer` takes with these parameters. It may be activations
            `[*batch, length, d_model]`, token ids `[*batch, length]`, images or audio features.
        cfg: The model's `Config`.
        mesh: A `jax.sharding.Mesh` on which to run the two sharded modes. The batch, and then the length, is split over
            all its axes but those of `tensor`.
        fsdp: The mesh axes that shard the weights, as for `partition_specs`.
        tensor: The mesh axes for tensor parallelism, as for `partition_specs`.
        **keywords: Any of `mask`, `bias`, `positions`, `token_types`, `cond`, `context` and `context_mask`, as in your
            own call. They are rearranged along with the tokens. An array in `cond` is read as per pair if its shape
            is `[*batch, length, length, ...]`, as per token if it starts with `[*batch, length]`, as per row if it
            starts with `[*batch]`, and otherwise as shared. If a per-row array's width equals the length, give it the
            shape `[*batch, 1, width]`.

    Returns:
        A report that prints as a table. It is true if no mode failed, so you can write `assert check(...)`. Its field
        `results` is a dict from each mode's name to a named tuple of four fields. These are the `verdict` (`"ok"`,
        `"FAILED"` or `"skipped"`), the largest `difference`, the path of the first `part` that differs, and the
        `reason` for a skip, an exception or a NaN. The last three are `None` where they do not apply. The report's
        `remarks` are the notes under the table, as a list of strings, and say what was not tried. Its
        `without_gradient` lists the paths of parameters whose gradient is zero even in the perturbed copy. Those are
        not failures.

    Raises:
        TypeError: If `params` is not a block, a layer, a stack or a model, or if a keyword is not among those above.
        ValueError: If no sequence has 2 real tokens, if `context_mask` has `pairs`, or if you pass a `key`. Dropout
            differs between calls of different shapes, so it cannot be checked. Also if `fsdp` or `tensor` is given
            without `mesh`, or does not fit it.

    Examples:
        A running sum over the tokens ignores the boundaries of packed sequences, and keeps nothing in the cache:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=8, num_heads=2, causal=True)
        >>> block = jf.init_block(jax.random.key(0), cfg)
        >>> running_sum = jax.tree_util.Partial(lambda h: h.cumsum(axis=-2))
        >>> faulty = block.replace(ffn=running_sum)
        >>> report = jf.check(faulty, jnp.ones((6, 8)), cfg)  # doctest: +SKIP
        >>> bool(report), report.results["packed"].part  # doctest: +SKIP
        (False, 'ffn')
    """
    subject = Subject.of(params, cfg)
    x, keywords = widen((np.asarray(x), _read_keywords(subject, keywords)))
    if "cond" in keywords:  # On the host, where rearranging it compiles nothing.
        keywords["cond"] = jax.tree.map(lambda leaf: np.asarray(leaf) if is_float(leaf) else leaf, keywords["cond"])
    not_tried = ["dropout", "outputs in 16 bits", "second derivatives", *["sharding (pass mesh=)"] * (mesh is None)]
    if subject.is_model and subject.params.encoder is not None:
        keywords = checked(**with_context_mask_by_tokens(subject.params, keywords))
        not_tried.append(_the_encoder(subject.params.encoder))
        subject = subject._replace(params=subject.params.replace(encoder=None))
    sharding = Sharding.of(subject, mesh, fsdp, tensor)

    with jax.default_matmul_precision("highest"):
        shape, is_pooled = _token_shape_and_pooling(subject, x, keywords)
        sample = Sample(x, keywords, shape, subject.params.embedding if subject.is_model else None, cfg)
        comparison = Comparison(subject, sample, sharding, is_pooled=is_pooled)
        results = _run_modes(comparison)
        if results["alone"].verdict == "FAILED":
            return Report(results, [], [])
        unreached = comparison.without_gradient() if results["gradient"].verdict == "ok" else []

    remarks = [f"{sample.count} sequences of {sample.length} tokens. {comparison.summary()}"]
    for path, leaf in jax.tree.leaves_with_path(keywords.get("cond")):
        remarks.append(f"cond{jax.tree_util.keystr(path)} was read as {sample.meaning_of_cond(leaf)}.")
    if results["decoded"].verdict != "skipped":
        *widths, widest = calls.decoding_widths(sample.length)
        not_tried.insert(0, f"decoding calls of other than {', '.join(map(str, widths))} or {widest} tokens")
    remarks.append(f"Not tried: longer sequences; {'; '.join(not_tried)}.")
    return Report(results, unreached, remarks)


def _run_modes(comparison: Comparison) -> dict[str, Result]:
    results: dict[str, Result] = {}
    table = modes.MODES | ({} if comparison.sharding is None else modes.MODES_ON_A_MESH)
    with tqdm.tqdm(table.items(), "check", unit="mode", delay=SECONDS_BEFORE_PROGRESS, leave=False) as progress:
        for name, mode in progress:
            failed = [other for other in mode.needs if results[other].verdict == "FAILED"]
            reason = modes.reason_to_skip(mode, comparison) or (f"{failed[0]} has failed" if failed else None)
            results[name] = Result("skipped", reason=reason) if reason else mode.run(comparison)
            if results["alone"].verdict == "FAILED":  # There is nothing to compare the others with.
                break
    return results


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


def _the_encoder(encoder: Any) -> str:
    if getattr(encoder.embedding, "tokens", True) is None:  # It has no table without its decoder.
        return "the encoder, for which call check(params.encoder.stack, activations, cfg.encoder)"
    return "the encoder, for which call check(params.encoder, source, cfg.encoder)"


def _token_shape_and_pooling(subject: Subject, x: np.ndarray, keywords: Keywords) -> tuple[tuple[int, ...], bool]:
    """(*batch, length), and whether the head pools. This raises if the user's own call would."""
    out = jax.eval_shape(lambda: subject.on_whole_sequences(subject.params, x, subject.cfg, **keywords))
    if not subject.is_model:
        return x.shape[:-1], False
    embedding = subject.params.embedding
    embedded = jax.eval_shape(lambda: run_embedding(embedding, x, subject.cfg, keywords, None)[0])
    return embedded.shape[:-1], out.shape[:-1] != embedded.shape[:-1]
