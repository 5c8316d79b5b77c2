"""Whether a coarse pass should find the structures first, and how coarse it is."""

from collections.abc import Mapping, Sequence

import numpy as np

from slicewise.plan.plan import Plan
from slicewise_data.core.anatomy import names_a_lesion
from slicewise_data.datasets.fingerprint import StructurePrint

# Where a slice is not this many patches wide, one pass sees enough of it and has few tiles to save.
_LEAST_PATCHES_ACROSS = 2.1
# What the coarse pass misses is lost, so every structure must be this many coarse voxels wide, and one piece as a rule.
_LEAST_VOXELS_WIDE, _LEAST_SHARE_IN_ONE_PIECE = 0.9, 0.3


def derive_locating(
    plan: Plan, extents: np.ndarray, drawn: Mapping[int, Sequence[StructurePrint]]
) -> tuple[float, ...] | None:
    """The coarse spacing. `extents` has each case's (z, y, x) size in mm, and `drawn` each structure's prints."""
    if plan.space == "picture" or plan.slice_size or plan.planes != ["axial"]:
        return None
    depth, *sides = np.median(extents, axis=0)
    patch = np.multiply(plan.patch_size, plan.spacing[1:])
    if np.sqrt(np.prod(sides / patch)) < _LEAST_PATCHES_ACROSS or depth < 8 * plan.spacing[0]:
        return None
    # Most slices then fit into one patch.
    pixel = float(np.percentile(extents[:, 1:] / plan.patch_size, 70, axis=0).max())
    for value, prints in drawn.items():
        is_narrow = np.median([found.width for found in prints]) < _LEAST_VOXELS_WIDE * pixel
        is_scattered = np.mean([found.is_one_piece for found in prints]) < _LEAST_SHARE_IN_ONE_PIECE
        if is_narrow or is_scattered or names_a_lesion(plan.labels[value]):
            return None
    return tuple(round(max(fine, pixel), 3) for fine in plan.spacing)
