"""Layouts with the images in one folder and the labels in another, and Synapse's arrays."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures
from slicewise_data.core.text import name_key
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Dataset, patient_in
from slicewise_data.datasets.legend import Legend, read_colour_names
from slicewise_data.datasets.masks import is_label_name, is_scan
from slicewise_data.datasets.pairing import child, image_files, pair_folders, visible
from slicewise_data.datasets.parts import add_test_cases, add_validation_cases, in_parts, part_named

_IMAGE_FOLDERS = ("images", "image", "imagesTr", "imgs", "img", "scans", "volumes", "JPEGImages")
# nnU-Net's other parts, Pascal VOC's instances, and what a model wrote.
_NEVER_TRAINING_LABELS = re.compile(r"(images|labels)(ts|va)|segmentationobject|(pred|result|output).*")


def images_beside_labels(root: Path, legend: Legend) -> Dataset | None:
    """`images/` with the one folder beside it that holds their labels, whatever its name."""
    images = _image_folder(root)
    if images is None:
        return None
    siblings = [folder for folder in visible(root) if folder.is_dir() and folder != images]
    choices = [folder for folder in siblings if _holds_labels_of(images, folder)]
    if len(choices) > 1:
        raise InputError(
            f"{' and '.join(f'{folder.name}/' for folder in choices)} each hold masks for {images.name}/, and one may "
            f"be a field of view or another rater's; give the folder that is meant as the data set, "
            f"such as {Path('...', root.resolve().name, choices[0].name)}"
        )
    return _paired(images, choices[0], legend) if choices else None


def label_folder(labels: Path, legend: Legend) -> Dataset | None:
    """A folder of labels that the user chose, with the `images/` beside it, and its namesakes in the other parts."""
    labels = labels.resolve() if labels.name in ("", "..") else labels.absolute()

    def open_part(part: Path) -> Dataset | None:
        images, own = _image_folder(part), child(part, labels.name)
        if images is None or own is None or own == images or not own.is_dir():
            return None
        return _paired(images, own, legend) if _pairs_with(images, own) else None

    # The folders above the one that was given need not be readable.
    with suppress(PermissionError):
        if part_named(labels.parent.name) == "training":
            return in_parts(labels.parent.parent, open_part)
        return open_part(labels.parent)
    return None


def add_other_parts(dataset: Dataset, root: Path, legend: Legend) -> None:
    """Add `imagesVa/` with `labelsVa/` and `imagesTs/` with `labelsTs/`, unless those parts are already listed."""
    images, labels = child(root, "imagesVa"), child(root, "labelsVa")
    if images and labels and not dataset.validation_names:
        add_validation_cases(dataset, pair_folders(images, labels, legend))
    images, labels = child(root, "imagesTs"), child(root, "labelsTs")
    if images and labels and not dataset.test_cases:
        add_test_cases(dataset, pair_folders(images, labels, legend, need_labels=False))
    elif labels and not dataset.test_cases:
        dataset.notes.append(f"{labels.name}/ was left out, as there is no imagesTs/.")


def synapse(root: Path, legend: Legend) -> Dataset | None:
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


def _image_folder(root: Path) -> Path | None:
    images = child(root, *_IMAGE_FOLDERS)
    return images if images and images.is_dir() and image_files(images) else None


def _pairs_with(images: Path, folder: Path) -> bool:
    return bool(pair_folders(images, folder, Legend()).cases)


def _holds_labels_of(images: Path, folder: Path) -> bool:
    files = image_files(folder)
    if not files or _NEVER_TRAINING_LABELS.fullmatch(name_key(folder.name)) or any(folder.glob(".slicewise-*")):
        return False
    if is_label_name(folder.name) or folder.name.casefold() in ("labelstr", "segmentationclass"):
        return True
    return _pairs_with(images, folder) and not is_scan(files[0])


def _paired(images: Path, labels: Path, legend: Legend) -> Dataset:
    root = images.parent
    if colours := child(root, "labelmap.txt"):
        legend = replace(legend, colour_names=read_colour_names(colours))

    def open_part(part: Path) -> Dataset | None:
        own = child(labels, part.name)
        return pair_folders(part, own, legend) if own else None

    dataset = in_parts(images, open_part) or pair_folders(images, labels, legend)
    dataset.layout = f"{images.name}/ beside {labels.name}/"
    add_other_parts(dataset, root, legend)
    if names := child(labels, "labels.json") or child(root, "labels.json"):
        dataset.names = formats.read_names(names)
    return dataset


def _array_case(name: str, paths: Sequence[Path]) -> Case:
    def read(wanted: Collection[str] | None) -> tuple[Volume, Structures]:
        from slicewise_data.formats.arrays import read_stack

        image = read_stack(paths, "image")
        return image, on_grid_of(formats.as_labels(read_stack(paths, "label")), image)

    return Case(name, tuple(paths), read, patient_in(name))
