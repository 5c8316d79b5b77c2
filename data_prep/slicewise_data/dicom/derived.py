"""What SEG and RTSTRUCT share: their identity, and what they take over from the source images."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.uid import UID, generate_uid

from slicewise_data.core.boxes import run_starts
from slicewise_data.core.errors import NotApplicableError
from slicewise_data.core.structures import Structures
from slicewise_data.dicom.series import Series

UTF_8 = "ISO_IR 192"
# Required of every image, but allowed to be empty; anonymisers often remove them altogether.
_MAY_BE_EMPTY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_COPIED = (
    *("StudyInstanceUID", "FrameOfReferenceUID", "StudyDescription", "IssuerOfPatientID", "SOPClassUID"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
    *("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod"),
)


@dataclass(frozen=True)
class Producer:
    """The software and the model that drew a mask."""

    version: str
    model_id: str
    was_corrected: bool = False

    def series_uid(self, series: Series, kind: str) -> UID:
        """The same for the same model and images, so that a PACS can be asked whether it has the result."""
        frames = sorted(f"{frame.sop_uid}:{frame.index}" for frame in series.frames)
        return generate_uid(entropy_srcs=[kind, self.model_id, series.info.uid, *frames])


@dataclass
class DerivedMask:
    series: Series
    labels: Structures
    producer: Producer

    @cached_property
    def slices(self) -> np.ndarray:
        """The mask on the source slices: (slices, rows, columns)."""
        return self.series.placement.to_source(self.labels.voxels)

    @cached_property
    def values_by_slice(self) -> list[set[int]]:
        rows = (plane.ravel() for plane in self.slices)
        return [set(np.unique(row[run_starts(row)]).tolist()) - {0} for row in rows]

    @cached_property
    def context(self) -> Dataset:
        """The patient, study and frame of reference of the source, as text in UTF-8."""
        source, context = self.series.frames[0].source.read(), Dataset()
        missing = [key for key in ("StudyInstanceUID", "FrameOfReferenceUID", "SOPClassUID") if not source.get(key)]
        if missing or not all(frame.sop_uid for frame in self.series.frames):
            raise NotApplicableError(f"the source images have no {missing[0] if missing else 'SOPInstanceUID'}")
        source.decode()
        context.SpecificCharacterSet = UTF_8
        for keyword in (*_MAY_BE_EMPTY, *(keyword for keyword in _COPIED if source.get(keyword))):
            value = source.get(keyword)
            setattr(context, keyword, str(value) if value and keyword.endswith("Name") else value)
        if "DeidentificationMethod" not in context and "DeidentificationMethodCodeSequence" not in context:
            # The claim is invalid without its method.
            context.pop("PatientIdentityRemoved", None)
        return context

    def uids(self, kind: str) -> tuple[UID, UID]:
        """The series and instance UIDs. A different mask is always a different instance."""
        series_uid = self.producer.series_uid(self.series, kind)
        content = [series_uid, self.producer.version, str(zlib.crc32(self.slices.data))]
        return series_uid, generate_uid(entropy_srcs=content)

    def reference(self, number: int) -> Dataset:
        """An item that refers to one source slice."""
        frame = self.series.frames[number]
        reference = item(ReferencedSOPClassUID=self.context.SOPClassUID, ReferencedSOPInstanceUID=frame.sop_uid)
        if frame.index is not None:
            reference.ReferencedFrameNumber = frame.index + 1
        return reference


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def long_string(text: str) -> str:
    """Text that fits a DICOM LO: one value of at most 64 bytes, with no control characters."""
    printable = "".join(letter if letter.isprintable() and letter != "\\" else " " for letter in text)
    return printable.encode()[:64].decode(errors="ignore").strip() or "unnamed"
