"""Ways to stretch RoPE to a longer context. Each turns the channels' rates into new rates and an amplitude."""

import dataclasses
import math

import numpy as np

from jaxformer._core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's stretch of RoPE to a longer context.

    A channel that turns fewer than `low_turns` times in `original_len` tokens is slowed by `factor`. One that turns
    more than `high_turns` times is kept, and those between are blended.
    """

    factor: float
    original_len: int
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        _check_blend(self)

    def stretch(self, rates: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        turns = rates * self.original_len / (2 * np.pi)
        return rates * np.interp(turns, [self.low_turns, self.high_turns], [1 / self.factor, 1]), 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearScaling:
    """Every channel is slowed by `factor` (Chen et al., 2023)."""

    factor: float

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, least=1.0)

    def stretch(self, rates: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        return rates / self.factor, 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class YarnScaling:
    """YaRN (Peng et al., 2023): as `RopeScaling`, but blended by the channel's index, and with longer waves.

    `amplitude` multiplies the turned queries and keys, and is 1 + log(factor) / 10 by default. With `truncate`, the
    blend starts and ends at whole channels.
    """

    factor: float
    original_len: int
    low_turns: float = 1.0
    high_turns: float = 32.0
    amplitude: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        _check_blend(self)
        checks.number("low_turns", self.low_turns, least=1e-9)
        checks.number("amplitude", 1 if self.amplitude is None else self.amplitude)
        checks.flag("truncate", self.truncate)

    def stretch(self, rates: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        def pair_with(turns: float) -> float:
            return len(rates) * math.log(self.original_len / (2 * math.pi * turns), base)

        first, last = pair_with(self.high_turns), pair_with(self.low_turns)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(rates) - 1)
        slowed = np.clip((np.arange(len(rates)) - first) / (last - first or 0.001), 0, 1)
        amplitude = 1 + math.log(self.factor) / 10 if self.amplitude is None else self.amplitude
        return rates * (1 - slowed + slowed / self.factor), amplitude


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProportionalScaling:
    """p-RoPE (Barbero et al., 2025): only the fastest `fraction` of the channel pairs turn, slowed by `factor`.

    The pairs that turn keep the rates that they have in a whole head. With `Config(rope_fraction=)`, they would
    instead span the whole range of rates.
    """

    fraction: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, least=1.0)
        if checks.number("fraction", self.fraction) > 1:
            raise ValueError(f"fraction must lie in [0, 1], got {self.fraction}")

    def stretch(self, rates: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        is_turning = np.arange(len(rates)) < int(self.fraction * len(rates))
        return np.where(is_turning, rates / self.factor, 0), 1.0


def _check_blend(scaling: RopeScaling | YarnScaling) -> None:
    checks.number("factor", scaling.factor, least=1.0)
    checks.positive_int("original_len", scaling.original_len)
    checks.number("low_turns", scaling.low_turns, below=checks.number("high_turns", scaling.high_turns))


Scaling = RopeScaling | LinearScaling | YarnScaling | ProportionalScaling
