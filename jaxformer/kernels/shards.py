"""How a call is split over a mesh: by batch and by heads, so that devices need not talk, and by queries."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxformer._core import layouts


class Shards:
    """The split of q and k over a mesh's Explicit axes, which is read from q's type."""

    def __init__(self, q: Array, k: Array) -> None:
        self.every_axis = False
        *self.batch, length, heads, _ = layouts.spec(q)
        # Inside a shard_map there is no second one, in which devices could exchange keys.
        is_split = layouts.ways(length, q, k) > 1 and not layouts.mesh_of(q, k).manual_axes
        self.length = length if is_split else None
        self.heads = heads if heads and k.shape[-2] % layouts.ways(heads, q, k) == 0 else None

    @classmethod
    def over_every_axis(cls, q: Array, k: Array) -> "Shards":
        """The split over Auto axes too, for arrays with one batch axis. The compiler cannot split a fused kernel.

        How it has laid the arrays out is not known yet, so this follows custom: the last axis of several is for the
        heads, and the others are for the batch. A wrong guess costs an exchange between devices, never a wrong result.
        """
        self, mesh = cls(q, k), layouts.mesh_of(q, k)
        self.every_axis = True
        splits = {"batch": layouts.names(self.batch[0]), "heads": layouts.names(self.heads)}
        sizes = {"batch": q.shape[0], "heads": k.shape[2]}
        for name in mesh.auto_axes:
            for_heads = name == mesh.axis_names[-1] and len(mesh.axis_names) > 1
            for axis in ("heads", "batch") if for_heads else ("batch", "heads"):
                if isinstance(sizes[axis], int) and sizes[axis] % layouts.ways((*splits[axis], name), q, k) == 0:
                    splits[axis] += (name,)
                    break
        self.batch, self.heads = [splits["batch"] or None], splits["heads"] or None
        return self

    @property
    def tokens(self) -> tuple[Any, ...]:
        """How arrays that start [*batch, T, heads] are split."""
        return (*self.batch, self.length, self.heads)

    @property
    def all_keys(self) -> tuple[Any, ...]:
        """The same for arrays that every device holds at their whole length."""
        return (*self.batch, None, self.heads)

    @property
    def scores(self) -> tuple[Any, ...]:
        """How arrays that start [*batch, heads, T] are split."""
        return (*self.batch, self.heads, self.length)

    def like_scores(self, x: Array) -> tuple[Any, ...]:
        """How an array that broadcasts against the scores is split."""
        return tuple(None if size == 1 else part for part, size in zip(self.scores, x.shape, strict=False))

    def sharing(self, x: Array) -> tuple[str, ...]:
        """The mesh axes that split the scores, and along which every device holds all of such an array."""
        unsplit = [part for part, size in zip(self.scores, x.shape, strict=False) if size == 1]
        return tuple(name for part in unsplit for name in layouts.names(part))

    def run(
        self, fn: Callable[..., Any], tokens: tuple[Array, ...], scores: Any, *, whole: int = 0, out: Any = None
    ) -> Any:
        """`fn(*tokens, scores)` on each device's share: of arrays like q, and of a tree like the scores.

        The last `whole` of `tokens` are keys or values that are not split along their length.
        """
        parts = (*[self.tokens] * (len(tokens) - whole), *[self.all_keys] * whole, self.scores)
        return layouts.per_device(fn, (*tokens, scores), parts, out or self.tokens, every_axis=self.every_axis)
