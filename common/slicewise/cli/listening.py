"""`slicewise listen`: from its options to a running node."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slicewise.batch.segmenting import Segmenting, job_of
from slicewise.inference.model import Model
from slicewise.node.listener import Policy, listen
from slicewise.node.network import Certificates, ae_title
from slicewise.node.receiver import Door
from slicewise.node.sending import Courier
from slicewise_data.core.errors import UsageError
from slicewise_data.core.text import as_list
from slicewise_data.datasets.inputs import Selection


def run_node(
    models: list[str],
    output_dir: Path,
    formats: str | None,
    series_description: str | None,
    host: str,
    port: int,
    allow: str | None,
    aet: str,
    send: str | None,
    send_tls: bool,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_ca: Path | None,
    quiet_seconds: float,
    keep_minutes: float,
    spool_gb: float,
    take_incomplete: bool,
    **runtime: Any,
) -> None:
    """Run a node until Ctrl-C or SIGTERM. Each of several models has a folder of its name in the output folder."""
    output, certificates = output_dir.resolve(), Certificates(tls_cert, tls_key, tls_ca)
    if not tls_cert and (tls_key or (tls_ca and not send_tls)):
        raise UsageError("to listen with TLS, give --tls_cert too")
    if send_tls and send is None:
        raise UsageError("--send_tls goes with --send")
    door = Door(host, port, ae_title(aet), list(map(ae_title, as_list(allow))), certificates.for_listening())
    jobs: list[tuple[Segmenting, Selection]] = []
    for name in models:
        model = Model(name, **runtime)
        folder = output / model.bundles[0].root.name if len(models) > 1 else output
        if model.plan.space != "patient":
            raise UsageError(f"{name} is not a model for CT, MR or PET scans")
        if any(str(task.output).casefold() == str(folder).casefold() for task, _ in jobs):
            raise UsageError(f"two of the models are called {folder.name}; rename the folder of one")
        jobs.append(job_of(model, folder, formats, series_description, None))
    courier = None
    if send is not None:
        tls = certificates.for_sending() if send_tls else None
        courier = Courier(send, aet, tls, output, [kind for task, _ in jobs for kind in task.formats])
    with _stopped_by_signals() as stop:
        listen(jobs, output, door, courier, Policy(quiet_seconds, keep_minutes, spool_gb, take_incomplete), stop)


@contextmanager
def _stopped_by_signals() -> Iterator[threading.Event]:
    """The first signal asks for a stop. A second ends the process at once, which loses nothing either."""
    stop, kinds = threading.Event(), (signal.SIGINT, signal.SIGTERM)

    def on_signal(*_: object) -> None:
        stop.set()
        for kind in kinds:
            signal.signal(kind, signal.SIG_DFL)

    before = {kind: signal.signal(kind, on_signal) for kind in kinds}
    try:
        yield stop
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
