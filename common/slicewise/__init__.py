"""Train a segmentation model on your own CT or MR scans, then run it over a folder of DICOM studies."""

import importlib
from typing import TYPE_CHECKING, Any

from slicewise.privacy import disable_telemetry

disable_telemetry()

if TYPE_CHECKING:
    from slicewise.inference.model import Model, load
    from slicewise.workflow import train
    from slicewise_data.errors import SlicewiseError
    from slicewise_data.volume import LabelMap, Volume

__version__ = "0.2.0"
__all__ = ["LabelMap", "Model", "SlicewiseError", "Volume", "load", "train"]

# Imported on first use, so that the command line starts at once and inference does not wait for torch.
_HOMES = {
    "load": "slicewise.inference.model",
    "Model": "slicewise.inference.model",
    "train": "slicewise.workflow",
    "Volume": "slicewise_data.volume",
    "LabelMap": "slicewise_data.volume",
    "SlicewiseError": "slicewise_data.errors",
}


def __getattr__(name: str) -> Any:
    if name in ("networks", "workflow"):
        return importlib.import_module(f"slicewise.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'slicewise' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
