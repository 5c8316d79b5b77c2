"""Probability maps on the scan's own grid, made one at a time from a temporary file."""

from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile

import cv2
import numpy as np

from slicewise.plan.plan import Plan
from slicewise.transforms.grid import ModelGrid
from slicewise.transforms.resampling import blend, resize, weighted_slices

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
        # After a coarse pass, most slices of most maps are all 0.
        self._is_held = np.zeros(self._kept.shape[:2], bool)
        for index, scores in enumerate(slices):
            for number, plane in enumerate(scores):
                if cv2.hasNonZero(plane):
                    self._is_held[number, index] = True
                    self._kept[number, index] = (plane.view(np.int32) + 2 ** (_DROPPED_BITS - 1)) >> _DROPPED_BITS
            yield scores

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for value, number in self._plan.class_of.items():
            yield value, self._grid.restore_score(map(_unpacked, self._kept[number]))

    def beside(self, labels: np.ndarray) -> Iterator[tuple[int, Pairs]]:
        """Each map in slices, paired with those of `labels`, so that none is ever whole. What is left out is 0."""
        cropped = np.ascontiguousarray(self._grid.order.turn(labels)[self._grid.box])
        for value, number in self._plan.class_of.items():
            yield value, self._pairs(number, cropped)

    def _pairs(self, number: int, labels: np.ndarray) -> Pairs:
        held = zip(self._kept[number], self._is_held[number], strict=True)
        planes = (_unpacked(plane) if is_held else None for plane, is_held in held)
        for parts, drawn in zip(weighted_slices(planes, self._grid.shape[0], len(labels)), labels, strict=True):
            if parts := [(plane, weight) for plane, weight in parts if plane is not None]:
                scores = resize(blend(parts), drawn.shape)
                left, top, width, height = cv2.boundingRect((scores > 0).view(np.uint8))
                box = np.s_[top : top + height + 1, left : left + width + 1]
                yield scores[box], drawn[box]
        # This shows that there is a map, even if it is 0 throughout.
        if not self._is_held[number].any():
            yield np.zeros(labels.shape[1:], np.float32), labels[0]


def _unpacked(plane: np.ndarray) -> np.ndarray:
    return (plane.astype(np.int32) << _DROPPED_BITS).view(np.float32)
