"""What every layout is turned into: cases that know how to read themselves."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slicewise_data import formats
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import Volume, largest_shift
from slicewise_data.datasets.legend import Legend

# Reads a case. The argument holds the `structure_key` of each wanted structure, or is None for all.
CaseReader = Callable[[Collection[str] | None], tuple[Volume, Structures]]
_MOST_LISTED = 6


class Problem(NamedTuple):
    """Why a case, or the whole data set, cannot be used as it is."""

    case: str
    cause: str


@dataclass(frozen=True)
class Case:
    """A labelled scan. `read` returns the labels on the image's grid; they carry names where the files do."""

    name: str
    files: tuple[Path, ...]
    read: CaseReader
    patient: str


@dataclass(frozen=True)
class Unlabelled:
    """A scan without a label."""

    name: str
    files: tuple[Path, ...]
    read: Callable[[], Volume]
    patient: str
    # What it lacks, for the parts of a data set that need labels.
    lack: str = "it has no label"

    @classmethod
    def of_files(cls, name: str, images: Sequence[Path], lack: str, patient: str | None = None) -> Unlabelled:
        """A scan of one file per channel."""
        return cls(name, tuple(images), lambda: read_channels(images), patient or patient_in(name), lack)


@dataclass
class Dataset:
    """The cases of a data set, and what its layout says about them."""

    layout: str
    cases: list[Case]
    # Labelled cases that the layout sets aside for testing. Training never reads them.
    test_cases: list[Case] = field(default_factory=list)
    names: dict[int, str] | None = None
    modalities: list[str] | None = None
    problems: list[Problem] = field(default_factory=list)
    # Licence and credit, which a trained bundle repeats.
    credit: dict[str, str] = field(default_factory=dict)
    # What the layout chose or left out, in sentences for the user.
    notes: list[str] = field(default_factory=list)
    # By the values in `names`: the colours and types that the layout states.
    traits: dict[int, Traits] = field(default_factory=dict)
    # The names of those `cases` that the layout sets aside for validation, if it does.
    validation_names: list[str] = field(default_factory=list)
    # For nnU-Net's regions: the values of a label file that make up each structure, by its name.
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The series of a DICOM study that its images' channels stand for, if the user named them.
    series: ChannelChoice | None = None
    # Training learns from these too, by its own masks for them.
    unlabelled: list[Unlabelled] = field(default_factory=list)

    def problems_if_all_need_labels(self) -> list[Problem]:
        """The problems of a part that is there to be scored."""
        return [*self.problems, *(Problem(scan.name, scan.lack) for scan in self.unlabelled)]


def file_case(name: str, images: Sequence[Path], label: Path, legend: Legend, patient: str | None = None) -> Case:
    """A case of one file per channel and one label file, whose values `legend` explains."""
    legend.add(label)

    def read(wanted: Collection[str] | None) -> tuple[Volume, Structures]:
        image = read_channels(images)
        return image, on_grid_of(legend.read(label), image)

    return Case(name, (*images, label), read, patient or patient_in(name))


def read_channels(paths: Sequence[Path]) -> Volume:
    """One image from files on the same grid, with their channels in turn."""
    first, *others = map(formats.read_volume, paths)
    for other in others:
        if other.shape != first.shape or largest_shift(first.shape, first.affine, other.affine) > 0.1:
            raise InputError(f"the channels {first.source} and {other.source} are on different grids")
    return replace(first, voxels=np.concatenate([v.voxels for v in (first, *others)])) if others else first


def patient_in(name: str) -> str:
    """The part of a case's name that names the patient: `patient001_frame12` is a scan of `patient001`."""
    scan = r"[_\-. ](?:(?:frame|slice|phase|visit|ses|session|scan|study|run|tp|time|series)[_-]?\d+|ed|es)(?![a-z])"
    return re.split(scan, name, maxsplit=1, flags=re.IGNORECASE)[0] or name


def listed(names: Sequence[str]) -> str:
    """The first few of `names`, for a sentence."""
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
