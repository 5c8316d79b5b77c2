"""DICOM series as MONAI Label's scans: an export on disk, or a DICOMweb server."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from slicewise import __version__
from slicewise.label.datastores import FINAL, FolderStore
from slicewise.label.flattening import nestings
from slicewise.label.likeness import is_same_scan
from slicewise.label.models import ServedModel
from slicewise.label.pacs_labels import PatientOnServer, by_patient
from slicewise_data import formats
from slicewise_data.core.errors import InputError, SlicewiseError
from slicewise_data.core.files import content_digest, digest, read_json, safe_name, stamp, write_json
from slicewise_data.core.names import structure_key
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.datasets.inputs import Input, find_inputs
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
    """Series are read by our own reader when first opened; MONAI Label's misplaces tilted ones and downloads tools.

    All sources keep their copies and labels in one folder, and each sees only those of the scans that it holds.
    So labels follow an export that is moved, and never reach an unrelated one that takes its place.
    """

    def __init__(self, source: str, folder: Path, models: Sequence[ServedModel]) -> None:
        self._source, self._fetching = digest(source), threading.RLock()
        super().__init__(folder, models, is_watched=False)

    @abstractmethod
    def _offered(self) -> Mapping[str, Input]:
        """The source's series, by image id."""

    @abstractmethod
    def _opened(self, item: Input) -> AbstractContextManager[Series]:
        """The series, whose files can be read within the block."""

    def list_images(self) -> list[str]:
        """The source's series, and the scans that were uploaded while it was served."""
        uploaded = filter(self._was_uploaded, super().list_images())
        return list(dict.fromkeys([*self._offered(), *uploaded]))

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        """The source's scans that have a saved label."""
        return [image for image in self.list_images() if self.get_label_info(image, FINAL)]

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        """The source's scans that have none."""
        return [image for image in self.list_images() if not self.get_label_info(image, FINAL)]

    def datalist(self, full_path: bool = True) -> list[dict[str, str]]:
        """The source's labelled scans as pairs of paths."""
        images = self.get_labeled_images()
        return [{"image": self.get_image_uri(image), "label": self.get_label_uri(image, FINAL)} for image in images]

    def json(self) -> dict[str, Any]:
        """The store's records of the source's scans."""
        content, own = super().json(), set(self.list_images())
        return content | {"objects": {image: entry for image, entry in content["objects"].items() if image in own}}

    def series_of(self, image_id: str) -> Input | None:
        """The series that a scan is a copy of; None for one that was uploaded."""
        return self._offered().get(image_id)

    def patient_of(self, image_id: str) -> str:
        """The PatientID. Where an anonymiser has emptied it, the study stands for the patient."""
        item = self._offered().get(image_id)
        if item is None or item.info is None:
            return super().patient_of(image_id)
        return item.info.patient_id or item.info.study_uid or item.info.uid

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Take in a scan that the user uploads, for this source alone."""
        is_taken = image_id in self._offered() or self.get_image_info(image_id)
        if is_taken and not self._was_uploaded(image_id):
            raise InputError(f"another scan is called {image_id}; rename this one")
        return super().add_image(image_id, image_filename, image_info | {"uploaded_to": self._source})

    def get_image_uri(self, image_id: str) -> str:
        """The path of the scan's copy, which is made when it is first asked for."""
        with self._fetching:
            if image_id not in self._offered() and not self._was_uploaded(image_id):
                return ""
            if not super().get_image_uri(image_id):
                item = self._offered()[image_id]
                with self._opened(item) as series:
                    self._copy(image_id, series)
            return super().get_image_uri(image_id)

    def _copy(self, image_id: str, series: Series) -> None:
        with TemporaryDirectory() as folder:
            volume, path = series.read(), Path(folder) / "image.nii.gz"
            write_array(volume.voxels[0], volume.affine, path)
            super().add_image(image_id, str(path), {"is_copy_of": {self._offered()[image_id].stamp(): True}})

    def _wanted_structures(self) -> list[str]:
        names = [name for served in self.models for name in served.labels.values()]
        aliases = [alias for served in self.models for traits in served.traits.values() for alias in traits.aliases]
        return sorted({structure_key(name) for name in (*names, *aliases)})

    def _take_over(self, image_id: str, series: Series | None, version: str) -> None:
        """Make the series' RTSTRUCTs and SEGs its saved label, unless the user has submitted one. None has none."""
        saved = self.get_label_info(image_id, FINAL)
        if saved and saved.get("taken_over", version) == version:
            return
        if saved:
            self.remove_label(image_id, FINAL)
        if series is None:
            return
        labels = read_labels(series, self._wanted_structures())
        if labels.names:
            if not super().get_image_uri(image_id):
                self._copy(image_id, series)
            self._save_whole(image_id, labels, {"taken_over": version, "nested": nestings(labels)})

    def _was_uploaded(self, image_id: str) -> bool:
        return self.get_image_info(image_id).get("uploaded_to") == self._source

    def _by_image_id(self, items: Sequence[Input]) -> dict[str, Input]:
        """Anonymisers reuse UIDs, so a series whose UID is taken by another source's scan gets a number after it."""
        offered: dict[str, Input] = {}
        for item in items:
            image_id, number = item.key, 1
            while image_id in offered or self._holds_another_scan(image_id, item):
                number += 1
                image_id = f"{item.key}_{number}"
            offered[image_id] = item
        return offered

    def _holds_another_scan(self, image_id: str, item: Input) -> bool:
        stored = self.get_image_info(image_id)
        if not stored:
            return False
        verdicts, version = stored.get("is_copy_of", {}), item.stamp()
        if version not in verdicts:
            try:
                with self._opened(item) as series:
                    verdicts[version] = is_same_scan(formats.read_volume(Path(stored["path"])), series.read())
            except SlicewiseError as error:
                # Its label is not given up for a fault that may pass.
                _log.warning("%s could not be compared with its copy: %s", image_id, error)
                return False
            self.update_image_info(image_id, {"is_copy_of": verdicts})
        return not verdicts[version]


