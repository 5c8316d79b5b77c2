"""DICOM RT Structure Set, with contours in the planes of the source slices."""

import time
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from slicewise_data.core.anatomy import anatomy_of, colour_of
from slicewise_data.core.files import atomic_path
from slicewise_data.dicom.derived import DerivedMask, item, long_string
from slicewise_data.dicom.placement import pixel_to_patient
from slicewise_data.dicom.polygons import outlines

# Detached Study Management: retired, but what planning systems expect in a reference to a study.
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_SERIES_NUMBER = 902


def write_rtstruct(mask: DerivedMask, path: Path) -> None:
    context, names = mask.context, list(mask.labels.names.items())
    references = [mask.reference(number) for number in range(len(mask.slices))]
    series = item(SeriesInstanceUID=mask.series.info.uid, ContourImageSequence=references)
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=context.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    series_uid, instance_uid = mask.uids("RTSTRUCT")
    dataset = item(
        **{element.keyword: element.value for element in context if not element.keyword.startswith(("Lossy", "SOP"))},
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
        DeviceSerialNumber=mask.producer.model_id,
        StructureSetLabel="slicewise",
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
                ROIName=long_string(name),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
            for value, name in names
        ],
        ROIContourSequence=[_roi_contours(mask, value, name, references) for value, name in names],
        RTROIObservationsSequence=[_observation(value, name) for value, name in names],
    )
    # Explicit VR would limit a contour to 64 kB.
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    with atomic_path(path) as partial:
        dataset.save_as(partial, enforce_file_format=True)


def _roi_contours(mask: DerivedMask, value: int, name: str, references: list[Dataset]) -> Dataset:
    roi = item(ReferencedROINumber=value, ROIDisplayColor=list(colour_of(value)))
    contours = []
    for number, present in enumerate(mask.values_by_slice):
        if value in present:
            to_patient = pixel_to_patient(mask.series.frames[number])
            for polygon in outlines(mask.slices[number] == value):
                contours.append(_contour(polygon @ to_patient[:3, :2].T + to_patient[:3, 3], references[number]))
    if contours:
        roi.ContourSequence = contours
    return roi


def _contour(points: np.ndarray, reference: Dataset) -> Dataset:
    contour = item(
        ContourImageSequence=[reference], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    text = (b"%.4f\\" * points.size % tuple(points.ravel().tolist()))[:-1]
    # Implicit VR writes no type, so ready bytes can stand in for pydicom's slow object per number.
    contour.add_new("ContourData", "OB", text + b" " * (len(text) % 2))
    return contour


def _observation(value: int, name: str) -> Dataset:
    anatomy = anatomy_of(name)
    observation = item(
        ObservationNumber=value,
        ReferencedROINumber=value,
        RTROIInterpretedType="ORGAN" if anatomy else None,
        ROIInterpreter=None,
    )
    if anatomy:
        code, meaning = anatomy.organ
        observation.RTROIIdentificationCodeSequence = [
            item(CodeValue=code, CodingSchemeDesignator="SCT", CodeMeaning=meaning)
        ]
    return observation
