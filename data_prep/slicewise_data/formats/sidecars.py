"""What lies beside a label map: its names, its colours and types, and each structure whole in a file of its own."""

import ntpath
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.files import read_json, write_json
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.formats.dispatch import write_labels
from slicewise_data.formats.failures import reading
from slicewise_data.formats.label_maps import every_name

# The name under which `write_traits`' file is looked for, beside labels.json.
TRAITS_FILE = "traits.json"
_FORBIDDEN_IN_FILE_NAMES = '<>:"/\\|?*'
# DICOM's names have up to 64 characters. Windows allows a whole path 260, and other systems a name 255 bytes.
_LONGEST_STEM = 64
_LONGEST_STEM_BYTES = 200


def structure_files(names: Mapping[int, str], folder: str) -> dict[int, str]:
    """The file `<folder>/<name>.nii.gz` of each value, safe and distinct on Windows, macOS and Linux."""
    stems = {value: _safe_stem(name) for value, name in names.items()}
    files: dict[int, str] = {}
    taken: set[str] = set()
    wished = {_as_file_systems_compare(stem) for stem in stems.values()}
    # A name that needs no change has the first claim to its file.
    for value in sorted(names, key=lambda value: (stems[value] != names[value], value)):
        stem = stems[value]
        if _as_file_systems_compare(stem) in taken:
            while _as_file_systems_compare(stem) in taken | wished:
                stem = f"{stem}_{value}"
        taken.add(_as_file_systems_compare(stem))
        files[value] = f"{folder}/{stem}.nii.gz" if folder else f"{stem}.nii.gz"
    return {value: files[value] for value in names}


def write_structures(labels: Structures, folder: Path) -> None:
    """Save each structure whole, as 0 and 1, under the name that `structure_files` gives it."""
    for value, file in structure_files(labels.names or every_name(labels), "").items():
        mask = np.zeros(labels.shape, np.uint8, order="F")
        if part := labels.part(value):
            mask[part.box] = part.inside
        write_labels(Structures(mask, labels.affine, header=labels.header, space=labels.space), folder / file)


def write_traits(labels: Structures, path: Path) -> None:
    """Save, by name, the colours and types that the user's files gave."""
    content = {}
    for value, name in labels.names.items():
        traits = labels.traits.get(value, Traits())
        content[name] = {"colour": traits.colour and [int(part) for part in traits.colour], "type": traits.type}
    write_json(path, content)


def read_traits(path: Path) -> dict[str, Traits]:
    """What `write_traits` saved, by name."""
    with reading(path):
        content = read_json(path)
    traits = {}
    try:
        for name, entry in content.items():
            colour = None
            if entry.get("colour"):
                red, green, blue = bytes(entry["colour"])
                colour = red, green, blue
            if colour or entry.get("type"):
                traits[name] = Traits(colour=colour, type=entry.get("type"))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} does not hold a colour and a type for each name") from error
    return traits


def read_names(path: Path) -> dict[int, str]:
    """The names in a labels.json, which maps each value to its name. The background is left out."""
    with reading(path):
        content = read_json(path)
    try:
        names = {int(value): name.strip() for value, name in content.items()}
    except (AttributeError, ValueError) as error:
        raise InputError(f'{path.name} should name each value, as in {{"1": "liver"}}') from error
    return {value: name or f"label_{value}" for value, name in sorted(names.items()) if value > 0}


def _safe_stem(name: str) -> str:
    characters = (
        "_" if character in _FORBIDDEN_IN_FILE_NAMES or unicodedata.category(character)[0] == "C" else character
        for character in name.strip()[:_LONGEST_STEM]
    )
    stem = "".join(characters).encode()[:_LONGEST_STEM_BYTES].decode(errors="ignore")
    # A leading dot hides a file, and Windows keeps names such as AUX for devices.
    if not stem or stem.startswith(".") or ntpath.isreserved(f"{stem}.nii.gz"):
        return f"_{stem}"
    return stem


def _as_file_systems_compare(stem: str) -> str:
    return unicodedata.normalize("NFD", stem.upper().casefold())
