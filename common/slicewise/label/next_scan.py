"""Next Sample: the scan whose label the model would learn most from."""

import random
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.strategy import Strategy

from slicewise.label.models import ServedModel
from slicewise_data.core.errors import SlicewiseError

_SECONDS_OF_SCORING = 15


class LeastConfident(Strategy):
    """Scores as many new scans as a few seconds allow. Asking again moves on to the next."""

    def __init__(self, models: dict[str, ServedModel]) -> None:
        super().__init__("The unlabelled scan whose mask has the lowest confidence")
        self.models = models
        # By model identity, so that a newly trained model ranks all scans afresh. None for a scan turned down.
        self._confidences: dict[str, dict[str, float | None]] = defaultdict(dict)
        self._offers: dict[str, Counter[str]] = defaultdict(Counter)

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any] | None:
        """The scan's id with its confidence. Scans that the model turns down come after all others."""
        images = datastore.get_unlabeled_images()
        if not images:
            return None
        served = self.models.get(request.get("model", "")) or next(iter(self.models.values()))
        identity = served.model().identity if served.current.is_trained else ""
        offers, confidences = self._offers[identity], self._confidences[identity]
        fewest = min(offers[image] for image in images)
        images = [image for image in images if offers[image] == fewest]
        # The few that there is time to score should not all be of one patient.
        random.shuffle(images)
        if served.current.is_trained:
            _score(served, images, datastore, confidences)

        def rank(image: str) -> tuple[int, float]:
            if image not in confidences:
                return 1, 0.0
            confidence = confidences[image]
            return (2, 0.0) if confidence is None else (0, confidence)

        chosen = min(images, key=rank)
        offers[chosen] += 1
        confidence = confidences.get(chosen)
        return {"id": chosen, "confidence": confidence, "uncertainty": None if confidence is None else 1 - confidence}


def _score(served: ServedModel, images: list[str], datastore: Datastore, confidences: dict[str, float | None]) -> None:
    deadline = time.monotonic() + _SECONDS_OF_SCORING
    for image in images:
        if image in confidences or time.monotonic() > deadline:
            continue
        try:
            confidences[image] = served.segment(Path(datastore.get_image_uri(image))).confidence
        except SlicewiseError:
            confidences[image] = None
