"""Single-file images and masks. The format is chosen by suffix, and its library is imported only when used."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from slicewise_data.core.errors import InputError, SlicewiseError, describe
from slicewise_data.core.files import atomic_path
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume

_SUFFIXES = {
    "nifti": (".nii.gz", ".nii"),
    "itk": (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd"),
    "pictures": (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif"),
    "arrays": (".npy.h5", ".h5", ".npz"),
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
# Resampled or rescaled masks miss whole numbers by far less than this.
_LABEL_TOLERANCE = 0.05


def suffix_of(path: Path) -> str:
    """The suffix that names the file's format, in lower case; empty if it is not an image file."""
    name = path.name.lower()
    return next((suffix for suffix in _FORMATS if name.endswith(suffix)), "")


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def format_of(path: Path) -> str | None:
    return _FORMATS.get(suffix_of(path))


def read_volume(path: Path) -> Volume:
    with _reading(path) as module:
        return module.read_volume(path)


def read_labels(path: Path) -> Structures:
    with _reading(path) as module:
        return module.read_labels(path)


def write_labels(labels: Structures, path: Path) -> None:
    if format_of(path) in (None, "arrays") or suffix_of(path) in (".jpg", ".jpeg", ".nhdr", ".mhd"):
        raise InputError(f"cannot write a mask as {path.name}: use .nii.gz, .nii, .nrrd, .mha or .png")
    with atomic_path(path) as partial:
        _module(path).write_labels(labels, partial)


def as_labels(volume: Volume) -> Structures:
    """An image of whole numbers as a label map."""
    if len(volume.voxels) != 1:
        raise InputError(f"{volume.source} has {len(volume.voxels)} channels, but a label map has one")
    values = volume.voxels[0]
    if values.dtype.kind == "f":
        rounded = np.rint(values)
        if (error := np.abs(values - rounded)).max() > _LABEL_TOLERANCE:
            raise InputError(f"{volume.source} holds {values.flat[error.argmax()]:.3g}, which is not a whole number")
        values = rounded
    low, high = int(values.min()), int(values.max())
    if low < 0 or high > np.iinfo(np.uint16).max:
        raise InputError(f"{volume.source} holds values from {low} to {high}, but labels run from 0 to 65535")
    return Structures(values.astype(np.min_scalar_type(high), copy=False), volume.affine, header=volume.header)


def _module(path: Path) -> ModuleType:
    if (name := format_of(path)) is None:
        raise InputError(f"{path.name} is not in a known image format ({', '.join(_FORMATS)})")
    return importlib.import_module(f"{__name__}.{name}")


@contextmanager
def _reading(path: Path) -> Iterator[ModuleType]:
    try:
        yield _module(path)
    except SlicewiseError:
        raise
    except Exception as error:  # Each library has its own exceptions for a damaged file.
        raise InputError(f"cannot read {path.name}: {describe(error)}") from error
