"""Each structure's size and mean intensity."""

from collections.abc import Iterable

import numpy as np

from slicewise_data.core.boxes import run_starts
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Space, Volume


def measurement_columns(names: Iterable[str], space: Space) -> list[str]:
    # Without a spacing there is no volume, only a count.
    size = "volume_ml" if space == "patient" else "pixels"
    return [f"{name}_{measure}" for name in names for measure in (size, "mean_intensity")]


def measure(volume: Volume, mask: Structures) -> dict[str, float | None]:
    """Intensities are those of the first channel."""
    length = max([int(mask.voxels.max()), *mask.names]) + 1
    counts, sums = np.zeros(length), np.zeros(length)
    axis = int(np.abs(mask.voxels.strides).argmax())
    for labels, image in zip(np.moveaxis(mask.voxels, axis, 0), np.moveaxis(volume.voxels[0], axis, 0), strict=True):
        if abs(labels.strides[0]) < abs(labels.strides[1]):
            labels, image = labels.T, image.T
        starts = run_starts(labels := labels.ravel())
        values, lengths = labels[starts], np.diff(starts, append=len(labels))
        if len(found := np.flatnonzero(values)):
            runs, end = slice(found[0], found[-1] + 1), starts[found[-1]] + lengths[found[-1]]
            counts += np.bincount(values[runs], lengths[runs], length)
            sums += np.bincount(values[runs], np.add.reduceat(image.ravel()[:end], starts[runs], dtype=float), length)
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
