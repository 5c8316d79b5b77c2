"""MONAI Label's scans and labels in a folder of image files."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monailabel.datastore.local import LocalDatastore

from slicewise.label.flattening import nestings
from slicewise.label.models import ServedModel
from slicewise.label.naming import listing, named
from slicewise.label.review import review
from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import safe_name
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import patient_in

# The tag of the labels that are learnt from.
FINAL = "final"
# MONAI Label takes the last of these that fits for a file's suffix.
_PATTERNS = ("*.nii.gz", "*.nii", "*.nrrd", "*.seg.nrrd", "*.mha")


class FolderStore(LocalDatastore):
    """Scans in a folder, with their labels in `labels/final` under it. Submit goes through `save_label`."""

    def __init__(self, folder: Path, models: Sequence[ServedModel], is_watched: bool = True) -> None:
        self.folder, self.models = folder, models
        # By scan, what its last label was refused for.
        self._doubts: dict[str, list[str]] = {}
        super().__init__(str(folder), extensions=_PATTERNS, auto_reload=is_watched)

    def patient_of(self, image_id: str) -> str:
        """What all scans of one patient share."""
        return patient_in(image_id)

    def labelled_since(self, image_id: str) -> float:
        """When the scan's first label was submitted. One that came with the scan has been there since time 0."""
        info = self.get_label_info(image_id, FINAL)
        if not info:
            return math.inf
        was_submitted = "label_info" in info and "taken_over" not in info
        return info.get("labelled_since", info["ts"] if was_submitted else 0.0)

    def nested(self) -> set[tuple[str, str]]:
        """The names of structures that lie within another in the labels saved whole, with that other's."""
        records = (self.get_label_info(image, FINAL) for image in self.get_labeled_images())
        return {(inner, outer) for info in records for inner, outer in info.get("nested", ())}

    def read(self, image_id: str) -> tuple[Volume, Structures]:
        """A scan and, on its grid, its saved label with names."""
        scan = formats.read_volume(Path(self.get_image_uri(image_id)))
        labels = on_grid_of(formats.read_labels(Path(self.get_label_uri(image_id, FINAL))), scan)
        return scan, named(labels, self.get_label_info(image_id, FINAL), self.models)

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Take in a scan that the user uploads. Its id becomes a file name."""
        if image_id != Path(image_id).name:
            raise InputError("an image's name cannot hold a folder")
        return super().add_image(image_id, image_filename, image_info)

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        """Save a label. One that does not fit its scan or the model is refused while the user still has it open."""
        label_tag = getattr(label_tag, "value", label_tag)
        image = self.get_image_uri(image_id)
        if not image or safe_name(label_tag) != label_tag:
            raise InputError("there is no such image, or the tag is no plain name")
        scan = formats.read_volume(Path(image))
        labels = on_grid_of(formats.read_labels(Path(label_filename)), scan)
        if label_tag != FINAL:
            return super().save_label(image_id, label_filename, label_tag, label_info)

        labels = named(labels, label_info, self.models, may_be_from_run=True)
        reviewed = review(labels, Path(image), self.models, self.nested())
        self._raise_new_doubts(image_id, [*self._strangers(labels), *reviewed.swaps])
        info = label_info | {
            "checked": reviewed.was_checked,
            "labelled_since": min(self.labelled_since(image_id), time.time()),
            # What was only inferred is no evidence for the next label.
            "nested": nestings(labels),
        }
        # A client may send back the record that it was given.
        info.pop("taken_over", None)
        if reviewed.labels is not labels:
            self._save_whole(image_id, reviewed.labels, info)
        else:
            self._save(image_id, Path(label_filename), info | _naming(labels))
        return image_id

    def _strangers(self, labels: Structures) -> list[str]:
        known = {name for served in self.models for name in served.values_of(labels.names.values())}
        return [
            f"the model has no structure {name}, and will not learn it"
            for name in labels.names.values()
            if name not in known
        ]

    def _raise_new_doubts(self, image_id: str, doubts: list[str]) -> None:
        """It may be the model that is wrong, so the user has the last word."""
        if doubts and self._doubts.get(image_id) != doubts:
            self._doubts[image_id] = doubts
            raise InputError(
                f"the label of {image_id} was not saved: {'; '.join(doubts)}. "
                "Correct the names, or submit it again to keep it as it is"
            )
        self._doubts.pop(image_id, None)

    def _save_whole(self, image_id: str, labels: Structures, info: dict[str, Any]) -> None:
        with TemporaryDirectory() as folder:
            path = Path(folder) / "label.seg.nrrd"
            formats.write_labels(labels, path)
            self._save(image_id, path, info | _naming(labels))

    def _save(self, image_id: str, path: Path, info: dict[str, Any]) -> None:
        old_name = self.get_label_info(image_id, FINAL).get("name")
        replaced = self.folder / "labels" / FINAL / old_name if old_name else None
        if replaced and replaced.is_symlink():
            # MONAI Label would write through it, into the data set that it points to.
            replaced.unlink()
        super().save_label(image_id, str(path), FINAL, info)
        # A label in another format would lie beside the new one, and be taken for it by other programs.
        if replaced and replaced.name != self.get_label_info(image_id, FINAL).get("name", old_name):
            replaced.unlink(missing_ok=True)

    def _list_files(self, path: str, patterns: Sequence[str]) -> dict[str, str]:
        """A segmentation among the scans is no scan, and nor is a hidden file, such as macOS leaves beside each."""
        are_scans = Path(path) == self.folder
        files = super()._list_files(path, patterns)
        return {
            name: file
            for name, file in files.items()
            if not name.startswith(".") and not (are_scans and name.endswith(".seg.nrrd"))
        }


def _naming(labels: Structures) -> dict[str, Any]:
    return {"label_info": listing(labels), "idx_is_value": True}
