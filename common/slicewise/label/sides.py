"""Which patients a model learns from, and which judge it: only those that it has never learnt from."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from slicewise.label.datastores import FolderStore
from slicewise.label.likeness import are_alike, signature
from slicewise.label.models import ServedModel
from slicewise.training.publish import work_folder
from slicewise.transforms.grid import ModelGrid
from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import content_digest, digest, read_json, write_json

_VALIDATION_SHARE = 0.2
_NEVER = -1.0


@dataclass
class _Learnt:
    """What a model has learnt from. It outlasts the labels, which may be of several sources in turn."""

    # The weights that this is the record of. Any others were trained elsewhere.
    weights: str = ""
    # When that last happened. Each label that existed by then may have been part of it.
    trained_elsewhere_at: float = _NEVER
    # Digests of their IDs.
    patients: list[str] = field(default_factory=list)
    # The signatures of the prepared scans that training left in its cache.
    scans: list[list[float]] = field(default_factory=list)


class Sides:
    """A model's split of the labelled scans, kept in its work folder. A patient who was learnt from never validates."""

    def __init__(self, served: ServedModel, store: FolderStore) -> None:
        self.served, self.store, self.work = served, store, work_folder(served.home.root)
        self._sides_file, self._learnt_file = self.work / "held_out.json", self.work / "learnt.json"
        # By scan, whether it validates. A model without weights has learnt nothing, whatever the files say.
        self._is_held_out: dict[str, bool] = {}
        self._learnt, self._is_new_model = _Learnt(), False
        if served.current.is_trained:
            self._recall()

    def held_out(self, images: Sequence[str]) -> list[str]:
        """Those of the labelled scans that validate: a fifth of the patients that may, and at least one."""
        patients = {image: self._patient(image) for image in images}
        everyone = list(dict.fromkeys(patients.values()))
        if len(everyone) < 2:
            raise InputError(
                f"training needs saved labels of two patients, and the {len(images)} usable are of {len(everyone)}; "
                "scans with one PatientID, or named like a_scan1 and a_scan2, are of one patient"
            )
        elsewhere = {patients[image] for image in images if self._may_be_learnt_elsewhere(image)}
        here = {self._patient(image) for image, is_held in self._is_held_out.items() if not is_held}
        seen = {*elsewhere, *here, *self._learnt.patients}
        unseen = [patient for patient in everyone if patient not in seen]
        if not unseen:
            raise InputError(
                "submit a label for a scan of a new patient first: the model may have learnt from all the others"
            )
        before = {patients[image] for image in images if self._is_held_out.get(image)}
        wanted = max(1, int(_VALIDATION_SHARE * (len(everyone) - len(elsewhere))), len(before.intersection(unseen)))
        unseen.sort(key=lambda patient: patient not in before)
        judges = unseen[: min(wanted, len(everyone) - 1)]
        self._is_held_out |= {image: patients[image] in judges for image in images}
        self._learnt.patients = sorted({*seen, *everyone}.difference(judges))
        self.record()
        return [image for image in images if self._is_held_out[image]]

    def record(self) -> None:
        """Note the split as that of the present weights. Call it again when training has replaced them."""
        current = self.served.current
        self._learnt.weights = content_digest(current.weights_file) if current.is_trained else ""
        write_json(self._sides_file, self._is_held_out)
        write_json(self._learnt_file, asdict(self._learnt))

    def _recall(self) -> None:
        served = self.served
        if self._sides_file.exists():
            self._is_held_out = read_json(self._sides_file)
        if self._learnt_file.exists():
            self._learnt = _Learnt(**read_json(self._learnt_file))
        self._is_new_model = self._learnt.weights != content_digest(served.current.weights_file)
        if self._is_held_out and not self._learnt_file.exists():
            # Release 0.2.0 kept only the sides, and let labels validate that came with their scans.
            self._learnt.trained_elsewhere_at = 0.0 if served.source.is_trained else _NEVER
        elif self._is_new_model:
            self._learnt.trained_elsewhere_at = served.current.weights_file.stat().st_mtime
        # The next run clears the cache of what it does not use.
        for image in sorted(self.work.glob("cache/*/image.npy")):
            with contextlib.suppress(OSError, ValueError):
                scan = signature(np.load(image, mmap_mode="r")[..., 0])
                if scan not in self._learnt.scans:
                    self._learnt.scans.append(scan)

    def _patient(self, image: str) -> str:
        return digest(self.store.patient_of(image))

    def _may_be_learnt_elsewhere(self, image: str) -> bool:
        if self.store.labelled_since(image) <= self._learnt.trained_elsewhere_at:
            return True
        if not self._learnt.scans or (image in self._is_held_out and not self._is_new_model):
            return False
        plan = self.served.current.plan()
        volume = formats.read_volume(self.served.scan_for(Path(self.store.get_image_uri(image))))
        scan = signature(ModelGrid.of(volume, plan).image(volume, plan)[..., 0])
        return any(are_alike(scan, other) for other in self._learnt.scans)
