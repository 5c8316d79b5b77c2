"""Images and masks in single files, and structures as a file each."""

from slicewise_data.formats.dispatch import read_labels, read_volume, write_labels
from slicewise_data.formats.failures import reading
from slicewise_data.formats.label_maps import as_labels
from slicewise_data.formats.sidecars import (
    TRAITS_FILE,
    read_names,
    read_traits,
    structure_files,
    write_structures,
    write_traits,
)
from slicewise_data.formats.suffixes import format_of, stem_of, suffix_of

__all__ = [
    "TRAITS_FILE",
    "as_labels",
    "format_of",
    "read_labels",
    "read_names",
    "read_traits",
    "read_volume",
    "reading",
    "stem_of",
    "structure_files",
    "suffix_of",
    "write_labels",
    "write_structures",
    "write_traits",
]
