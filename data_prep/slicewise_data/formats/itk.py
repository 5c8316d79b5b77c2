"""NRRD and MetaImage through SimpleITK, including 3D Slicer's layered `.seg.nrrd`."""

import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import LPS_TO_RAS, Volume, spacing_of
from slicewise_data.formats import as_labels


def read_volume(path: Path) -> Volume:
    return _read(path)[0]


def read_labels(path: Path) -> Structures:
    volume, fields = _read(path)
    segments = [match[1] for key in fields if (match := re.fullmatch(r"(Segment\d+)_Name", key))]
    if not segments:
        return as_labels(volume)
    # Before Slicer 4.11 each segment had a layer to itself, and no Layer or LabelValue field.
    layers = {key: int(fields.get(f"{key}_Layer", key.removeprefix("Segment"))) for key in segments}
    values = {key: int(fields.get(f"{key}_LabelValue", 1)) for key in segments}
    masks = ((fields[f"{key}_Name"], volume.voxels[layers[key]] == values[key]) for key in segments)
    # An empty segment is one that was not drawn yet.
    return Structures.from_masks(((name, mask) for name, mask in masks if mask.any()), volume.shape, volume.affine)


def write_labels(labels: Structures, path: Path) -> None:
    image = sitk.GetImageFromArray(labels.voxels.T)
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
