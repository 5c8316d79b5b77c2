"""The few numbers per scan on which trust in its mask rests. All are taken on the model's grid, in (z, y, x)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from slicewise.inference.cleanup import main_part
from slicewise.inference.looks import looks_of
from slicewise.plan.plan import Plan
from slicewise.transforms.resampling import Scores
from slicewise_data.core.boxes import Box, box_shape, enclosing

# Probabilities are kept as bytes.
_CERTAIN, _HALF = 255, 127
# A mask is a line if under this share of it has only mask around it. Its pieces are then joined over a few pixels.
_INNER_SHARE_OF_LINES, _BRIDGE = 0.25, np.ones((7, 7), np.uint8)


class Region(NamedTuple):
    """Where a structure lies and how large it is. Lengths are in mm from the grid's corner."""

    size: float
    centre: np.ndarray
    height: float
    # Whether it meets the first or the last slice, so that part of it may lie outside the scan.
    is_cut: bool

    @classmethod
    def of(cls, inside: np.ndarray, box: Box, depth: int, spacing: np.ndarray) -> Region:
        """From the structure's voxels within `box` of a grid that has `depth` slices."""
        profiles = [inside.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
        positions = [np.arange(side.start, side.stop) + 0.5 for side in box]
        centre = [np.average(along, weights=profile) for along, profile in zip(positions, profiles, strict=True)]
        first, last = box[0].start + np.flatnonzero(profiles[0])[[0, -1]]
        return cls(
            size=float(profiles[0].sum() * spacing.prod()),
            centre=spacing * centre,
            height=float((last + 1 - first) * spacing[0]),
            is_cut=bool(depth > 1 and (first == 0 or last == depth - 1)),
        )


class Finding(NamedTuple):
    """What the network made of one structure."""

    # The soft Dice between its probabilities and its own mask: the Dice to expect if they were calibrated.
    agreement: float
    agreement_of_largest: float
    # The share of the mask that lies in its main part.
    unity: float
    whole: Region
    largest: Region


@dataclass(frozen=True)
class Evidence:
    """By label value, the structures that the network found; and the scan's size in mm."""

    findings: dict[int, Finding]
    extent: np.ndarray
    # Only for a model that has a record of its training scans to hold them against.
    looks: np.ndarray | None


class Witness:
    """Watches the probabilities pass slice by slice, and keeps only the parts where a structure is likely."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._layer_values = plan, plan.layer_values
        self._mass: dict[int, float] = defaultdict(float)
        self._parts: dict[int, list[tuple[Box, np.ndarray]]] = defaultdict(list)
        self._index = 0

    def see(self, layers: Sequence[Scores]) -> Sequence[Scores]:
        """Take note of the next slice, and pass it on."""
        for values, scores in zip(self._layer_values, layers, strict=True):
            for number in scores.keys() - {0}:
                value, levels = values[number - 1], cv2.convertScaleAbs(scores[number], alpha=_CERTAIN)
                self._mass[value] += cv2.sumElems(levels)[0] / _CERTAIN
                left, top, width, height = cv2.boundingRect((levels > _HALF).view(np.uint8))
                if width:
                    box = (slice(self._index, self._index + 1), slice(top, top + height), slice(left, left + width))
                    self._parts[value].append((box, levels[box[1:]].copy()))
        self._index += 1
        return layers

    def evidence(self, image: np.ndarray, spacing: np.ndarray) -> Evidence:
        """What was seen, once all slices of this prepared image have passed."""
        findings = {value: self._finding(value, spacing) for value in sorted(self._parts)}
        looks = looks_of(image, spacing, self._plan) if self._plan.experience else None
        return Evidence(findings, spacing * image.shape[:3], looks)

    def _finding(self, value: int, spacing: np.ndarray) -> Finding:
        box = enclosing(*(place for place, _ in self._parts[value]))
        levels = np.zeros(box_shape(box), np.uint8)
        for place, part in self._parts[value]:
            sides = zip(place, box, strict=True)
            levels[tuple(slice(own.start - side.start, own.stop - side.start) for own, side in sides)] = part
        inside = levels > _HALF
        main = main_part(inside)
        held, held_by_main = (float(levels.sum(where=mask)) / _CERTAIN for mask in (inside, main))
        whole = Region.of(inside, box, self._index, spacing)
        largest = whole if main is inside else Region.of(main, box, self._index, spacing)
        mass = self._mass[value]
        return Finding(
            agreement=2 * held / (int(np.count_nonzero(inside)) + mass),
            agreement_of_largest=2 * held_by_main / (int(np.count_nonzero(main)) + mass - held + held_by_main),
            unity=1.0 if main is inside else _unity(inside, main),
            whole=whole,
            largest=largest,
        )


def _unity(inside: np.ndarray, main: np.ndarray) -> float:
    """One missed pixel cuts a line in two, and neither half is a stray piece."""
    planes, size = inside.view(np.uint8), np.count_nonzero(inside)
    inner = sum(np.count_nonzero(cv2.erode(plane, np.ones((3, 3), np.uint8))) for plane in planes)
    if inner < _INNER_SHARE_OF_LINES * size:
        main = inside & main_part(np.stack([cv2.dilate(plane, _BRIDGE) for plane in planes]).view(bool))
    return float(np.count_nonzero(main) / size)
