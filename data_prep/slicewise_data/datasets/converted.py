"""Case folders whose labels.json names the values of their label map, as `slicewise convert` writes them."""

import csv
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, patient_in
from slicewise_data.datasets.legend import Legend
from slicewise_data.datasets.masks import read_structure_files
from slicewise_data.datasets.pairing import child, image_files


def named_case(name: str, image_file: Path, label_map: Path, names_file: Path) -> Case:
    """A case with its own names. Where `structures/` holds each structure whole, those are read."""
    folder = names_file.parent
    traits_file, whole = child(folder, formats.TRAITS_FILE), child(folder, "structures")
    structure_files = image_files(whole) if whole else []

    def read(wanted: Collection[str] | None) -> tuple[Volume, Structures]:
        image, names = formats.read_volume(image_file), formats.read_names(names_file)
        labels = on_grid_of(Legend(names=names).read(label_map), image)
        if structure_files:
            labels = _whole_structures(labels, folder, structure_files, image, wanted)
        stated = formats.read_traits(traits_file) if traits_file else {}
        traits = {value: stated.get(name, Traits()) for value, name in labels.names.items()}
        return image, replace(labels, traits=traits)

    files = (image_file, label_map, names_file, *structure_files, *filter(None, [traits_file]))
    return Case(name, files, read, patient_in(name))


def converted_patients(root: Path) -> dict[str, str]:
    """The patient of each folder that `convert` lists in its results.csv; empty text where the table does not tell."""
    table = child(root, "results.csv")
    if table is None:
        return {}
    with formats.reading(table), table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        patients = {row.get("output") or "": row.get("patient_id") or "" for row in csv.DictReader(file)}
    # Stars stand where an ID held the patient's name, so they may hide different patients.
    return {folder: "" if "***" in patient else patient for folder, patient in patients.items() if folder}


def _whole_structures(
    label_map: Structures, folder: Path, files: Collection[Path], image: Volume, wanted: Collection[str] | None
) -> Structures:
    masks = {}
    for value, file in formats.structure_files(label_map.names, "structures").items():
        if not (folder / file).is_file():
            raise InputError(f"{file} is missing, though labels.json names it; restore it, or rename both alike")
        masks[folder / file] = label_map.names[value]
    # A file that the user added is one more structure.
    masks |= {path: formats.stem_of(path) for path in files if not any(map(path.samefile, masks))}
    whole = read_structure_files(masks, image, wanted)
    for value, name in whole.names.items():
        flat_value = next((own for own, own_name in label_map.names.items() if own_name == name), None)
        if flat_value and not _agree(whole, value, label_map, flat_value):
            raise InputError(
                f"{name} in the label map differs from its file in structures/, so one of them was edited; "
                "delete structures/ to use the map, or the map and labels.json to use the files"
            )
    return whole


def _agree(whole: Structures, value: int, label_map: Structures, flat_value: int) -> bool:
    """In the map a structure may be covered by others, but it is nowhere else and has no gaps."""
    part, visible = whole.part(value), label_map.part(flat_value)
    if part is None:
        return visible is None
    is_within = visible is None or visible.shared_with(part) == visible.size
    return is_within and bool(label_map.voxels[part.box].all(where=part.inside))
