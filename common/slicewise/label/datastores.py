"""MONAI Label's scans and labels in a folder of image files."""

from pathlib import Path
from typing import Any

from monailabel.datastore.local import LocalDatastore
from monailabel.interfaces.datastore import Datastore

from slicewise_data import formats
from slicewise_data.core.boxes import label_boxes
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import safe_name
from slicewise_data.core.regridding import on_grid_of


def saved_names(datastore: Datastore, image: str) -> dict[int, str]:
    """The structures drawn in a saved label. 3D Slicer numbers them by their place in its list, not by our values."""
    listed = datastore.get_label_info(image, "final").get("label_info") or []
    labels = formats.read_labels(Path(datastore.get_label_uri(image, "final")))
    if labels.names or not listed:
        return labels.names
    present = label_boxes(labels.voxels).keys()
    names = {int(entry.get("idx", place)): entry["name"] for place, entry in enumerate(listed, start=1)}
    if not present <= names.keys():
        # Slicer's idx also counts the segments that it leaves out of the file.
        names = {place: entry["name"] for place, entry in enumerate(listed, start=1)}
    return {value: name for value, name in names.items() if value in present}


class FolderStore(LocalDatastore):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            str(folder), extensions=["*.nii.gz", "*.nii", "*.seg.nrrd", "*.nrrd", "*.mha"], auto_reload=True
        )

    def came_labelled(self, image_id: str) -> bool:
        """Whether the scan had its label before, so that a trained model may have learnt from it."""
        return False

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        """A label that does not fit its scan is refused while the user still has it open."""
        if (
            not (image := self.get_image_uri(image_id))
            or safe_name(label_tag := getattr(label_tag, "value", label_tag)) != label_tag
        ):
            raise InputError("there is no such image, or the tag is no plain name")
        on_grid_of(formats.read_labels(Path(label_filename)), formats.read_volume(Path(image)))
        return super().save_label(image_id, label_filename, label_tag, label_info)
