"""The attributes that may tell apart the volumes of one series."""

import re

from pydicom import Dataset
from pydicom.datadict import keyword_for_tag, tag_for_keyword

from slicewise_data.dicom.attributes import as_text, text_of, value_of

# The first that separates the volumes names them, so a new one goes last and results keep their names.
SEPARATING_TAGS = (
    *("SeriesNumber", "StackID", "TemporalPositionIndex", "TemporalPositionIdentifier", "EchoNumbers", "EchoTime"),
    *("EffectiveEchoTime", "DiffusionBValue", "VendorBValue", "DiffusionGradientOrientation", "ImageType"),
    *("FrameType", "AcquisitionNumber", "FrameAcquisitionNumber", "ConvolutionKernel", "InversionTime"),
    *("NominalCardiacTriggerDelayTime", "TriggerTime", "AcquisitionTime", "ComplexImageComponent", "VendorComponent"),
    *("InversionTimes", "NominalPercentageOfRespiratoryPhase", "NominalRespiratoryTriggerDelayTime"),
    *("NominalPercentageOfCardiacPhase", "RespiratoryCyclePosition", "CardiacCyclePosition", "DiffusionDirectionality"),
    *("VendorDirection", "VelocityEncodingDirection", "ASLContext", "FlipAngle", "RepetitionTime", "SequenceName"),
    *("ScanningSequence", "MonoenergeticEnergyEquivalent", "KVP", "RescaleType", "ContrastBolusAgentPhase"),
    *("ContrastBolusAgent", "ReconstructionAlgorithm", "SliceThickness", "SeriesDescription", "ImageComments"),
    *("FrameLabel", "FrameComments", "TemporalPositionTimeOffset", "FrameReferenceTime", "AcquisitionDateTime"),
    *("FrameAcquisitionDateTime", "FrameReferenceDateTime"),
)
# Times differ from slice to slice within one volume, so they order the frames at a position rather than name them.
TIME_TAGS = (
    *("NominalCardiacTriggerDelayTime", "TriggerTime", "AcquisitionTime", "NominalRespiratoryTriggerDelayTime"),
    *("TemporalPositionTimeOffset", "FrameReferenceTime", "AcquisitionDateTime", "FrameAcquisitionDateTime"),
    "FrameReferenceDateTime",
)
# Free text may name the patient, so the volumes that it separates are numbered.
TEXT_TAGS = ("SeriesDescription", "ImageComments", "FrameLabel", "FrameComments")
_PRIVATE = {
    "GE": {"VendorBValue": (0x0043, 0x1039), "VendorComponent": (0x0043, 0x102F)},
    "SIEMENS": {"VendorBValue": (0x0019, 0x100C), "VendorDirection": (0x0019, 0x100E)},
    "PHILIPS": {"VendorBValue": (0x2001, 0x1003)},
}
_KEYWORDS = {tag_for_keyword(keyword): keyword for keyword in SEPARATING_TAGS if not keyword.startswith("Vendor")}
# Every frame has these groups, which are slow to parse and hold none of the tags.
_PASSED_OVER = {"PlanePositionSequence", "PlaneOrientationSequence", "DerivationImageSequence", "FrameVOILUTSequence"}


def values_in_file(header: Dataset) -> dict[str, str]:
    """The separating values that all frames of an image share."""
    values = {_KEYWORDS[tag]: text_of(header, _KEYWORDS[tag]) for tag in _KEYWORDS.keys() & map(int, header.keys())}
    vendor = re.split(r"\W", text_of(header, "Manufacturer").upper())[0]
    for name, tag in _PRIVATE.get(vendor, {}).items():
        values[name] = as_text(value_of(header, tag))
    # GE's b-value is followed by other numbers.
    values["VendorBValue"] = values.get("VendorBValue", "").partition("\\")[0].strip()
    for groups in header.get("SharedFunctionalGroupsSequence", []):
        values |= values_in_groups(groups)
    return values


def values_in_groups(groups: Dataset) -> dict[str, str]:
    """The separating values in one item of functional groups, in whichever group and however deep they lie."""
    values = {}
    for tag in list(groups.keys()):
        keyword = keyword_for_tag(tag)
        if int(tag) in _KEYWORDS:
            values[keyword] = text_of(groups, keyword)
        elif keyword.endswith("Sequence") and keyword not in _PASSED_OVER:
            for inner in groups[tag].value[:1]:
                values |= values_in_groups(inner)
    return values
