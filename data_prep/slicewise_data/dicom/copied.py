"""What a result takes over from its source images, made valid: anonymisers leave hashes in dates and sexes."""

import re
from datetime import date

from pydicom import Dataset
from pydicom.datadict import dictionary_VM, dictionary_VR

from slicewise_data.dicom.attributes import item, text_of, value_of

UTF_8 = "ISO_IR 192"
# Required of every image, but allowed to be empty; anonymisers often remove them altogether.
_MAY_BE_EMPTY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_OPTIONAL = ("StudyDescription", "IssuerOfPatientID", "PatientIdentityRemoved", "DeidentificationMethod")
_LOSSY = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
_CODE = ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")
_ENUMERATED = {"PatientSex": ("M", "F", "O"), "PatientIdentityRemoved": ("YES", "NO")}
# Python does not count them as printable: the ideographic space, and the joiners of Persian and Indic scripts.
_PART_OF_NAMES = "\u3000\u200c\u200d"
_PATTERNS = {
    "TM": r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
    "DS": r"(?=.{1,16}$)\+?\d*\.?\d*[1-9]\d*\.?0*",
    "CS": r"[A-Z0-9_ ]{1,16}",
}


def patient_and_study(source: Dataset) -> Dataset:
    """The patient and the study of an image, without UIDs, in UTF-8. A value that cannot be mended is left empty."""
    copied = item(SpecificCharacterSet=UTF_8)
    for keyword in (*_MAY_BE_EMPTY, *_OPTIONAL):
        value = _valid(source, keyword)
        if value or keyword in _MAY_BE_EMPTY:
            setattr(copied, keyword, value)
    methods = value_of(source, "DeidentificationMethodCodeSequence") or []
    codes = [{key: _valid(code, key) for key in _CODE} for code in methods if isinstance(code, Dataset)]
    complete = [item(**code) for code in codes if all(code.values())]
    if complete:
        copied.DeidentificationMethodCodeSequence = complete
    elif "DeidentificationMethod" not in copied:
        # The claim is invalid without its method.
        copied.pop("PatientIdentityRemoved", None)
    return copied


def lossy_compression(source: Dataset) -> Dataset:
    """Whether the image was ever compressed with loss, and how, which a SEG must pass on."""
    if text_of(source, "LossyImageCompression") != "01":
        return item(LossyImageCompression="00")
    details = {keyword: _valid(source, keyword) for keyword in _LOSSY}
    return item(LossyImageCompression="01", **{keyword: value for keyword, value in details.items() if value})


def fitted(text: str, length: int = 64) -> str:
    """Text that fits a DICOM string: one value of at most `length` bytes, with no control characters."""
    return _printable(text).encode()[:length].decode(errors="ignore").strip()


def _valid(source: Dataset, keyword: str) -> str:
    text, vr = text_of(source, keyword), dictionary_VR(keyword)
    if keyword in _ENUMERATED:
        return text.upper() if text.upper() in _ENUMERATED[keyword] else ""
    values = [text] if dictionary_VM(keyword) == "1" else text.split("\\")
    return "\\".join(filter(None, (_valid_as(vr, value) for value in values)))


def _valid_as(vr: str, text: str) -> str:
    if vr == "DA":
        return _valid_date(text)
    if vr == "PN":
        groups = _printable(text).split("=")[:3]
        return "=".join("^".join(group.split("^")[:5])[:64] for group in groups)
    if vr in _PATTERNS:
        # Before DICOM 3, times had colons.
        text = text.replace(":", "")
        return text if re.fullmatch(_PATTERNS[vr], text, re.ASCII) else ""
    return fitted(text, 16 if vr == "SH" else 64)


def _valid_date(text: str) -> str:
    digits = re.sub(r"[-./]", "", text)
    if not re.fullmatch(r"[12]\d{7}", digits, re.ASCII):
        return ""
    try:
        date.fromisoformat(digits)
    except ValueError:
        return ""
    return digits


def _printable(text: str) -> str:
    return "".join(one if one in _PART_OF_NAMES or (one.isprintable() and one != "\\") else " " for one in text)
