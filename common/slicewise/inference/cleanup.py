"""Clean-up of a class map. Training turns a step on for a structure only where validation shows a gain."""

from collections.abc import Sequence

import numpy as np

from slicewise.plan.plan import Plan
from slicewise_data.core.boxes import grow, label_boxes, relabel
from slicewise_data.core.morphology import pieces_of, spread

# A piece of this share of the largest continues it if their boxes meet, once each has grown by this share of itself.
SIZEABLE_SHARE, _REACH_SHARE = 0.15, 0.25
# More sizeable pieces than this are noise, and no broken structure.
_MOST_PIECES = 20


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
                region[mask & ~main_part(mask)] = 0
            if value in plan.closing:
                region[closed(region == number) & (region == 0)] = number


def main_part(mask: np.ndarray) -> np.ndarray:
    """The largest piece, and the sizeable ones that continue it: a missed slice must not cost half of a vessel.

    Pieces that tie for largest are all kept, so that the result does not depend on the order of the axes.
    """
    if abs(mask.strides[0]) < abs(mask.strides[-1]):
        # Picking voxels by a mask is several times slower against their order in memory.
        turned = mask.T
        return mask if (main := main_part(turned)) is turned else main.T
    pieces, count = pieces_of(mask)
    if count < 2:
        return mask
    inside = pieces[mask]
    sizes = np.bincount(inside)
    is_kept = sizes == sizes.max()
    sizeable = np.flatnonzero(sizes >= SIZEABLE_SHARE * sizes.max())
    if 1 < len(sizeable) <= _MOST_PIECES:
        boxes = label_boxes(relabel(pieces, {piece: rank for rank, piece in enumerate(sizeable.tolist(), start=1)}))
        edges = np.array([[(side.start, side.stop) for side in box] for box in boxes.values()])
        reach = edges + np.maximum(_REACH_SHARE * np.diff(edges), 1) * [-1, 1]
        low, high = reach[..., 0], reach[..., 1]
        are_near = ((low[:, None] <= high) & (high[:, None] >= low)).all(axis=-1)
        for _ in sizeable:
            is_kept[sizeable] = are_near[:, is_kept[sizeable]].any(axis=1)
    main = np.zeros_like(mask)
    main[mask] = is_kept[inside]
    return main


def closed(mask: np.ndarray) -> np.ndarray:
    """Morphological closing by one voxel."""
    return ~spread(~spread(mask))
