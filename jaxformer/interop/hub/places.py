"""Where a weight lies in a checkpoint, and our parts with such a place at each leaf."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxformer.layers.convolution import Convolution
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.linear import Linear
from jaxformer.layers.norms import Norm

# Gives a NumPy view of a tensor with a leaf's entries in order. The leaf is both read and written through it.
View = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Place:
    names: tuple[str, ...]  # Of the tensor. Any of them is read, and the first is written.
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]  # Of the leaf.
    view: View | None = None
    offset: float = 0.0
    default: Callable[[], np.ndarray] | None = None  # For a tensor that files may leave out.
    is_wide: bool = False  # Half precision would spoil it, so it is read in at least float32.

    @property
    def stays_wide(self) -> bool:
        """With an offset too, since 1 + w would lose most of w in half precision."""
        return self.is_wide or bool(self.offset)

    def narrowed(self, shape: tuple[int, ...], view: View) -> Any:
        """The place of a leaf of `shape` that `view` takes from this one."""
        first = self.view or np.asarray
        return dataclasses.replace(self, shape=shape, view=lambda x: view(first(x)))


@dataclasses.dataclass(frozen=True)
class Stacked:
    """A leaf that has one tensor for each entry of its first axis."""

    places: tuple[Place, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.places), *self.places[0].shape)


def tensor(name: str, *shape: int, **options: Any) -> Any:
    return Place((name,), shape, shape, **options)


def transposed(name: str, d_in: int, d_out: int) -> Any:
    """torch.nn.Linear stores [out, in]."""
    return Place((name,), (d_out, d_in), (d_in, d_out), np.transpose)


def split_columns(place: Any, widths: Sequence[int], groups: int = 1) -> list[Any]:
    """The leaves that lie side by side along the last axis. Each of `groups`, such as heads, has its share of each."""
    if place is None:
        return [None] * len(widths)
    if len(widths) == 1:
        return [place]

    def columns(start: int, width: int) -> Any:
        share = slice(start // groups, (start + width) // groups)
        return place.narrowed((*place.shape[:-1], width), lambda x: x.reshape(*x.shape[:-1], groups, -1)[..., share])

    return list(map(columns, itertools.accumulate(widths, initial=0), widths))


def split_linear(linear: Linear, widths: Sequence[int], groups: int = 1) -> list[Linear]:
    """`split_columns` for a kernel and its bias."""
    return list(map(Linear, split_columns(linear.kernel, widths, groups), split_columns(linear.bias, widths, groups)))


def pairs_to_halves(linear: Any) -> Linear:
    """One result of `split_linear`, whose RoPE pairs are stored as (2i, 2i + 1). Ours are (i, i + width / 2)."""

    def reordered(place: Place) -> Any:
        return place.narrowed(place.shape, lambda x: x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2))

    return Linear(reordered(linear.kernel), None if linear.bias is None else reordered(linear.bias))


class Modules(NamedTuple):
    """PyTorch's modules whose names begin with `start`, as our parts."""

    start: str

    def inside(self, name: str) -> "Modules":
        return Modules(f"{self.start}{name}.")

    def tensor(self, name: str, *shape: int, **options: Any) -> Any:
        return tensor(self.start + name, *shape, **options)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.tensor(f"{name}.weight", size))

    def linear(self, name: str, d_in: int, d_out: int, *, bias: bool = False) -> Linear:
        kernel = transposed(f"{self.start}{name}.weight", d_in, d_out)
        return Linear(kernel, self.tensor(f"{name}.bias", d_out) if bias else None)

    def linears(self, name: str, d_in: int, widths: Sequence[int], *, groups: int = 1, bias: bool = False) -> list[Any]:
        """Several maps that lie side by side in one module."""
        return split_linear(self.linear(name, d_in, sum(widths), bias=bias), widths, groups)

    def convolutions(self, name: str, taps: int, widths: Sequence[int], *, bias: bool = False) -> list[Convolution]:
        """Several that lie side by side in one depthwise torch.nn.Conv1d."""
        channels = sum(widths)
        filters = self.tensor(f"{name}.weight", channels, 1, taps).narrowed((taps, channels), lambda x: x[:, 0].T)
        biases = self.tensor(f"{name}.bias", channels) if bias else None
        return list(map(Convolution, split_columns(filters, widths), split_columns(biases, widths)))

    def gated_ffn(self, name: str, d_model: int, d_ff: int) -> FeedForwardParams:
        """With Llama's names."""
        inner = self.inside(name)
        gate, up = inner.linear("gate_proj", d_model, d_ff), inner.linear("up_proj", d_model, d_ff)
        return FeedForwardParams(up, inner.linear("down_proj", d_ff, d_model), gate)
