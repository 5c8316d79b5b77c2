"""A DICOMweb server: querying, fetching and storing."""

import re
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path

import pydicom
import requests
from pydicom.dataelem import RawDataElement
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.dicom.searches import SeriesSearch, paged
from slicewise_data.dicom.web import Connection, RefusedError

# A reply that is cut this often is damaged on the server.
_DOWNLOAD_ATTEMPTS = 3
_UNDEFINED_LENGTH = 0xFFFFFFFF
# PS3.18 Annex I, by the start of the code in hexadecimal.
_FAILURE_REASONS = {
    "A7": "it is out of resources",
    "A9": "the object does not match its SOP class",
    "C122": "it does not support the transfer syntax",
    "C": "it cannot understand the object",
    "0110": "it failed to process the object",
    "0122": "it does not support the SOP class",
    "0124": "the user is not authorised",
}


class _CutShortError(Exception):
    """A reply that ended early without an error, as when the server stops."""


class Pacs:
    """A server at a DICOMweb address. Its failures are `InputError`s, raised once retrying has not helped."""

    def __init__(self, url: str, has_answered: bool = False) -> None:
        self._connection = Connection(url, has_answered)
        self._client = self._connection.client

    def series(self, study_uids: Sequence[str] = (), dates: str | None = None) -> list[SeriesInfo]:
        """Every series, or those of these studies and dates."""
        if dates and not re.fullmatch(r"\d{8}(-(\d{8})?)?|-\d{8}", dates):
            raise UsageError(f"--study_date is YYYYMMDD or YYYYMMDD-YYYYMMDD, not '{dates}'")
        found = []
        for study in study_uids or [""]:
            filters = {key: value for key, value in (("StudyInstanceUID", study), ("StudyDate", dates)) if value}
            found += SeriesSearch(self._connection, filters).run()
        return list(dict.fromkeys(found))

    def instance_uids(self, series: SeriesInfo) -> list[str]:
        """The SOPInstanceUIDs of a series, as far as the server lists them; see `instance_count`."""
        return self._instances(series.study_uid, series.uid)

    def instance_count(self, series: SeriesInfo) -> int:
        """How many instances the server says that a series has, which no cap on searches cuts. 0 if it does not say."""
        filters = {"StudyInstanceUID": _checked(series.study_uid), "SeriesInstanceUID": _checked(series.uid)}
        keyword = "NumberOfSeriesRelatedInstances"
        search = self._client.search_for_series
        answer = paged(self._connection, search, "SeriesInstanceUID", search_filters=filters, fields=[keyword])
        counts = (match.get(keyword) for match in answer.matches if match.get("SeriesInstanceUID") == series.uid)
        return int(next(counts, None) or 0)

    def fetch(self, series: SeriesInfo, count: int, folder: Path) -> None:
        """Download a series as it is stored. Fewer than `count` instances would make a shorter volume, and fail."""
        count = max(count, self.instance_count(series))

        def download() -> None:
            received = set()
            for number, dataset in enumerate(self._parts(series), start=1):
                dataset.save_as(folder / f"{number:05d}.dcm")
                received.add(dataset.get("SOPInstanceUID") or number)
            if len(received) < count:
                raise _CutShortError(f"the server sent {len(received)} of its {count} instances")

        for _ in range(_DOWNLOAD_ATTEMPTS):
            try:
                return self._connection.retrying("fetch the series", download)
            except _CutShortError as error:
                cause = str(error)
        raise InputError(f"cannot fetch the series: {cause}")

    def fetch_each(self, series: Sequence[SeriesInfo], folder: Path) -> None:
        """Download several series, each into a folder of its own within `folder`."""
        for number, info in enumerate(series):
            (folder / str(number)).mkdir()
            self.fetch(info, len(self.instance_uids(info)), folder / str(number))

    def store(self, path: Path) -> bool:
        """Send an object unless the server has that very instance, and say whether it was sent."""
        dataset = pydicom.dcmread(path)
        if dataset.file_meta.TransferSyntaxUID == ImplicitVRLittleEndian:
            # PS3.18 8.7.3 does not allow it in web services.
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian

        def send() -> bool:
            # Asked again at each attempt: a store may succeed although its reply is lost.
            if self._has(dataset):
                return False
            reply = self._client.store_instances([dataset])
            status = self._connection.last.status
            for failure in (*reply.get("FailedSOPSequence", []), *reply.get("OtherFailuresSequence", [])):
                raise InputError(f"the server rejected {path.name}, {_reason(failure.get('FailureReason'))}")
            is_confirmed = status == HTTPStatus.ACCEPTED and reply.get("ReferencedSOPSequence")
            if not (status == HTTPStatus.OK or is_confirmed or self._has(dataset)):
                raise InputError(f"the server did not store {path.name}, and answered only HTTP status {status}")
            return True

        return self._connection.retrying(f"store {path.name}", send)

    def _has(self, dataset: pydicom.Dataset) -> bool:
        try:
            uid = dataset.SOPInstanceUID
            return uid in self._instances(dataset.StudyInstanceUID, dataset.SeriesInstanceUID, SOPInstanceUID=uid)
        except RefusedError as error:
            # Some servers answer so for a series that they lack.
            if error.status == HTTPStatus.NOT_FOUND:
                return False
            raise

    def _instances(self, study_uid: str, series_uid: str, **filters: str) -> list[str]:
        query = {"study_instance_uid": _checked(study_uid), "series_instance_uid": _checked(series_uid)}
        search = self._client.search_for_instances
        answer = paged(self._connection, search, "SOPInstanceUID", search_filters=filters, **query)
        return sorted(str(match.get("SOPInstanceUID")) for match in answer.matches)

    def _parts(self, series: SeriesInfo) -> Iterator[pydicom.Dataset]:
        any_syntax = (("application/dicom", "*"),)
        try:
            for dataset in self._client.iter_series(series.study_uid, series.uid, any_syntax):
                if _is_cut(dataset):
                    raise EOFError
                yield dataset
        except requests.RequestException:
            raise
        except Exception as error:  # pydicom raises many kinds, by where the cut falls.
            raise _CutShortError("an instance arrived cut short or damaged") from error


def _is_cut(dataset: pydicom.Dataset) -> bool:
    """pydicom reads an object that ends early without complaint. The pixels come last in it."""
    pixels = [dataset.get_item(name) for name in ("PixelData", "FloatPixelData") if name in dataset]
    if not pixels:
        return "SeriesInstanceUID" not in dataset or ("Rows" in dataset and "SpectroscopyData" not in dataset)
    element = pixels[0]
    if not isinstance(element, RawDataElement) or element.length == _UNDEFINED_LENGTH:
        return False
    return len(element.value or b"") < element.length


def _reason(code: int | None) -> str:
    digits = f"{code or 0:04X}"
    meaning = next((f": {text}" for start, text in _FAILURE_REASONS.items() if digits.startswith(start)), "")
    return f"with reason 0x{digits}{meaning}" if code else "with no reason"


def _checked(uid: str) -> str:
    """A UID becomes part of a URL's path."""
    if not re.fullmatch(r"\w[\w.-]*", uid, re.ASCII):
        raise InputError("the server gave a malformed UID")
    return uid
