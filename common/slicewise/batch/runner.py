"""A batch on this machine: reading, computing and writing overlap, and every outcome becomes a row."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from tqdm import tqdm

from slicewise.batch.ledger import state_folder
from slicewise.batch.task import Task, Work
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.files import exclusive, remove_partial_files, write_csv
from slicewise_data.datasets.inputs import Input, Selection, find_inputs

_log = logging.getLogger(__name__)
_DETAILS = ("output", "patient_id", "study_date", "description")
# Above this many voxels, a scan has the memory to itself.
_LARGEST_OVERLAPPED = 150_000_000
# At Python's usual 5 ms, the thread that feeds the network waits that long behind pydicom after each numpy call.
_SWITCH_SECONDS = 0.0003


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
    """Feed each item of `loaded` to `process`, or hand work finished elsewhere to `record`; then call `finish`."""

    def __init__(self, task: Task, count: int) -> None:
        self.task, self.count = task, count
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
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            self._bar = stack.enter_context(tqdm(total=self.count, unit=" scans", leave=False, disable=None))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def loaded(self, inputs: Sequence[Input]) -> Iterator[Work]:
        ahead = self._reader.submit(self.task.load, inputs[0]) if inputs else None
        self.task.start()
        for item, following in zip(inputs, [*inputs[1:], None], strict=False):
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
        count = f"[{len(self._done)}/{max(self.count, len(self._done))}]"
        line = f"{count} {status}: {row['input']}{where}{row['reason'] and ': '}{row['reason']}"
        with tqdm.external_write_mode():
            # Text from tags must not steer the terminal.
            _log.info("%s", "".join(letter if letter.isprintable() else "?" for letter in line))
        self._bar.update()

    def finish(self) -> None:
        """Write the tables and reports, and raise if any row failed or nothing was done."""
        self._await_writer()
        done = [work for _, work in sorted(self._done.items())]
        remove_partial_files(self.task.output)
        rows = [work.row or {} for work in done]
        measured = dict.fromkeys([*self.task.measurement_columns(), *(key for row in rows for key in row)])
        columns = dict.fromkeys(
            ["input", "status", "reason", *(key for key in measured if key not in _DETAILS), *_DETAILS]
        )
        write_csv(self.task.output / "results.csv", list(columns), rows)
        self.task.conclude(rows, [work.entry.preview for work in done])
        if not rows:
            raise InputError("no scan was found, or none that the filters select")
        counts = Counter(row["status"] for row in rows)
        summary = ", ".join(f"{counts[status]} {status}" for status in ("done", "skipped", "failed"))
        summary += f"; see {self.task.output / 'results.csv'}"
        if counts["failed"] or not counts["done"]:
            raise InputError(summary)
        _log.info(summary)

    def _await_writer(self) -> None:
        if self._writing:
            writing, self._writing = self._writing, None
            self.record(writing.result())


def run_batch(task: Task, inputs: Sequence[Input]) -> None:
    with Batch(task, len(inputs)) as batch:
        for work in batch.loaded(inputs):
            batch.process(work)
        batch.finish()


def _is_large(work: Work) -> bool:
    return work.volume is not None and work.volume.voxels.size > _LARGEST_OVERLAPPED
