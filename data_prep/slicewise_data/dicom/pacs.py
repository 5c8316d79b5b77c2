"""A DICOMweb server: querying, fetching and storing, with retries."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pydicom
import requests
import tenacity
from dicomweb_client import DICOMwebClient, session_utils
from requests.auth import HTTPBasicAuth

from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.dicom.headers import SeriesInfo, series_info

T = TypeVar("T")
_PAGE = 200
_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 10, 300
# Long enough for a server to restart. One that has never answered is more likely a wrong address.
_SECONDS_OF_RETRIES, _SECONDS_FOR_FIRST_ANSWER = 120, 8
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_SERIES_FIELDS = ("StudyInstanceUID", "SeriesDescription", "StudyDate", "PatientID", "PatientName", "PatientBirthDate")

logging.getLogger("dicomweb_client").setLevel(logging.CRITICAL)


class _CutShortError(Exception):
    """A reply that ended early without an error, as when the server stops."""


class Pacs:
    """Credentials come from the environment only: a command line ends up in histories and process lists."""

    def __init__(self, url: str, has_answered: bool = False) -> None:
        if "@" in urlsplit(url).netloc or urlsplit(url).query:
            raise UsageError(
                "keep credentials out of the URL: set SLICEWISE_DICOMWEB_USER and SLICEWISE_DICOMWEB_PASSWORD"
            )
        session = session_utils.create_session()
        if token := os.environ.get("SLICEWISE_DICOMWEB_TOKEN", "").strip():
            session.headers["Authorization"] = f"Bearer {token}"
        elif user := os.environ.get("SLICEWISE_DICOMWEB_USER"):
            session.auth = HTTPBasicAuth(user.encode(), os.environ.get("SLICEWISE_DICOMWEB_PASSWORD", "").encode())
        try:
            timeout = (_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER)
            self._client = DICOMwebClient(url.rstrip("/"), session, permissive_uid=True, timeout=timeout)
        except ValueError as error:
            raise UsageError(f"{url} is not a DICOMweb address") from error
        self._client.set_http_retry_params(retry=False, retriable_error_codes=())
        self._has_answered = has_answered

    def series(self, study_uids: Sequence[str] = (), dates: str | None = None) -> list[SeriesInfo]:
        if dates and not re.fullmatch(r"\d{8}(-(\d{8})?)?|-\d{8}", dates):
            raise UsageError(f"--study_date is YYYYMMDD or YYYYMMDD-YYYYMMDD, not '{dates}'")
        found = []
        for study in study_uids or [""]:
            filters = {key: value for key, value in (("StudyInstanceUID", study), ("StudyDate", dates)) if value}
            query = {"search_filters": filters, "fields": _SERIES_FIELDS}
            found += [
                series_info(match) for match in self._paged(self._client.search_for_series, "SeriesInstanceUID", query)
            ]
        return list(dict.fromkeys(found))

    def instance_uids(self, series: SeriesInfo) -> list[str]:
        query = {"study_instance_uid": _checked(series.study_uid), "series_instance_uid": _checked(series.uid)}
        return sorted(
            match.SOPInstanceUID for match in self._paged(self._client.search_for_instances, "SOPInstanceUID", query)
        )

    def fetch(self, series: SeriesInfo, count: int, folder: Path) -> None:
        """Download a series as it is stored. Fewer than `count` instances would make a shorter volume, and fail."""

        def download() -> None:
            any_syntax = (("application/dicom", "*"),)
            received = 0
            for received, dataset in enumerate(
                self._client.iter_series(series.study_uid, series.uid, any_syntax), start=1
            ):
                dataset.save_as(folder / f"{received:05d}.dcm")
            if received < count:
                raise _CutShortError

        self._retrying("fetch the series", download)

    def store(self, path: Path) -> bool:
        """Send an object unless the server has its series already, and say whether it was sent."""
        dataset = pydicom.dcmread(path)

        def send() -> bool:
            # Asked again at each attempt: a store may succeed although its reply is lost.
            filters = {"StudyInstanceUID": dataset.StudyInstanceUID, "SeriesInstanceUID": dataset.SeriesInstanceUID}
            if self._client.search_for_series(search_filters=filters):
                return False
            # A partly failed store has a success status, and dicomweb-client passes over it.
            for failure in self._client.store_instances([dataset]).get("FailedSOPSequence", []):
                raise InputError(
                    f"the server rejected {path.name}, with reason 0x{failure.get('FailureReason', 0):04X}"
                )
            return True

        return self._retrying(f"store {path.name}", send)

    def _paged(self, search: Callable[..., Any], key: str, query: dict[str, Any]) -> Iterator[pydicom.Dataset]:
        """A server may send fewer matches than asked for, or ignore the offset, so stop when nothing is new."""
        seen, offset = set[str](), 0
        while True:
            page = self._retrying("query the server", search, limit=_PAGE, offset=offset, **query)
            matches = [pydicom.Dataset.from_json(match) for match in page]
            if not (new := {match.get(key): match for match in matches if match.get(key) not in seen}):
                return
            seen, offset = seen | new.keys(), offset + len(page)
            yield from new.values()

    def _retrying(self, action: str, call: Callable[..., T], **arguments: Any) -> T:
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_passing),
            wait=tenacity.wait_exponential(0.5, max=10),
            stop=tenacity.stop_before_delay(_SECONDS_OF_RETRIES if self._has_answered else _SECONDS_FOR_FIRST_ANSWER),
            reraise=True,
        )
        try:
            result = retry(call, **arguments)
        except (requests.RequestException, _CutShortError, ValueError) as error:
            # The library's own message may quote headers or the server's reply.
            status = _status(error)
            cause = f"HTTP status {status}" if status else type(error).__name__.strip("_")
            hint = "; set SLICEWISE_DICOMWEB_USER and _PASSWORD, or _TOKEN" if status in (401, 403) else ""
            raise InputError(f"cannot {action}: {cause}{hint}") from None
        self._has_answered = True
        return result


def _checked(uid: str) -> str:
    """A UID becomes part of a URL's path."""
    if not re.fullmatch(r"\w[\w.-]*", uid, re.ASCII):
        raise InputError("the server gave a malformed UID")
    return uid


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else response.status_code


def _is_passing(error: BaseException) -> bool:
    broken = requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError | _CutShortError
    return not isinstance(error, requests.exceptions.SSLError) and (
        isinstance(error, broken) or _status(error) in _PASSING_STATUSES
    )
