"""Each structure's size and mean intensity."""

from collections.abc import Iterable

import numpy as np

from slicewise_data.volume import LabelMap, Space, Volume


def measurement_columns(names: Iterable[str], space: Space) -> list[str]:
    # Without a spacing there is no volume, only a count.
    size = "volume_ml" if space == "patient" else "pixels"
    return [f"{name}_{measure}" for name in names for measure in (size, "mean_intensity")]


def measure(volume: Volume, mask: LabelMap) -> dict[str, float | None]:
    """Intensities are those of the first channel."""
    length = max([int(mask.voxels.max()), *mask.names]) + 1
    counts, sums = np.zeros(length), np.zeros(length)
    axis = int(np.abs(mask.voxels.strides).argmax())
    for labels, image in zip(np.moveaxis(mask.voxels, axis, 0), np.moveaxis(volume.voxels[0], axis, 0), strict=True):
        if labels.strides[0] < labels.strides[1]:
            labels, image = labels.T, image.T
        values = labels[inside := labels != 0]
        counts += np.bincount(values, minlength=length)
        sums += np.bincount(values, image[inside], length)
    unit = mask.voxel_ml if volume.space == "patient" else 1
    figures = [
        figure
        for value in mask.names
        for figure in (
            round(counts[value] * unit, 4),
            float(f"{sums[value] / counts[value]:.6g}") if counts[value] else None,
        )
    ]
    return dict(zip(measurement_columns(mask.names.values(), volume.space), figures, strict=True))
