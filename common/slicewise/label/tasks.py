"""Inference, training and the choice of the next scan, as MONAI Label tasks."""

import contextlib
import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from slicewise.commands.train import configured_trainer
from slicewise.inference.model import Model, as_volume
from slicewise.label.datastores import saved_names
from slicewise.label.models import ServedModel
from slicewise.training.publish import work_folder
from slicewise_data.core.anatomy import colour_of
from slicewise_data.core.errors import InputError, SlicewiseError
from slicewise_data.core.files import read_json, write_json
from slicewise_data.core.text import name_key
from slicewise_data.formats import suffix_of

_MASK_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".seg.nrrd", ".mha")
_DEFAULT_MINUTES = 5.0
_VALIDATION_SHARE = 0.2
_SECONDS_OF_SCORING = 15


class Inference(InferTask):
    def __init__(self, served: ServedModel) -> None:
        labels = {name: value for value, name in sorted(served.labels.items())}
        super().__init__(InferType.SEGMENTATION, labels, 3, f"slicewise: {', '.join(labels)}")
        self.served = served

    def info(self) -> dict[str, Any]:
        return super().info() | {"label_colors": {name: colour_of(value) for value, name in self.served.labels.items()}}

    def is_valid(self) -> bool:
        return self.served.current.is_trained

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        image, began = Path(request["image"]), time.monotonic()
        suffix = request.get("result_extension") or suffix_of(image)
        if not image.is_file() or suffix not in _MASK_SUFFIXES:
            raise InputError(f"there is no such image, or the mask's format is none of {', '.join(_MASK_SUFFIXES)}")
        mask = self.served.model().segment(image)
        # MONAI Label deletes the file once it has been sent.
        with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
            mask.save(file.name)
        return file.name, {"label_names": self.labels, "latencies": {"total": round(time.monotonic() - began, 3)}}


class Training(TrainTask):
    def __init__(self, served: ServedModel) -> None:
        super().__init__("Learn from the saved labels. The model is replaced only by one that validates as well.")
        self.served, self.work = served, work_folder(served.home.root)

    def config(self) -> dict[str, Any]:
        return {"minutes": _DEFAULT_MINUTES}

    def stats(self) -> dict[str, Any]:
        """In the terms that 3D Slicer's progress bar reads; an epoch is a hundredth of the run."""
        with contextlib.suppress(FileNotFoundError):
            progress = read_json(self.work / "progress.json")
            return {"epoch": int(100 * progress["progress"]), "total_epochs": 100, "best_metric": progress["best_dice"]}
        return {}

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        pairs, current = self._pairs(datastore), self.served.current
        if len(pairs) < 2:
            raise InputError(f"training needs two saved labels, and there are {len(pairs)}")
        seen = set(filter(datastore.came_labelled, pairs)) if current.is_trained else set()
        held_out = self._held_out(list(pairs), seen)
        (self.work / "progress.json").unlink(missing_ok=True)
        trainer = configured_trainer(current.root, None, self.served.home.root)
        trainer.minutes, trainer.max_epochs = request.get("minutes", _DEFAULT_MINUTES), request.get("max_epochs")
        trainer.dataset.data = [pair for image, pair in pairs.items() if image not in held_out]
        trainer.validation.data = [pairs[image] for image in held_out]
        trainer.settings = trainer.settings | ({"finetune": str(current.root)} if current.is_trained else {})
        job = trainer.job(time.monotonic())
        job.dataset.names, job.to_beat = self.served.labels, current if current.is_trained else None
        job.run()
        # Converting now spares the next request the wait.
        self.served.model()
        return self.stats()

    def _pairs(self, datastore: Datastore) -> dict[str, dict[str, Any]]:
        known, pairs = {name_key(name) for name in self.served.labels.values()}, {}
        for image in sorted(datastore.get_labeled_images()):
            label = datastore.get_label_uri(image, "final")
            names = saved_names(datastore, image)
            own = {value: name for value, name in names.items() if name_key(name) in known}
            # With several models on one store, a label may hold only another model's structures.
            if own or not names:
                pairs[image] = {"image": datastore.get_image_uri(image), "label": label, "names": own}
        return pairs

    def _held_out(self, images: list[str], seen: set[str]) -> list[str]:
        """A scan stays on its side for good, so that the old model has never learnt from what both are judged on."""
        path = self.work / "held_out.json"
        sides: dict[str, bool] = dict.fromkeys(seen, False) | (read_json(path) if path.exists() else {})
        wanted = max(1, int(_VALIDATION_SHARE * (len(images) - len(seen))))
        for image in (image for image in images if image not in sides):
            sides[image] = sum(sides.get(other, False) for other in images) < wanted
        if len(seen) == len(images) and not any(sides[image] for image in images):
            raise InputError("submit a label for a new scan first: the model may have learnt from all the others")
        if len({sides[image] for image in images}) == 1:
            sides[images[0]] = not sides[images[0]]
        write_json(path, sides)
        return [image for image in images if sides[image]]


class MostUncertain(Strategy):
    """Scores as many new scans as a few seconds allow. Asking again moves on to the next."""

    def __init__(self, models: dict[str, ServedModel]) -> None:
        super().__init__("The unlabelled scan that the model is least sure of")
        self.models = models
        self._scores: dict[tuple[str, str], float] = {}
        self._offers: dict[str, Counter[str]] = defaultdict(Counter)

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any] | None:
        images = sorted(datastore.get_unlabeled_images())
        if not images:
            return None
        served = self.models.get(request.get("model", "")) or next(iter(self.models.values()))
        model = served.model() if served.current.is_trained else None
        # A newly trained model ranks all scans afresh.
        offers = self._offers[model.identity if model else ""]
        fewest = min(offers[image] for image in images)
        images = [image for image in images if offers[image] == fewest]
        scores = self._score(model, images, datastore) if model else {}
        chosen = max(scores, key=scores.__getitem__) if scores else random.choice(images)
        offers[chosen] += 1
        return {"id": chosen, "uncertainty": scores.get(chosen)}

    def _score(self, model: Model, images: list[str], datastore: Datastore) -> dict[str, float]:
        deadline = time.monotonic() + _SECONDS_OF_SCORING
        for image in images:
            if (model.identity, image) not in self._scores and time.monotonic() < deadline:
                try:
                    self._scores[model.identity, image] = uncertainty(model, Path(datastore.get_image_uri(image)))
                except SlicewiseError:
                    self._scores[model.identity, image] = -1.0
        return {image: self._scores[key] for image in images if (key := (model.identity, image)) in self._scores}


def uncertainty(model: Model, scan: Path) -> float:
    """The mean doubt, from 0 to 1, over voxels that may be a structure. Finding nothing counts as full doubt."""
    doubt, voxels = 0.0, 0
    for scores in model.probabilities(model.prepare(as_volume(scan))):
        runner_up, best = np.sort(scores[:, scores[0] < 0.9], axis=0)[-2:]
        doubt, voxels = doubt + float((1 - best + runner_up).sum()), voxels + len(best)
    return doubt / voxels if voxels else 1.0
