"""A batch over a DICOMweb server. Each series is fetched, takes the same path as one on disk, and is deleted."""

import functools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slicewise.batch.ledger import Entry, state_folder
from slicewise.batch.runner import Batch
from slicewise.batch.segmenting import FORMATS, Segmenting
from slicewise.batch.task import Work, row_of
from slicewise_data.core.errors import InputError, SlicewiseError, UsageError
from slicewise_data.core.files import digest, read_json, safe_name, write_json
from slicewise_data.datasets.inputs import Input, Selection, find_inputs
from slicewise_data.dicom.headers import IMAGE_MODALITIES, SeriesInfo
from slicewise_data.dicom.pacs import Pacs


@dataclass(frozen=True)
class RemoteSeries:
    url: str
    info: SeriesInfo
    store: tuple[str, ...]

    @property
    def stand_in(self) -> Input:
        """The series as an input, before its files are here."""
        return Input(self.info.uid, safe_name(self.info.uid), self.url, info=self.info)

    def run(self, task: Segmenting) -> list[Work]:
        """One series may turn out to be several volumes."""
        pacs = _connection(self.url)
        try:
            task.screen(self.stand_in)
            uids = pacs.instance_uids(self.info)
            works = self._finished_before(task, digest(uids)) or self._fetch_and_segment(task, pacs, uids)
        except SlicewiseError as error:
            return [task.run_one(replace(self.stand_in, error=error))]
        for work in works:
            if self.store and work.row and work.row["status"] == "done":
                work.row |= self._store_results(task, pacs, work)
        return works

    def _finished_before(self, task: Segmenting, version: str) -> list[Work]:
        index = state_folder(task.output, task.name) / f"volumes-{digest(self.info.uid)}.json"
        works = []
        for key in read_json(index) if index.exists() else ():
            item, entry = replace(self.stand_in, key=key, version=version), Entry.of(task.output, task.name, key)
            works.append(Work(item, entry, row=entry.finished_row(task.signature(item)), was_finished=True))
        return works if all(work.row for work in works) else []

    def _fetch_and_segment(self, task: Segmenting, pacs: Pacs, uids: Sequence[str]) -> list[Work]:
        state = state_folder(task.output, task.name)
        folder = state / f"download-{digest(self.info.uid)}"
        # A killed run may have left some files.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        try:
            pacs.fetch(self.info, len(uids), folder)
            inputs = [replace(item, version=digest(uids), location=self.url) for item in find_inputs(folder)]
            if not inputs:
                raise InputError("the server sent no image")
            write_json(state / f"volumes-{digest(self.info.uid)}.json", [item.key for item in inputs])
            return [task.run_one(item) for item in inputs]
        finally:
            shutil.rmtree(folder)

    def _store_results(self, task: Segmenting, pacs: Pacs, work: Work) -> dict[str, str]:
        stored, causes = [], []
        for kind in self.store:
            path = task.output / work.input.key / FORMATS[kind]
            try:
                if not path.exists():
                    raise InputError(f"there is no {path.name} to store")
                pacs.store(path)
                stored.append(kind)
            except InputError as error:
                causes.append(str(error))
        reason = "; ".join(filter(None, [*causes, (work.row or {})["reason"]]))
        work.was_finished &= not causes
        return row_of(work.input, "failed" if causes else "done", reason) | {
            "input": (work.row or {})["input"],
            "on_server": " ".join(stored),
        }


def find_remote_series(
    task: Segmenting, url: str, selection: Selection, study_uids: Sequence[str], dates: str | None, store: Sequence[str]
) -> list[RemoteSeries]:
    if not set(store) <= {"seg", "rtstruct"} & set(task.formats):
        raise UsageError("--store takes seg, rtstruct or both, and they must be among --formats")
    _ = task.model.plan
    # Descriptions are matched here, as on disk: servers differ in their wildcards and letter case.
    found = [info for info in Pacs(url).series(study_uids, dates) if info.modality in IMAGE_MODALITIES]
    return [
        RemoteSeries(url, info, tuple(store))
        for info in sorted(found, key=lambda info: info.uid)
        if selection.admits(info)
    ]


def run_remote_batch(task: Segmenting, remote: Sequence[RemoteSeries]) -> None:
    task.start()
    with Batch(task, len(remote)) as batch:
        for series in remote:
            for work in series.run(task):
                batch.record(work)
        batch.finish()


@functools.cache
def _connection(url: str) -> Pacs:
    return Pacs(url, has_answered=True)
