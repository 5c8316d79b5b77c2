"""Where each slice of a stack lies on an orthogonal grid, and the way from that grid back to the slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.volume import LPS_TO_RAS
from slicewise_data.dicom.headers import Frame
from slicewise_data.dicom.stacks import normal_of

# Positions rounded to one decimal are up to 0.09 mm off.
_ROUNDING_MM = 0.1
# A gap is bridged if it is no more than one missing slice, or no more than this.
_BRIDGED_STEPS, _BRIDGED_MM = 2.2, 5.0


@dataclass(frozen=True)
class Placement:
    """Under gantry tilt a slice moves by whole pixels: it keeps its values, within half a pixel of its place."""

    affine: np.ndarray
    # (slices, rows, columns) of the grid, and (rows, columns) of a source slice.
    shape: tuple[int, int, int]
    matrix: tuple[int, int]
    # Per source slice: its height in grid slices, and the (row, column) of its first pixel.
    levels: np.ndarray
    corners: np.ndarray
    note: str = ""

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> Placement:
        """The grid for frames that are in order along their normal."""
        first = frames[0]
        normal = normal_of(first)
        across = np.array(first.orientation[:3]) / np.linalg.norm(first.orientation[:3])
        axes = np.array([normal, np.cross(normal, across), across])
        local = np.array([frame.position for frame in frames]) @ axes.T
        heights, sideways = local[:, 0], local[:, 1:] - local[0, 1:]
        _refuse_large_gaps(heights, frames)
        span, causes = heights[-1] - heights[0], []

        count, step = len(frames), span / (len(frames) - 1)
        levels = np.arange(count, dtype=float)
        if np.abs(heights - heights[0] - step * levels).max() > min(max(_ROUNDING_MM, 0.02 * step), 0.3 * step):
            count, cause = _slice_count(heights)
            step = span / (count - 1)
            levels = (heights - heights[0]) / step
            levels = np.where(np.abs(levels - levels.round()) * step < _ROUNDING_MM, levels.round(), levels)
            causes.append(cause)
        corners = np.zeros((len(frames), 2), int)
        if np.abs(sideways).max() > _ROUNDING_MM + 1e-4 * span:
            # Halves round down: dcmqi refuses a SEG frame that starts half a pixel before the first.
            corners = np.floor(sideways / first.pixel_spacing + 0.499).astype(int)
            tilt = np.degrees(np.arctan2(np.linalg.norm(sideways[-1]), span))
            causes.append(f"gantry tilt of {tilt:.1f} degrees" if tilt >= 0.05 else "slices shifted sideways")

        lowest = corners.min(axis=0)
        rows, columns = np.ptp(corners, axis=0) + first.matrix
        check_voxel_count((count, rows, columns), "the series")
        lps = np.eye(4)
        lps[:3, :3] = (axes * np.array([step, *first.pixel_spacing])[:, None])[::-1].T
        lps[:3, 3] = first.position + (lowest * first.pixel_spacing) @ axes[1:]
        note = f"resampled, with each slice at its true position: {' and '.join(causes)}" if causes else ""
        return cls(LPS_TO_RAS @ lps, (count, int(rows), int(columns)), first.matrix, levels, corners - lowest, note)

    def window(self, number: int) -> tuple[slice, slice]:
        """Where a source slice lies within a slice of the grid."""
        (row, column), (rows, columns) = self.corners[number], self.matrix
        return slice(row, row + rows), slice(column, column + columns)

    def to_grid(self, slices: np.ndarray, outside: float, interpolate: bool) -> np.ndarray:
        """Source (slices, rows, columns) as (i, j, k) voxels. Labels are not interpolated."""
        if not self.note:
            return slices.T
        grid = np.empty(self.shape, slices.dtype)
        for index, at in enumerate(np.interp(range(len(grid)), self.levels, range(len(slices)))):
            below = int(at) if interpolate else round(at)
            plane = self._placed(slices, below, outside)
            if interpolate and at - below > 1e-6:
                plane = plane + (at - below) * (self._placed(slices, below + 1, outside).astype(np.float32) - plane)
            grid[index] = plane if grid.dtype.kind == "f" else np.rint(plane)
        return grid.T

    def to_source(self, labels: np.ndarray) -> np.ndarray:
        """(i, j, k) labels as (slices, rows, columns) on the source slices."""
        if not self.note:
            return np.ascontiguousarray(labels.T)
        return np.stack([labels.T[(round(level), *self.window(number))] for number, level in enumerate(self.levels)])

    def stacked_straight(self, slices: np.ndarray) -> np.ndarray:
        """Source slices of labels, each padded to the grid's rows and columns so that none is shifted sideways."""
        if not self.corners.any():
            return slices
        return np.stack([self._placed(slices, number, 0) for number in range(len(slices))])

    def _placed(self, slices: np.ndarray, number: int, outside: float) -> np.ndarray:
        plane = np.full(self.shape[1:], outside, slices.dtype)
        plane[self.window(number)] = slices[number]
        return plane


def pixel_to_patient(frame: Frame) -> np.ndarray:
    """The 4 x 4 matrix from (column, row, mm along the normal) of one slice to LPS millimetres."""
    matrix = np.eye(4)
    matrix[:3, 0] = np.multiply(frame.orientation[:3], frame.pixel_spacing[1])
    matrix[:3, 1] = np.multiply(frame.orientation[3:], frame.pixel_spacing[0])
    matrix[:3, 2], matrix[:3, 3] = normal_of(frame), frame.position
    return matrix


def _refuse_large_gaps(heights: np.ndarray, frames: Sequence[Frame]) -> None:
    steps = np.diff(heights)
    usual = np.percentile(steps, 50, method="lower")
    for number, step in enumerate(steps):
        # A head CT may change from thin to thick slices part of the way up.
        thickness = max(frames[number].thickness, frames[number + 1].thickness)
        if step > max(_BRIDGED_STEPS * max(usual, thickness), _BRIDGED_MM):
            raise InputError(
                f"a gap of {step:.1f} mm after {frames[number].source.name} is too large to interpolate "
                f"(the usual step is {usual:.3g} mm); slices are missing"
            )


def _slice_count(heights: np.ndarray) -> tuple[int, str]:
    """How many even slices the grid needs, and why."""
    steps, span = np.diff(heights), heights[-1] - heights[0]
    usual = np.percentile(steps, 50, method="lower")
    multiples = np.round(steps / usual)
    if (
        multiples.min() >= 1
        and multiples.max() > 1
        and np.abs(steps - multiples * span / multiples.sum()).max() < 2 * _ROUNDING_MM
    ):
        return int(multiples.sum()) + 1, f"{int(multiples.sum()) - len(steps)} missing slice(s) interpolated"
    return round(span / max(steps.min(), usual / 4)) + 1, f"uneven steps of {steps.min():.3g} to {steps.max():.3g} mm"
