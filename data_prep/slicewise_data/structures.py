"""Named structures as one label map, and label maps on their image's grid."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from slicewise_data.boxes import Box, box_above
from slicewise_data.errors import InputError
from slicewise_data.limits import MAX_STRUCTURES
from slicewise_data.text import name_key
from slicewise_data.volume import LabelMap, Volume, largest_shift

_SAME_GRID_VOXELS = 0.1
_LEAST_SHARE_INSIDE = 0.98


def merge_structures(masks: Iterable[tuple[str, np.ndarray]], shape: tuple[int, ...], affine: np.ndarray) -> LabelMap:
    """Number structures by name. Where they overlap the smaller one wins, so a tumour survives in its organ."""
    spellings: dict[str, str] = {}
    parts: list[tuple[int, str, Box, np.ndarray]] = []
    for name, mask in masks:
        spellings.setdefault(name_key(name), name.strip())
        if len(spellings) > MAX_STRUCTURES:
            raise InputError(f"there are more than {MAX_STRUCTURES} structures")
        if box := box_above(mask):
            parts.append((int(np.count_nonzero(mask[box])), name_key(name), box, mask[box].astype(bool)))
    values = {key: value for value, key in enumerate(sorted(spellings), start=1)}
    voxels = np.zeros(shape, np.uint8, order="F")
    for _, key, box, inside in sorted(parts, key=lambda part: part[:2], reverse=True):
        voxels[box][inside] = values[key]
    return LabelMap(voxels, affine, {value: spellings[key] for key, value in values.items()})


def on_grid_of(labels: LabelMap, image: Volume, what: str = "the label") -> LabelMap:
    """`labels` at the same places in the patient, on the image's voxels."""
    if image.space != "patient":
        if labels.shape != image.shape:
            raise InputError(f"{what} has shape {labels.shape} but its image has {image.shape}")
        return replace(labels, affine=image.affine)
    to_labels = np.linalg.solve(labels.affine, image.affine)
    if labels.shape == image.shape and largest_shift(image.shape, np.eye(4), to_labels) < _SAME_GRID_VOXELS:
        return replace(labels, affine=image.affine)

    from scipy import ndimage

    if len(labelled := np.argwhere(labels.voxels)):
        to_image = np.linalg.inv(to_labels)
        at = labelled[:: len(labelled) // 100_000 + 1] @ to_image[:3, :3].T + to_image[:3, 3]
        inside = ((at > -0.6) & (at < np.subtract(image.shape, 0.4))).all(axis=1).mean()
        if inside < _LEAST_SHARE_INSIDE:
            raise InputError(f"{what} does not overlap its image: {1 - inside:.0%} of it lies outside")

    def move(array: np.ndarray) -> np.ndarray:
        return ndimage.affine_transform(array, to_labels, output_shape=image.shape, order=0, mode="grid-constant")

    ignored = None if labels.ignored is None else move(labels.ignored)
    return LabelMap(move(labels.voxels), image.affine, labels.names, ignored)
