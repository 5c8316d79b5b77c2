"""Reading and writing any image file. The format is chosen by suffix, and its library is imported only when used."""

import importlib
from pathlib import Path
from types import ModuleType

from slicewise_data.core.errors import InputError
from slicewise_data.core.files import atomic_path
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.formats.failures import reading
from slicewise_data.formats.suffixes import FORMATS, format_of, suffix_of


def read_volume(path: Path) -> Volume:
    """The image in a file, with its geometry in millimetres."""
    with reading(path):
        return _module(path).read_volume(path)


def read_labels(path: Path) -> Structures:
    """The label map in a file, on the file's own grid. Only a `.seg.nrrd` or a colour mask names its structures."""
    with reading(path):
        return _module(path).read_labels(path)


def write_labels(labels: Structures, path: Path) -> None:
    """Save a mask. A `.seg.nrrd` keeps each structure whole, with its name and colour; other files hold one map."""
    if format_of(path) in (None, "arrays") or suffix_of(path) in (".jpg", ".jpeg", ".nhdr", ".mhd"):
        raise InputError(f"cannot write a mask as {path.name}: use .nii.gz, .nii, .nrrd, .seg.nrrd, .mha or .png")
    with atomic_path(path) as partial:
        _module(path).write_labels(labels, partial)


def _module(path: Path) -> ModuleType:
    if (name := format_of(path)) is None:
        raise InputError(f"{path.name} is not in a known image format ({', '.join(FORMATS)})")
    return importlib.import_module(f"{__package__}.{name}")
