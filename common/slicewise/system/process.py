"""What a command sets for the whole of its own process. Importing slicewise or calling its API sets none of it."""

import atexit
import gc
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from slicewise.system.console import process_start, show_messages
from slicewise.system.privacy import disable_telemetry

# At Python's usual 5 ms, the thread that feeds the network waits that long behind pydicom after each numpy call.
_SWITCH_SECONDS = 0.0003
# pydicom makes so many small objects that, at Python's usual 2,000, collecting them slows a batch of small series.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_is_command = threading.Event()
_called_at: ContextVar[float | None] = ContextVar("called_at", default=None)


def set_up_command(is_whole_process: bool = True) -> None:
    """Show progress, keep libraries from reporting usage, and hold OpenCV to one thread."""
    _is_command.set()
    _called_at.set(None if is_whole_process else time.monotonic())
    show_messages()
    quiet_readers()
    disable_telemetry()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if is_whole_process:
        atexit.register(_skip_last_collections)
    # Slices are too small to share out: OpenCV's threads would only spin on cores that the network needs.
    # The variable spares `--help` the import.
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(1)


def _skip_last_collections() -> None:
    """They take a tenth of a short command's time. The libraries that come with torch would report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def time_limit_start() -> float:
    """When the command began: with its process, unless a program that was running already has called it."""
    return _called_at.get() or process_start()


def quiet_readers() -> None:
    """Real archives break the standard in harmless ways, and what libraries say of it may quote a patient's details."""
    warnings.filterwarnings("ignore", module=r"(pydicom|highdicom|pynetdicom)\b")
    # Our reader judges a picture's size against the file's own length. Pillow still refuses above 179 million pixels.
    warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds limit")
    for name in ("pydicom", "dicomweb_client", "pynetdicom"):
        # A level would not last, since pydicom sets its own as it is imported.
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.NullHandler()], False


@contextmanager
def quick_thread_switches() -> Iterator[None]:
    """Let the stages of a batch take turns quickly, if the process is a command's own."""
    usual = sys.getswitchinterval()
    if not _is_command.is_set():
        yield
        return
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
