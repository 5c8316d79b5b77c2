"""Whether a series has arrived whole. C-STORE never says so, and this is all the evidence that there is."""

from dataclasses import dataclass
from pathlib import Path

import pydicom

from slicewise.node.spool import Spool, Study, image_of
from slicewise_data.core.errors import InputError
from slicewise_data.dicom.attributes import as_length, value_of
from slicewise_data.dicom.series import Series

_SLICE_COUNTS = ("NumberOfSeriesRelatedInstances", "NumberOfSlices", "ImagesInAcquisition")
_KEYWORDS = (*_SLICE_COUNTS, "InConcatenationTotalNumber", "InstanceNumber", "NumberOfFrames")


@dataclass(frozen=True)
class Completeness:
    """What is known of one spooled series."""

    # Why it is known to lack images.
    shortfall: str = ""
    # It may lack some: its images are not numbered from 1 without a gap.
    is_doubtful: bool = False
    # It is part of a series that was dealt with and deleted, and holds nothing new.
    is_repeat: bool = False


def completeness_of(series: str, study: Study, spool: Spool, by_headers: bool) -> Completeness:
    """Judge a series by how it arrived and, if `by_headers`, by what its images say of it."""
    files = study.files(series)
    here, deleted = set(map(image_of, files)), spool.listed("deleted", series)
    if here < deleted:
        return Completeness(is_repeat=True)
    if gone := deleted - here:
        return Completeness(f"{len(gone)} of its images came so much earlier that they have been deleted")
    if refused := spool.listed("refused", series) - here:
        return Completeness(f"there was no room for {len(refused)} of its images")
    headers = [_numbers_in(path) for path in files] if by_headers else []
    stated = max(map(_stated_count, headers), default=0)
    if stated > len(files):
        return Completeness(f"only {len(files)} of its {stated} images have arrived")
    if by_headers and stated != len(files) and study.transfer_mark(series).exists():
        return Completeness("its transfer was broken off")
    numbers = {header["InstanceNumber"] for header in headers}
    has_gap = len(numbers) == len(files) > 1 and max(numbers) > len(files) - (0 in numbers)
    return Completeness(is_doubtful=stated != len(files) and has_gap)


def has_gaps(series: Series) -> bool:
    """Whether slices are missing from between the others, going by their positions."""
    try:
        return "missing slice" in series.placement.note
    except InputError:
        return True


def _numbers_in(path: Path) -> dict[str, int]:
    header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_KEYWORDS))
    return {keyword: int(as_length(value_of(header, keyword))) for keyword in _KEYWORDS}


def _stated_count(numbers: dict[str, int]) -> int:
    """How many files an image says that its series has; 0 if it does not say."""
    if numbers["NumberOfFrames"] > 1:
        return numbers["InConcatenationTotalNumber"]
    return max(numbers[keyword] for keyword in _SLICE_COUNTS)
