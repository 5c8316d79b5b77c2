"""What a run learns from as it goes: the labelled cases, then also its own masks, and last the validation cases."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ignite.engine import Events
from torch import Tensor, distributed

from slicewise.training.cache import CachedCase
from slicewise.training.calibration import calibrated
from slicewise.training.sampling import HANDFUL
from slicewise.training.selection import WeightSelection
from slicewise.training.teacher import Teacher
from slicewise.training.validation import Scores

_log = logging.getLogger(__name__)
# The shares of the run at which the unlabelled scans join, and at which they are judged.
_TEACHING_AT, _TRIAL_AT = 0.3, 0.6
# A handful of cases is learnt early, and then the validation cases have the most to add.
_EARLY_TURN, _LATE_TURN = 0.5, 0.75
# Of the run's time, for each round of masks and each validation.
_LABELLING_SHARE, _VALIDATION_SHARE = 0.08, 0.08
# Each labelled case is drawn often enough for all of them to give this share of the patches.
_LEAST_LABELLED_SHARE = 1 / 3
_CATCHING_UP = 2

type Weights = dict[str, Tensor]


@dataclass
class Outcome:
    """The weights to keep, their validation, and what they have learnt from besides the training cases."""

    weights: Weights
    scores: Scores
    # The share of the run at which the validation cases were scored and then learnt from, if they were.
    joined_at: float | None = None
    # The `scan_digest` of each unlabelled scan.
    guessed: list[str | None] = field(default_factory=list)
    # The validation score before and after learning from the unlabelled scans.
    trial: tuple[float, float] | None = None


class Course:
    """Changes the trainer's cases at fixed points. With no `teacher` and no `reserve`, it leaves the run alone.

    `reserve` is the validation cases, if they are to be learnt from once they have been scored for the last time.
    `one_piece` lists the label values whose islands may be dropped.
    """

    def __init__(
        self,
        selection: WeightSelection,
        labelled: Sequence[CachedCase],
        reserve: Sequence[CachedCase],
        teacher: Teacher | None,
        one_piece: Collection[int],
    ) -> None:
        self.selection, self.trainer = selection, selection.trainer
        self.labelled, self.reserve, self.teacher, self.one_piece = labelled, reserve, teacher, one_piece
        self._turn_at = _TRIAL_AT if teacher else _EARLY_TURN if len(labelled) <= HANDFUL else _LATE_TURN
        self._seconds = selection.deadline - time.monotonic()
        self._has_taught, self._has_turned = teacher is None, not (teacher or reserve)
        # The weights of the last validation here, and its score for each case.
        self._weights: Weights | None = None
        self._case_scores: list[float] = []
        self._scores: Scores | None = None
        self._joined_at: float | None = None
        self._trial: tuple[float, float] | None = None
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def final(self) -> Outcome | None:
        """None if training diverged before there were any weights to keep."""
        guessed = [content for _, content in self.teacher.accepted.values()] if self.teacher else []
        if self._joined_at is None or self._weights is None:
            found = self.selection.final()
            return Outcome(*found, guessed=guessed, trial=self._trial) if found else None
        weights = self._weights if self.trainer.diverged else self.selection.weights()
        if self._scores is None:
            # The run was resumed after its last validation.
            self.trainer.averaged.load_state_dict(self._weights)
            self._scores = self.selection.validate(self.selection.deadline)
        # The scores are of earlier weights, but the coarse pass has to suit those that are kept.
        self.trainer.averaged.load_state_dict(weights)
        self.selection.check_locating()
        return Outcome(weights, self._scores, self._joined_at, guessed, self._trial)

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to carry on."""
        return {
            "selection": self.selection.snapshot(),
            "weights": self._weights,
            "counters": [self._has_taught, self._has_turned, self._case_scores, self._joined_at, self._trial],
            "teacher": self.teacher and self.teacher.snapshot(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a `snapshot`."""
        self.selection.restore(snapshot["selection"])
        self._weights = snapshot["weights"]
        self._has_taught, self._has_turned, self._case_scores, self._joined_at, self._trial = snapshot["counters"]
        if self.teacher:
            self.teacher.restore(snapshot["teacher"])
        if self.teacher or self.reserve:
            self._choose_cases()

    def _after_step(self) -> None:
        trainer = self.trainer
        if trainer.should_terminate or self._has_turned:
            return
        if trainer.progress < (self._turn_at if self._has_taught else _TEACHING_AT):
            return
        had_taught = self._has_taught
        if trainer.processes.leads and had_taught:
            self._turn()
        elif trainer.processes.leads:
            self._validate()
            self._label()
        self._has_taught, self._has_turned = True, had_taught
        if trainer.processes.count > 1:
            self.restore(trainer.processes.from_leader(self.snapshot()))
            # The first process may have gone back to earlier weights.
            for tensor in trainer.network.state_dict().values():
                distributed.broadcast(tensor, 0)
        self._choose_cases()
        trainer.restart_batches()

    def _turn(self) -> None:
        """Keep the unlabelled scans only if they have helped, and let the validation cases join."""
        teachers_weights, before = self._weights, self._case_scores
        self._validate()
        if self.teacher and self.teacher.accepted and teachers_weights:
            count = min(len(before), len(self._case_scores))
            self._trial = float(np.mean(before[:count])), float(np.mean(self._case_scores[:count]))
            if self._trial[1] > self._trial[0]:
                _log.info("With the unlabelled scans, validation rose from %.3f to %.3f.", *self._trial)
                self._label()
            else:
                _log.info("With the unlabelled scans, validation went from %.3f to %.3f; dropped them.", *self._trial)
                self._go_back(teachers_weights)
        if self.reserve:
            self._joined_at = self.trainer.progress
            _log.info("The validation cases have been scored, and are learnt from for the rest of the run.")

    def _go_back(self, weights: Weights) -> None:
        assert self.teacher is not None
        self.teacher.accepted.clear()
        for network in (self.trainer.network, self.trainer.averaged):
            network.load_state_dict(weights)
        self.selection.best_weights = self.selection.best_merit = None
        self._validate()

    def _validate(self) -> None:
        self._scores = self.selection.validate(time.monotonic() + _VALIDATION_SHARE * self._seconds)
        self._weights, self._case_scores = self.selection.weights(), self._scores.by_case(self.selection.plan)

    def _label(self) -> None:
        assert self.teacher is not None and self._scores is not None
        scores = self._scores
        plan = calibrated(self.selection.plan.model_copy(update=scores.helpful_cleanup(self.one_piece)), scores.samples)
        self.teacher.label(plan, self.selection.predictor(), time.monotonic() + _LABELLING_SHARE * self._seconds)

    def _choose_cases(self) -> None:
        labelled, guessed = list(self.labelled), self.teacher.cases if self.teacher else []
        if self._joined_at is not None:
            labelled += _CATCHING_UP * list(self.reserve)
            self.selection.stop_validating()
        repeats = math.ceil(len(guessed) / len(labelled) * _LEAST_LABELLED_SHARE / (1 - _LEAST_LABELLED_SHARE))
        self.trainer.loader.dataset.use(max(repeats, 1) * labelled + guessed)
