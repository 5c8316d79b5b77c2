"""Keeping names out of messages that are saved. Exports often name files and folders after the patient."""

import re
from collections.abc import Iterable
from pathlib import Path

from slicewise_data.core.files import digest

# A damaged file does not say whose it is, so every other word in its name may be the patient's.
_IMPERSONAL_WORDS = re.compile(
    "(im|ima|img|image|images|slice|frame|inst|instance|se|ser|series|study|scan|scout|localizer|volume|phase|echo"
    "|dcm|dicom|dicomdir|dic|zip|bin|raw|dat|data|file|export|archive|part|copy|anon|hashed|tmp|bak|test|extra|other"
    "|ct|mr|mri|pt|pet|pi|sc|sr|rt|rs|rp|rd|rtss|rtstruct|rtplan|rtdose|seg|struct|structures|dose|plan|report"
    "|broken|damaged|corrupt|cut|truncated|empty|bad|junk|big|nested|inner|encrypted|[a-z])",
    re.IGNORECASE,
)
_HEX_NUMBER = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[0-9a-f]{8,}(?:-[0-9a-f]{4,12})*(?![^\W_])", re.IGNORECASE)
# It may be a birth date. Dates within a UID are not.
_DATE = re.compile(
    r"(?<!\d)(?<!\d\.)((19|20)\d\d([-._]?)[01]\d\3[0-3]\d|[0-3]\d([-._])[0-3]\d\4(19|20)\d\d)(?!\.?\d)",
)
# Planning systems start a file's name with the kind of its object.
_KINDS = ("CT.", "MR.", "RS.", "RP.", "RD.")
_STAND_IN = re.compile(r"(\b(CT|MR|RS|RP|RD)\.)?file-[0-9a-f]{8}(\.(dcm|ima|zip))?", re.IGNORECASE)
# A path may hold spaces, commas and apostrophes, and may have been cut short, so it runs to the end of its clause.
_ABSOLUTE_PATH = re.compile(r"""(?<![\w.:/])['"]?(?:[A-Za-z]:[\\/]|\\\\|/[^/\s][^/:;]*/).*?(?=[:;] |$)""")
# pydicom quotes the bytes that it cannot parse, which may be those of the name.
_QUOTED_BYTES = re.compile(r"""\bb(['"]).*?((?<!\\)\1|$)""")


def impersonal_name(name: str) -> str:
    """A file name such as `IM000123` or `0005.dcm` as it is, and any other as `file-<hash>` with its suffix."""
    words = re.findall(r"[^\W\d_]+", _HEX_NUMBER.sub("", name))
    if all(map(_IMPERSONAL_WORDS.fullmatch, words)) and not _DATE.search(name):
        return name
    suffix = name[-4:] if name.lower().endswith((".dcm", ".ima", ".zip")) else ""
    kind = name[:3] if name.startswith(_KINDS) else ""
    return f"{kind}file-{digest(name)[:8]}{suffix}"


def with_real_names(text: str, names: Iterable[str]) -> str:
    """For the console: `text` with what `impersonal_name` hid of these file names put back."""
    if not _STAND_IN.search(text):
        return text
    real = {impersonal_name(name): name for name in names}
    return _STAND_IN.sub(lambda match: real.get(match[0], match[0]), text)


def without_paths(text: str, folders: Iterable[Path] = ()) -> str:
    """An error's text without the paths that libraries quote. A path in one of `folders` keeps its file name."""
    for folder in sorted(map(str, folders), key=len, reverse=True):
        text = re.sub(rf"(?<![\w.:/]){re.escape(folder)}[\\/](?![^'\"\s:]*[\\/])", "", text)
    return _QUOTED_BYTES.sub("(bytes)", _ABSOLUTE_PATH.sub("(a path)", text))
