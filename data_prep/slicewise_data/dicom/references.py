"""What an RTSTRUCT or SEG says of itself, and of the images that it was drawn on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from slicewise_data.core.errors import InputError
from slicewise_data.dicom.attributes import text_of
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.dicom.sources import Source
from slicewise_data.dicom.uids import usable

# An image's SOPInstanceUID, and the index of one of its frames or None for all.
type ImageReference = tuple[str, int | None]

_DATED_BY = ("StructureSet", "Content", "InstanceCreation", "Series")
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True)
class Annotation:
    """An RTSTRUCT or SEG. Its references are as `uids.usable` gives them."""

    source: Source
    info: SeriesInfo
    sop_uid: str
    series_uids: frozenset[str]
    frames_of_reference: frozenset[str]
    # APPROVED, UNAPPROVED, REJECTED or empty.
    approval: str
    # YYYYMMDDHHMMSS and six digits of a second, or empty.
    made: str
    # Whether slicewise wrote it, and whether it also is just as a model drew it.
    is_ours: bool
    is_our_result: bool
    # How it was matched to a series, if the user should know.
    link: str = field(default="", compare=False)
    # Those of its frames of reference in which only other series lie.
    frames_elsewhere: frozenset[str] = field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, header: Dataset, source: Source, info: SeriesInfo) -> Annotation:
        """From a header that was read up to the pixels."""
        _refuse_if_cut(header)
        listed, rois = frames_of_reference_by_series(header), header.get("StructureSetROISequence", [])
        frames = {usable(text_of(roi, "ReferencedFrameOfReferenceUID"), "frame") for roi in rois} - {""}
        if not frames & listed.keys():
            frames |= {*listed, usable(text_of(header, "FrameOfReferenceUID"), "frame")}
        series = {text_of(item, "SeriesInstanceUID") for item in _referenced_series(header)}
        methods = {text_of(roi, "ROIGenerationAlgorithm") for roi in rois}
        methods |= {text_of(segment, "SegmentAlgorithmType") for segment in header.get("SegmentSequence", [])}
        approval, is_ours = text_of(header, "ApprovalStatus").upper(), text_of(header, "Manufacturer") == "slicewise"
        return cls(
            source,
            info,
            text_of(header, "SOPInstanceUID"),
            frozenset(usable(uid, "series") for uid in series if uid),
            frozenset(frames - {""}),
            approval,
            _when_made(header),
            is_ours,
            is_ours and methods == {"AUTOMATIC"} and approval != "APPROVED",
        )

    @property
    def modality(self) -> str:
        """RTSTRUCT or SEG."""
        return self.info.modality

    @property
    def rank(self) -> tuple[bool, bool, str]:
        """Of several versions, the highest counts."""
        return not self.is_our_result, self.approval == "APPROVED", self.made

    @property
    def standing(self) -> str:
        """Its rank in words."""
        made = self.made
        when = f"made {made[:4]}-{made[4:6]}-{made[6:8]} {made[8:10]}:{made[10:12]}" if made else "undated"
        return ", ".join(
            filter(None, ["drawn by a slicewise model" if self.is_our_result else self.approval.lower(), when])
        )

    def images(self) -> tuple[set[ImageReference], set[ImageReference]]:
        """The images that contours or frames refer to, and those that the file lists as a whole. Reads the file."""
        dataset, drawn_on, listed = self.source.read(), [], []
        for roi in dataset.get("ROIContourSequence", []):
            for contour in roi.get("ContourSequence", []):
                drawn_on += contour.get("ContourImageSequence", [])
        for groups in dataset.get("PerFrameFunctionalGroupsSequence", []):
            for derivation in groups.get("DerivationImageSequence", []):
                drawn_on += derivation.get("SourceImageSequence", [])
        for series in _referenced_series(dataset):
            listed += series.get("ContourImageSequence") or series.get("ReferencedInstanceSequence", [])
        listed += dataset.get("SourceImageSequence", [])
        return set(_image_references(drawn_on)), set(_image_references(listed))


def frames_of_reference_by_series(header: Dataset) -> dict[str, set[str]]:
    """The frames of reference that a structure set lists, each with the series that it names in it."""
    return {
        usable(text_of(frame, "FrameOfReferenceUID"), "frame"): {
            usable(text_of(series, "SeriesInstanceUID"), "series") for series in _series_in(frame)
        }
        for frame in header.get("ReferencedFrameOfReferenceSequence", [])
    }


def _series_in(frame: Dataset) -> Iterator[Dataset]:
    for study in frame.get("RTReferencedStudySequence", []):
        yield from study.get("RTReferencedSeriesSequence", [])


def _referenced_series(header: Dataset) -> Iterator[Dataset]:
    for frame in header.get("ReferencedFrameOfReferenceSequence", []):
        yield from _series_in(frame)
    for study in (header, *header.get("StudiesContainingOtherReferencedInstancesSequence", [])):
        yield from study.get("ReferencedSeriesSequence", [])


def _image_references(images: list[Dataset]) -> Iterator[ImageReference]:
    for image in images:
        uid = usable(text_of(image, "ReferencedSOPInstanceUID"), "image")
        numbers = re.findall(r"\d+", text_of(image, "ReferencedFrameNumber"))
        if uid and numbers:
            yield from ((uid, int(number) - 1) for number in numbers)
        elif uid:
            yield uid, None


def _when_made(header: Dataset) -> str:
    for prefix in _DATED_BY:
        date = text_of(header, f"{prefix}Date")
        time = re.fullmatch(r"(\d{2,6})(?:\.(\d{0,6}))?", text_of(header, f"{prefix}Time").replace(":", ""))
        if re.fullmatch(r"\d{8}", date):
            seconds, fraction = time.groups("") if time else ("", "")
            return f"{date}{seconds:0<6}{fraction:0<6}"
    return ""


def _refuse_if_cut(header: Dataset) -> None:
    """pydicom takes whatever there is of the last element, which would lose contours and the approval."""
    last = header.get_item(max(header.keys()))
    if isinstance(last, RawDataElement) and last.length not in (_UNDEFINED_LENGTH, len(last.value or b"")):
        raise InputError("it is cut short")