class DicomFolderStore(SeriesStore):
    """An export, which is never written to. Its RTSTRUCTs and SEGs count as saved labels until one is corrected."""

    def __init__(self, export: Path, items: Sequence[Input], folder: Path, models: Sequence[ServedModel]) -> None:
        super().__init__(str(export), folder, models)
        self._items = self._by_image_id(items)
        self._came_labelled = _labelled(self._items)
        wanted = self._wanted_structures()
        for image_id, item in self._items.items():
            try:
                with self._opened(item) as series:
                    self._take_over_label(image_id, series, wanted)
            except InputError as error:
                _log.warning("The labels of %s are left out: %s", image_id, item.scrub(str(error)))

    def labelled_since(self, image_id: str) -> float:
        """Time 0 for a series with an RTSTRUCT or a SEG, even after its label was corrected."""
        return 0.0 if image_id in self._came_labelled else super().labelled_since(image_id)

    def _take_over_label(self, image_id: str, series: Series, wanted: list[str]) -> None:
        files = stamp(annotation.source.path for annotation in series.annotations)
        version = digest(__version__, "in layers", wanted, files, image_id in self._came_labelled)
        self._take_over(image_id, series if image_id in self._came_labelled else None, version)

    def _offered(self) -> dict[str, Input]:
        return self._items

    def _opened(self, item: Input) -> AbstractContextManager[Series]:
        assert item.series is not None
        return nullcontext(item.series)


