"""DICOM RT Structure Set, with contours in the planes of the source slices."""

import time
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from slicewise_data.core.anatomy import anatomy_of
from slicewise_data.core.files import atomic_path
from slicewise_data.dicom.attributes import item
from slicewise_data.dicom.copied import fitted
from slicewise_data.dicom.derived import DerivedMask
from slicewise_data.dicom.encoding import IMPLICIT
from slicewise_data.dicom.placement import pixel_to_patient
from slicewise_data.dicom.polygons import outlines_of_slices
from slicewise_data.dicom.roi_names import naming, roi_names

# Detached Study Management: retired, but what planning systems expect in a reference to a study.
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_SERIES_NUMBER = 902
# In Explicit VR, which DICOMweb requires, the length of a contour's text must fit in 16 bits.
_LONGEST_CONTOUR_BYTES = 2**16 - 2
_MOST_POINTS = 1000
_LATIN_1 = "ISO_IR 100"


def write_rtstruct(mask: DerivedMask, path: Path) -> None:
    """Write every named structure, whole. One without voxels is listed, with no contour."""
    context, names = mask.context(), mask.names
    # A name that has an ROI type came from a planning system, which must get it back as it was.
    short_names = roi_names(names, of_any_length=[value for value in names if mask.roi_type(value)])
    references = [IMPLICIT.image(*image) for image in mask.images]
    series = item(SeriesInstanceUID=mask.source_series_uid)
    IMPLICIT.add(series, "ContourImageSequence", references)
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=context.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    series_uid, instance_uid = mask.uids("RTSTRUCT")
    dataset = item(
        **{element.keyword: element.value for element in context},
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=instance_uid,
        SeriesInstanceUID=series_uid,
        Modality="RTSTRUCT",
        SeriesNumber=_SERIES_NUMBER,
        InstanceNumber=1,
        SeriesDescription="slicewise contours (research use)",
        OperatorsName=None,
        Manufacturer="slicewise",
        SoftwareVersions=mask.producer.version,
        DeviceSerialNumber=fitted(mask.producer.model_id),
        StructureSetLabel="slicewise",
        StructureSetDescription=f"Drawn on {len(references)} slices",
        StructureSetDate=time.strftime("%Y%m%d"),
        StructureSetTime=time.strftime("%H%M%S"),
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=context.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            item(
                ROINumber=value,
                ReferencedFrameOfReferenceUID=context.FrameOfReferenceUID,
                **naming(short_names[value], name),
                ROIGenerationAlgorithm="SEMIAUTOMATIC" if mask.producer.was_corrected else "AUTOMATIC",
            )
            for value, name in names.items()
        ],
        ROIContourSequence=[_roi_contours(mask, value, references) for value in names],
        RTROIObservationsSequence=[_observation(mask, value) for value in names],
    )
    # Older planning systems know no UTF-8.
    texts = [mask.producer.model_id, *names.values(), *(str(element.value) for element in context.iterall())]
    if all(ord(letter) < 256 for text in texts for letter in text):
        dataset.SpecificCharacterSet = _LATIN_1
    # Every planning system reads Implicit VR.
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    with atomic_path(path) as partial:
        dataset.save_as(partial, enforce_file_format=True)


def _roi_contours(mask: DerivedMask, value: int, references: list[bytes]) -> Dataset:
    roi = item(ReferencedROINumber=value, ROIDisplayColor=list(mask.labels.colour_of(value)))
    if value not in mask.drawn:
        return roi
    drawn, frames = mask.drawn[value], mask.series.frames
    farthest = np.abs([frame.position for frame in frames]).max() + np.dot(frames[0].matrix, frames[0].pixel_spacing)
    most_points = min(_MOST_POINTS, _LONGEST_CONTOUR_BYTES // (3 * len(f"-{farthest:.4f}\\")))
    numbers, contours = sorted(drawn.slices), []
    slices = (mask.layers[drawn.layer][number] == value for number in numbers)
    for number, polygons in zip(numbers, outlines_of_slices(slices, most_points), strict=True):
        to_patient = pixel_to_patient(frames[number])
        for polygon in polygons:
            contours.append(_contour(polygon @ to_patient[:3, :2].T + to_patient[:3, 3], references[number]))
    IMPLICIT.add(roi, "ContourSequence", contours)
    return roi


def _contour(points: np.ndarray, reference: bytes) -> bytes:
    return (
        IMPLICIT.sequence("ContourImageSequence", reference)
        + IMPLICIT.element("ContourGeometricType", b"CLOSED_PLANAR")
        + IMPLICIT.element("NumberOfContourPoints", b"%d" % len(points))
        + IMPLICIT.element("ContourData", (b"%.4f\\" * points.size % tuple(points.ravel().tolist()))[:-1])
    )


def _observation(mask: DerivedMask, value: int) -> Dataset:
    anatomy = anatomy_of(mask.labels.names[value])
    observation = item(
        ObservationNumber=value,
        ReferencedROINumber=value,
        RTROIInterpretedType=mask.roi_type(value) or ("ORGAN" if anatomy else None),
        ROIInterpreter=None,
    )
    if anatomy:
        code, meaning = anatomy.organ
        observation.RTROIIdentificationCodeSequence = [
            item(CodeValue=code, CodingSchemeDesignator="SCT", CodeMeaning=meaning)
        ]
    return observation
