"""Pieces and neighbourhoods in 3D masks, several times quicker than scipy finds them."""

from collections.abc import Sequence

import cc3d
import numpy as np


def pieces_of(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Each piece of a boolean mask numbered from 1, and their count. Voxels that share a corner are joined."""
    # Given booleans, cc3d 4.1 runs out of labels on a single slice with many pieces.
    return cc3d.connected_components(mask.view(np.uint8), connectivity=26, return_N=True)


def spread(array: np.ndarray, reach: int | Sequence[int] = 1) -> np.ndarray:
    """At each voxel, the highest value within `reach` voxels along each axis."""
    highest = array.copy(order="K")
    for axis, steps in enumerate(np.broadcast_to(reach, array.ndim)):
        along = np.moveaxis(highest, axis, 0)
        for _ in range(steps):
            before = along.copy(order="K")
            np.maximum(along[1:], before[:-1], out=along[1:])
            np.maximum(along[:-1], before[1:], out=along[:-1])
    return highest
