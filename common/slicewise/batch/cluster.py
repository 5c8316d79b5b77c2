"""A batch spread over Dask workers that see the same files under the same paths."""

import functools
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slicewise.batch.ledger import state_folder
from slicewise.batch.remote import RemoteSeries, placed_series
from slicewise.batch.runner import Batch
from slicewise.batch.segmenting import Segmenting
from slicewise.batch.task import Work
from slicewise.inference.model import load
from slicewise.system.process import quiet_readers
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.datasets.inputs import Input

_SECONDS_TO_CONNECT = 15
# One study already uses all of a worker's cores, so its threads take turns.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class _Order:
    """What a worker needs to set the same task up."""

    output: Path
    formats: tuple[str, ...]
    bundles: tuple[Path, ...]
    # The model's options, as pairs so that an order can be hashed.
    options: tuple[tuple[str, Any], ...]
    identity: str


def run_on_cluster(task: Segmenting, units: Sequence[Input | RemoteSeries], address: str) -> None:
    """Segment each input, or each series of a server, on a worker, and raise `InputError` if any failed."""
    try:
        from distributed import Client, KilledWorker, as_completed
        from distributed.client import FutureCancelledError
    except ImportError:
        raise UsageError("--scheduler needs Dask: install slicewise with its extra, [cluster]") from None
    model = task.model
    bundles = tuple(bundle.root for bundle in model.bundles)
    order = _Order(task.output, tuple(task.formats), bundles, tuple(model.options.items()), task.identity)
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}") from error
    with client, Batch(task, len(units)) as batch:
        remote = [unit for unit in units if isinstance(unit, RemoteSeries)]
        local = [unit for unit in units if isinstance(unit, Input)]
        units = placed_series(batch, remote) if remote else batch.placed(local)
        # Dask gives a dead worker's studies to another; the ledger keeps those that it had finished from being redone.
        pending = {client.submit(functools.partial(_run, order, unit), pure=False): unit for unit in units}
        for future in as_completed(pending, loop=client.loop):
            unit = pending.pop(future)
            try:
                works = future.result()
            except KilledWorker:
                cause = InputError("workers kept dying on it; they may need more memory")
                if isinstance(unit, RemoteSeries):
                    works = unit.given_up(task, cause)
                else:
                    works = [task.run_one(replace(unit, error=cause))]
            except FutureCancelledError as error:
                raise InputError("the scheduler was lost; run the same command to carry on") from error
            for work in works:
                batch.record(work)
        batch.finish()


def _run(order: _Order, unit: Input | RemoteSeries) -> list[Work]:
    if not state_folder(order.output, Segmenting.name).is_dir():
        raise UsageError(f"a worker cannot see {order.output}; workers need the same file system")
    with _ONE_AT_A_TIME:
        task = _task(order)
        return unit.run(task) if isinstance(unit, RemoteSeries) else [task.run_one(unit)]


@functools.lru_cache(maxsize=1)
def _task(order: _Order) -> Segmenting:
    # The worker runs a part of the command, and its log is no place for patients' details either.
    quiet_readers()
    logging.getLogger("distributed.worker").info("slicewise is loading its model")
    task = Segmenting(order.output, load(order.bundles, **dict(order.options)), order.formats)
    if task.identity != order.identity:
        raise UsageError("a worker has another version of slicewise or of the model")
    return task
