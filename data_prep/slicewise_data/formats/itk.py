"""NRRD and MetaImage through SimpleITK, including 3D Slicer's layered `.seg.nrrd`."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import LPS_TO_RAS, Volume, spacing_of
from slicewise_data.formats.label_maps import as_labels
from slicewise_data.formats.slicer import fields_of, structures_in
from slicewise_data.formats.suffixes import suffix_of


def read_volume(path: Path) -> Volume:
    return _read(path)[0]


def read_labels(path: Path) -> Structures:
    volume, fields = _read(path)
    return structures_in(volume, fields) or as_labels(volume)


def write_labels(labels: Structures, path: Path) -> None:
    is_layered = suffix_of(path) == ".seg.nrrd"
    if is_layered and len(labels.layers) > 1:
        image = sitk.GetImageFromArray(np.stack([layer.T for layer in labels.layers], axis=-1), isVector=True)
    else:
        image = sitk.GetImageFromArray(labels.voxels.T)
    if is_layered:
        for key, text in fields_of(labels).items():
            image.SetMetaData(key, text)
    lps, spacing = LPS_TO_RAS @ labels.affine, spacing_of(labels.affine)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)


def _read(path: Path) -> tuple[Volume, dict[str, str]]:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    check_voxel_count((*reader.GetSize(), reader.GetNumberOfComponents()), path.name)
    if (dimensions := reader.GetDimension()) not in (3, 4):
        raise InputError(f"{path.name} has {dimensions} dimensions, but a volume has 3")
    image = reader.Execute()
    voxels = sitk.GetArrayFromImage(image).T
    lps = np.eye(4)
    lps[:3, :3] = (np.reshape(image.GetDirection(), (dimensions, dimensions)) * image.GetSpacing())[:3, :3]
    lps[:3, 3] = image.GetOrigin()[:3]
    volume = Volume(np.moveaxis(voxels, -1, 0) if dimensions == 4 else voxels, LPS_TO_RAS @ lps, source=path.name)
    return volume, {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
