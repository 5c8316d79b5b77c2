"""Writing a trained bundle. It holds no path, patient identifier or image, so it can be moved and shared."""

import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch

from slicewise import __version__
from slicewise.plan.plan import Plan
from slicewise.reports.pages import render
from slicewise.store.bundle import Bundle
from slicewise_data.core.errors import UsageError
from slicewise_data.core.files import write_json, write_text

# Weights come last: a folder with weights in it is complete.
_ENTRIES = ("LICENSE", "docs", "configs", "models")


@dataclass
class TrainedModel:
    template: Bundle
    definition: dict[str, Any]
    plan: Plan
    weights: Mapping[str, torch.Tensor]
    # How it was made and how it scored: the content of scores.json and the model card.
    facts: dict[str, Any]
    # What the user changed in train.json.
    choices: dict[str, Any] = field(default_factory=dict)


def work_folder(output: Path) -> Path:
    """Holds what is not for sharing: prepared scans, overlays, the checkpoint and the replaced bundle."""
    return output.with_name(f"{output.name}.work")


def check_destination(output: Path, overwrite: bool) -> None:
    if Bundle(output).is_shipped:
        raise UsageError(f"{output} lies among the shipped bundles, which are read-only; choose another output_dir")
    if output.exists() and not output.is_dir():
        raise UsageError(f"output_dir {output} is a file")
    if Bundle(output).is_trained:
        if not overwrite:
            raise UsageError(f"{output} already holds a trained model; choose another output_dir, or set overwrite")
    # Unless a kill interrupted the moves in `publish`, these are the user's own files.
    elif (taken := [name for name in _ENTRIES if (output / name).exists()]) and not (
        work_folder(output) / "new"
    ).exists():
        raise UsageError(f"{output} already has its own {taken[0]}; choose another output_dir")


def publish(model: TrainedModel, output: Path) -> None:
    """Write the bundle aside, then move it in. A bundle that it replaces is kept in the work folder."""
    staged, previous = Bundle(work_folder(output) / "new"), work_folder(output) / "previous"
    shutil.rmtree(staged.root, ignore_errors=True)
    _write(model, staged)
    output.mkdir(parents=True, exist_ok=True)
    if Bundle(output).is_trained:
        shutil.rmtree(previous, ignore_errors=True)
    for name in reversed(_ENTRIES):
        if (output / name).exists():
            previous.mkdir(exist_ok=True)
            shutil.move(output / name, previous / (f"interrupted_{name}" if (previous / name).exists() else name))
    for name in _ENTRIES:
        shutil.move(staged.root / name, output / name)
    staged.root.rmdir()


def usage_hint(output: Path) -> str:
    return f"Use it with: slicewise segment {shlex.quote(str(output))} INPUT --output_dir OUTPUT"


def _write(model: TrainedModel, bundle: Bundle) -> None:
    for name in ("train", "inference", "evaluate"):
        config = model.template.config(name) | {"network_def": model.definition}
        write_json(bundle.config_file(name), config | (model.choices if name == "train" else {}))
    write_json(bundle.config_file("metadata"), _metadata(model))
    write_json(bundle.config_file("plan"), model.plan.model_dump(mode="json"))
    write_json(bundle.scores_file, model.facts)
    details = {"plan": model.plan, "facts": model.facts, "network": network_name(model.definition)}
    write_text(bundle.root / "docs" / "README.md", render("model_card.md", **details))
    write_text(bundle.root / "LICENSE", render("model_licence.txt", **details))
    bundle.weights_file.parent.mkdir()
    with bundle.weights_file.open("wb") as file:
        torch.save(dict(model.weights), file)


def network_name(definition: Mapping[str, Any]) -> str:
    return definition["_target_"].rpartition(".")[2]


def _metadata(model: TrainedModel) -> dict[str, Any]:
    plan, metadata = model.plan, model.template.config("metadata")
    # MONAI would run a name that starts with one of these as code, a reference or a macro.
    names = [plan.labels[value].lstrip("$@% ") for value in plan.class_of]
    metadata |= {
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Made with slicewise {__version__}"},
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__.partition("+")[0],
        "numpy_version": np.__version__,
        "required_packages_version": {"slicewise": __version__},
        "task": f"Segmentation of {', '.join(names)} in {plan.modality}",
        "description": f"{network_name(model.definition)} for {', '.join(names)} in {plan.modality}",
        "authors": "See docs/README.md",
        "copyright": "See LICENSE",
    }
    image, pred = metadata["network_data_format"]["inputs"]["image"], metadata["network_data_format"]["outputs"]["pred"]
    offsets = range(-plan.neighbours, plan.neighbours + 1)
    inputs = [f"slice {offset:+d}, plan channel {number}" for offset in offsets for number in range(len(plan.channels))]
    image |= {
        "modality": plan.modality.lstrip("$@% "),
        "num_channels": plan.in_channels,
        "spatial_shape": plan.patch_size,
        "channel_def": dict(enumerate(inputs)),
    }
    # Keyed by the value in the mask, which is how MONAI Label reads it.
    pred |= {
        "num_channels": plan.out_channels,
        "spatial_shape": plan.patch_size,
        "channel_def": {0: "background", **dict(zip(plan.class_of, names, strict=True))},
    }
    return metadata
