"""A stand-in for a scan that is too long to validate on again and again: the slab that holds most of its labels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slicewise_data.core.files import atomic_path, digest
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.datasets import Case
from slicewise_data.datasets.survey import Survey, read_as

# 256 slices of 512 x 512.
MOST_VOXELS = 2**26


def slab_of(case: Case, surveyed: Survey, folder: Path) -> Case:
    """The case cut to `MOST_VOXELS` along z. Its arrays are kept in `folder`, and take no memory until used."""
    volume, labels = read_as(case, surveyed.labels, surveyed.traits)
    axis = AxisOrder.of(volume.affine, thick_axis_first=True).axes[0]
    count = max(MOST_VOXELS * volume.shape[axis] // volume.voxels[0].size, 1)
    # Each structure has one vote, so that a small one is not lost to a large one.
    votes = np.zeros(volume.shape[axis])
    for box in labels.boxes.values():
        votes[box[axis]] += 1 / (box[axis].stop - box[axis].start)
    sums = np.convolve(votes, np.ones(count), "valid")
    best = np.flatnonzero(np.isclose(sums, sums.max()))
    start = int(best[len(best) // 2])
    affine = volume.affine.copy()
    affine[:, 3] += start * affine[:, axis]
    paths = (folder / f"{digest(case.name, number)}.npy" for number in range(len(labels.layers) + 2))
    inside: tuple[Any, ...] = (..., slice(start, start + count), *[slice(None)] * (2 - axis))

    def kept(array: np.ndarray) -> np.ndarray:
        with atomic_path(path := next(paths)) as partial:
            np.save(partial, array[inside])
        return np.asarray(np.load(path, mmap_mode="r"))

    slab = replace(volume, voxels=kept(volume.voxels), affine=affine, header=None)
    ignored = None if labels.ignored is None else kept(labels.ignored)
    drawn = replace(labels, layers=list(map(kept, labels.layers)), ignored=ignored, affine=affine, header=None)
    return replace(case, read=lambda wanted: (slab, drawn))
