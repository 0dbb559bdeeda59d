"""A learned bias for each bucket of distances."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxformer._core import checks, parts
from jaxformer.kernels.functions import At


@parts.part
class RelativeBias(struct.PyTreeNode):
    """A score part that adds `table[bucket(key - query), head]` (Raffel et al., 2020).

    Half of the buckets hold one distance each. The others grow geometrically up to `max_distance`, and the last holds
    all beyond. If `bidirectional`, keys after the query have their own half of the table; otherwise they count as 0.

    >>> bias = RelativeBias(jnp.arange(8.0)[:, None], max_distance=16, bidirectional=False)
    >>> bias(jnp.zeros(6), At(0, 0, jnp.array([0, 1, 4, 6, 12, 99]), 0)).tolist()
    [0.0, 1.0, 4.0, 5.0, 7.0, 7.0]
    """

    table: Array = parts.array("buckets", "head")
    max_distance: int = parts.setting(128)
    bidirectional: bool = parts.setting(True)

    finite_everywhere: ClassVar[bool] = True

    def __call__(self, scores: Array, at: At) -> Array:
        table = checks.floats("RelativeBias.table", self.table, "buckets", "heads")
        query, key = (checks.integers("positions for a RelativeBias", x) for x in (at.query, at.key))
        reach = checks.positive_int("max_distance", self.max_distance, checks.MOST_TOKENS)
        by_distance = table[self._buckets(len(table), reach)].T.astype(scores.dtype).ravel()

        @jax.checkpoint  # Finding the indices again is quicker than keeping them.
        def add(scores: Array, by_distance: Array, head: Array, query: Array, key: Array) -> Array:
            def bias(distance: Array) -> Array:
                index = head * (2 * reach + 1) + (distance.clip(-reach, reach) + reach).astype(jnp.int32)
                return scores + by_distance.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

            # Most tiles of a long sequence lie wholly in a last bucket, and need one number for each head.
            least, most = key.min() - query.max(), key.max() - query.min()
            return lax.cond((most <= -reach) | (least >= reach), lambda: bias(most), lambda: bias(key - query))

        return add(scores, by_distance, at.head, query, key)

    def check_heads(self, heads: int) -> None:
        if jnp.ndim(self.table) != 2 or self.table.shape[1] != heads:
            raise ValueError(f"RelativeBias.table must be [buckets, {heads} heads], got {jnp.shape(self.table)}")

    def _buckets(self, count: int, reach: int) -> np.ndarray:
        """The bucket of each distance from -reach to reach. It is found in float32, as the published models' were."""
        distance = np.arange(-reach, reach + 1)
        count = count // 2 if self.bidirectional else count
        if not 0 < (exact := count // 2) < reach:
            raise ValueError("RelativeBias needs 2 buckets or more each way, and max_distance above half of them")
        size = np.abs(distance) if self.bidirectional else np.maximum(-distance, 0)
        growth = np.log(np.maximum(size, exact).astype(np.float32) / exact) / np.float32(np.log(reach / exact))
        far = np.minimum(exact + (growth * (count - exact)).astype(int), count - 1)
        return np.where(size < exact, size, far) + count * (self.bidirectional & (distance > 0))
