"""Reading attributes quickly, and without failing on a malformed one that we can do without."""

import functools
import math
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from slicewise_data.core.errors import InputError

_TAG_OF = functools.cache(Tag)


def item(**attributes: Any) -> Dataset:
    """A data set with these attributes, by keyword."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def value_of(header: Dataset, key: str | tuple[int, int]) -> Any:
    """An attribute by keyword or tag; None if it is absent or cannot be decoded."""
    try:
        element = header.get_item(_TAG_OF(key))
        if not isinstance(element, RawDataElement):
            return element and element.value
        if element.tag.is_private:
            # Its VR may have to be looked up by its creator.
            return header[element.tag].value
        # The files of a series repeat nearly all their values, so each distinct one is decoded once.
        stated = header.original_character_set
        return _decoded(element._replace(value_tell=0), (stated,) if isinstance(stated, str) else tuple(stated))
    except Exception:  # pydicom raises another kind for each VR.
        return None


def text_of(header: Dataset, keyword: str) -> str:
    """An attribute as text, with backslashes between its values; empty if it is absent."""
    return as_text(value_of(header, keyword))


def as_text(value: Any) -> str:
    """Any attribute's value as text."""
    if value is None:
        return ""
    if isinstance(value, bytes):
        return value.decode("latin-1").strip(" \0")
    if isinstance(value, MultiValue | list):
        return "\\".join(map(str, value))
    return str(value).strip()


def as_length(value: Any) -> float:
    """An optional length, such as a slice's thickness; 0 if it is absent or no number."""
    try:
        length = abs(float(value))
    except TypeError, ValueError:
        return 0.0
    return length if math.isfinite(length) else 0.0


def frame_value(header: Dataset, index: int | None, group: str, keyword: str) -> Any:
    """An attribute of a frame: from its own functional groups, the shared ones, or the top level."""
    if index is not None:
        shared = header.get("SharedFunctionalGroupsSequence", [])
        for groups in (header.PerFrameFunctionalGroupsSequence[index], *shared):
            if groups.get(group) and keyword in groups[group][0]:
                inner = groups[group][0]
                return inner.get(keyword) if keyword.endswith("Sequence") else value_of(inner, keyword)
    return value_of(header, keyword)


def numbers(header: Dataset, index: int | None, group: str, keyword: str, count: int) -> tuple[float, ...]:
    """The `count` finite numbers of an attribute without which a frame cannot be placed."""
    try:
        values = np.array(frame_value(header, index, group, keyword), float)
    except TypeError, ValueError:
        values = np.zeros(0)
    if values.shape != (count,) or not np.isfinite(values).all():
        raise InputError(f"it has no usable {keyword}, so it cannot be placed")
    return tuple(values.tolist())


@functools.lru_cache(maxsize=256)
def _decoded(element: RawDataElement, encodings: tuple[str, ...]) -> Any:
    return convert_raw_data_element(element, encoding=list(encodings)).value
