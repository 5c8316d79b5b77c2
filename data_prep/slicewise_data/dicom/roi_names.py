"""ROI names that planning systems take: at most 16 characters, and distinct whatever their letter case."""

import re
from collections.abc import Collection, Mapping

from pydicom import Dataset

from slicewise_data.dicom.attributes import text_of

_LONGEST = 16
_WORDS = re.compile(r"([A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z]))")
_SIDES = {"left": "L", "right": "R"}
_SHORTEST_WORD = 3
_STANDS_FOR = " stands for "


def roi_names(names: Mapping[int, str], of_any_length: Collection[int]) -> dict[int, str]:
    """Each structure's ROIName. Names that need no change have the first choice."""
    wished = {value: name if value in of_any_length else _shortened(name) for value, name in names.items()}
    given: dict[int, str] = {}
    taken = set[str]()
    for value in sorted(names, key=lambda value: wished[value] != names[value]):
        name, number = wished[value], 1
        while name.casefold() in taken:
            number += 1
            name = f"{wished[value][: _LONGEST - len(str(number)) - 1]}~{number}"
        given[value] = name
        taken.add(name.casefold())
    return {value: given[value] for value in names}


def naming(roi_name: str, name: str) -> dict[str, str]:
    """The attributes of an ROI that is called `roi_name` in place of `name`."""
    return {"ROIName": roi_name} | ({} if roi_name == name else {"ROIDescription": roi_name + _STANDS_FOR + name})


def full_name(roi: Dataset) -> str:
    """The name that an ROI's own stands for, unless it has been renamed since."""
    name = text_of(roi, "ROIName")
    short, _, full = text_of(roi, "ROIDescription").partition(_STANDS_FOR)
    return full if full and short == name else name


def _shortened(name: str) -> str:
    """The longest words lose their ends first, so that sides and numbers stay, wherever they stand."""
    if len(name) <= _LONGEST:
        return name
    parts = _WORDS.split(name)
    words = range(1, len(parts), 2)
    for place in words:
        parts[place] = _SIDES.get(parts[place].lower(), parts[place])
    while len("".join(parts)) > _LONGEST and any(len(parts[place]) > _SHORTEST_WORD for place in words):
        longest = max(words, key=lambda place: len(parts[place]))
        parts[longest] = parts[longest][:-1]
    short = "".join(parts)
    return short if len(short) <= _LONGEST else f"{short[:9]}~{short[-6:]}"
