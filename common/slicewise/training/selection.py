"""Validating as training goes, within a share of its time, and keeping the best weights."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from slicewise.inference.torch_runtime import TorchPredictor
from slicewise.training.engine import SliceTrainer
from slicewise.training.evaluator import CaseEvaluator
from slicewise.training.overviews import locates_well
from slicewise.training.validation import Scores

_MOST_VALIDATIONS = 20
# Of a time limit: the share for validations along the way, and for the final one.
_INTERIM_SHARE = 0.03
_FINAL_SHARE = 0.07
_SNAPSHOT_EVERY = 25
# A forward pass takes about this share of a training step.
_FORWARD_SHARE = 0.35
# With a coarse pass, a scan takes about this share of its tiles.
_LOCATED_SHARE = 0.5


class WeightSelection:
    """`tiles_per_case` lets it tell from the first steps how much time the final validation will need."""

    def __init__(self, trainer: SliceTrainer, evaluator: CaseEvaluator, tiles_per_case: int, deadline: float) -> None:
        self.trainer, self.evaluator = trainer, evaluator
        self.plan, self.validator = evaluator.plan, evaluator.validator
        self.tiles_per_case = tiles_per_case * (_LOCATED_SHARE if self.plan.locating else 1)
        self.deadline = deadline
        # `plan` lacks the coarse pass for as long as that loses parts of these training cases' structures.
        self._planned, self._probes = self.plan, trainer.loader.dataset.cases
        self.listeners: list[Callable[[Scores], None]] = []
        self.best_weights: dict[str, Tensor] | None = None
        # None until something has been validated.
        self.best_merit: float | None = None
        self.best_dice, self.lowest_loss = 0.0, math.inf
        self.validated_at, self.validations_without_gain = 0.0, 0
        self._seconds = deadline - time.monotonic()
        self._steps_timed, self._has_stopped, self._seconds_to_check = 0, False, 0.0
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def final(self) -> tuple[dict[str, Tensor], Scores] | None:
        """The weights to keep and their scores; None if training diverged before there were any."""
        trainer = self.trainer
        if not trainer.diverged:
            scores = self.validate(self.deadline)
            # Scores on fewer cases cannot be compared with earlier ones, and the end of a schedule is its best guess.
            is_partial = scores.cases < len(self.validator.cases)
            if is_partial or self.best_merit is None or scores.merit >= self.best_merit:
                return self.weights(), scores
        if self.best_weights is None:
            return None
        trainer.averaged.load_state_dict(self.best_weights)
        return self.best_weights, self.validate(self.deadline)

    def stop_validating(self) -> None:
        """For the rest of the run, which then has all the time but for a last `check_locating`."""
        self._has_stopped, self.trainer.deadline = True, self.deadline - self._seconds_to_check

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to carry on."""
        return {
            "weights": None if self.best_merit is None else self.best_weights,
            "counters": [self.best_merit, self.best_dice, self.validated_at, self.validations_without_gain],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a `snapshot`."""
        self.best_weights = snapshot["weights"]
        self.best_merit, self.best_dice, self.validated_at, self.validations_without_gain = snapshot["counters"]

    def _after_step(self) -> None:
        trainer = self.trainer
        if trainer.should_terminate or self._has_stopped:
            return
        self._steps_timed += 1
        tiles_per_step = trainer.batch_size * trainer.batches_per_step
        per_case = _FORWARD_SHARE * trainer.seconds_for_steps / self._steps_timed * self.tiles_per_case / tiles_per_step
        per_round = per_case * len(self.validator.cases)
        if math.isfinite(self.deadline) and self._steps_timed >= 3:
            reserve = max(min(per_round, _FINAL_SHARE * self._seconds), per_case)
            trainer.deadline = self.deadline - min(reserve, 0.4 * self._seconds)
        interval = max(
            1 / _MOST_VALIDATIONS,
            trainer.epoch_steps / trainer.total_steps,
            per_round / (_INTERIM_SHARE * self._seconds),
        )
        is_due = self.validated_at + interval <= trainer.progress + 1e-9 and trainer.progress <= 1 - interval / 2
        is_lowest = trainer.smooth_loss < self.lowest_loss
        if trainer.processes.from_leader(is_due):
            self.validated_at = trainer.progress
            if trainer.processes.from_leader(trainer.processes.leads and self._has_stalled()):
                trainer.progress = 1.0
                trainer.terminate()
        elif self.best_merit is None and trainer.steps % _SNAPSHOT_EVERY == 0 and is_lowest:
            # Until something is validated, these are what a diverging run falls back on.
            self.lowest_loss, self.best_weights = trainer.smooth_loss, self.weights()

    def _has_stalled(self) -> bool:
        scores = self.validate()
        self.validations_without_gain += 1
        if self.best_merit is None or scores.merit > self.best_merit:
            self.best_merit, self.best_dice = scores.merit, scores.mean(self.plan)
            self.best_weights, self.validations_without_gain = self.weights(), 0
        return self.validations_without_gain >= (self.trainer.settings.patience or math.inf)

    def validate(self, deadline: float = math.inf) -> Scores:
        """Score the present weights on the validation cases, or on as many as `deadline` allows."""
        self.check_locating()
        scores = self.evaluator.validate(self.predictor(), self.trainer.state.epoch, deadline)
        for listener in self.listeners:
            listener(scores)
        return scores

    def check_locating(self) -> None:
        """Give `plan` its coarse pass only if the present weights can be trusted with it."""
        if self._planned.locating:
            began = time.monotonic()
            is_safe = locates_well(self._probes, self._planned, self.predictor())
            self.plan = self.evaluator.plan = self._planned.model_copy(update={} if is_safe else {"locating": None})
            self._seconds_to_check = time.monotonic() - began

    def predictor(self) -> TorchPredictor:
        """Runs the present weights."""
        return TorchPredictor(self.trainer.averaged, self.plan, self.trainer.device, self.trainer.dtype)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the present weights."""
        state = self.trainer.averaged.state_dict()
        return {
            key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, tensor in state.items()
        }
