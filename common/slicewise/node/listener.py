"""`slicewise listen`: the parts of the node put together, and the loop that hands out its work."""

import importlib
import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from slicewise.batch import folder
from slicewise.batch.segmenting import Segmenting
from slicewise.node.outbox import Outbox
from slicewise.node.receiver import Door, receiving
from slicewise.node.results import Results
from slicewise.node.sending import Courier
from slicewise.node.spool import Spool, Study
from slicewise.node.worker import Worker, attempts_on
from slicewise.system.process import quick_thread_switches
from slicewise_data.core.errors import describe
from slicewise_data.core.files import exclusive
from slicewise_data.datasets.inputs import Selection

_log = logging.getLogger(__name__)
# One study is read or written while another is in the network. A larger one has the memory to itself.
_WORKERS, _LARGEST_SHARING_BYTES = 2, 300_000_000
_SECONDS_BETWEEN_ROUNDS, _SECONDS_BETWEEN_BUSY_TABLES = 0.05, 60
_SECONDS_FAILURES_ARE_KEPT = 7 * 24 * 3600
# A batch imports these when it needs them. Here the first result would wait for that.
_SLOW_TO_IMPORT = ("slicewise_data.dicom.seg_writer", "slicewise_data.dicom.rtstruct_writer", "scipy.ndimage")


@dataclass(frozen=True)
class Policy:
    """How long the node waits for images and keeps them, and how many it holds."""

    quiet_seconds: float
    keep_minutes: float
    spool_gb: float
    take_incomplete: bool


def listen(
    jobs: Sequence[tuple[Segmenting, Selection]],
    output: Path,
    door: Door,
    courier: Courier | None,
    policy: Policy,
    stop: threading.Event,
) -> None:
    """Receive, segment and send until `stop` is set. The work in hand is finished first."""
    host, port = door.address()
    for task, _ in jobs:
        task.start()
    for module in _SLOW_TO_IMPORT:
        importlib.import_module(module)
    with ExitStack() as stack:
        folders = [
            Results(task, selection, stack.enter_context(folder.opened(task.output, task.name)))
            for task, selection in jobs
        ]
        state = output / ".slicewise-node"
        state.mkdir(exist_ok=True)
        stack.enter_context(exclusive(state))
        stack.enter_context(quick_thread_switches())
        stack.callback(_write_tables, folders)
        spool = Spool(state, int(policy.spool_gb * 1e9))
        outbox = stack.enter_context(Outbox(courier, folders)) if courier else None
        worker = Worker(spool, folders, outbox, policy.quiet_seconds, policy.take_incomplete)
        loop = _Loop(worker, stack.enter_context(ThreadPoolExecutor(_WORKERS)), policy)
        stack.enter_context(receiving(door, spool))
        _log.info("Listening as %s on %s:%d%s", door.title, host, port, " with TLS" if door.tls else "")
        while not stop.is_set():
            loop.turn()
            # Not `stop.wait`, whose lock a signal handler in this thread could never get.
            time.sleep(_SECONDS_BETWEEN_ROUNDS)


class _Loop:
    def __init__(self, worker: Worker, threads: ThreadPoolExecutor, policy: Policy) -> None:
        self._worker, self._spool, self._threads, self._policy = worker, worker.spool, threads, policy
        self._running: dict[Future[float], Study] = {}
        self._is_running_alone = False
        self._tables_written = time.monotonic()

    def turn(self) -> None:
        """Collect finished work, start what is due, and delete what is no longer needed."""
        with self._spool.lock:
            for future in [future for future in self._running if future.done()]:
                self._collect(future, self._running.pop(future))
            self._start_due()
            for study in [study for study in self._spool.studies.values() if self._has_expired(study)]:
                self._delete(study)
        if not self._running or time.monotonic() > self._tables_written + _SECONDS_BETWEEN_BUSY_TABLES:
            _write_tables(self._worker.folders)
            self._tables_written = time.monotonic()

    def _collect(self, future: Future[float], study: Study) -> None:
        study.users -= 1
        try:
            study.due = future.result()
        except Exception as error:  # Such as a full disk. The images stay.
            if study.folder.exists():
                _log.warning("a study is put off: %s", describe(error))
                study.due = time.monotonic() + max(self._policy.quiet_seconds, 1)

    def _due(self, study: Study) -> float:
        return min([study.due, *(study.arrivals[series] + self._worker.seconds_to_start for series in study.unseen)])

    def _start_due(self) -> None:
        now = time.monotonic()
        for study in sorted(self._spool.studies.values(), key=self._due):
            if self._due(study) > now or len(self._running) == _WORKERS:
                return
            if any(study is other for other in self._running.values()):
                continue
            # If the process dies again, it is then clear which study is to blame.
            needs_all = study.size > _LARGEST_SHARING_BYTES or attempts_on(study) > 0
            if self._running and (needs_all or self._is_running_alone):
                return
            self._is_running_alone = needs_all
            quiet_since = now - self._worker.seconds_to_start
            study.unseen = {series for series in study.unseen if study.arrivals[series] > quiet_since}
            study.users, study.due = study.users + 1, math.inf
            self._running[self._threads.submit(self._worker.look_at, study)] = study

    def _has_expired(self, study: Study) -> bool:
        kept = _SECONDS_FAILURES_ARE_KEPT if study.has_failed else 60 * self._policy.keep_minutes
        return study.is_settled and time.monotonic() > max(study.arrivals.values(), default=-math.inf) + kept

    def _delete(self, study: Study) -> None:
        try:
            self._spool.delete(study)
        except OSError as error:
            _log.warning("the images in %s could not be deleted: %s", study.folder, error.strerror)
            study.due = time.monotonic() + 60 * max(self._policy.keep_minutes, 1)


def _write_tables(folders: list[Results]) -> None:
    for results in folders:
        if results.has_changed:
            try:
                results.write_tables()
            except OSError as error:
                # A spreadsheet may have the table open. The next result brings another try.
                _log.warning("results.csv or report.html is out of date: %s", describe(error))
