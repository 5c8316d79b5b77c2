"""One model's output folder, which a node holds for as long as it runs and shares among its threads."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

from slicewise.batch import folder, placing
from slicewise.batch.ledger import Entry
from slicewise.batch.rows import write_table
from slicewise.batch.segmenting import Segmenting
from slicewise_data.datasets.inputs import Input, Selection

# The report holds a picture of each, so it cannot grow for years.
_MOST_IN_REPORT = 200


class Results:
    """The same files and ledger as `slicewise segment` writes. `entries` are those that the folder had."""

    def __init__(self, task: Segmenting, selection: Selection, entries: Sequence[Entry]) -> None:
        self.task, self.selection = task, selection
        # From the oldest to the newest.
        self._entries = {entry.record.key: entry for entry in sorted(entries, key=lambda one: one.path.stat().st_mtime)}
        self._lock = threading.Lock()
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self.has_changed = bool(entries)

    def placed(self, inputs: Sequence[Input]) -> list[Input]:
        """All of a study's inputs with their keys here. Rows of what they were before more images came are dropped."""
        with self._lock:
            placed = placing.place(inputs, list(self._entries.values()))
            now = []
            for item in placed:
                entry = self._entries.get(item.key) or self._read(item.key)
                now.append((item, placing.seen_as(entry.record, item)))
                # This also keeps the key from another study, whose series may have the same UID.
                self._entries[item.key] = replace(entry, record=now[-1][1])
            origins = {item.origin for item in placed}
            for entry in placing.outdated(self._entries.values(), now):
                # A series that was dealt with and deleted is not in the spool either, and keeps its row.
                if entry.record.origin in origins or entry.record.is_stray:
                    entry.path.unlink(missing_ok=True)
                    del self._entries[entry.record.key]
            return placed

    @contextmanager
    def holding(self, key: str) -> Iterator[Entry]:
        """Keep other threads from one result and its record, and yield that as it is on disk."""
        with self._lock:
            lock = self._locks.setdefault(key, threading.Lock())
        with lock:
            try:
                yield self._read(key)
            finally:
                entry = self._read(key)
                with self._lock:
                    if entry.record.key:
                        self._entries.pop(key, None)
                        self._entries[key] = entry
                    self.has_changed = True

    def unsent(self) -> list[str]:
        """The keys of the results that have yet to reach their destination."""
        with self._lock:
            return [key for key, entry in self._entries.items() if (entry.record.row or {}).get("not_sent")]

    def write_tables(self) -> None:
        """results.csv with every row, and the report with the newest."""
        with self._lock:
            self.has_changed = False
            entries = [entry for entry in self._entries.values() if entry.record.last_row or entry.record.row]
        results = [(folder.current_row(entry), entry) for entry in entries]
        if results:
            write_table(self.task.output / "results.csv", [row for row, _ in results], self.task.measurement_columns())
            self.task.conclude(results[-_MOST_IN_REPORT:])

    def _read(self, key: str) -> Entry:
        return Entry.of(self.task.output, self.task.name, key)
