"""Received images on disk, a folder for each study, until their results are safe."""

import io
import math
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pydicom

from slicewise_data.core.errors import InputError
from slicewise_data.core.files import atomic_path, digest, remove_partial_files
from slicewise_data.dicom.attributes import text_of

_NAMING = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "ImagePositionPatient")
# Images must not take the room that their results need.
_BYTES_LEFT_FREE = 2**28


class NoRoomError(InputError):
    """The spool is at its limit, or its disk is full."""


@dataclass(frozen=True)
class Place:
    """Where an image belongs. All three are digests, so nothing that a sender says becomes a path."""

    study: str
    series: str
    image: str

    @classmethod
    def of(cls, encoded: bytes) -> Place:
        """From a whole DICOM file."""
        try:
            header = pydicom.dcmread(io.BytesIO(encoded), stop_before_pixels=True, specific_tags=list(_NAMING))
        except Exception as error:  # pydicom raises many kinds.
            raise InputError("it is not readable as DICOM") from error
        patient, study, series, instance, position = (text_of(header, keyword) for keyword in _NAMING)
        if not (series or instance):
            raise InputError("it has neither a SeriesInstanceUID nor a SOPInstanceUID")
        # Anonymisers may give two patients one UID, or every slice the same.
        return cls(digest(patient, study), digest(patient, study, series)[:16], digest(instance, position)[:16])


def series_of(path: Path) -> str:
    """The series that a spooled file belongs to."""
    return path.stem.partition("-")[0]


@dataclass
class Study:
    """A study's folder, and where the work on it stands. Times are those of `time.monotonic`."""

    folder: Path
    size: int = 0
    # When each series last got an image, and the series that have got one since they were last looked at.
    arrivals: dict[str, float] = field(default_factory=dict)
    unseen: set[str] = field(default_factory=set)
    # When to look at it again although nothing has arrived.
    due: float = math.inf
    # The images being written, and the workers reading them.
    users: int = 0
    has_failed: bool = False
    # By output folder and key: the version of the input that was dealt with, and whether it failed.
    outcomes: dict[Path, dict[str, tuple[str, bool]]] = field(default_factory=dict)

    @property
    def is_settled(self) -> bool:
        """Whether all that can be done for it has been done."""
        return not (self.users or self.unseen) and self.due == math.inf

    def files(self, series: str = "*") -> list[Path]:
        """Its images, or those of one series."""
        return list(self.folder.glob(f"{series}-*.dcm"))

    def transfer_mark(self, series: str) -> Path:
        """A file that exists while the series is being sent, and stays if that is broken off."""
        return self.folder / f".sending-{series}"


class Spool:
    """At most `limit` bytes of images under `folder`. Any thread may call it; `lock` guards the `studies`."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit, self.lock = folder / "spool", limit, threading.RLock()
        self._lists = folder / "lists"
        # What could not be added to the lists on disk, as that was full.
        self._unlisted: dict[Path, set[str]] = defaultdict(set)
        self.studies: dict[str, Study] = {}
        for own in (self.folder, self._lists):
            own.mkdir(0o700, exist_ok=True)
        remove_partial_files(self.folder)
        for path in sorted(filter(Path.is_dir, self.folder.iterdir()), key=lambda path: path.stat().st_mtime):
            if path.name.startswith("."):
                shutil.rmtree(path, ignore_errors=True)
                continue
            study = self.studies[path.name] = Study(path)
            for file in study.files():
                study.size += file.stat().st_size
                self._arrived(study, series_of(file))

    def store(self, place: Place, encoded: bytes) -> None:
        """Return once the image would outlast a power cut, or raise `NoRoomError` or `OSError`."""
        with self.lock:
            study = self.studies.setdefault(place.study, Study(self.folder / place.study))
            study.users += 1
        try:
            self._write(study, place, encoded)
        except NoRoomError, OSError:
            self._list("refused", place.series, [place.image])
            raise
        finally:
            with self.lock:
                study.users -= 1
                if study.size:
                    self._arrived(study, place.series)

    def end_transfer(self, place: Place) -> None:
        """The sender has finished with this image's series, in good order."""
        with self.lock:
            if study := self.studies.get(place.study):
                study.transfer_mark(place.series).unlink(missing_ok=True)
                study.unseen |= {place.series} & study.arrivals.keys()

    def listed(self, kind: str, series: str) -> set[str]:
        """The images of a series that were once `refused`, or `deleted`."""
        path = self._lists / f"{series}.{kind}"
        with self.lock:
            return {*(path.read_text().split() if path.exists() else ()), *self._unlisted.get(path, ())}

    def delete(self, study: Study) -> None:
        """Delete a study's images. Their digests stay, so that late slices are never taken for a whole series."""
        with self.lock:
            images = defaultdict(set)
            for path in study.files():
                images[series_of(path)].add(image_of(path))
            for series, names in images.items():
                self._list("deleted", series, names - self.listed("deleted", series))
            # Hidden first: a kill must not leave half a series behind.
            with suppress(FileNotFoundError):
                shutil.rmtree(study.folder.replace(self.folder / f".{study.folder.name}"))
            del self.studies[study.folder.name]

    def _write(self, study: Study, place: Place, encoded: bytes) -> None:
        path = study.folder / f"{place.series}-{place.image}.dcm"
        earlier = path.read_bytes() if path.exists() else b""
        growth = len(encoded) - len(earlier)
        with self.lock:
            self._make_room(growth)
            study.size += growth
        try:
            is_new_folder = not study.folder.exists()
            study.folder.mkdir(exist_ok=True)
            # An image that is sent again leaves its file alone, so that its series is not done again.
            if encoded != earlier:
                study.transfer_mark(place.series).touch()
                with atomic_path(path) as partial:
                    partial.write_bytes(encoded)
        except OSError:
            with self.lock:
                study.size -= growth
            raise
        _flush_folder(study.folder)
        if is_new_folder:
            _flush_folder(self.folder)

    def _make_room(self, size: int) -> None:
        """Images that are kept only in case late slices come give way, the oldest first."""
        while size > 0:
            is_over_limit = sum(study.size for study in self.studies.values()) + size > self.limit
            if not is_over_limit and shutil.disk_usage(self.folder).free > size + _BYTES_LEFT_FREE:
                return
            spare = next((study for study in self.studies.values() if study.is_settled and not study.has_failed), None)
            if spare is None:
                raise NoRoomError("the spool is at its limit" if is_over_limit else "the disk is full")
            self.delete(spare)

    def _list(self, kind: str, series: str, images: Iterable[str]) -> None:
        path = self._lists / f"{series}.{kind}"
        with self.lock:
            try:
                with path.open("a") as file:
                    file.writelines(f"{image}\n" for image in images)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                self._unlisted[path].update(images)

    @staticmethod
    def _arrived(study: Study, series: str) -> None:
        study.arrivals[series] = time.monotonic()
        study.unseen.add(series)


def image_of(path: Path) -> str:
    """What a spooled file is called in the lists of its series."""
    return path.stem.partition("-")[2]


def _flush_folder(folder: Path) -> None:
    """A file's name is safe only once its folder is on disk. Windows cannot be asked to see to that."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
