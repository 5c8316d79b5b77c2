"""Whether a data set's structures have sides, which a flip or a sagittal slice would confuse."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slicewise_data.datasets.fingerprint import Fingerprint


@dataclass(frozen=True)
class Symmetry:
    """Whether a data set's labels have sides."""

    # For z, y and x: whether a structure keeps to one side of the body, or of another structure.
    lopsided: np.ndarray
    # Whether two structures of like size lie left and right of each other.
    has_left_and_right: bool

    @classmethod
    def of(cls, prints: Sequence[Fingerprint]) -> Symmetry:
        """Judged from where each structure lies in each case."""
        cases = [print_.structures for print_ in prints]
        values = sorted(set[int]().union(*cases))
        lopsided, has_left_and_right = np.zeros(3, bool), False
        for value in values:
            found = [case[value] for case in cases if value in case]
            lopsided |= _keeps_to_one_side([s.centre for s in found], np.median([s.spread for s in found], axis=0))
        for one, other in itertools.combinations(values, 2):
            if pairs := [(case[one], case[other]) for case in cases if one in case and other in case]:
                offsets = np.array([a.centre - b.centre for a, b in pairs])
                apart = _keeps_to_one_side(offsets, np.median([(a.spread + b.spread) / 2 for a, b in pairs], axis=0))
                lopsided |= apart
                distance = np.abs(np.median(offsets, axis=0))
                alike = 0.5 < np.median([a.voxels / b.voxels for a, b in pairs]) < 2
                has_left_and_right |= bool(apart[2] and alike and distance[2] > 2 * distance[:2].max())
        return cls(lopsided, has_left_and_right)


def _keeps_to_one_side(offsets: Any, spread: np.ndarray) -> np.ndarray:
    """Per axis, whether the offsets mostly share a sign and are large beside the structure's own size."""
    agreement = np.abs(np.sign(offsets).mean(axis=0))
    return (agreement > 0.6) & (np.abs(np.median(offsets, axis=0)) > 0.5 * spread)
