"""Whole-volume Dice on held-out cases, by the same path as inference, and the choice of clean-up."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from slicewise.inference import segmenter
from slicewise.inference.cleanup import closed, largest_piece
from slicewise.inference.sliding import Predictor
from slicewise.metrics.scores import dice
from slicewise.plan.plan import Plan
from slicewise.training.cache import classes_of
from slicewise.transforms.grid import IGNORED
from slicewise_data.core.boxes import grow, joint_boxes
from slicewise_data.datasets import Case
from slicewise_data.datasets.survey import read_as

# Closing changes every mask, so it must earn more than noise. Dropping islands changes only those that have any.
_LEAST_CLOSING_GAIN = 0.003
_CLOSING_NEEDS_CASES = 3


@dataclass
class Scores:
    # By label value, a row per case: Dice as predicted, with only the largest piece, closed, and with both.
    dice: dict[int, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    cases: int = 0
    # The first case's image, drawn classes and predicted classes, for an overlay.
    example: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def by_label(self, plan: Plan) -> dict[int, float]:
        return {
            value: float(np.mean(rows, axis=0)[(value in plan.keep_largest) + 2 * (value in plan.closing)])
            for value, rows in sorted(self.dice.items())
        }

    def mean(self, plan: Plan) -> float:
        return float(np.mean(list(self.by_label(plan).values()) or [0.0]))

    def helpful_cleanup(self, one_piece: Collection[int]) -> dict[str, list[int]]:
        """Islands are dropped only from structures that are a single piece in the labels."""
        means = {value: np.mean(rows, axis=0) for value, rows in sorted(self.dice.items())}
        largest = [value for value, mean in means.items() if value in one_piece and mean[1] > mean[0]]
        closing = [
            value
            for value, mean in means.items()
            if len(self.dice[value]) >= _CLOSING_NEEDS_CASES
            and mean[2 + (value in largest)] > mean[int(value in largest)] + _LEAST_CLOSING_GAIN
        ]
        return {"keep_largest": largest, "closing": closing}


@dataclass
class Validator:
    cases: Sequence[Case]
    uncontoured: Mapping[str, Collection[int]]

    def __call__(self, plan: Plan, predict: Predictor, deadline: float = np.inf) -> Scores:
        """Score the cases in order. After the first, stop when another would overrun `deadline`."""
        scores, slowest = Scores(), 0.0
        for case in self.cases:
            if (began := time.monotonic()) + slowest > deadline and scores.cases:
                break
            volume, labels = read_as(case, plan.labels)
            prepared = segmenter.prepare(volume, [plan], any_size=True)
            predicted = segmenter.best_classes(prepared, [segmenter.Member(plan, predict)])
            drawn = classes_of(labels, plan)
            if scores.example is None:
                turn = prepared.grids[0].order.turn
                best = int((turn(drawn) > 0).sum(axis=(1, 2)).argmax())
                image, truth, guess = (turn(array)[best].copy() for array in (volume.voxels[0], drawn, predicted))
                scores.example = image, truth, guess
            boxes = joint_boxes(drawn, predicted)
            for value, number in plan.class_of.items():
                if number in boxes and value not in self.uncontoured.get(case.name, ()):
                    box = grow(boxes[number], [1] * 3, drawn.shape)
                    scores.dice[value].append(_dice_row(drawn[box], predicted[box], number))
            scores.cases += 1
            slowest = max(slowest, time.monotonic() - began)
        return scores


def _dice_row(drawn: np.ndarray, predicted: np.ndarray, number: int) -> list[float]:
    truth, guess, counted = drawn == number, predicted == number, drawn != IGNORED
    largest = largest_piece(guess)
    variants = [guess, largest, *(mask | (closed(mask) & (predicted == 0)) for mask in (guess, largest))]
    return [dice(truth, mask & counted) or 0.0 for mask in variants]
