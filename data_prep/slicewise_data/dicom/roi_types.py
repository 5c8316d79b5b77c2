"""An ROI's type in a SEG, which has no attribute for it."""

from pydicom import Dataset
from pydicom.sr.coding import Code

from slicewise_data.dicom.attributes import text_of

# Targets have codes. Any type is also spelt out in SegmentDescription, after this prefix.
TYPE_PREFIX = "RT ROI Interpreted Type: "
RT_TARGET = Code("130041", "DCM", "RT Target")
TARGET_CODES = {
    "GTV": Code("228791009", "SCT", "GTV"),
    "CTV": Code("228792002", "SCT", "CTV"),
    "PTV": Code("228793007", "SCT", "PTV"),
}


def type_of_segment(segment: Dataset) -> str | None:
    """The RTROIInterpretedType that an item of SegmentSequence states or codes, if any."""
    description = text_of(segment, "SegmentDescription")
    if description.startswith(TYPE_PREFIX):
        return description.removeprefix(TYPE_PREFIX)
    coded = {text_of(code, "CodeValue") for code in segment.get("SegmentedPropertyTypeCodeSequence", [])}
    return next((name for name, code in TARGET_CODES.items() if code.value in coded), None)
