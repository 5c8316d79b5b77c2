"""Whole-volume Dice on held-out cases, by the same path as inference, and the choice of clean-up."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slicewise.inference import segmenter
from slicewise.inference.cleanup import closed, main_part
from slicewise.inference.sliding import Predictor
from slicewise.metrics.scores import dice
from slicewise.plan.plan import Plan
from slicewise.training.calibration import Sample, cleanup_column
from slicewise.training.partial import classes_of
from slicewise.transforms.grid import IGNORED
from slicewise.transforms.scribbles import with_far_background
from slicewise_data.core.boxes import grow, joint_boxes, whole
from slicewise_data.core.drawing import COVERAGES, Coverage, drawing_of
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case
from slicewise_data.datasets.survey import read_as

# Closing changes every mask, so it must earn more than noise. Dropping islands changes only those that have any.
_LEAST_CLOSING_GAIN = 0.003
_CLOSING_NEEDS_CASES = 3
# Over all cases together. Dropping islands gains about 0.01 in a usual case, so a small loss in a few is chance.
_MOST_LOST_TO_ISLANDS = 0.02
_LARGE_BOX = 2**24


@dataclass
class Scores:
    """What a validation found."""

    # By label value, a row per case: Dice as predicted, with only the main part, closed, and with both.
    dice: dict[int, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    cases: int = 0
    # The key metric, with its sign turned if lower is better.
    merit: float = 0.0
    samples: list[Sample] = field(default_factory=list)
    # The first case's image, drawn classes and predicted classes, for an overlay.
    example: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def by_label(self, plan: Plan) -> dict[int, float]:
        """Each structure's mean Dice under the plan's clean-up."""
        return {
            value: float(np.mean(rows, axis=0)[cleanup_column(value, plan)])
            for value, rows in sorted(self.dice.items())
        }

    def mean(self, plan: Plan) -> float:
        """The mean over the structures."""
        return float(np.mean(list(self.by_label(plan).values()) or [0.0]))

    def by_case(self, plan: Plan) -> list[float]:
        """Each case's mean over its structures."""
        rows = [[row[cleanup_column(value, plan)] for value, row in sample.dice.items()] for sample in self.samples]
        return [float(np.mean(row or [0.0])) for row in rows]

    def reported(self, plan: Plan) -> dict[int, tuple[Coverage, float]]:
        """Each structure's mean over the cases in which it is labelled most fully, and how fully that is."""
        found = {}
        for value in sorted(self.dice):
            samples = [sample for sample in self.samples if value in sample.dice]
            best = min((sample.coverage_of(value) for sample in samples), key=COVERAGES.index)
            rows = [sample.dice[value] for sample in samples if sample.coverage_of(value) == best]
            found[value] = best, float(np.mean(rows, axis=0)[cleanup_column(value, plan)])
        return found

    @property
    def is_partial(self) -> bool:
        """Whether any score is on partial labels, and so is no Dice of its structure."""
        return any(sample.coverage_of(value) != "whole" for sample in self.samples for value in sample.dice)

    def helpful_cleanup(self, one_piece: Collection[int]) -> dict[str, list[int]]:
        """Islands are dropped only from structures that are a single piece in the labels, unless that costs Dice."""
        means = {value: np.mean(rows, axis=0) for value, rows in sorted(self.dice.items())}
        lost = {value: (mean[0] - mean[1]) * len(self.dice[value]) for value, mean in means.items()}
        largest = [value for value in means if value in one_piece and lost[value] <= _MOST_LOST_TO_ISLANDS]
        closing = [
            value
            for value, mean in means.items()
            if len(self.dice[value]) >= _CLOSING_NEEDS_CASES
            and mean[2 + (value in largest)] > mean[int(value in largest)] + _LEAST_CLOSING_GAIN
        ]
        return {"keep_largest": largest, "closing": closing}


class Compared(NamedTuple):
    """A case on its own grid: its (channels, i, j, k) image, and each layer's drawn and predicted class maps."""

    image: np.ndarray
    layers: list[tuple[np.ndarray, np.ndarray]]
    # The label values that nobody drew in this case.
    undrawn: Collection[int]


