"""NIfTI through nibabel, with ISA-L for gzip, which is several times faster than zlib."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume, largest_shift, spacing_of
from slicewise_data.formats.label_maps import as_labels

_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_CHUNK_BYTES = 1 << 20


def read_volume(path: Path) -> Volume:
    image: Any = nib.load(path)
    check_voxel_count(image.shape, path.name)
    header, stored = image.header, image.dataobj
    # Reading in chunks into the final array halves the peak memory of nibabel's own route.
    buffer = np.empty(int(np.prod(stored.shape, dtype=np.int64)) * stored.dtype.itemsize, np.uint8)
    with _open(path, "rb") as file:
        file.seek(stored.offset)
        for start in range(0, len(buffer), _CHUNK_BYTES):
            chunk = buffer[start : start + _CHUNK_BYTES]
            if file.readinto(chunk.data) != len(chunk):
                raise InputError(f"{path.name} is cut short")
        file.read(1)  # Reaching the end makes gzip verify its checksum.
    voxels = buffer.view(stored.dtype).reshape(stored.shape, order="F")
    voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
    if (stored.slope, stored.inter) != (1, 0):
        voxels = voxels.astype(np.float32)
        voxels *= stored.slope
        voxels += stored.inter
    spatial = (*voxels.shape, 1, 1)[:3]
    oriented = header["qform_code"] > 0 or header["sform_code"] > 0
    return Volume(
        np.moveaxis(voxels.reshape((*spatial, -1), order="F"), -1, 0),
        _affine(header, spatial, path.name),
        space="patient" if oriented else "array",
        source=path.name,
        header=header,
    )


def read_labels(path: Path) -> Structures:
    return as_labels(read_volume(path))


def write_labels(labels: Structures, path: Path) -> None:
    write_array(labels.voxels, labels.affine, path, labels.header)


def write_array(voxels: np.ndarray, affine: np.ndarray, path: Path, source_header: Any = None) -> None:
    image = nib.Nifti1Image(voxels, None, dtype=voxels.dtype)
    if source_header is None:
        image.header.set_xyzt_units("mm")
        image.header.set_sform(affine, code=1)
        image.header.set_qform(affine, code=0 if _is_sheared(affine) else 1)
    else:
        # Geometry only: free-text fields may name the patient.
        for name in _GEOMETRY_FIELDS:
            image.header[name] = source_header[name]
    with _open(path, "wb") as file:
        image.to_stream(file)


def _open(path: Path, mode: str) -> Any:
    return igzip.open(path, mode, compresslevel=1) if path.name.lower().endswith(".gz") else path.open(mode)


def _affine(header: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    if header["sform_code"] > 0 and header["qform_code"] > 0:
        sform, qform = header.get_sform(), header.get_qform()
        # A qform cannot hold a shear, so beside a sheared sform only its directions can be compared.
        if np.linalg.det(sform) and (
            nib.aff2axcodes(sform) != nib.aff2axcodes(qform)
            if _is_sheared(sform)
            else largest_shift(shape, sform, qform) > 1
        ):
            raise InputError(
                f"{name}: its qform and sform disagree, so viewers would place it differently; "
                "copy the right one over the other"
            )
    scale = _MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    return np.diag([scale, scale, scale, 1.0]) @ header.get_best_affine()


def _is_sheared(affine: np.ndarray) -> bool:
    cosines = affine[:3, :3] / spacing_of(affine)
    return not np.allclose(cosines.T @ cosines, np.eye(3), atol=1e-3)
