"""The work on one input, in three stages that a batch overlaps and a cluster worker runs in turn."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from slicewise.batch.ledger import Entry, Row
from slicewise_data.core.errors import NotApplicableError, describe
from slicewise_data.core.files import digest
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
    row: Row | None = None
    was_finished: bool = False


@dataclass
class Task(ABC):
    output: Path

    name: ClassVar[str]

    @property
    @abstractmethod
    def identity(self) -> str:
        """Differs between any two tasks whose results may differ."""

    @abstractmethod
    def file_names(self, item: Input) -> list[str]:
        """Every file that may be written for the input, relative to the output folder."""

    @abstractmethod
    def write_results(self, work: Work, volume: Volume) -> Row:
        """Write the files and return the measurements."""

    def signature(self, item: Input) -> str:
        """Changes whenever the task or the input does."""
        return digest(self.identity, item.stamp())

    def start(self) -> None:  # noqa: B027
        """Get ready to compute, while the first input is read. An error here ends the batch."""

    def screen(self, item: Input) -> None:  # noqa: B027
        """Refuse an input, if that can be done before its pixels are read."""

    def prepare(self, volume: Volume) -> Any:
        return None

    def compute_result(self, work: Work, volume: Volume) -> Any:
        return None

    def measurement_columns(self) -> list[str]:
        return []

    def conclude(self, rows: list[Row], previews: list[Path]) -> None:  # noqa: B027
        """Write whatever covers the whole batch, besides results.csv."""

    def run_one(self, item: Input) -> Work:
        return self.write(self.compute(self.load(item)))

    def load(self, item: Input) -> Work:
        work = Work(item, Entry.of(self.output, self.name, item.key))
        with self._recording_errors(work):
            if item.error:
                raise item.error
            self.screen(item)
            # Stamped before reading: a file that changes meanwhile is then done again next time.
            work.signature = self.signature(item)
            work.row = work.entry.finished_row(work.signature)
            work.was_finished = work.row is not None
            if not work.was_finished:
                work.entry.check_free(self.file_names(item))
                work.volume = item.read()
                work.notes, work.result = list(work.volume.notes), self.prepare(work.volume)
        return work

    def compute(self, work: Work) -> Work:
        if work.row is None and work.volume:
            with self._recording_errors(work):
                work.result = self.compute_result(work, work.volume)
        return work

    def write(self, work: Work) -> Work:
        if work.row is None and work.volume:
            with self._recording_errors(work):
                names = self.file_names(work.input)
                work.notes += [f"an edited earlier result was kept as {name}" for name in work.entry.claim(names)]
                measurements = self.write_results(work, work.volume)
                reason = "; ".join(filter(None, [work.failure, *work.notes]))
                row = row_of(work.input, "failed" if work.failure else "done", reason) | measurements
                row["output"] = work.input.key if work.input.series else names[0]
                work.entry.complete("" if work.failure else work.signature, row)
                work.row = row
        work.volume = work.result = None
        return work

    @contextmanager
    def _recording_errors(self, work: Work) -> Iterator[None]:
        try:
            yield
        except NotApplicableError as error:
            work.row = row_of(work.input, "skipped", str(error))
        except Exception as error:  # One bad study never stops the rest. A full disk would fail them all.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, "The disk is full. Free some space, then run the same command") from error
            # A system error quotes the whole path, and folders are often named after patients.
            work.row = row_of(
                work.input,
                "failed",
                error.strerror if isinstance(error, OSError) and error.strerror else describe(error),
            )
            if work.entry.path.exists():
                # An outdated mask must not stand beside a failed row.
                work.entry.claim([])


def row_of(item: Input, status: str, reason: str) -> Row:
    row = {"input": item.name, "status": status, "reason": item.scrub(reason)}
    if info := item.info:
        texts = {"patient_id": info.patient_id, "study_date": info.study_date, "description": info.description}
        row |= {column: info.scrub(text) for column, text in texts.items()}
    return row
