"""An output folder as a whole: who may write to it, its records, and which of its files are results."""

import functools
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slicewise.batch import migration
from slicewise.batch.ledger import EARLIER, STAGE_PREFIX, Entry, Row, state_folder
from slicewise.batch.rows import with_reasons
from slicewise_data.core.errors import UsageError
from slicewise_data.core.files import exclusive, remove_partial_files, write_json

TASKS = ("segment", "convert")
DOWNLOAD_PREFIX = "download-"
_LEDGER_FORMAT = 2


@contextmanager
def opened(output: Path, task: str) -> Iterator[list[Entry]]:
    """Hold the folder for one run, and yield its entries. A run that records nothing leaves nothing behind."""
    state = state_folder(output, task)
    was_used = state.exists()
    if not any(state_folder(output, name).exists() for name in TASKS):
        for name in ("results.csv", "report.html"):
            if (output / name).exists():
                raise UsageError(f"{output} has a {name} that slicewise did not write; choose another output_dir")
    new_folders = [folder for folder in (output, *output.parents) if not folder.exists()]
    state.mkdir(parents=True, exist_ok=True)
    is_ours = False
    try:
        with exclusive(state):
            is_ours = True
            if not (state / "format.json").exists():
                if was_used:
                    migration.migrate(output, task, _all_entries(output, task))
                write_json(state / "format.json", _LEDGER_FORMAT)
            yield _recovered(output, task)
    finally:
        # After the lock is closed, as Windows deletes no open file.
        if is_ours and not was_used and not any(_record_files(state)):
            shutil.rmtree(state, ignore_errors=True)
            with suppress(OSError):
                for folder in new_folders:
                    folder.rmdir()


def entries_of(output: Path, task: str) -> list[Entry]:
    """The entries that have a row, in the order of their keys."""
    entries = [entry for entry in _all_entries(output, task) if entry.record.last_row or entry.record.row]
    return sorted(entries, key=lambda entry: entry.record.key)


def current_row(entry: Entry) -> Row:
    """An entry's row, which does not point to files that the user has taken away since."""
    record = entry.record
    row = record.last_row or record.row or {}
    missing = [name for name in record.files if not (entry.output / name).exists()]
    if missing and row.get("output"):
        is_whole = len(missing) == len(record.files)
        what = "its result" if is_whole else missing[0]
        row = with_reasons(row, f"{what} is no longer in the output folder")
        return row | {"output": ""} if is_whole else row
    return row


def result_finder(own_output: Path) -> Callable[[Path], bool]:
    """A test of whether a file is a mask that slicewise wrote, or any result in the run's own output folder.

    The ledgers decide, file by file: a folder that holds results may hold scans too.
    """

    @functools.cache
    def ledgers_above(folder: Path) -> list[tuple[Path, set[Path]]]:
        above = [] if folder == folder.parent else ledgers_above(folder.parent)
        with suppress(OSError):
            tasks = [task for task in TASKS if state_folder(folder, task).is_dir()]
            # What `convert` wrote elsewhere is there to be segmented.
            if "convert" in tasks and folder.resolve() != own_output:
                tasks.remove("convert")
            if tasks:
                records = [entry.record for task in tasks for entry in _all_entries(folder, task)]
                names = {name for record in records for name in (*record.files, *record.outgoing)}
                return [*above, (folder, {folder / name for name in names})]
        return above

    def is_result(path: Path) -> bool:
        ledgers = ledgers_above(path.parent)
        if not ledgers or path.is_dir():
            return False
        if re.match(r"edited-[0-9a-f]{8}-", path.name):
            return True
        was_moved = re.match(r"[0-9a-f]{8}-", path.name)
        return any(path in files or (was_moved and path.is_relative_to(folder / EARLIER)) for folder, files in ledgers)

    return is_result


def _recovered(output: Path, task: str) -> list[Entry]:
    """Finish or clear away what a killed run left."""
    entries, state = _all_entries(output, task), state_folder(output, task)
    for entry in entries:
        # Its input's own turn tries again, and reports the error.
        with suppress(OSError):
            entry.settle()
    committed = {entry.record.stage for entry in entries}
    for path in state.iterdir():
        if path.name.startswith((STAGE_PREFIX, DOWNLOAD_PREFIX)) and path.name not in committed:
            shutil.rmtree(path, ignore_errors=True)
    remove_partial_files(output)
    return [entry for entry in entries if entry.record.key]


def _all_entries(output: Path, task: str) -> list[Entry]:
    return [Entry.at(output, path) for path in _record_files(state_folder(output, task))]


def _record_files(state: Path) -> Iterator[Path]:
    return state.glob("[0-9a-f]" * 24 + ".json")
