"""Switches off the usage reports that dependencies send by default. It must run before they are imported."""

import os
import sys


def disable_telemetry() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # `python -m monai.bundle` imports ONNX Runtime, where it is installed, before any bundle can act.
    if loaded := sys.modules.get("onnxruntime"):
        loaded.disable_telemetry_events()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # OpenVINO and NNCF fall back to a silent stub when this module cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
