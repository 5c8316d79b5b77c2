"""Train a segmentation model on your own CT or MR scans, then run it over a folder of DICOM studies."""

import importlib
from typing import TYPE_CHECKING, Any

from slicewise.system.privacy import without_telemetry

if TYPE_CHECKING:
    from slicewise.commands.check import check
    from slicewise.commands.evaluate import evaluate
    from slicewise.commands.trusted import crossvalidate, train
    from slicewise.inference.mask import Mask
    from slicewise.inference.model import Model, load
    from slicewise_data.core.errors import SlicewiseError
    from slicewise_data.core.structures import Structures
    from slicewise_data.core.volume import Volume

__version__ = "0.4.0"
__all__ = [
    "Mask",
    "Model",
    "SlicewiseError",
    "Structures",
    "Volume",
    "check",
    "crossvalidate",
    "evaluate",
    "load",
    "train",
]

# Imported on first use, so that the command line starts at once and inference does not wait for torch.
_HOMES = {
    "check": "slicewise.commands.check",
    "crossvalidate": "slicewise.commands.trusted",
    "evaluate": "slicewise.commands.evaluate",
    "load": "slicewise.inference.model",
    "Model": "slicewise.inference.model",
    "train": "slicewise.commands.trusted",
    "Volume": "slicewise_data.core.volume",
    "Structures": "slicewise_data.core.structures",
    "Mask": "slicewise.inference.mask",
    "SlicewiseError": "slicewise_data.core.errors",
}


def __getattr__(name: str) -> Any:
    if name in ("networks", "workflow"):
        return importlib.import_module(f"slicewise.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'slicewise' has no attribute '{name}'")
    with without_telemetry():
        return getattr(importlib.import_module(_HOMES[name]), name)
