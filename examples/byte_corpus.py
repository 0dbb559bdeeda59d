"""Files as one stream of bytes, cut into windows and read through memory maps. Used by train_text.py."""

import functools
import hashlib
from pathlib import Path

import numpy as np

START = 256  # The token before each file's first byte.
VOCAB = 257
HELD_OUT = 20  # One window in this many is for validation.


class Corpus:
    """Nothing is decoded, so the files may be in any encoding."""

    def __init__(
        self, paths: list[Path], pattern: str, length: int, exclude: str | None = None, out: Path | None = None
    ) -> None:
        """From folders, take what matches `pattern`, unless it is hidden, under the name `exclude` or under `out`."""

        def wanted(file: Path, folder: Path) -> bool:
            skipped = any(name == exclude or name.startswith(".") for name in file.relative_to(folder).parts)
            return not skipped and not (out and file.resolve().is_relative_to(out.resolve()))

        found = [
            file
            for path in paths
            for file in (sorted(f for f in path.rglob(pattern) if wanted(f, path)) if path.is_dir() else [path])
        ]
        if absent := [path for path in paths if not (path.is_file() or path.is_dir())]:
            raise ValueError(f"{absent[0]} is not a file or a folder")
        self.files = [file for file in found if file.is_file() and file.stat().st_size]
        if not self.files:
            raise ValueError(f"there is no text: the files are empty, or none in the folders matches {pattern!r}")
        sizes = np.array([file.stat().st_size + 1 for file in self.files])
        self.starts, self.length = np.concatenate([[0], sizes.cumsum()]), length
        self.size = int(sizes.sum()) - len(sizes)
        windows = np.arange(self.starts[-1] // length)
        if len(windows) < 2:
            raise ValueError(
                f"the text is too short: {self.size} bytes, and a window each for training and validation takes "
                f"{2 * length}. Give more text or a smaller --length"
            )
        self.train, self.validation = windows[windows % HELD_OUT > 0], windows[windows % HELD_OUT == 0]
        # Enough to notice that a resumed run was given other text, without reading it all.
        self.fingerprint = hashlib.sha256(sizes.tobytes() + self.read(spread(windows, 64)).tobytes()).hexdigest()[:12]

    def read(self, windows: np.ndarray) -> np.ndarray:
        """[windows, length] tokens. A window runs on from one file into the next."""
        rows = np.full((len(windows), self.length), START, np.int32)
        for row, begin in zip(rows, windows * self.length, strict=True):
            first, last = np.searchsorted(self.starts, [begin, begin + self.length - 1], side="right") - 1
            for index in range(first, last + 1):
                offset = self.starts[index] + 1 - begin  # Where the file's first byte falls in this row.
                piece = _mapped(self.files[index])[max(-offset, 0) : self.length - offset]
                row[max(offset, 0) :][: len(piece)] = piece
        return rows

    def training_windows(self, seed: int, step: int, count: int) -> np.ndarray:
        """Each window once per epoch, in an order that depends on the seed and the step alone."""
        epochs, places = np.divmod(np.arange(step * count, (step + 1) * count), len(self.train))
        return self.train[[_order(seed, int(e), len(self.train))[i] for e, i in zip(epochs, places, strict=True)]]

    def bigram_bits(self, validation: np.ndarray) -> float:
        """Bits per byte of a bigram model, counted on up to 200,000 training windows."""
        counts = np.full((VOCAB, VOCAB), 0.01)
        for windows in np.array_split(spread(self.train, 200_000), 50):
            rows = self.read(windows)
            counts += np.bincount((rows[:, :-1] * VOCAB + rows[:, 1:]).ravel(), minlength=VOCAB**2).reshape(VOCAB, -1)
        shares = counts[:, :START] / counts[:, :START].sum(axis=1, keepdims=True)
        rows = self.read(validation)
        is_byte = rows[:, 1:] != START
        return float(-np.log2(shares[rows[:, :-1][is_byte], rows[:, 1:][is_byte]]).mean())


def spread(windows: np.ndarray, most: int) -> np.ndarray:
    """At most `most` of the windows, evenly spaced."""
    return windows[np.linspace(0, len(windows) - 1, min(most, len(windows))).astype(int)]


@functools.lru_cache(maxsize=128)  # Each map holds a file open.
def _mapped(file: Path) -> np.ndarray:
    return np.memmap(file, np.uint8, "r")


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
