"""Finding a recurrent state that mixed precision would round to 16 bits at every step.

Its error builds up over thousands of tokens, and at a test's length it is lost among bfloat16's other rounding. So this
reads a decoding step's program, and follows each state from the old cache to the new one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxformer._core import static_leaves
from jaxformer._core.dtypes import is_narrow
from jaxformer.analysis.checking import calls
from jaxformer.analysis.checking.comparing import Comparison, described
from jaxformer.analysis.checking.report import Result
from jaxformer.analysis.checking.running import Runner
from jaxformer.site.cache import is_state

_SUMS = {"add", "add_any", "sub", "dot_general", "reduce_sum", "cumsum", "cumlogsumexp", "cumprod", "scatter-add"}
_SQUASHING = {"tanh", "logistic", "erf", "max"}  # What passes through these, as in a plain RNN, is no running sum.
_INNER_PROGRAMS = ("jaxpr", "call_jaxpr", "body_jaxpr", "branches")


class _Way(NamedTuple):
    """One way in which a value depends on an array of the old cache."""

    source: int
    is_rounded: bool = False
    is_summed: bool = False  # Otherwise it was only moved, as in a token shift, and rounding does not build up.


def run(comparison: Comparison) -> Result:
    subject = comparison.subject.looped()
    subject = subject._replace(cfg=subject.cfg.replace(dtype=jnp.bfloat16, causal=True, encoder=subject.cfg.encoder))
    try:
        path = _first_rounded_state(Runner(subject, comparison.sample))
    except Exception as error:
        return Result("skipped", reason=f"in bfloat16 it {described(error)}")
    if path is None:
        return Result("ok", 0.0)
    return Result("FAILED", part=subject.part_at(path), reason="a sum over tokens is rounded to 16 bits at each step")


def _first_rounded_state(runner: Runner) -> str | None:
    """The path of the part that keeps it."""
    hidden, call = static_leaves.hide(runner.subject.params), calls.batched(runner.sample.count, 2)[0]
    cache = runner.shapes_of_cache(hidden, call)
    holders = [_holder(path) for path, _ in jax.tree.leaves_with_path(cache)]
    if not any(holders):
        return None
    program = jax.make_jaxpr(lambda cache: runner.decode(hidden, runner.sample.rows_of(call), cache)[1])(cache)
    outputs = _follow(program, [{_Way(index)} if holder else set() for index, holder in enumerate(holders)])
    for index, ways in enumerate(outputs):
        if _Way(index, True, True) in ways and _Way(index, False, True) not in ways:
            return holders[index]
    return None


def _holder(path: Any) -> str | None:
    """The path of the part that keeps this array of a cache, if it is a state."""
    field, *keys = jax.tree_util.keystr(path, simple=True, separator="\n").split("\n")
    name = next((key for key in keys if is_state(key)), None)
    if name is None or field == "context":
        return None
    return f"blocks.{keys[0]}." * (field == "layers") + name.rpartition(" in ")[2]


def _follow(program: Any, inputs: list[set[_Way]]) -> list[set[_Way]]:
    """The ways of each output of a jaxpr. One turn stands for a whole loop."""
    jaxpr = getattr(program, "jaxpr", program)
    ways = dict(zip(map(id, reversed(jaxpr.invars)), reversed(inputs), strict=False))  # A loop's own come last.
    for step in jaxpr.eqns:
        operands = [ways.get(id(operand), set()) for operand in step.invars]
        if not any(operands) or step.primitive.name in _SQUASHING:
            continue
        inner = jax.tree.leaves([step.params.get(name) for name in _INNER_PROGRAMS])
        if inner:
            results = [set().union(*each) for each in zip(*(_follow(each, operands) for each in inner), strict=True)]
        else:
            is_sum = step.primitive.name in _SUMS
            merged = {way._replace(is_summed=way.is_summed or is_sum) for way in set().union(*operands)}
            results = [merged] * len(step.outvars)
        for output, found in zip(step.outvars, results, strict=True):
            dtype = getattr(output.aval, "dtype", bool)
            if jnp.issubdtype(dtype, jnp.inexact):
                ways[id(output)] = {way._replace(is_rounded=True) for way in found} if is_narrow(dtype) else found
    return [ways.get(id(output), set()) for output in jaxpr.outvars]
