"""Other libraries' images as a `Volume`. A library is imported only if the caller has handed over one of its own."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.volume import LPS_TO_RAS, Volume

# The other libraries' classes cannot be named without importing them.
type Scan = str | Path | Volume | Any

_ADVICE = "pass a file, a folder of DICOM, a nibabel, SimpleITK or ITK image, a MetaTensor, or a slicewise.Volume"


def volume_from(image: Any) -> Volume:
    """A nibabel, SimpleITK or ITK image, or a MONAI MetaTensor. Its mask will be indexed (i, j, k), as nibabel is."""
    if _is_a(image, "nibabel.spatialimages", "SpatialImage"):
        return _from_nibabel(image)
    if _is_a(image, "SimpleITK", "Image"):
        return _from_simpleitk(image)
    if _is_a(image, "monai.data.meta_tensor", "MetaTensor"):
        return _from_meta_tensor(image)
    if type(image).__module__.startswith("itk.") and hasattr(image, "GetLargestPossibleRegion"):
        return _from_itk(image)
    if hasattr(image, "__array__"):
        raise UsageError(
            "a bare array has no voxel size and does not tell left from right; pass slicewise.Volume(array, affine), "
            "with the 4 x 4 affine from (i, j, k) to RAS millimetres, or the image that the array came from"
        )
    raise UsageError(f"a {type(image).__name__} is not one scan; {_ADVICE}")


def _is_a(image: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(image, getattr(sys.modules[module], name))


def _from_nibabel(image: Any) -> Volume:
    from nibabel import Nifti1Header
    from nibabel.analyze import AnalyzeHeader

    from slicewise_data.formats.nifti_geometry import geometry_of

    source = Path(image.get_filename() or "the nibabel image").name
    voxels = np.asanyarray(image.dataobj)
    voxels = np.moveaxis(voxels.reshape((*(*voxels.shape, 1, 1)[:3], -1), order="F"), -1, 0)
    if isinstance(image.header, Nifti1Header):
        # As when it is saved: an affine that was set later goes into the header.
        saved = type(image)(image.dataobj, image.affine, image.header)
        affine, space, notes = geometry_of(saved.header, saved.header["pixdim"][1:4].astype(float), source)
        return Volume(voxels, affine, space=space, source=source, notes=notes, header=saved.header)
    # Analyze files record no orientation, although nibabel makes one up.
    is_oriented = image.affine is not None and not isinstance(image.header, AnalyzeHeader)
    affine = image.affine if is_oriented else image.header.get_base_affine()
    return Volume(voxels, affine, space="patient" if is_oriented else "array", source=source)


def _from_simpleitk(image: Any) -> Volume:
    import SimpleITK as sitk

    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    return _placed_by_itk(image, sitk.GetArrayFromImage(image), np.array(image.GetDirection()), fields)


def _from_itk(image: Any) -> Volume:
    import itk

    known = image.GetMetaDataDictionary()
    fields = {key: known[key] for key in ("qform_code", "sform_code", "0008|0060") if known.HasKey(key)}
    volume = _placed_by_itk(image, itk.array_from_image(image), itk.array_from_matrix(image.GetDirection()), fields)
    # A region that was cut out keeps its indices, and the origin of the whole.
    volume.affine[:3, 3] += volume.affine[:3, :3] @ np.array(image.GetBufferedRegion().GetIndex())
    return volume


def _placed_by_itk(image: Any, array: np.ndarray, direction: np.ndarray, fields: dict[str, str]) -> Volume:
    """`array` is (k, j, i) or (k, j, i, components), and ITK's geometry is in LPS."""
    spacing = np.array(image.GetSpacing())
    if len(spacing) != 3:
        raise InputError(f"the image has {len(spacing)} dimensions, but a volume has 3")
    lps = np.eye(4)
    lps[:3, :3], lps[:3, 3] = direction.reshape(3, 3) * spacing, image.GetOrigin()
    affine, modality = LPS_TO_RAS @ lps, fields.get("0008|0060", "").strip() or None
    if fields.get("qform_code") == fields.get("sform_code") == "0":
        return Volume(array.T, np.diag([*spacing, 1]), space="array", source="the image")
    return Volume(array.T, affine, modality, source="the image")


def _from_meta_tensor(tensor: Any) -> Volume:
    from slicewise.transforms.tensors import channel_first, volume_of

    if "original_affine" not in tensor.meta and np.array_equal(tensor.affine, np.eye(4)):
        raise UsageError("the MetaTensor has no geometry; read it with LoadImage, or give it its affine")
    volume = volume_of(channel_first(tensor.detach().cpu()))
    if tensor.meta.get("qform_code") == tensor.meta.get("sform_code") == 0:
        volume.space = "array"
    return volume
