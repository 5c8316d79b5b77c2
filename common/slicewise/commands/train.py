"""Training from Python and from the command line, through the template's own train.json."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from slicewise.store.bundle import Bundle
from slicewise.store.overrides import check_against


def train(
    template: str | Path, dataset_dir: str | Path, output_dir: str | Path, *, began: float | None = None, **options: Any
) -> Path:
    """Train a template, or a trained bundle's network anew, and return the new bundle's folder.

    The keywords are those of `trainer_for`. `minutes` counts from `began`, on the monotonic clock.
    """
    trainer_for(template, dataset_dir, output_dir, **options).run(began)
    return Path(output_dir)


def trainer_for(
    template: str | Path,
    dataset_dir: str | Path,
    output_dir: str | Path,
    *,
    minutes: float | None = None,
    recipe: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    network: Mapping[str, Any] | None = None,
    plan: Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """The template's trainer with the user's choices.

    `network` and `plan` set options of the network and fields of the plan, and `config` replaces items of train.json
    by their ids. The other keywords are settings.
    """
    overrides = {"minutes": minutes, "recipe": recipe, "device": device, **(config or {})}
    trainer = configured_trainer(template, dataset_dir, output_dir, **overrides)
    trainer.overwrite = overwrite
    if network:
        is_another = "_target_" in network and network["_target_"] != trainer.network["_target_"]
        trainer.network = dict(network) if is_another else {**trainer.network, **network}
    trainer.plan = {**trainer.plan, **(plan or {})}
    trainer.settings = {**trainer.settings, **settings}
    return trainer


def configured_trainer(
    template: str | Path, dataset_dir: str | Path | None, output_dir: str | Path, **overrides: Any
) -> Any:
    """The trainer of the template's own train.json, so that every interface takes the same path."""
    # As Path objects, folders that start with $ or @ are not taken for config expressions.
    overrides |= {"dataset_dir": dataset_dir and Path(dataset_dir), "output_dir": Path(output_dir)}
    given = {key: value for key, value in overrides.items() if value is not None}
    # MONAI warns of a missing logging.conf, which a bundle need not have.
    logging.getLogger("monai.bundle.workflows").setLevel(logging.ERROR)
    bundle = Bundle.find(template)
    workflow = ConfigWorkflow(str(bundle.config_file("train")), **given)
    # The config makes the same check as a command does, by ending the process.
    check_against(workflow.parser.get(), bundle.config("train"), {})
    workflow.initialize()
    return workflow.trainer
