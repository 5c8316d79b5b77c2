"""RTSTRUCT and SEG as label maps on the series that they were drawn on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from slicewise_data.core.errors import InputError, describe
from slicewise_data.core.names import structure_key
from slicewise_data.core.structures import Structures
from slicewise_data.dicom.attributes import frame_value
from slicewise_data.dicom.headers import Frame, frames_of
from slicewise_data.dicom.placement import pixel_to_patient
from slicewise_data.dicom.polygons import filled
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.sources import Source
from slicewise_data.dicom.stacks import heights, normal_of

# A structure's name, and a function that draws it on the source slices.
Structure = tuple[str, Callable[[], np.ndarray]]


def read_labels(series: Series, wanted: Collection[str] | None = None) -> Structures:
    """The structures of the annotations, or those whose `structure_key` is wanted. Empty ones count as undrawn."""
    placement, drawn_in = series.placement, dict[str, Source]()

    def masks() -> Iterator[tuple[str, np.ndarray]]:
        for annotation in series.annotations:
            source = annotation.source
            read = _contoured if annotation.modality == "RTSTRUCT" else _segmented
            try:
                for name, draw in read(source.read(), source, series):
                    if (wanted is None or structure_key(name) in wanted) and (mask := draw()).any():
                        if (other := drawn_in.setdefault(structure_key(name), source)) != source:
                            raise InputError(f"{name} is also drawn in {other.name}; keep one of the two")
                        yield name, placement.to_grid(mask, 0, interpolate=False)
            except Exception as error:  # Besides our own errors, any attribute may be missing or malformed.
                raise InputError(f"{source.name}: {describe(error)[:200]}") from error

    return Structures.from_masks(masks(), placement.shape[::-1], placement.affine)


def _contoured(dataset: Dataset, source: Source, series: Series) -> Iterator[Structure]:
    names = {
        roi.ROINumber: str(roi.get("ROIName") or f"ROI {roi.ROINumber}") for roi in dataset.StructureSetROISequence
    }
    for roi in dataset.ROIContourSequence:
        name = names[roi.ReferencedROINumber]
        yield name, partial(_fill_contours, roi.get("ContourSequence", []), name, series)


def _fill_contours(contours: list[Dataset], name: str, series: Series) -> np.ndarray:
    frames, levels, normal = series.frames, heights(series.frames), normal_of(series.frames[0])
    reach = np.gradient(levels) / 2 + 0.01
    # By slice, then by the height of the contours: where several planes are near one slice, the nearest counts.
    planes: dict[int, dict[float, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    closed = [contour for contour in contours if contour.ContourGeometricType.startswith("CLOSED")]
    outside = 0
    for contour in closed:
        points = _points(contour)
        height = points @ normal
        number = int(np.abs(levels - height.mean()).argmin())
        if np.ptp(height) > reach[number]:
            raise InputError(f"the contours of {name} do not lie in the planes of the slices")
        pixels = np.linalg.solve(pixel_to_patient(frames[number]), np.column_stack([points, np.ones(len(points))]).T)[
            :2
        ].T
        beside = (pixels.max(axis=0) < -1).any() or (pixels.min(axis=0) > frames[0].matrix[::-1]).any()
        if beside or not levels[0] - reach[0] <= height.mean() <= levels[-1] + reach[-1]:
            outside += 1
        else:
            planes[number][round(height.mean() - levels[number], 1)].append(pixels)
    if outside > len(closed) / 2:
        raise InputError(f"{name} does not overlap its image: {outside} of its {len(closed)} contours lie outside")
    mask = np.zeros((len(frames), *frames[0].matrix), bool)
    for number, by_offset in planes.items():
        nearest = min(by_offset, key=abs)
        polygons = [polygon for offset, found in by_offset.items() if abs(offset - nearest) < 0.15 for polygon in found]
        mask[number] = filled(polygons, frames[0].matrix)
    return mask


def _points(contour: Dataset) -> np.ndarray:
    # Parsing the stored text directly is many times quicker than pydicom's object per number.
    stored = contour.get_item("ContourData").value
    return np.array(stored.strip(b" \0").split(b"\\") if isinstance(stored, bytes) else stored, float).reshape(-1, 3)


def _segmented(dataset: Dataset, source: Source, series: Series) -> Iterator[Structure]:
    is_label_map = dataset.SegmentationType == "LABELMAP"
    by_segment = defaultdict(list)
    for frame in frames_of(dataset, source):
        number = frame_value(dataset, frame.index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        by_segment[None if is_label_map else number].append(frame)
    for segment in dataset.SegmentSequence:
        if number := segment.SegmentNumber:
            frames = by_segment[None if is_label_map else number]
            yield str(segment.SegmentLabel), partial(_place_frames, dataset, frames, number, series)


def _place_frames(dataset: Dataset, frames: list[Frame], segment: int, series: Series) -> np.ndarray:
    """Give each source slice the nearest frame, so that a SEG on another grid in the same planes is placed too."""
    from scipy import ndimage

    mask = np.zeros((len(series.frames), *series.frames[0].matrix), bool)
    if not frames:
        return mask
    normal, levels = normal_of(series.frames[0]), heights(series.frames)
    if abs(normal @ normal_of(frames[0])) < 0.9999:
        raise InputError("its frames do not lie in the planes of the slices")
    own = np.array([frame.position for frame in frames]) @ normal
    # Empty frames may be left out, so a frame must not spread to slices that merely lack one.
    on_slices = np.abs(own[:, None] - levels).min(axis=1).max() < 0.1
    step = frame_value(dataset, 0, "PixelMeasuresSequence", "SpacingBetweenSlices") or frames[0].thickness
    coarser = len(own) > 1 and np.diff(np.sort(own)).min() > 1.5 * np.diff(levels).max()
    reach = 0.1 if on_slices and not coarser else max(float(step), np.diff(levels).min()) / 2 + 0.01
    for number, level in enumerate(levels):
        nearest = int(np.abs(own - level).argmin())
        if (
            abs(own[nearest] - level) <= reach
            and (pixels := _segment_pixels(dataset, nearest_frame := frames[nearest], segment)).any()
        ):
            to_frame = np.linalg.solve(pixel_to_patient(nearest_frame), pixel_to_patient(series.frames[number]))
            matrix = to_frame[np.ix_([1, 0], [1, 0, 3])]
            is_same_grid = pixels.shape == mask.shape[1:] and np.allclose(matrix, np.eye(2, 3), atol=1e-4)
            mask[number] = (
                pixels
                if is_same_grid
                else ndimage.affine_transform(
                    pixels, matrix, output_shape=mask.shape[1:], order=0, mode="grid-constant"
                )
            )
    if not mask.any() and any(_segment_pixels(dataset, frame, segment).any() for frame in frames):
        raise InputError(f"segment {segment} does not overlap its image")
    return mask


def _segment_pixels(dataset: Dataset, frame: Frame, segment: int) -> np.ndarray:
    index, size = frame.index or 0, frame.matrix[0] * frame.matrix[1]
    if dataset.BitsAllocated == 1 and not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        # pydicom misreads a single frame that does not start on a byte.
        start, skipped = divmod(index * size, 8)
        packed = np.frombuffer(dataset.PixelData, np.uint8)[start : start + size // 8 + 2]
        return np.unpackbits(packed, bitorder="little")[skipped : skipped + size].reshape(frame.matrix).view(bool)
    pixels = pixel_array(dataset, index=index, raw=True)
    if dataset.SegmentationType == "LABELMAP":
        return pixels == segment
    return pixels > dataset.get("MaximumFractionalValue", 1) / 2
