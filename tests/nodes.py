"""slicewise's DICOM node, and DCMTK's programs to talk to it."""

import contextlib
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pydicom
from servers import free_port, running, wait_until
from support import rows, tool

from slicewise.cli import listening, main


def dcmtk(name):
    """pynetdicom installs programs of the same names."""
    return Path(tool("dcmconv")).with_name(name)


def answers(port, *options):
    return subprocess.run([dcmtk("echoscu"), *map(str, options), "127.0.0.1", str(port)]).returncode == 0


def store(port, paths, *options):
    """Whether storescu could send all these files, or all in this folder, in one association."""
    paths = sorted(paths.rglob("*.dcm")) if isinstance(paths, Path) else paths
    command = [dcmtk("storescu"), "-R", *options, "127.0.0.1", port, *paths]
    return subprocess.run(list(map(str, command)), env={"TCP_NODELAY": "1"}).returncode == 0


class Destination:
    """storescp. It keeps each object under a new name, so one that is sent twice is there twice."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.address = f"PLANNING@127.0.0.1:{self.port}"
        folder.mkdir()

    @contextlib.contextmanager
    def up(self, *options, echo=()):
        command = [dcmtk("storescp"), "--unique-filenames", "-od", self.folder, *options, self.port]
        with running(command, self.folder.with_suffix(".log")):
            wait_until(lambda: answers(self.port, *echo))
            yield self

    def received(self):
        return [pydicom.dcmread(path) for path in sorted(self.folder.iterdir())]


class Node:
    """`slicewise listen` in a thread of this process."""

    def __init__(self, output):
        self.output, self.port = output, free_port()

    @contextlib.contextmanager
    def up(self, *options, echo=()):
        stop = threading.Event()
        arguments = ["listen", "--output_dir", self.output, "--port", self.port, "--quiet_seconds", 0.1, *options]
        thread = threading.Thread(target=main, args=[list(map(str, arguments))])
        with mock.patch.object(listening, "_stopped_by_signals", lambda: contextlib.nullcontext(stop)):
            thread.start()
            try:
                wait_until(lambda: not thread.is_alive() or answers(self.port, *echo))
                assert thread.is_alive()
                yield self
            finally:
                stop.set()
                thread.join()

    def row(self, uid, folder="", **wanted):
        """The series' row, once each of these columns holds the text that is wanted of it."""
        table = self.output / folder / "results.csv"

        def found():
            own = [row for row in rows(table) if row["input"] == uid] if table.exists() else []
            return next((row for row in own if all(text in row.get(key, "") for key, text in wanted.items())), None)

        return wait_until(found, seconds=60, pause=0.05)

    def spooled(self):
        return list(self.output.glob(".slicewise-node/spool/*/*.dcm"))
