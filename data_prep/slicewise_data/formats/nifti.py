"""NIfTI through nibabel, with ISA-L for gzip, which is several times faster than zlib."""

import logging
import math
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_claim, check_voxel_count, cut_short
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume, spacing_of
from slicewise_data.formats.label_maps import as_labels
from slicewise_data.formats.nifti_geometry import geometry_of, is_sheared, unoriented_header

_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_CHUNK_BYTES = 1 << 20
# nibabel would print each repair to a header, with no word of which file it means.
_REPAIRS = logging.Logger(__name__, logging.CRITICAL + 1)


def read_volume(path: Path) -> Volume:
    """The image, with its values rescaled. Any axes after the third are channels."""
    with _open(path, "rb") as file:
        header = _read_header(file, path)
        stated_sizes = header["pixdim"][1:4].astype(float)
        header.check_fix(_REPAIRS)
        voxels = _read_voxels(file, header, path)
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.float32)
        voxels *= slope
        voxels += intercept
    affine, space, notes = geometry_of(header, stated_sizes, path.name)
    if space == "array":
        # A mask copies this header, whose repaired qform would pass for a real one.
        header["qform_code"] = header["sform_code"] = 0
    spatial = (*voxels.shape, 1, 1)[:3]
    channels = np.moveaxis(voxels.reshape((*spatial, -1), order="F"), -1, 0)
    return Volume(channels, affine, space=space, source=path.name, notes=notes, header=header)


def read_labels(path: Path) -> Structures:
    """The label map, which NIfTI can only number."""
    return as_labels(read_volume(path))


def write_labels(labels: Structures, path: Path) -> None:
    """Save one label map. Labels without an orientation are not given one."""
    header = labels.header
    if header is None and labels.space == "array":
        header = unoriented_header(labels.shape, spacing_of(labels.affine))
    write_array(labels.voxels, labels.affine, path, header)


def write_array(voxels: np.ndarray, affine: np.ndarray, path: Path, source_header: Any = None) -> None:
    """Save an (i, j, k) or (i, j, k, channels) array, with the geometry of `source_header` if there is one."""
    image = nib.Nifti1Image(voxels, None, dtype=voxels.dtype)
    if source_header is None:
        image.header.set_xyzt_units("mm")
        image.header.set_sform(affine, code=1)
        image.header.set_qform(affine, code=0 if is_sheared(affine) else 1)
    else:
        # Geometry only: free-text fields may name the patient.
        for name in _GEOMETRY_FIELDS:
            image.header[name] = source_header[name]
    with _open(path, "wb") as file:
        image.to_stream(file)


def _is_compressed(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def _open(path: Path, mode: str) -> Any:
    return igzip.open(path, mode, compresslevel=1) if _is_compressed(path) else path.open(mode)


def _read_header(file: Any, path: Path) -> Any:
    """The header as it stands, without its extensions, which may claim any size."""
    block = file.read(nib.Nifti1Header.sizeof_hdr)
    if nib.Nifti1Header.may_contain_header(block):
        return nib.Nifti1Header(block, check=False)
    block += file.read(nib.Nifti2Header.sizeof_hdr - len(block))
    if nib.Nifti2Header.may_contain_header(block):
        return nib.Nifti2Header(block, check=False)
    raise InputError(f"cannot read {path.name}: it has no NIfTI header")


def _read_voxels(file: Any, header: Any, path: Path) -> np.ndarray:
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    check_voxel_count(shape, path.name)
    size = math.prod(shape) * dtype.itemsize
    if _is_compressed(path):
        check_claim(size, path.stat().st_size, path.name)
    elif size > path.stat().st_size:
        raise cut_short(path.name, size)
    # Reading in chunks into the final array halves the peak memory of nibabel's own route.
    buffer = np.empty(size, np.uint8)
    file.seek(header.get_data_offset() or header.single_vox_offset)
    for start in range(0, size, _CHUNK_BYTES):
        chunk = buffer[start : start + _CHUNK_BYTES]
        if file.readinto(chunk.data) != len(chunk):
            raise cut_short(path.name, size)
    file.read(1)  # Reaching the end makes gzip verify its checksum.
    return buffer.view(dtype).reshape(shape, order="F").astype(dtype.newbyteorder("="), copy=False)
