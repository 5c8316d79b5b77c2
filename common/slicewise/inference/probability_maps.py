"""Probability maps on the scan's own grid, made one at a time from a temporary file."""

from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile

import numpy as np

from slicewise.plan.plan import Plan
from slicewise.transforms.grid import ModelGrid

# Parts of a probability map, each with the same part of a label map.
Pairs = Iterable[tuple[np.ndarray, np.ndarray]]
# The rest of a float32 up to 1 fits 16 bits. float16 is about as exact, but numpy converts tiny values to it slowly.
_DROPPED_BITS = 14


class ProbabilityMaps:
    """Yields each label value with its map, once a scan's slices have passed through `keeping`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def keeping(self, slices: Iterator[np.ndarray], grid: ModelGrid) -> Iterator[np.ndarray]:
        """Pass the slices on, and keep a copy of them in a temporary file."""
        self._grid = grid
        with TemporaryFile() as file:
            self._kept = np.memmap(file, np.uint16, "w+", shape=(self._plan.out_channels, *grid.shape))
        for index, scores in enumerate(slices):
            self._kept[:, index] = (scores.view(np.int32) + 2 ** (_DROPPED_BITS - 1)) >> _DROPPED_BITS
            yield scores

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for value, number in self._plan.class_of.items():
            yield value, self._grid.restore_score(self._slices(number))

    def beside(self, labels: np.ndarray) -> Iterator[tuple[int, Pairs]]:
        """Each map in slices, paired with those of `labels`, so that none is ever whole. What is left out is 0."""
        cropped = np.ascontiguousarray(self._grid.order.turn(labels)[self._grid.box])
        for value, number in self._plan.class_of.items():
            pairs = zip(self._grid.scores_in_box(self._slices(number)), cropped, strict=True)
            # After a coarse pass, most slices are all 0. The first stays, to show that there is a map.
            yield value, (pair for index, pair in enumerate(pairs) if not index or pair[0].max() > 0)

    def _slices(self, number: int) -> Iterator[np.ndarray]:
        return ((plane.astype(np.int32) << _DROPPED_BITS).view(np.float32) for plane in self._kept[number])
