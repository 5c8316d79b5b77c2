"""The components that train.json names for the data and the run. They only hold their arguments until it starts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from slicewise.networks import is_own
from slicewise.store.bundle import Bundle
from slicewise.store.written import is_plain
from slicewise.system.allocator import keep_freed_memory
from slicewise.training.job import TrainingJob
from slicewise.training.settings import Settings
from slicewise.training.slots import Slots
from slicewise.workflow import _running, as_flag, as_path, command_start, is_monais_command
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import UsageError, unknown_name
from slicewise_data.datasets import Dataset, open_dataset
from slicewise_data.datasets.described import from_pairs
from slicewise_data.datasets.named_channels import with_named_channels

# Settings that are paths or apply to one run only. A trained bundle does not repeat them.
_NOT_KEPT = {"cache_dir", "unlabelled", "finetune", "pretrained", "licence", "credit"}


def running_config() -> ConfigParser | None:
    """The config that names this function, with its overrides."""
    return _running(ConfigParser)


@dataclass
class LabelledScans:
    """A data set in any layout, or `data`: a list of image and label paths, as MONAI Label gives."""

    dataset_dir: Any = None
    data: Sequence[Mapping[str, Any]] | None = None


@dataclass
class Trainer:
    """Reads the data, derives the plan, and then has `config` build the network and the other parts for that plan.

    `network` is the `network_def` as it is written. Bundles before format 3 give `inferer` and `handlers` in place
    of `config`.
    """

    bundle_root: str
    network: dict[str, Any]
    dataset: LabelledScans
    validation: LabelledScans
    output_dir: Any
    minutes: Any
    max_epochs: int | None
    device: Any
    overwrite: Any
    recipe: str
    recipes: dict[str, dict[str, Any]]
    plan: dict[str, Any]
    settings: dict[str, Any]
    config: ConfigParser | None = None
    inferer: Any = None
    handlers: Sequence[Any] = field(default_factory=list)

    def run(self, began: float | None = None) -> None:
        """Train, and write the bundle. The time limit counts from `began`, on the monotonic clock."""
        if is_monais_command():
            keep_freed_memory()
        self.job(began).run()

    def chosen(self) -> Settings:
        """Every setting: the defaults, then the recipe's, then the user's. The config has it as `@chosen`."""
        if self.recipe not in self.recipes:
            raise unknown_name("recipe", str(self.recipe), self.recipes)
        epochs = {} if self.max_epochs is None else {"epochs": self.max_epochs, "steps": None}
        return Settings.parse(self.recipes[self.recipe].get("settings", {}) | self.settings | epochs, "setting")

    def job(self, began: float | None = None) -> TrainingJob:
        """The run that these arguments describe, checked as far as it can be without reading a scan."""
        settings, minutes = self.chosen(), self.minutes
        if minutes is not None and (type(minutes) not in (int, float) or not 0 < minutes < math.inf):
            raise UsageError(f"--minutes is a number above 0, not '{minutes}'")
        slots = self._slots()
        template = Bundle(Path(self.bundle_root).resolve())
        recipes = self._recipes(template)
        dataset, held_out = self._cases(_series(settings))
        # MONAI Label names no output: it expects the bundle itself to learn from the new labels.
        in_place = self.output_dir is None and self.dataset.data is not None and template.is_trained
        output = template.root if in_place else as_path("output_dir", self.output_dir)
        if in_place:
            settings = settings.model_copy(update={"finetune": str(template.root)})
        if self.dataset.data is not None and template.is_trained:
            plan = template.plan()
            modalities = plan.series.modalities if plan.series else ()
            dataset = replace(dataset, names=plan.labels, modalities=list(modalities) or [plan.modality])
        kept = {key: value for key, value in self.settings.items() if _is_kept(key, value)}
        choices = {"recipe": self.recipe, "recipes": recipes, "plan": self.plan, "settings": kept}
        return TrainingJob(
            template=template,
            definition=recipes[self.recipe].get("network", {}) | self.network,
            dataset=dataset,
            output=output,
            settings=settings,
            plan_overrides=recipes[self.recipe].get("plan", {}) | self.plan,
            minutes=minutes,
            device=str(self.device),
            overwrite=as_flag("overwrite", self.overwrite),
            held_out=held_out,
            to_beat=template if in_place else None,
            choices=slots.kept(template.config("train")) | choices,
            slots=slots,
            handlers=self.handlers,
            began=began or command_start(),
        )

    def _slots(self) -> Slots:
        if not isinstance(self.network, dict) or "_target_" not in self.network:
            raise UsageError('network_def is a component, such as {"_target_": "UNet", ...}')
        slots = Slots(self.config)
        if self.inferer is not None:
            slots.parser["train#inferer"] = self.inferer
        slots.check(self.settings)
        return slots

    def _recipes(self, template: Bundle) -> dict[str, dict[str, Any]]:
        """A recipe's network options are those of the template's own network, and do not go with another."""
        own = template.config("inference")["network_def"]
        if is_own(self.network) and self.network["_target_"] == own["_target_"]:
            return self.recipes
        return {name: recipe | {"network": {}} for name, recipe in self.recipes.items()}

    def _cases(self, series: ChannelChoice | None) -> tuple[Dataset, list[str]]:
        """The data set, and the names of the validation cases where the config lists them."""
        for slot, scans in (("train#dataset", self.dataset), ("validate#dataset", self.validation)):
            if not isinstance(scans, LabelledScans):
                raise UsageError(f"{slot} cannot be replaced, since the plan is derived from it; set {slot}#data")
        if self.dataset.data is None:
            if self.validation.data:
                raise UsageError("validate#dataset#data has no effect without train#dataset#data")
            return open_dataset(as_path("dataset_dir", self.dataset.dataset_dir), series), []
        cases, problems = from_pairs([*self.dataset.data, *(self.validation.data or ())], Path.cwd())
        held_out = [case.name for case in cases[len(self.dataset.data) :]]
        return with_named_channels(Dataset("list of pairs", cases, problems=problems), series), held_out


def _series(settings: Settings) -> ChannelChoice | None:
    """The channels that the user names, or else those of the model to fine-tune."""
    if settings.channels is None and settings.finetune:
        return Bundle.find(settings.finetune).trained().plan().series
    return ChannelChoice.of(settings.channels)


def _is_kept(setting: str, value: Any) -> bool:
    """Not if it is a path, or if MONAI would run it as code, a reference or a macro."""
    is_table = setting == "structures" and ".csv" in str(value).lower()
    return setting not in _NOT_KEPT and not is_table and is_plain(value)
