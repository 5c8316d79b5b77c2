"""DICOM SEG, binary, on the source slices.

highdicom builds the object for one frame. That frame is then varied for the others and the bits packed here,
since building thousands of frames one by one takes longer than finding the mask.
"""

import io
import struct
from collections.abc import Iterable
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pydicom.valuerep import format_number_as_ds

from slicewise_data.core.anatomy import anatomy_of
from slicewise_data.core.errors import NotApplicableError
from slicewise_data.core.files import atomic_path
from slicewise_data.core.volume import spacing_of
from slicewise_data.dicom.attributes import item
from slicewise_data.dicom.copied import UTF_8, fitted, lossy_compression
from slicewise_data.dicom.derived import DerivedMask, Drawn
from slicewise_data.dicom.encoding import EXPLICIT
from slicewise_data.dicom.placement import pixel_to_patient
from slicewise_data.dicom.roi_types import RT_TARGET, TARGET_CODES, TYPE_PREFIX
from slicewise_data.dicom.stacks import heights

_ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_SERIES_NUMBER = 901
_LONGEST_VALUE = 2**32 - 2


def write_seg(mask: DerivedMask, path: Path) -> None:
    """Each structure found gets a frame on every slice, as OHIF has misplaced segments without empty frames.

    dcmqi ignores a frame's sideways shift. So under gantry tilt, frames are padded until they have none.
    """
    layers = [mask.series.placement.stacked_straight(layer) for layer in mask.layers]
    values = segment_values(mask)
    byte_count = (len(values) * layers[0].size + 7) // 8
    if byte_count > _LONGEST_VALUE:
        raise NotApplicableError(f"{len(values)} structures on this many slices exceed DICOM's 4 GiB of pixel data")
    segments = [_description(number, value, mask) for number, value in enumerate(values, start=1)]
    seg = _one_frame(mask, segments[0])
    seg.SegmentSequence, seg.NumberOfFrames = segments, len(values) * len(layers[0])
    seg.Rows, seg.Columns = layers[0].shape[1:]
    seg.SegmentsOverlap = "YES" if mask.labels.overlaps() else "NO"
    frames = _encoded_frames(seg, mask, len(values))
    del seg.PerFrameFunctionalGroupsSequence, seg.PixelData
    with atomic_path(path) as partial, partial.open("wb") as file:
        seg.save_as(file)
        # These two elements have the highest tags, so they follow all others.
        file.write(frames)
        file.write(EXPLICIT.header("PixelData", byte_count + byte_count % 2, "OB"))
        _write_bits(file, layers, {value: mask.drawn.get(value, Drawn()) for value in values})
        file.truncate(file.tell() + byte_count % 2)


def segment_values(mask: DerivedMask) -> list[int]:
    """The structure that each segment is, from number 1 on. A SEG needs one even if nothing was found."""
    return list(mask.drawn) or [min(mask.names)]


def coded_as(mask: DerivedMask, value: int) -> tuple[Code, Code, Code | None]:
    """A structure's category, its type, and its side if it has one."""
    if anatomy := anatomy_of(mask.labels.names[value]):
        side = Code(anatomy.side.code, "SCT", anatomy.side.meaning) if anatomy.side else None
        return _ANATOMICAL_STRUCTURE, Code(anatomy.organ.code, "SCT", anatomy.organ.meaning), side
    if mask.roi_type(value) in TARGET_CODES:
        return RT_TARGET, TARGET_CODES[mask.roi_type(value)], None
    return _TISSUE, _TISSUE, None


def _one_frame(mask: DerivedMask, segment: hd.seg.SegmentDescription) -> hd.seg.Segmentation:
    series_uid, instance_uid = mask.uids("SEG")
    seg = hd.seg.Segmentation(
        source_images=[_stand_in(mask)],
        pixel_array=np.zeros((1, 1, 8), np.uint8),
        segmentation_type="BINARY",
        segment_descriptions=[segment],
        series_instance_uid=series_uid,
        series_number=_SERIES_NUMBER,
        sop_instance_uid=instance_uid,
        instance_number=1,
        manufacturer="slicewise",
        manufacturer_model_name="slicewise",
        software_versions=mask.producer.version,
        device_serial_number=fitted(mask.producer.model_id),
        content_label="SLICEWISE",
        series_description="slicewise segmentation (research use)",
        transfer_syntax_uid=ExplicitVRLittleEndian,
        omit_empty_frames=False,
        specific_character_set=UTF_8,
    )
    seg.ContentCreatorName = None
    seg.update(lossy_compression(mask.source))
    del seg.SharedFunctionalGroupsSequence[0].SegmentIdentificationSequence
    # Without this, dcmqi takes the slices' thickness for their step.
    step = float(spacing_of(mask.series.placement.affine)[2])
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = format_number_as_ds(step)
    if "DimensionOrganizationType" in seg:
        del seg.DimensionOrganizationType
    images = [EXPLICIT.image(*instance) for instance in mask.instances]
    series = EXPLICIT.element("SeriesInstanceUID", mask.source_series_uid.encode())
    EXPLICIT.add(seg, "ReferencedSeriesSequence", [EXPLICIT.sequence("ReferencedInstanceSequence", *images) + series])
    if "SourceImageSequence" in seg:
        EXPLICIT.add(seg, "SourceImageSequence", images)
    return seg


