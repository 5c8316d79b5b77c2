"""A batch on this machine: reading, computing and writing overlap, and every outcome becomes a row."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from tqdm import tqdm

from slicewise.batch import folder, placing
from slicewise.batch.ledger import EARLIER, Entry, in_the_way_message
from slicewise.batch.rows import joined, write_table
from slicewise.batch.task import Task, Work
from slicewise.system.console import printable
from slicewise.system.process import quick_thread_switches
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.threads import LARGEST_OVERLAPPED
from slicewise_data.datasets.inputs import Input, Selection, find_inputs

_log = logging.getLogger(__name__)


def find_scans(source: Path, output: Path, selection: Selection) -> list[Input]:
    """The inputs of a batch. Results that lie inside the input folder are not among them."""
    own = output.resolve()
    if own.exists() and not own.is_dir():
        raise UsageError(f"output_dir {output} is a file")
    if own == source.resolve():
        raise UsageError("output_dir is the input folder itself; results would overwrite or mix with the scans")
    # A link to a file keeps its own name.
    source = source.resolve() if source.is_dir() else source.parent.resolve() / source.name
    return find_inputs(source, selection, folder.result_finder(own))


class Batch:
    """Feed each item of `loaded` to `process`, or `record` work done elsewhere on `placed` inputs; then `finish`."""

    def __init__(self, task: Task, count: int) -> None:
        self.task, self.count = task, count
        self._done: dict[str, Work] = {}
        self._writing: Future[Work] | None = None
        self._renamed: set[str] = set()
        self._has_table = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._before = stack.enter_context(folder.opened(self.task.output, self.task.name))
            stack.callback(self._write_tables_so_far)
            self._reader, self._writer = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
            stack.enter_context(quick_thread_switches())
            self._bar = stack.enter_context(tqdm(total=self.count, unit=" scans", leave=False, disable=None))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def placed(self, inputs: Sequence[Input]) -> list[Input]:
        """The inputs with the keys of their results in this output folder, where others' results may lie already."""
        placed = placing.place(inputs, self._before)
        self._renamed = {item.key for item, wished in zip(placed, inputs, strict=True) if item.key != wished.key}
        if placed and not self._before and all(map(self._is_blocked, placed)):
            raise InputError(in_the_way_message(self.task.file_names(placed[0])[0]))
        return placed

    def loaded(self, inputs: Sequence[Input]) -> Iterator[Work]:
        """Each input after the first stage, which runs one input ahead."""
        inputs = self.placed(inputs)
        ahead = self._reader.submit(self.task.load, inputs[0]) if inputs else None
        self.task.start()
        for item, following in zip(inputs, [*inputs[1:], None], strict=False):
            work = ahead.result() if ahead else self.task.load(item)
            ahead = self._reader.submit(self.task.load, following) if following and not _is_large(work) else None
            yield work

    def process(self, work: Work) -> None:
        """Compute, and start writing."""
        is_large = _is_large(work)
        self.task.compute(work)
        self._await_writer()
        self._writing = self._writer.submit(self.task.write, work)
        if is_large:
            self._await_writer()

    def record(self, work: Work) -> None:
        """Count an input's outcome and show it. Only the console says where an input lies."""
        self.task.hand_over(work)
        item, row, record = work.input, work.row or {}, work.entry.record
        self._done[item.key] = work
        is_renamed = item.key in self._renamed and bool(row.get("output"))
        remarks = [item.reveal(row["reason"]), f"its result is {row['output']}" if is_renamed else ""]
        if record.to_keep and row["status"] == "done" and not (work.was_finished or work.has_failed):
            remarks.append(f"earlier files were moved to {EARLIER}/")
        status = "failed" if work.has_failed else "done before" if work.was_finished else row["status"]
        line = f"[{len(self._done)}/{max(self.count, len(self._done))}] {status}: {row['input']}"
        if work.has_failed or is_renamed:
            line += f" ({item.location})"
        if any(remarks):
            line += f": {joined(*remarks)}"
        with tqdm.external_write_mode():
            _log.info("%s", printable(line))
        self._bar.update()

    def finish(self) -> None:
        """Write the tables and reports, and raise if any input of this run failed or none was done."""
        self._await_writer()
        if not self._done:
            raise InputError("no scan was found, or none that the filters select")
        seen = [(work.input, work.entry.record) for work in self._done.values()]
        for entry in placing.outdated(self._before, seen):
            entry.path.unlink(missing_ok=True)
        others = self._write_tables() - len(self._done)
        counts = Counter("failed" if work.has_failed else (work.row or {})["status"] for work in self._done.values())
        summary = ", ".join(f"{counts[status]} {status}" for status in ("done", "skipped", "failed"))
        summary += f"; see {self.task.output / 'results.csv'}"
        if others > 0:
            summary += f", which also has {others} row(s) from earlier runs"
        if counts["failed"] or not counts["done"]:
            raise InputError(summary)
        _log.info("%s", summary)

    def _write_tables(self) -> int:
        """Write the rows of every run so far, and return their number."""
        self._has_table, output = True, self.task.output
        entries = {entry.record.key: entry for entry in folder.entries_of(output, self.task.name)}
        # A network file system may not yet show what workers wrote.
        entries |= {key: work.entry for key, work in self._done.items()}
        results = [(folder.current_row(entry), entry) for _, entry in sorted(entries.items())]
        if results:
            write_table(output / "results.csv", [row for row, _ in results], self.task.measurement_columns())
            self.task.conclude(results)
        for other in set(folder.TASKS) - {self.task.name}:
            rows = [folder.current_row(entry) for entry in folder.entries_of(output, other)]
            if rows and results:
                write_table(output / f"results-{other}.csv", rows)
        return len(results)

    def _write_tables_so_far(self) -> None:
        """After Ctrl-C or an error, the table still has to say what the folder holds."""
        if not self._has_table:
            # The error that ended the run is the one to show.
            with suppress(Exception):
                self._write_tables()

    def _is_blocked(self, item: Input) -> bool:
        names = [] if item.error else self.task.file_names(item)
        return bool(names) and Entry.of(self.task.output, self.task.name, item.key).in_the_way(names) == names

    def _await_writer(self) -> None:
        if self._writing:
            writing, self._writing = self._writing, None
            self.record(writing.result())


def run_batch(task: Task, inputs: Sequence[Input]) -> None:
    """Do a task for every input, and raise `InputError` if any failed."""
    with Batch(task, len(inputs)) as batch:
        for work in batch.loaded(inputs):
            batch.process(work)
        batch.finish()


def _is_large(work: Work) -> bool:
    return work.volume is not None and work.volume.voxels.size > LARGEST_OVERLAPPED
