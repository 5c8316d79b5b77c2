"""The Synapse benchmark's `.npz` slices and `.h5` volumes: arrays named `image` and `label`, with no geometry."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.formats.label_maps import as_labels
from slicewise_data.formats.suffixes import suffix_of


def read_volume(path: Path) -> Volume:
    return read_stack([path], "image")


def read_labels(path: Path) -> Structures:
    return as_labels(read_stack([path], "label"))


def read_stack(paths: Sequence[Path], key: str) -> Volume:
    """The arrays named `key`, each (rows, columns) or (slices, rows, columns), stacked in the order given."""
    parts = [_read(path, key) for path in paths]
    slices = np.concatenate([part.reshape(-1, *part.shape[-2:]) for part in parts])
    return Volume(slices.T, np.eye(4), space="array", source=paths[0].name)


def _read(path: Path, key: str) -> np.ndarray:
    import h5py

    with np.load(path) if suffix_of(path) == ".npz" else h5py.File(path) as arrays:
        if key not in arrays:
            raise InputError(f"{path.name} has no array named '{key}'")
        array = arrays[key]
        check_voxel_count(array.shape, path.name)
        return np.asarray(array)
