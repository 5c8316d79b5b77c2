"""Labels as class maps, in which the gaps between drawn slices are unknown, and what can be measured across them."""

import numpy as np

from slicewise.plan.plan import Plan
from slicewise.transforms.grid import IGNORED
from slicewise_data.core.boxes import box_shape, grow, relabel
from slicewise_data.core.drawing import Drawing, slices_of
from slicewise_data.core.structures import Structures

# Between its drawn slices, a structure may leave its box by this share of the box, and by at least this many voxels.
_BULGE_SHARE, _LEAST_BULGE = 0.25, 8


def classes_of(labels: Structures, plan: Plan, drawing: Drawing | None = None) -> list[np.ndarray]:
    """Each layer's class map. Within a layer, the smaller of two structures that touch wins."""
    layers = []
    for values in plan.layer_values:
        drawn = labels.layers[0] if len(labels.layers) == 1 else labels.flattened(values)
        numbers = {value: number for number, value in enumerate(values, start=1)}
        classes = relabel(drawn, numbers).astype(np.uint8, copy=False)
        if drawing and drawing.gaps.keys() & numbers:
            classes = np.where(_in_gaps(labels, drawing, values, classes), np.uint8(IGNORED), classes)
        if drawing and drawing.coverage == "strokes":
            # A stroke of a structure in another layer, such as a tumour in its organ, says nothing of this one.
            classes = np.where((labels.voxels > 0) & (classes == 0), np.uint8(IGNORED), classes)
        layers.append(classes if labels.ignored is None else np.where(labels.ignored, np.uint8(IGNORED), classes))
    return layers


def _in_gaps(labels: Structures, drawing: Drawing, values: list[int], classes: np.ndarray) -> np.ndarray:
    """A gap is a whole slice, unless something else is drawn there: then it is only the structure's surroundings."""
    unknown = np.zeros_like(classes, bool)
    for value in drawing.gaps.keys() & values:
        axis, undrawn, _ = drawing.gaps[value]
        box = labels.boxes[value]
        margins = [max(int(_BULGE_SHARE * size), _LEAST_BULGE) for size in box_shape(box)]
        sides = grow(box, margins, classes.shape)
        is_blank = undrawn.copy()
        is_blank[slices_of(classes, axis)] = False
        planes = np.moveaxis(unknown, axis, 0)
        rows, columns = sides[:axis] + sides[axis + 1 :]
        planes[undrawn, rows, columns] = True
        planes[is_blank] = True
    return unknown & (classes == 0)


def filled(classes: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """A class map in which each unknown voxel has the class of the nearest known one. It is fit for measuring only."""
    from scipy import ndimage

    unknown = classes == IGNORED
    if unknown.all() or not unknown.any():
        return classes
    return classes[tuple(ndimage.distance_transform_edt(unknown, spacing, return_distances=False, return_indices=True))]
