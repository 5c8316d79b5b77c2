"""Which format a file's name says it is in."""

from pathlib import Path

_SUFFIXES = {
    "nifti": (".nii.gz", ".nii"),
    "itk": (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd"),
    "pictures": (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif"),
    "arrays": (".npy.h5", ".h5", ".npz"),
}
FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}


def suffix_of(path: Path) -> str:
    """The suffix that names the file's format, in lower case; empty if it is not an image file."""
    name = path.name.lower()
    return next((suffix for suffix in FORMATS if name.endswith(suffix)), "")


def stem_of(path: Path) -> str:
    """The file's name less the suffix that names its format."""
    return path.name[: len(path.name) - len(suffix_of(path))]


def format_of(path: Path) -> str | None:
    """The module of this package that reads the file, or None if it is not an image file."""
    return FORMATS.get(suffix_of(path))
