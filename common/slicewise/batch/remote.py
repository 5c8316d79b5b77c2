"""A batch over a DICOMweb server. Each series is fetched, takes the same path as one on disk, and is deleted."""

import functools
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from slicewise.batch.folder import DOWNLOAD_PREFIX
from slicewise.batch.ledger import Entry, state_folder
from slicewise.batch.rows import cause_of, with_reasons
from slicewise.batch.runner import Batch
from slicewise.batch.segmenting import DICOM_FORMATS, FORMATS, Segmenting
from slicewise.batch.task import Work
from slicewise_data.core.errors import InputError, NotApplicableError, UsageError
from slicewise_data.core.files import digest, read_json, safe_name, write_json
from slicewise_data.datasets.inputs import Input, Selection, find_inputs, series_origin, with_unique_keys
from slicewise_data.dicom.channels import to_fetch
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.dicom.pacs import Pacs


@dataclass(frozen=True)
class RemoteSeries:
    """A series on a server, and the formats to store there."""

    url: str
    info: SeriesInfo
    store: tuple[str, ...]
    # The series as an input, before its files are here.
    stand_in: Input
    # For a model of several series: the others of its study that may be channels, and the user's choice among them.
    beside: tuple[SeriesInfo, ...] = ()
    selection: Selection | None = None

    def run(self, task: Segmenting) -> list[Work]:
        """Segment the series, which may turn out to be several volumes, and store the results."""
        pacs, version = _connection(self.url), None
        try:
            task.screen(self.stand_in)
            if self.stand_in.error:
                raise self.stand_in.error
            uids = pacs.instance_uids(self.info)
            version = digest(uids, pacs.instance_count(self.info))
            for other in self.beside:
                version = digest(version, pacs.instance_uids(other), pacs.instance_count(other))
            works = self._finished_before(task, version) or self._fetch_and_segment(task, pacs, len(uids), version)
        except Exception as error:  # Whatever a server sends costs that series only.
            return self.given_up(task, error, version)
        for work in works:
            if self.store and work.row and work.row.get("output"):
                self._store_results(task, pacs, work)
        return works

    def given_up(self, task: Segmenting, error: Exception, version: str | None = None) -> list[Work]:
        """The rows of a series that could not be fetched. Its earlier results hold, unless it is known to differ."""
        works = []
        for item in self._known_volumes(task) or [self.stand_in]:
            kind = NotApplicableError if isinstance(error, NotApplicableError) else InputError
            record = Entry.of(task.output, task.name, item.key).record
            cause = kind(cause_of(error, item))
            works.append(task.run_one(replace(item, error=cause, version=version or record.source_version)))
        return works

    def _index(self, task: Segmenting) -> Path:
        """The file that lists the keys of the series' volumes."""
        return state_folder(task.output, task.name) / f"volumes-{digest(self.stand_in.key)}.json"

    def _known_volumes(self, task: Segmenting) -> list[Input]:
        keys = []
        with suppress(FileNotFoundError, InputError):
            keys = read_json(self._index(task))
        records = {key: Entry.of(task.output, task.name, key).record for key in keys}
        return [
            replace(
                self.stand_in, key=key, name=record.name or key, part=record.part or key[len(self.stand_in.key) + 1 :]
            )
            for key, record in records.items()
            if record.origin in ("", self.stand_in.origin)
        ]

    def _finished_before(self, task: Segmenting, version: str) -> list[Work]:
        works = [task.recall(replace(item, version=version)) for item in self._known_volumes(task)]
        return works if all(work.row for work in works) else []

    def _fetch_and_segment(self, task: Segmenting, pacs: Pacs, count: int, version: str) -> list[Work]:
        folder = Path(tempfile.mkdtemp(prefix=DOWNLOAD_PREFIX, dir=state_folder(task.output, task.name)))
        try:
            pacs.fetch(self.info, count, folder)
            pacs.fetch_each(self.beside, folder)
            found = find_inputs(folder, self.selection)
            others = {info.uid for info in self.beside}
            found = [item for item in found if not (item.info and item.info.uid in others)]
            if not found and not self.beside:
                raise InputError("the server sent no image")
            parts = Counter(item.part for item in found)
            inputs = [
                self._own(task, item, item.part if parts[item.part] == 1 else item.key, version) for item in found
            ]
            write_json(self._index(task), [item.key for item in inputs])
            return [task.run_one(item) for item in inputs]
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _own(self, task: Segmenting, item: Input, part: str, version: str) -> Input:
        """A downloaded volume as a part of this series, whatever the download's folder and headers say."""
        origin = self.stand_in.origin
        key = safe_name(f"{self.stand_in.key}_{part}") if part else self.stand_in.key
        if Entry.of(task.output, task.name, key).record.origin not in ("", origin):
            key = f"{key}_{origin[:8]}"
        return replace(item, key=key, origin=origin, part=part, version=version, location=self.url, search=None)

    def _store_results(self, task: Segmenting, pacs: Pacs, work: Work) -> None:
        record, row = work.entry.record, work.row or {}
        before = set(row.get("on_server", "").split())
        stored, causes = set[str](), []
        for kind in self.store:
            name = f"{work.input.key}/{FORMATS[kind]}"
            try:
                if name not in record.files:
                    raise InputError(f"there is no {FORMATS[kind]} to store")
                pacs.store(task.output / name)
                stored.add(kind)
            except Exception as error:
                causes.append(cause_of(error, work.input))
        held = {"on_server": " ".join(kind for kind in FORMATS if kind in before | stored)}
        record.row = (record.row or {}) | held
        row = with_reasons(row | held, *causes)
        if not set(self.store) <= before | stored:
            row["status"] = "failed"
        work.has_failed |= bool(causes)
        task.end(work, row)


