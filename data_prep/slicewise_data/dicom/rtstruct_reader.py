"""The ROIs of an RT Structure Set, on the slices of a series."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from pydicom import Dataset

from slicewise_data.core.anatomy import Colour
from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Traits
from slicewise_data.core.volume import LPS_TO_RAS
from slicewise_data.dicom.attributes import as_length, text_of, value_of
from slicewise_data.dicom.contour_stacks import ContourStack, stacks_of
from slicewise_data.dicom.drawings import OUTSIDE, Drawing
from slicewise_data.dicom.references import Annotation, frames_of_reference_by_series
from slicewise_data.dicom.roi_names import full_name
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.slabs import Slabs
from slicewise_data.dicom.stacks import heights
from slicewise_data.dicom.uids import usable


@dataclass
class _Roi:
    stored: Dataset
    series: Series

    @cached_property
    def closed(self) -> list[Dataset]:
        return [contour for contour in self.stored.get("ContourSequence") or [] if _encloses_an_area(contour)]

    @cached_property
    def stacks(self) -> list[ContourStack]:
        return stacks_of([_points(contour) for contour in self.closed], self.series.frames)

    @property
    def stated_step(self) -> float:
        """The distance between the planes that it was drawn on, if the file says (PS3.3 C.8.8.6.4); else 0."""
        for planes in self.stored.get("SourcePixelPlanesCharacteristicsSequence", []):
            return as_length(value_of(planes, "SpacingBetweenSlices"))
        return as_length(value_of(self.closed[0], "ContourSlabThickness"))

    @property
    def was_drawn_on_the_series(self) -> bool:
        images = self.closed[0].get("ContourImageSequence", [])
        uids = {text_of(image, "ReferencedSOPInstanceUID") for image in images} - {""}
        return any(frame.sop_uid in uids for frame in self.series.frames)


def read_rtstruct(dataset: Dataset, annotation: Annotation, series: Series) -> list[Drawing]:
    """Every ROI. Those that slicewise wrote are exact on each slice, so their gaps are meant."""
    stored = {roi.ReferencedROINumber: roi for roi in dataset.get("ROIContourSequence", [])}
    types = {
        value_of(observation, "ReferencedROINumber"): text_of(observation, "RTROIInterpretedType").upper()
        for observation in dataset.get("RTROIObservationsSequence", [])
    }
    declared = {roi.ROINumber: roi for roi in dataset.StructureSetROISequence}
    listed = frames_of_reference_by_series(dataset)
    used = set(map(_frame_of_reference, declared.values())) - {""}
    foreign = used - _own_frames_of_reference(series, listed)
    # Anonymisers often replace the UID everywhere but in the ROIs, which then all name one that nothing else does.
    is_stale = len(used) == 1 and len(listed) <= 1 and not used & annotation.frames_elsewhere
    drawings, rois = [], list[_Roi]()
    for number in declared | stored:
        header, roi = declared.get(number, Dataset()), _Roi(stored.get(number, Dataset()), series)
        traits = Traits(colour=_colour(roi.stored), type=types.get(number) or None)
        drawing = Drawing(full_name(header), number, traits, None)
        if _frame_of_reference(header) in foreign and not is_stale:
            drawing.remarks.append("left out, for lying in another frame of reference")
        elif not any(map(_encloses_an_area, roi.stored.get("ContourSequence") or [])):
            drawing.remarks.append("left out, for having no contour that encloses an area")
        else:
            rois.append(roi)
            drawing.draw = partial(_draw, roi, rois, annotation.is_ours)
            if foreign and is_stale:
                drawing.remarks.append(
                    "placed on the series that the file refers to, despite another FrameOfReferenceUID"
                )
        drawings.append(drawing)
    return drawings


def _own_frames_of_reference(series: Series, listed: dict[str, set[str]]) -> set[str]:
    """The series' frames of reference, or else those under which the file lists the series."""
    own = {usable(frame.frame_of_reference, "frame") for frame in series.frames} - {""}
    if own & listed.keys():
        return own
    return own | {frame for frame, uids in listed.items() if usable(series.info.uid, "series") in uids}


def _frame_of_reference(roi: Dataset) -> str:
    return usable(text_of(roi, "ReferencedFrameOfReferenceUID"), "frame")


