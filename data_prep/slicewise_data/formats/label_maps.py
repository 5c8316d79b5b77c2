"""Images of whole numbers, taken as labels."""

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume

# Resampled or rescaled masks miss whole numbers by far less than this.
_LABEL_TOLERANCE = 0.05


def as_labels(volume: Volume) -> Structures:
    """An image of one channel as a label map."""
    if len(volume.voxels) != 1:
        raise InputError(f"{volume.source} has {len(volume.voxels)} channels, but a label map has one")
    values = label_values(volume.voxels[0], volume.source)
    return Structures(values, volume.affine, header=volume.header, space=volume.space, notes=volume.notes)


def label_values(values: np.ndarray, source: str) -> np.ndarray:
    """The array in the smallest unsigned type. Values that cannot be labels are refused."""
    if values.dtype.kind == "f":
        rounded = np.rint(values)
        error = np.abs(values - rounded)
        if error.max() > _LABEL_TOLERANCE:
            raise InputError(f"{source} holds {values.flat[error.argmax()]:.3g}, which is not a whole number")
        values = rounded
    low, high = int(values.min()), int(values.max())
    if low < 0 or high > np.iinfo(np.uint16).max:
        raise InputError(f"{source} holds values from {low} to {high}, but labels run from 0 to 65535")
    return values.astype(np.min_scalar_type(high), copy=False)


def every_name(labels: Structures) -> dict[int, str]:
    """The structures' names by value, with `label_N` for each that is only numbered."""
    return {value: f"label_{value}" for value in labels.boxes} | labels.names
