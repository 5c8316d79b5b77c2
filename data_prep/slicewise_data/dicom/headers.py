"""The little of each header that sorting an archive needs. Classic and multi-frame images both become frames."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.dicom.sources import Source

# What may tell apart volumes in one series, most specific first, with its functional group in a multi-frame image.
SEPARATING_TAGS: dict[str, str | None] = {
    "SeriesNumber": None,
    "StackID": "FrameContentSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "TemporalPositionIdentifier": None,
    "EchoNumbers": None,
    "EchoTime": None,
    "EffectiveEchoTime": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "VendorBValue": None,
    "DiffusionGradientOrientation": None,
    "ImageType": None,
    "FrameType": "MRImageFrameTypeSequence",
    "AcquisitionNumber": None,
    "FrameAcquisitionNumber": "FrameContentSequence",
    "ConvolutionKernel": None,
    "InversionTime": None,
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "TriggerTime": None,
    "AcquisitionTime": None,
}
_VENDOR_B_VALUES = {"GE": (0x0043, 0x1039), "SIEMENS": (0x0019, 0x100C), "PHILIPS": (0x2001, 0x1003)}
_TAG_OF = functools.cache(Tag)
IMAGE_MODALITIES = {"CT", "MR", "PT"}


@dataclass(frozen=True)
class SeriesInfo:
    uid: str
    study_uid: str
    patient_id: str
    modality: str
    description: str = field(compare=False)
    study_date: str = field(compare=False)
    # The parts of the patient's name and birth date, kept only to strike them from other text.
    private_words: tuple[str, ...] = field(compare=False, repr=False)

    def scrub(self, text: str) -> str:
        for word in self.private_words:
            text = re.sub(word, "***", text, flags=re.IGNORECASE)
        return text


@dataclass(frozen=True, slots=True)
class Frame:
    source: Source
    sop_uid: str
    # Its index in a multi-frame image; None in a classic one.
    index: int | None
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]
    matrix: tuple[int, int]
    thickness: float
    frame_of_reference: str
    tags: tuple[str, ...]


@dataclass(frozen=True)
class Annotation:
    """An RTSTRUCT or SEG, and what it says it was drawn on."""

    source: Source
    modality: str
    sop_uid: str
    series_uids: frozenset[str]
    frame_of_reference: str
    first_image_uid: str


def series_info(header: Dataset) -> SeriesInfo:
    # Single letters would strike out too much. The birth date may be written with separators.
    parts = {part for part in re.split(r"[\W_]+", _text(header, "PatientName")) if len(part) > 1 and not part.isdigit()}
    words = [re.escape(part) if len(part) > 3 else rf"(?<![^\W\d_]){re.escape(part)}(?![^\W\d_])" for part in parts]
    if re.fullmatch(r"\d{8}", born := _text(header, "PatientBirthDate")):
        year, month, day = born[:4], born[4:6], born[6:]
        words += [r"[-./_]?".join(order) for order in ((year, month, day), (day, month, year), (month, day, year))]
    texts = ("SeriesInstanceUID", "StudyInstanceUID", "PatientID", "Modality", "SeriesDescription", "StudyDate")
    uid, study, patient, modality, description, date = (_text(header, keyword) for keyword in texts)
    return SeriesInfo(uid, study, patient, modality, description, date, tuple(sorted(words, key=len, reverse=True)))


def why_not_a_slice(header: Dataset) -> str | None:
    """Why this object is no part of any volume, if it is not."""
    modality, kinds = _text(header, "Modality"), _text(header, "ImageType").upper().split("\\")
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    class_name = getattr(sop_class, "name", "")
    if "LOCALIZER" in kinds or "SCOUT" in kinds:
        return "it is a scout (localizer)"
    if "MOSAIC" in kinds:
        return "it is a Siemens mosaic, with slices tiled in one image; convert it to NIfTI first"
    if modality and modality not in IMAGE_MODALITIES:
        return f"it is {modality}, not a CT, MR or PET image"
    is_placed = "ImagePositionPatient" in header or "PerFrameFunctionalGroupsSequence" in header
    if not re.search(r"\b(CT|MR|PET|Tomography) Image", class_name) and not (is_placed and "Rows" in header):
        return f"it is {class_name or 'an object'} with no slice of a volume"
    if header.get("SamplesPerPixel", 1) != 1 or header.get("PhotometricInterpretation") == "PALETTE COLOR":
        return "it is a colour image"
    if not is_placed and "Rows" in header and kinds[0] == "DERIVED":
        return "it is a derived image with no position"
    return None


def frames_of(header: Dataset, source: Source) -> Iterator[Frame]:
    if not header.get("Rows") or not header.get("Columns"):
        raise InputError("it is cut short, or has no Rows and Columns")
    count, matrix = int(header.get("NumberOfFrames") or 1), (int(header.Rows), int(header.Columns))
    check_voxel_count(matrix, "it")
    is_multiframe = "PerFrameFunctionalGroupsSequence" in header
    if count != len(header.get("PerFrameFunctionalGroupsSequence", [None])):
        raise InputError(f"it does not give a position for each of its {count} frames")
    for index in range(count) if is_multiframe else [None]:
        orientation = numbers(header, index, "PlaneOrientationSequence", "ImageOrientationPatient", 6)
        pixel_spacing = numbers(header, index, "PixelMeasuresSequence", "PixelSpacing", 2)
        cosines = np.reshape(orientation, (2, 3))
        if np.abs(cosines @ cosines.T - np.eye(2)).max() > 0.02 or min(pixel_spacing) <= 0:
            raise InputError("its ImageOrientationPatient or PixelSpacing is impossible")
        yield Frame(
            source,
            _text(header, "SOPInstanceUID"),
            index,
            numbers(header, index, "PlanePositionSequence", "ImagePositionPatient", 3),
            orientation,
            pixel_spacing,
            matrix,
            float(frame_value(header, index, "PixelMeasuresSequence", "SliceThickness") or 0),
            _text(header, "FrameOfReferenceUID"),
            tuple(_separating_value(header, index, keyword) for keyword in SEPARATING_TAGS),
        )


def annotation_of(header: Dataset, source: Source) -> Annotation:
    frames = header.get("ReferencedFrameOfReferenceSequence") or [header]
    series = [
        *header.get("ReferencedSeriesSequence", []),
        *(
            item
            for frame in frames
            for study in frame.get("RTReferencedStudySequence", [])
            for item in study.get("RTReferencedSeriesSequence", [])
        ),
    ]
    images = (
        image
        for item in series
        for image in item.get("ContourImageSequence") or item.get("ReferencedInstanceSequence", [])
    )
    return Annotation(
        source,
        _text(header, "Modality"),
        _text(header, "SOPInstanceUID"),
        frozenset(_text(item, "SeriesInstanceUID") for item in series),
        _text(frames[0], "FrameOfReferenceUID"),
        _text(next(images, Dataset()), "ReferencedSOPInstanceUID"),
    )


def frame_value(header: Dataset, index: int | None, group: str | None, keyword: str) -> Any:
    """An attribute of a frame: from its own functional groups, the shared ones, or the top level."""
    if index is not None and group:
        for groups in (
            header.PerFrameFunctionalGroupsSequence[index],
            *header.get("SharedFunctionalGroupsSequence", []),
        ):
            if groups.get(group) and keyword in groups[group][0]:
                return groups[group][0].get(keyword)
    return _value(header, keyword)


def numbers(header: Dataset, index: int | None, group: str, keyword: str, count: int) -> tuple[float, ...]:
    value = frame_value(header, index, group, keyword)
    if not isinstance(value, MultiValue | list) or len(value) != count or not np.isfinite(np.array(value, float)).all():
        raise InputError(f"it has no usable {keyword}, so it cannot be placed")
    return tuple(map(float, value))


def _separating_value(header: Dataset, index: int | None, keyword: str) -> str:
    try:
        if keyword != "VendorBValue":
            return _as_text(frame_value(header, index, SEPARATING_TAGS[keyword], keyword))
        vendor = re.split(r"\W", _text(header, "Manufacturer").upper())[0]
        element = header.get(_VENDOR_B_VALUES[vendor]) if vendor in _VENDOR_B_VALUES else None
        value = element.value if element else None
        return _as_text(value.decode("latin-1") if isinstance(value, bytes) else value).partition("\\")[0].strip()
    except ValueError, OverflowError:
        # A malformed optional tag is no reason to refuse an image.
        return ""


def _text(header: Dataset, keyword: str) -> str:
    return _as_text(_value(header, keyword))


def _value(header: Dataset, keyword: str) -> Any:
    """`header.get`, decoding each distinct value once: the files of a series repeat nearly all of theirs."""
    element = header.get_item(_TAG_OF(keyword))
    if isinstance(element, RawDataElement):
        return _decoded(element._replace(value_tell=0), tuple(np.atleast_1d(header.original_character_set).tolist()))
    return element and element.value


@functools.lru_cache(maxsize=256)
def _decoded(element: RawDataElement, encodings: tuple[str, ...]) -> Any:
    return convert_raw_data_element(element, encoding=list(encodings)).value


def _as_text(value: Any) -> str:
    return (
        ""
        if value is None
        else "\\".join(map(str, value))
        if isinstance(value, MultiValue | list)
        else str(value).strip()
    )
