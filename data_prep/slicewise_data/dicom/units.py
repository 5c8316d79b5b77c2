"""Whether a CT image holds Hounsfield units. Material maps are CT images too (PS3.17 JJJJ)."""

import re

from pydicom import Dataset

from slicewise_data.core.volume import HU
from slicewise_data.dicom.attributes import as_text, frame_value, text_of

# Scanners spell it in many ways. HU_MOD is not among them: its values were changed for display.
_HOUNSFIELD = re.compile(r"H\.? ?U\.?|\[hnsf'U\]|HOUND?SFIELD.*|CT.?(NUMBER|VALUE)S?", re.IGNORECASE)
# Many ordinary scans say US, for unspecified.
_UNSPECIFIED = {"", "US", "UNSPECIFIED", "UNKNOWN", "NONE", "1"}
_MAPS = {
    "MAT_SPECIFIC": "a material's concentration",
    "MAT_FRACTIONAL": "a material's fraction",
    "MAT_VALUE_BASED": "a material map",
    "EFF_ATOMIC_NUM": "effective atomic numbers",
    "ELECTRON_DENSITY": "electron densities",
}


def ct_units(image: Dataset, index: int | None) -> str:
    """`HU`, unless the frame's RescaleType, real-world mapping or type states something else."""
    stated = as_text(frame_value(image, index, "PixelValueTransformationSequence", "RescaleType"))
    if stated.upper() in _UNSPECIFIED:
        stated = mapped_units(image, index)
    if stated.upper() not in _UNSPECIFIED:
        return HU if _HOUNSFIELD.fullmatch(stated) else stated
    kinds = as_text(frame_value(image, index, "CTImageFrameTypeSequence", "FrameType")) or text_of(image, "ImageType")
    return next((_MAPS[kind] for kind in kinds.split("\\") if kind in _MAPS), HU)


def mapped_units(image: Dataset, index: int | None) -> str:
    """The code of the unit in the frame's real-world mapping; empty if it has none."""
    group = "RealWorldValueMappingSequence"
    codes = frame_value(image, index, group, "MeasurementUnitsCodeSequence")
    if not codes and image.get(group):
        codes = image[group][0].get("MeasurementUnitsCodeSequence")
    return text_of(codes[0], "CodeValue") if codes else ""
