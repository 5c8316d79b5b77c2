"""Each structure's size and mean intensity."""

from collections.abc import Iterable

import numpy as np

from slicewise_data.core.boxes import run_starts
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Space, Volume


def measurement_columns(names: Iterable[str], space: Space) -> list[str]:
    """Two columns for each structure: its size, then its mean intensity."""
    # Without a spacing there is no volume, only a count.
    size = "volume_ml" if space == "patient" else "pixels"
    return [f"{name}_{measure}" for name in names for measure in (size, "mean_intensity")]


def structures_in(columns: Iterable[str]) -> list[str]:
    """The names of the structures that a row with these columns measures."""
    return [column.removesuffix("_mean_intensity") for column in columns if column.endswith("_mean_intensity")]


def measure(volume: Volume, mask: Structures) -> dict[str, float | None]:
    """The figures by column. Each structure counts whole, and intensities are those of the first channel."""
    length = max([*(int(layer.max()) for layer in mask.layers), *mask.names]) + 1
    counts, sums = np.zeros(length), np.zeros(length)
    for layer in mask.layers:
        # Slice by slice, in the order in which the mask lies in memory.
        axes = np.argsort(np.abs(layer.strides))[::-1]
        for labels, image in zip(layer.transpose(axes), volume.voxels[0].transpose(axes), strict=True):
            _add_slice(labels.ravel(), image, counts, sums)
    unit = mask.voxel_ml if volume.space == "patient" else 1
    figures: list[float | None] = []
    for value in mask.names:
        figures.append(round(float(counts[value] * unit), 4))
        figures.append(float(f"{sums[value] / counts[value]:.6g}") if counts[value] else None)
    return dict(zip(measurement_columns(mask.names.values(), volume.space), figures, strict=True))


def _add_slice(labels: np.ndarray, image: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> None:
    """Add up runs of one value, which are far fewer than voxels, from the first labelled run to the last."""
    starts = run_starts(labels)
    values, lengths = labels[starts], np.diff(starts, append=len(labels))
    found = np.flatnonzero(values)
    if len(found):
        runs, end = slice(found[0], found[-1] + 1), starts[found[-1]] + lengths[found[-1]]
        run_sums = np.add.reduceat(image.ravel()[:end], starts[runs], dtype=float)
        counts += np.bincount(values[runs], lengths[runs], len(counts))
        sums += np.bincount(values[runs], run_sums, len(sums))
