"""Listing all the series on a DICOMweb server, although many cap their answers and some do not say so."""

import itertools
import re
import string
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydicom import Dataset
from pydicom.tag import Tag

from slicewise_data.core.errors import InputError
from slicewise_data.dicom.headers import SeriesInfo, series_info
from slicewise_data.dicom.web import Connection, RefusedError

_PAGE = 200
_SERIES_FIELDS = ("StudyInstanceUID", "SeriesDescription", "StudyDate", "PatientID", "PatientName", "PatientBirthDate")
# Any other attribute is left unparsed, so that a malformed one costs nothing.
_KEYWORDS = (*_SERIES_FIELDS, "SeriesInstanceUID", "SOPInstanceUID", "Modality", "NumberOfSeriesRelatedInstances")
_TAGS = {f"{Tag(keyword):08X}" for keyword in _KEYWORDS}
# PS3.18 8.3.4.4. Other warnings say, for example, that fuzzy matching is not supported.
_THERE_ARE_MORE = re.compile(r"\b299\b.*(additional|exceed|maximum|more|limit|truncat|too many)", re.IGNORECASE)
# Wildcards, and the separators of several values.
_UNSEARCHABLE = set("*?\\,")
_ID_CHARACTERS = set(string.digits + string.ascii_letters + string.punctuation + " ") - _UNSEARCHABLE


class _UnsearchableError(Exception):
    """The server ignores a filter on PatientID or has no wildcards, or its patients have no ID."""


class Answer(NamedTuple):
    """The matches of a search, and whether the server said that it holds more than it would give."""

    matches: list[Dataset]
    is_cut: bool


def paged(connection: Connection, search: Callable[..., Any], key: str, **query: Any) -> Answer:
    """A server may send fewer matches than asked for, or ignore the offset, so ask until no `key` is new."""
    found: dict[tuple, Dataset] = {}
    offset, is_cut = 0, False
    while True:
        page = connection.retrying("query the server", search, limit=_PAGE, offset=offset, **query)
        count = len(found)
        for match in page:
            dataset = Dataset.from_json({tag: value for tag, value in match.items() if tag.upper() in _TAGS})
            found[tuple(str(dataset.get(name)) for name in (key, "StudyInstanceUID", "PatientID"))] = dataset
        has_more = bool(_THERE_ARE_MORE.search(connection.last.warning))
        if len(found) == count:
            return Answer(list(found.values()), is_cut or has_more)
        offset, is_cut = offset + len(page), has_more


class SeriesSearch:
    """One search for series. Where the answer is capped, it asks by patient ID and then study by study."""

    def __init__(self, connection: Connection, filters: dict[str, str]) -> None:
        self._connection, self._filters = connection, filters
        self._found: dict[SeriesInfo, None] = {}
        self._cap = 0
        self._tried: set[tuple[str, frozenset[SeriesInfo]]] = set()

    def run(self) -> list[SeriesInfo]:
        """Every series that matches. If the server cannot be brought to list them all, that is an error."""
        first, is_cut = self._series()
        self._cap = len(first)
        if "StudyInstanceUID" in self._filters:
            if is_cut:
                raise self._capped()
        elif is_cut or self._is_capped_in_silence(first):
            try:
                self._by_patient("", first)
            except _UnsearchableError, RefusedError:
                self._by_study()
        return list(self._found)

    def _series(self, **filters: str) -> tuple[set[SeriesInfo], bool]:
        search, filters = self._connection.client.search_for_series, self._filters | filters
        answer = paged(self._connection, search, "SeriesInstanceUID", search_filters=filters, fields=_SERIES_FIELDS)
        series = [series_info(match) for match in answer.matches]
        self._found |= dict.fromkeys(series)
        return set(series), answer.is_cut

    def _studies(self, **filters: str) -> tuple[set[str], bool]:
        search = self._connection.client.search_for_studies
        answer = paged(self._connection, search, "StudyInstanceUID", search_filters=self._filters | filters)
        return {str(match.get("StudyInstanceUID", "")) for match in answer.matches} - {""}, answer.is_cut

    def _is_capped_in_silence(self, first: set[SeriesInfo]) -> bool:
        """Orthanc gives no warning, and pages only within its cap. A narrower search then finds something new."""
        try:
            if len(first) < 2 or not any(series - first for series in self._narrower_answers(first)):
                return False
        except InputError:
            # A server need not serve those searches. If it is down instead, this one fails too.
            self._series()
            return False
        # What is new may have arrived just now.
        return len(self._series()[0]) <= len(first)

    def _narrower_answers(self, first: set[SeriesInfo]) -> Iterator[set[SeriesInfo]]:
        for uid in sorted(self._studies()[0] - {info.study_uid for info in first}):
            yield self._series(StudyInstanceUID=uid)[0]
        dates = sorted(info.study_date for info in first if re.fullmatch(r"\d{8}", info.study_date))
        if len(set(dates)) > 1:
            # Halves of the dates found, or of all time if the user chose none.
            low, high = (dates[0], dates[-1]) if "StudyDate" in self._filters else ("", "")
            middle = dates[len(dates) // 2]
            yield self._series(StudyDate=f"{low}-{middle}")[0]
            yield self._series(StudyDate=f"{middle}-{high}")[0]
        ids = {info.patient_id for info in first} - {""}
        start = _common_start(ids)
        ends = {*string.digits, *(text[-1] for text in ids)} - _UNSEARCHABLE
        followers = {*string.digits, *(text[len(start)] for text in ids if text != start)} - _UNSEARCHABLE
        for end in sorted(ends):
            yield self._series(PatientID=f"*{end}")[0]
        for follower in sorted(followers):
            yield self._series(PatientID=f"{start}{follower}*")[0]

    def _by_patient(self, start: str, capped: set[SeriesInfo]) -> None:
        """Find the rest of a capped answer, whose patients' IDs start with `start`."""
        ids = {info.patient_id for info in capped}
        if not ids or not all(text.casefold().startswith(start.casefold()) for text in ids):
            raise _UnsearchableError
        # A server that ignores letter case gives the same answer for "a" and "A".
        if (start.casefold(), frozenset(capped)) in self._tried:
            return
        self._tried.add((start.casefold(), frozenset(capped)))
        again: set[SeriesInfo] = set()
        if start:
            again, is_cut = self._series(PatientID=start)
            if is_cut or len(again) >= self._cap:
                self._by_study(PatientID=start)
        seen = {text[len(start)] for text in ids if len(text) > len(start)}
        for letter in sorted(_ID_CHARACTERS | seen - _UNSEARCHABLE):
            series, is_cut = self._series(PatientID=f"{start}{letter}*")
            again |= series
            if is_cut or len(series) >= self._cap:
                self._by_patient(start + letter, series)
        if not capped <= again:
            raise _UnsearchableError

    def _by_study(self, **filters: str) -> None:
        uids, is_cut = self._studies(**filters)
        if is_cut or len(uids) >= self._cap:
            raise self._capped()
        for uid in sorted(uids):
            series, is_cut = self._series(StudyInstanceUID=uid)
            if is_cut or len(series) >= self._cap:
                raise self._capped()

    def _capped(self) -> InputError:
        return InputError(
            f"the server lists only {self._cap} series of a search and has more, so some would be left out; "
            "choose fewer with --study_date or --study_uid, or have the server's limit raised"
        )


def _common_start(texts: set[str]) -> str:
    shared = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in shared)
