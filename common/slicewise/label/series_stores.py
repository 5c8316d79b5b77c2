"""DICOM series as MONAI Label's scans: an export on disk, or a DICOMweb server."""

import functools
import logging
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from slicewise import __version__
from slicewise.label.datastores import FolderStore, saved_names
from slicewise_data import formats
from slicewise_data.core.boxes import label_boxes
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import atomic_path, content_digest, digest, safe_name, stamp
from slicewise_data.core.names import structure_key
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.datasets.inputs import find_inputs
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.dicom.pacs import Pacs
from slicewise_data.dicom.seg_writer import write_seg
from slicewise_data.dicom.series import Series
from slicewise_data.formats.nifti import write_array

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_QUERIES = 60


class SeriesStore(FolderStore, ABC):
    """Series are read by our own reader when first opened; MONAI Label's misplaces tilted ones and downloads tools."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._fetching = folder, threading.RLock()
        super().__init__(folder)

    @abstractmethod
    def _series(self) -> Mapping[str, Any]:
        """What is on offer, by image id."""

    @abstractmethod
    def _fetched(self, image_id: str) -> Series: ...

    def list_images(self) -> list[str]:
        return list(self._series())

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        return sorted(self._series().keys() - set(self.get_labeled_images()))

    def get_image_uri(self, image_id: str) -> str:
        with self._fetching:
            if not super().get_image_uri(image_id) and image_id in self._series():
                volume = self._fetched(image_id).read()
                with atomic_path(self.folder / ".incoming" / "image.nii.gz") as partial:
                    write_array(volume.voxels[0], volume.affine, partial)
                self.add_image(image_id, str(self.folder / ".incoming" / "image.nii.gz"), {})
            return super().get_image_uri(image_id)


class DicomFolderStore(SeriesStore):
    """An export, which is never written to. Its RTSTRUCTs and SEGs count as saved labels until one is corrected."""

    def __init__(self, found: dict[str, Series], folder: Path, names: Collection[str]) -> None:
        self._found = found
        super().__init__(folder)
        wanted = sorted({structure_key(name) for name in names})
        for image_id in filter(self.came_labelled, found):
            try:
                self._take_over_label(image_id, wanted)
            except InputError as error:
                _log.warning("The labels of %s are left out: %s", image_id, error)

    def came_labelled(self, image_id: str) -> bool:
        return image_id in self._found and bool(self._found[image_id].annotations)

    def _take_over_label(self, image_id: str, wanted: list[str]) -> None:
        series, saved = self._found[image_id], self.get_label_info(image_id, "final")
        version = digest(wanted, stamp(annotation.source.path for annotation in series.annotations))
        if saved and saved.get("taken_over", version) == version:
            return
        if (labels := read_labels(series, wanted)).names:
            formats.write_labels(labels, path := self.folder / ".incoming" / "labels.nii.gz")
            listed = [{"name": name, "idx": value} for value, name in labels.names.items()]
            self.save_label(image_id, str(path), "final", {"label_info": listed, "taken_over": version})

    def _series(self) -> dict[str, Series]:
        return self._found

    def _fetched(self, image_id: str) -> Series:
        return self._found[image_id]


class PacsStore(SeriesStore):
    def __init__(self, url: str, folder: Path, modalities: set[str], store: bool, labels: dict[int, str]) -> None:
        self.pacs, self.modalities, self.store, self.labels = Pacs(url), modalities, store, labels
        self._listing = functools.lru_cache(maxsize=1)(self._query)
        super().__init__(folder)

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        label_id = super().save_label(image_id, label_filename, label_tag, label_info)
        if self.store and label_tag == "final":
            with self._fetching:
                series, saved = self._fetched(image_id), Path(self.get_label_uri(image_id, "final"))
                labels = on_grid_of(formats.read_labels(saved), series.read())
                names = saved_names(self, image_id) or self.labels
                names = {value: f"label_{value}" for value in label_boxes(labels.voxels)} | names
                # Each corrected version is a series of its own, and the same one is never sent twice.
                producer = Producer(__version__, content_digest(saved), was_corrected=True)
                write_seg(
                    DerivedMask(series, replace(labels, names=names), producer),
                    seg := self.folder / ".incoming" / "seg.dcm",
                )
                self.pacs.store(seg)
        return label_id

    def _series(self) -> dict[str, SeriesInfo]:
        return self._listing(time.monotonic() // _SECONDS_BETWEEN_QUERIES)

    def _query(self, period: float) -> dict[str, SeriesInfo]:
        return {safe_name(info.uid): info for info in self.pacs.series() if info.modality in self.modalities}

    def _fetched(self, image_id: str) -> Series:
        info, folder = self._series()[image_id], self.folder / ".incoming" / "dicom"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.pacs.fetch(info, len(self.pacs.instance_uids(info)), folder)
        first, *others = find_inputs(folder)
        if others or first.series is None:
            raise first.error or InputError(
                "the series holds several volumes; export it, and give that folder as --studies"
            )
        return first.series
