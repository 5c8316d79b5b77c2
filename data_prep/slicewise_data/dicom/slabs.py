"""Bringing what was drawn in parallel planes onto a series' slices. Each plane stands for a slab around it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slicewise_data.core.boxes import box_above
from slicewise_data.dicom.headers import Frame
from slicewise_data.dicom.placement import pixel_to_patient
from slicewise_data.dicom.stacks import heights

# Slabs are half open. This keeps a slice that lies right on a border from flickering with rounding.
_NUDGE_MM = 1e-3


@dataclass(frozen=True)
class Slabs:
    """Planes in order along `normal`. The one at `levels[n]` fills from `low[n]` up to `high[n]`, in mm."""

    normal: np.ndarray
    levels: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, normal: np.ndarray, levels: np.ndarray, thickness: float, joined: np.ndarray) -> Slabs:
        """Slabs of one thickness, which may be 0. Each pair of neighbours that is `joined` meets halfway instead."""
        low, high = levels - thickness / 2, levels + thickness / 2
        halfway = (levels[1:] + levels[:-1]) / 2
        meet = joined | (np.diff(levels) < thickness)
        low[1:][meet] = high[:-1][meet] = halfway[meet]
        return cls(normal, levels, low, high)

    def at(self, levels: np.ndarray) -> np.ndarray:
        """The number of the slab at each level, or -1."""
        numbers = np.searchsorted(self.low, levels + _NUDGE_MM, side="right") - 1
        return np.where(levels + _NUDGE_MM < self.high[numbers], numbers, -1)

    def by_slice(self, frames: Sequence[Frame]) -> dict[int, int]:
        """For planes that are parallel to the slices: the plane that each slice takes, if any."""
        levels = heights(frames)
        taken = {number: int(plane) for number, plane in enumerate(self.at(levels)) if plane >= 0}
        # A piece so thin that it falls between two slices goes to the nearer.
        pieces = np.cumsum([0, *(self.low[1:] > self.high[:-1])])
        shown = {pieces[plane] for plane in taken.values()}
        nearest, distances = nearest_slices(self.levels, levels)
        reach = np.gradient(levels) / 2 + 0.01
        for plane in np.argsort(distances).tolist():
            number = int(nearest[plane])
            if pieces[plane] not in shown and distances[plane] <= reach[number]:
                taken.setdefault(number, plane)
                shown.add(pieces[plane])
        return taken

    def sampled(self, pixels: np.ndarray, axes: np.ndarray, corners: np.ndarray, frames: Sequence[Frame]) -> np.ndarray:
        """For planes at any angle: the (planes, rows, columns) `pixels` at the centre of each voxel of the slices.

        `axes @ point - corners[n]` is the (row, column) of an LPS point in plane n.
        """
        mask = np.zeros((len(frames), *frames[0].matrix), bool)
        box = box_above(pixels)
        if box is None:
            return mask
        to_planes = np.vstack([axes, self.normal])
        first = [*(corners.min(axis=0) + np.array([box[1].start, box[2].start]) - 1), self.low[box[0].start]]
        last = [*(corners.max(axis=0) + np.array([box[1].stop, box[2].stop])), self.high[box[0].stop - 1]]
        hull = np.linalg.solve(to_planes, np.array(list(itertools.product(*zip(first, last, strict=True)))).T)
        for number, frame in enumerate(frames):
            to_patient = pixel_to_patient(frame)
            columns, rows, above = np.linalg.solve(to_patient[:3, :3], hull - to_patient[:3, 3:])
            if above.min() > _NUDGE_MM or above.max() < -_NUDGE_MM:
                continue
            window = np.s_[_span(rows, frame.matrix[0]), _span(columns, frame.matrix[1])]
            row, column = np.ogrid[window]
            *within, level = (line[0] * column + line[1] * row + line[3] for line in to_planes @ to_patient[:3])
            plane = self.at(level)
            at = [np.floor(within[axis] - corners[plane, axis] + 0.5).astype(int) for axis in (0, 1)]
            inside = (plane >= 0) & (at[0] >= 0) & (at[0] < pixels.shape[1]) & (at[1] >= 0) & (at[1] < pixels.shape[2])
            mask[number][window][inside] = pixels[plane[inside], at[0][inside], at[1][inside]]
        return mask


def nearest_slices(levels: np.ndarray, slice_levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each level, the number of the nearest slice and its distance."""
    nearest = np.searchsorted((slice_levels[1:] + slice_levels[:-1]) / 2, levels)
    return nearest, np.abs(slice_levels[nearest] - levels)


def same_plane_mm(frames: Sequence[Frame]) -> float:
    """How far apart two levels may be and still be one plane: positions are often rounded to one decimal."""
    return min(0.15, 0.3 * float(np.diff(heights(frames)).min()))


def planes_among(levels: np.ndarray, tolerance: float) -> list[np.ndarray]:
    """The indices of the `levels` in each plane, lowest plane first."""
    order = np.argsort(levels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(levels[order]) > tolerance) + 1)


def voxel_depth(normal: np.ndarray, frames: Sequence[Frame]) -> float:
    """The thinnest slab across `normal` that leaves no holes among the voxels of the slices."""
    steps = pixel_to_patient(frames[0])[:3, :3] * (1, 1, np.median(np.diff(heights(frames))))
    return float(np.abs(normal @ steps).max())


def _span(positions: np.ndarray, size: int) -> slice:
    start, stop = np.clip([np.floor(positions.min()), np.ceil(positions.max()) + 1], 0, size)
    return slice(int(start), int(stop))