def find_remote_series(
    task: Segmenting, url: str, selection: Selection, study_uids: Sequence[str], dates: str | None, store: Sequence[str]
) -> list[RemoteSeries]:
    """The server's CT, MR and PET series that the filters select."""
    if not set(store) <= set(DICOM_FORMATS) & set(task.formats):
        raise UsageError("--store takes any of seg, rtstruct and sr, and they must be among --formats")
    choice = task.model.plan.series
    # Descriptions are matched here, as on disk: servers differ in their wildcards and letter case.
    images = [info for info in Pacs(url).series(study_uids, dates) if info.is_image]
    beside = to_fetch(choice, images) if choice else {info: [] for info in images}
    stand_ins = [
        Input(info.uid, safe_name(info.uid), url, info=info, origin=series_origin(info))
        for info in images
        if any(map(selection.admits, [info, *beside.get(info, [])]))
    ]
    passed_over = NotApplicableError("the model's masks lie on another series of a study")
    stand_ins = [item if item.info in beside else replace(item, error=passed_over) for item in stand_ins]
    among = replace(selection, series=choice) if choice else None
    return [
        RemoteSeries(url, item.info, tuple(store), item, tuple(beside.get(item.info, ())), among)
        for item in with_unique_keys(stand_ins)
        if item.info
    ]


def placed_series(batch: Batch, remote: Sequence[RemoteSeries]) -> list[RemoteSeries]:
    """The series with the keys of their results in the batch's output folder."""
    stand_ins = batch.placed([series.stand_in for series in remote])
    return [replace(series, stand_in=item) for series, item in zip(remote, stand_ins, strict=True)]


def run_remote_batch(task: Segmenting, remote: Sequence[RemoteSeries]) -> None:
    """Segment a server's series one after another, and raise `InputError` if any failed."""
    task.start()
    with Batch(task, len(remote)) as batch:
        for series in placed_series(batch, remote):
            for work in series.run(task):
                batch.record(work)
        batch.finish()


@functools.cache
def _connection(url: str) -> Pacs:
    return Pacs(url, has_answered=True)
