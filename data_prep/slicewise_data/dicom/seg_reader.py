"""The segments of a DICOM SEG, on the slices of a series."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from slicewise_data.core.anatomy import Colour
from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Traits
from slicewise_data.dicom.attributes import as_length, frame_value, text_of, value_of
from slicewise_data.dicom.drawings import OUTSIDE, Drawing
from slicewise_data.dicom.headers import Frame, frames_of
from slicewise_data.dicom.placement import pixel_to_patient
from slicewise_data.dicom.roi_types import type_of_segment
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.slabs import Slabs, nearest_slices, planes_among, same_plane_mm, voxel_depth
from slicewise_data.dicom.sources import Source
from slicewise_data.dicom.stacks import heights, normal_of

_SAME_DIRECTION = 0.9999


def read_seg(dataset: Dataset, source: Source, series: Series) -> list[Drawing]:
    """Every segment of a binary, fractional or label map SEG."""
    seg = _Seg(dataset, list(frames_of(dataset, source)), series.frames)
    if min(abs(normal_of(frame) @ normal_of(seg.frames[0])) for frame in seg.frames) < _SAME_DIRECTION:
        raise InputError("its frames are not parallel to each other")
    is_label_map = dataset.SegmentationType == "LABELMAP"
    by_segment = defaultdict(list)
    for frame in seg.frames:
        number = frame_value(dataset, frame.index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        by_segment[None if is_label_map else number].append(frame)
    drawings = []
    for segment in dataset.SegmentSequence:
        number = segment.SegmentNumber
        # In a label map, 0 is the background.
        if number or not is_label_map:
            traits = Traits(colour=_colour(segment), type=type_of_segment(segment))
            draw = partial(seg.draw, by_segment[None if is_label_map else number], number)
            drawings.append(Drawing(text_of(segment, "SegmentLabel"), number, traits, draw))
    return drawings


@dataclass
class _Seg:
    dataset: Dataset
    frames: list[Frame]
    slices: Sequence[Frame]

    @cached_property
    def is_parallel(self) -> bool:
        """Whether no frame leaves its slice by more than rounding would."""
        edges = pixel_to_patient(self.frames[0])[:3, :2] * self.frames[0].matrix[::-1]
        return bool(np.abs(normal_of(self.slices[0]) @ edges).sum() < np.diff(heights(self.slices)).min() / 4)

    @cached_property
    def normal(self) -> np.ndarray:
        return normal_of(self.slices[0] if self.is_parallel else self.frames[0])

    @cached_property
    def step(self) -> float:
        """How thick a slab each frame fills; 0 if it fills its own slice only.

        Empty frames may be left out, so the distance between frames does not tell by itself.
        """
        first, tolerance = self.frames[0], same_plane_mm(self.slices)
        levels = self._planes(self.frames)[0]
        gaps, slices = np.diff(levels), heights(self.slices)
        stated = as_length(frame_value(self.dataset, first.index, "PixelMeasuresSequence", "SpacingBetweenSlices"))
        nearest, distances = nearest_slices(levels, slices)
        within = (levels > slices[0]) & (levels < slices[-1])
        if self.is_parallel and (distances[within] <= tolerance).all():
            has_neighbours = (np.diff(nearest[distances <= tolerance]) == 1).any()
            is_as_thick = not first.thickness or abs(first.thickness - self.slices[0].thickness) < tolerance
            if has_neighbours or (is_as_thick and (not stated or self._refers_to_the_slices())):
                return 0
        is_even = len(gaps) > 1 and np.ptp(gaps) <= tolerance
        if not stated and is_even and gaps[0] < 1.5 * (first.thickness or gaps[0]):
            return float(gaps.mean())
        return min([stated or first.thickness or voxel_depth(self.normal, self.slices), *gaps])

    def draw(self, frames: list[Frame], segment: int, remarks: list[str]) -> np.ndarray:
        mask = np.zeros((len(self.slices), *self.slices[0].matrix), bool)
        if frames:
            levels, planes = self._planes(frames)
            slabs = Slabs.around(self.normal, levels, self.step, np.diff(levels) < 1.25 * self.step)
            if self.is_parallel:
                for number, plane in slabs.by_slice(self.slices).items():
                    for frame in planes[plane]:
                        self._add_to_slice(mask[number], self.slices[number], frame, segment)
            else:
                # A plane may be tiled with several frames.
                for tile in range(max(map(len, planes))):
                    mask |= self._at_an_angle(slabs, [plane[tile % len(plane)] for plane in planes], segment)
                remarks.append("resampled from planes at an angle to the slices")
        if not mask.any():
            has_voxels = any(self._pixels(frame, segment).any() for frame in frames)
            remarks[:] = [OUTSIDE if has_voxels else "left out, for being empty"]
        return mask

    def _refers_to_the_slices(self) -> bool:
        images = frame_value(self.dataset, self.frames[0].index, "DerivationImageSequence", "SourceImageSequence")
        uids = {text_of(image, "ReferencedSOPInstanceUID") for image in images or []}
        return len(uids) == 1 and any(frame.sop_uid in uids for frame in self.slices)

    def _planes(self, frames: list[Frame]) -> tuple[np.ndarray, list[list[Frame]]]:
        levels = np.array([frame.position for frame in frames]) @ self.normal
        members = planes_among(levels, same_plane_mm(self.slices))
        return levels[[plane[0] for plane in members]], [[frames[index] for index in plane] for plane in members]

    def _add_to_slice(self, mask: np.ndarray, image: Frame, frame: Frame, segment: int) -> None:
        from scipy import ndimage

        pixels = self._pixels(frame, segment)
        if not pixels.any():
            return
        to_frame = np.linalg.solve(pixel_to_patient(frame), pixel_to_patient(image))
        matrix = to_frame[np.ix_([1, 0], [1, 0, 3])]
        if pixels.shape != mask.shape or not np.allclose(matrix, np.eye(2, 3), atol=1e-4):
            pixels = ndimage.affine_transform(pixels, matrix, output_shape=mask.shape, order=0, mode="grid-constant")
        mask |= pixels

    def _at_an_angle(self, slabs: Slabs, frames: list[Frame], segment: int) -> np.ndarray:
        axes = np.linalg.inv(pixel_to_patient(frames[0]))[[1, 0], :3]
        corners = np.array([frame.position for frame in frames]) @ axes.T
        return slabs.sampled(np.stack([self._pixels(frame, segment) for frame in frames]), axes, corners, self.slices)

    def _pixels(self, frame: Frame, segment: int) -> np.ndarray:
        dataset, index, size = self.dataset, frame.index or 0, frame.matrix[0] * frame.matrix[1]
        if dataset.BitsAllocated == 1 and not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
            # pydicom misreads a single frame that does not start on a byte.
            start, skipped = divmod(index * size, 8)
            packed = np.frombuffer(dataset.PixelData, np.uint8)[start : start + size // 8 + 2]
            return np.unpackbits(packed, bitorder="little")[skipped : skipped + size].reshape(frame.matrix).view(bool)
        pixels = pixel_array(dataset, index=index, raw=True)
        if dataset.SegmentationType == "LABELMAP":
            return pixels == segment
        return pixels > dataset.get("MaximumFractionalValue", 1) / 2


def _colour(segment: Dataset) -> Colour | None:
    stored = value_of(segment, "RecommendedDisplayCIELabValue")
    if np.shape(stored) != (3,):
        return None

    from highdicom.color import CIELabColor

    red, green, blue = CIELabColor.from_dicom_value(stored).to_rgb(clip=True)
    return red, green, blue