@dataclass
class Validator:
    """The held-out cases, and by case name the label values that are not drawn there."""

    cases: Sequence[Case]
    uncontoured: Mapping[str, Collection[int]]
    find_gaps: bool = True

    def __call__(self, plan: Plan, predict: Predictor) -> Scores:
        scores = Scores()
        for case in self.cases:
            self.score(case, plan, predict, scores)
        return scores

    def score(self, case: Case, plan: Plan, predict: Predictor, scores: Scores) -> Compared:
        """Segment one case, and add it to `scores`."""
        volume, labels = self.read(case, plan)
        prepared = segmenter.prepare(volume, [plan], any_size=True)
        prediction = segmenter.predict(prepared, [segmenter.Member(plan, predict)])
        drawing, order = drawing_of(labels, self.find_gaps), prepared.grids[0].order
        truths = classes_of(labels, plan, drawing)
        if drawing.coverage == "strokes":
            # Otherwise a mask that covers everything would agree with the strokes.
            spacing = order.spacing(volume.affine).tolist()
            truths = [order.turn_back(with_far_background(order.turn(truth), spacing)) for truth in truths]
        layers = list(zip(truths, prediction.classes, strict=True))
        if scores.example is None:
            shown = np.where(truths[0] == IGNORED, np.uint8(0), truths[0])
            best = int((order.turn(shown) > 0).sum(axis=(1, 2)).argmax())
            image, truth, guess = (order.turn(array)[best].copy() for array in (volume.voxels[0], shown, layers[0][1]))
            scores.example = image, truth, guess
        rows, undrawn = {}, self.uncontoured.get(case.name, ())
        for (drawn, predicted), values in zip(layers, plan.layer_values, strict=True):
            boxes = joint_boxes(drawn, predicted)
            for number, value in enumerate(values, start=1):
                if number in boxes and value not in undrawn:
                    box = grow(boxes[number], [1] * 3, drawn.shape)
                    # Another structure's gaps hide nothing of this one.
                    unknown = drawn == IGNORED if drawing.coverage == "strokes" else drawing.unknown(labels, value)
                    counted = True if unknown is None else ~unknown[box]
                    rows[value] = _dice_row(drawn[box] == number, predicted[box], number, counted)
                    scores.dice[value].append(rows[value])
        scores.samples.append(Sample(prediction.evidence, rows, {value: drawing.coverage_of(value) for value in rows}))
        scores.cases += 1
        return Compared(volume.voxels, layers, undrawn)

    def read(self, case: Case, plan: Plan) -> tuple[Volume, Structures]:
        """The case with its structures under the plan's values."""
        return read_as(case, plan.labels, plan.traits)


def _dice_row(truth: np.ndarray, predicted: np.ndarray, number: int, counted: np.ndarray | bool) -> list[float]:
    guess = predicted == number
    if guess.size > _LARGE_BOX:
        # Closing is not worth its time here.
        return 2 * [dice(truth, mask & counted) or 0.0 for mask in (guess, _rough_main_part(guess))]
    largest = main_part(guess)
    variants = [guess, largest, *(mask | (closed(mask) & (predicted == 0)) for mask in (guess, largest))]
    return [dice(truth, mask & counted) or 0.0 for mask in variants]


def _rough_main_part(mask: np.ndarray) -> np.ndarray:
    """Found among blocks of voxels, since strays all over a long scan would take gigabytes. Near islands stay."""
    side = math.ceil((mask.size / _LARGE_BOX) ** (1 / 3))
    corners = [tuple(slice(start, None, side) for start in starts) for starts in np.ndindex(side, side, side)]
    blocks = np.zeros(mask[corners[0]].shape, bool)
    for corner in corners:
        blocks[whole(mask[corner].shape)] |= mask[corner]
    kept, largest = main_part(blocks), np.empty_like(mask)
    for corner in corners:
        largest[corner] = mask[corner] & kept[whole(mask[corner].shape)]
    return largest
