"""Sliding-window inference over a whole volume, streamed in slabs along z."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slicewise.inference.tiling import Span, blending_weights, spans, tile_starts, tiles_over
from slicewise.plan.plan import PLANE_AXES, Plan, Plane
from slicewise.transforms.slicing import along, cut_tiles, tile_overlap
from slicewise_data.core.boxes import Box, box_above, grow, whole

# Maps tiles (N, C, H, W) to class probabilities (N, K, H, W).
Predictor = Callable[[np.ndarray], np.ndarray]

SLAB_SLICES = 8
# Further planes look only where the first gave some structure at least this probability, and a margin around.
_WORTH_ANOTHER_LOOK = 0.1
_MARGIN = 2
# A class below this throughout a slice cannot win next to it either, and is not interpolated.
_NEGLIGIBLE = 0.02


def probability_slices(
    image: np.ndarray, plan: Plan, predict: Predictor, wanted: Callable[[slice], np.ndarray] | None = None
) -> Iterator[np.ndarray]:
    """Yield (classes, y, x) probabilities for each z of a prepared image. Only one slab of them exists at a time.

    `wanted` gives the voxels of some slices that axial tiles must cover. By default that is the body.
    """
    depth, height = len(image), plan.patch_size[0]
    if plan.planes == ["axial"]:
        height = SLAB_SLICES
        starts = list(range(0, depth, height))
    else:
        starts = tile_starts(slice(0, depth), height, depth)
    empty = image.min(axis=(0, 1, 2)) if plan.body_threshold is not None else None
    planes = sorted(plan.planes, key=PLANE_AXES.__getitem__)
    carried = np.zeros((plan.out_channels, 0, *image.shape[1:3]), np.float32)
    for start, following, weights in zip(starts, [*starts[1:], depth], blending_weights(starts, height), strict=True):
        first, last = max(start, 0), min(start + height, depth)
        sums = np.zeros((plan.out_channels, last - first, *image.shape[1:3]), np.float32)
        sums[:, : carried.shape[1]] = carried
        slab = _Slab(image, plan, predict, sums, first, start, weights)
        for plane in planes:
            if plane == "axial":
                # The overlap with the previous slab already holds its axial predictions.
                for band in range(first + carried.shape[1], last, SLAB_SLICES):
                    slices = slice(band, min(band + SLAB_SLICES, last))
                    if wanted:
                        slab.cover(band, wanted(slices))
                    else:
                        slab.add(plane, _body_box(image, slices, empty))
            else:
                slab.add(plane, _body_box(image, slice(first, last), empty) if plane == planes[0] else slab.found())
        for scores in sums[:, : following - first].swapaxes(0, 1):
            # Every layer's probabilities sum to the same weight.
            total = scores[plan.layer_channels[0]].sum(axis=0)
            unseen = total == 0
            total[unseen] = 1
            for channels in plan.layer_channels:
                scores[channels.start][unseen] = 1
            yield scores / total
        carried = sums[:, following - first :]


def likely_classes(probabilities: np.ndarray) -> dict[int, np.ndarray]:
    """Of one layer's (classes, y, x) probabilities, those of the classes that may win somewhere."""
    peaks = probabilities.max(axis=(1, 2))
    numbers = np.flatnonzero(peaks >= min(_NEGLIGIBLE, peaks.max()))
    return dict(zip(numbers.tolist(), probabilities[numbers], strict=True))


def count_tiles(shape: Sequence[int], plan: Plan) -> int:
    """The most tiles that a volume of this (z, y, x) shape can take."""
    total = 0
    for plane in plan.planes:
        count, *sides = along(np.empty((*shape, 0)), plane).shape[:3]
        per_side = (
            len(tile_starts(slice(0, side), size, side)) for side, size in zip(sides, plan.patch_size, strict=True)
        )
        total += count * math.prod(per_side)
    return total


class _Slab:
    """Sums weighted predictions for the slices from `first` on. Upright tiles have their top edge at `top`."""

    def __init__(
        self,
        image: np.ndarray,
        plan: Plan,
        predict: Predictor,
        sums: np.ndarray,
        first: int,
        top: int,
        weights: np.ndarray,
    ) -> None:
        self.image, self.plan, self.predict, self.sums = image, plan, predict, sums
        self.first, self.top, self.weights = first, top, weights

    def found(self) -> Box | None:
        structures = np.sum([self.sums[channels][1:].sum(axis=0) for channels in self.plan.layer_channels], axis=0)
        box = box_above(structures, _WORTH_ANOTHER_LOOK)
        return box and grow(box, [_MARGIN] * 3, self.sums.shape[1:])

    def add(self, plane: Plane, box: Box | None) -> None:
        """Predict all of a box, in slices of one plane."""
        if box is None:
            return
        axis = PLANE_AXES[plane]
        extents, limits = box[:axis] + box[axis + 1 :], along(self.image, plane).shape[1:3]
        rows, columns = map(spans, extents, self.plan.patch_size, limits, strict=True)
        if plane != "axial":
            rows = [(self.top, self.weights)]
        for begin in range(box[axis].start, box[axis].stop, SLAB_SLICES):
            slices = range(begin, min(begin + SLAB_SLICES, box[axis].stop))
            self._predict(plane, [_Stack(slices, row, column) for row, column in itertools.product(rows, columns)])

    def cover(self, begin: int, wanted: np.ndarray) -> None:
        """Predict the axial tiles that hold the `wanted` voxels of the slices from `begin` on."""
        stacks = [
            _Stack(range(index, index + 1), row, column)
            for index, pixels in enumerate(wanted, start=begin)
            for row, column in tiles_over(pixels, self.plan.patch_size)
        ]
        if stacks:
            self._predict("axial", stacks)

    def _predict(self, plane: Plane, stacks: Sequence[_Stack]) -> None:
        image, target = along(self.image, plane), np.moveaxis(self.sums, PLANE_AXES[plane] + 1, 0)
        slice_offset, row_offset = (self.first, 0) if plane == "axial" else (0, self.first)
        inputs = [cut_tiles(image, slices, (row[0], column[0]), self.plan) for slices, row, column in stacks]
        outputs = np.split(self.predict(np.concatenate(inputs)), np.cumsum([len(tiles) for tiles in inputs[:-1]]))
        for (slices, (row, down), (column, across)), scores in zip(stacks, outputs, strict=True):
            inside, placed = tile_overlap((row - row_offset, column), self.plan.patch_size, target.shape[2:])
            scores *= np.outer(down, across)
            target[slices.start - slice_offset : slices.stop - slice_offset][(..., *inside)] += scores[(..., *placed)]


class _Stack(NamedTuple):
    """The tiles at one place in several slices."""

    slices: range
    row: Span
    column: Span


def _body_box(image: np.ndarray, slices: slice, empty: np.ndarray | None) -> Box | None:
    """The part of these slices that is not air."""
    if empty is None:
        return (slices, *whole(image.shape[1:3]))
    box = box_above((image[slices] != empty).any(axis=-1))
    return box and (slices, *grow(box[1:], [_MARGIN] * 2, image.shape[1:3]))
