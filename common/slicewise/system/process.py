"""What a command sets for the whole of its own process. Importing slicewise or calling its API sets none of it."""

import os
import sys

from slicewise.system.console import show_messages
from slicewise.system.privacy import disable_telemetry


def set_up_command() -> None:
    """Show progress, keep libraries from reporting usage, and hold OpenCV to one thread."""
    show_messages()
    disable_telemetry()
    # Slices are too small to share out: OpenCV's threads would only spin on cores that the network needs.
    # The variable spares `--help` the import.
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(1)
