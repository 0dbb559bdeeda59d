"""A call's `Scoring`, users' functions included, traced for one pair of a query and a key."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxformer.kernels import tiles
from jaxformer.kernels.backends.mosaic import steps
from jaxformer.kernels.backends.mosaic.hopper import BLOCK
from jaxformer.kernels.backends.mosaic.operations import held_as
from jaxformer.kernels.backends.mosaic.shared import Shared, Value
from jaxformer.kernels.backends.mosaic.steps import LookUp, Read, Step
from jaxformer.kernels.backends.mosaic.tracing import Tracer
from jaxformer.kernels.functions import UserFunction
from jaxformer.kernels.protocol import Call
from jaxformer.kernels.scoring import Scoring


class Pair(NamedTuple):
    """The steps of one pair. The kernel supplies `product`, and in the backward pass `d_score`."""

    product: Step
    score: Step  # -inf where the key is hidden.
    dropout_factor: Step
    d_score: Step
    d_product: Step | None  # In the backward pass only.
    gradients: dict[Read | LookUp, Step]  # The pair's share in the gradient of each learned array that it reads.


def trace(call: Call) -> Pair:
    """Raises `UnsupportedError` if the kernel cannot run the call's functions, or going backward their derivatives."""
    tracer, scoring = Tracer(), _prepared(call)
    product = Step(dtype=np.dtype(np.float32), varies_along=steps.BOTH, needs_gradient=call.backward)
    d_score = Step(dtype=np.dtype(np.float32), varies_along=steps.BOTH)

    def of_one_pair(product: Array, *leaves: Array) -> tuple[Array, Array, Array]:
        scoring_of_pair = jax.tree.unflatten(jax.tree.structure(scoring), leaves)
        allowed = scoring_of_pair.allowed()
        return (
            scoring_of_pair.hide(scoring_of_pair.scores(product)),
            scoring_of_pair.drop(jnp.ones_like(product)),
            jnp.array(True) if allowed is None else allowed,
        )

    types, values = _arguments(scoring, _learned_paths(call))
    product_type = jax.ShapeDtypeStruct((1, 1, 1, 1), jnp.float32)
    score, factor, allowed = tracer.call(of_one_pair, [product_type, *types], [np.full((1, 1, 1, 1), product), *values])
    if not call.backward:
        return Pair(product, score, factor, d_score, None, {})

    def where_allowed(cotangent: Step) -> Step:
        """What a function makes of a hidden pair may be NaN, such as the logarithm of a negative distance."""
        return tracer.apply(lambda allowed, x: jnp.where(allowed, x, 0), allowed, cotangent)

    cotangents = tracer.pull_back(score, d_score)
    d_product = cotangents[product] if product in cotangents else tracer.apply(jnp.zeros_like, product)
    d_product = where_allowed(d_product) if scoring.score_functions else d_product
    gradients = {step: where_allowed(x) for step, x in cotangents.items() if isinstance(step, Read | LookUp)}
    return Pair(product, score, factor, d_score, d_product, gradients)


def _prepared(call: Call) -> Scoring:
    """The scoring of whole blocks, in which the queries and keys that fill them up are hidden."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    padded_queries = tiles.round_up(queries, BLOCK)
    scoring = tiles.pad_scoring(call.scoring.replace(rule_sparsity=None), padded_queries, tiles.round_up(keys, BLOCK))
    if not scoring.score_functions:
        return scoring
    # `where_allowed` takes the place of the guard in `apply_scores`, which has to search a whole tile.
    scoring = scoring.replace(score_functions=tuple(f.replace(is_finite=True) for f in scoring.score_functions))
    if queries < padded_queries:
        is_real = (jnp.arange(padded_queries, dtype=jnp.int32) < queries).reshape(1, 1, -1, 1)
        scoring = scoring.replace(query_valid=is_real if scoring.query_valid is None else is_real & scoring.query_valid)
    return scoring


def _learned_paths(call: Call) -> list[Any]:
    """Padding may add a leaf to the scoring, so the learned ones are known by their paths."""
    paths = [path for path, _ in jax.tree.leaves_with_path(call.scoring)]
    return [paths[index] for index in call.learned]


def _arguments(scoring: Scoring, learned: Sequence[Any]) -> tuple[list[Any], list[Value]]:
    """Each leaf's type and value for one pair, which sees a function's array whole and one entry of any other."""

    def mark(node: Any) -> Any:
        return jax.tree.map(lambda _: isinstance(node, UserFunction), node)

    in_function = jax.tree.leaves(jax.tree.map(mark, scoring, is_leaf=lambda node: isinstance(node, UserFunction)))
    types: list[Any] = []
    values: list[Value] = []
    for (path, leaf), is_whole in zip(jax.tree.leaves_with_path(scoring), in_function, strict=True):
        types.append(jax.ShapeDtypeStruct((1, 1, 1, 1, *leaf.shape[4:]), leaf.dtype))
        if not is_whole:
            values.append(np.full((1, 1, 1, 1), Read.of(leaf.astype(held_as(leaf.dtype)), path in learned)))
        elif len(leaf) == 1:
            values.append(Shared(leaf, path in learned))
        else:
            values.append(Shared(leaf[:, None], path in learned, by_row=True))
    return types, values
