"""A batch on this machine: reading, computing and writing overlap, and every outcome becomes a row."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from tqdm import tqdm

from slicewise.batch.ledger import Row, state_folder
from slicewise.batch.task import Task, Work
from slicewise_data.errors import InputError, UsageError
from slicewise_data.files import exclusive, remove_partial_files, write_csv
from slicewise_data.inputs import Input, Selection, find_inputs

_log = logging.getLogger(__name__)
_DETAILS = ("output", "patient_id", "study_date", "description")
# Above this many voxels, a scan has the memory to itself.
_LARGEST_OVERLAPPED = 150_000_000


def find_scans(source: Path, output: Path, selection: Selection) -> list[Input]:
    own = output.resolve()
    if own.exists() and not own.is_dir():
        raise UsageError(f"output_dir {output} is a file")
    if own == source.resolve():
        raise UsageError("output_dir is the input folder itself; results would overwrite or mix with the scans")
    # Results that lie inside the input folder are not scans.
    return find_inputs(
        source, selection, lambda folder: folder.resolve() == own or state_folder(folder, "segment").exists()
    )


class Batch:
    """Feed each item of `loaded()` to `process`, or hand finished work to `record`; then call `finish`."""

    def __init__(self, task: Task, inputs: Sequence[Input]) -> None:
        self.task, self.inputs = task, inputs
        self._done: dict[str, Work] = {}
        self._writing: Future[Work] | None = None

    def __enter__(self) -> Self:
        state = state_folder(self.task.output, self.task.name)
        if (self.task.output / "results.csv").exists() and not any(self.task.output.glob(".slicewise-*")):
            raise UsageError(
                f"{self.task.output} has a results.csv that slicewise did not write; choose another output_dir"
            )
        state.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(exclusive(state))
            remove_partial_files(self.task.output)
            self._reader, self._writer = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
            self._bar = stack.enter_context(tqdm(total=len(self.inputs), unit=" scans", leave=False, disable=None))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self) -> list[Row]:
        with self:
            for work in self.loaded():
                self.process(work)
            return self.finish()

    def loaded(self) -> Iterator[Work]:
        ahead: Future[Work] | None = None
        for item, following in zip(self.inputs, [*self.inputs[1:], None], strict=False):
            work = ahead.result() if ahead else self.task.load(item)
            ahead = self._reader.submit(self.task.load, following) if following and not _is_large(work) else None
            yield work

    def process(self, work: Work) -> None:
        is_large = _is_large(work)
        self.task.compute(work)
        self._await_writer()
        self._writing = self._writer.submit(self.task.write, work)
        if is_large:
            self._await_writer()

    def record(self, work: Work) -> None:
        self._done[work.input.key] = work
        row = work.row or {}
        status = "done before" if work.was_finished else row["status"]
        where = f" ({work.input.location})" if row["status"] == "failed" else ""
        line = f"[{len(self._done)}/{len(self.inputs)}] {status}: {row['input']}{where}{row['reason'] and ': '}{row['reason']}"
        with tqdm.external_write_mode():
            # Text from tags must not steer the terminal.
            _log.info("%s", "".join(letter if letter.isprintable() else "?" for letter in line))
        self._bar.update()

    def finish(self) -> list[Row]:
        self._await_writer()
        done = [self._done[item.key] for item in self.inputs]
        rows = [work.row or {} for work in done]
        measured = dict.fromkeys([*self.task.measurement_columns(), *(key for row in rows for key in row)])
        columns = dict.fromkeys(
            ["input", "status", "reason", *(key for key in measured if key not in _DETAILS), *_DETAILS]
        )
        write_csv(self.task.output / "results.csv", list(columns), rows)
        self.task.conclude(rows, [work.entry.preview for work in done])
        return rows

    def _await_writer(self) -> None:
        if self._writing:
            writing, self._writing = self._writing, None
            self.record(writing.result())


def conclude(rows: Sequence[Row], output: Path) -> None:
    """Sum a batch up, and raise if any row failed or nothing was done."""
    counts = Counter(row["status"] for row in rows)
    summary = (
        f"{counts['done']} done, {counts['skipped']} skipped, {counts['failed']} failed; see {output / 'results.csv'}"
    )
    if not rows:
        raise InputError("no scan was found, or none that the filters select")
    if counts["failed"] or not counts["done"]:
        raise InputError(summary)
    _log.info(summary)


def _is_large(work: Work) -> bool:
    return work.volume is not None and work.volume.voxels.size > _LARGEST_OVERLAPPED
