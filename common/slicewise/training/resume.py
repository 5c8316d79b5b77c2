"""Checkpoints that let the same command carry on after a kill.

Ignite's Checkpoint deletes the old file before it writes the new one, so a kill in between would leave neither.
"""

import logging
import time
from pathlib import Path

import torch
from ignite.engine import Events

from slicewise.training.course import Course
from slicewise_data.core.files import atomic_path

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN = 55
# Saving a small network is so quick that it may as well happen at every epoch.
_SHARE_OF_TIME = 0.005


class Checkpoints:
    """`identity` covers the version, data, plan and settings: the checkpoint of any other run is not taken up."""

    def __init__(self, course: Course, path: Path, identity: str) -> None:
        self.course, self.trainer, self.path, self.identity = course, course.trainer, path, identity
        self._saved_at, self._cost = time.monotonic(), 0.0
        processes = self.trainer.processes
        saved = torch.load(path, "cpu", weights_only=True) if processes.leads and path.exists() else None
        saved = processes.from_leader(saved if saved and saved["identity"] == identity else None)
        if saved:
            self.trainer.restore(saved["trainer"])
            # Once more after the user's handlers, of which one may load starting weights.
            self.trainer.add_event_handler(Events.STARTED, lambda: self.trainer.restore(saved.pop("trainer")))
            course.restore(saved["course"])
            _log.info("Resuming at step %d, %.0f%% through", self.trainer.steps, 100 * self.trainer.progress)
        if processes.leads:
            self.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._save_if_due)

    def discard(self) -> None:
        """Delete the checkpoint of a run that has ended."""
        self.path.unlink(missing_ok=True)

    def _save_if_due(self) -> None:
        trainer, began = self.trainer, time.monotonic()
        waited = began - self._saved_at
        is_cheap = trainer.steps % trainer.epoch_steps == 0 and self._cost < _SHARE_OF_TIME * waited
        if trainer.should_terminate or not (waited > _SECONDS_BETWEEN or is_cheap):
            return
        with atomic_path(self.path) as partial:
            state = {"identity": self.identity, "trainer": trainer.snapshot(), "course": self.course.snapshot()}
            torch.save(state, partial)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - began