def _stand_in(mask: DerivedMask) -> Dataset:
    """The first source frame as a small classic image, since highdicom does not take part of a multi-frame one."""
    frames, image = mask.series.frames, Dataset()
    image.update(mask.context())
    image.SOPClassUID, image.SOPInstanceUID, image.Modality = CTImageStorage, "2.25.0", mask.series.info.modality
    image.SeriesInstanceUID, image.Rows, image.Columns = mask.source_series_uid, 1, 8
    image.ImagePositionPatient = _decimals(frames[0].position)
    image.ImageOrientationPatient = _decimals(frames[0].orientation)
    image.PixelSpacing = _decimals(frames[0].pixel_spacing)
    image.SliceThickness = format_number_as_ds(frames[0].thickness or float(np.median(np.diff(heights(frames)))))
    return image


def _decimals(values: Iterable[float]) -> list[str]:
    return [format_number_as_ds(value) for value in values]


def _description(number: int, value: int, mask: DerivedMask) -> hd.seg.SegmentDescription:
    category, kind, side = coded_as(mask, value)
    description = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=mask.names[value],
        segmented_property_category=category,
        segmented_property_type=kind,
        algorithm_type="SEMIAUTOMATIC" if mask.producer.was_corrected else "AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "slicewise", _ARTIFICIAL_INTELLIGENCE, mask.producer.version
        ),
        display_color=hd.color.CIELabColor.from_rgb(*mask.labels.colour_of(value)),
    )
    if roi_type := mask.roi_type(value):
        description.SegmentDescription = TYPE_PREFIX + roi_type
    if side is not None:
        modifiers = [hd.sr.CodedConcept.from_code(side)]
        description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = modifiers
    return description


def _encoded_frames(seg: Dataset, mask: DerivedMask, segments: int) -> bytes:
    """The per-frame groups for all segments, from highdicom's groups for one frame. Frames follow the slices' order."""
    derivation, placement = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0], mask.series.placement
    method = EXPLICIT.dataset(item(DerivationCodeSequence=derivation.DerivationCodeSequence))
    relation = item(
        SpatialLocationsPreserved="NO" if placement.corners.any() else "YES",
        PurposeOfReferenceCodeSequence=derivation.SourceImageSequence[0].PurposeOfReferenceCodeSequence,
    )
    purpose, by_slice, sequence = EXPLICIT.dataset(relation), [], EXPLICIT.sequence
    for image, frame, (row, column) in zip(mask.images, mask.series.frames, placement.corners, strict=True):
        source = sequence("SourceImageSequence", EXPLICIT.image(*image) + purpose)
        corner = _decimals(pixel_to_patient(frame)[:3] @ (-column, -row, 0, 1))
        position = EXPLICIT.element("ImagePositionPatient", "\\".join(corner).encode())
        by_slice.append(
            (sequence("DerivationImageSequence", source + method), sequence("PlanePositionSequence", position))
        )
    items = []
    for segment in range(1, segments + 1):
        reference = EXPLICIT.element("ReferencedSegmentNumber", struct.pack("<H", segment))
        identification = sequence("SegmentIdentificationSequence", reference)
        for number, (origin, place) in enumerate(by_slice, start=1):
            indices = EXPLICIT.element("DimensionIndexValues", struct.pack("<II", segment, number))
            items.append(origin + sequence("FrameContentSequence", indices) + place + identification)
    return sequence("PerFrameFunctionalGroupsSequence", *items)


def _write_bits(file: io.BufferedWriter, layers: list[np.ndarray], segments: dict[int, Drawn]) -> None:
    """Frames follow each other bit by bit, without padding, when their size is no multiple of 8."""
    size, left_over = layers[0][0].size, np.zeros(0, bool)
    for value, drawn in segments.items():
        for number, plane in enumerate(layers[drawn.layer]):
            if size % 8:
                bits = np.concatenate([left_over, plane.ravel() == value])
                bits, left_over = np.split(bits, [len(bits) - len(bits) % 8])
                file.write(np.packbits(bits, bitorder="little").data)
            elif number in drawn.slices:
                file.write(np.packbits(plane == value, bitorder="little").data)
            else:
                # What is skipped reads as zeros, and takes neither time nor disk space.
                file.seek(size // 8, io.SEEK_CUR)
    file.write(np.packbits(left_over, bitorder="little").data)
