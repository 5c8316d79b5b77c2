"""The work on one input, in three stages that a batch overlaps and a cluster worker runs in turn."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from isal.isal_zlib import crc32

from slicewise.batch.ledger import EARLIER, Entry, Row, files_in, in_the_way_message
from slicewise.batch.measurements import structures_in
from slicewise.batch.placing import content_of, seen_as
from slicewise.batch.rows import cause_of, joined, row_of, with_reasons
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.files import atomic_path, digest
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.inputs import Input


@dataclass
class Work:
    """One input on its way through the stages. Once it has a row, the remaining stages pass it by."""

    input: Input
    entry: Entry
    signature: str = ""
    volume: Volume | None = None
    result: Any = None
    notes: list[str] = field(default_factory=list)
    # Why the input counts as failed although some of its files were written.
    failure: str = ""
    # For the report: the viewer's slices, and each structure's colour by name.
    preview: bytes | None = None
    colours: dict[str, Any] = field(default_factory=dict)
    row: Row | None = None
    was_finished: bool = False
    # This run could not do its part, even if the row stays `done` from an earlier one.
    has_failed: bool = False


@dataclass
class Task(ABC):
    """What a batch does with each input. Whatever happens, the input ends with a row in the ledger."""

    output: Path

    name: ClassVar[str]

    @property
    @abstractmethod
    def identity(self) -> str:
        """Differs between any two tasks whose files of one name may differ."""

    @abstractmethod
    def file_names(self, item: Input) -> list[str]:
        """The files that may be written for the input, relative to the output folder."""

    @abstractmethod
    def write_results(self, work: Work, volume: Volume) -> Row:
        """Write the files and return the measurements. Here `self.output` is an empty folder of the input's own."""

    def signature(self, item: Input) -> str:
        """Changes whenever the task or the input does."""
        return digest(self.identity, item.stamp())

    def start(self) -> None:  # noqa: B027
        """Get ready to compute, while the first input is read. An error here ends the batch."""

    def screen(self, item: Input) -> None:  # noqa: B027
        """Refuse an input, if that can be done before its pixels are read."""

    def prepare(self, volume: Volume) -> Any:
        """Work that is done in the reading thread. It becomes `work.result`."""
        return None

    def compute_result(self, work: Work, volume: Volume) -> Any:
        """The heavy work, which is done for one input at a time. It replaces `work.result`."""
        return None

    def measurement_columns(self) -> list[str]:
        """Columns that results.csv has even if no row fills them."""
        return []

    def hand_over(self, work: Work) -> None:  # noqa: B027
        """Pass a finished input's result on. This runs in the batch's own process, and may change the row."""

    def conclude(self, results: Sequence[tuple[Row, Entry]]) -> None:  # noqa: B027
        """Write whatever covers the whole output folder, besides results.csv."""

    def run_one(self, item: Input) -> Work:
        """All three stages."""
        return self.write(self.compute(self.load(item)))

    def load(self, item: Input) -> Work:
        """Read the input, unless the ledger has its outcome."""
        work = self.recall(item)
        if work.row is None:
            with self.recording_errors(work):
                names = self.file_names(work.input)
                if work.entry.in_the_way(names) == names:
                    raise InputError(in_the_way_message(names[0]))
                self._check_whole(work)
                work.volume = item.read()
                work.notes, work.result = list(work.volume.notes), self.prepare(work.volume)
        return work

    def recall(self, item: Input) -> Work:
        """Begin on an input. The work has its row at once if this job was done before, or can be seen to fail."""
        work = Work(item, Entry.of(self.output, self.name, item.key))
        record = work.entry.record = seen_as(work.entry.record, item)
        with self.recording_errors(work):
            work.entry.settle()
            if item.is_image_file:
                # Stamped before reading: a file that changes meanwhile is then done again next time.
                record.stamp, record.content = content_of(item, record)
                item = work.input = replace(item, version=record.content)
            if item.version or not item.error:
                work.signature = self.signature(item)
            if item.error:
                raise item.error
            self.screen(item)
            if record.last_row and record.refusal == work.signature:
                self.end(work, record.last_row)
            elif record.row and work.entry.is_finished(work.signature, self.file_names(item)):
                work.was_finished = True
                self.end(work, record.row)
        return work

    def compute(self, work: Work) -> Work:
        """The second stage."""
        if work.row is None and work.volume:
            with self.recording_errors(work):
                work.result = self.compute_result(work, work.volume)
        return work

    def write(self, work: Work) -> Work:
        """The last stage. An earlier result stays as it is until the new one is complete."""
        if work.row is None and work.volume:
            with self.recording_errors(work):
                stage = work.entry.new_stage()
                try:
                    self._commit(work, work.volume, stage, self._write_to(stage, work, work.volume))
                finally:
                    work.entry.discard(stage)
        work.volume = work.result = work.preview = None
        return work

    @contextmanager
    def recording_errors(self, work: Work) -> Iterator[None]:
        """Turn any error into the input's row: one bad study never stops the rest."""
        try:
            try:
                yield
            except NotApplicableError as error:
                self._skip(work, work.input.redact(str(error)))
        except Exception as error:
            self._fail(work, cause_of(error, work.input))

    def end(self, work: Work, row: Row) -> None:
        """Give the work its row, and store it."""
        record, neighbour = work.entry.record, work.input.unreadable_neighbour
        row = row | {"input": record.name}
        if neighbour and row["status"] == "done":
            row = with_reasons(row, f"{neighbour} in its folder cannot be read, and may be one of its slices")
        record.last_row = None if row == record.row else row
        work.entry.save()
        work.row = row
        work.has_failed |= row["status"] == "failed"

    def _check_whole(self, work: Work) -> None:
        item, record = work.input, work.entry.record
        if item.series and item.unreadable_neighbour and len(item.series.frames) < record.source_slices:
            raise InputError(f"it has fewer slices than before, and {item.unreadable_neighbour} cannot be read")

    def _write_to(self, stage: Path, work: Work, volume: Volume) -> Row:
        staging = copy.copy(self)
        staging.output = stage
        try:
            return staging.write_results(work, volume)
        except NotApplicableError:
            raise
        except Exception as error:  # The files that were written before it still count.
            work.failure = cause_of(error, work.input)
            return {}

    def _commit(self, work: Work, volume: Volume, stage: Path, measurements: Row) -> None:
        item, entry, old = work.input, work.entry, work.entry.record
        failures = [item.redact(work.failure)]
        for name in entry.in_the_way(files_in(stage)):
            (stage / name).unlink()
            failures.append(in_the_way_message(name))
        written, failure = files_in(stage), joined(*failures)
        if not written:
            raise InputError(failure or "there was nothing to write")
        if work.preview:
            with atomic_path(stage / entry.preview.relative_to(self.output)) as partial:
                partial.write_bytes(work.preview)

        # The same job in further formats adds to its result.
        adds = old.signature == work.signature and entry.is_intact
        edited = [f"an edited earlier result was kept as {name}" for name in entry.edited().values()]
        row = row_of(item, "failed" if failure else "done", failure, *map(item.redact, work.notes), *edited)
        row |= measurements | {"input": old.name, "output": self._output_of(item, written)}
        record = replace(
            old,
            signature=work.signature if adds or not failure else "",
            asked=sorted({*(old.asked if adds else ()), *(() if failure else self.file_names(item))}),
            files=dict(old.files) if adds else {},
            row=old.row if adds and failure else row,
            colours=work.colours,
            source_version=item.version or "",
            source_voxels=digest(volume.voxels.shape, crc32(volume.voxels.ravel("K").view("u1").data)),
            source_slices=len(item.series.frames) if item.series else 0,
            last_row=None,
            refusal="",
        )
        # Other voxels under the same name may be another patient's.
        is_other_scan = record.source_voxels != old.source_voxels
        has_fewer_structures = not set(structures_in(old.row or {})) <= set(structures_in(row))
        is_less_complete = bool(failure and old.signature and not adds)
        entry.commit(record, stage, keeps_all=is_other_scan or has_fewer_structures or is_less_complete)
        self.end(work, row)

    def _output_of(self, item: Input, written: list[str]) -> str:
        if item.series:
            return item.key
        return next((name for name in self.file_names(item) if name in written), written[0])

    def _skip(self, work: Work, reason: str) -> None:
        """No mask may stand beside the row, so an earlier one moves away."""
        entry = work.entry
        if entry.record.files:
            without_result = replace(entry.record, signature="", asked=[], files={}, row=None, source_slices=0)
            without_result.last_row = row_of(work.input, "skipped", reason)
            entry.commit(without_result, entry.new_stage(), keeps_all=True)
        moved = f"its earlier result is in {EARLIER}/, under names that start with {entry.record.earlier}"
        entry.record.refusal = work.signature
        self.end(work, row_of(work.input, "skipped", reason, moved if entry.record.earlier else ""))

    def _fail(self, work: Work, cause: str) -> None:
        """An earlier result stays in place, and the row says whether it still holds."""
        record = work.entry.record
        work.has_failed, work.was_finished, record.refusal = True, False, ""
        if record.row and record.signature and record.signature == work.signature and work.entry.is_intact:
            self.end(work, with_reasons(record.row, f"done in an earlier run, while the last one failed: {cause}"))
        elif record.row and any((self.output / name).exists() for name in record.files):
            kept = f"{record.row['output']} is kept from an earlier run, and may be out of date"
            self.end(work, row_of(work.input, "failed", cause, kept))
        else:
            self.end(work, row_of(work.input, "failed", cause))
