"""A structure as drawn and as found, each whole, ready to be compared."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slicewise_data.core.boxes import Box, enclosing
from slicewise_data.core.structures import Structures


class Pair(NamedTuple):
    """Two boolean arrays of the shape of `box`, outside which both are empty."""

    box: Box
    drawn: np.ndarray
    found: np.ndarray


def pair_of(truth: Structures, mask: Structures, value: int, own_values: Mapping[int, int], is_flat: bool) -> Pair:
    """The label `value` and the mask's structure for it. `own_values` holds the mask's value for each label.

    A mask that `is_flat` can give a voxel to one structure only. So where the labels overlap, a voxel that it rightly
    gives to the smaller structure counts as found for the larger too.
    """
    own = own_values.get(value, -1)
    box = enclosing(truth.boxes.get(value), mask.boxes.get(own))
    drawn = truth.layer_of(value)[box] == value
    found = mask.layer_of(own)[box] == own if own in mask.boxes else np.zeros_like(drawn)
    if is_flat and len(truth.layers) > 1:
        size = np.count_nonzero(drawn)
        for other in own_values.keys() & truth.boxes.keys() - {value}:
            shared = _common(box, truth.boxes[other])
            if shared is None or truth.layer_of(other) is truth.layer_of(value):
                continue
            if np.count_nonzero(truth.layer_of(other)[truth.boxes[other]] == other) <= size:
                rightly = (truth.layer_of(other)[shared] == other) & (mask.voxels[shared] == own_values[other])
                within = tuple(slice(s.start - b.start, s.stop - b.start) for s, b in zip(shared, box, strict=True))
                found[within] |= rightly & drawn[within]
    return Pair(box, drawn, found)


def _common(one: Box, other: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return box if all(side.start < side.stop for side in box) else None
