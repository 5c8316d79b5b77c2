"""Switches off the usage reports that dependencies send by default. Each library decides as it is imported."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCHES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")
# OpenVINO has no switch. It reports its own import, unless this module cannot be imported.
_REPORTER = "openvino_telemetry"
_lock = threading.RLock()


def disable_telemetry() -> None:
    """For the rest of the process, and its children. Only a command does this."""
    os.environ.update(dict.fromkeys(_SWITCHES, "1"))
    sys.modules[_REPORTER] = None  # type: ignore[assignment]


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Libraries that are imported within this block stay silent, and the process is then left as it was."""
    with _lock:
        values = {name: os.environ[name] for name in _SWITCHES if name in os.environ}
        modules = {_REPORTER: sys.modules[_REPORTER]} if _REPORTER in sys.modules else {}
        disable_telemetry()
        try:
            yield
        finally:
            for name in _SWITCHES:
                del os.environ[name]
            del sys.modules[_REPORTER]
            os.environ.update(values)
            sys.modules.update(modules)
