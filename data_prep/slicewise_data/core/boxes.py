"""Bounding boxes and voxel counts, computed without full-size temporary arrays."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

Box = tuple[slice, ...]


def box_above(array: np.ndarray, threshold: float = 0) -> Box | None:
    """The smallest box of a 3D array that holds every value above `threshold`."""
    slowest = int(np.abs(array.strides).argmax())
    stack = np.moveaxis(array, slowest, 0)
    footprint = stack.max(axis=0) > threshold
    if not footprint.any():
        return None
    box = [slice(int(hit.argmax()), len(hit) - int(hit[::-1].argmax())) for hit in map(footprint.any, (1, 0))]
    first, from_end = (
        next(index for index, plane in enumerate(planes) if plane.max() > threshold) for planes in (stack, stack[::-1])
    )
    box.insert(slowest, slice(first, len(stack) - from_end))
    return tuple(box)


def whole(shape: Sequence[int]) -> Box:
    """The box of all voxels."""
    return tuple(slice(0, size) for size in shape)


def grow(box: Box, margins: Sequence[int], shape: Sequence[int]) -> Box:
    """The box with a margin along each axis, kept within `shape`."""
    return tuple(
        slice(max(side.start - int(margin), 0), min(side.stop + int(margin), size))
        for side, margin, size in zip(box, margins, shape, strict=True)
    )


def enclosing(*boxes: Box | None) -> Box:
    """The smallest box around those given. Around none, it is empty."""
    given = [box for box in boxes if box] or [(slice(0, 0),) * 3]
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*given, strict=True))


def box_shape(box: Box) -> tuple[int, ...]:
    """The number of voxels along each side."""
    return tuple(side.stop - side.start for side in box)


def label_boxes(labels: np.ndarray) -> dict[int, Box]:
    """The box of each value above 0."""
    from scipy import ndimage

    if (outer := box_above(labels)) is None:
        return {}
    # scipy walks the array in index order, which is several times slower against the order in memory.
    axes = np.argsort(np.abs(labels.strides))[::-1]
    return {
        value: tuple(
            slice(side.start + inner[at].start, side.start + inner[at].stop)
            for side, at in zip(outer, np.argsort(axes), strict=True)
        )
        for value, inner in enumerate(ndimage.find_objects(labels[outer].transpose(axes)), start=1)
        if inner is not None
    }


def joint_boxes(one: np.ndarray, other: np.ndarray) -> defaultdict[int, Box]:
    """The box of each value in two label maps together; an empty one for a value in neither."""
    first, second = label_boxes(one), label_boxes(other)
    return defaultdict(enclosing, {value: enclosing(first.get(value), second.get(value)) for value in first | second})


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values in a flat array begins. A mask has far fewer runs than voxels."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])


def relabel(labels: np.ndarray, mapping: dict[int, int]) -> np.ndarray:
    """Replace values by `mapping`; values that it lacks become background."""
    top = max([int(labels.max()), *mapping])
    table = np.zeros(top + 1, dtype=np.min_scalar_type(max([1, *mapping.values()])))
    table[list(mapping)] = list(mapping.values())
    if labels.dtype == table.dtype and np.array_equal(table, np.arange(top + 1)):
        return labels
    return table[labels]
