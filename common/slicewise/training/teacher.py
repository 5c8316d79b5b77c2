"""A half-trained model's own masks for unlabelled scans, kept as cases to learn from where it is confident."""

import logging
import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from slicewise.inference import segmenter
from slicewise.inference.cleanup import clean
from slicewise.inference.confidence import judge
from slicewise.inference.evidence import Witness
from slicewise.inference.plausibility import implausibility
from slicewise.inference.sliding import Predictor, likely_classes
from slicewise.plan.plan import Plan
from slicewise.training.cache import CachedCase, write_entry
from slicewise.transforms.grid import IGNORED
from slicewise_data.core.errors import NotApplicableError, SlicewiseError, describe
from slicewise_data.core.files import digest
from slicewise_data.datasets.case import Unlabelled
from slicewise_data.datasets.fingerprint import scan_digest
from slicewise_data.datasets.remarks import grouped

_log = logging.getLogger(__name__)
# Below these probabilities a voxel is unknown. A model of few cases misses more than it invents.
_SURE_STRUCTURE, _SURE_BACKGROUND = 0.5, 0.95
# A structure is learnt from if it is expected to reach this share of its validation Dice, and at least this Dice.
_CONVINCING, _LEAST_DICE = 0.75, 0.5
# A run has no time to learn from more, and each one takes room on disk.
_MOST_VOLUMES, _MOST_PICTURES = 300, 3000


@dataclass
class Teacher:
    """Labels `scans` into `folder`. `known` holds the `scan_digest` of each labelled scan, whose copies are skipped."""

    scans: Sequence[Unlabelled]
    known: Collection[str | None]
    folder: Path
    # By the scan's place in `scans`: the case that it became, with its `scan_digest`.
    accepted: dict[int, tuple[CachedCase, str | None]] = field(default_factory=dict)
    # The next scan to look at. A second round begins with those that the first had no time for.
    turn: int = 0

    @property
    def cases(self) -> list[CachedCase]:
        """The scans that have a confident mask."""
        return [case for case, _ in self.accepted.values()]

    def label(self, plan: Plan, predict: Predictor, deadline: float) -> None:
        """Go through the scans once, or until `deadline`. `plan` is calibrated for the network behind `predict`."""
        if not self.turn:
            shutil.rmtree(self.folder, ignore_errors=True)
        left_out, looked_at = {}, 0
        for _ in self.scans[: _MOST_PICTURES if plan.space == "picture" else _MOST_VOLUMES]:
            if looked_at and time.monotonic() > deadline:
                break
            number = self.turn % len(self.scans)
            self.accepted.pop(number, None)
            try:
                self.accepted[number] = self._labelled(self.scans[number], plan, predict)
            except (SlicewiseError, OSError) as error:
                left_out[self.scans[number].name] = [f"left out, as {describe(error)}"]
            self.turn, looked_at = self.turn + 1, looked_at + 1
        for sentence in grouped(left_out):
            _log.info(sentence)
        _log.info(
            "Segmented %d of the %d unlabelled scans, and learning from the confident masks of %d.",
            looked_at,
            len(self.scans),
            len(self.accepted),
        )

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to carry on."""
        kept = [(number, case.folder.name, case.unknown, content) for number, (case, content) in self.accepted.items()]
        return {"turn": self.turn, "accepted": kept}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a `snapshot`, as far as its cases are still on this machine."""
        self.turn = snapshot["turn"]
        self.accepted = {
            number: (CachedCase(self.folder / name, tuple(unknown), is_guessed=True), content)
            for number, name, unknown, content in snapshot["accepted"]
            if (self.folder / name / "points.npy").exists()
        }

    def _labelled(self, scan: Unlabelled, plan: Plan, predict: Predictor) -> tuple[CachedCase, str | None]:
        volume = scan.read()
        if (content := scan_digest(volume)) in self.known:
            raise NotApplicableError("it is a copy of a labelled scan")
        prepared = segmenter.prepare(volume, [plan], any_size=False)
        if doubt := implausibility(volume, plan):
            raise NotApplicableError(doubt)
        image, grid = prepared.images[0], prepared.grids[0]
        classes = np.zeros((len(plan.layer_values), *grid.shape), np.uint8)
        is_sure = np.zeros(classes.shape, bool)
        witness = Witness(plan)
        for index, scores in enumerate(segmenter.probabilities(prepared, [segmenter.Member(plan, predict)])):
            by_layer = [scores[channels] for channels in plan.layer_channels]
            witness.see([likely_classes(own) for own in by_layer])
            classes[:, index] = [own.argmax(axis=0) for own in by_layer]
            is_sure[:, index] = list(map(_is_sure, by_layer))
        judgement = judge(witness.evidence(image, np.array(grid.spacing)), plan)
        if judgement.doubt:
            raise NotApplicableError(f"it is unlike the training scans: {judgement.doubt}")
        if judgement.overall is not None and judgement.overall < judgement.acceptable:
            raise NotApplicableError(f"its mask has a confidence of only {judgement.overall:.2f}")
        doubtful = [value for value, dice in judgement.by_value.items() if not _convinces(dice, value, plan)]
        if len(doubtful) == len(plan.labels):
            raise NotApplicableError("no structure in its mask is confident enough")
        for layer, sure, values in zip(classes, is_sure, plan.layer_values, strict=True):
            clean(layer, values, plan)
            numbers = [number for number, value in enumerate(values, 1) if value in doubtful]
            layer[~sure | np.isin(layer, numbers)] = IGNORED
        # A new folder each time, since the last round's arrays may still be mapped.
        folder = self.folder / digest(self.turn, scan.name)
        write_entry(folder, image, list(classes), grid, plan)
        return CachedCase(folder, tuple(plan.class_of[value] for value in doubtful), is_guessed=True), content


def _is_sure(probabilities: np.ndarray) -> np.ndarray:
    return (probabilities[0] >= _SURE_BACKGROUND) | (probabilities[1:].max(axis=0) >= _SURE_STRUCTURE)


def _convinces(expected_dice: float | None, value: int, plan: Plan) -> bool:
    """A structure that was not found convinces no more than a poor one: the teacher may have missed it."""
    usual = plan.experience.structures.get(value) if plan.experience else None
    return bool(usual and expected_dice and expected_dice >= max(_CONVINCING * usual.dice, _LEAST_DICE))
