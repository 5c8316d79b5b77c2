"""Showing a run: a progress bar, TensorBoard curves with overlays, and a file that other programs can poll."""

import math
import time
from pathlib import Path

import numpy as np
from ignite.engine import Events
from torch.utils.tensorboard import SummaryWriter

from slicewise.training.progress_line import ProgressLine
from slicewise.training.selection import WeightSelection
from slicewise.training.validation import Scores
from slicewise_data.core.files import write_json

_CURVE_EVERY = 10
_SECONDS_BETWEEN_UPDATES = 2


class Monitor:
    """Follows a run, and writes its curves and progress.json into `folder`."""

    def __init__(self, selection: WeightSelection, folder: Path) -> None:
        self.trainer, self.plan, self.folder = selection.trainer, selection.plan, folder
        self.best_dice = selection.best_dice
        self._measure = "score"
        self._curves = SummaryWriter(folder / "tensorboard" / time.strftime("%Y%m%d-%H%M%S"))
        self._line, self._updated_at = ProgressLine(self.trainer.progress), -math.inf
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        selection.listeners.append(self._after_validation)

    def close(self) -> None:
        """Remove the bar, and flush the curves."""
        self._line.close()
        self._curves.close()

    def _after_step(self) -> None:
        trainer, now = self.trainer, time.monotonic()
        if trainer.steps % _CURVE_EVERY == 0:
            self._curves.add_scalar("train/loss", trainer.smooth_loss, trainer.steps)
            self._curves.add_scalar("train/learning_rate", trainer.optimizer.param_groups[0]["lr"], trainer.steps)
        self._show()
        if now - self._updated_at > _SECONDS_BETWEEN_UPDATES:
            self._updated_at = now
            self._write_progress()

    def _show(self) -> None:
        status = f"step {self.trainer.steps}, loss {self.trainer.smooth_loss:.3f}"
        status += f", best {self._measure} {self.best_dice:.3f}" if self.best_dice else ""
        self._line.show(self.trainer.progress, status)

    def _after_validation(self, scores: Scores) -> None:
        from slicewise.reports.overlays import outlined, to_grey

        steps, plan = self.trainer.steps, self.plan
        self.best_dice = max(self.best_dice, scores.mean(plan))
        self._measure, curve = (
            ("agreement with the partial labels", "agreement") if scores.is_partial else ("Dice", "dice")
        )
        self._curves.add_scalar(f"validation/mean_{curve}", scores.mean(plan), steps)
        for value, dice in scores.by_label(plan).items():
            self._curves.add_scalar(f"validation_{curve}/{plan.labels[value]}", dice, steps)
        if scores.example:
            # Slices of a scan are turned to the radiological view; a picture is upright already.
            image, *masks = (plane if plan.space == "picture" else plane[::-1, ::-1] for plane in scores.example)
            pair = [outlined(to_grey(image, plan.channels[0].window), mask) for mask in masks]
            self._curves.add_image("validation/drawn_and_predicted", np.hstack(pair), steps, dataformats="HWC")
        self._write_progress()

    def _write_progress(self) -> None:
        trainer = self.trainer
        write_json(
            self.folder / "progress.json",
            {"progress": trainer.progress, "steps": trainer.steps, "best_dice": self.best_dice},
        )
