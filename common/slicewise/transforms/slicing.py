"""Cutting a prepared (z, y, x, channels) volume into slices along any plane, with neighbours as channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slicewise.plan.plan import PLANE_AXES, Plan, Plane


def along(array: np.ndarray, plane: Plane) -> np.ndarray:
    """A view of (z, y, x, ...) whose first axis counts the plane's slices."""
    return np.moveaxis(array, PLANE_AXES[plane], 0)


def neighbour_indices(index: int, count: int, neighbours: int) -> np.ndarray:
    """The slice and its neighbours; the first and last slices stand in for those beyond the scan."""
    return np.arange(index - neighbours, index + neighbours + 1).clip(0, count - 1)


def cut_tiles(stack: np.ndarray, slices: range, corner: Sequence[int], plan: Plan) -> np.ndarray:
    """The network's inputs (slices, channels, height, width) for one tile position; `corner` may lie outside."""
    height, width = plan.patch_size
    reach = np.arange(slices.start - plan.neighbours, slices.stop + plan.neighbours).clip(0, len(stack) - 1)
    inside, placed = tile_overlap(corner, plan.patch_size, stack.shape[1:3])
    block = np.empty((len(reach), len(plan.channels), height, width), np.float32)
    block[:] = np.reshape(plan.fill, (-1, 1, 1))
    block[(..., *placed)] = np.moveaxis(stack[(reach, *inside)], -1, 1)
    span = 2 * plan.neighbours + 1
    return np.stack([block[start : start + span] for start in range(len(slices))]).reshape(
        len(slices), -1, height, width
    )


def tile_overlap(corner: Sequence[int], size: Sequence[int], shape: Sequence[int]) -> tuple[Any, Any]:
    """Where a tile meets a slice: as a box in the slice, and as a box in the tile."""
    inside = tuple(
        slice(max(start, 0), min(start + length, limit))
        for start, length, limit in zip(corner, size, shape, strict=True)
    )
    return inside, tuple(
        slice(side.start - start, side.stop - start) for side, start in zip(inside, corner, strict=True)
    )
