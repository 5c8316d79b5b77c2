"""Writing a trained bundle. It holds no path, patient identifier or image, so it can be moved and shared."""

import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import monai
import numpy as np
import torch

from slicewise import __version__
from slicewise.plan.plan import Plan
from slicewise.reports.pages import render
from slicewise.store.bundle import Bundle
from slicewise.store.metadata import data_format, inert
from slicewise.store.seen import Seen
from slicewise.store.written import brought_up_to_date
from slicewise_data.core.errors import UsageError
from slicewise_data.core.files import write_json, write_text

if TYPE_CHECKING:
    import openvino as ov

# Weights come last: a folder with weights in it is complete.
_ENTRIES = ("LICENSE", "docs", "configs", "models")


@dataclass
class TrainedModel:
    """All that goes into a trained bundle."""

    template: Bundle
    definition: dict[str, Any]
    plan: Plan
    weights: Mapping[str, torch.Tensor]
    # How it was made and how it scored: the content of scores.json and the model card.
    facts: dict[str, Any]
    # What the user changed in train.json.
    choices: dict[str, Any] = field(default_factory=dict)
    seen: Seen | None = None
    int8: ov.Model | None = None


def work_folder(output: Path) -> Path:
    """Holds what is not for sharing: prepared scans, overlays, the checkpoint and the replaced bundle."""
    return output.with_name(f"{output.name}.work")


def check_destination(output: Path, overwrite: bool) -> None:
    """Refuse a folder in which publishing would replace anything that the user has not agreed to lose."""
    if Bundle(output).is_shipped:
        raise UsageError(f"{output} lies among the shipped bundles, which are read-only; choose another output_dir")
    if output.exists() and not output.is_dir():
        raise UsageError(f"output_dir {output} is a file")
    if Bundle(output).is_trained:
        if not overwrite:
            raise UsageError(f"{output} already holds a trained model; choose another output_dir, or set overwrite")
    # Unless a kill interrupted the moves in `publish`, these are the user's own files.
    elif not (work_folder(output) / "new").exists():
        for name in _ENTRIES:
            if (output / name).exists():
                raise UsageError(f"{output} already has its own {name}; choose another output_dir")


def publish(model: TrainedModel, output: Path) -> None:
    """Write the bundle aside, then move it in. A bundle that it replaces is kept in the work folder."""
    staged, previous = Bundle(work_folder(output) / "new"), work_folder(output) / "previous"
    shutil.rmtree(staged.root, ignore_errors=True)
    _write(model, staged)
    output.mkdir(parents=True, exist_ok=True)
    if Bundle(output).is_trained:
        shutil.rmtree(previous, ignore_errors=True)
    entries = [name for name in ("scripts", *_ENTRIES) if (staged.root / name).exists()]
    for name in reversed(entries):
        if (output / name).exists():
            previous.mkdir(exist_ok=True)
            shutil.move(output / name, previous / (f"interrupted_{name}" if (previous / name).exists() else name))
    for name in entries:
        shutil.move(staged.root / name, output / name)
    staged.root.rmdir()


def usage_hint(output: Path) -> str:
    """The command that runs a new bundle."""
    return f"Use it with: slicewise segment {shlex.quote(str(output))} INPUT --output_dir OUTPUT"


def _write(model: TrainedModel, bundle: Bundle) -> None:
    template, network = model.template, {"network_def": model.definition}
    write_json(bundle.config_file("train"), template.config("train") | network | model.choices)
    write_json(bundle.config_file("inference"), brought_up_to_date("inference", template.config("inference")) | network)
    scoring = brought_up_to_date("evaluate", template.config("evaluate"))
    write_json(bundle.config_file("evaluate"), {key: scoring[key] for key in scoring if key != "network_def"})
    if (template.root / "scripts").is_dir():
        # By MONAI's convention, this is the code that the configs name.
        shutil.copytree(
            template.root / "scripts", bundle.root / "scripts", ignore=shutil.ignore_patterns("__pycache__")
        )
    write_json(bundle.config_file("metadata"), _metadata(model))
    write_json(bundle.config_file("plan"), model.plan.model_dump(mode="json"))
    write_json(bundle.scores_file, model.facts)
    if model.seen:
        model.seen.write(bundle)
    details = {"plan": model.plan, "facts": model.facts, "network": network_name(model.definition)}
    write_text(bundle.root / "docs" / "README.md", render("model_card.md", **details))
    write_text(bundle.root / "LICENSE", render("model_licence.txt", **details))
    bundle.weights_file.parent.mkdir()
    with bundle.weights_file.open("wb") as file:
        torch.save(dict(model.weights), file)
    if model.int8:
        # Making the graph has imported OpenVINO already.
        from slicewise.inference.openvino_runtime import save_graph

        save_graph(model.int8, Bundle(bundle.root, trusted=True).int8_file(model.plan))


def network_name(definition: Mapping[str, Any]) -> str:
    """The name of a definition's class, without its module."""
    return definition["_target_"].rpartition(".")[2]


def _metadata(model: TrainedModel) -> dict[str, Any]:
    plan, metadata = model.plan, model.template.config("metadata")
    names = [inert(plan.labels[value]) for value in plan.class_of]
    return metadata | {
        "name": network_name(model.definition),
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
        "network_data_format": data_format(plan),
    }