class PacsStore(SeriesStore):
    """A DICOMweb server, whose RTSTRUCTs and SEGs count as saved labels. With `store`, new ones go to it as SEG."""

    def __init__(
        self, url: str, is_shown: Callable[[SeriesInfo], bool], store: bool, folder: Path, models: Sequence[ServedModel]
    ) -> None:
        self.pacs, self.is_shown, self.store = Pacs(url), is_shown, store
        self._items: dict[str, Input] = {}
        self._next_query = 0.0
        # By patient: the series that they had when this process last read their labels.
        self._seen: dict[str, set[SeriesInfo]] = {}
        super().__init__(url.rstrip("/"), folder, models)

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        """Save the label here first, so that it outlasts a server that is down."""
        label_id = super().save_label(image_id, label_filename, label_tag, label_info)
        item = self._offered().get(image_id)
        if self.store and label_tag == FINAL and item:
            labels = self._with_traits(self.read(image_id)[1])
            # Each corrected version is a series of its own, and the same one is never sent twice.
            version = digest(content_digest(Path(self.get_label_uri(image_id, FINAL))), labels.names)
            with self._opened(item) as series, TemporaryDirectory() as folder:
                seg = Path(folder) / "seg.dcm"
                write_seg(DerivedMask(series, labels, Producer(__version__, version, was_corrected=True)), seg)
                self.pacs.store(seg)
        return label_id

    def _with_traits(self, labels: Structures) -> Structures:
        """With the models' colours and types, where the label has none of its own."""
        if not labels.names:
            return replace(labels, names=self.models[0].labels)
        traits = dict(labels.traits)
        for served in self.models:
            for name, value in served.values_of(labels.names.values()).items():
                given, known = traits.get(labels.value_of(name), Traits()), served.traits.get(value, Traits())
                colour = given.colour or served.colours[served.labels[value]]
                traits[labels.value_of(name)] = Traits(colour=colour, type=given.type or known.type)
        return replace(labels, traits=traits)

    def _offered(self) -> dict[str, Input]:
        with self._fetching:
            if time.monotonic() >= self._next_query:
                listed = self.pacs.series()
                # Reading labels asks what is offered, however long it takes.
                self._items, self._next_query = self._query(listed), math.inf
                try:
                    self._read_new_labels(listed)
                finally:
                    self._next_query = time.monotonic() + _SECONDS_BETWEEN_QUERIES
            return self._items

    def _read_new_labels(self, listed: list[SeriesInfo]) -> None:
        image_ids = {item.info: image_id for image_id, item in self._items.items() if item.info}
        for name, patient in by_patient(self.pacs, listed).items():
            own = {info: image_ids[info] for info in patient.series if info in image_ids}
            if own and self._seen.get(name) != set(patient.series):
                try:
                    self._read_labels_of(patient, own, self.folder / ".labels-read" / digest(self._source, name))
                    self._seen[name] = set(patient.series)
                except InputError as error:
                    _log.warning("The labels of %s could not be fetched: %s", ", ".join(own.values()), error)

    def _read_labels_of(self, patient: PatientOnServer, image_ids: dict[SeriesInfo, str], note: Path) -> None:
        """`note` spares the next start, and each training process, from fetching the same labels again."""
        uids = sorted(uid for instances in patient.annotation_uids.values() for uid in instances)
        version = digest(__version__, self._wanted_structures(), uids, sorted(image_ids.values()))
        with suppress(FileNotFoundError, InputError):
            if read_json(note) == version:
                return
        saved = {info: self.get_label_info(image_id, FINAL) for info, image_id in image_ids.items()}
        wanted = [info for info, label in saved.items() if not label or "taken_over" in label]
        with patient.labelled(wanted, self.folder) as labelled:
            for info in wanted:
                try:
                    self._take_over(image_ids[info], labelled[info].series if info in labelled else None, version)
                except InputError as error:
                    _log.warning("The labels of %s are left out: %s", image_ids[info], info.scrub(str(error)))
        if uids or note.exists():
            write_json(note, version)

    def _query(self, listed: list[SeriesInfo]) -> dict[str, Input]:
        items = []
        for info in listed:
            if self.is_shown(info):
                version = digest(self._source, info.study_uid, info.patient_id)
                items.append(Input(info.uid, safe_name(info.uid), "the server", info=info, version=version))
        return self._by_image_id(items)

    @contextmanager
    def _opened(self, item: Input) -> Iterator[Series]:
        assert item.info is not None
        with TemporaryDirectory(prefix=".fetched-", dir=self.folder) as folder:
            self.pacs.fetch(item.info, len(self.pacs.instance_uids(item.info)), Path(folder))
            first, *others = find_inputs(Path(folder))
            if others or first.series is None:
                raise first.error or InputError(
                    "the series holds several volumes; export it, and give that folder as --studies"
                )
            yield first.series


def _labelled(items: Mapping[str, Input]) -> set[str]:
    """As in a data set, rejected labels do not count, and nor do `segment`'s own results among people's labels."""
    standing = {
        image_id: [annotation for annotation in item.series.annotations if annotation.approval != "REJECTED"]
        for image_id, item in items.items()
        if item.series
    }
    by_people = {image_id for image_id, found in standing.items() if not all(one.is_our_result for one in found)}
    return by_people or {image_id for image_id, found in standing.items() if found}
