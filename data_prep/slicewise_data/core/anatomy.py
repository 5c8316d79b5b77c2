"""What a structure's name tells: its ROI type and, for common organs only, a SNOMED CT code. Also its colour."""

import colorsys
import re
from typing import NamedTuple

from slicewise_data.core.names import plain_term, words_of
from slicewise_data.core.organs import ORGANS

type Colour = tuple[int, int, int]

# The ROI types of what lies in a scan without being part of the patient.
EQUIPMENT_TYPES = ("SUPPORT", "FIXATION", "MARKER", "ISOCENTER", "REGISTRATION")
_LESION = re.compile(
    r"tumou?r|lesion|l[aä]e?sion|cancer|carcinom|neoplas|glioma|sarcoma|metasta|nodul|polyp|cyst(?!ic)|oedema|edema"
    r"|necro|infarct|stroke|ha?emorrh|ha?ematom|bleed|embol|thromb|aneurysm|plaque|fracture|effusion|infect|stone"
    r"|(?<![a-z])(?:i?[gcp]tv[pn]?|itv|mass|mets?|nodes?)(?![a-z])",
    re.IGNORECASE,
)


class Concept(NamedTuple):
    """A SNOMED CT code with its meaning."""

    code: str
    meaning: str


class Anatomy(NamedTuple):
    """An organ, and its side if it has one."""

    organ: Concept
    side: Concept | None


_ORGANS = [Concept(organ.code, organ.meaning) for organ in ORGANS if organ.code]
_BY_MEANING = {concept.meaning: concept for concept in _ORGANS}
_SIDES = {"left": Concept("7771000", "Left"), "right": Concept("24028007", "Right")}
# Each is matched against a whole name: its words in lower case, without numbers, joined by spaces.
_TYPES_BY_NAME = {
    "SUPPORT": r".*couch.*|(?:(?:ct|treatment|patient) )?table(?: ?top| surface| interior)?"
    r"|carbon fib(?:er|re)|foam core",
    "MARKER": r"(?:(?:ct|skin|scar|gold|fiducial|ref|l|r|lt|rt|left|right|ant) )?(?:marker|fiducial|bb|wire)s?"
    r"(?: (?:l|r|lt|rt|left|right|ant))?",
    "ISOCENTER": r"iso(?: ?cent(?:er|re))?",
    "EXTERNAL": r"(?:external|body) roi",
}


def anatomy_of(name: str) -> Anatomy | None:
    """The organ that a whole name means: `liver_tumour` and `Cord +0.3cm` are none."""
    term = plain_term(name)
    if not (term and term.organ and term.organ.meaning in _BY_MEANING) or (term.side and not term.organ.is_paired):
        return None
    return Anatomy(_BY_MEANING[term.organ.meaning], _SIDES.get(term.side))


def type_of(name: str, stated: str | None = None) -> str | None:
    """A structure's ROI type: the one that its file states, unless its name tells of a body outline or equipment."""
    term = plain_term(name)
    if not term or stated in (*EQUIPMENT_TYPES, "EXTERNAL", "GTV", "CTV", "PTV"):
        return stated
    if term.organ:
        return "EXTERNAL" if term.organ.meaning == "Body" and not term.side else stated
    text = " ".join(re.sub(r"[\d.]", " ", " ".join(words_of(name))).split())
    for kind, pattern in _TYPES_BY_NAME.items():
        if re.fullmatch(pattern, text):
            return kind
    return stated


def colour_of(value: int) -> Colour:
    """A label value's colour in every report and file. Steps of the golden angle keep near values far apart in hue."""
    step = value - 1
    hue, saturation, brightness = step * 0.381966 % 1, (0.85, 0.5)[step // 8 % 2], (1.0, 0.75)[step // 16 % 2]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, brightness))
    return red, green, blue


def hex_colour(colour: Colour) -> str:
    """A colour as `#rrggbb`."""
    return "#{:02x}{:02x}{:02x}".format(*colour)


def names_a_lesion(name: str) -> bool:
    """Whether the name is of something that a healthy scan lacks."""
    return anatomy_of(name) is None and bool(_LESION.search(name))
