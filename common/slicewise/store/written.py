"""The steps that each release of slicewise wrote into a bundle's configs, to tell whether they were edited since.

They are kept here, and not as a digest in the bundle, which whoever edits a bundle could renew.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

type Config = Mapping[str, Any]

# Options of a model, and those that say what a command reads and writes. As plain values they are no steps.
MODEL_OPTIONS = ("device", "precision", "flips", "any_size", "min_confidence")
COMMAND_OPTIONS = ("dataset_dir", "output_dir", "formats", "series_description", "series_uid", "tolerance_mm")
_WORKFLOW = "$slicewise.workflow"


def is_plain(value: Any) -> bool:
    """Whether MONAI takes a value as it is, rather than as code, a component, a reference or a macro."""
    if isinstance(value, Mapping):
        return "_target_" not in value and all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return not (isinstance(value, str) and value.startswith(("$", "@", "%")))


def arguments_of(component: Config) -> dict[str, Any]:
    """A component's entries, without its name."""
    return {key: value for key, value in component.items() if key != "_target_"}


def is_referred_to(config_id: str, text: str) -> bool:
    """Whether the text of a config holds a reference or a macro to this top-level id."""
    return re.search(rf"[@%]{re.escape(config_id)}\b", text) is not None


def steps_of(name: str, config: Config) -> dict[str, Any]:
    """All of the config called `name` that is neither a plain option nor the plain description of a network."""
    steps = {key: value for key, value in config.items() if not (_is_option(name, key) and is_plain(value))}
    network = steps.get("network_def")
    if isinstance(network, Mapping) and is_plain(arguments_of(network)):
        del steps["network_def"]
    dataset = steps.get("dataset")
    if isinstance(dataset, Mapping) and is_plain(dataset.get("data")):
        # Like dataset_dir, a list of scans gives way to the input that a command names.
        steps["dataset"] = {key: value for key, value in dataset.items() if key != "data"}
    return steps


def edited_ids(name: str, config: Config, templates: Iterable[Config] = ()) -> list[str]:
    """The ids at which a config differs from the closest one that slicewise wrote, or from one of `templates`."""
    steps = steps_of(name, config)
    differences = []
    for written in (*WRITTEN[name], *(steps_of(name, template) for template in templates)):
        differences.append([key for key in steps | written if steps.get(key, ...) != written.get(key, ...)])
    return min(differences, key=len)


def brought_up_to_date(name: str, config: Config) -> dict[str, Any]:
    """An inference or evaluate config with today's steps in place of those that an earlier release wrote."""
    today = WRITTEN[name][-1]
    options = {key: None for key in MODEL_OPTIONS if key not in config}
    steps = {key: today[key] for key in today if key not in config} if edited_ids(name, config) else today
    # A trained bundle holds no path.
    updated = {**config, **options, **steps, "dataset_dir": None, "output_dir": None}
    if "dataset" in updated:
        updated["dataset"] = {**updated["dataset"], "data": None}
    return updated


def _is_option(name: str, key: str) -> bool:
    if name != "train":
        return key in MODEL_OPTIONS or key in COMMAND_OPTIONS
    # MONAI merges a key such as `a#b` or `+a` into another item, and no bundle may vouch for itself.
    return key.isidentifier() and not key.startswith("_") and key != "trust_config"


def _component(target: str, *ids: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"slicewise.{target}", **{key: f"@{key}" for key in ids}, **arguments}


def _frame(name: str, run_id: str, job: str) -> dict[str, Any]:
    return {
        "imports": ["$import slicewise"],
        "bundle_root": f"{_WORKFLOW}.bundle_root()",
        "initialize": [f"{_WORKFLOW}.check_overrides('{name}')"],
        run_id: [f"{_WORKFLOW}.launch(@{job})"],
        "run": f"%{run_id}",
    }


def _model(version: int) -> dict[str, Any]:
    # Format 2 added any_size, and format 3 min_confidence.
    return _component("inference.config.lazy_model", "bundle_root", *MODEL_OPTIONS[: version + 2])


def _inference(version: int) -> dict[str, Any]:
    loading = _component("transforms.dictionary.LoadVolumed", keys="image")
    preparing = _component("transforms.dictionary.ToModelGridd", "model", keys="image")
    finishing = _component("transforms.dictionary.FinishLabelsd", "model", keys="pred")
    parts = ("model", "dataset", "preprocessing", "inferer", "postprocessing", "handlers", "output_dir", "formats")
    steps: dict[str, Any] = _frame("inference", "inference", "evaluator") | {
        "model": _model(version),
        "preprocessing": {"_target_": "Compose", "transforms": [loading, preparing]},
        "inferer": _component("inference.config.VolumeInferer", "model"),
        "postprocessing": {"_target_": "Compose", "transforms": [finishing]},
        "dataset": _component("inference.config.Scans", "dataset_dir", "series_description", "series_uid"),
        "handlers": [],
        "evaluator": _component("inference.config.VolumeEvaluator", *parts),
    }
    if version >= 3:
        steps["inferer"]["postprocessing"] = "@postprocessing"
        steps["post_transforms"] = _component("inference.config.for_monai_label", "model", "postprocessing")
    return steps


def _evaluate(version: int) -> dict[str, Any]:
    scorer = _component("evaluation.config.Scorer", "model", "dataset_dir", "output_dir", "tolerance_mm")
    return _frame("evaluate", "evaluation", "evaluator") | {"model": _model(version), "evaluator": scorer}


def _train_before_format_3() -> dict[str, Any]:
    options = ("bundle_root", "output_dir", "device", "minutes", "overwrite", "recipe", "recipes", "plan", "settings")
    parts = {key: f"@train#{key}" for key in ("dataset", "inferer", "handlers")}
    parts |= {"network": f"{_WORKFLOW}.written('network_def')", "validation": "@validate#dataset"}
    return _frame("train", "training", "train#trainer") | {
        "network": "@network_def",
        "train": {
            "dataset": _component("training.config.LabelledScans", "dataset_dir", data=None),
            "inferer": {"_target_": "SimpleInferer"},
            "handlers": [],
            "trainer": _component("training.config.Trainer", *options, max_epochs=None, **parts),
        },
        "validate": {"dataset": _component("training.config.LabelledScans", data=None)},
    }


# Oldest first. A train.json always runs as it stands, so the shipped templates can speak for today's.
WRITTEN: dict[str, list[dict[str, Any]]] = {
    "inference": [_inference(version) for version in (1, 2, 3)],
    "evaluate": [_evaluate(version) for version in (1, 2, 3)],
    "train": [_train_before_format_3()],
}
