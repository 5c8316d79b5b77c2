"""Results on their way out. A thread of their own sends them, so a destination that is down holds nothing up."""

import logging
import threading
import time
from typing import Self

from slicewise.batch.ledger import Entry
from slicewise.node.results import Results
from slicewise.node.sending import Courier, UnavailableError
from slicewise_data.core.errors import describe

_log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_AFTER_REFUSAL = 1, 60, 3600


class Outbox:
    """What is unsent is marked so in its row, where the next start finds it."""

    def __init__(self, courier: Courier, folders: list[Results]) -> None:
        self._courier = courier
        # When to try each result next.
        self._waiting = {(results, key): 0.0 for results in folders for key in results.unsent()}
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="outbox")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """A result that is being sent gets its answer first."""
        self._closing.set()
        with self._changed:
            self._changed.notify()
        self._thread.join()

    def add(self, results: Results, entry: Entry) -> None:
        """Have an entry's result sent, if it has one. The caller is `holding` the entry."""
        if self._courier.files_of(entry):
            self._courier.note(entry, "it is waiting to be sent")
            self._try_at(time.monotonic(), results, entry.record.key)

    def _try_at(self, moment: float, results: Results, key: str) -> None:
        with self._changed:
            self._waiting[results, key] = moment
            self._changed.notify()

    def _next(self) -> tuple[Results, str] | None:
        with self._changed:
            while not self._closing.is_set():
                first = min(self._waiting, key=self._waiting.__getitem__, default=None)
                if first and self._waiting[first] <= time.monotonic():
                    del self._waiting[first]
                    return first
                self._changed.wait(self._waiting[first] - time.monotonic() if first else None)
        return None

    def _run(self) -> None:
        pause, last_cause = _FIRST_PAUSE, ""
        while waiting := self._next():
            results, key = waiting
            try:
                with results.holding(key) as entry:
                    sent = self._courier.deliver(entry) if self._courier.files_of(entry) else []
                if sent:
                    _log.info("sent to %s: %s of %s", self._courier.destination, " and ".join(sent), key)
                pause, last_cause = _FIRST_PAUSE, ""
            except (UnavailableError, OSError) as error:
                if describe(error) != last_cause:
                    last_cause = describe(error)
                    _log.warning("results are waiting to be sent: %s", last_cause)
                # Behind the others, in case it is this very result that the destination cannot take.
                self._try_at(time.monotonic(), results, key)
                self._closing.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            except Exception as error:  # One result must not end the thread.
                _log.warning("not sent: %s: %s", key, describe(error))
                self._try_at(time.monotonic() + _PAUSE_AFTER_REFUSAL, results, key)
