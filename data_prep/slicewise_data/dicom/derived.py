"""What SEG and RTSTRUCT share: their identity, their structures on the source slices, and their references."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pydicom import Dataset, uid

from slicewise_data.core.boxes import run_starts
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.dicom import copied
from slicewise_data.dicom.attributes import text_of
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.uids import is_usable, uid_from, usable

# For a source that has lost its SOPClassUID, by modality: the classic class, and the multi-frame one.
_IMAGE_CLASSES = {
    "CT": (uid.CTImageStorage, uid.EnhancedCTImageStorage),
    "MR": (uid.MRImageStorage, uid.EnhancedMRImageStorage),
    "PT": (uid.PositronEmissionTomographyImageStorage, uid.EnhancedPETImageStorage),
}


@dataclass(frozen=True)
class Producer:
    """The software and the model that drew a mask."""

    version: str
    model_id: str
    was_corrected: bool = False

    def series_uid(self, series: Series, kind: str) -> uid.UID:
        """The same for the same model and images."""
        frames = sorted(f"{frame.sop_uid}:{frame.index}" for frame in series.frames)
        return uid.generate_uid(entropy_srcs=[kind, self.model_id, series.info.uid, *frames])


@dataclass
class Drawn:
    """Where one structure lies on the source slices."""

    layer: int = 0
    slices: set[int] = field(default_factory=set)
    # Of its voxels alone, whatever layer and number type hold them.
    checksum: hashlib._Hash = field(default_factory=hashlib.sha256)


@dataclass
class DerivedMask:
    """Structures on the grid of `series`, on their way into a SEG or an RTSTRUCT."""

    series: Series
    labels: Structures
    producer: Producer

    @cached_property
    def layers(self) -> list[np.ndarray]:
        """Each layer on the source slices: (slices, rows, columns)."""
        return [self.series.placement.to_source(layer) for layer in self.labels.layers]

    @cached_property
    def drawn(self) -> dict[int, Drawn]:
        """By value, in order: the structures that have any voxel on the source slices."""
        found: dict[int, Drawn] = defaultdict(Drawn)
        for layer_number, layer in enumerate(self.layers):
            for number, plane in enumerate(layer):
                pixels = plane.ravel()
                starts = run_starts(pixels)
                values = pixels[starts]
                runs = np.column_stack([starts, np.append(starts[1:], len(pixels))]) + number * len(pixels)
                for value in np.unique(values[values > 0]).tolist():
                    found[value].layer = layer_number
                    found[value].slices.add(number)
                    found[value].checksum.update(runs[values == value].astype("<i8").tobytes())
        return dict(sorted(found.items()))

    @cached_property
    def names(self) -> dict[int, str]:
        """The names as DICOM can hold them. Long ones are cut, but never so that two become one."""
        names: dict[int, str] = {}
        for value, name in self.labels.names.items():
            short = copied.fitted(name)
            is_free = short and short not in names.values()
            names[value] = short if is_free else f"{copied.fitted(name, 56)} ({value})".strip()
        return names

    def roi_type(self, value: int) -> str:
        """The user's RTROIInterpretedType for a structure, as a code string; empty if there is none."""
        given = self.labels.traits.get(value, Traits()).type or ""
        return re.sub(r"[^A-Z0-9]+", "_", given.upper()).strip("_")[:16]

    @cached_property
    def source(self) -> Dataset:
        """The first source image."""
        return self.series.frames[0].source.read()

    def context(self) -> Dataset:
        """The patient, study and frame of reference of the source, all valid.

        Each file needs a copy of its own: a pydicom name keeps the bytes of the character set it was first saved in.
        """
        info, context = self.series.info, copied.patient_and_study(self.source)
        frame_of_reference = next((f.frame_of_reference for f in self.series.frames if f.frame_of_reference), "")
        context.StudyInstanceUID = usable(info.study_uid, "study", info.uid)
        context.FrameOfReferenceUID = usable(frame_of_reference, "frame", info.uid)
        return context

    @property
    def source_series_uid(self) -> str:
        """The UID by which a result refers to its source series."""
        return usable(self.series.info.uid, "series")

    def uids(self, kind: str) -> tuple[uid.UID, uid.UID]:
        """The series and instance UIDs. The instance changes with the structures, and not with slicewise's version."""
        series_uid = self.producer.series_uid(self.series, kind)
        voxels = {value: drawn.checksum.hexdigest() for value, drawn in self.drawn.items()}
        structures = [
            (int(value), name, list(map(int, self.labels.colour_of(value))), self.roi_type(value), voxels.get(value))
            for value, name in sorted(self.names.items())
        ]
        return series_uid, uid_from(series_uid, structures)

    @cached_property
    def images(self) -> list[tuple[str, str, int | None]]:
        """What refers to each source slice: its SOP class and instance, and its frame number if it has one."""
        return [
            (
                self._source_class,
                usable(frame.sop_uid, "image", self.series.info.uid, frame.source.name),
                None if frame.index is None else frame.index + 1,
            )
            for frame in self.series.frames
        ]

    @property
    def instances(self) -> list[tuple[str, str]]:
        """The SOP class and instance of each source object."""
        return list(dict.fromkeys(image[:2] for image in self.images))

    @cached_property
    def _source_class(self) -> str:
        stated = text_of(self.source, "SOPClassUID")
        if is_usable(stated):
            return stated
        classic, enhanced = _IMAGE_CLASSES.get(self.series.info.modality, _IMAGE_CLASSES["CT"])
        return classic if self.series.frames[0].index is None else enhanced
