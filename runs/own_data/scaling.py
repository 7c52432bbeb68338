"""How a user's numbers become a network's inputs. The training samples alone decide it.

Arrays are read in blocks, so that no step needs a copy of a whole one in doubles.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from cl_utils.errors import InputError

PIXELS = "pixels, scaled to 0-1"
ONE_RANGE = "scaled to 0-1 by the training set's range"
STANDARDISED = "each feature standardised by the training set"

Samples = tuple[np.ndarray, np.ndarray]  # an array, and the rows of it that are meant


def iter_blocks(*sets: Samples) -> Iterator[np.ndarray]:
    for x, rows in sets:
        step = max(1, 2**20 // x[0].size)
        for start in range(0, len(rows), step):
            yield x[rows[start : start + step]]


class Scale:
    """The scaling of some `training` sets of one shape. An input becomes (x - offset) / divisor."""

    def __init__(self, training: Sequence[Samples]) -> None:
        count = sum(len(rows) for _, rows in training)
        self.low = np.min([block.min(0) for block in iter_blocks(*training)], 0).astype(float)  # of each feature
        self.high = np.max([block.max(0) for block in iter_blocks(*training)], 0).astype(float)
        self.mean = sum(block.sum(0, dtype=float) for block in iter_blocks(*training)) / np.float64(count)
        if (self.low == self.high).all():
            raise InputError("all its inputs are the same, so there is nothing to learn. Check how they were saved.")

        self.levels = 255 if self.high.max() <= 1 else 1  # how many of a byte's levels there are in a unit
        in_range = self.low.min() >= 0 and 64 <= self.levels * self.high.max() <= 255
        are_pixels = in_range and all(are_whole(block, self.levels) for block in iter_blocks(*training))
        self.kind = self.choose_kind(are_pixels)
        self.is_picture = self.kind == PIXELS and (self.low.ndim == 3 or self.low.size >= 256)
        if self.kind == STANDARDISED:
            variance = sum(np.square(block - self.mean).sum(0) for block in iter_blocks(*training)) / count
            self.offset, self.divisor = self.mean, np.where(self.high > self.low, np.sqrt(variance), 1)
        else:
            self.offset, self.divisor = self.low.min(), self.high.max() - self.low.min()

    def choose_kind(self, pixel_values: bool) -> str:
        """Return the kind of scaling. Features that share a unit get one scale, and others are standardised."""
        shape = self.low.shape
        if len(shape) == 1:
            wide = self.levels * self.get_spans(0) >= 64
            picture = wide.all() or (shape[0] >= 256 and wide.mean() > 0.5)  # its border may be faint
            return PIXELS if pixel_values and picture else STANDARDISED
        axes = [axis for axis in range(3) if shape[axis] < 16]  # channels or sensors; a picture's rows may be faint
        if not pixel_values and shape[1] != shape[2]:
            axes = [0, 1, 2]
        if any((self.get_spans(axis) < (self.high.max() - self.low.min()) / 20).any() for axis in axes):
            return STANDARDISED
        return PIXELS if pixel_values else ONE_RANGE

    def get_spans(self, axis: int) -> np.ndarray:
        """Return the range of values in each slice along an axis of a sample, but for the constant ones."""
        others = tuple(other for other in range(self.low.ndim) if other != axis)
        ranges = self.high.max(others) - self.low.min(others)
        return ranges[ranges > 0]

    def apply(self, samples: Samples) -> np.ndarray:
        """Return the samples, scaled: as bytes if they are pixels, and else as floats."""
        x, rows = samples
        inputs = np.empty((len(rows), *x.shape[1:]), np.uint8 if self.kind == PIXELS else np.float32)
        row_count = 0
        for block in iter_blocks(samples):
            if self.kind == PIXELS:
                inputs[row_count : row_count + len(block)] = (block * np.float32(self.levels)).round().clip(0, 255)
            else:
                inputs[row_count : row_count + len(block)] = (block - self.offset) / self.divisor
            row_count += len(block)
        if self.kind == PIXELS and not 1 / 50 < x.mean() / self.mean.mean() < 50:
            raise InputError("some of its images run from 0 to 255, and others from 0 to 1. Save them all alike.")
        return inputs.reshape(-1, 28, 28) if self.kind == PIXELS and x.shape[1:] == (784,) else inputs


def are_whole(x: np.ndarray, factor: int = 1) -> bool:
    """Return True if x times the `factor` is all whole numbers, to within the rounding of half floats."""
    if x.dtype.kind != "f":
        return True
    scaled = x * np.float32(factor)
    return bool(np.abs(scaled - scaled.round()).max() < (0.1 if factor > 1 else 0.001))
