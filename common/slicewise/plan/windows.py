"""Named CT windows, as the lowest and highest Hounsfield units."""

from typing import Any

from slicewise_data.core.errors import UsageError, unknown_name

WINDOW_PRESETS = {"abdomen": (-160, 240), "lung": (-1350, 150), "bone": (-500, 1300), "brain": (0, 80)}


def parse_windows(value: Any) -> list[tuple[float, float]]:
    """A preset's name, `[lowest, highest]`, or a list of either."""
    if isinstance(value, str):
        names = [name.strip().lower() for name in value.split(",")]
        for name in set(names) - WINDOW_PRESETS.keys():
            raise unknown_name("window", name, WINDOW_PRESETS)
        return [WINDOW_PRESETS[name] for name in names]
    if isinstance(value, list | tuple) and value:
        if not any(isinstance(item, int | float) for item in value):
            return [window for item in value for window in parse_windows(item)]
        if len(value) == 2 and all(isinstance(item, int | float) for item in value) and value[0] < value[1]:
            return [(value[0], value[1])]
    raise UsageError(f"wrong window {value!r}: give a preset ({', '.join(WINDOW_PRESETS)}) or [lowest, highest]")
