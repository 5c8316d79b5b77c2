"""Train: learning from the saved labels, and keeping the better model."""

import contextlib
import logging
import time
from functools import partial
from pathlib import Path
from typing import Any

from monailabel.interfaces.tasks.train import TrainTask

from slicewise import __version__
from slicewise.commands.train import configured_trainer
from slicewise.label.datastores import FINAL, FolderStore
from slicewise.label.flattening import Overlaps
from slicewise.label.models import ServedModel
from slicewise.label.naming import in_terms_of
from slicewise.label.review import review
from slicewise.label.sides import Sides
from slicewise.training.publish import work_folder
from slicewise_data import formats
from slicewise_data.core.errors import InputError, NotApplicableError, describe
from slicewise_data.core.files import digest, read_json, stamp, write_json
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Unlabelled

_log = logging.getLogger(__name__)
_DEFAULT_MINUTES = 5.0


class Training(TrainTask):
    """Fine-tunes a trained model, or trains a template, in the process that MONAI Label starts for it."""

    def __init__(self, served: ServedModel) -> None:
        super().__init__(
            "Learn from the labels and the other scans. Only a model that validates as well replaces this one."
        )
        self.served, self.work = served, work_folder(served.home.root)

    def config(self) -> dict[str, Any]:
        """The options that 3D Slicer shows."""
        return {"minutes": _DEFAULT_MINUTES}

    def stats(self) -> dict[str, Any]:
        """Progress as 3D Slicer's bar reads it, where an epoch is a hundredth of the run, and the labels left out."""
        stats: dict[str, Any] = {}
        # Windows also refuses to open a file at the moment when it is replaced.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if left_out := read_json(self.work / "left_out.json"):
                stats["left_out"] = left_out
        with contextlib.suppress(FileNotFoundError, PermissionError):
            progress = read_json(self.work / "progress.json")
            stats.update(epoch=int(100 * progress["progress"]), total_epochs=100, best_metric=progress["best_dice"])
        return stats

    def __call__(self, request: dict[str, Any], datastore: FolderStore) -> dict[str, Any]:
        """Train on the labels that can be trusted, and name the others."""
        self.work.mkdir(parents=True, exist_ok=True, mode=0o700)
        (self.work / "progress.json").unlink(missing_ok=True)
        pairs, left_out = self._pairs(datastore)
        write_json(self.work / "left_out.json", left_out)
        try:
            with self.served.current.in_use():
                self._train(request, pairs, _unlabelled(datastore, self.served), Sides(self.served, datastore))
        finally:
            # Last, since MONAI Label shows only the last lines.
            for image, cause in left_out.items():
                _log.warning("The label of %s is left out: %s", image, cause)
        return self.stats()

    def _train(
        self, request: dict[str, Any], pairs: dict[str, dict[str, str]], unlabelled: list[Unlabelled], sides: Sides
    ) -> None:
        current, held_out = self.served.current, sides.held_out(list(pairs))
        trainer = configured_trainer(current.root, None, self.served.home.root)
        trainer.minutes, trainer.max_epochs = request.get("minutes", _DEFAULT_MINUTES), request.get("max_epochs")
        pairs = {image: pair | {"patient": sides.store.patient_of(image)} for image, pair in pairs.items()}
        trainer.dataset.data = [pair for image, pair in pairs.items() if image not in held_out]
        trainer.validation.data = [pairs[image] for image in held_out]
        if current.is_trained:
            trainer.settings = trainer.settings | {"finetune": str(current.root)}
        job = trainer.job(time.monotonic())
        job.dataset.names, job.dataset.traits = self.served.labels, self.served.traits
        job.dataset.unlabelled = unlabelled
        job.to_beat = current if current.is_trained else None
        try:
            job.run()
        finally:
            sides.record()
        if self.served.current.is_trained:
            # Converting now spares the next request the wait.
            self.served.model()

    def _pairs(self, store: FolderStore) -> tuple[dict[str, dict[str, str]], dict[str, str]]:
        """By scan: the files to learn from, and why a label is left out."""
        pairs, left_out = {}, {}
        nested = sorted(store.nested())
        for image in sorted(store.get_labeled_images()):
            try:
                scan = self.served.scan_for(Path(store.get_image_uri(image)))
                label = self._label_to_learn(store, image, nested)
            except (InputError, NotApplicableError) as error:
                left_out[image] = describe(error)
            else:
                pairs[image] = {"image": str(scan), "label": str(label)}
        for stale in set(self.work.glob("labels/*")) - {Path(pair["label"]) for pair in pairs.values()}:
            stale.unlink()
        return pairs, left_out

    def _label_to_learn(self, store: FolderStore, image: str, nested: list[tuple[str, str]]) -> Path:
        """The scan's label in the model's terms, in a file that is kept while nothing that it depends on changes."""
        served, info = self.served, store.get_label_info(image, FINAL)
        files = stamp([Path(store.get_image_uri(image)), Path(store.get_label_uri(image, FINAL))])
        version = digest(__version__, files, nested, served.labels, served.current.is_trained)
        path = self.work / "labels" / f"{version}.seg.nrrd"
        if path.exists():
            return path
        labels = store.read(image)[1]
        if info.get("checked"):
            labels = Overlaps(nested).restored(labels)
        else:
            reviewed = review(labels, Path(store.get_image_uri(image)), [served], nested)
            if reviewed.swaps:
                raise InputError(f"{'; '.join(reviewed.swaps)}. Correct it, or submit it to keep it as it is")
            # An RTSTRUCT or a SEG was never flattened.
            labels = labels if "taken_over" in info else reviewed.labels
        labels = in_terms_of(served, labels)
        if not labels.names:
            raise InputError("it holds none of this model's structures")
        formats.write_labels(labels, path)
        return path


def _unlabelled(store: FolderStore, served: ServedModel) -> list[Unlabelled]:
    """The scans without a saved label. One on a server is fetched only when there is time to segment it."""

    def read(image: str) -> Volume:
        return formats.read_volume(served.scan_for(Path(store.get_image_uri(image))))

    images = sorted(store.get_unlabeled_images())
    return [Unlabelled(image, (), partial(read, image), store.patient_of(image)) for image in images]
