"""The Synapse benchmark's `.npz` slices and `.h5` volumes: arrays named `image` and `label`, with no geometry."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_claim, check_voxel_count
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.formats.failures import reading
from slicewise_data.formats.label_maps import as_labels
from slicewise_data.formats.suffixes import suffix_of


def read_volume(path: Path) -> Volume:
    """The array named `image`."""
    return read_stack([path], "image")


def read_labels(path: Path) -> Structures:
    """The array named `label`."""
    return as_labels(read_stack([path], "label"))


def read_stack(paths: Sequence[Path], key: str) -> Volume:
    """The arrays named `key`, each (rows, columns) or (slices, rows, columns), stacked in the order given."""
    parts: list[np.ndarray] = []
    voxels = 0
    for path in paths:
        with reading(path):
            part = _read_npz(path, key) if suffix_of(path) == ".npz" else _read_h5(path, key)
        if part.ndim < 2 or not part.size or (parts and part.shape[-2:] != parts[0].shape[-2:]):
            raise InputError(f"'{key}' in {path.name} has shape {part.shape}, which does not stack into a volume")
        voxels += part.size
        check_voxel_count([voxels], f"the stack up to {path.name}")
        parts.append(part.reshape(-1, *part.shape[-2:]))
    return Volume(np.concatenate(parts).T, np.eye(4), space="array", source=paths[0].name)


def _read_npz(path: Path, key: str) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            raise InputError(f"{path.name} has no array named '{key}'")
        with archive.open(f"{key}.npy") as member:
            is_first_version = np.lib.format.read_magic(member) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(member)
            _check_size(shape, dtype, path)
            member.seek(0)
            return np.lib.format.read_array(member)


def _read_h5(path: Path, key: str) -> np.ndarray:
    import h5py

    with h5py.File(path) as arrays:
        if key not in arrays:
            raise InputError(f"{path.name} has no array named '{key}'")
        _check_size(arrays[key].shape, arrays[key].dtype, path)
        return np.asarray(arrays[key])


def _check_size(shape: tuple[int, ...], dtype: np.dtype, path: Path) -> None:
    check_voxel_count(shape, path.name)
    check_claim(math.prod(shape) * dtype.itemsize, path.stat().st_size, path.name)
