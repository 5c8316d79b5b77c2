"""How a structure is presented: its colour and, for common organs only, a SNOMED CT code."""

import colorsys
import re
from typing import NamedTuple

from slicewise_data.core.text import name_key

type Colour = tuple[int, int, int]


class Concept(NamedTuple):
    code: str
    meaning: str


class Anatomy(NamedTuple):
    organ: Concept
    side: Concept | None


_SIDES = {
    **dict.fromkeys(("left", "l", "lt"), Concept("7771000", "Left")),
    **dict.fromkeys(("right", "r", "rt"), Concept("24028007", "Right")),
}
# Code, meaning, then other names. Whole names only: `liver_tumour` is not the liver.
_ORGANS = (
    ("23451007", "Adrenal gland", "adrenal"),
    ("15825003", "Aorta"),
    ("12738006", "Brain"),
    ("119238007", "Brainstem"),
    ("76752008", "Breast"),
    ("71854001", "Colon"),
    ("38848004", "Duodenum"),
    ("32849002", "Esophagus", "oesophagus"),
    ("71341001", "Femur"),
    ("28231008", "Gallbladder"),
    ("80891009", "Heart"),
    ("5366008", "Hippocampus"),
    ("64131007", "Inferior vena cava", "ivc", "postcava"),
    ("64033007", "Kidney", "kidneys"),
    ("4596009", "Larynx"),
    ("10200004", "Liver"),
    ("39607008", "Lung", "lungs"),
    ("91609006", "Mandible", "bonemandible"),
    ("18234004", "Optic nerve", "opticnrv"),
    ("15776009", "Pancreas"),
    ("45289007", "Parotid gland", "parotid", "parotids"),
    ("32764006", "Portal vein"),
    ("41216001", "Prostate"),
    ("34402009", "Rectum"),
    ("30315005", "Small intestine", "smallbowel"),
    ("2748008", "Spinal cord"),
    ("78961009", "Spleen"),
    ("69695003", "Stomach"),
    ("69748006", "Thyroid", "thyroidgland"),
    ("44567001", "Trachea"),
    ("89837001", "Bladder", "urinarybladder"),
    ("35039007", "Uterus"),
)
_PAIRED = {"Adrenal gland", "Breast", "Femur", "Hippocampus", "Kidney", "Lung", "Optic nerve", "Parotid gland"}
_BY_NAME = {
    name.lower().replace(" ", ""): Concept(code, meaning)
    for code, meaning, *others in _ORGANS
    for name in (meaning, *others)
}


def anatomy_of(name: str) -> Anatomy | None:
    words = re.split(r"[_.]", name_key(name))
    sides = [_SIDES[word] for word in words if word in _SIDES]
    organ = _BY_NAME.get("".join(word for word in words if word not in _SIDES))
    if organ is None or len(sides) > (organ.meaning in _PAIRED):
        return None
    return Anatomy(organ, sides[0] if sides else None)


def colour_of(value: int) -> Colour:
    """A label value's colour in every report and file. Steps of the golden angle keep near values far apart in hue."""
    step = value - 1
    hue, saturation, brightness = step * 0.381966 % 1, (0.85, 0.5)[step // 8 % 2], (1.0, 0.75)[step // 16 % 2]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, brightness))
    return red, green, blue


def hex_colour(colour: Colour) -> str:
    """A colour as `#rrggbb`."""
    return "#{:02x}{:02x}{:02x}".format(*colour)


def type_of(name: str, stated: str | None = None) -> str | None:
    """A structure's ROI type: the one that its file states, unless its name tells better."""
    return "EXTERNAL" if name_key(name) in ("body", "external") else stated
