"""Where a NIfTI lies. Its header can say so three times, in the sform, the qform and pixdim, or not at all."""

from typing import Any

import nibabel as nib
import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.volume import Space, largest_shift, spacing_of
from slicewise_data.formats.units import in_millimetres

# By the three lowest bits of xyzt_units.
_UNITS = {1: "metres", 3: "microns"}


def geometry_of(header: Any, stated_sizes: np.ndarray, source: str) -> tuple[np.ndarray, Space, list[str]]:
    """The affine in RAS millimetres, whether it is anatomical, and notes on what was decided.

    `stated_sizes` is pixdim as the file has it: nibabel puts 1 in place of 0 in `header`.
    """
    shape = (*header.get_data_shape(), 1, 1)[:3]
    # Along an axis of one voxel, writers leave any size.
    long_axes = np.array(shape) > 1
    sizes = np.abs(stated_sizes[long_axes])
    has_sizes = bool(np.isfinite(sizes).all() and sizes.all())
    sform = _usable(header.get_sform()) if header["sform_code"] > 0 else None
    qform = _usable(header.get_qform()) if header["qform_code"] > 0 and has_sizes else None
    notes: list[str] = []
    space: Space = "patient"
    if sform is not None and qform is not None:
        _check_agreement(sform, qform, shape, source)
        affine = sform
    elif sform is not None:
        affine = _with_sizes(sform, sizes, long_axes, source, notes) if has_sizes else sform
    elif qform is not None:
        affine = qform
        if header["sform_code"] > 0:
            notes.append("the sform is empty, so the qform was followed")
    else:
        affine, space = header.get_base_affine(), "array"
        if not has_sizes:
            notes.append("pixdim states no voxel size, so the file counts as an array without geometry")
    unit = _UNITS.get(int(header["xyzt_units"]) & 0b111, "mm")
    return in_millimetres(affine, [unit] * 3, source, notes), space, notes


def unoriented_header(shape: tuple[int, ...], spacing: np.ndarray) -> Any:
    """A header that states a voxel size in millimetres, and no orientation."""
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    header["pixdim"][1:4] = spacing
    header.set_xyzt_units("mm")
    return header


def is_sheared(affine: np.ndarray) -> bool:
    """Whether the voxel axes are not at right angles, which a qform cannot express."""
    cosines = affine[:3, :3] / spacing_of(affine)
    return not np.allclose(cosines.T @ cosines, np.eye(3), atol=1e-3)


def _usable(affine: np.ndarray) -> np.ndarray | None:
    return affine if np.isfinite(affine).all() and np.linalg.det(affine) else None


def _check_agreement(sform: np.ndarray, qform: np.ndarray, shape: tuple[int, ...], source: str) -> None:
    if is_sheared(sform):
        agree = nib.aff2axcodes(sform) == nib.aff2axcodes(qform)
    else:
        agree = largest_shift(shape, sform, qform) <= 1
    if not agree:
        raise InputError(
            f"{source}: its qform and sform disagree, so viewers would place it differently; "
            "copy the right one over the other"
        )


def _with_sizes(sform: np.ndarray, sizes: np.ndarray, axes: np.ndarray, source: str, notes: list[str]) -> np.ndarray:
    """ITK takes the voxel size from pixdim, nibabel from the sform. One that says 1 x 1 x 1 was never filled in."""
    steps = spacing_of(sform)[axes]
    if is_sheared(sform) or np.allclose(steps, sizes, rtol=0.01, atol=0) or np.allclose(sizes, 1):
        return sform
    by_pixdim, by_sform = (" x ".join(f"{size:.4g}" for size in stated) for stated in (sizes, steps))
    if not np.allclose(steps, 1, atol=1e-3):
        raise InputError(
            f"{source}: its voxels are {by_sform} by its sform but {by_pixdim} by pixdim, "
            "so viewers would size it differently; correct the wrong one"
        )
    notes.append(f"the sform has steps of 1, so the voxel size of {by_pixdim} was taken from pixdim")
    scale = np.ones(4)
    scale[:3][axes] = sizes
    return sform * scale
