"""The contours of one ROI as a solid: which planes they lie in, how far each reaches, and what they cover."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from slicewise_data.dicom.headers import Frame
from slicewise_data.dicom.placement import pixel_to_patient
from slicewise_data.dicom.polygons import filled
from slicewise_data.dicom.slabs import Slabs, nearest_slices, planes_among, same_plane_mm, voxel_depth
from slicewise_data.dicom.stacks import heights, normal_of

# Axial, coronal and sagittal.
_MOST_DIRECTIONS = 3
_SAME_DIRECTION, _NEARLY_PARALLEL = np.cos(np.radians([2, 10]))
# Contours further apart than both of these are separate pieces.
_LONGEST_STEP_MM, _LONGEST_STEP_SLICES = 20, 3.2
# Two planes are weak evidence of a step.
_LONGEST_STEP_OF_TWO_MM = 5
_THICKEST_SLAB_MM = 10
# Steps by hand are uneven, but a gap of two steps is a plane that was left empty.
_JOINED_STEPS = 1.75
# Planes at an angle are filled on a grid up to twice as fine as the voxels, if that takes no more points than this.
_FINE_POINTS = 2**26


@dataclass
class ContourStack:
    """Closed contours in parallel planes, as (points, 3) arrays in LPS mm."""

    contours: list[np.ndarray]
    normal: np.ndarray
    is_parallel: bool
    frames: Sequence[Frame]

    @cached_property
    def planes(self) -> list[list[np.ndarray]]:
        """The contours in each plane, lowest first."""
        levels = np.array([(points @ self.normal).mean() for points in self.contours])
        members = planes_among(levels, same_plane_mm(self.frames))
        return [[self.contours[index] for index in plane] for plane in members]

    @cached_property
    def levels(self) -> np.ndarray:
        """Each plane's position along the normal."""
        return np.array([(plane[0] @ self.normal).mean() for plane in self.planes])

    @cached_property
    def is_on_slices(self) -> bool:
        """Whether every plane within the series is that of a slice."""
        slices, tolerance = heights(self.frames), same_plane_mm(self.frames)
        within = self.levels[(self.levels > slices[0] - tolerance) & (self.levels < slices[-1] + tolerance)]
        return self.is_parallel and bool((nearest_slices(within, slices)[1] <= tolerance).all())

    @cached_property
    def are_stacked(self) -> np.ndarray:
        """For each pair of neighbouring planes, whether their contours lie over each other."""
        across = self._axes()
        boxes = [[_bounds(points @ across.T) for points in plane] for plane in self.planes]
        return np.array([_any_overlap(np.array(one), np.array(other)) for one, other in pairwise(boxes)], bool)

    @cached_property
    def step(self) -> float | None:
        """The usual distance between the planes: 0 if they are the slices', and None if they do not show it."""
        gaps, slices = np.diff(self.levels), heights(self.frames)
        if not len(gaps):
            return None
        nearest, distances = nearest_slices(self.levels, slices)
        numbers = nearest[distances <= same_plane_mm(self.frames)]
        if self.is_on_slices and len(numbers) > 1 and _usual(np.diff(numbers)) <= 1:
            return 0
        longest = max(_LONGEST_STEP_MM, _LONGEST_STEP_SLICES * _usual(np.diff(slices)))
        if len(gaps) == 1:
            longest = 0 if self.is_on_slices else _LONGEST_STEP_OF_TWO_MM
        return _usual(gaps) if _usual(gaps) <= longest and self.are_stacked.mean() >= 0.5 else None

    def slabs(self, step: float, thickness: float) -> Slabs:
        """Planes about `step` apart are joined. The first and last of each piece reach half of `thickness` beyond."""
        joined = np.diff(self.levels) < _JOINED_STEPS * step
        if joined.any():
            joined &= self.are_stacked
        if not thickness:
            thickness = 2 * same_plane_mm(self.frames) if self.is_parallel else voxel_depth(self.normal, self.frames)
        return Slabs.around(self.normal, self.levels, min(thickness, _THICKEST_SLAB_MM), joined)

    def mask(self, slabs: Slabs, is_xor: bool) -> np.ndarray:
        """The (slices, rows, columns) voxels whose centres lie in the solid."""
        if not self.is_parallel:
            return self._mask_at_an_angle(slabs, is_xor)
        mask = np.zeros((len(self.frames), *self.frames[0].matrix), bool)
        for number, plane in slabs.by_slice(self.frames).items():
            to_pixels = np.linalg.inv(pixel_to_patient(self.frames[number]))
            polygons = [points @ to_pixels[:2, :3].T + to_pixels[:2, 3] for points in self.planes[plane]]
            mask[number] = filled(polygons, self.frames[0].matrix, is_xor)
        return mask

    def _mask_at_an_angle(self, slabs: Slabs, is_xor: bool) -> np.ndarray:
        # The grid follows the voxels as far as it can, so that planes right across the slices are filled exactly.
        across, origin = self._axes(), np.array(self.frames[0].position)
        depths = np.array([voxel_depth(axis, self.frames) for axis in across])
        axes = across / (depths / np.ceil(depths / min(self.frames[0].pixel_spacing)))[:, None]
        height, width = self.frames[0].matrix
        corners = [(column, row, 0, 1) for row in (-1, height) for column in (-1, width)]
        image = np.concatenate([np.array(corners) @ pixel_to_patient(frame)[:3].T for frame in self.frames])
        drawn, seen = (_bounds((points - origin) @ axes.T) for points in (np.concatenate(self.contours), image))
        first, last = np.floor(np.maximum(drawn[0], seen[0])) - 1, np.ceil(np.minimum(drawn[1], seen[1])) + 1
        size = np.maximum(last - first + 1, 1)
        fineness = 2 if 4 * size.prod() * len(self.planes) < _FINE_POINTS else 1
        corner, axes = fineness * (axes @ origin + first), fineness * axes
        rows, columns = (fineness * size).astype(int)
        pixels = np.zeros((len(self.planes), rows, columns), bool)
        for number, plane in enumerate(self.planes):
            pixels[number] = filled([(points @ axes.T - corner)[:, ::-1] for points in plane], (rows, columns), is_xor)
        return slabs.sampled(pixels, axes, np.tile(corner, (len(pixels), 1)), self.frames)

    def _axes(self) -> np.ndarray:
        """Two unit vectors within the planes, the first as near to an axis of the image as can be."""
        image_axes = np.vstack([np.reshape(self.frames[0].orientation, (2, 3)), normal_of(self.frames[0])])
        nearest = image_axes[np.abs(image_axes @ self.normal).argmin()]
        second = np.cross(self.normal, nearest)
        second /= np.linalg.norm(second)
        return np.array([np.cross(second, self.normal), second])


