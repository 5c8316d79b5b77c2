"""NRRD and MetaImage through SimpleITK, including 3D Slicer's layered `.seg.nrrd`."""

import math
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import LPS_TO_RAS, Volume, spacing_of
from slicewise_data.formats.failures import without_folder
from slicewise_data.formats.itk_headers import read_header
from slicewise_data.formats.label_maps import as_labels
from slicewise_data.formats.slicer import fields_of, structures_in, with_background_segment
from slicewise_data.formats.suffixes import suffix_of
from slicewise_data.formats.units import in_millimetres

# MetaImage names the side that each axis comes from. These are the LPS directions in which they then run.
_RUNS_FROM = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "I": (0, 0, 1), "S": (0, 0, -1)}
# ITK turns the three-dimensional spaces of NRRD into LPS, but not those with time.
_TO_LPS = {"right-anterior-superior-time": LPS_TO_RAS, "left-anterior-superior-time": np.diag([1.0, -1, 1, 1])}


def read_volume(path: Path) -> Volume:
    """The image. Its components, or its fourth axis, are channels."""
    return _read(path)[0]


def read_labels(path: Path) -> Structures:
    """3D Slicer's named segments if the file has them, else its label map."""
    volume, fields = _read(path)
    return structures_in(volume, fields) or as_labels(volume)


def write_labels(labels: Structures, path: Path) -> None:
    """Save every layer and name in a `.seg.nrrd`, or one label map in any other file."""
    is_layered = suffix_of(path) == ".seg.nrrd"
    if is_layered:
        labels = with_background_segment(labels)
    if is_layered and len(labels.layers) > 1:
        image = sitk.GetImageFromArray(np.stack([layer.T for layer in labels.layers], axis=-1), isVector=True)
    else:
        image = sitk.GetImageFromArray(labels.voxels.T)
    if is_layered:
        for key, text in fields_of(labels).items():
            image.SetMetaData(key, text)
    lps, spacing = LPS_TO_RAS @ labels.affine, spacing_of(labels.affine)
    image.SetSpacing(spacing.tolist())
    # Without an orientation, ITK's defaults put the mask where its viewers put the scan.
    if labels.space != "array":
        image.SetOrigin(lps[:3, 3].tolist())
        image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)


def _read(path: Path) -> tuple[Volume, dict[str, str]]:
    header = read_header(path)
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        shape = (*reader.GetSize(), reader.GetNumberOfComponents())
        check_voxel_count(shape, path.name)
        if reader.GetDimension() not in (3, 4):
            raise InputError(f"{path.name} has {reader.GetDimension()} dimensions, but a volume has 3")
        value_bytes = sitk.Image([1, 1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        header.check_holds(math.prod(shape), value_bytes, path.name)
        image = reader.Execute()
    except RuntimeError as error:
        raise InputError(f"cannot read {path.name}: {_cause(error, path)}") from error
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    voxels = sitk.GetArrayFromImage(image).T
    if image.GetDimension() == 4:
        voxels = np.moveaxis(voxels, -1, 0)
    notes = header.notes
    lps = _TO_LPS.get(fields.get("NRRD_space", ""), np.eye(4)) @ _affine(image, header.letters, path.name)
    affine = in_millimetres(LPS_TO_RAS @ lps, header.units, path.name, notes)
    if header.is_oriented:
        return Volume(voxels, affine, source=path.name, notes=notes), fields

    from slicewise_data.formats.nifti_geometry import unoriented_header

    # An array without orientation is then the same volume in every format, and gains none by being saved as NIfTI.
    nifti = unoriented_header(voxels.shape[-3:], spacing_of(affine))
    return Volume(voxels, nifti.get_base_affine(), space="array", source=path.name, notes=notes, header=nifti), fields


def _affine(image: sitk.Image, letters: str, source: str) -> np.ndarray:
    """In LPS, and in the file's units."""
    directions = np.reshape(image.GetDirection(), (image.GetDimension(), -1))[:3, :3]
    spacing, lengths = np.array(image.GetSpacing()[:3]), spacing_of(directions)
    if np.allclose(lengths, spacing, rtol=0.01, atol=0):
        # The writer put the voxel size into the matrix as well.
        directions = directions / lengths
    elif not np.allclose(lengths, 1, atol=0.01) and not np.allclose(spacing, 1):
        raise InputError(f"{source}: TransformMatrix and ElementSpacing give different voxel sizes; correct one")
    # Many writers say RAI whatever the matrix is, and some name the sides that the axes run to.
    if letters and letters != "RAI":
        cosines = (np.transpose([_RUNS_FROM[letter] for letter in letters]) * directions).sum(axis=0)
        if not ((cosines > 0.01).all() or (cosines < -0.01).all()):
            raise InputError(
                f"{source}: AnatomicalOrientation is {letters}, but the TransformMatrix that viewers follow "
                "is missing or says otherwise; correct the wrong one"
            )
    affine = np.eye(4)
    affine[:3, :3] = directions * spacing
    affine[:3, 3] = image.GetOrigin()[:3]
    return affine


def _cause(error: RuntimeError, path: Path) -> str:
    """ITK's message without its own source file, object address and call chain."""
    lines = str(error).strip().splitlines()
    chain = [line for line in lines if line.startswith("[nrrd]")]
    text = chain[-1] if chain else lines[min(1, len(lines) - 1)]
    cause = re.sub(r"^(\[nrrd\] \w+|.*\(0x\w+\)|.*\([0-9A-F]{8,}\)): ", "", text)
    return without_folder(cause, path)
