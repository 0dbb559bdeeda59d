"""A learned bias for each bucket of distances."""

import bisect
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer._core import checks, cpu_tuning
from jaxformer._core.parts import Part, field
from jaxformer.kernels.functions import At

_MOST_LISTED = 4096  # Up to this `max_distance`, each distance has an entry of its own, which is quicker to find.


class RelativeBias(Part):
    """T5's relative position bias: a learned number for each head and each bucket of distances.

    It is a score function (Raffel et al., 2020). To the score of each query and key it adds
    `table[bucket(key - query), head]`, where `key` and `query` are integer positions. Put it in the `score` slot of an
    `AttentionParams` for one layer, or of a `StackParams` for all layers. You can also pass it to `attention` as
    `score=`. There is no initialiser, so pass the starting table yourself.

    Half of the buckets hold one distance each. The others grow geometrically up to `max_distance`, and the last bucket
    also holds all greater distances. For example, take 8 buckets, `max_distance=16` and `bidirectional=False`. Keys
    that are 0, 1, 4, 6, 12 and 99 positions before the query then fall in buckets 0, 1, 4, 5, 7 and 7.

    Attributes:
        table: The biases, `[buckets, heads]`. Each direction needs at least 2 buckets.
        max_distance: The distance up to which the buckets grow, at most 2²⁶. It must be more than half of the number
            of buckets in one direction.
        bidirectional: If True, the first half of the table is for keys at or before the query, and the second half is
            for keys after it. If False, a key after the query counts as distance 0.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> bias = jf.RelativeBias(jnp.zeros((32, 2)))  # 32 buckets and 2 heads
        >>> q = jnp.ones((2, 8, 2, 8))
        >>> jf.attention(q, q, q, score=bias).shape
        (2, 8, 2, 8)
    """

    table: Array = field("buckets", "head")
    max_distance: int = field(static=True, default=128)
    bidirectional: bool = field(static=True, default=True)

    finite_everywhere: ClassVar[bool] = True

    def __call__(self, scores: Array, at: At) -> Array:
        table = checks.floats("RelativeBias.table", self.table, "buckets", "heads")
        query, key = (checks.integers("positions for a RelativeBias", x) for x in (at.query, at.key))
        reach = checks.positive_int("max_distance", self.max_distance, checks.MOST_TOKENS)
        # The distances are cut into runs, each of which lies in one bucket.
        starts = np.arange(-reach, reach + 1) if reach <= _MOST_LISTED else self._bucket_starts(len(table), reach)
        by_run = table[self._buckets(starts, len(table), reach)].T.astype(scores.dtype).ravel()

        def run_of(distance: Array) -> Array:
            distance = distance.clip(-reach, reach).astype(jnp.int32)
            if reach <= _MOST_LISTED:
                return distance + reach
            later_starts = starts[1:].astype(np.int32).reshape(*[1] * distance.ndim, -1)
            return (distance[..., None] >= later_starts).sum(axis=-1, dtype=jnp.int32)

        @jax.checkpoint  # Finding the indices again is quicker than keeping them.
        def add(scores: Array, by_run: Array, head: Array, query: Array, key: Array) -> Array:
            def bias(distance: Array) -> Array:
                index = head * len(starts) + run_of(distance)
                return scores + by_run.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

            def pair_by_pair() -> Array:
                return bias(key - query)

            def whole_tile_if_far() -> Array:
                """Most tiles of a long sequence lie wholly in a last bucket, and need one number for each head."""
                least, most = key.min() - query.max(), key.max() - query.min()
                return lax.cond((most <= -reach) | (least >= reach), lambda: bias(most), pair_by_pair)

            return cpu_tuning.on_cpu(whole_tile_if_far, pair_by_pair)  # A GPU would wait for the host at the branch.

        return add(scores, by_run, at.head, query, key)

    def check_heads(self, heads: int) -> None:
        """Check that the table has one column for each head.

        Attention calls this for you.

        Args:
            heads: The number of query heads.

        Raises:
            ValueError: If `table` does not have shape `[buckets, heads]`.
        """
        if jnp.ndim(self.table) != 2 or self.table.shape[1] != heads:
            raise ValueError(f"RelativeBias.table must be [buckets, {heads} heads], got {jnp.shape(self.table)}")

    def _bucket_starts(self, count: int, reach: int) -> np.ndarray:
        """Rising distances from -reach on, among which are all those where the bucket changes."""

        def bucket_behind(size: int) -> int:
            return self._buckets(np.array([-size]), count, reach)[0]

        buckets = range(1, bucket_behind(reach) + 1)
        firsts = np.array([bisect.bisect_left(range(reach), bucket, key=bucket_behind) for bucket in buckets])
        return np.unique([-reach, *(1 - firsts), *firsts])

    def _buckets(self, distance: np.ndarray, count: int, reach: int) -> np.ndarray:
        """The bucket of each distance. It is found in float32, as the published models' were."""
        count = count // 2 if self.bidirectional else count
        if not 0 < (exact := count // 2) < reach:
            raise ValueError(
                "RelativeBias needs at least 2 buckets in each direction, and a max_distance above half of that "
                f"number; got {count} buckets in each direction and max_distance={reach}"
            )
        size = np.abs(distance) if self.bidirectional else np.maximum(-distance, 0)
        growth = np.log(np.maximum(size, exact).astype(np.float32) / exact) / np.float32(np.log(reach / exact))
        far = np.minimum(exact + (growth * (count - exact)).astype(int), count - 1)
        return np.where(size < exact, size, far) + count * (self.bidirectional & (distance > 0))
