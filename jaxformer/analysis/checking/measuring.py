"""How far two results lie apart. Each measure is relative, and is infinite if there is a NaN."""

import numpy as np

from jaxformer.analysis.checking.calls import JUNK, Call

BANNED = -9000  # A head rules a logit out with -1e4 or less.
OUTLIER = 100  # A value this many times a token's median says nothing of the size of its others.


class Expected:
    """The values [count, length, …] that each sequence gives alone, or [count, …] if they are pooled.

    Each token is measured by its own size, since some published models make one token thousands of times larger than
    the others. A token below the median size is measured by that.
    """

    def __init__(self, values: np.ndarray, *, is_pooled: bool = False) -> None:
        self.is_pooled, self.shape = is_pooled, values.shape[1 if is_pooled else 2 :]
        self.values = _as_floats(values).reshape(len(values), 1 if is_pooled else values.shape[1], -1)
        sizes = np.apply_along_axis(_size, -1, self.values)
        self.sizes = np.maximum(sizes, max(np.median(sizes), 1e-30))[..., None]

    def fits(self, call: Call, found: np.ndarray) -> bool:
        return found.shape == call.tokens.shape[: 1 if self.is_pooled else 2] + self.shape

    def difference(self, call: Call, found: np.ndarray) -> float:
        """The largest error in a real token, or in a pooled row."""
        if not self.fits(call, found):
            raise ValueError(f"the output's shape is {found.shape} for tokens of shape {call.tokens.shape}")
        tokens = np.zeros((len(found), 1), int) if self.is_pooled else call.tokens
        rows, slots = np.nonzero(tokens != JUNK)
        at = call.sequences[rows], tokens[rows, slots]
        found, expected = _as_floats(found).reshape(*tokens.shape, -1)[rows, slots], self.values[at]
        is_ruled_out = (found == -np.inf) & (expected == -np.inf)
        found[is_ruled_out] = expected[is_ruled_out] = 0
        if not (np.isfinite(found).all() and np.isfinite(expected).all()):
            return np.inf
        return float((abs(found - expected) / np.maximum(abs(expected), self.sizes[at])).max(initial=0))


def _as_floats(x: np.ndarray) -> np.ndarray:
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)


def _size(token: np.ndarray) -> float:
    ordinary = abs(token[np.isfinite(token) & (token.real > BANNED) & (token != 0)])
    return float(min(ordinary.max(), OUTLIER * np.median(ordinary))) if ordinary.size else 0.0


def of_weights(found: list[np.ndarray], expected: list[np.ndarray]) -> list[float]:
    """Each gradient's error over its norm. One that should be zero, as a key's bias, is measured by the others'."""
    norms = [_norm(x) for x in expected]
    least = 0.1 * np.median([norm for norm in norms if 0 < norm < np.inf] or [1e-30])
    return [_share(_norm(a - b), max(norm, least)) for a, b, norm in zip(found, expected, norms, strict=True)]


def of_tokens(call: Call, found: np.ndarray, alone: np.ndarray) -> float:
    """The same for gradients [rows, length, …], which must be zero at junk. Whole inputs have no axis of tokens."""
    expected = alone[call.sequences]
    if (call.tokens == JUNK).any():
        expected = alone.reshape(len(alone), -1, found[0].size // call.tokens.shape[1])[
            call.sequences[:, None], call.tokens
        ]
        expected[call.tokens == JUNK] = 0
    return _share(_norm(found.ravel() - expected.ravel()), max(_norm(expected), 1e-30))


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(x)))


def _share(error: float, size: float) -> float:
    return float(error / size) if np.isfinite(error) else np.inf
