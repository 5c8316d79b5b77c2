"""Layouts that folder and file names alone describe."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from slicewise_data import formats
from slicewise_data.core.errors import InputError, describe
from slicewise_data.core.files import is_hidden
from slicewise_data.core.names import structure_key
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Dataset, Problem, file_case, patient_in
from slicewise_data.datasets.pairing import child, image_files, pair_folders

_LABEL_FOLDERS = ("labels", "masks", "label", "mask", "labelsTr", "segmentations")
_IMAGE_STEMS = ("ct", "mr", "mri", "image", "imaging", "img")
_LABEL_STEMS = ("label", "labels", "mask", "seg", "segmentation")


def images_beside_labels(root: Path) -> Dataset | None:
    images, labels = child(root, "images", "image", "imagesTr"), child(root, *_LABEL_FOLDERS)
    if not (images and labels and images.is_dir() and image_files(images)):
        return None
    cases, problems = pair_folders(images, labels)
    return Dataset(f"{images.name}/ beside {labels.name}/", cases, problems=problems)


def folder_per_case(root: Path) -> Dataset | None:
    """TotalSegmentator's layout, `CASE/ct.nii.gz` with `CASE/segmentations/STRUCTURE.nii.gz`, and its relatives."""
    dataset = Dataset("one folder per case", [])
    for folder in sorted(path for path in root.iterdir() if path.is_dir() and not is_hidden(path.name)):
        files = sorted(path for path in folder.iterdir() if formats.format_of(path) and not is_hidden(path.name))
        subfolder = child(folder, *_LABEL_FOLDERS)
        images = [path for path in files if formats.stem_of(path).lower() in _IMAGE_STEMS]
        images = images or (files if subfolder else [])
        masks = image_files(subfolder) if subfolder else [path for path in files if path not in images]
        if len(images) != 1:
            if files or subfolder:
                cause = "it needs exactly one image, such as ct.nii.gz or image.nii.gz"
                dataset.problems.append(Problem(folder.name, cause))
        elif not masks:
            dataset.problems.append(Problem(folder.name, f"there is no label beside {images[0].name}"))
        elif len(masks) == 1 and formats.stem_of(masks[0]).lower() in _LABEL_STEMS:
            dataset.cases.append(file_case(folder.name, images, masks[0]))
        else:
            read = partial(_read_structure_files, images[0], masks)
            dataset.cases.append(Case(folder.name, (*images, *masks), read, patient_in(folder.name)))
    return dataset if dataset.cases else None


def synapse(root: Path) -> Dataset | None:
    """`CASE_sliceN.npz` files for training and `CASE.npy.h5` volumes for testing. Either kind alone trains."""
    slices: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    volumes = []
    for path in image_files(root):
        if formats.format_of(path) != "arrays":
            continue
        if match := re.fullmatch(r"(.+)_slice_?(\d+)", formats.stem_of(path), re.IGNORECASE):
            slices[match[1]].append((int(match[2]), path))
        else:
            volumes.append(_array_case(formats.stem_of(path), [path]))
    stacks = [_array_case(name, [path for _, path in sorted(parts)]) for name, parts in slices.items()]
    if not stacks and not volumes:
        return None
    return Dataset("Synapse", stacks or volumes, test_cases=volumes if stacks else [])


def _read_structure_files(
    image_file: Path, masks: Sequence[Path], wanted: Collection[str] | None
) -> tuple[Volume, Structures]:
    image = formats.read_volume(image_file)
    structures = (
        (formats.stem_of(path), on_grid_of(formats.read_labels(path), image, path.name).voxels)
        for path in masks
        if wanted is None or structure_key(formats.stem_of(path)) in wanted
    )
    return image, Structures.from_masks(structures, image.shape, image.affine)


def _array_case(name: str, paths: Sequence[Path]) -> Case:
    def read(wanted: Collection[str] | None) -> tuple[Volume, Structures]:
        from slicewise_data.formats.arrays import read_stack

        try:
            image = read_stack(paths, "image")
            return image, on_grid_of(formats.as_labels(read_stack(paths, "label")), image)
        except Exception as error:  # numpy, zipfile and h5py each have their own for a damaged file.
            raise InputError(describe(error)) from error

    return Case(name, tuple(paths), read, patient_in(name))
