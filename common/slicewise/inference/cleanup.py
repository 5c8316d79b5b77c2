"""Clean-up of a class map. Training turns a step on for a structure only where validation shows a gain."""

from collections.abc import Sequence

import numpy as np

from slicewise.plan.plan import Plan
from slicewise_data.core.boxes import grow, label_boxes


def clean(classes: np.ndarray, values: Sequence[int], plan: Plan) -> None:
    """Apply the plan's clean-up, in place, to the class map of the layer that holds these label values."""
    if not {*plan.keep_largest, *plan.closing} & set(values):
        return
    boxes = label_boxes(classes)
    for number, value in enumerate(values, start=1):
        if number in boxes:
            region = classes[grow(boxes[number], [1] * 3, classes.shape)]
            if value in plan.keep_largest:
                mask = region == number
                region[mask & ~largest_piece(mask)] = 0
            if value in plan.closing:
                region[closed(region == number) & (region == 0)] = number


def largest_piece(mask: np.ndarray) -> np.ndarray:
    """Pieces that tie for largest are all kept, so that the result does not depend on the order of the axes."""
    from scipy import ndimage

    pieces, count = ndimage.label(mask, np.ones((3, 3, 3)))
    if count < 2:
        return mask
    sizes = np.bincount(pieces[mask])
    return (sizes == sizes.max())[pieces]


def closed(mask: np.ndarray) -> np.ndarray:
    """Morphological closing by one voxel."""
    from scipy import ndimage

    return ndimage.minimum_filter(ndimage.maximum_filter(mask, 3, mode="nearest"), 3, mode="nearest")
