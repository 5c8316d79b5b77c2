"""How far a run is, shown as suits the place: a bar in a terminal or a notebook, and plain lines in a log."""

import html
import logging
import math
import sys
import time
from typing import Any

from tqdm import tqdm

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_REDRAWS = 0.5


class ProgressLine:
    """`progress` runs from 0 to 1. A resumed run starts above 0."""

    def __init__(self, progress: float) -> None:
        self._cell = _notebook_output()
        layout = "Training {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        self._bar = tqdm(
            total=1.0, initial=progress, bar_format=layout, smoothing=0, disable=bool(self._cell) or None, leave=False
        )
        self._began, self._progress_before = time.monotonic(), progress
        self._drawn_at, self._tenths, self._last = -math.inf, 0, (progress, "")

    def show(self, progress: float, status: str) -> None:
        """Call this after each step."""
        now, tenths, self._last = time.monotonic(), int(10 * progress), (progress, status)
        left = tqdm.format_interval((now - self._began) * (1 - progress) / max(progress - self._progress_before, 1e-9))
        if self._cell:
            if now - self._drawn_at > _SECONDS_BETWEEN_REDRAWS:
                self._drawn_at = now
                self._draw(progress, f"{left} left, {status}")
        elif not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(max(min(progress, 1 - 1e-9) - self._bar.n, 0))
        elif tenths > self._tenths:
            self._tenths = tenths
            _log.info("Training %3d%%, %s left, %s", 10 * tenths, left, status)

    def close(self) -> None:
        """Remove a terminal's bar. A notebook keeps the last state."""
        self._bar.close()
        if self._cell:
            self._draw(*self._last)

    def _draw(self, progress: float, status: str) -> None:
        text = f"Training {progress:.0%}, {status}"
        bar = f'<progress value="{progress:.3f}"></progress> {html.escape(text)}'
        self._cell.update({"text/plain": text, "text/html": bar}, raw=True)


def _notebook_output() -> Any:
    """A new output of the running cell that can be redrawn, or None outside a notebook. It needs no widgets."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None

    from IPython.display import display

    return display({"text/plain": "Training"}, raw=True, display_id=True)
