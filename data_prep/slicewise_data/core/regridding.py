"""Labels on their image's grid."""

from dataclasses import replace

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume, largest_shift

_SAME_GRID_VOXELS = 0.1
_LEAST_SHARE_INSIDE = 0.98


def on_grid_of(labels: Structures, image: Volume, what: str = "the label") -> Structures:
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

    return labels.moved(move, image.affine)
