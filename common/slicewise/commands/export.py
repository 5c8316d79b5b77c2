"""`slicewise export`: a bundle with ONNX in place of torch weights, checked against torch."""

import logging
import shutil
import warnings
from pathlib import Path

import numpy as np
import openvino as ov
import torch

from slicewise.inference.torch_runtime import Probabilities, load_network
from slicewise.store.bundle import Bundle
from slicewise.store.seen import SEEN_FILE
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.files import atomic_path

_log = logging.getLogger(__name__)
# Of the mean difference in probability. The largest is no guide: CDCA's bins let single values round either way.
_TOLERANCE = 1e-3


def export(bundle: Bundle, output: Path) -> None:
    """Write a folder that segments as `bundle` does, with no need of torch."""
    target = Bundle(output)
    if output.exists() and any(output.iterdir()) and (target.weights_file.exists() or not target.onnx_file.exists()):
        raise UsageError(f"{output} is neither empty nor an earlier export; choose another output_dir")
    plan, network = bundle.plan(), load_network(bundle)
    module, (height, width) = Probabilities(network, plan).eval(), plan.patch_size
    axes = (0, 2, 3) if network.exports_any_size else (0,)
    shapes = [(1, height, width), (3, height + 24, width + 37) if network.exports_any_size else (3, height, width)]
    with atomic_path(target.onnx_file) as partial:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            example = torch.zeros(2, plan.in_channels, height, width)
            program = torch.export.export(
                module, (example,), dynamic_shapes=(dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
            )
            # Every runtime optimises the graph as it loads it.
            torch.onnx.export(
                program,
                f=partial,
                external_data=False,
                optimize=False,
                verbose=False,
                input_names=["slices"],
                output_names=["probabilities"],
            )
        compiled = ov.Core().compile_model(partial, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        random, differences = np.random.default_rng(0), []
        for count, *size in shapes:
            slices = random.uniform(*plan.window_range, (count, plan.in_channels, *size)).astype(np.float32)
            with torch.inference_mode():
                differences.append(float(np.abs(compiled(slices)[0] - module(torch.from_numpy(slices)).numpy()).mean()))
        if not max(differences) <= _TOLERANCE:
            raise InputError(f"the exported network differs from torch by {max(differences):.2g}, so it was not kept")
        # An earlier export's network must never stand beside this one's plan.
        target.onnx_file.unlink(missing_ok=True)
        (output / SEEN_FILE).unlink(missing_ok=True)
        for stale in target.onnx_file.parent.glob("int8_*"):
            stale.unlink()
        records = [name for name in (SEEN_FILE, "docs/scores.json") if (bundle.root / name).is_file()]
        for name in ("configs/plan.json", "configs/metadata.json", "docs/README.md", "LICENSE", *records):
            with atomic_path(output / name) as copy:
                shutil.copyfile(bundle.root / name, copy)
    if (int8 := bundle.int8_file(plan)).is_file():
        for suffix in (".bin", ".xml"):
            with atomic_path(target.int8_file(plan).with_suffix(suffix)) as copy:
                shutil.copyfile(int8.with_suffix(suffix), copy)
    _log.info("Wrote %s; its probabilities differ from torch's by %.1e on average.", target.onnx_file, max(differences))
