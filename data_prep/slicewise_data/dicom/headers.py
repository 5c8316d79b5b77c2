"""The little of each header that sorting an archive needs. Classic and multi-frame images both become frames."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.dicom.attributes import as_length, frame_value, numbers, text_of
from slicewise_data.dicom.patient import Patient
from slicewise_data.dicom.separating import SEPARATING_TAGS, values_in_file, values_in_groups
from slicewise_data.dicom.sources import Source

_ANNOTATION_CLASSES = {uid.RTStructureSetStorage: "RTSTRUCT", uid.SegmentationStorage: "SEG"}
IMAGE_MODALITIES = {"CT", "MR", "PT"}


@dataclass(frozen=True)
class SeriesInfo:
    """What identifies a series, and what a table of results shows of it."""

    uid: str
    study_uid: str
    patient_id: str
    modality: str
    description: str = field(compare=False)
    study_date: str = field(compare=False)
    patient: Patient = field(compare=False, repr=False)
    # A PET without attenuation correction.
    is_uncorrected: bool = field(default=False, compare=False)

    @property
    def is_image(self) -> bool:
        """Whether it is CT, MR or PET."""
        return self.modality in IMAGE_MODALITIES

    def scrub(self, text: str) -> str:
        """`text` with the patient's name and birth date struck out. A patient ID that the name holds stays."""
        return self.patient.scrub(text)


@dataclass(frozen=True, slots=True)
class Frame:
    """One slice: where it is stored, where it lies, and its value for each of `SEPARATING_TAGS`."""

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


def series_info(header: Dataset) -> SeriesInfo:
    """The series that an object, or a server's match, belongs to."""
    patient = Patient(text_of(header, "PatientName"), text_of(header, "PatientID"), text_of(header, "PatientBirthDate"))
    return SeriesInfo(
        text_of(header, "SeriesInstanceUID"),
        text_of(header, "StudyInstanceUID"),
        patient.id,
        _modality(header),
        text_of(header, "SeriesDescription"),
        text_of(header, "StudyDate"),
        patient,
        lacks_attenuation_correction(header),
    )


def lacks_attenuation_correction(header: Dataset) -> bool:
    """Whether this is a PET that says which corrections it has had, and that one is not among them."""
    if _modality(header) != "PT":
        return False
    corrections = text_of(header, "CorrectedImage")
    return "ATTN" not in corrections if corrections else text_of(header, "AttenuationCorrected") == "NO"


def why_not_a_slice(header: Dataset) -> str | None:
    """Why this object is no part of any volume, if it is not."""
    modality, kinds = _modality(header), text_of(header, "ImageType").upper().split("\\")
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
    """The one frame of a classic image, or each of a multi-frame one."""
    if not header.get("Rows") or not header.get("Columns"):
        raise InputError("it is cut short, or has no Rows and Columns")
    count, matrix = int(header.get("NumberOfFrames") or 1), (int(header.Rows), int(header.Columns))
    check_voxel_count(matrix, "it")
    is_multiframe = "PerFrameFunctionalGroupsSequence" in header
    if count != len(header.get("PerFrameFunctionalGroupsSequence", [None])):
        raise InputError(f"it does not give a position for each of its {count} frames")
    shared = values_in_file(header)
    for index in range(count) if is_multiframe else [None]:
        tags = shared if index is None else shared | values_in_groups(header.PerFrameFunctionalGroupsSequence[index])
        orientation = numbers(header, index, "PlaneOrientationSequence", "ImageOrientationPatient", 6)
        pixel_spacing = numbers(header, index, "PixelMeasuresSequence", "PixelSpacing", 2)
        cosines = np.reshape(orientation, (2, 3))
        if np.abs(cosines @ cosines.T - np.eye(2)).max() > 0.02 or min(pixel_spacing) <= 0:
            raise InputError("its ImageOrientationPatient or PixelSpacing is impossible")
        yield Frame(
            source,
            text_of(header, "SOPInstanceUID"),
            index,
            numbers(header, index, "PlanePositionSequence", "ImagePositionPatient", 3),
            orientation,
            pixel_spacing,
            matrix,
            as_length(frame_value(header, index, "PixelMeasuresSequence", "SliceThickness")),
            text_of(header, "FrameOfReferenceUID"),
            tuple(tags.get(keyword, "") for keyword in SEPARATING_TAGS),
        )


def folder_of(source: Source) -> Path:
    """The folder that a file lies in, on disk or within a zip."""
    return (source.path.absolute() / (source.member or "")).parent


def _modality(header: Dataset) -> str:
    return text_of(header, "Modality") or _ANNOTATION_CLASSES.get(uid.UID(text_of(header, "SOPClassUID")), "")
