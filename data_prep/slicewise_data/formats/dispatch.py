"""Reading and writing any image file. The format is chosen by suffix, and its library is imported only when used."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from slicewise_data.core.errors import InputError, SlicewiseError, describe
from slicewise_data.core.files import atomic_path
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on this file into an error that names the file, and not its folders."""
    try:
        yield
    except SlicewiseError:
        raise
    except Exception as error:  # Each library has its own exceptions for a damaged file.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
        raise InputError(f"cannot read {path.name}: {_without_folder(cause, path)}") from error


def _without_folder(text: str, path: Path) -> str:
    """Folders are often named after patients."""
    for folder in (path.resolve().parent, path.absolute().parent, path.parent):
        if not folder.name:
            continue
        native = f"{folder}{os.sep}"
        for spelling in (native, repr(native)[1:-1], f"{folder.as_posix()}/"):
            text = text.replace(spelling, "").replace(" ".join(spelling.split()), "")
    return text


def _module(path: Path) -> ModuleType:
    if (name := format_of(path)) is None:
        raise InputError(f"{path.name} is not in a known image format ({', '.join(FORMATS)})")
    return importlib.import_module(f"{__package__}.{name}")
