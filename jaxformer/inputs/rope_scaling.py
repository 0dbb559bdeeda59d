"""Ways to extend RoPE to a longer context. Each maps RoPE's frequencies to new frequencies and an amplitude."""

import dataclasses
import math

import numpy as np

from jaxformer._core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's scaling of RoPE for a longer context.

    It divides the low frequencies by `factor`, keeps the high frequencies, and blends those in between. A frequency is
    measured by the number of full rotations that its pair of channels makes in `original_len` tokens. Pass the scaling
    as `Config(rope_scaling=...)`, and give its fields by keyword.

    Attributes:
        factor: The divisor of the low frequencies. It must be at least 1.
        original_len: The context length that the model was first trained at.
        low_turns: A pair that makes fewer rotations than this is slowed by the whole `factor`. The default is 1.
        high_turns: A pair that makes more rotations than this is unchanged. It must be above `low_turns`. The default
            is 4.

    Examples:
        >>> import jaxformer as jf
        >>> scaling = jf.RopeScaling(factor=8.0, original_len=8192)
        >>> cfg = jf.Config(d_model=16, num_heads=2, positions="rope", rope_scaling=scaling)
    """

    factor: float
    original_len: int
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        _check_blend(self)
        checks.number("low_turns", self.low_turns, below=self.high_turns)

    def stretch(self, rates: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        """Scale RoPE's frequencies.

        Args:
            rates: The frequency of each pair of channels in radians per token, `[pairs]`, from the highest to the
                lowest.
            base: RoPE's base, which this scaling does not need.

        Returns:
            The new frequencies, `[pairs]`, and the factor on the rotated queries and keys, which is 1.
        """
        turns = rates * self.original_len / (2 * np.pi)
        return rates * np.interp(turns, [self.low_turns, self.high_turns], [1 / self.factor, 1]), 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearScaling:
    """Linear scaling of RoPE for a longer context, also called position interpolation.

    It divides every frequency by `factor` (Chen et al., 2023). Pass it as
    `Config(rope_scaling=LinearScaling(factor=4))`.

    Attributes:
        factor: The divisor of the frequencies. It must be at least 1.
    """

    factor: float

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, least=1.0)

    def stretch(self, rates: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        """Scale RoPE's frequencies.

        Args:
            rates: The frequency of each pair of channels in radians per token, `[pairs]`, from the highest to the
                lowest.
            base: RoPE's base, which this scaling does not need.

        Returns:
            The new frequencies, `[pairs]`, and the factor on the rotated queries and keys, which is 1.
        """
        return rates / self.factor, 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class YarnScaling:
    """YaRN scaling of RoPE for a longer context.

    Like `RopeScaling`, YaRN (Peng et al., 2023) divides the low frequencies by `factor` and keeps the high frequencies.
    It differs in two ways. The blend between them is linear in the index of the channel pair. And the rotated queries
    and keys are multiplied by `amplitude`. Pass the scaling as `Config(rope_scaling=...)`, and give its fields by
    keyword.

    Attributes:
        factor: The divisor of the low frequencies. It must be at least 1.
        original_len: The context length that the model was first trained at.
        low_turns: A pair that makes fewer full rotations than this in `original_len` tokens is slowed by the whole
            `factor`. The paper calls it α. The default is 1.
        high_turns: A pair that makes more rotations than this is unchanged. It must be at least `low_turns`. The paper
            calls it β. The default is 32.
        amplitude: The factor on the rotated queries and keys. The default, `None`, means `1 + log(factor) / 10`.
        truncate: Whether the two ends of the blend are rounded outwards to whole pairs. The default is `True`.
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
        """Scale RoPE's frequencies.

        Args:
            rates: The frequency of each pair of channels in radians per token, `[pairs]`, from the highest to the
                lowest.
            base: RoPE's base, from which `rates` was computed.

        Returns:
            The new frequencies, `[pairs]`, and the factor on the rotated queries and keys.
        """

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
    """Proportional RoPE (p-RoPE), which rotates only the channel pairs with the highest frequencies.

    The rotating pairs keep the frequencies that they have in a fully rotated head, divided by `factor` (Barbero et al.,
    2025). `Config.rope_fraction` is different: it spreads the whole range of frequencies over the rotating pairs. Pass
    the scaling as `Config(rope_scaling=...)`, and give its fields by keyword.

    Attributes:
        fraction: The fraction of the channel pairs that rotate, from 0 to 1.
        factor: The divisor of their frequencies. It must be at least 1, which is the default.
    """

    fraction: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, least=1.0)
        if checks.number("fraction", self.fraction) > 1:
            raise ValueError(f"fraction must lie in [0, 1], got {self.fraction}")

    def stretch(self, rates: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        """Scale RoPE's frequencies.

        Args:
            rates: The frequency of each pair of channels in radians per token, `[pairs]`, from the highest to the
                lowest.
            base: RoPE's base, which this scaling does not need.

        Returns:
            The new frequencies, `[pairs]`, and the factor on the rotated queries and keys, which is 1.
        """
        is_turning = np.arange(len(rates)) < int(self.fraction * len(rates))
        return np.where(is_turning, rates / self.factor, 0), 1.0


def _check_blend(scaling: RopeScaling | YarnScaling) -> None:
    checks.number("factor", scaling.factor, least=1.0)
    checks.positive_int("original_len", scaling.original_len)
    if checks.number("low_turns", scaling.low_turns) > checks.number("high_turns", scaling.high_turns):
        raise ValueError(f"low_turns must not exceed high_turns, got {scaling.low_turns} and {scaling.high_turns}")


Scaling = RopeScaling | LinearScaling | YarnScaling | ProportionalScaling
