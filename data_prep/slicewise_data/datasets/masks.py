"""Telling masks from scans, and reading a case whose structures have a file each."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import MAX_STRUCTURES
from slicewise_data.core.names import structure_key
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.text import name_key
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.pairing import LABEL_WORD

_FEW_VALUES = 16
_LEAST_SHARE_ALIKE = 0.6
_MOST_SAMPLES = 1_000_000


def is_label_name(name: str) -> bool:
    """Whether a name such as `GT` or `Segmentation-label` says that it holds labels, and nothing more."""
    return bool(re.fullmatch(rf"{LABEL_WORD}([_.]{LABEL_WORD})*", name_key(name)))


def is_scan(path: Path) -> bool:
    """Whether a file holds measurements rather than labels. A damaged one does not: it fails when its case is read."""
    if formats.suffix_of(path) == ".seg.nrrd":
        return False
    try:
        volume = formats.read_volume(path)
    except InputError:
        return False
    try:
        labels = formats.read_labels(path) if volume.space == "picture" else formats.as_labels(volume)
    except InputError:
        return True
    # A threshold would make a mask of any grey picture, so those are judged as they stand, less JPEG's ripples.
    values = labels.voxels if volume.space != "picture" else volume.voxels.max(axis=0) // 16 * 16
    count = np.count_nonzero(np.bincount(values.ravel("K")[:: values.size // _MOST_SAMPLES + 1].astype(int)))
    if count <= (2 if volume.space == "picture" else _FEW_VALUES):
        return False
    # Labels fill regions, whereas a measurement seldom equals its neighbour.
    inside = values[1:] > 0
    return bool(count > MAX_STRUCTURES + 1 or (values[1:] == values[:-1])[inside].mean() < _LEAST_SHARE_ALIKE)


def read_structure_files(masks: Mapping[Path, str], image: Volume, wanted: Collection[str] | None) -> Structures:
    """The structure in each file, under the name given, on the image's grid. A `.seg.nrrd` names its own."""
    traits: dict[str, Traits] = {}
    notes: list[str] = []
    sources: dict[str, Path] = {}
    unknown: list[np.ndarray] = []

    def is_wanted(name: str) -> bool:
        return wanted is None or structure_key(name) in wanted

    def structures() -> Iterator[tuple[str, np.ndarray]]:
        for path, file_name in masks.items():
            names_itself = formats.suffix_of(path) == ".seg.nrrd"
            if not names_itself and not is_wanted(file_name):
                continue
            labels = on_grid_of(formats.read_labels(path), image, path.name)
            notes.extend(labels.notes)
            if labels.states_background and labels.ignored is not None:
                unknown.append(labels.ignored)
            names = labels.names if names_itself and labels.names else {_only_value(labels, path): file_name}
            for value, name in names.items():
                if sources.setdefault(name, path) != path:
                    raise InputError(f"{name} is drawn in both {sources[name].name} and {path.name}; keep one of them")
                if is_wanted(name) and (labels.names or not names_itself or labels.boxes):
                    traits[name] = labels.traits.get(value, Traits())
                    yield name, labels[value]

    found = Structures.from_masks(structures(), image.shape, image.affine, traits)
    ignored = np.logical_and.reduce([*unknown, found.voxels == 0]) if unknown else None
    return replace(found, space=image.space, notes=notes, ignored=ignored)


def _only_value(labels: Structures, path: Path) -> int:
    highest = int(labels.voxels.max())
    if highest > 1 and len(labels.boxes) > 1:
        raise InputError(
            f"{path.name} holds {len(labels.boxes)} different values, but as one of several files it should be one "
            "structure; split it, move it away, or name the label to use in a table"
        )
    return highest or 1
