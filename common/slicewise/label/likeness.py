"""Telling a scan by its voxels, where names and UIDs cannot be trusted."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from slicewise_data.core.volume import Volume

# Copies that were only rounded or rescaled correlate better than this, and any two acquisitions less.
_LEAST_CORRELATION = 0.995
_POINTS = 1000


def signature(voxels: np.ndarray) -> list[float]:
    """The values of a 3D array at a fixed scatter of points. They are too few to show anything."""
    return voxels[tuple(_points(voxels.shape))].astype(float).round(3).tolist()


def are_alike(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two signatures are of the same scan."""
    if not np.ptp(one) or not np.ptp(other):
        return list(one) == list(other)
    return bool(np.corrcoef(one, other)[0, 1] > _LEAST_CORRELATION)


def is_same_scan(stored: Volume, scan: Volume) -> bool:
    """Whether `scan` shows the same as `stored` at the same places in the patient, on whichever grid."""
    to_scan = np.linalg.solve(scan.affine, stored.affine)
    at = to_scan[:3, :3] @ _points(stored.shape) + to_scan[:3, 3:]
    values = ndimage.map_coordinates(scan.voxels[0], at, float, order=1, mode="nearest")
    return are_alike(signature(stored.voxels[0]), values.round(3).tolist())


def _points(shape: Sequence[int]) -> np.ndarray:
    # Multiples of irrational numbers spread evenly and, unlike a generator's output, never change with numpy.
    shares = np.outer(np.sqrt([2, 3, 5]), np.arange(1, _POINTS + 1)) % 1
    return (shares * np.array(shape)[:, None]).astype(int)
