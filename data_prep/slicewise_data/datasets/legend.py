"""What the values in a data set's label files stand for."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from slicewise_data import formats
from slicewise_data.core.anatomy import Colour
from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Structures
from slicewise_data.core.text import name_key

if TYPE_CHECKING:
    from slicewise_data.formats.pictures import Coding


class PictureMasks:
    """A data set's 2D masks. They are read alike, since one alone may not show what its shades mean."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._coding: Coding | None = None
        self._lock = threading.Lock()

    def read(self, path: Path) -> Structures:
        """One of the masks. The first call looks through all of them."""
        from slicewise_data.formats import pictures

        with self._lock:
            self._coding = self._coding or pictures.coding_of(self.paths)
        with formats.reading(path):
            return pictures.read_labels(path, self._coding)


@dataclass(frozen=True)
class Legend:
    """Reads label files as their layout describes them. Copies made with `replace` share their `pictures`."""

    # The name of each value, where it is stated for one file rather than for the data set.
    names: dict[int, str] = field(default_factory=dict)
    # The values that make up each of nnU-Net's regions, which may overlap.
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    ignore_value: int | None = None
    colour_names: dict[Colour, str] = field(default_factory=dict)
    pictures: PictureMasks = field(default_factory=PictureMasks)

    def add(self, path: Path) -> None:
        """Count this label file among the data set's."""
        if formats.format_of(path) == "pictures":
            self.pictures.paths.append(path)

    def read(self, path: Path) -> Structures:
        """A label file that was added, on its own grid."""
        labels = self.pictures.read(path) if formats.format_of(path) == "pictures" else formats.read_labels(path)
        if self.colour_names:
            return self._named_by_colour(labels, path)
        if labels.names:
            return labels
        if self.ignore_value and self.ignore_value in labels.boxes:
            ignored = labels.voxels == self.ignore_value
            labels = replace(labels, layers=[np.where(ignored, 0, labels.voxels)], ignored=ignored)
        if self.regions:
            _check_declared(labels, {value for values in self.regions.values() for value in values}, path)
            return as_regions(labels, self.regions)
        if self.names:
            _check_declared(labels, set(self.names), path)
            return replace(labels, names=self.names)
        return labels

    def _named_by_colour(self, labels: Structures, path: Path) -> Structures:
        names = {}
        for value in labels.boxes:
            colour = labels.traits[value].colour if value in labels.traits else None
            if colour is None:
                return labels  # The mask holds values, not colours.
            if colour not in self.colour_names:
                raise InputError(f"{path.name} holds the colour {colour}, which labelmap.txt does not name")
            if name_key(self.colour_names[colour]) != "background":
                names[value] = self.colour_names[colour]
        return labels.renumbered({value: value for value in names}, names)


def as_regions(labels: Structures, regions: Mapping[str, Sequence[int]]) -> Structures:
    """A plain label map as one whole structure for each region, which is the union of some of its values."""
    masks = ((name, np.isin(labels.voxels, values)) for name, values in regions.items())
    found = Structures.from_masks(masks, labels.shape, labels.affine)
    return replace(labels, layers=found.layers, names=found.names, traits={})


def read_colour_names(path: Path) -> dict[Colour, str]:
    """CVAT's labelmap.txt, which has a line `name:red,green,blue::` for each structure."""
    names: dict[Colour, str] = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            name, numbers, *_ = line.split(":")
            red, green, blue = bytes(int(part) for part in numbers.split(","))
        except ValueError:
            raise InputError(f"line {number} of {path.name} should read like liver:250,50,83::") from None
        if names.setdefault((red, green, blue), name.strip()) != name.strip():
            raise InputError(f"{path.name} gives {names[red, green, blue]} and {name.strip()} the same colour")
    return names


def _check_declared(labels: Structures, declared: set[int], path: Path) -> None:
    if strays := [str(value) for value in labels.boxes if value not in declared]:
        raise InputError(f"{path.name} holds {', '.join(strays[:8])}, which the data set does not declare")