def stacks_of(contours: list[np.ndarray], frames: Sequence[Frame]) -> list[ContourStack]:
    """The contours by the direction of their planes, nearly always one. Empty if they form no solid."""
    normal, tolerance = normal_of(frames[0]), same_plane_mm(frames)
    depth = max(np.ptp(points @ normal) for points in contours)
    if depth <= tolerance:
        return [ContourStack(contours, normal, True, frames)]
    areas = [_area_vector(points) for points in contours]
    sizes = np.linalg.norm(areas, axis=1)
    is_nearly_parallel = abs(areas[sizes.argmax()] @ normal) >= _NEARLY_PARALLEL * sizes.max()
    if is_nearly_parallel and depth <= np.diff(heights(frames)).min() / 2:
        return [ContourStack(contours, normal, True, frames)]
    stacks: list[ContourStack] = []
    # Small contours show their direction least well, so they come last.
    for index in np.argsort(-sizes)[: np.count_nonzero(sizes)]:
        points, own = contours[index], areas[index] / sizes[index]
        for stack in stacks:
            if abs(own @ stack.normal) > _SAME_DIRECTION or np.ptp(points @ stack.normal) <= tolerance:
                stack.contours.append(points)
                break
        else:
            if len(stacks) == _MOST_DIRECTIONS:
                return []
            is_parallel = bool(np.ptp(points @ normal) <= tolerance)
            stacks.append(ContourStack([points], normal if is_parallel else own, is_parallel, frames))
    return stacks


def _area_vector(points: np.ndarray) -> np.ndarray:
    """Across the contour's plane, and twice as long as its area (Newell's method)."""
    centred = points - points.mean(axis=0)
    return np.cross(centred, np.roll(centred, -1, axis=0)).sum(axis=0)


def _usual(gaps: np.ndarray) -> float:
    return float(np.percentile(gaps, 50, method="lower"))


def _bounds(points: np.ndarray) -> np.ndarray:
    return np.array([points.min(axis=0), points.max(axis=0)])


def _any_overlap(boxes: np.ndarray, others: np.ndarray) -> bool:
    return any(((low <= others[:, 1]) & (others[:, 0] <= high)).all(axis=1).any() for low, high in boxes)