def _draw(roi: _Roi, all_rois: list[_Roi], is_ours: bool, remarks: list[str]) -> np.ndarray:
    frames = roi.series.frames
    mask = np.zeros((len(frames), *frames[0].matrix), bool)
    if not roi.stacks:
        remarks.append("left out, for contours in so many directions that they form no solid")
        return mask
    is_xor = any("XOR" in text_of(contour, "ContourGeometricType") for contour in roi.closed)
    for number, stack in enumerate(roi.stacks):
        slabs = stack.slabs(0, 0) if is_ours and stack.is_on_slices else _slabs(stack, roi, all_rois)
        part = stack.mask(slabs, is_xor)
        mask = mask | part if number else part
        if not is_ours:
            remarks += _remarks_on_planes(stack, slabs)
    reaches_beyond = _reaches_beyond(roi)
    if not mask.any():
        remarks[:] = [OUTSIDE if reaches_beyond else "left out, for covering the centre of no voxel"]
    elif reaches_beyond:
        remarks.append("cut off at the edge of the image")
    return mask


def _slabs(stack: ContourStack, roi: _Roi, all_rois: list[_Roi]) -> Slabs:
    if roi.stated_step:
        fits_the_slices = stack.is_on_slices and roi.stated_step < 1.5 * np.diff(heights(stack.frames)).max()
        return stack.slabs(0, 0) if fits_the_slices else stack.slabs(roi.stated_step, roi.stated_step)
    if stack.step == 0:
        return stack.slabs(0, 0)
    if stack.step and not stack.is_on_slices:
        return stack.slabs(stack.step, stack.step)
    if stack.is_on_slices and roi.was_drawn_on_the_series:
        # Whoever skipped slices of this very series began and ended where the structure does.
        return stack.slabs(stack.step or 0, 0)
    finest = _finest_step(all_rois, stack.is_parallel)
    return stack.slabs(stack.step or finest, finest)


def _finest_step(rois: list[_Roi], is_parallel: bool) -> float:
    """The step of the images that the file was drawn on, as far as any ROI shows it; else 0."""
    steps = []
    for roi in rois:
        steps += [stack.step for stack in roi.stacks if stack.step is not None and stack.is_parallel == is_parallel]
        if 0 in steps:
            break
    return min(steps, default=0)


def _remarks_on_planes(stack: ContourStack, slabs: Slabs) -> list[str]:
    if not stack.is_parallel:
        return ["resampled from planes at an angle to the slices"]
    taken = slabs.by_slice(stack.frames)
    remarks = []
    if len(taken) > len(set(taken.values())):
        remarks.append("filled in between contours that lie further apart than the slices")
    numbers = sorted(taken)
    below_gaps = [taken[number] for number in numbers[:-1] if number + 1 not in taken]
    if any(stack.are_stacked[plane] for plane in below_gaps if plane + 1 < len(stack.planes)):
        remarks.append("left empty on slices without a contour, between others that have one")
    return remarks


def _reaches_beyond(roi: _Roi) -> bool:
    placement = roi.series.placement
    to_voxels = np.linalg.inv(LPS_TO_RAS @ placement.affine)
    points = np.concatenate([points for stack in roi.stacks for points in stack.contours])
    low, high = (extreme(to_voxels[:3, :3] @ points.T, axis=1) + to_voxels[:3, 3] for extreme in (np.min, np.max))
    # Under gantry tilt a slice lies up to half a pixel beside the grid.
    slack = np.array([1.01, 1.01, 0.51])
    return bool((low < -slack).any() or (high > np.array(placement.shape[::-1]) - 1 + slack).any())


def _encloses_an_area(contour: Dataset) -> bool:
    """Vendors have types of their own, such as INTERPOLATED_PLANAR, so only points and open lines are excluded."""
    kind = text_of(contour, "ContourGeometricType").upper()
    if kind == "POINT" or len(_numbers(contour, 9)) < 9:
        return False
    if not kind.startswith("OPEN"):
        return True
    points = _points(contour)
    return kind == "OPEN_PLANAR" and len(points) > 3 and np.array_equal(points[0], points[-1])


def _numbers(contour: Dataset, most_splits: int = -1) -> list:
    # Parsing the stored text directly is many times quicker than pydicom's object per number.
    element = contour.get_item("ContourData")
    stored = element.value if element else b""
    return stored.strip(b" \0").split(b"\\", most_splits) if isinstance(stored, bytes) else list(np.ravel(stored or []))


def _points(contour: Dataset) -> np.ndarray:
    numbers = np.array(_numbers(contour), float)
    if len(numbers) % 3 or not np.isfinite(numbers).all():
        raise InputError("a contour's ContourData is not a list of points")
    return numbers.reshape(-1, 3)


def _colour(roi: Dataset) -> Colour | None:
    try:
        red, green, blue = bytes(map(int, value_of(roi, "ROIDisplayColor")))
    except TypeError, ValueError:
        return None
    return red, green, blue
