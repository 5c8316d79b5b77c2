"""What this machine's processor is good at."""

import platform


def has_int8_kernels() -> bool:
    """Whether OpenVINO runs 8-bit convolutions quickly here. On Arm it mostly imitates them in floating point."""
    return platform.machine().lower() in ("x86_64", "amd64")
