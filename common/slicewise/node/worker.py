"""Looking at one spooled study: what is complete goes to each model, and the rest is left for later."""

import logging
import math
import threading
import time
from dataclasses import dataclass, field, replace

from slicewise.batch.segmenting import scans_for
from slicewise.batch.task import Work
from slicewise.node.completeness import Completeness, completeness_of, has_gaps
from slicewise.node.outbox import Outbox
from slicewise.node.results import Results
from slicewise.node.spool import Spool, Study, series_of
from slicewise.system.console import printable
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.files import digest
from slicewise_data.datasets.inputs import Input

_log = logging.getLogger(__name__)
# What may still be on its way is waited for this many quiet periods.
_PATIENCE = 10
# A study that the process has died on this often would keep it from all others.
_MOST_ATTEMPTS = 3
# The network starts this long before the quiet period ends, so that its mask is ready by then.
_HEAD_START_SECONDS, _MOST_HEAD_START_SHARE = 5, 0.8


def attempts_on(study: Study) -> int:
    """How often the process has died while it was working on the study."""
    return len(list(study.folder.glob(".attempt-*")))


@dataclass
class Worker:
    """Several threads may call it, each with a study of its own. They take turns at the network."""

    spool: Spool
    folders: list[Results]
    outbox: Outbox | None
    quiet_seconds: float
    take_incomplete: bool
    _computing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def seconds_to_start(self) -> float:
        """How long a series must have had no new image before work on it begins."""
        return self.quiet_seconds - min(_HEAD_START_SECONDS, _MOST_HEAD_START_SHARE * self.quiet_seconds)

    def look_at(self, study: Study) -> float:
        """Do what can be done for the study now, and return when to look again if nothing more arrives."""
        attempts = attempts_on(study)
        (study.folder / f".attempt-{attempts}").touch()
        try:
            due = min(self._offer(study, results, attempts >= _MOST_ATTEMPTS) for results in self.folders)
        finally:
            for mark in study.folder.glob(".attempt-*"):
                mark.unlink()
        study.has_failed = any(failed for outcomes in study.outcomes.values() for _, failed in outcomes.values())
        return due

    def _offer(self, study: Study, results: Results, is_fatal: bool) -> float:
        began, task = time.monotonic(), results.task
        inputs = results.placed(scans_for(task.model, study.folder, task.output, results.selection))
        earlier = study.outcomes.get(task.output, {})
        outcomes = study.outcomes[task.output] = {item.key: earlier[item.key] for item in inputs if item.key in earlier}
        due = math.inf
        # Why a series is left out may depend on the others, so that is recorded last.
        for item in sorted(inputs, key=_is_left_out):
            series = _series_in(item, study)
            transfers = [(study.arrivals.get(one), study.transfer_mark(one).exists()) for one in sorted(series)]
            version = digest(item.stamp(), str(item.error), transfers)
            if outcomes.get(item.key, ("",))[0] == version or (_is_left_out(item) and due < math.inf):
                continue
            ready, judged = self._judge(item, series, study, results, began)
            if ready > began:
                due = min(due, ready)
            elif judged:
                if is_fatal and not judged.error:
                    judged = replace(judged, error=InputError("the node kept dying on it; it may need more memory"))
                if work := self._segment(judged, results, study, series, began):
                    outcomes[item.key] = version, work.has_failed
        return due

    def _judge(
        self, item: Input, series: set[str], study: Study, results: Results, now: float
    ) -> tuple[float, Input | None]:
        """When the input is to be dealt with, and as what: it may have an error by then, or be nothing new."""
        last = _last_arrival(study, series)
        if last + self.seconds_to_start > now:
            return last + self.seconds_to_start, item
        is_wanted = _is_wanted(item, results)
        found = [completeness_of(one, study, self.spool, is_wanted) for one in sorted(_own_series(item))]
        if found and all(one.is_repeat for one in found):
            return now, None
        shortfall = next(filter(None, map(_shortfall, found)), "")
        if shortfall and not self.take_incomplete:
            item = replace(item, error=InputError(f"it is incomplete: {shortfall}; send the whole series again"))
        # More images may mend a failure, as when a channel's series has yet to come.
        has_failed = isinstance(item.error, InputError)
        volumes = item.channels.series if item.channels else filter(None, [item.series])
        is_doubtful = is_wanted and (any(one.is_doubtful for one in found) or any(map(has_gaps, volumes)))
        if shortfall or has_failed or is_doubtful:
            return last + _PATIENCE * self.quiet_seconds, item
        return last + (self.seconds_to_start if is_wanted else self.quiet_seconds), item

    def _segment(self, item: Input, results: Results, study: Study, series: set[str], began: float) -> Work | None:
        """None if one of the `series` has got an image since `began`, which brings another look."""
        task, quiet_at = results.task, min(_last_arrival(study, series), began) + self.quiet_seconds
        with results.holding(item.key):
            work = task.load(item)
            with self._computing:
                task.compute(work)
            time.sleep(max(quiet_at - time.monotonic(), 0))
            if _last_arrival(study, series) >= began:
                return None
            task.write(work)
            if self.outbox and _last_arrival(study, series) < began:
                self.outbox.add(results, work.entry)
        row = work.row or {}
        status = "failed" if work.has_failed else "done before" if work.was_finished else row["status"]
        line = f"{status}: {row['input']}" + (f" by {task.output.name}" if len(self.folders) > 1 else "")
        line += f": {row['reason']}" if row["reason"] else ""
        _log.info("%s", printable(line + (f" (its images are in {item.location})" if work.has_failed else "")))
        return work


def _shortfall(found: Completeness) -> str:
    return "some of its images came so much earlier that they have been deleted" if found.is_repeat else found.shortfall


def _is_left_out(item: Input) -> bool:
    return isinstance(item.error, NotApplicableError)


def _is_wanted(item: Input, results: Results) -> bool:
    try:
        results.task.screen(item)
    except NotApplicableError:
        return False
    return not _is_left_out(item)


def _own_series(item: Input) -> set[str]:
    return set(map(series_of, item.files or ([item.source.path] if item.source else [])))


def _series_in(item: Input, study: Study) -> set[str]:
    """The series that must have gone quiet. Any in its study may mend a failure, or be the better one for a channel."""
    return set(study.arrivals.copy()) if item.channels or isinstance(item.error, InputError) else _own_series(item)


def _last_arrival(study: Study, series: set[str]) -> float:
    """An image that is on disk but not yet counted has only just arrived."""
    return max(study.arrivals.get(one, time.monotonic()) for one in series)
