"""What a kernel is, and what it is told about a call and about the hardware."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxformer.kernels.scoring import Scoring

# The most scores that a GPU or TPU holds at once, per device: 512 MiB in float32.
SCORE_BUDGET = 2**27


class Target(NamedTuple):
    """What a call is being compiled for. It may not be the machine that compiles it."""

    platform: str = "unknown"
    device_kind: str = ""  # Empty where the devices are not at hand.
    compute_capability: float | None = None
    devices: int = 1  # How many the compiler may still split the call between.
    ways: int = 1  # Into how many shares its batch and heads can be split between them.
    has_mesh: bool = False  # Whether those devices are known as a mesh, so that we can split the call ourselves.
    exported: bool = False
    several_platforms: bool = False


class Call(NamedTuple):
    """One pass of attention over arrays with exactly one batch axis. To choose a kernel, shapes stand in for them."""

    q: Array  # [batch, T, heads, head_dim]
    k: Array  # [batch, S, kv_heads, head_dim]
    v: Array
    scoring: Scoring
    backward: bool = False
    learned: tuple[int, ...] = ()  # The leaves of `scoring` whose gradients the backward pass must give too.
    through_logsumexp: bool = False  # Whether the backward pass gets a cotangent of the logsumexp.

    def features(self) -> set[str]:
        beyond_scoring = {
            "gradients for a bias, positions or arrays in a score function": self.learned,
            "gradients through the logsumexp": self.through_logsumexp,
            "values whose width is not head_dim": self.v.shape[-1] != self.q.shape[-1],
        }
        return self.scoring.features() | {name for name, is_used in beyond_scoring.items() if is_used}

    def fits_budget(self, target: Target) -> bool:
        batch, queries, heads, _ = self.q.shape
        return isinstance(batch, int) and batch * heads * queries * self.k.shape[1] <= SCORE_BUDGET * target.ways


def _no_objection(call: Call, target: Target) -> None:
    return None


class Kernel(NamedTuple):
    """A way to compute attention.

    The two passes share only the output and each query's logsumexp [batch, T, heads]: the log of the sum of
    exp(score) over the keys that it sees, in at least float32, and -inf if it sees none. So one kernel's backward
    pass can follow another's forward pass.

    Attributes:
        forward: `(call, target) -> out, logsumexp`.
        backward: `(call, target, out, logsumexp, d_out) -> dq, dk, dv`, then a cotangent for each of `call.learned`.
            With `call.through_logsumexp`, `d_logsumexp` follows `d_out`.
        supports: the features that it implements. None for a kernel that leaves them all to `Scoring`'s own methods.
        refusal: why else it cannot take a call, if it cannot.
        caution: why `auto` leaves a call alone that it could take.
        platform: what a fused kernel is written for. Such a kernel is opaque to the compiler, which cannot split it.
        needs: the names that it takes from `unstable`.
    """

    name: str
    forward: Callable[..., tuple[Array, Array]]
    backward: Callable[..., tuple[Array, ...]]
    supports: frozenset[str] | None = None
    refusal: Callable[[Call, Target], Any] = _no_objection
    caution: Callable[[Call, Target], Any] = _no_objection
    platform: str | None = None
    needs: tuple[str, ...] = ()
